"""The planner's reading of a config, against the models that transformers builds from it."""

import json

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import get_layer_types_and_kwargs
from vllm.config.model import ModelArchConfigConvertorBase

from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.config import complete
from kvstore_cli.plan.families import FAMILIES, WRAPPERS
from kvstore_cli.plan.weights import Weights

TOKENS = 11
NEEDED = {"deepseek_v2": {"num_experts_per_tok": 2}, "ministral": {"head_dim": 8}}


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def sparse(family):
    """A config that leaves out all that it may."""
    raw = {"num_hidden_layers": 8, "num_attention_heads": 32, "hidden_size": 2048}
    return raw | NEEDED.get(family, {})


def build(config):
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (AutoModelForCausalLM if causal else AutoModel).from_config(config), causal


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("change", [{}, {"sliding_window": 64, "num_key_value_heads": 2}])
def test_keys_that_are_left_out_mean_what_they_do_to_transformers(family, change):
    raw = sparse(family) | {k: v for k, v in change.items() if k in FAMILIES[family]}
    if family == "gpt2":
        raw.pop("num_key_value_heads", None)
    real = CONFIG_MAPPING[family](**raw)
    ours, full = complete(raw | {"model_type": family}), complete(saved(real))
    assert Cache.of(ours) == Cache.of(full)
    assert Weights.of(ours) == Weights.of(full)

    windows = [layer.get("sliding_window") for layer in get_layer_types_and_kwargs(real)[1]]
    layers = {layer.window: count for layer, count in Cache.of(ours).layers.items()}
    assert layers == {window: windows.count(window) for window in windows}
    with torch.device("meta"):
        model, has_head = build(real)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if not has_head and not ours.tie_word_embeddings:
        parameters += ours.vocab_size * ours.hidden_size
    assert Weights.of(ours).parameters == pytest.approx(parameters, rel=0.005)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_is_as_large_as_a_real_one(family):
    tiny = {
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "hidden_size": 512 if "_vl" in family else 32,  # their rotary sections need heads of 128
        "vocab_size": 16,
        "pad_token_id": 0,
    }
    optional = {
        "intermediate_size": 8,
        "intermediate_size_mlp": 8,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
        "num_experts_per_tok": 1,
        "num_key_value_heads": 4 if "kv_lora_rank" in FAMILIES[family] else 2,
        "kv_lora_rank": 24,
        "sliding_window": 6,
        "use_sliding_window": True,
        "max_window_layers": 2,
        "attention_chunk_size": 6,
    }
    raw = tiny | {key: value for key, value in optional.items() if key in FAMILIES[family]}
    if family == "gpt2":
        del raw["num_key_value_heads"], raw["intermediate_size"]
    raw |= NEEDED.get(family, {})
    config = CONFIG_MAPPING[family](**raw)
    real = DynamicCache(config=config)
    with torch.no_grad():
        build(config)[0](torch.ones(1, TOKENS, dtype=torch.long), past_key_values=real)

    # A window's last place is that of the token being computed, which transformers does not keep.
    real_bytes = sum(
        tensor[0, :, 0].nbytes * (tensor.shape[2] + layer.is_sliding)
        for layer in real.layers
        for tensor in (layer.keys, layer.values)
    )
    ours = Cache.of(complete(raw | {"model_type": family}), "float32")
    assert ours.bytes_to_resume(TOKENS) == real_bytes


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_model_has_the_cache_of_its_language_model(wrapper):
    text = sparse(WRAPPERS[wrapper])
    real = CONFIG_MAPPING[wrapper](text_config=dict(text))
    expected = Cache.of(complete(saved(real.text_config)))
    assert Cache.of(complete({"model_type": wrapper, "text_config": text})) == expected
    assert Cache.of(complete(saved(real))) == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("gpus", [1, 4, 32])
def test_each_gpu_holds_the_heads_that_vllm_gives_it(family, gpus):
    real = CONFIG_MAPPING[family](**sparse(family))
    theirs, ours = ModelArchConfigConvertorBase(real, real), Cache.of(complete(saved(real)))
    if theirs.is_deepseek_mla():
        values = theirs.get_head_size()
    else:
        values = 2 * theirs.get_head_size() * max(theirs.get_total_num_kv_heads() // gpus, 1)
    assert ours.bytes_to_resume(1, gpus) == 2 * values * gpus * real.num_hidden_layers
