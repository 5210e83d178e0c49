"""The memory that blocks lie in. Each block is one *extent*: a run of bytes at an offset."""

import asyncio

import numpy as np

from kvstore import checksums, memory
from kvstore.arrays import Checksums, Digests, Offsets, Sizes, joined, spans, total
from kvstore.views import Views
from kvstore_server.ram.arena_file import ArenaFile
from kvstore_server.space import PAGE
from kvstore_server.stale import ArenaSpace
from kvstore_server.turns import Steps

_HASH_ON_LOOP_BYTES = 1 << 20  # more is hashed in a thread


class Arena:
    """One map of a file. A client on this host that is given `file.client_fd` can only read it."""

    def __init__(self, size: int, *, movable: bool = False) -> None:
        """`movable` lets it move to another file; see `relocation.py`."""
        self.size = size - size % PAGE
        self.file = ArenaFile(self.size, is_first=True)
        self.memory = memory.attach_for_writing(self.file.fd)
        if movable:
            self.file.client_fd = memory.open_for_reading(self.file.fd)
        else:
            memory.forbid_new_writers(self.file.fd)
        self._next_file: ArenaFile | None = None  # during a move
        self.space = ArenaSpace(self.size)

    def views(self, offsets: Offsets, sizes: Sizes) -> Views:
        """The extents' bytes in order, with one view for each run of neighbours."""
        return spans(self.memory, offsets, sizes)

    async def checksums(self, digests: Digests, offsets: Offsets, sizes: Sizes) -> Checksums:
        """Of the bytes that lie there now. The caller must keep the extents until this returns."""
        bounds = np.stack((offsets, offsets + sizes), 1).tolist()
        blocks = (self.memory[start:end] for start, end in bounds)
        if total(sizes) <= _HASH_ON_LOOP_BYTES:
            return checksums.bind(checksums.hash_each(blocks), digests)
        return checksums.bind(await asyncio.to_thread(checksums.hash_each, blocks), digests)

    def zero(self, offsets: Offsets, sizes: Sizes) -> None:
        arena = np.asarray(self.memory)
        for start, end in joined(offsets, sizes):
            arena[start:end] = 0

    def unmoved(self, offsets: Offsets, sizes: Sizes) -> list[int]:
        """The chunks to `prepare` before blocks go to these extents, or they would be retired."""
        if not self._next_file:
            return []
        chunks = self.file.chunks_of(offsets, sizes)
        unmoved: list[int] = chunks[~self.file.vacated[chunks]].tolist()
        return unmoved

    def prepare(self, chunks: list[int]) -> Steps[None]:
        for chunk in chunks:
            yield
            if self._next_file:
                self.move(chunk)

    def begin_move(self) -> None:
        file = ArenaFile(self.size, is_first=False)
        try:
            file.client_fd = memory.open_for_reading(file.fd)
        except OSError:
            file.close()
            raise
        self._next_file = file

    def move(self, chunk: int) -> None:
        """Its address and its bytes stay the same. No other thread may be writing to it."""
        assert self._next_file
        if not self.file.vacated[chunk]:
            start, end = self.file.bounds(chunk)
            memory.move(self.memory[start:end], self._next_file.fd, start)
            self.file.vacate(chunk)

    def end_move(self) -> None:
        """Every chunk must have moved. The old file is the caller's to close."""
        assert self._next_file
        self.file, self._next_file = self._next_file, None

    def close(self) -> None:
        for file in filter(None, (self.file, self._next_file)):
            file.close()
