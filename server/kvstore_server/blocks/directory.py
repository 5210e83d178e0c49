"""Finds the blocks that lie in a window of the arena or of a drive, which is to be emptied.

The index leads only from a block to its place. A map of the way back would cost RAM for every
block, and a scan for each window would be far too slow. So one scan lists the blocks of an *area*,
the list is kept up to date, and the next windows are chosen there. A tier with few blocks is one
area.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Mask, Offsets, distinct
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.index import OFFSET_BITS, Index, Rows, Slots
from kvstore_server.turns import in_steps

_AREA_BLOCKS = 1 << 18  # at the most, unless the window that was asked for has more
_SLOTS_A_WINDOW = 1 << 20  # an area serves so many windows that each pays this much of its scan
_STEP_ENTRIES = 1 << 16  # that a search of the list passes at once
_ENTRY_BYTES = 24
_MOST_ARRIVALS = 256  # batches that may wait to be listed
_GOLDEN = 0.6180339887  # steps of this share of a circle spread evenly, however many they are
_EVERYWHERE = 0, 1 << OFFSET_BITS


class Directory:
    def __init__(self, index: Index, column: Offsets, base: int = 0) -> None:
        """`column` has each block's offset plus `base`, if it is in this tier."""
        self._index, self._column, self._base = index, column, base
        self._angle = 0.0
        self.forget()

    def forget(self) -> None:
        """Gives up the area."""
        self._area = self._wanted = 0, 0
        # A slot, a start and an end for each block. It may have left since, or be there twice.
        self._listed = bytearray()
        self._scan: Iterator[slice] = iter(())  # the slots that have yet to be listed
        self._arrivals: list[Slots] = []
        self._arrived = self._unused_for = 0  # in blocks
        self._windows = self._window_bytes = 0  # that it has served

    def entered(self, slots: Slots) -> None:
        """These blocks have new places, perhaps in another tier."""
        if self._area[1]:
            self._arrivals.append(slots)
            self._arrived += len(slots)
            self._unused_for += len(slots)
            if self._unused_for > 4 * _AREA_BLOCKS:
                self.forget()
            elif len(self._arrivals) > _MOST_ARRIVALS or self._arrived > _AREA_BLOCKS // 64:
                self._list_arrivals()

    def where_to_look(self, size: int, width: int) -> tuple[int, int, int]:
        """Bounds for a window in a tier of this size, and a point between them, new each time.

        They are the area's, until that has paid for its scan or has had half of it emptied.
        """
        low, high = self.area(size)
        paid = self._windows >= self._index.end // _SLOTS_A_WINDOW
        if paid or 2 * (self._window_bytes + width) > high - low:
            low, high = 0, size
        self._angle = (self._angle + _GOLDEN) % 1
        return low, low + int(self._angle * (high - low)), high

    def note_window(self, width: int) -> None:
        """Counts a window that has been sought in the area, for `where_to_look`."""
        self._windows += 1
        self._window_bytes += width

    def area(self, size: int) -> tuple[int, int]:
        return self._area[0], min(self._area[1], size)

    def blocks(self, start: int, end: int) -> Iterator[Slots]:
        """Those with any byte between two offsets, removed ones too, in steps for `in_turns`.

        A step may find none. A block comes twice only if its slot has had that place before. Only
        one caller may be at it at a time. If it gives up, the next one goes on with its scan.
        """
        # The entries of blocks that have left can narrow the area of even a small tier.
        low, high = _EVERYWHERE if self._index.end <= _AREA_BLOCKS else (start, end)
        if not (self._area[0] <= low and high <= self._area[1]):
            self.forget()
            self._area, self._scan = _EVERYWHERE, self._index.slices()
        self._wanted, self._unused_for = (start, end), 0
        for rows in self._scan:
            self._list(self._near(rows, *self._area).nonzero()[0] + rows.start)
            if rows.stop < self._index.end:
                self._unused_for = 0
                yield np.empty(0, np.intp)
        self._list_arrivals()
        listed, step = self._listed, _STEP_ENTRIES * _ENTRY_BYTES
        for first in range(0, len(listed), step):
            entries = _between(_entries(listed[first : first + step]), start, end)
            for slots, starts, _ in in_steps(entries.T):
                unmoved = slots[self._column[slots] == self._base + starts]
                yield self.still_in(distinct(unmoved), start, end)

    def still_in(self, slots: Slots, start: int, end: int) -> Slots:
        """Those of these blocks that have any byte between two offsets."""
        slots = slots[self._near(slots, start, end)]
        return slots[self._column[slots] + self._index.size[slots] > self._base + start]

    def _near(self, slots: Rows, start: int, end: int) -> Mask:
        """Which blocks start before `end`, and could reach `start`."""
        places = self._column[slots]
        return (places >= self._base + max(start - MAX_BLOCK_BYTES, 0)) & (
            places < self._base + end
        )

    def _list_arrivals(self) -> None:
        if self._arrivals:
            arrivals, self._arrivals, self._arrived = np.concatenate(self._arrivals), [], 0
            self._list(arrivals)

    def _list(self, slots: Slots) -> None:
        if len(slots := self.still_in(slots, *self._area)):
            starts = self._column[slots] - self._base
            self._listed += np.stack((slots, starts, starts + self._index.size[slots]), 1).data
            if len(self._listed) > _AREA_BLOCKS * _ENTRY_BYTES and self._area != self._wanted:
                self._narrow()

    def _narrow(self) -> None:
        """To about the half of the blocks that is nearest to the window that was last asked for."""
        entries, (start, end), (low, high) = _entries(self._listed), self._wanted, self._area
        _, starts, ends = entries[::64].T
        reach = max(int(np.median(np.maximum(start - ends, starts - end))), 0)
        self._area = max(start - reach, low), min(end + reach, high)
        self._listed = bytearray(_between(entries, *self._area).data)


def _entries(listed: bytearray) -> NDArray[np.int64]:
    return np.frombuffer(listed, np.int64).reshape(-1, 3)


def _between(entries: NDArray[np.int64], start: int, end: int) -> NDArray[np.int64]:
    return entries.compress((entries[:, 1] < end) & (entries[:, 2] > start), axis=0)
