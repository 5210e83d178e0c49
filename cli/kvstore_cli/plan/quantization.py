"""What a checkpoint's quantisation means for the size of its weights and the dtype of its KV."""

import re
from statistics import mode
from typing import Any, NamedTuple

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.config import Config

PLAIN_BITS = 16
_MXFP4_BITS, _NVFP4_BITS = 4 + 8 / 32, 4 + 8 / 16
_EXCLUSIONS = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
# An exclusion of a whole mixer, or of its output, as in `model.layers.3.self_attn*`.
_MIXER = re.compile(r"(?:layers\.(\d+)\.)?(?:self_attn|linear_attn|mixer)\W*(?:o(?:ut)?_proj\W*)?$")
_OTHER_TOWERS = re.compile("vis|audio|mtp")


class Bits(NamedTuple):
    """For one weight, with its share of the scales."""

    mixers: float = PLAIN_BITS
    dense: float = PLAIN_BITS
    experts: float = PLAIN_BITS


def kv_dtype(config: Config) -> str:
    """As vLLM chooses it, which runs float32 models in 16 bits."""
    settings = _settings(config)
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or ""
    match scheme.upper() if isinstance(scheme, str) else scheme:
        case "FP8" | {"num_bits": 8}:
            return "fp8"
        case "NVFP4" | {"num_bits": 4, "type": "float"}:
            return "nvfp4"
        case "" | "NONE":
            return "float16" if config.dtype == "float16" else "bfloat16"
    raise PlanError(f"the KV cache scheme {scheme!r} is not understood; give --kv-dtype")


def weight_bits(config: Config) -> Bits:
    settings = _settings(config)
    dense, experts = _dense_and_expert_bits(settings)
    if config.expert_dtype == "fp4":
        experts = min(experts, _MXFP4_BITS)
    plain = _plain_mixer_share(settings, config.num_hidden_layers)
    return Bits(plain * PLAIN_BITS + (1 - plain) * dense, dense, experts)


def _settings(config: Config) -> dict[str, Any]:
    """hf_quant_config.json nests them."""
    outer = config.quantization_config or {}
    inner = outer.get("quantization")
    return outer | inner if isinstance(inner, dict) else outer


def _dense_and_expert_bits(settings: dict[str, Any]) -> tuple[float, float]:
    match settings:
        case {"quant_method": "mxfp4"}:
            return PLAIN_BITS, _MXFP4_BITS
        case {"quantized_layers": dict(modules)} if modules:
            experts = [_bits(how) for name, how in modules.items() if ".experts" in name]
            dense = [_bits(how) for name, how in modules.items() if ".experts" not in name]
            rest = 8 if settings.get("quant_method") == "fp8" else PLAIN_BITS
            return mode(dense or [rest]), mode(experts or dense)
        case {"config_groups": dict(groups)} if groups:  # where they differ, experts have the least
            bits = [_bits(group) for group in groups.values()]
            return max(bits), min(bits)
    return _bits(settings), _bits(settings)


def _bits(scheme: Any) -> float:
    match scheme:
        case {"quant_algo": str(name)} if "FP4" in name.upper():
            return _NVFP4_BITS
        case {"quant_algo": str(name)} if name.upper().startswith(("W4A", "INT4")):
            return 4 + _per_weight(16, scheme.get("group_size"))
        case {"quant_algo": str(name)} if "8" in name:
            return 8
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"load_in_8bit": True}:
            return 8
        case {"quant_method": "mxfp8"}:
            return 8 + 8 / 32
        case {"load_in_4bit": True}:
            return 4.5
        case {"quant_method": "awq" | "gptq" | "auto-round", "bits": int(width)} if 0 < width < 32:
            return width + _per_weight(16 + width, scheme.get("group_size", 128))
        case {"weights": {"num_bits": int(width)} as weights} if 0 < width < 32:
            scale_bits = 8 if weights.get("type") == "float" else 16
            return width + _per_weight(scale_bits, weights.get("group_size"))
        case {"quant_algo": None}:  # only the KV is quantised
            return PLAIN_BITS
        case _ if not scheme:
            return PLAIN_BITS
    method = isinstance(scheme, dict) and (scheme.get("quant_algo") or scheme.get("quant_method"))
    raise PlanError(
        f"the planner cannot size weights quantised by {method or scheme!r:.80}; "
        "give their size with --weights"
    )


def _per_weight(bits: int, group_size: object) -> float:
    return bits / group_size if isinstance(group_size, int) and group_size > 0 else 0


def _plain_mixer_share(settings: dict[str, Any], layers: int) -> float:
    """Checkpoints often leave attention at 16 bits, in some layers or in all."""
    lists = [names for key in _EXCLUSIONS if isinstance(names := settings.get(key), list)]
    names = [str(name) for names in lists for name in names if not _OTHER_TOWERS.search(str(name))]
    numbers = {found[1] for name in names if (found := _MIXER.search(name))}
    return 1 if None in numbers else min(len(numbers) / layers, 1)
