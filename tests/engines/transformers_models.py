"""Tiny Transformers models with random weights, in float32 so that logits compare closely."""

import torch
import transformers

IMAGE_TOKEN, IMAGE_TOKENS = 255, 16
WINDOW = 24  # not a whole number of blocks

_TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # large enough for the prompt to matter
}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_MLA = _EXPERTS | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.1,
}

ATTENTION = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _QWEN_EXPERTS,
    "phi3": {},
    "gpt2": {},
    "bloom": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": _WINDOWED,
    "gemma3_text": _WINDOWED,
    "gemma3n_text": _WINDOWED
    | {
        "num_hidden_layers": 4,
        "layer_types": _WINDOWED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _WINDOWED | {"num_local_experts": 4},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "no_rope_layer_interval": 2,
        "intermediate_size_mlp": 64,
    },
    "deepseek_v3": _MLA,
}
RECURRENT = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "olmo_hybrid": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _QWEN_EXPERTS,
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _QWEN_EXPERTS,
}
IMAGES = {
    "gemma3": {"text_config": _TEXT | _WINDOWED, "mm_tokens_per_image": IMAGE_TOKENS},
    "llava": {"text_config": _TEXT},
    "mistral3": {"text_config": _TEXT | {"sliding_window": None}, "spatial_merge_size": 1},
    "paligemma": {"text_config": _TEXT, "projection_dim": 64},
}
_OTHERS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "deepseek_v32": _MLA,
    "moshi": {"ffn_dim": 64},
    "t5": {"d_ff": 64},
    "cpmant": {"dim_ff": 64, "dim_head": 16},
}


def tiny(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    if family in IMAGES:
        fields = IMAGES[family] | {"vision_config": _VISION, "image_token_index": IMAGE_TOKEN}
        # Configs write to the dicts that they are given.
        fields = {name: dict(x) if isinstance(x, dict) else x for name, x in fields.items()}
        maker = transformers.AutoModelForImageTextToText
    else:
        fields = _TEXT | (ATTENTION | RECURRENT | _OTHERS).get(family, {})
        seq2seq = family == "t5"
        maker = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = maker.from_config(transformers.AutoConfig.for_model(family, **fields | changes)).eval()
    if family == "gemma3":  # it starts as zeros, which would hide the image
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model


def prompt(length, seed=0):
    """Prompts of one seed are prefixes of each other."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, IMAGE_TOKEN, (1, 500), generator=generator)[:, :length]


def with_image(family, ids, at, seed):
    ids = ids.clone()
    ids[:, at : at + IMAGE_TOKENS] = IMAGE_TOKEN
    pixels = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "pixel_values": pixels} | {
        "gemma3": {"token_type_ids": (ids == IMAGE_TOKEN).long()},
        "mistral3": {"image_sizes": torch.tensor([[32, 32]])},
    }.get(family, {})
