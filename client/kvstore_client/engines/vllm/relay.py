"""Carries the client's own counts to the process that answers vLLM's /metrics.

The clients are in the engine's processes, and only the connector's stats come back from those.
"""

import importlib
import json
import os
from collections import Counter

from kvstore_client import metrics

_FIELDS = "asked", "hits", "bytes", "total_s"


class Relay:
    def __init__(self) -> None:
        self._sent: Counter[str] = Counter()
        self._serves_metrics = False

    def serve_here(self) -> None:
        """This is the process that answers /metrics."""
        self._serves_metrics = True
        importlib.import_module("kvstore_client.prometheus")

    def take(self) -> Counter[str]:
        """What this process has counted since the last call, unless /metrics sees it anyway."""
        if self._serves_metrics or "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            return Counter()
        earlier, self._sent = self._sent, _totals()
        return self._sent - earlier

    def receive(self, name: str, amount: float) -> None:
        match json.loads(name):
            case [kind]:
                metrics.note(kind, int(amount))
            case [method, model, int(bucket)]:
                metrics.tallies[method][model].counts[bucket] += int(amount)
            case [method, model, field]:
                tally = metrics.tallies[method][model]
                setattr(tally, field, getattr(tally, field) + amount)


def _totals() -> Counter[str]:
    """Every count of this process, named in JSON, since vLLM sends stats as a flat dictionary."""
    totals: dict[tuple[str | int, ...], int]
    totals = {(kind,): count for kind, count in metrics.problems.copy().items()}
    for method, model, tally in metrics.settled():
        totals |= {(method, model, field): getattr(tally, field) for field in _FIELDS}
        totals |= {(method, model, bucket): count for bucket, count in enumerate(tally.counts)}
    return Counter({json.dumps(place): count for place, count in totals.items() if count})


relay = Relay()
