"""The shapes of some well-known models."""


def _config(kind, layers, width, inner, heads, kv_heads, vocabulary, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "torch_dtype": "bfloat16",
    } | more


LLAMA_8B = _config("llama", 32, 4096, 14336, 32, 8, 128256, max_position_embeddings=131072)
LLAMA_70B = _config("llama", 80, 8192, 28672, 64, 8, 128256)
LLAMA_70B_AWQ = LLAMA_70B | {
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}
}
MISTRAL_7B = _config("mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=4096)
MIXTRAL = _config(
    "mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2
)
DEEPSEEK_V3 = _config(
    *("deepseek_v3", 61, 7168, 18432, 128, 128, 129280),
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    n_routed_experts=256,
    quantization_config={"quant_method": "fp8"},
)
# Its text config leaves out all that equals a default, the heads too.
GEMMA_3_4B = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}


# Small models with the structures of today's large ones.
def _small(kind, layers=4, heads=4, kv_heads=2, **more):
    return _config(kind, layers, 256, 512, heads, kv_heads, 1024, **more)


_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = _small(
    "novel_latent",
    kv_heads=4,
    kv_lora_rank=512,
    q_lora_rank=128,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    v_head_dim=128,
    **_EXPERTS,
)
SPARSE = LATENT | {"index_topk": 64, "index_head_dim": 128, "index_n_heads": 32}
DELTA_NET = _small(
    "qwen3_next",
    head_dim=64,
    full_attention_interval=4,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=64,
    linear_conv_kernel_dim=4,
)
MAMBA_HYBRID = _small(
    "nemotron_h",
    hybrid_override_pattern="M*M-",
    attention_head_dim=64,
    mamba_num_heads=8,
    mamba_head_dim=64,
    ssm_state_size=16,
    n_groups=2,
    conv_kernel=4,
    mamba_hidden_act="silu",
    mlp_hidden_act="relu2",
)
TWO_SHAPES = _small(
    "gemma4_text",
    kv_heads=4,
    layer_types=["sliding_attention"] * 3 + ["full_attention"],
    sliding_window=8,
    head_dim=64,
    global_head_dim=128,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
)
BLOCK_SPARSE = _small(
    "minimax_m3",
    head_dim=64,
    sparse_attention_config={
        "sparse_attention_freq": [0, 1, 1, 1],
        "sparse_index_dim": 128,
        "sparse_num_index_heads": 2,
        "sparse_block_size": 128,
        "sparse_topk_blocks": 4,
    },
)
COMPRESSED = _small(
    "deepseek_v4",
    layers=3,
    kv_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    sliding_window=128,
    index_topk=64,
    compress_ratios=[0, 4, 128, 0],
)
