"""The engine's namespace: all of its settings that change a block's bytes."""

import os
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from kvstore import Namespace
from kvstore_client.engines import identity
from kvstore_client.engines.vllm.messages import WorkerLayout
from kvstore_client.engines.vllm.parts import SPAN_TOKENS
from kvstore_client.engines.vllm.unsupported import UnsupportedError

# The fields of vLLM's config that go into a key as they are. The functions below add a few more by
# rules of their own. A test lists every other field, with the reason why it may be left out.
ALWAYS_KEYED = {
    "model_config": (
        "dtype",
        "quantization",
        "quantization_config",
        "code_revision",
        "model_impl",
        "model_class_overrides",
        "disable_sliding_window",
    ),
    "model_config.multimodal_config": (
        "media_io_kwargs",
        "mm_processor_kwargs",
        "mm_encoder_attn_dtype",
        "video_pruning_rate",
        "video_pruning_method",
    ),
    "cache_config": (
        "cache_dtype",
        "kv_cache_dtype_skip_layers",
        "mamba_cache_dtype",
        "mamba_ssm_cache_dtype",
    ),
    "parallel_config": (
        "pipeline_parallel_size",
        "decode_context_parallel_size",
        "cp_kv_cache_interleave_size",
    ),
    "lora_config": ("lora_dtype", "target_modules", "enable_tower_connector_lora"),
}
# Add new fields here, each with its default. An engine that leaves them alone keeps its keys, and
# so still finds the blocks that it stored with an earlier release of the connector.
KEYED_UNLESS_DEFAULT: dict[str, dict[str, Any]] = {
    "attention_config": {"indexer_kv_dtype": "auto"},
    "cache_config": {"sliding_window_cache_dtype": None},
    "load_config": {"ignore_patterns": ["original/**/*"]},
    "speculative_config": {
        "kv_cache_dtype": None,
        "code_revision": None,
        "speculator_options": None,
        "use_heterogeneous_vocab": False,
    },
    "lora_config": {
        "enable_embedding_modules": False,
        "enable_mixed_moe_lora_format": False,
        "enable_moe_shared_loras": False,
    },
}
_LORA = "lora_config"  # it matters only to requests that have an adapter
STOCK_PACKAGES = ("vllm",)  # their code needs no hash, as vLLM's version is in the key

# Loaders that take their weights from somewhere other than the model's path.
_REMOTE_FORMATS = ("ipc_cache", "model_share", "modelexpress", "tensorizer")
# Loaders that pass over a model's usual files for others beside them, which may hold other weights.
_OTHER_FILE_FORMATS = ("mistral", "npcache", "pt", "runai_streamer_sharded", "sharded_state")
# Loaders whose weights may differ from one width to another.
_PER_RANK_FORMATS = ("dummy", "runai_streamer_sharded", "sharded_state")
# Entries of a model's config that are in no key.
_UNSHOWN = {"_name_or_path", "_commit_hash", "name_or_path", "transformers_version"}

# The names of two fields that only some engines have in their keys.
WIDTH, BLOCK_SIZE = "tensor_parallel_size", "block_size"


def namespace(config: Any, revision: str | None, setting: str = "revision") -> Namespace:
    """What all requests share, for blocks that are stored just as each rank holds them."""
    model = config.model_config
    return Namespace(
        model_name(config),
        str(model.dtype).removeprefix("torch."),
        config.cache_config.block_size,
        revision=revision or _weights(model, config.load_config, setting),
        layout=identity.digest(_settings(config)),
        tp_size=config.parallel_config.tensor_parallel_size,
    )


def for_parts(
    config: Any, space: Namespace, layouts: list[WorkerLayout], block_tokens: int
) -> tuple[Namespace, dict[str, Any]]:
    """The namespace for blocks that are stored in parts, and the fields behind it.

    The width and the block size are in it only where the workers' `layouts` name them.
    `block_tokens` is a whole number of blocks in every cache group.
    """
    stages = {(layout.stage, identity.digest(layout.fields)): layout for layout in layouts}
    distinct = [stages[key].fields for key in sorted(stages)]
    fields = {}
    for name in distinct[0]:
        first, *others = values = [each[name] for each in distinct]
        fields[name] = values if any(value != first for value in others) else first
    if len(stages) > config.parallel_config.pipeline_parallel_size:
        fields[WIDTH] = space.tp_size  # the ranks of one stage differ, as in their scales
    layout = identity.digest((space.layout, sorted(stages), fields[WIDTH]))
    if any(each[BLOCK_SIZE] is None for each in distinct):
        block_tokens = SPAN_TOKENS
    space = replace(space, block_tokens=block_tokens, tp_size=1, layout=layout)
    return space, fields | described(config)


def described(config: Any) -> dict[str, Any]:
    """The settings behind a namespace's `layout`, for an operator to compare between engines."""
    settings, model = _settings(config), config.model_config
    fields = {"engine": f"vllm {settings.pop('vllm')}"}
    fields |= {name: value for name, value in settings.items() if value not in (None, [], {})}
    # The digest of the model's config is among those. These fields show where two differ.
    return fields | dict(_flattened("config", model.hf_text_config.to_diff_dict()))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield name, value
        return
    for key in sorted(value.keys() - _UNSHOWN, key=str):
        yield from _flattened(f"{name}.{key}", value[key])


def model_name(config: Any) -> str:
    return identity.model_name(config.model_config.served_model_name)


def adapter_fingerprint(lora_request: Any) -> str:
    return identity.weights(os.path.expanduser(lora_request.lora_path))


def adapter_name(config: Any, fingerprint: str) -> str:
    return identity.digest((fingerprint, adapter_settings(config)))


def adapter_settings(config: Any) -> dict[str, Any]:
    return _keyed_fields(config, _LORA)


def _weights(model: Any, load: Any, setting: str) -> str:
    ask = f'name them with "{setting}" in kv_connector_extra_config'
    if model.model_weights or load.load_format in _REMOTE_FORMATS:
        raise UnsupportedError(f"it cannot see which weights the engine has loaded; {ask}")
    try:
        return _name_of_files(model, load)
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"it cannot identify the weights ({error}); {ask}") from error


def _name_of_files(model: Any, load: Any) -> str:
    return identity.weights(
        model.model,
        model.revision,
        load.download_dir,
        load_format=load.load_format,
        remote_code=model.trust_remote_code,
    )


def _settings(config: Any) -> dict[str, Any]:
    model = config.model_config
    settings = {"vllm": vllm.__version__, "config": identity.config_digest(model.hf_config)}
    for section in (ALWAYS_KEYED.keys() | KEYED_UNLESS_DEFAULT.keys()) - {_LORA}:
        settings |= _keyed_fields(config, section)
    return settings | dict(_special_cases(config))


def _keyed_fields(config: Any, section: str) -> dict[str, Any]:
    values = attrgetter(section)(config)
    fields = identity.pick(values, ALWAYS_KEYED.get(section, ()))
    for name, default in KEYED_UNLESS_DEFAULT.get(section, {}).items():
        # The engine may lack this section, and its version of vLLM may lack this field.
        if (value := getattr(values, name, default)) != default:
            fields[f"{section}.{name}"] = value
    return fields


def _special_cases(config: Any) -> Iterator[tuple[str, Any]]:
    """Settings that change the bytes only in some engines."""
    model, load, drafting = config.model_config, config.load_config, config.speculative_config
    if load.load_format == "dummy":
        yield "random weights", model.seed
    if load.load_format in _OTHER_FILE_FORMATS:
        yield "files", (load.load_format, load.model_loader_extra_config.get("pattern"))
    if load.load_format in _PER_RANK_FORMATS or _quantises_as_it_loads(model):
        yield WIDTH, config.parallel_config.tensor_parallel_size
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        # This kind of RoPE picks its factors by the length that the engine was started with.
        yield "max_model_len", model.max_model_len
    if layers := _layers_with_plain_activations(model.quantization_config):
        yield "plain activations", layers
    if scales := getattr(model.multimodal_config, "mm_encoder_fp8_scale_path", None):
        yield "encoder scales", identity.fingerprint(scales)
    # A draft model's layers are in the cache too.
    draft = drafting and drafting.draft_model_config
    if draft and (draft.model, draft.revision) != (model.model, model.revision):
        # Not every runner heeds a draft's own load config, so with one, all formats count.
        load_format = None if drafting.draft_load_config else load.load_format
        where = draft.model, draft.revision, load.download_dir
        yield "draft", identity.weights(*where, load_format=load_format)
    if drafting and drafting.quantization not in (None, model.quantization):
        yield "draft quantization", drafting.quantization
    if current_platform.is_rocm() and envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT:
        # The kernels then reorder a block's bytes, which the cache's shape does not show.
        yield "shuffled", True
    if current_platform.is_out_of_tree() and config.additional_config:
        # vLLM's own platforms only choose kernels by this. A plug-in may lay out its cache by it.
        yield "platform", config.additional_config
    for module, name in _worker_and_model_classes(config):
        if module.partition(".")[0] not in STOCK_PACKAGES:
            yield f"code of {module}.{name}", identity.source(module)


def _quantises_as_it_loads(model: Any) -> bool:
    """Each rank then picks the scales for its own share of the weights."""
    in_files = model.model_arch_config.quantization_config
    return bool(model.quantization_config or (model.quantization and not in_files))


def _worker_and_model_classes(config: Any) -> Iterator[tuple[str, str]]:
    """The module and name of each. They are not imported, which could start CUDA here."""
    module, _, name = config.parallel_config.worker_cls.rpartition(".")
    if module:
        yield module, name
    entry = config.model_config.registry.models.get(config.model_config.architecture)
    if kind := getattr(entry, "model_cls", None):
        yield kind.__module__, kind.__name__
    elif entry:
        yield entry.module_name, entry.class_name


def _layers_with_plain_activations(quantization: Any) -> set[str]:
    """`activation: null` turns their quantisation off, yet prints as if it had been left out."""
    if quantization is None:
        return set()
    specs = {"linear": quantization.linear, "moe": quantization.moe, **(quantization.targets or {})}
    return {
        layers
        for layers, spec in specs.items()
        if "activation" in getattr(spec, "fields_set", ()) and spec.activation is None
    }
