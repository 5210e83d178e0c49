"""The shape of a model's KV cache, and so its size."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.config import Config

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}


@dataclass(frozen=True)
class Cache:
    dtype: str
    heads: int
    kv_heads: int
    head_values: int  # for one token in one layer: a key and a value, or MLA's one latent
    attended_values: int  # multiplied for each pair of tokens, by one head
    latent: bool
    layers: dict[int | None, int]  # how many keep a window of so many tokens; None is all

    @classmethod
    def of(cls, config: Config, dtype: str = "auto") -> Self:
        heads = config.num_attention_heads
        dtype = _dtype(config) if dtype == "auto" else dtype
        layers = dict(Counter(_layer_windows(config)))
        if config.kv_lora_rank:
            attended = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
            values = config.kv_lora_rank + config.qk_rope_head_dim
            return cls(dtype, heads, 1, values, attended, True, layers)
        kv_heads = config.num_key_value_heads or heads
        values = 2 * (config.head_dim or config.hidden_size // heads)
        if heads % kv_heads or not values:
            raise PlanError(
                f"the config's {heads} heads do not suit its {kv_heads} KV heads or hidden_size"
            )
        return cls(dtype, heads, kv_heads, values, values, False, layers)

    @property
    def bytes_per_token(self) -> int:
        return self.bytes_to_resume(1)

    def bytes_to_resume(self, tokens: int) -> int:
        """One copy of what a conversation of this length needs to go on."""
        kept = sum(count * min(tokens, window or tokens) for window, count in self.layers.items())
        return kept * self.kv_heads * self.head_values * DTYPE_BYTES[self.dtype]

    def splits_over(self, gpus: int) -> bool:
        return not self.heads % gpus and not (self.kv_heads % gpus and gpus % self.kv_heads)

    def copies_on_gpus(self, gpus: int) -> int:
        """Tensor parallelism gives each GPU at least one whole KV head."""
        return max(gpus // self.kv_heads, 1)

    def copies_stored(self, gpus: int) -> int:
        """vLLM tells its connectors that ranks hold the same bytes only for MLA."""
        return 1 if self.latent else self.copies_on_gpus(gpus)

    def attention_flops(self, tokens: int) -> float:
        """To compute a prompt of this length from its start."""
        pairs = 0.0
        for window, count in self.layers.items():
            reach = min(tokens, window or tokens)
            pairs += count * reach * (tokens - reach / 2)
        return 2 * pairs * self.heads * self.attended_values


def _dtype(config: Config) -> str:
    """As vLLM chooses it, which runs float32 models in 16 bits."""
    quantization = config.quantization_config or {}
    scheme = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if not scheme:
        return "float16" if config.dtype == "float16" else "bfloat16"
    if scheme == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
        return "fp8"
    raise PlanError(f"the planner does not understand the KV cache scheme {scheme!r}")


def _layer_windows(config: Config) -> list[int | None]:
    kinds = config.layer_types or [_layer_type(config, n) for n in range(config.num_hidden_layers)]
    if len(kinds) != config.num_hidden_layers:
        raise PlanError(
            f"the config has {config.num_hidden_layers} layers, but {len(kinds)} layer_types"
        )
    # A chunked layer keeps up to one chunk.
    windows = {
        "sliding_attention": config.sliding_window,
        "chunked_attention": config.attention_chunk_size,
    }
    for kind in sorted(set(kinds) - {"full_attention"}):
        if kind not in windows:
            raise PlanError(f"the planner does not understand layers of type {kind!r}")
        if not windows[kind]:
            raise PlanError(f"the config has {kind} layers, but no size for their window")
    return [windows.get(kind) for kind in kinds]


def _layer_type(config: Config, layer: int) -> str:
    if config.attention_chunk_size:
        chunked = (layer + 1) % config.no_rope_layer_interval != 0
        if config.no_rope_layers:
            chunked = any(config.no_rope_layers[layer : layer + 1])
        return "chunked_attention" if chunked else "full_attention"
    pattern = config.sliding_window_pattern
    full = (
        not config.sliding_window
        or config.use_sliding_window is False
        or layer < config.max_window_layers
        or (pattern and (layer + 1) % pattern == 0)
    )
    return "full_attention" if full else "sliding_attention"
