"""Keeps millions of holes so that no call has to look at them all. It does no I/O.

A *shelf* has the holes that start in one stretch of the address range, in no order and not joined.
`Space` takes a few shelves down at a time, works on their holes, and puts them back.
"""

import numpy as np
from numpy.typing import NDArray

Extents = NDArray[np.int64]  # two rows: the starts and the ends

SHELF_HOLES = 1 << 12  # on a shelf that has just been put up
_LABEL = np.dtype(
    [
        ("start", np.int64),  # of its stretch, which ends where the next shelf's starts
        ("count", np.int64),
        ("reach", np.int64),  # where its last hole ends, which may be beyond its stretch
        ("promise", np.int64),  # its longest hole, plus the bytes that were put beside that later
    ]
)


class Shelves:
    def __init__(self) -> None:
        self.count = 0  # of holes
        self._shelves = [bytearray()]  # each hole's start and end
        self._labels = np.zeros(1, _LABEL)

    @property
    def are_many(self) -> bool:
        """If not, `span_around` is the whole range."""
        return len(self._shelves) > 1

    @property
    def best_promise(self) -> int:
        return int(self._labels["promise"].max())

    def fullest(self) -> int:
        """The start of the shelf with the most holes."""
        return int(self._labels["start"][self._labels["count"].argmax()])

    def most_promising(self) -> int:
        """The start of the shelf that is likeliest to have a long hole, once its holes join."""
        return int(self._labels["start"][self._labels["promise"].argmax()])

    def span_around(self, offset: int, size: int) -> tuple[int, int]:
        """The stretch of this offset's shelf, and of a shelf's worth of holes on either side."""
        if not self.are_many:
            return 0, size
        at, before = self._shelf_of(offset), np.append(0, self._labels["count"].cumsum())
        first = before.searchsorted(before[at] - SHELF_HOLES)
        stop = before.searchsorted(before[at + 1] + SHELF_HOLES, "right") - 1
        borders = np.append(self._labels["start"], size)
        return int(borders[first]), int(borders[stop])

    def take(self, start: int, end: int) -> Extents:
        """Empties each shelf that may have a hole between two offsets. They become one shelf."""
        if not (self.count or self.are_many):
            return np.empty((2, 0), np.int64)
        labels, first = self._labels, self._shelf_of(start)
        stop = max(self._shelf_of(end - 1), first) + 1
        first = int((labels["reach"][:first] > start).nonzero()[0].min(initial=first))
        holes = np.frombuffer(b"".join(self._shelves[first:stop]), np.int64).reshape(-1, 2).T
        self._shelves[first:stop] = [bytearray()]
        labels[first] = labels["start"][first], 0, 0, 0
        self._labels = np.delete(labels, slice(first + 1, stop))
        self.count -= holes.shape[1]
        return holes

    def put(self, holes: Extents) -> None:
        """They must be in order and joined. An empty shelf that gets many of them is cut up."""
        if not holes.size:
            return
        firsts, stops = self._shares(holes)
        overfull = (stops - firsts > SHELF_HOLES) & (self._labels["count"] == 0)
        for at in overfull.nonzero()[0][::-1].tolist():
            self._cut(at, holes[0, firsts[at] + SHELF_HOLES : stops[at] : SHELF_HOLES])
        labels, (firsts, stops) = self._labels, self._shares(holes)
        which = (stops > firsts).nonzero()[0]
        firsts, stops, lengths = firsts[which], stops[which], holes[1] - holes[0]
        longest, in_all = np.maximum.reduceat(lengths, firsts), np.add.reduceat(lengths, firsts)
        labels["promise"][which] += np.where(labels["count"][which], in_all, longest)
        labels["count"][which] += stops - firsts
        labels["reach"][which] = np.maximum(labels["reach"][which], holes[1, stops - 1])
        pairs = np.ascontiguousarray(holes.T).data
        for at, first, stop in zip(which.tolist(), firsts.tolist(), stops.tolist(), strict=True):
            self._shelves[at] += pairs[first:stop]
        self.count += holes.shape[1]

    def _shelf_of(self, offset: int) -> int:
        return max(int(self._labels["start"].searchsorted(offset, "right")) - 1, 0)

    def _shares(self, holes: Extents) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each shelf, the first of these holes that belongs on it, and one past the last."""
        firsts = holes[0].searchsorted(self._labels["start"])
        return firsts, np.append(firsts[1:], holes.shape[1])

    def _cut(self, at: int, starts: NDArray[np.int64]) -> None:
        new = np.zeros(len(starts), _LABEL)
        new["start"] = starts
        self._labels = np.concatenate((self._labels[: at + 1], new, self._labels[at + 1 :]))
        self._shelves[at + 1 : at + 1] = [bytearray() for _ in starts]
