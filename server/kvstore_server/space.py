"""Free space in an address range: the arena, a drive's data file, or its records. It does no I/O.

An *extent* is a run of bytes, and a *hole* is one that is free.
"""

from bisect import bisect_left, bisect_right, insort

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Offsets, Positions, Sizes, round_up, run_starts, starts_of, total

Extents = NDArray[np.int64]  # two rows: the starts and the ends

PAGE = 4096  # what O_DIRECT may ask of addresses, offsets and lengths
LARGE_BYTES = 32 << 10  # blocks from this size are padded to pages; smaller ones are packed

_READY_HOLES = 4096
_FEW = 8  # blocks; up to this many, a Python loop is quicker than NumPy
_MANY = 32  # extents; from this many, placing them all at once beats a loop over the holes
_BULK = 512  # extents; this many freed together are joined straight away


def footprints(sizes: Sizes) -> Sizes:
    """The room that blocks of these sizes take, in RAM and on flash alike."""
    if len(sizes) <= _FEW:
        padded = [round_up(size, PAGE) if size >= LARGE_BYTES else size for size in sizes.tolist()]
        return np.array(padded, np.int64)
    sizes = sizes.astype(np.int64)
    return np.where(sizes >= LARGE_BYTES, round_up(sizes, PAGE), sizes)


def ranges(starts: Positions, stops: Positions) -> Positions:
    """The numbers of many ranges, one range after another."""
    counts = stops - starts
    numbers: Positions = np.arange(counts.sum()) + (starts - starts_of(counts)).repeat(counts)
    return numbers


def packed(start: int, lengths: Sizes) -> Offsets:
    """The offsets of extents that follow each other from `start`, with each large one on a page."""
    offsets = start + starts_of(lengths)
    large = lengths >= LARGE_BYTES
    padding = np.zeros(len(lengths), np.int64)
    padding[large] = -np.diff(offsets[large], prepend=0) % PAGE
    offsets += padding.cumsum()
    return offsets


def shortest_stretch(
    size: int, length: int, movable: tuple[Offsets, Sizes], fixed: tuple[Offsets, Sizes]
) -> tuple[int, int] | None:
    """The start and end of a run with no fixed extent, and room for an aligned hole of `length`.

    The hole is what is left once the run's movable extents are `packed` against its start.
    """
    starts, lengths = np.hstack((movable, fixed, [[size], [0]]))
    order = starts.argsort(kind="stable")
    starts, lengths, is_fixed = starts[order], lengths[order], order >= len(movable[0])
    # Gap `n` lies before extent `n`. Packing may lose up to a page where large follows small.
    gap_starts = np.append(0, (starts + lengths)[:-1])
    small = lengths < LARGE_BYTES
    gaps = (starts - gap_starts).clip(min=0) - PAGE * (~small & np.append(False, small[:-1]))
    # A stretch runs from the gap `first` to the gap `last`.
    reach = np.maximum.accumulate(gaps.cumsum() - starts % PAGE)
    first, last = np.arange(len(gaps)), reach.searchsorted(starts_of(gaps) + length)
    fixed_before = np.append(0, is_fixed.cumsum())
    first = first[(last >= first) & (fixed_before[last] == fixed_before[first])]
    if not len(first):
        return None
    best = first[(starts[last[first]] - gap_starts[first]).argmin()]
    return gap_starts.item(best), starts.item(last[best])


class Space:
    """The holes. Joining neighbours takes a sort, so it waits until a request would fail."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = size
        # Each hole is in one of these. `take` uses only the first, and `set_holes` sorts them anew.
        self._ready = [(size, 0)]  # the length and start of the largest, in order
        self._rest: Extents = np.empty((2, 0), np.int64)  # those too small to be among them
        self._freed: list[Extents] = []  # given back since the last sort
        self._slivers: list[tuple[int, int]] = []  # starts and ends of gaps left by alignment

    @property
    def used(self) -> int:
        return self.size - self.free

    def take(self, lengths: Sizes, align: int = 1, least: int = 0) -> Offsets:
        """Offsets for as many of the leading extents as fit, back to back where possible.

        Each run starts at a multiple of `align`, and has room to be padded to one. A hole
        smaller than `least` is used only if it takes all that remains.
        """
        if align == 1 and not least and self._many_alike_in_small_holes(lengths):
            return self._take_alike(lengths.item(0), len(lengths))
        ends = [0, *lengths.cumsum().tolist()]
        # For each hole used: its extents' offsets less their places in the batch, and their count.
        shifts: list[int] = []
        counts: list[int] = []
        placed = 0
        while placed < len(lengths):
            done = ends[placed]
            everything = ends[-1] - done
            something = min(max(ends[placed + 1] - done, least), everything)
            hole = self._pop(everything, something, align)
            if hole is None and (self._freed or self._slivers or self._rest.size):
                self.set_holes(self.holes())
                hole = self._pop(everything, something, align)
            if hole is None:
                break
            start, end = hole
            first = round_up(start, align)
            stop = bisect_right(ends, done + end - end % align - first) - 1
            last = first + ends[stop] - done
            if first > start:
                self._slivers.append((start, first))
            if last < end:
                insort(self._ready, (end - last, last))
            shifts.append(first - done)
            counts.append(stop - placed)
            self.free -= last - first
            placed = stop
        shift = shifts[0] if len(shifts) == 1 else np.array(shifts, np.int64).repeat(counts)
        return starts_of(lengths[:placed]) + shift

    def give(self, offsets: Offsets, lengths: Sizes) -> None:
        if len(offsets):
            freed = np.array((offsets, offsets + lengths))
            # A clear frees millions of extents. Left to one later sort, they would pause the node.
            self._freed.append(_joined(freed) if len(offsets) >= _BULK else freed)
            self.free += total(lengths)
            if len(self._freed) + len(self._slivers) > 4 * _READY_HOLES:
                self.set_holes(self.holes())

    def holes(self) -> Extents:
        """All of them, in order, with neighbours joined."""
        listed = [(start, start + length) for length, start in self._ready] + self._slivers
        holes = np.hstack((np.array(listed, np.int64).reshape(-1, 2).T, self._rest, *self._freed))
        return _joined(holes) if holes.size else holes

    def set_holes(self, holes: Extents) -> None:
        """Replaces all the holes. The new ones must not overlap."""
        holes = holes[:, holes[1] > holes[0]]
        lengths = holes[1] - holes[0]
        order = lengths.argsort()
        largest = order[-_READY_HOLES:]
        self._ready = sorted(
            zip(lengths[largest].tolist(), holes[0, largest].tolist(), strict=True)
        )
        self._rest = holes[:, order[:-_READY_HOLES]]
        self._freed, self._slivers = [], []
        self.free = int(lengths.sum())

    def take_window(self, start: int, end: int) -> tuple[Offsets, Sizes]:
        """Takes all that is free between two offsets."""
        holes = self.holes()
        self.set_holes(np.hstack((holes.clip(max=start), holes.clip(min=end))))
        starts, ends = holes.clip(start, end)
        return starts[ends > starts], (ends - starts)[ends > starts]

    def shrink(self, size: int) -> bool:
        """Gives up the end of the range, if all of that is free."""
        offsets, lengths = self.take_window(size, self.size)
        if lengths.sum() < self.size - size:
            self.give(offsets, lengths)
            return False
        self.size = size
        return True

    def grow(self, size: int) -> None:
        self.give(np.array([self.size]), np.array([size - self.size]))
        self.size = size

    def emptiest_window(self, length: int, fixed: Offsets, fixed_ends: Offsets) -> int | None:
        """The start of the aligned window with the most free bytes and no fixed extent in it."""
        self.set_holes(holes := self.holes())
        starts, ends = holes
        options = np.concatenate(([0], starts, ends - length, fixed_ends)).clip(min=0)
        options = round_up(options, PAGE)
        options = options[options + length <= self.size]
        # A window is clear if each fixed extent that begins before its end also ends by its start.
        begun = np.sort(fixed).searchsorted(options + length)
        options = options[begun == np.sort(fixed_ends).searchsorted(options, "right")]
        if not len(options):
            return None
        # The free bytes before an offset rise evenly through a hole, and stay level between holes.
        edges = np.concatenate(([0], holes.T.ravel()))
        free_up_to = np.concatenate(([0], (ends - starts).cumsum())).repeat(2)[:-1]
        free = np.interp((options, options + length), edges, free_up_to)
        return int(options[(free[1] - free[0]).argmax()])

    def _many_alike_in_small_holes(self, lengths: Sizes) -> bool:
        """Whether many equal extents must go into many holes, as when small blocks fill RAM."""
        count = len(lengths)
        if count < _MANY or (self._ready and self._ready[-1][0] >= lengths.item(0) * _MANY):
            return False
        holes = len(self._ready) + self._rest.shape[1] + sum(part.shape[1] for part in self._freed)
        return holes < count * _MANY and bool(lengths.min() == lengths.max())

    def _take_alike(self, length: int, count: int) -> Offsets:
        starts, ends = holes = self.holes()
        room = (ends - starts) // length
        counts = np.minimum(room, (count - starts_of(room)).clip(min=0))
        offsets: Offsets = (starts - starts_of(counts) * length).repeat(counts)
        offsets += np.arange(len(offsets)) * length
        starts += counts * length
        self.set_holes(holes)
        return offsets

    def _pop(self, everything: int, something: int, align: int) -> tuple[int, int] | None:
        """The smallest hole that takes everything, or else the largest that takes something."""
        ready = self._ready
        snug = range(bisect_left(ready, (everything, 0)), len(ready))
        roomy = range(len(ready) - 1, bisect_left(ready, (something, 0)) - 1, -1)
        for places, needed in (snug, everything), (roomy, something):
            for place in places:
                length, start = ready[place]
                if round_up(round_up(start, align) + needed, align) <= start + length:
                    del ready[place]
                    return start, start + length
        return None


def _joined(holes: Extents) -> Extents:
    holes.sort()  # holes do not overlap, so starts and ends sort alike
    first = run_starts(holes[0, 1:] == holes[1, :-1])
    return np.array((holes[0, first], holes[1, np.roll(first, -1) - 1]))
