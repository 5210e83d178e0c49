import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.config import Config, complete
from kvstore_cli.plan.families import ALIASES
from kvstore_cli.plan.model import Model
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
    assert (
        sized(LLAMA_8B | {"model_type": kind, "sliding_window": 64})[0].bytes_to_resume(99)
        == 99 * 131_072
    )


@pytest.mark.parametrize(
    ("raw", "token_bytes", "state_bytes"),
    [
        (configs.LATENT, 4 * 1152, 0),
        (configs.SPARSE, 4 * (1152 + 132), 0),
        (configs.SPARSE | {"index_topk_pattern": "FSSF"}, 4 * 1152 + 2 * 132, 0),
        (
            configs.SPARSE
            | {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
            4 * (656 + 132),
            0,
        ),
        (configs.DELTA_NET, 512, 3 * 2 * (384 * 3 + 256 * 32)),
        (configs.DELTA_NET | {"mamba_ssm_dtype": "float32"}, 512, 3 * (2 * 384 * 3 + 4 * 256 * 32)),
        (configs.MAMBA_HYBRID, 512, 2 * (2 * 576 * 3 + 4 * 512 * 16)),
        (configs.TWO_SHAPES, 3 * 1024 + 512, 0),
        (configs.TWO_SHAPES | {"num_kv_shared_layers": 2}, 2 * 1024, 0),
        (configs.BLOCK_SPARSE, 4 * 512 + 3 * 256, 0),
        (
            configs.COMPRESSED,
            round((584 + 132) / 4 + 584 / 128),
            3 * 128 * 584 + 4 * (8 * 2560 + 128 * 1024),
        ),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_cache_is_sized_by_its_structure_whatever_its_name(raw, token_bytes, state_bytes, nested):
    raw = raw | {"model_type": "novel"}
    if nested:
        raw = {"model_type": "novel_vl", "text_config": raw}
    cache = sized(raw)[0]
    assert (cache.bytes_per_token, cache.state_bytes) == (token_bytes, state_bytes)
    assert complete(raw).unread == []


@pytest.mark.parametrize(
    ("raw", "gpus", "readers"),
    [
        (LLAMA_8B, 8, 1),
        (LLAMA_8B, 16, 2),
        (configs.SPARSE, 4, 4),
        (configs.TWO_SHAPES, 4, 1),
        (configs.DELTA_NET, 4, 1),
        (configs.BLOCK_SPARSE, 4, 1),
    ],
)
def test_gpus_share_a_stored_copy_only_if_all_their_layers_are_alike(raw, gpus, readers):
    assert sized(raw)[0].readers(gpus) == readers


@pytest.fixture
def read(tmp_path):
    def run(raw, folder="model", beside=None, token_bytes=None, weight_bytes=None):
        (path := tmp_path / folder).mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(raw))
        if beside:
            (path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
        return Model.read(str(path), "auto", token_bytes, weight_bytes)

    return run


@pytest.mark.parametrize(
    ("more", "gigabytes", "token_bytes"),
    [
        ({}, 42.7, 163_840),
        ({"kv_cache_quant_algo": None}, 42.7, 327_680),
        ({"kv_cache_quant_algo": "NVFP4"}, 42.7, 92_160),
        ({"exclude_modules": [f"model.layers.{n}.self_attn*" for n in range(80)]}, 60.1, 163_840),
        ({"exclude_modules": ["lm_head", "re:.*self_attn.*"]}, 60.1, 163_840),
        ({"exclude_modules": ["model.visual.self_attn*", "*.self_attn.q_norm"]}, 42.7, 163_840),
    ],
)
def test_quantisation_is_read_from_the_file_beside_the_config(read, more, gigabytes, token_bytes):
    beside = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"} | more
    model = read(configs.LLAMA_70B, "llama-NVFP4", beside)
    assert round(model.weights.size_bytes / 1e9, 1) == gigabytes
    assert (model.cache.bytes_per_token, model.warnings) == (token_bytes, [])


@pytest.mark.parametrize(
    ("change", "folder", "named"),
    [
        ({}, "llama-NVFP4", "hf_quant_config.json"),
        ({"model_type": "novel", "kv_sharing_span": 2}, "model", "kv_sharing_span"),
        ({"model_type": "novel", "sliding_window": 64}, "model", "sliding_window"),
    ],
)
def test_a_size_that_may_be_wrong_is_warned_of(read, change, folder, named):
    (warning,) = read(LLAMA_8B | change, folder).warnings
    assert named in warning


def test_given_sizes_stand_in_for_what_is_not_understood(read):
    odd = LLAMA_8B | {"layer_types": ["novel_attention"] * 32}
    with pytest.raises(PlanError, match="--kv-bytes-per-token"):
        read(odd)
    assert read(odd, token_bytes=1001).cache.bytes_to_resume(10) == 10_010
    with pytest.raises(PlanError, match="--weights"):
        read({}, token_bytes=1001)
    assert read({}, token_bytes=1001, weight_bytes=10**9).weights.size_bytes == 10**9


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
        ({"model_type": None}, "model_type"),
        ({"model_type": "griffin", "lru_width": 16}, "'griffin' has recurrent"),
        ({"model_type": "llava", "text_config": {"model_type": "novel"}}, "has no vocab_size"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder"),
        ({"layer_types": ["full_attention", "linear_attention"] * 16}, "recurrent layers"),
        ({"layer_types": ["full_attention", "novel"] * 16}, "'novel'"),
        ({"layer_types": ["sliding_attention"] * 32}, "no size"),
        ({"layer_types": ["full_attention"]}, "32 layers"),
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
    st.sampled_from(
        [raw for name, raw in vars(configs).items() if name.isupper() and name[0] != "_"]
    ),
    st.dictionaries(
        st.sampled_from([*Config.model_fields, *ALIASES, "text_config", "block_configs"]),
        junk,
        max_size=2,
    ),
)
def test_a_damaged_config_is_sized_or_refused(raw, damage):
    with contextlib.suppress(PlanError):
        cache, weights = sized(raw | damage)
        assert cache.bytes_to_resume(1) > 0 and weights.size_bytes > 0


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
