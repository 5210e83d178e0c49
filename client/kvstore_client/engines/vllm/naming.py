"""The engine's namespace: all of its settings that change a block's bytes."""

import os
from typing import Any

import vllm

from kvstore import Namespace
from kvstore_client.engines import identity
from kvstore_client.engines.vllm.refusals import UnsupportedError

# Loaders that take their weights from somewhere other than the model's path.
_REMOTE_FORMATS = ("ipc_cache", "modelexpress", "tensorizer")

_MODEL = (
    "dtype",
    "quantization",
    "quantization_config",
    "code_revision",
    "model_impl",
    "model_class_overrides",
    "disable_sliding_window",
)
_CACHE = ("cache_dtype", "kv_cache_dtype_skip_layers", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
_PARALLEL = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "cp_kv_cache_interleave_size",
)
_MEDIA = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_LORA = ("lora_dtype", "target_modules", "enable_tower_connector_lora")


def namespace(config: Any, revision: str | None) -> Namespace:
    """What all requests share. Workers' layouts, adapters and salts are added to it later."""
    model = config.model_config
    return Namespace(
        model_name(config),
        str(model.dtype).removeprefix("torch."),
        config.cache_config.block_size,
        revision=revision or _weights(model, config.load_config),
        layout=identity.digest(_settings(config)),
        tp_size=config.parallel_config.tensor_parallel_size,
    )


def model_name(config: Any) -> str:
    return identity.model_name(config.model_config.served_model_name)


def adapter_fingerprint(lora_request: Any) -> str:
    return identity.weights(os.path.expanduser(lora_request.lora_path))


def adapter_settings(config: Any) -> dict[str, Any]:
    return identity.pick(config.lora_config, _LORA)


def _weights(model: Any, load: Any) -> str:
    ask = 'name them with "revision" in kv_connector_extra_config'
    if model.model_weights or load.load_format in _REMOTE_FORMATS:
        raise UnsupportedError(f"it cannot see which weights the engine has loaded; {ask}")
    try:
        return identity.weights(model.model, model.revision)
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"it cannot identify the weights ({error}); {ask}") from error


def _settings(config: Any) -> dict[str, Any]:
    model, drafting = config.model_config, config.speculative_config
    settings = {
        "vllm": vllm.__version__,
        "config": identity.config_digest(model.hf_config),
        **identity.pick(model, _MODEL),
        **identity.pick(config.cache_config, _CACHE),
        **identity.pick(config.parallel_config, _PARALLEL),
        **identity.pick(model.multimodal_config, _MEDIA),
    }
    if config.load_config.load_format == "dummy":
        settings["random weights"] = model.seed
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        # This kind of RoPE picks its factors by the length that the engine was started with.
        settings["max_model_len"] = model.max_model_len
    if (draft := drafting and drafting.draft_model_config) and draft.model != model.model:
        # A draft model's layers are in the cache too.
        settings["draft"] = identity.weights(draft.model, draft.revision)
    return settings
