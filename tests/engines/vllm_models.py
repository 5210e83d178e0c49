"""Tiny models with random weights, one for each kind of attention."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.chance import dice

VOCABULARY = 256
WINDOW = 160  # not a whole number of blocks
# How far logits may be apart, since prefills of different lengths round differently.
TOLERANCE = 1e-3
COARSE_TOLERANCE = 0.1  # for 16 bits
IMAGE = 3  # the token that stands for one
LLAMA_BLOCK_BYTES = 128 * 4 * 2 * 2 * 32 * 4  # tokens, layers, K and V, heads, width, float32

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,  # large enough for the prompt to matter
}
_ALTERNATE = ["sliding_attention", "full_attention"] * 2

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma3_text": {
        "sliding_window": WINDOW,
        "layer_types": _ALTERNATE,
        "tie_word_embeddings": True,
    },
    "llama4_text": {
        "attention_chunk_size": 256,
        "no_rope_layer_interval": 2,
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 100,
    },
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "q_lora_rank": 64,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
    "qwen3_next": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "head_dim": 64,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_chunk_size": 64,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"] * 2,
        "conv_dim": 128,
        "block_dim": 128,
        "tie_word_embeddings": True,
    },
    "mamba2": {
        "num_heads": 4,
        "head_dim": 64,
        "state_size": 16,
        "n_groups": 1,
        "intermediate_size": 256,
        "chunk_size": 64,
    },
}

# Their other layers see little of the distant prompt, and would drown the attention that does.
_LOUDER_ATTENTION = {"lfm2": "self_attn.out_proj.weight", "qwen3_next": "self_attn.o_proj.weight"}

OPTIONS = {
    "dtype": "float32",
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 64 << 20,
    "skip_tokenizer_init": True,
    "logprobs_mode": "raw_logits",
    "max_logprobs": -1,
}


def save_model(folder, family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(_LOUDER_ATTENTION.get(family, ())):
            weight.data *= 5
    model.save_pretrained(folder)
    return folder


def save_adapter(folder, seed, decoder="model"):
    """A LoRA for the llama above, which changes its keys and values."""
    torch.manual_seed(seed)
    rank, targets = 8, ["k_proj", "v_proj"]
    width = _COMMON["num_key_value_heads"] * _COMMON["head_dim"]
    shapes = {"lora_A": (rank, _COMMON["hidden_size"]), "lora_B": (width, rank)}
    tensors = {
        f"base_model.model.{decoder}.layers.{layer}.self_attn.{target}.{side}.weight": (
            0.2 * torch.randn(shape)
        )
        for layer in range(_COMMON["num_hidden_layers"])
        for target in targets
        for side, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_vision_model(folder, seed=0):
    """An Idefics 3, as SmolVLM is. Each image takes the place of 144 tokens."""
    torch.manual_seed(seed)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=vision | {"num_hidden_layers": 2, "image_size": 48, "patch_size": 4},
        text_config=_COMMON | {"model_type": "llama"},
        image_token_id=IMAGE,
        scale_factor=1,
        pad_token_id=0,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    words = [f"t{token}" for token in range(VOCABULARY)]
    words[: IMAGE + 1] = (
        "<global-img>",
        "<fake_token_around_image>",
        "<end_of_utterance>",
        "<image>",
    )
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}, "t4")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[: IMAGE + 1])
    size = {"longest_edge": 48}
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size=size, max_image_size=size, do_image_splitting=False
        ),
        transformers.TokenizersBackend(tokenizer_object=tokenizer),
        image_seq_len=144,
    ).save_pretrained(folder)
    return folder


def new_prompt(length):
    """Tokens that no other call, in this test or another, gives."""
    return dice.choices(range(IMAGE + 1, VOCABULARY), k=length)


def assert_same_logits(answer, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(answer.logits[0], expected.logits[0], atol=tolerance)


def differ(one, other):
    """Whether their logits are further apart than rounding could explain, in any dtype."""
    return np.abs(one.logits[0] - other.logits[0]).max() > 4 * COARSE_TOLERANCE
