"""Least recently used, with each chain evicted from its end: the baseline."""

import numpy as np

from kvstore.arrays import Digests
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.tree import STEP, AncestorLifter, rank_below_parents, rank_by_age
from kvstore_server.index import Index, Slots

_DESCENT = np.arange(MAX_KEYS) * STEP


class Lru:
    """A block's rank is the clock at its last use.

    The clock counts traffic: 1 for each block added, and a STEP for each one used.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._ancestors = AncestorLifter(index, STEP)
        self._clock = 0.0

    def matched(self, digests: Digests, slots: Slots) -> None:
        self._rank(slots[slots != 0])

    offered = matched

    def read(self, slots: Slots) -> None:
        self._rank(slots)

    prefetched = read

    def added(self, slots: Slots) -> None:
        self._clock += len(slots)
        self._rank(slots, new=True)

    def returned(self, slots: Slots) -> None:
        rank_below_parents(self._index, slots, self._clock, STEP)

    def settle(self) -> None:
        pass

    def evicted(self, slots: Slots) -> None:
        pass

    left_ram = evicted

    def recovered(self) -> None:
        self._clock = rank_by_age(self._index)

    def _rank(self, slots: Slots, *, new: bool = False) -> None:
        if len(slots):
            self._clock += (len(slots) + 1) * STEP
            slack = new * len(slots) + max(self._index.count, 1024) / 256
            top = self._ancestors.ceiling(slots.item(0), self._clock, slack, new=new)
            ranks = top - _DESCENT[: len(slots)]
            self._index.rank[slots] = ranks if new else ranks.clip(self._index.rank.take(slots))
