"""What an erasure needs to know of a drive: where dead bytes may lie, and where new ones are going.

A block that leaves a drive leaves its bytes behind in free space. An erasure *wipes* that space
with zeros (see wiper.py), while new blocks go on being written to it. Nothing here does I/O.
"""

import asyncio

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Offsets, Sizes, run_starts
from kvstore_server.space import Extents, ranges
from kvstore_server.waiting import Signal

ChunkNumbers = NDArray[np.intp]

CHUNK_BYTES = 1 << 20
_CHUNKS_PER_TAKE = 8192


class StaleChunks:
    """A flag for each chunk in which space has been freed since it was last wiped."""

    def __init__(self, size: int) -> None:
        self._flags = np.zeros(size // CHUNK_BYTES + 1, bool)

    def mark(self, starts: Offsets, ends: Offsets) -> None:
        stops = np.minimum((ends - 1) // CHUNK_BYTES + 1, len(self._flags))
        self._flags[ranges(np.minimum(starts // CHUNK_BYTES, stops), stops)] = True

    def take(self, first: int) -> ChunkNumbers:
        """Unmarks some marked chunks, from this one on, and returns their numbers."""
        chunks: ChunkNumbers = self._flags[first:].nonzero()[0][:_CHUNKS_PER_TAKE] + first
        self._flags[chunks] = False
        return chunks


def inside(holes: Extents, chunks: ChunkNumbers) -> Extents:
    """The starts and ends of those parts of the holes that lie in these chunks."""
    starts, ends = np.sort(holes)
    lows, highs = chunks * CHUNK_BYTES, (chunks + 1) * CHUNK_BYTES
    first, stop = ends.searchsorted(lows, "right"), starts.searchsorted(highs)
    which, counts = ranges(first, stop), stop - first
    return np.array((starts[which], ends[which])).clip(lows.repeat(counts), highs.repeat(counts))


class WipeFence:
    """Keeps a wipe from zeroing a new block, without taking any free space out of use.

    A wipe lists the holes, and some time later zeroes them. A hole may be allocated in between:

    - Before the wipe's job starts: the job skips the pages in `taken()`. That loses nothing, since
      the new block's write replaces whole pages.
    - While the job runs: the job holds `wiping`, and the write waits for that lock.
    """

    def __init__(self) -> None:
        self.wiping = asyncio.Lock()
        self.failed_writes = 0
        self._unwritten: set[int] = set()  # the first offset of each allocation
        self._taken: list[Extents] | None = None
        self._changed = Signal()

    def allocated(self, offsets: Offsets, lengths: Sizes) -> None:
        self._unwritten.add(offsets.item(0))
        if self._taken is not None:
            first = run_starts(offsets[1:] == (offsets + lengths)[:-1])
            starts = offsets[first]
            self._taken.append(np.array((starts, starts + np.add.reduceat(lengths, first))))

    def written(self, offsets: Offsets, *, succeeded: bool) -> None:
        self._unwritten.remove(offsets.item(0))
        self.failed_writes += not succeeded
        self._changed.notify()

    async def watch(self) -> None:
        """Notes allocations from now on, and waits for the writes of the earlier ones."""
        self._taken = [np.empty((2, 0), np.int64)]
        await self._earlier_writes()

    def taken(self) -> Extents:
        """The starts and ends of what has been allocated since `watch`."""
        self._taken = [np.hstack(self._taken or [])]
        return self._taken[0]

    async def unwatch(self) -> None:
        """Stops noting allocations, and waits for the writes whose pages the wipes skipped."""
        self._taken = None
        await self._earlier_writes()

    async def _earlier_writes(self) -> None:
        earlier = set(self._unwritten)
        await self._changed.until(lambda: earlier.isdisjoint(self._unwritten))
