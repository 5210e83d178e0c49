"""What a config means by a key that it leaves out, or spells in a way of its own.

A model need not be named here. A family is here only for the defaults that transformers gives it,
which tests/engines/test_plan.py compares.
"""

from typing import Any

_SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def _family(*shape: int | None, **more: Any) -> dict[str, Any]:
    return dict(zip(_SHAPE, shape, strict=True)) | more


def _experts(count: int, active: int | None, size: int | None = None) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": size}


def _window(tokens: int | None, pattern: int | None = None) -> dict[str, Any]:
    """With a pattern, every so-manyth layer has full attention."""
    return {"sliding_window": tokens} | ({"sliding_window_pattern": pattern} if pattern else {})


_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_LLAMA = _family(32000, 4096, 11008, 32, 32, None)
_MISTRAL = _family(32000, 4096, 14336, 32, 32, 8)
_QWEN_WINDOW = _window(4096) | {"use_sliding_window": False, "max_window_layers": 28}
_QWEN = _family(151936, 4096, 22016, 32, 32, 32) | _QWEN_WINDOW
_QWEN_VL = _family(152064, 8192, 29568, 80, 64, 8) | _QWEN_WINDOW | {"max_window_layers": 80}
_OLMO = _family(50304, 4096, 11008, 32, 32, None)
_COHERE = _family(256000, 8192, 22528, 40, 64, None) | _TIED
_MLA = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_DEEPSEEK_V3 = (
    _family(129280, 7168, 18432, 61, 128, 128, n_shared_experts=1, first_k_dense_replace=3)
    | _experts(256, 8, 2048)
    | _MLA
)

FAMILIES: dict[str, dict[str, Any]] = {
    "cohere": _COHERE,
    "cohere2": _COHERE | _window(4096, 4),
    "deepseek_v2": _family(102400, 4096, 11008, 32, 32, None, n_shared_experts=2)
    | _experts(64, None, 1407)
    | _MLA,
    "deepseek_v3": _DEEPSEEK_V3,
    "gemma": _family(256000, 3072, 24576, 28, 16, 16) | _GEMMA,
    "gemma2": _family(256000, 2304, 9216, 26, 8, 4) | _GEMMA | _window(4096, 2),
    "gemma3_text": _family(262208, 2304, 9216, 26, 8, 4) | _GEMMA | _window(4096, 6),
    "glm4": _family(151552, 4096, 13696, 40, 32, 2, head_dim=128),
    "glm4_moe": _family(151552, 4096, 10944, 46, 96, 8, n_shared_experts=1, first_k_dense_replace=1)
    | _experts(128, 8, 1408),
    "gpt2": _family(50257, 768, None, 12, 12, None, mlp_matrices=2) | _TIED,
    "gpt_oss": _family(201088, 2880, 2880, 36, 64, 8, head_dim=64)
    | _experts(128, 4)
    | _window(128, 2),
    "granite": _LLAMA,
    "granitemoe": _LLAMA | _experts(8, 2),
    "llama": _LLAMA,
    "llama4_text": _family(202048, 5120, 8192, 48, 40, 8, head_dim=128, n_shared_experts=1)
    | _experts(16, 1)
    | {"attention_chunk_size": 8192, "intermediate_size_mlp": 16384},
    "minimax_m2": _family(200064, 3072, 1536, 62, 48, 8, head_dim=128) | _experts(256, 8),
    "ministral": _MISTRAL | _window(4096),
    "ministral3": _family(131072, 4096, 14336, 34, 32, 8, head_dim=128) | _window(None),
    "mistral": _MISTRAL | _window(4096),
    "mixtral": _MISTRAL | _experts(8, 2) | _window(None),
    "olmo2": _OLMO,
    "olmo3": _OLMO | _window(4096, 4),
    "phi": _family(51200, 2048, 8192, 24, 32, None, mlp_matrices=2),
    "phi3": _family(32064, 3072, 8192, 32, 32, None) | _window(None),
    "qwen2": _QWEN,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen2_moe": _family(151936, 2048, 5632, 24, 16, 16, shared_expert_intermediate_size=5632)
    | _experts(60, 4, 1408),
    "qwen2_vl_text": _QWEN_VL,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _family(151936, 2048, 6144, 24, 32, 4) | _experts(128, 8, 768),
    "qwen3_vl_moe_text": _family(151936, 2048, 5632, 24, 16, 16) | _experts(60, 4, 1408) | _TIED,
    "qwen3_vl_text": _family(151936, 4096, 22016, 32, 32, 32, head_dim=128),
    "seed_oss": _family(155136, 4096, 27648, 64, 80, 8, head_dim=128),
    "smollm3": _family(128256, 2048, 11008, 36, 16, 4) | _TIED,
    "starcoder2": _family(49152, 3072, 12288, 30, 24, 2, mlp_matrices=2) | _TIED | _window(None),
}

# Models that put images into the token stream of a language model, and that model's usual family.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}

ALIASES = {
    "attention_head_dim": "head_dim",
    "compression_config": "quantization_config",
    "conv_kernel": "mamba_d_conv",
    "dense_intermediate_size": "intermediate_size_mlp",
    "expand": "mamba_expand",
    "expert_ffn_hidden_size": "moe_intermediate_size",
    "ffn_hidden_size": "intermediate_size",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "kv_channels": "head_dim",
    "layers_block_type": "layer_types",
    "mamba_head_dim": "mamba_d_head",
    "mamba_num_heads": "mamba_n_heads",
    "mamba_ssm_cache_dtype": "mamba_ssm_dtype",
    "moe_k": "num_experts_per_tok",
    "moe_num_experts": "num_experts",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "moe_top_k": "num_experts_per_tok",
    "moe_topk": "num_experts_per_tok",
    "multi_query_group_num": "num_key_value_heads",
    "n_embd": "hidden_size",
    "n_groups": "mamba_n_groups",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_routed_experts": "num_experts",
    "num_attention_groups": "num_key_value_heads",
    "num_dense_layers": "first_k_dense_replace",
    "num_experts_per_token": "num_experts_per_tok",
    "num_kv_heads": "num_key_value_heads",
    "num_local_experts": "num_experts",
    "num_shared_experts": "n_shared_experts",
    "padded_vocab_size": "vocab_size",
    "share_expert_dim": "shared_expert_intermediate_size",
    "shared_intermediate_size": "shared_expert_intermediate_size",
    "ssm_state_size": "mamba_d_state",
    "state_size": "mamba_d_state",
    "top_k_experts": "num_experts_per_tok",
    "torch_dtype": "dtype",
}

# Keys that show a cache for which there is no rule here.
UNSUPPORTED = {
    "is_encoder_decoder": "an encoder and a decoder",
    "cross_attention_layers": "cross-attention layers",
    "add_cross_attention": "cross-attention layers",
    "use_cla": "layers that share a KV cache",
    "lru_width": "recurrent layers of an unknown kind",
    "hybrid_layer_ids": "attention that several layers share",
}
