"""How fast a drive is, and how much of that is in use."""

import math
from collections import deque

_SAMPLES = 5
_SAMPLE_TRANSFERS = 8
_SAMPLE_S = 1.5
_RECENT_S = 0.5


class BandwidthMeter:
    """What a drive delivers, learnt from the transfers that it does anyway.

    A sample is bytes over the time in which any transfer ran. The estimate is the second best of
    the last few, so a hiccup does not move it.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or float("inf")
        self.bytes_per_s = min(self._limit, 1e9)  # until the first sample
        self.transfers = 0  # ever recorded
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._spans: list[tuple[float, float, int]] = []  # each transfer's start, end and bytes
        self._cut_short = self._spans[:]  # those of the last sample, if others were still running

    @property
    def at_limit(self) -> bool:
        return self.bytes_per_s >= self._limit

    @property
    def is_settled(self) -> bool:
        """Until then the estimate may rest on a guess, or on one odd transfer."""
        return self.transfers >= _SAMPLE_TRANSFERS

    def raise_to(self, bytes_per_s: float) -> None:
        """The drive has just shown this rate, so lower samples are out of date."""
        if bytes_per_s > self.bytes_per_s:
            self._samples, self._cut_short = deque([bytes_per_s], _SAMPLES), []
            self.bytes_per_s = min(bytes_per_s, self._limit)

    def record(self, count: int, start: float, end: float, *, alone: bool) -> None:
        """Adds a transfer that has ended. `alone` says that no other is still running.

        That is the best moment to end a sample, since no transfer's bytes are then left out of it.
        """
        self._spans.append((start, end, count))
        self.transfers += 1
        first_end = self._spans[0][1]
        if len(self._spans) >= _SAMPLE_TRANSFERS or end - first_end > _SAMPLE_S:
            self._cut_short = [] if alone else self._spans
        elif not alone:
            return
        elif self._cut_short:  # by themselves, these last few would seem to have had all its time
            self._samples.pop()
            self._spans, self._cut_short = self._cut_short + self._spans, []
        busy_s, covered = 1e-9, 0.0
        for start, end, _ in sorted(self._spans):
            busy_s += max(end - max(start, covered), 0)
            covered = max(covered, end)
        self._samples.append(sum(count for _, _, count in self._spans) / busy_s)
        self._spans = []
        second_best = min(sorted(self._samples)[-2:])
        self.bytes_per_s = min(second_best, self._limit)


class RecentRate:
    """Bytes a second, averaged over about the last half second."""

    def __init__(self) -> None:
        self._rate, self._updated = 0.0, -math.inf

    def at(self, now: float) -> float:
        return self._rate * math.exp((self._updated - now) / _RECENT_S)

    def add(self, count_bytes: int, now: float) -> None:
        self._rate, self._updated = self.at(now) + count_bytes / _RECENT_S, now
