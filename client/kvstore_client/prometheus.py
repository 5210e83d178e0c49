"""Shows the client's counts in prometheus_client's default registry, once it is imported.

They go through the library's own Counter and Histogram, since multiprocess mode sees no others.
"""

import logging
import threading
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY, Counter, Histogram, Metric
from prometheus_client.registry import Collector

from kvstore import system
from kvstore.latency import BOUNDS_S
from kvstore_client import metrics

log = logging.getLogger(__name__)


def _counter(name: str, meaning: str, labels: tuple[str, ...] = ("method", "model")) -> Counter:
    return Counter(f"kvstore_client_{name}", meaning, labels, registry=None)


class Exporter(Collector):
    def __init__(self) -> None:
        self._create()
        self._warned = False
        self._lock = threading.Lock()
        # A fork in the middle of publishing would copy the library's locks while they are held.
        system.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._start_afresh,
        )

    def _create(self) -> None:
        self._hits = _counter("hits", "Blocks matched, read or stored.")
        self._misses = _counter("misses", "The other blocks that calls named.")
        self._bytes = _counter("bytes", "Bytes of the blocks read or stored.")
        self._problems = _counter("problems", "Causes of misses.", ("kind",))
        self._short = _counter("short_blocks", "Found short of copies by reads.", ("outcome",))
        self._calls = Histogram(
            "kvstore_client_call_seconds",
            "How long the caller waited.",
            ("method", "model"),
            registry=None,
            buckets=BOUNDS_S,
        )
        self._published: dict[Any, float] = {}

    def describe(self) -> Iterator[Metric]:
        for metric in self._all():
            yield from metric.describe()

    def collect(self) -> Iterator[Metric]:
        self.publish()
        for metric in self._all():
            yield from metric.collect()

    def publish(self) -> None:
        with self._lock:
            try:
                for kind, count in metrics.problems.copy().items():
                    self._raise(self._problems.labels(kind), count)
                for outcome, count in metrics.short_blocks.items():
                    self._raise(self._short.labels(outcome), count)
                for method, model, tally in metrics.settled():
                    self._publish(tally, method, model)
            except OSError as error:
                level = logging.DEBUG if self._warned else logging.WARNING
                log.log(level, "kvstore cannot write to PROMETHEUS_MULTIPROC_DIR: %s", error)
                self._warned = True

    def _publish(self, tally: metrics.Tally, *labels: str) -> None:
        asked, hits = tally.asked, tally.hits
        self._raise(self._hits.labels(*labels), hits)
        self._raise(self._misses.labels(*labels), asked - hits)
        self._raise(self._bytes.labels(*labels), tally.bytes)
        # The library has no public way to add many observations at once.
        histogram = self._calls.labels(*labels)
        self._raise(histogram._sum, tally.total_s)
        for bucket, count in zip(histogram._buckets, tally.counts, strict=True):
            self._raise(bucket, count)

    def _raise(self, counter: Any, value: float) -> None:
        if (more := value - self._published.get(counter, 0)) > 0:
            counter.inc(more)
            self._published[counter] = value

    def _all(self) -> tuple[Counter | Histogram, ...]:
        return self._hits, self._misses, self._bytes, self._problems, self._short, self._calls

    def _start_afresh(self) -> None:
        self._create()
        self._lock.release()


exporter = Exporter()
REGISTRY.register(exporter)
