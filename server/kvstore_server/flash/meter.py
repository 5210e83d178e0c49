"""What a drive delivers, learnt from the transfers that it does anyway."""

from collections import deque

LEAST_BYTES = 1 << 20  # a smaller transfer shows the drive's latency, not its bandwidth

_SAMPLES = 5
_SAMPLE_TRANSFERS = 8
_SAMPLE_S = 1.5


class Meter:
    """A sample is bytes over the time in which any transfer ran.

    The estimate is the second best of the last few, so a hiccup does not move it.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or float("inf")
        self.bytes_per_s = min(self._limit, 1e9)  # until the first sample
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._spans: list[tuple[float, float]] = []
        self._bytes = 0

    def record(self, count: int, start: float, end: float, *, alone: bool) -> None:
        """`alone` says that no other transfer is running, so that none is half counted."""
        self._spans.append((start, end))
        self._bytes += count
        if alone or len(self._spans) >= _SAMPLE_TRANSFERS or end - self._spans[0][1] > _SAMPLE_S:
            busy_s, covered = 1e-9, 0.0
            for start, end in sorted(self._spans):
                busy_s += max(end - max(start, covered), 0)
                covered = max(covered, end)
            self._samples.append(self._bytes / busy_s)
            self._spans, self._bytes = [], 0
            self.bytes_per_s = min(sorted(self._samples)[-2:][0], self._limit)
