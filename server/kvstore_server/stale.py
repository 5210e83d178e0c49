"""Where the bytes of dead blocks may lie, in the arena or on a drive. It does no I/O.

A block that leaves a tier leaves its bytes behind in free space, which is then *stale*. An erasure
*wipes* that space with zeros, and need not touch the rest.
"""

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Offsets, Sizes
from kvstore_server.space import Extents, Space, ranges

ChunkNumbers = NDArray[np.intp]

_ARENA_CHUNKS = 4096


class StaleChunks:
    """A flag for each chunk in which space has been freed since it was last wiped."""

    def __init__(self, size: int, chunk_bytes: int = 1 << 20) -> None:
        self.chunk_bytes = chunk_bytes
        self._flags = np.zeros(size // chunk_bytes + 1, bool)

    def mark(self, starts: Offsets, ends: Offsets) -> None:
        if len(starts) == 1:  # a slice is far quicker to start
            chunk = self.chunk_bytes
            self._flags[starts.item() // chunk : (ends.item() - 1) // chunk + 1] = True
            return
        stops = np.minimum((ends - 1) // self.chunk_bytes + 1, len(self._flags))
        self._flags[ranges(np.minimum(starts // self.chunk_bytes, stops), stops)] = True

    def take(self, first: int, count: int) -> ChunkNumbers:
        """Unmarks up to `count` marked chunks, from this one on, and returns their numbers."""
        chunks: ChunkNumbers = self._flags[first:].nonzero()[0][:count] + first
        self._flags[chunks] = False
        return chunks

    def inside(self, holes: Extents, chunks: ChunkNumbers) -> Extents:
        """The starts and ends of those parts of the holes that lie in these chunks."""
        starts, ends = np.sort(holes)
        lows, highs = chunks * self.chunk_bytes, (chunks + 1) * self.chunk_bytes
        first, stop = ends.searchsorted(lows, "right"), starts.searchsorted(highs)
        which, counts = ranges(first, stop), stop - first
        parts = np.array((starts[which], ends[which]))
        return parts.clip(lows.repeat(counts), highs.repeat(counts))


class ArenaSpace(Space):
    """Free space in which all that is given back counts as stale."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.stale = StaleChunks(size, -(-size // _ARENA_CHUNKS))

    def give(self, offsets: Offsets, lengths: Sizes) -> None:
        if len(offsets):
            super().give(offsets, lengths)
            self.stale.mark(offsets, offsets + lengths)

    def give_wiped(self, offsets: Offsets, lengths: Sizes) -> None:
        super().give(offsets, lengths)

    def take_stale(self, first: int, count: int) -> tuple[Extents, int]:
        """Takes the holes in the next `count` stale chunks. Also gives the chunk to go on from.

        That is 0 if no chunk was left.
        """
        if not len(chunks := self.stale.take(first, count)):
            return np.empty((2, 0), np.int64), 0
        holes = self.holes()
        stale = self.stale.inside(holes, chunks)
        # What is left of the holes starts where one starts or a stale part ends, and vice versa.
        self.set_holes(np.sort(np.hstack((holes, stale[::-1]))))
        return stale, chunks.item(-1) + 1
