"""Where the bytes of dead blocks may lie, in the arena or on a drive. It does no I/O.

A block that leaves a tier leaves its bytes behind in free space, which is then *stale*. An erasure
*wipes* that space with zeros, and need not touch the rest.
"""

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Offsets, Sizes
from kvstore_server.space import Extents, Space, ranges

ChunkNumbers = NDArray[np.intp]

_CHUNK_BYTES = 1 << 20
_ARENA_CHUNKS = 4096  # at the least
_FEW = 32  # extents; up to this many, slices are quicker, however long they are
_MOST_SPAN = 1 << 18  # chunks that one `take` looks at


class StaleChunks:
    """A flag for each chunk in which space has been freed since it was last wiped."""

    def __init__(self, size: int, chunk_bytes: int = _CHUNK_BYTES) -> None:
        self.chunk_bytes = chunk_bytes
        self._flags = np.zeros(size // chunk_bytes + 1, bool)

    def mark(self, starts: Offsets, ends: Offsets) -> None:
        if len(starts) <= _FEW:
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
                self._flags[start // self.chunk_bytes : (end - 1) // self.chunk_bytes + 1] = True
            return
        stops = np.minimum((ends - 1) // self.chunk_bytes + 1, len(self._flags))
        self._flags[ranges(np.minimum(starts // self.chunk_bytes, stops), stops)] = True

    def take(self, first: int, count: int, space: Space) -> ChunkNumbers:
        """Unmarks the next marked chunks, from this one on, and returns their numbers.

        They are at most `count`, and the space has few enough holes in their `span` for one step.
        """
        if not (rest := self._flags[first:]).size:
            return np.empty(0, np.intp)
        first += int(rest.argmax())
        stop = -(-space.span_around(first * self.chunk_bytes)[1] // self.chunk_bytes)
        flags = self._flags[first : min(max(stop, first + 1), first + _MOST_SPAN)]
        chunks: ChunkNumbers = flags.nonzero()[0][:count] + first
        self._flags[chunks] = False
        return chunks

    def span(self, chunks: ChunkNumbers) -> tuple[int, int]:
        """Where the first of these starts, and the last ends."""
        return chunks.item(0) * self.chunk_bytes, (chunks.item(-1) + 1) * self.chunk_bytes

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
        self.stale = StaleChunks(size, min(-(-size // _ARENA_CHUNKS), _CHUNK_BYTES))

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
        if not len(chunks := self.stale.take(first, count, self)):
            return np.empty((2, 0), np.int64), 0
        holes = self._take_down(*self.stale.span(chunks))
        stale = self.stale.inside(holes, chunks)
        # What is left of the holes starts where one starts or a stale part ends, and vice versa.
        self._put_back(np.sort(np.hstack((holes, stale[::-1]))))
        self.free -= int((stale[1] - stale[0]).sum())
        return stale, chunks.item(-1) + 1
