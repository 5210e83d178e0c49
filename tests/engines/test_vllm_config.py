"""Every field of vLLM's config either goes into the keys, or is known not to change the cache."""

import dataclasses
import typing
from collections import Counter
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import LoRAConfig, MultiModalConfig, VllmConfig
from vllm.config.quantization import QuantizationConfigArgs
from vllm.platforms import CpuArchEnum, current_platform

from kvstore_client import Client
from kvstore_client.engines import identity
from kvstore_client.engines.vllm import naming
from tests.engines.vllm_stand_in import gpu_config, ngram_drafts, save_model, stand_in_engines
from tests.engines.vllm_stand_in_worker import OLDEST
from tests.engines.vllm_unkeyed import UNKEYED


def paths(sections):
    return [f"{section}.{name}".lstrip(".") for section in sections for name in sections[section]]


def fields(kind=VllmConfig, prefix="", whole=()):
    """Paths such as `cache_config.block_size`. It does not look into those that are `whole`."""
    for field in dataclasses.fields(kind):
        path = prefix + field.name
        inner = [*filter(dataclasses.is_dataclass, (field.type, *typing.get_args(field.type)))]
        yield from fields(inner[0], f"{path}.", whole) if inner and path not in whole else [path]


def assign(config, path, value):
    section, _, name = path.rpartition(".")
    setattr(attrgetter(section)(config) if section else config, name, value)


def key(config):
    """All that the config adds to the key of a request that has an adapter."""
    return naming.namespace(config, None), identity.digest(naming.adapter_settings(config))


@pytest.fixture
def config(tmp_path):
    """Has every section that is keyed, with its defaults."""
    config = gpu_config(save_model(tmp_path))
    config.lora_config = LoRAConfig()
    config.model_config.multimodal_config = MultiModalConfig()
    config.speculative_config = ngram_drafts(config, 3)
    return config


KEYED = paths(naming.ALWAYS_KEYED) + paths(naming.KEYED_UNLESS_DEFAULT)
SNAPSHOT = f"/cache/models--org--other/snapshots/{'0a' * 20}"
# The fields that naming.py has a rule for: a new value, and what else it takes for that to matter.
KEYED_BY_RULE = {
    "additional_config": ({"pack_kv": True}, {}),
    "model_config.model": (SNAPSHOT, {"speculative_config": None}),
    "model_config.revision": ("v2", {"model_config.model": "org/model"}),
    "model_config.served_model_name": ("other", {}),
    "model_config.hf_config": (SimpleNamespace(to_dict=dict), {}),
    "model_config.seed": (1, {"load_config.load_format": "dummy"}),
    "model_config.max_model_len": (
        99,
        {"model_config.hf_text_config.rope_parameters": {"rope_type": "longrope"}},
    ),
    "model_config.multimodal_config.mm_encoder_fp8_scale_path": (__file__, {}),
    "cache_config.block_size": (32, {}),
    "parallel_config.tensor_parallel_size": (2, {}),
    "parallel_config.worker_cls": (f"{__name__}.Worker", {}),
    "load_config.load_format": ("pt", {}),
    "load_config.model_loader_extra_config": (
        {"pattern": "tuned-{rank}-{part}.safetensors"},
        {"load_config.load_format": "sharded_state"},
    ),
    "speculative_config.draft_model_config": (SimpleNamespace(model=SNAPSHOT, revision=None), {}),
    "speculative_config.quantization": ("fp8", {}),
}
CLASSED = Counter([*KEYED, *KEYED_BY_RULE]) + Counter(
    path
    for sections in UNKEYED.values()
    for path in paths({section: names.split() for section, names in sections.items()})
)
FIELDS = set(fields(whole=CLASSED))


def test_every_field_is_classed_once():
    assert not sorted(FIELDS - CLASSED.keys()), (
        "read what these fields do, and add each to naming.py or to vllm_unkeyed.py"
    )
    assert not [path for path, count in CLASSED.items() if count > 1]


@pytest.mark.parametrize("path", [path for path in KEYED if path in FIELDS])
def test_a_keyed_field_changes_the_key(config, path):
    before = key(config)
    values = {
        "model_config.quantization_config": QuantizationConfigArgs(ignore=["a"]),
        "model_config.model_class_overrides": {"Unused": "unused:Unused"},
    }
    assign(config, path, values.get(path, "other"))
    assert key(config) != before


@pytest.mark.parametrize("path", KEYED_BY_RULE)
def test_a_field_with_a_rule_changes_the_key_where_it_matters(config, path, monkeypatch):
    def stand_in_for_hub_cache(model, name, cache_dir, revision):
        return f"/cache/commit-of-{revision}/{name}"

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", stand_in_for_hub_cache)
    monkeypatch.setattr(type(current_platform), "is_out_of_tree", lambda _: True)
    value, conditions = KEYED_BY_RULE[path]
    for condition in conditions.items():
        assign(config, *condition)
    before = key(config)
    assign(config, path, value)
    assert key(config) != before


@pytest.mark.parametrize(
    "changes",
    [
        {"additional_config": {"gdn_prefill_backend": "triton"}},
        {"load_config.load_format": "fastsafetensors"},
        {"model_config.seed": 1, "model_config.max_model_len": 99},
    ],
    ids=str,
)
def test_a_field_with_a_rule_leaves_the_key_alone_elsewhere(config, changes):
    before = key(config)
    for change in changes.items():
        assign(config, *change)
    assert key(config) == before


@pytest.mark.parametrize("part", ["worker", "model"])
def test_an_edit_to_a_class_of_your_own_changes_the_key(
    config, part, tmp_path_factory, monkeypatch
):
    monkeypatch.syspath_prepend(folder := tmp_path_factory.mktemp("code"))
    keys = [key(config)]
    if part == "worker":
        config.parallel_config.worker_cls = "mine.Mine"
    else:
        architecture, registry = config.model_config.architecture, config.model_config.registry
        monkeypatch.setattr(registry, "models", dict(registry.models))
        registry.register_model(architecture, "mine:Mine")
    for code in "scale = 1", "scale = 2.5", "scale = 1":
        (folder / "mine.py").write_text(code)
        keys.append(key(config))
    assert len(set(keys)) == 3 and keys[1] == keys[3]


def test_a_draft_from_another_branch_of_the_model_changes_the_key(config, monkeypatch):
    monkeypatch.setattr(identity, "weights", lambda model, revision, *_, **__: f"{revision}")
    keys = {key(config)}
    for revision in "draft-1", "draft-2":
        draft = SimpleNamespace(model=config.model_config.model, revision=revision)
        config.speculative_config.draft_model_config = draft
        keys.add(key(config))
    assert len(keys) == 3


def test_a_draft_is_named_by_the_files_that_are_loaded(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    config.speculative_config.draft_model_config = SimpleNamespace(model=str(folder), revision=None)
    keys = []
    for file in "model.safetensors", "pytorch_model.bin":
        (folder / file).touch()
        keys.append(key(config))
    assert keys[0] == keys[1]


def test_a_draft_that_inherits_the_models_quantization_adds_nothing(config):
    config.model_config.quantization = "fp8"
    before = key(config)
    config.speculative_config.quantization = "fp8"
    assert key(config) == before


@pytest.mark.skipif(OLDEST, reason="it reads `activation: null` as the default")
def test_turning_off_the_quantization_of_activations_changes_the_key(config):
    keys = set()
    for activation in ({}, {"activation": None}):
        linear = {"weight": "mxfp4", **activation}
        config.model_config.quantization_config = QuantizationConfigArgs(linear=linear)
        keys.add(key(config))
    assert len(keys) == 2


def test_a_cache_that_rocm_shuffles_has_other_keys(config, monkeypatch):
    before = key(config)
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    assert key(config) == before
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    assert key(config) != before


def test_weights_copied_from_a_peer_must_be_named(config):
    config.load_config.load_format = "model_share"
    with pytest.raises(ValueError, match="cannot see which weights"):
        naming.namespace(config, None)
    assert naming.namespace(config, "v1").revision == "v1"


# What the two tests below must give, or an upgrade starts cold. vLLM's version is in every key.
RELEASED = {
    "0.32.0": {
        "settings": "c39adb3ddcb0ba706dbc56dfea6351958288286ca4174eccfdea58a9e094b757",
        "keys": "b039b2e98957b1577d16dda3777b04adb15b4c25c4b11fa1e02af4097dda6c76",
    },
    "0.36.0": {
        "settings": "375dd396ef1d6219c1dff96ced52f9f69b7ab6d1786f9bd49e0ce7c07fec4a12",
        "keys": "3c28cab9b7f6cd0d0ef101eaea490ec0aafff0b928f8b24300a871d371601f52",
    },
}
RELEASED_ADAPTER = "86cded5de52ad117538bf842b634dcbcc3f8b5b67f863e1a81654f595f67ec22"


@pytest.fixture
def stock_model(monkeypatch):
    """Has the stand-in count as one of vLLM's own models."""
    monkeypatch.setattr(naming, "STOCK_PACKAGES", (*naming.STOCK_PACKAGES, "tests"))


@pytest.mark.usefixtures("stock_model")
def test_default_settings_have_the_digests_of_the_released_connector(config):
    space, adapter = key(config)
    assert space.layout == RELEASED[vllm.__version__]["settings"]
    assert adapter == RELEASED_ADAPTER


@pytest.mark.usefixtures("stock_model")
def test_an_engine_saves_under_the_keys_that_stores_already_have(store, monkeypatch):
    saved, put = [], Client.put

    def noting_put(client, keys, *args, **options):
        saved.extend(key.hex() for key in keys)
        return put(client, keys, *args, **options)

    monkeypatch.setattr(Client, "put", noting_put)
    # The kind of processor is in the keys too.
    monkeypatch.setattr(type(current_platform), "get_cpu_architecture", lambda *_: CpuArchEnum.X86)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    with stand_in_engines() as start:
        engine = start(store.address, ranks=2)
        engine.generate(range(40))
        engine.settle()
    assert identity.digest(sorted(saved)) == RELEASED[vllm.__version__]["keys"]
