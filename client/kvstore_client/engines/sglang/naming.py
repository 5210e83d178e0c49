"""The engine's namespace. SGLang's keys cover only the tokens, images, salt and an adapter's id."""

import logging
import os
import uuid
from importlib.metadata import version
from typing import Any

from sglang.srt import runtime_context as context

from kvstore import Namespace
from kvstore_client.engines import identity

log = logging.getLogger(__name__)

WIDTH = "tp_size"  # a field that only some engines have in their keys

# Loaders that read the weights from the model's path. The usual ones give the same tensors for the
# same files, at any width.
_USUAL_FORMATS = ("auto", "fastsafetensors", "mistral", "npcache", "pt", "safetensors")
_FILE_FORMATS = (*_USUAL_FORMATS, "bitsandbytes", "gguf", "layered", "sharded_state")
_MODEL = (
    "context_length",
    "dtype",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "is_embedding",
    "json_model_override_args",
    "kv_cache_dtype",
    "model_config_parser",
    "model_impl",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "training_free_loop",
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


def identify(config: Any, *, attached_late: bool) -> tuple[Namespace, dict[str, Any]]:
    """What all ranks and pools share, and the settings behind its `layout`.

    `config` is a HiCacheStorageConfig.
    """
    model, settings = context.get_model(), _settings(config)
    space = Namespace(
        identity.model_name(_served_name()),
        model.kv_cache_dtype if model.kv_cache_dtype != "auto" else model.dtype,
        block_tokens=1,  # each pool has its own
        revision=config.extra_config.get("revision") or _model_weights(model, attached_late),
        layout=identity.digest(settings),
        codec=config.extra_config.get("codec"),
    )
    return space, settings


def _served_name() -> str:
    name: str = context.get_serving().served_model_name or context.get_model().model_path
    return name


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
    return _weights(model.model_path, model.revision, model.load_format)


def _weights(path: str, revision: str | None = None, load_format: str | None = None) -> str:
    model = context.get_model()
    return identity.weights(
        path,
        revision,
        model.download_dir,
        load_format="hf" if load_format == "auto" else load_format,  # as vLLM calls SGLang's rule
        remote_code=model.trust_remote_code,
    )


def _settings(config: Any) -> dict[str, Any]:
    """Those that are unset are None."""
    model, drafting = context.get_model(), context.get_spec()
    draft = drafting.speculative_draft_model_path
    draft_format = drafting.speculative_draft_load_format or model.load_format
    files = identity.pick(model, _MODEL_FILES)
    hooks = context.get_observability().forward_hooks
    # SGLang's keys have an adapter's id. One given at start gets its id from its name and path, so
    # its content must be hashed here. One loaded later gets a random id, and needs nothing.
    adapters = {
        adapter.lora_id: _weights(adapter.lora_path)
        for adapter in context.get_lora().lora_paths or ()
    }
    loader = model.load_format, model.model_loader_extra_config
    is_unusual = model.load_format in _FILE_FORMATS and model.load_format not in _USUAL_FORMATS
    # Then a head's bytes may depend on the width, by more than rounding.
    by_width = (
        is_unusual  # each rank may read a file of its own, or quantise its own share
        or _quantises_as_it_loads(model)
        or model.quantization_param_path  # which has scales for each rank
        or hooks
        or config.attn_cp_size > 1
    )
    return {
        "engine": f"sglang {version('sglang')}",
        # SGLang adds the page format and the resolved KV dtype to the model's name.
        "page format": config.model_name.removeprefix(_served_name()).removeprefix("-"),
        # The copying calls order the bytes differently.
        "interface_v1": bool(config.extra_config.get("interface_v1")),
        WIDTH: config.tp_size if by_width else None,
        "pp_size": config.pp_size,
        "layers by stage": os.getenv("SGLANG_PP_LAYER_PARTITION") if config.pp_size > 1 else None,
        "attn_cp_size": config.attn_cp_size,
        "loader": loader if is_unusual else None,
        "lora_paths": adapters or None,
        "forward_hooks": hooks or None,
        "mm_process_config": context.get_mm().mm_process_config or None,
        "mamba_ssm_dtype": context.get_exec().mamba.mamba_ssm_dtype,
        "weight_version": context.get_serving().weight_version,
        "draft": draft and _weights(draft, drafting.speculative_draft_model_revision, draft_format),
        **{name: path and identity.fingerprint(path) for name, path in files.items()},
        **identity.pick(model, _MODEL),
        **identity.pick(context.get_exec().kernel, _KERNELS),
        **identity.pick(drafting, _DRAFT),
    }


def _quantises_as_it_loads(model: Any) -> bool:
    """Each rank then picks the scales for its own share of the weights."""
    if model.modelopt_quant or not model.quantization:
        return bool(model.modelopt_quant)
    in_files = getattr(context.process_model_config().hf_config, "quantization_config", None)
    return not isinstance(in_files, dict) or in_files.get("quant_method") != model.quantization
