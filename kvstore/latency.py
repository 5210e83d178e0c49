"""A histogram of call times, cheap enough for the smallest call."""

from bisect import bisect_left

import numpy as np

from kvstore.arrays import Seconds

# 1, 2.5 and 5 in each decade, from 25 us to 10 s.
BOUNDS_S = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5))[1:-2]


class Latency:
    """Counts calls by their duration.

    prometheus_client's histogram is too slow here: it takes two locks for each call, and searches
    its buckets in Python.
    """

    __slots__ = ("counts", "total_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # not cumulative; the last has no bound
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds

    def merge(self, other: "Latency") -> None:
        self.counts = [
            ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.total_s += other.total_s

    def add_many(self, times_s: Seconds) -> None:
        for bucket, count in enumerate(np.bincount(np.searchsorted(BOUNDS_S, times_s)).tolist()):
            self.counts[bucket] += count
        # NumPy may release the GIL. Inside the `+=`, that could lose another thread's addition.
        sum_s = float(times_s.sum())
        self.total_s += sum_s
