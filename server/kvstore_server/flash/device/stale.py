"""Where a drive may still hold bytes of blocks that have left it. It does no I/O."""

import asyncio

import numpy as np

from kvstore.arrays import Array, run_starts
from kvstore_server.space import ranges
from kvstore_server.waiting import Signal

CHUNK_BYTES = 1 << 20
_CHUNKS_A_TAKE = 8192


class Stale:
    """A flag for each chunk in which space has been freed since it was last wiped."""

    def __init__(self, size: int) -> None:
        self._flags = np.zeros(size // CHUNK_BYTES + 1, bool)

    def mark(self, starts: Array, ends: Array) -> None:
        stops = np.minimum((ends - 1) // CHUNK_BYTES + 1, len(self._flags))
        self._flags[ranges(np.minimum(starts // CHUNK_BYTES, stops), stops)] = True

    def take(self, first: int) -> Array:
        """Unmarks some marked chunks, from this one on, and returns their numbers."""
        chunks: Array = self._flags[first:].nonzero()[0][:_CHUNKS_A_TAKE] + first
        self._flags[chunks] = False
        return chunks


def inside(holes: Array, chunks: Array) -> Array:
    """The starts and ends of those parts of the holes that lie in these chunks."""
    starts, ends = np.sort(holes)
    lows, highs = chunks * CHUNK_BYTES, (chunks + 1) * CHUNK_BYTES
    first, stop = ends.searchsorted(lows, "right"), starts.searchsorted(highs)
    which, counts = ranges(first, stop), stop - first
    return np.array((starts[which], ends[which])).clip(lows.repeat(counts), highs.repeat(counts))


class Fence:
    """Keeps wipes and new blocks off each other's pages, without taking any hole out of use.

    A write replaces whole pages, so a wipe skips those that were allocated since it looked.
    A write that is allocated during a wipe waits for `wiping`.
    """

    def __init__(self) -> None:
        self.wiping = asyncio.Lock()
        self.failed_writes = 0
        self._unwritten: set[int] = set()  # the first offset of each allocation
        self._taken: list[Array] | None = None
        self._changed = Signal()

    def allocated(self, offsets: Array, lengths: Array) -> None:
        self._unwritten.add(offsets.item(0))
        if self._taken is not None:
            first = run_starts(offsets[1:] == (offsets + lengths)[:-1])
            starts = offsets[first]
            self._taken.append(np.array((starts, starts + np.add.reduceat(lengths, first))))

    def written(self, offsets: Array, *, well: bool) -> None:
        self._unwritten.remove(offsets.item(0))
        self.failed_writes += not well
        self._changed.notify()

    async def watch(self) -> None:
        """Notes allocations from now on, and waits for the writes of the earlier ones."""
        self._taken = [np.empty((2, 0), np.int64)]
        await self._earlier_writes()

    def taken(self) -> Array:
        """The starts and ends of what has been allocated since `watch`."""
        self._taken = [np.hstack(self._taken or [])]
        return self._taken[0]

    async def unwatch(self) -> None:
        """Waits for the writes that wipes have left their pages to."""
        self._taken = None
        await self._earlier_writes()

    async def _earlier_writes(self) -> None:
        earlier = set(self._unwritten)
        await self._changed.until(lambda: earlier.isdisjoint(self._unwritten))
