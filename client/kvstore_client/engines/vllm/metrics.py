"""The connector's counters, in vLLM's periodic log line and on its /metrics page."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.logger import init_logger
from vllm.v1.metrics.utils import create_metric_per_engine

from kvstore_client.engines.vllm.relay import relay

# Under vLLM's logger, so that VLLM_LOGGING_LEVEL applies to it.
logger = init_logger("vllm.kvstore")

_COUNTERS = {
    "lookups": "Lookups in the store.",
    "lookup_seconds": "Time spent on lookups.",
    "hit_tokens": "Tokens that the engine lacked and the store had.",
    "declined_loads": "Hits that the engine computed, because that was quicker than loading.",
    "declined_tokens": "Tokens in those hits.",
    "handovers": "Requests that came with a prefiller's promise of blocks.",
    "failed_handovers": "Hand-overs whose blocks were late, or made for another kind of engine.",
    "handover_seconds": "Time spent waiting for promised blocks.",
    "loads": "Loads, counted once for each worker.",
    "failed_loads": "Loads that missed a block, which the engine then computed.",
    "loaded_bytes": "Bytes read from the store.",
    "load_seconds": "Time spent on loads.",
    "saved_bytes": "Bytes written to the store.",
    "failed_saves": "Saves that the store did not take in full, counted once for each worker.",
    "save_seconds": "Time spent on saves.",
    "failed_self_tests": "Workers whose copies were wrong at start-up, which turned the store off.",
}


@dataclass
class Stats(KVConnectorStats):
    def add(self, **amounts: float) -> None:
        totals = Counter(self.data)
        totals.update(amounts)
        self.data: dict[str, Any] = dict(totals)

    def take(self) -> "Stats | None":
        """All that was added since the last call, with what the client has counted meanwhile."""
        taken = Stats(self.data | relay.take()) if self.data else None
        self.reset()
        return taken

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.add(**other.data)
        return self

    def reduce(self) -> dict[str, float]:
        return {name: round(self.data[name], 3) for name in _COUNTERS if name in self.data}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        relay.serve_here()
        self._counters = {
            name: create_metric_per_engine(
                self._counter_cls(f"vllm:kvstore_{name}", meaning, labelnames=self._labelnames),
                self.per_engine_labelvalues,
            )
            for name, meaning in _COUNTERS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            if name in self._counters:
                self._counters[name][engine_idx].inc(amount)
            else:
                relay.receive(name, amount)
