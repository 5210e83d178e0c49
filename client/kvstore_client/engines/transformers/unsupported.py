"""What a stored prefix cannot serve. Such a model is refused; such a call bypasses the store."""

import math
from typing import Any

import torch
from transformers import DynamicLayer, GenerationMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from kvstore_client.engines.transformers.caches import Layout, PrefillCache, cache_argument
from kvstore_client.engines.transformers.naming import tensors_of
from kvstore_client.engines.transformers.prompt import IMAGE_INPUTS, TOKEN_TYPES

# Each family has its own code for going on from a recurrent state, and for placing images, and
# some of it assumes a prefill from position 0. These were compared with a plain `generate`.
RECURRENT_FAMILIES = (
    "bamba",
    "falcon_h1",
    "granitemoehybrid",
    "lfm2",
    "nemotron_h",
    "olmo_hybrid",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
)
IMAGE_FAMILIES = ("gemma3", "llava", "mistral3")
# These fail, or give other logits, when a prefill comes in two parts.
_ONE_PREFILL_FAMILIES = ("moshi", "prophetnet", "xlm")

_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_RECURRENT_LAYERS = ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")
_EMPTY_LAYER = "DummyLayer"
# Arguments of `generate` that do not change what it computes for the prompt.
_HARMLESS = frozenset(
    {
        "attention_mask",
        "logits_processor",
        "negative_prompt_attention_mask",
        "negative_prompt_ids",
        "prefix_allowed_tokens_fn",
        "stopping_criteria",
        "streamer",
        "tokenizer",
    }
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_NEED_WHOLE_PREFILL = ("prefill_chunk_size", "token_healing")


class UnsupportedModelError(ValueError):
    pass


def refusal(model: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"kvstore cannot serve {type(model).__name__}: {reason}")


def model_obstacle(model: Any) -> str | None:
    config = model.config
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        return "an encoder reads the whole prompt at once"
    if not isinstance(model, GenerationMixin):
        return "it has no `generate`"
    if text is not config and config.model_type not in IMAGE_FAMILIES:
        return f"of the models with several inputs, only {', '.join(IMAGE_FAMILIES)} are supported"
    if not cache_argument(model) or not model._supports_default_dynamic_cache():
        return "it has no cache, or one of its own kind"
    if text.model_type in _ONE_PREFILL_FAMILIES:
        return "it cannot go on from part of a prompt"
    if _looks_ahead(text):
        return "its tokens attend to later ones"
    recurrent = _RECURRENT_LAYERS if text.model_type in RECURRENT_FAMILIES else ()
    for layer in PrefillCache(config=config).layers:
        if (kind := type(layer).__name__) not in (*_ATTENTION_LAYERS, *recurrent, _EMPTY_LAYER):
            return f"its cache has a {kind}, not supported for this family"
    return _weights_obstacle(model) or _adapter_obstacle(model)


def probe_obstacle(config: Any, cache: PrefillCache, tokens: int) -> str | None:
    """What saving and restoring this prefill would lose, or None if nothing."""
    attended = cache.attended or {}
    attending = {n for n, layer in enumerate(cache.layers) if isinstance(layer, DynamicLayer)}
    tensors = [tensor for pair in attended.values() for tensor in pair]
    regular = all(t.ndim == 4 and (t.shape[0], t.shape[2]) == (1, tokens) for t in tensors)
    if not attended or attended.keys() != attending or not regular:
        return "its cache is not a key and a value for each token and layer"
    layout, restored = Layout(cache, tokens), PrefillCache(config=config)
    restored.set_states(layout.states, tokens)
    layout.fill(restored, layout.in_order(attended), 1)
    for original, copy in zip(cache.layers, restored.layers, strict=True):
        for name, value in vars(original).items():
            if not _same(value, getattr(copy, name, None)):
                return f"its cache has {name!r}, which would not be restored"
    return None


def call_obstacle(model: Any, ids: Any, settings: Any, inputs: dict[str, Any]) -> str | None:
    """`settings` is the call's GenerationConfig, and `inputs` the rest of its arguments."""
    given = {name for name, value in inputs.items() if value is not None}
    for_images = {*IMAGE_INPUTS, TOKEN_TYPES} if model.config.model_type in IMAGE_FAMILIES else ()
    if unknown := sorted(given.difference(_HARMLESS, for_images)):
        return f"it was given {unknown[0]}"
    if ids is None or ids.ndim != 2 or len(ids) != 1:
        return "it was not given exactly one prompt"
    if _is_padded(ids, inputs.get("attention_mask"), settings):
        return "the prompt is padded or masked"
    if reason := _image_obstacle(model.config, ids, inputs):
        return reason
    if ids.shape[1] >= _steady_rope_tokens(model.config.get_text_config()):
        return "at this length, the model's RoPE depends on how long the prompt is"
    if any(module.training for module in model.modules()):
        return "the model is in training mode"
    if not settings.use_cache or settings.cache_implementation not in (None, "dynamic"):
        return "it does not use the default cache"
    if (mode := settings.get_generation_mode()) not in _MODES:
        return f"it uses {mode.value}"
    return next((f"it uses {n}" for n in _NEED_WHOLE_PREFILL if getattr(settings, n)), None)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return all(_same(value, second.get(key)) for key, value in first.items())
    if torch.is_tensor(first) or torch.is_tensor(second):
        return type(first) is type(second) and bool(torch.equal(first, second))
    return bool(first == second)


def _looks_ahead(config: Any) -> bool:
    return (
        getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "is_causal", True) is False
        # An encoder such as BERT, under a head for generating.
        or (
            config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
            and not getattr(config, "is_decoder", True)
        )
    )


def _weights_obstacle(model: Any) -> str | None:
    if (model.tp_size or 1) > 1:
        return "its ranks could each restore a different length"
    for name, tensor in tensors_of(model).items():
        if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
            return f"{name} is offloaded, sharded or wrapped, so its bytes cannot be identified"
    return None


def _adapter_obstacle(model: Any) -> str | None:
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None):
            return f"the adapter {name!r} acts on a token depending on later ones"
    return None


def _is_padded(ids: Any, mask: Any, settings: Any) -> bool:
    if mask is not None:
        return bool(mask.shape != ids.shape or (mask != 1).any())
    # Without a mask, `generate` hides the padding token, unless that also ends a text.
    pad, ends = settings.pad_token_id, settings.eos_token_id
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    return pad is not None and pad not in ends and bool((ids == pad).any())


def _image_obstacle(config: Any, ids: Any, inputs: dict[str, Any]) -> str | None:
    has_images = inputs.get("pixel_values") is not None
    if has_images and not (ids == config.image_token_id).any():
        return "the prompt has no place for its images"
    if (types := inputs.get(TOKEN_TYPES)) is not None:
        expected = (ids == config.image_token_id) & has_images
        if types.shape != ids.shape or (types != expected).any():
            return f"its {TOKEN_TYPES} mark more or less than the images"
    return None


def _steady_rope_tokens(config: Any) -> float:
    """Dynamic RoPE and LongRoPE change their frequencies from this length on."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit = math.inf
    for kind in [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]:
        if "dynamic" in kind.get("rope_type", ""):
            limit = min(limit, config.max_position_embeddings)
        elif kind.get("rope_type") == "longrope":
            limit = min(limit, kind["original_max_position_embeddings"])
    return limit
