"""The memfd behind the arena, which clients on this host map.

Nothing can take a map away from a process. So when a token is withdrawn, the file that its bearers
were given is *retired*: the arena moves to a new file a chunk at a time, and each chunk of the old
one is *vacated*, which frees its memory and leaves zeros.
"""

import os

import numpy as np
from numpy.typing import NDArray

from kvstore import memory
from kvstore.arrays import Offsets, Sizes, round_up

_MOST_CHUNKS = 1 << 14  # each may become a map of its own, and a process may have 65,530


class ArenaFile:
    def __init__(self, size: int, *, is_first: bool) -> None:
        self.size, self.is_first = size, is_first
        self.fd = self.client_fd = memory.create("kvstore-arena", size)
        self.retired = False
        self.chunk_bytes = round_up(-(-size // _MOST_CHUNKS), memory.HUGE_PAGE)
        self.vacated = np.zeros(-(-size // self.chunk_bytes), bool)  # by chunk
        # What clients are reading here, in gets and views. It must stay until they have done.
        self._reads: dict[int, tuple[Offsets, Sizes]] = {}

    @property
    def is_being_read(self) -> bool:
        return bool(self._reads)

    def begin_read(self, offsets: Offsets, sizes: Sizes) -> None:
        """The file must not be retired. Pass the same array of offsets to `end_read`."""
        self._reads[id(offsets)] = offsets, sizes

    def end_read(self, offsets: Offsets) -> None:
        extents = self._reads.pop(id(offsets))
        if self.retired:
            chunks = self.chunks_of(*extents)
            for chunk in chunks[self.vacated[chunks]].tolist():
                self.vacate(chunk)

    def chunks_of(self, offsets: Offsets, sizes: Sizes) -> NDArray[np.intp]:
        """Those that any of these extents touches."""
        count = len(self.vacated) + 1
        entered = np.bincount(offsets // self.chunk_bytes, minlength=count)
        left = np.bincount((offsets + sizes - 1) // self.chunk_bytes + 1, minlength=count)
        return (entered - left).cumsum().nonzero()[0]

    def bounds(self, chunk: int) -> tuple[int, int]:
        return chunk * self.chunk_bytes, min((chunk + 1) * self.chunk_bytes, self.size)

    def vacate(self, chunk: int) -> None:
        """Frees all of it that nobody is reading."""
        self.vacated[chunk] = True
        start, end = self.bounds(chunk)
        offsets, sizes = np.hstack([([end], [0]), *self._reads.values()])
        inside = (offsets <= end) & (offsets + sizes > start)
        for offset, size in sorted(np.stack((offsets[inside], sizes[inside]), 1).tolist()):
            if offset > start:
                memory.free(self.fd, start, offset)
            start = max(start, offset + size)

    def close(self) -> None:
        self.vacated[:] = False  # so that a read that ends later leaves the descriptor alone
        for fd in {self.fd, self.client_fd}:
            os.close(fd)
