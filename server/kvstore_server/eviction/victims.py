"""Finds a tier's lowest ranks without keeping the tier in order."""

from collections.abc import Callable

import numpy as np

from kvstore.arrays import Array, run_starts
from kvstore_server.index import Index

Column = Callable[[Array | slice], Array]


class Victims:
    """A shortlist of all the tier's blocks up to some rank, refilled by a scan when it runs out."""

    def __init__(self, index: Index, member: Column, rank: Column | None = None) -> None:
        self._index = index
        self._rank: Column = rank or index.rank.__getitem__
        self._member = member
        self._listed = np.empty(0, np.intp)
        self._arrivals: list[Array] = []
        self._horizon = -np.inf

    def entered(self, slots: Array) -> None:
        """Call once these blocks are in the tier, and ranked."""
        low = slots[self._rank(slots) <= self._horizon]
        if len(low):
            self._arrivals.append(low)
            if len(self._arrivals) > 256:
                self._tidy(self._usual_length())

    def take(self, amount: int, weight: Callable[[Array], Array]) -> Array:
        """The lowest blocks that nobody holds, up to this much weight if there is so much."""
        length = self._usual_length()
        self._tidy(length)
        while True:
            free = self._listed[self._index.holds[self._listed] == 0]
            count = int(weight(free).cumsum().searchsorted(amount)) + 1
            if count <= len(free) or self._horizon == np.inf:
                victims: Array = free[:count]
                return victims
            # Aim to need one scan, however small the blocks are.
            likely = amount * len(free) // max(int(weight(free).sum()), 1)
            self._refill(max(length, 2 * len(self._listed) + 2 * likely))

    def _usual_length(self) -> int:
        return 2048 + self._index.count // 256

    def _tidy(self, length: int) -> None:
        """Drops what left the tier or rose above the horizon, and sorts the rest."""
        listed = self._listed
        if self._arrivals:
            listed = np.sort(np.concatenate((listed, *self._arrivals)))
            listed = listed[run_starts(listed[1:] == listed[:-1])]  # quicker than np.unique
            self._arrivals = []
        self._listed = self._lowest(listed[self._eligible(listed)], length)
        self._listed = self._listed[self._rank(self._listed).argsort(kind="stable")]

    def _refill(self, length: int) -> None:
        self._horizon = np.inf
        listed = np.empty(0, np.intp)
        for part in self._index.stretches():
            found = self._eligible(part).nonzero()[0] + part.start
            listed = self._lowest(np.concatenate((listed, found)), length)
        self._listed = listed[self._rank(listed).argsort()]

    def _eligible(self, slots: Array | slice) -> Array:
        low = self._rank(slots) <= self._horizon
        eligible: Array = low & self._member(slots) & self._index.alive(slots)
        return eligible

    def _lowest(self, slots: Array, length: int) -> Array:
        if len(slots) > length:
            slots = slots[self._rank(slots).argpartition(length - 1)[:length]]
            self._horizon = self._rank(slots[-1:]).item()
        return slots
