"""Finds the blocks that a tier should evict next, without keeping the whole tier in order."""

from collections.abc import Callable

import numpy as np

from kvstore.arrays import Mask, Sizes, run_starts
from kvstore_server.index import Index, Ranks, Rows, Slots

_MAX_ARRIVALS = 256  # batches that may wait to be merged into the shortlist


class Victims:
    """A shortlist of all the tier's blocks up to some rank, which is called the *cutoff*.

    Nothing tells it when a block leaves or its rank rises: it checks before each use. When it runs
    out, a scan of the index refills it, with a higher cutoff.
    """

    def __init__(
        self,
        index: Index,
        member: Callable[[Rows], Mask],
        rank: Callable[[Rows], Ranks] | None = None,
    ) -> None:
        """`member` says which blocks are in the tier. Give `rank` if it has ranks of its own."""
        self._index = index
        self._rank: Callable[[Rows], Ranks] = rank or index.rank.__getitem__
        self._member = member
        self._listed = np.empty(0, np.intp)
        self._arrivals: list[Slots] = []
        self._cutoff = -np.inf

    def entered(self, slots: Slots) -> None:
        """Call once these blocks are in the tier, and ranked."""
        low = slots[self._rank(slots) <= self._cutoff]
        if len(low):
            self._arrivals.append(low)
            if len(self._arrivals) > _MAX_ARRIVALS:
                self._tidy(self._usual_length())

    def take(self, amount: int, weight: Callable[[Slots], Sizes]) -> Slots:
        """The lowest blocks that nobody holds, enough to weigh `amount`, or else all there are."""
        length = self._usual_length()
        self._tidy(length)
        while True:
            unheld = self._listed[~self._index.held(self._listed)]
            count = int(weight(unheld).cumsum().searchsorted(amount)) + 1
            if count <= len(unheld) or self._cutoff == np.inf:
                return unheld[:count]
            # Guess from these blocks how many it will take, so that one scan is likely to do.
            likely = amount * len(unheld) // max(int(weight(unheld).sum()), 1)
            self._refill(max(length, 2 * len(self._listed) + 2 * likely))

    def _usual_length(self) -> int:
        return 2048 + self._index.count // 256

    def _tidy(self, length: int) -> None:
        """Drops what left the tier or rose above the cutoff, and sorts the rest."""
        listed = self._listed
        if self._arrivals:
            listed = np.sort(np.concatenate((listed, *self._arrivals)))
            listed = listed[run_starts(listed[1:] == listed[:-1])]  # np.unique is far slower
            self._arrivals = []
        self._listed = self._lowest(listed[self._eligible(listed)], length)
        self._listed = self._listed[self._rank(self._listed).argsort(kind="stable")]

    def _refill(self, length: int) -> None:
        self._cutoff = np.inf
        listed = np.empty(0, np.intp)
        for rows in self._index.slices():
            found = self._eligible(rows).nonzero()[0] + rows.start
            listed = self._lowest(np.concatenate((listed, found)), length)
        self._listed = listed[self._rank(listed).argsort()]

    def _eligible(self, slots: Rows) -> Mask:
        low = self._rank(slots) <= self._cutoff
        eligible: Mask = low & self._member(slots) & self._index.alive(slots)
        return eligible

    def _lowest(self, slots: Slots, length: int) -> Slots:
        """At most this many. If that leaves any out, the cutoff falls to the highest one kept."""
        if len(slots) > length:
            slots = slots[self._rank(slots).argpartition(length - 1)[:length]]
            self._cutoff = self._rank(slots[-1:]).item()
        return slots
