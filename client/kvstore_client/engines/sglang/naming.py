"""The engine's namespace. SGLang's keys cover only the tokens, images, salt and an adapter's id."""

import logging
import uuid
from importlib.metadata import version
from typing import Any

from sglang.srt import runtime_context as context

from kvstore import Namespace
from kvstore_client.engines import identity

log = logging.getLogger(__name__)

# Loaders that read the weights from the model's path.
_FILE_FORMATS = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "layered",
    "mistral",
    "npcache",
    "pt",
    "safetensors",
    "sharded_state",
)
_MODEL = (
    "context_length",
    "dtype",
    "indexer_kv_cache_dtype",
    "json_model_override_args",
    "kv_cache_dtype",
    "model_impl",
    "modelopt_quant",
    "quantization",
)
_MODEL_FILES = (
    "decrypted_config_file",
    "modelopt_checkpoint_restore_path",
    "quantization_param_path",
)
_KERNELS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFT = (
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
)


def namespace(config: Any, revision: str | None, *, attached_late: bool) -> Namespace:
    """What all of a rank's pools share. `config` is a HiCacheStorageConfig."""
    model = context.get_model()
    # SGLang's keys have an adapter's id. One given at start gets its id from its name and path, so
    # its content must be hashed here. One loaded later gets a random id, and needs nothing.
    adapters = {
        adapter.lora_id: _weights(adapter.lora_path)
        for adapter in context.get_lora().lora_paths or ()
    }
    return Namespace(
        model.model_path,
        model.kv_cache_dtype if model.kv_cache_dtype != "auto" else model.dtype,
        block_tokens=1,  # each pool has its own
        revision=revision or _model_weights(model, attached_late),
        layout=identity.digest(_settings(config, model)),
        tp_size=config.tp_size,
        tp_rank=config.tp_rank,
        lora=identity.digest(adapters),
    )


def _model_weights(model: Any, attached_late: bool) -> str:
    if model.load_format not in _FILE_FORMATS or model.custom_weight_loader:
        raise ValueError(
            'kvstore cannot see which weights were loaded; name them with the setting "revision"'
        )
    if attached_late or context.get_observability().forward_hooks:
        log.warning(
            'kvstore: without the setting "revision" this engine shares no pages, since %s',
            "its weights may have been updated before the store was attached"
            if attached_late
            else "its forward hooks may change them",
        )
        return uuid.uuid4().hex
    return _weights(model.model_path, model.revision)


def _weights(path: str, revision: str | None = None) -> str:
    return identity.weights(path, revision, context.get_model().download_dir)


def _settings(config: Any, model: Any) -> dict[str, Any]:
    drafting = context.get_spec()
    draft = drafting.speculative_draft_model_path
    files = identity.pick(model, _MODEL_FILES)
    hooks = context.get_observability().forward_hooks
    return {
        "sglang": version("sglang"),
        "format": config.model_name,  # which ends in the page format and the resolved KV dtype
        "zero copy": bool(config.extra_config.get("interface_v1")),  # orders the bytes differently
        "pipeline": (config.pp_rank, config.pp_size),
        "context": (config.attn_cp_rank, config.attn_cp_size),
        "media": context.get_mm().mm_process_config,
        "weight_version": context.get_serving().weight_version,
        "draft": draft and _weights(draft, drafting.speculative_draft_model_revision),
        **{name: path and identity.fingerprint(path) for name, path in files.items()},
        **identity.pick(model, _MODEL),
        **identity.pick(context.get_exec().kernel, _KERNELS),
        **identity.pick(drafting, _DRAFT),
        **({"hooks": hooks} if hooks else {}),
    }
