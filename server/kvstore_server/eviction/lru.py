"""Least recently used, tails first: the baseline."""

import numpy as np

from kvstore.arrays import Array
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.tree import STEP, Chains, rank_by_age
from kvstore_server.index import Index

_DESCENT = np.arange(MAX_KEYS) * STEP


class Lru:
    """The clock counts traffic: a tick for each block added, and a step for each one used."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._chains = Chains(index, STEP)
        self._clock = 0.0

    def matched(self, digests: Array, slots: Array) -> None:
        self._rank(slots[slots != 0])

    offered = matched

    def read(self, slots: Array) -> None:
        self._rank(slots)

    prefetched = read

    def added(self, slots: Array) -> None:
        self._clock += len(slots)
        self._rank(slots, new=True)

    def settle(self) -> None:
        pass

    def recovered(self) -> None:
        self._clock = rank_by_age(self._index)

    def _rank(self, slots: Array, *, new: bool = False) -> None:
        if len(slots):
            self._clock += (len(slots) + 1) * STEP
            slack = new * len(slots) + max(self._index.count, 1024) / 256
            top = self._chains.ceiling(slots.item(0), self._clock, slack, new=new)
            ranks = top - _DESCENT[: len(slots)]
            self._index.rank[slots] = ranks if new else ranks.clip(self._index.rank.take(slots))
