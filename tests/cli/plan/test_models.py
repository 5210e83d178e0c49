import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.config import Config, complete
from kvstore_cli.plan.source import read_config
from kvstore_cli.plan.weights import Weights
from tests.cli.plan import configs
from tests.cli.plan.configs import LLAMA_8B


def sized(raw):
    config = complete(raw)
    return Cache.of(config), Weights.of(config)


@pytest.mark.parametrize(
    ("raw", "token_bytes", "billions", "active_billions"),
    [
        (LLAMA_8B, 131_072, 8.03, 8.03),
        (configs.LLAMA_70B, 327_680, 70.6, 70.6),
        (configs.MIXTRAL, 131_072, 46.7, 12.9),
        (configs.DEEPSEEK_V3, 70_272, 671, 37.5),
        (configs.GEMMA_3_4B, 139_264, 3.88, 3.88),
    ],
)
def test_known_models(raw, token_bytes, billions, active_billions):
    cache, weights = sized(raw)
    assert cache.bytes_per_token == token_bytes
    assert weights.parameters / 1e9 == pytest.approx(billions, rel=0.005)
    assert weights.active_parameters / 1e9 == pytest.approx(active_billions, rel=0.005)


def test_a_window_bounds_what_a_conversation_needs():
    mistral, gemma = sized(configs.MISTRAL_7B)[0], sized(configs.GEMMA_3_4B)[0]
    assert mistral.bytes_to_resume(100) == 100 * 131_072
    assert mistral.bytes_to_resume(30_000) == 4096 * 131_072
    assert gemma.bytes_to_resume(30_000) == (5 * 30_000 + 29 * 1024) * 4096


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_window_that_engines_ignore_is_ignored(kind):
    assert sized(LLAMA_8B | {"model_type": kind, "sliding_window": 64})[0].layers == {None: 32}


@pytest.mark.parametrize(
    ("quantization", "gigabytes", "kv_dtype"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 39.8, "bfloat16"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 72.7, "bfloat16"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 42.7, "bfloat16"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, 72.7, "fp8"),
        (
            {
                "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 128}}},
                "kv_cache_scheme": {"num_bits": 8, "type": "float"},
            },
            39.5,
            "fp8",
        ),
    ],
)
def test_quantised_models(quantization, gigabytes, kv_dtype):
    cache, weights = sized(configs.LLAMA_70B | {"quantization_config": quantization})
    assert (round(weights.size_bytes / 1e9, 1), cache.dtype) == (gigabytes, kv_dtype)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "novel"}, "'novel'"),
        ({"model_type": None}, "model_type"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "'jamba' has recurrent"),
        ({"model_type": "gemma3n", "text_config": {"num_kv_shared_layers": 9}}, "share a KV"),
        ({"model_type": "llava", "text_config": {"model_type": "novel"}}, "'novel'"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "indexer"),
        ({"layer_types": ["full_attention", "linear_attention"] * 16}, "'linear_attention'"),
        ({"layer_types": ["sliding_attention"] * 32}, "no size"),
        ({"layer_types": ["full_attention"]}, "32 layers"),
        ({"kv_lora_rank": 512}, "kv_lora_rank"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"num_key_value_heads": [8, 4]}, "num_key_value_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "--weights"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4}}}, "KV cache scheme"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, named):
    with pytest.raises(PlanError, match=named):
        sized(LLAMA_8B | change)


def test_a_config_without_its_shape_is_refused():
    with pytest.raises(PlanError, match="num_hidden_layers"):
        sized({"model_type": "llama"})


junk = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=3,
)


@given(
    st.sampled_from([LLAMA_8B, configs.MIXTRAL, configs.DEEPSEEK_V3, configs.GEMMA_3_4B]),
    st.dictionaries(st.sampled_from([*Config.model_fields, "text_config"]), junk, max_size=2),
)
def test_a_damaged_config_is_sized_or_refused(raw, damage):
    with contextlib.suppress(PlanError):
        cache, weights = sized(raw | damage)
        assert cache.bytes_per_token > 0 and weights.size_bytes > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_from_its_folder_or_file(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B, indent=1), encoding, newline="\r\n")
    assert read_config(str(tmp_path)) == read_config(f"{tmp_path}/config.json") == LLAMA_8B


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"\xff{", "not JSON"), (b"[]", "not a model")]
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(PlanError, match=cause):
        read_config(str(tmp_path))
