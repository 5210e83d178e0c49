"""A model's whole KV cache: its size, and how GPUs divide it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan import mixers, quantization
from kvstore_cli.plan.config import Config
from kvstore_cli.plan.mixers import LayerCache

# The vLLM connector stores a block for so many tokens, and for each of up to so many heads.
_BLOCK_TOKENS, _MOST_COLUMNS = 16, 8


@dataclass(frozen=True)
class Cache:
    dtype: str
    heads: int  # of the queries
    layers: dict[LayerCache, int]  # how many there are of each

    @classmethod
    def of(cls, config: Config, dtype: str = "auto") -> Self:
        if config.unsupported:
            raise PlanError(f"{config.model_type!r} has {config.unsupported[0]}")
        if config.compress_ratios:
            dtype = "fp8"  # vLLM has no other for it
        elif dtype == "auto":
            dtype = quantization.kv_dtype(config)
        layers = Counter(each for mixer in mixers.of_layers(config, dtype) for each in mixer.caches)
        cache = cls(dtype, config.num_attention_heads, dict(layers))
        if not cache.bytes_to_resume(1):
            raise PlanError("none of the config's layers has a cache")
        return cache

    @classmethod
    def given(cls, token_bytes: int, config: Config | None, dtype: str) -> Self:
        """So many bytes for every token, divided as the config's heads are if it has any."""
        heads = config.num_attention_heads if config else 64
        kv_heads = config and (1 if config.kv_lora_rank else config.num_key_value_heads)
        kv_heads = math.gcd(heads, kv_heads or heads)
        layer = LayerCache(
            "latent" if config and config.kv_lora_rank else "attention",
            kv_heads,
            token_bytes / kv_heads,
            pair_flops=4 * config.hidden_size * config.num_hidden_layers if config else 0,
        )
        return cls("bfloat16" if dtype == "auto" else dtype, heads, {layer: 1})

    @property
    def latent(self) -> bool:
        return any(layer.kind == "latent" for layer in self.layers)

    @property
    def kv_heads(self) -> int:
        return max((layer.heads for layer in self.layers if layer.token_bytes), default=0)

    @property
    def bytes_per_token(self) -> int:
        return self._total(lambda layer: layer.token_bytes)

    @property
    def state_bytes(self) -> int:
        return self._total(lambda layer: layer.state_bytes)

    def bytes_to_resume(self, tokens: int, gpus: int = 1) -> int:
        """What a conversation of this length needs to go on, on so many GPUs together."""
        return self._total(lambda layer: layer.bytes_at(tokens), gpus)

    def bytes_saved(self, new_tokens: int, gpus: int = 1) -> int:
        """In a turn: every new token, in windowed layers too, and one state."""
        return self._total(lambda layer: layer.state_bytes + new_tokens * layer.token_bytes, gpus)

    def bytes_attended(self, tokens: int, gpus: int = 1) -> int:
        """What decoding reads for one token."""
        return self._total(lambda layer: layer.bytes_at(min(tokens, layer.reach or tokens)), gpus)

    def _total(self, size: Callable[[LayerCache], float], gpus: int = 1) -> int:
        """Tensor parallelism gives each GPU at least one whole head."""
        layers = self.layers.items()
        return round(sum(n * size(layer) * max(gpus / layer.heads, 1) for layer, n in layers))

    def splits_over(self, gpus: int) -> bool:
        uneven = any(layer.heads % gpus and gpus % layer.heads for layer in self.layers)
        return not uneven and not (self.kv_heads and self.heads % gpus)

    def readers(self, gpus: int) -> int:
        """How many of an engine's GPUs load each stored byte.

        The connector stores one copy for GPUs whose caches are alike in every layer. It cannot
        tell that of states, of NVFP4, or of an index beside ordinary attention.
        """
        kinds = {layer.kind for layer in self.layers}
        if "state" in kinds or (not self.latent and ("index" in kinds or self.dtype == "nvfp4")):
            return 1
        return math.gcd(*(max(gpus // layer.heads, 1) for layer in self.layers))

    def blocks(self, tokens: int, gpus: int) -> int:
        """At most so many are stored for a conversation.

        vLLM groups the layers, as many to a group as there are of the rarest kind.
        """
        groups = math.ceil(sum(self.layers.values()) / min(self.layers.values()))
        columns = max(min(self.kv_heads, _MOST_COLUMNS), gpus // self.readers(gpus))
        return math.ceil(tokens / _BLOCK_TOKENS) * groups * columns

    def attention_flops(self, tokens: int) -> float:
        """To compute a prompt of this length from its start."""
        flops = 0.0
        for layer, count in self.layers.items():
            reach = min(tokens, layer.window or tokens, layer.reach or tokens)
            flops += count * layer.pair_flops * reach * (tokens - reach / 2)
        return flops
