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
