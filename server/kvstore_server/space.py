"""Free space in an address range: the arena, a drive's data file, or its records. It does no I/O.

An *extent* is a run of bytes, and a *hole* is one that is free.
"""

from bisect import bisect_left, bisect_right, insort
from itertools import chain

import numpy as np

from kvstore.arrays import Offsets, Positions, Sizes, round_up, run_starts, starts_of, total
from kvstore_server.shelves import SHELF_HOLES, Shelves
from kvstore_server.shelves import Extents as Extents

PAGE = 4096  # what O_DIRECT may ask of addresses, offsets and lengths
LARGE_BYTES = 32 << 10  # blocks from this size are padded to pages; smaller ones are packed

_READY_HOLES = 4096
_SEARCHES = 2  # how many times one request may take shelves down in vain
_MOST_WINDOWS = 1 << 13  # holes at which `emptiest_window` tries one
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
    """The holes. Joining neighbours takes a sort, so it waits until a request would fail.

    Most holes are on `Shelves`, and no call takes down more than a few of those, besides any in a
    window that it names. So among very many holes, `take` may miss one that would have fitted.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = size
        # Each hole is in one of these. `take` uses only the first, and `_put_back` sorts them anew.
        self._ready = [(size, 0)]  # the length and start of the largest, in order
        self._shelves = Shelves()  # those too small to be among them
        self._freed: list[Extents] = []  # given back since the last sort
        self._slivers: list[tuple[int, int]] = []  # starts and ends of gaps left by alignment
        self._freed_count = 0

    @property
    def used(self) -> int:
        return self.size - self.free

    def take(self, lengths: Sizes, align: int = 1, least: int = 0) -> Offsets:
        """Offsets for as many of the leading extents as fit, back to back where possible.

        Each run starts at a multiple of `align`, and has room to be padded to one. A hole
        smaller than `least` is used only if it takes all that remains.
        """
        if align == 1 and not least and self._many_alike_in_small_holes(lengths):
            return self.take_alike(lengths.item(0), len(lengths))
        ends = [0, *lengths.cumsum().tolist()]
        # For each hole used: its extents' offsets less their places in the batch, and their count.
        shifts: list[int] = []
        counts: list[int] = []
        placed = searches = 0
        while placed < len(lengths):
            done = ends[placed]
            everything = ends[-1] - done
            something = min(max(ends[placed + 1] - done, least), everything)
            hole = self._pop(everything, something, align)
            while hole is None and self._may_search(something, searches, len(shifts)):
                self._put_back(self._take_down_around(self._shelves.most_promising()))
                hole, searches = self._pop(everything, something, align), searches + 1
                if not self._shelves.are_many:
                    break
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

    def take_alike(self, length: int, count: int) -> Offsets:
        """Offsets for up to `count` extents of one length, in holes that lie near each other."""
        found = []
        for _ in range(_SEARCHES):
            starts, ends = holes = self._take_down_around(self._shelves.most_promising())
            room = (ends - starts) // length
            counts = np.minimum(room, (count - starts_of(room)).clip(min=0))
            offsets = (starts - starts_of(counts) * length).repeat(counts)
            found.append(offsets + np.arange(len(offsets)) * length)
            starts += counts * length
            self._put_back(holes)
            self.free -= len(offsets) * length
            if not ((count := count - len(offsets)) and self._shelves.are_many):
                break
        return np.concatenate(found)

    def give(self, offsets: Offsets, lengths: Sizes) -> None:
        if len(offsets):
            freed = np.array((offsets, offsets + lengths))
            self._freed.append(freed := join(freed) if len(offsets) >= _BULK else freed)
            self._freed_count += freed.shape[1]
            self.free += total(lengths)
            parts = len(self._freed) + len(self._slivers)
            if parts > _READY_HOLES or self._freed_count > SHELF_HOLES:
                # Sorting the fullest shelf each time keeps every shelf short.
                fullest = self._shelves.fullest()
                self._put_back(self._take_down(fullest, fullest))

    def span_around(self, offset: int) -> tuple[int, int]:
        """A start and an end with few enough holes between them for one step."""
        return self._shelves.span_around(offset, self.size)

    def holes(self, start: int, end: int) -> Extents:
        """What is free between two offsets, in order."""
        return _not_empty(self.join_up(start, end).clip(start, end))

    def join_up(self, start: int, end: int) -> Extents:
        """Makes sure that `take` knows of a long hole here. Returns the holes that it sorted."""
        self._put_back(holes := self._take_down(start, end))
        return holes

    def set_holes(self, holes: Extents) -> None:
        """Replaces all the holes. The new ones must be in order, and neither overlap nor touch."""
        self._shelves = Shelves()
        self._put_back(holes)
        self.free = int((holes[1] - holes[0]).clip(min=0).sum())

    def take_window(self, start: int, end: int) -> tuple[Offsets, Sizes]:
        """Takes all that is free between two offsets."""
        holes = self._take_down(start, end)
        self._put_back(np.hstack((holes.clip(max=start), holes.clip(min=end))))
        starts, ends = _not_empty(holes.clip(start, end))
        self.free -= total(lengths := ends - starts)
        return starts, lengths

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

    def emptiest_window(
        self, length: int, fixed: Offsets, fixed_ends: Offsets, low: int, high: int
    ) -> int | None:
        """The start of the aligned window with the most free bytes and no fixed extent in it.

        It lies between `low` and `high`.
        """
        starts, ends = holes = self.holes(low, high)
        step = len(starts) // _MOST_WINDOWS + 1
        options = np.concatenate(([low], starts[::step], ends[::step] - length, fixed_ends))
        options = round_up(options.clip(min=low), PAGE)
        options = options[options + length <= high]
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

    def _take_down(self, start: int, end: int) -> Extents:
        """The holes between two offsets, and others, in order and joined. `_put_back` them."""
        ready = np.fromiter(chain.from_iterable(self._ready), np.int64, 2 * len(self._ready))
        slivers = np.array(self._slivers, np.int64).reshape(-1, 2).T
        largest, shelved = (ready[1::2], ready[1::2] + ready[::2]), self._shelves.take(start, end)
        holes = np.hstack((largest, slivers, shelved, *self._freed))
        return join(holes) if holes.size else holes

    def _take_down_around(self, offset: int) -> Extents:
        return self._take_down(*self.span_around(offset))

    def _put_back(self, holes: Extents) -> None:
        holes = _not_empty(holes)
        lengths, largest = holes[1] - holes[0], np.arange(holes.shape[1])
        if len(largest) > _READY_HOLES:
            # Not `argpartition`, which is slow when many lengths are equal.
            large = lengths > (least := np.sort(lengths)[-_READY_HOLES])
            large[(lengths == least).nonzero()[0][: _READY_HOLES - np.count_nonzero(large)]] = True
            largest = large.nonzero()[0]
            self._shelves.put(holes.compress(~large, axis=1))
        largest = largest[lengths[largest].argsort(kind="stable")]
        self._ready = list(zip(lengths[largest].tolist(), holes[0, largest].tolist(), strict=True))
        self._freed, self._slivers, self._freed_count = [], [], 0

    def _may_search(self, length: int, searches: int, holes_used: int) -> bool:
        """Whether a `take` that has sorted holes so many times should again, for one this long."""
        if not self._shelves.are_many:
            return bool(self._freed or self._slivers or self._shelves.count)
        # Freed bytes may join the holes on both their sides.
        hope = self._freed or 3 * self._shelves.best_promise >= length
        return bool(hope) and searches < _SEARCHES + holes_used // _READY_HOLES

    def _many_alike_in_small_holes(self, lengths: Sizes) -> bool:
        """Whether many equal extents must go into many holes, as when small blocks fill RAM."""
        count = len(lengths)
        if count < _MANY or (self._ready and self._ready[-1][0] >= lengths.item(0) * _MANY):
            return False
        holes = len(self._ready) + min(self._shelves.count, 3 * SHELF_HOLES) + self._freed_count
        return holes < count * _MANY and bool(lengths.min() == lengths.max())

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


def _not_empty(holes: Extents) -> Extents:
    return holes.compress(holes[1] > holes[0], axis=1)


def join(holes: Extents) -> Extents:
    """One or more holes, in order and with neighbours joined. It sorts the array in place."""
    holes.sort()  # holes do not overlap, so starts and ends sort alike
    first = run_starts(holes[0, 1:] == holes[1, :-1])
    return np.array((holes[0, first], holes[1, np.roll(first, -1) - 1]))
