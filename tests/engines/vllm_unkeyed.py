"""The fields of vLLM's config that a key leaves out, by reason and then by section.

It covers the oldest and the newest vLLM that we allow, so some fields are in only one of them. A
field that holds a config of its own stands for the whole of it.
"""

UNKEYED = {
    "it only goes to make up a field that is keyed, or is copied from one": {
        "": "quant_config",
        "model_config": """
            config_format hf_config_path hf_overrides hf_text_config is_submodel_config
            trust_remote_code word_embeddings_untied_by_checkpoint
        """,
        "cache_config": """
            _block_size_resolved effective_attention_block_size is_attention_free sliding_window
            user_specified_block_size
        """,
        "parallel_config": """
            _allow_auto_resolve_cp_interleave_size dcp_kv_cache_interleave_size is_moe_model
            world_size
        """,
        "scheduler_config": "is_multimodal_model runner_type",
        "speculative_config": "model revision subfolder target_model_config target_parallel_config",
    },
    "it shows in the workers' layouts: layers, groups, shapes, back ends and the processor": {
        "": "device_config",
        "cache_config": """
            kv_cache_layout mamba_block_size mamba_page_size_padded skip_page_size_padded
        """,
        "attention_config": "backend backend_per_kind",
        "scheduler_config": "disable_hybrid_kv_cache_manager",
        "speculative_config": """
            attention_backend custom_method draft_decode_context_parallel_size draft_parallel_config
            draft_tensor_parallel_size method num_speculative_tokens tensor_parallel_size
        """,
    },
    "it shows in each request's keys: its tokens, its media's hashes and its adapter": {
        "model_config": """
            io_processor_plugin skip_tokenizer_init tokenizer tokenizer_mode tokenizer_revision
        """,
        "model_config.multimodal_config": """
            enable_mm_embeds interleave_mm_strings mm_hasher_algorithm
        """,
        "lora_config": "default_mm_loras",
    },
    "where it would matter, the engine is refused or the request goes without the store": {
        "": "aux_output_config diffusion_config model_share_config",
        "model_config": "convert enable_prompt_embeds model_weights pooler_config runner",
        "model_config.multimodal_config": "mm_encoder_only mm_processor_cache_gb",
        "cache_config": "enable_prefix_caching mamba_cache_mode swa_bounded_replay",
        "attention_config": "hisparse_config",
        "parallel_config": "distributed_executor_backend prefill_context_parallel_size",
        "scheduler_config": "scheduler_cls",
    },
    "vLLM refuses it beside a connector, except for layers whose cache it leaves as it is": {
        "cache_config": "replayssm_buffer_len use_kda_recoverssm use_replayssm",
    },
    "it changes the weights of a running engine, which the workers watch for": {
        "": "weight_transfer_config",
        "parallel_config": "worker_extension_cls",
    },
    "it bears only on the drafts, and the model checks each of those": {
        "": "num_hash_lookahead_tokens",
        "model_config": "spec_target_max_model_len",
        "speculative_config": """
            disable_eagle_block_drop disable_padded_drafter_batch draft_enable_eplb
            draft_lm_head_quantization draft_load_config draft_sample_method draft_temperature_scale
            dspark_draft_topk enable_adaptive_verification enforce_eager
            index_share_for_mtp_iteration max_model_len moe_backend
            num_speculative_tokens_per_batch_size parallel_drafting prefill_context_kv_only
            prefill_skip_draft_verification prompt_lookup_max prompt_lookup_min
            resolved_draft_num_redundant_experts suffix_decoding_corpus_tokens
            suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
            suffix_decoding_max_tree_depth suffix_decoding_min_token_prob use_local_argmax_reduction
            xpress_topc
        """,
    },
    "it chooses kernels, or how GPUs share the work, which changes only the rounding": {
        "": "compilation_config optimization_level performance_mode",
        "model_config": "disable_cascade_attn enforce_eager",
        "model_config.multimodal_config": """
            mm_device_do_normalize mm_encoder_attn_backend mm_encoder_tp_mode
        """,
        "cache_config": "kv_sharing_fast_prefill",  # it skips only layers that write no cache
        "attention_config": """
            disable_flashinfer_q_quantization flash_attn_max_num_splits_for_cuda_graph
            flash_attn_version flashinfer_paged_backend flex_attn_block_m flex_attn_block_n
            flex_attn_kv_block_size flex_attn_q_block_size indexer_decode_cp indexer_logits_dtype
            indexer_sparse_logits minimax_m3_indexer_cp minimax_m3_msa_decode_backend
            mla_prefill_backend sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
            sparse_mla_shard_q sparse_mla_shard_q_min_tokens sparse_mla_shard_q_mode
            tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph trtllm_ragged_backend
            use_non_causal use_prefill_query_quantization use_trtllm_attention
        """,  # use_non_causal asks for a back end that could do so. The model sets the mask.
        "mamba_config": """
            backend enable_stochastic_rounding prefill_backend ssu_algorithm
            stochastic_rounding_philox_rounds
        """,
        "kernel_config": """
            amd_kernels b12x_moe_uncompressed_scales deepep_v2_do_cpu_sync deepep_v2_do_expand
            enable_cutedsl_warmup enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
            enable_jit_warmup enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
            flashinfer_sparse_mla_kernel ir_op_priority linear_backend linear_backend_per_quant
            moe_backend monokernel rdna_hybrid_w4a16_prefill_dequant sparse_indexer_topk_backend
            step5_attention_backend
        """,
        "lora_config": "fully_sharded_loras specialize_active_lora split_k_reduction",
        "parallel_config": """
            _all2all_backend_auto_one_sided all2all_backend data_parallel_size
            dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
            dcp_q_replicate disable_custom_all_reduce elastic_ep_max_dp_size enable_dbo
            enable_elastic_ep enable_eplb enable_expert_parallel enable_hc_sp eplb_config
            expert_placement_strategy mori_ep_v2 ubatch_size
        """,
    },
    "it bears on which token comes next, and a key has the tokens": {
        "": "reasoning_config structured_outputs_config watermark_config",
        "model_config": """
            enable_trace_replay generation_config logits_processors logprobs_mode masked_token_ids
            max_logprobs override_generation_config return_sampling_mask use_fp64_gumbel
        """,
        "parallel_config": "enable_batch_sharded_sampling",
        "speculative_config": """
            fly_entropy_threshold fly_entropy_top_k fly_window_size rejection_sample_method
            synthetic_acceptance_length synthetic_acceptance_rates
        """,
    },
    "it bears on which requests are accepted, or on when they run": {
        "model_config": "allowed_local_media_path allowed_media_domains",
        "model_config.multimodal_config": """
            allow_missing_mm_embeddings language_model_only limit_per_prompt
        """,
        "lora_config": """
            max_cpu_loras max_expert_lora_rank max_lora_cls_labels max_lora_rank max_loras
        """,
        "scheduler_config": """
            async_scheduling async_scheduling_depth cache_aware_admission_threshold
            cache_aware_admission_window disable_chunked_mm_input enable_chunked_prefill
            enable_prefill_hold encoder_cache_size long_prefill_token_threshold
            long_prefill_token_threshold_adaptive max_async_kv_loads_per_step max_num_active_seqs
            max_num_batched_tokens max_num_encoder_input_tokens max_num_inflight_kv_loads
            max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs policy
            pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
            prefill_schedule_interval scheduler_reserve_full_isl stream_interval watermark
        """,
    },
    "it bears on how much is cached and where, but not on what a block holds": {
        "": "ec_manager_config ec_transfer_config",
        "model_config.multimodal_config": """
            mm_ipc_gpu_memory_gb mm_processor_cache_type mm_shm_cache_buffer_name
            mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling
        """,
        "cache_config": """
            _extensible_kv_cache_resolved cache_hit_alignment_tokens enable_extensible_kv_cache
            enable_mamba_shared_prefix_checkpoint gpu_memory_utilization hash_block_size
            kv_cache_max_concurrency kv_cache_memory_bytes kv_cache_size_tokens
            kv_offloading_backend kv_offloading_size num_cpu_blocks num_gpu_blocks
            num_gpu_blocks_override prefix_cache_retention_interval prefix_caching_hash_algo
            prefix_match_unit
        """,
        "kv_transfer_config": """
            enable_kv_checksum enable_permute_local_kv engine_id kv_buffer_device kv_connector
            kv_connector_extra_config kv_connector_module_path kv_load_failure_policy kv_port
            kv_role
        """,
    },
    "it bears on how the same weights are fetched, and where they are kept": {
        "": "offload_config",
        "model_config": """
            allow_deprecated_quantization enable_cumem_allocator enable_nccl_comm_suspend
            enable_sleep_mode hf_token sleep_mode_backend sleep_mode_offload_cudagraph
            sleep_preserve_parameter_names
        """,
        "load_config": """
            device download_dir pt_load_map_location release_weight_page_cache
            safetensors_load_strategy safetensors_prefetch_block_size
            safetensors_prefetch_num_threads shuffle_safetensors_files use_tqdm_on_load
        """,
        "engram_config": """
            cpu_offload disk_offload dp_shared_memory embedding_across_dp peer_group_fetch
            peer_group_rdma_inflight peer_group_size peer_group_store peer_group_thp_dir
            peer_group_transport use_thp
        """,
        "parallel_config": "enable_ep_weight_filter max_parallel_loading_workers",
    },
    "it bears on how processes start, find each other, report and stop": {
        "": """
            ec_events_config instance_id kv_events_config logging_config observability_config
            profiler_config shutdown_timeout watchdog_config
        """,
        "model_config": "checkpoint_prepare_on_startup renderer_num_workers",
        "model_config.multimodal_config": """
            mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
            mm_encoder_fp8_scale_save_path
        """,
        "parallel_config": """
            _api_process_count _api_process_rank _coord_store_port _data_parallel_master_port_list
            _numa_bind_auto all2all_timeout_seconds assigned_physical_gpu_ids
            cpu_distributed_timeout_seconds data_parallel_backend
            data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
            data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
            data_parallel_master_port data_parallel_rank data_parallel_rank_local
            data_parallel_rpc_port data_parallel_size_local disable_nccl_for_dp_synchronization
            distributed_timeout_seconds dp_sync_interval enable_fault_tolerance
            enable_shm_tensor_arena fault_tolerance_config master_addr master_port nnodes node_rank
            numa_bind numa_bind_cpus numa_bind_nodes placement_group rank ray_runtime_env
            ray_workers_use_nsight
        """,
    },
}
