"""A model as the planner sees it: from its config, or from sizes that the user gives."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.config import Config, complete
from kvstore_cli.plan.source import read_config
from kvstore_cli.plan.weights import Weights

_QUANTISED_NAME = re.compile(r"fp[48]|int[48]|awq|gptq|w[48]a\d|[48]bit", re.IGNORECASE)


@dataclass(frozen=True)
class Model:
    name: str
    config: Config | None  # None if it could not be understood
    cache: Cache
    weights: Weights
    warnings: list[str]

    @classmethod
    def read(
        cls, name: str, kv_dtype: str, token_bytes: int | None, weight_bytes: int | None
    ) -> Self:
        raw = read_config(name)
        try:
            config = complete(raw)
            weights = Weights.of(config, weight_bytes)
        except PlanError as error:
            if not (token_bytes and weight_bytes):
                both = "; or give both --kv-bytes-per-token and --weights"
                raise PlanError(f"{error}{both * ('--weights' not in str(error))}") from None
            cache = Cache.given(token_bytes, None, kv_dtype)
            warning = f"The model is taken for a dense one in 16 bits, since {error}."
            return cls(name, None, cache, Weights.given(weight_bytes), [warning])
        if token_bytes:
            cache = Cache.given(token_bytes, config, kv_dtype)
        else:
            try:
                cache = Cache.of(config, kv_dtype)
            except PlanError as error:
                raise PlanError(f"{error}; size its cache with --kv-bytes-per-token") from None
        doubts = _doubts(
            name, config, cache_given=bool(token_bytes), weights_given=bool(weight_bytes)
        )
        return cls(name, config, cache, weights, list(doubts))

    @property
    def needs_the_tier(self) -> bool:
        """The vLLM connector refuses its ring buffers. vLLM's own offloading serves them."""
        return bool(self.config and self.config.compress_ratios)


def _doubts(name: str, config: Config, *, cache_given: bool, weights_given: bool) -> Iterator[str]:
    if config.unread and not cache_given:
        yield (
            f"The planner has no rule for the config's {', '.join(config.unread)}, so the cache's "
            "size may be wrong. If you know it, give --kv-bytes-per-token."
        )
    label = _QUANTISED_NAME.search("/".join(name.rstrip("/").split("/")[-2:]))
    if label and not config.quantization_config and not weights_given:
        yield (
            f"The name says {label[0]}, but neither the config nor an hf_quant_config.json beside "
            "it does, so all is sized at 16 bits. Add that file, or give --weights and --kv-dtype."
        )
