"""Least recently used, tails first."""

import numpy as np

from kvstore.arrays import Array
from kvstore.eviction.tree import STEP, rank_by_age
from kvstore.index import Index
from kvstore.protocol import MAX_KEYS

_DESCENT = np.arange(MAX_KEYS) * STEP
_LONGEST_WALK = 1024


class Lru:
    """The clock counts traffic: a tick for each call, and one for each block added."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._clock = 0.0

    def used(self, slots: Array) -> None:
        self._rank(slots, new=False)

    def added(self, slots: Array) -> None:
        self._clock += len(slots)
        self._rank(slots, new=True)

    def recovered(self) -> None:
        self._clock = rank_by_age(self._index)

    def _rank(self, slots: Array, *, new: bool) -> None:
        if not len(slots):
            return
        index = self._index
        top = self._clock = self._clock + 1 + len(slots) * STEP
        # A call that starts inside a chain must not leave the head older than the tail.
        if parent := index.parent(slots.item(0)):
            below_parent = index.rank.item(parent) - STEP
            if top - below_parent < max(index.count, 1024) / 256:
                top = below_parent
            elif index.lineage.item(parent)[1] < _LONGEST_WALK:
                self._lift(parent)
            elif new:
                top = below_parent
        index.rank[slots] = top - _DESCENT[: len(slots)]

    def _lift(self, slot: int) -> None:
        for _ in range(_LONGEST_WALK):  # a client could make a loop of parents
            self._clock += STEP
            self._index.rank[slot] = self._clock
            if not (slot := self._index.parent(slot)):
                break
