"""The memory that blocks lie in. Each block is one *extent*: a run of bytes at an offset."""

import asyncio
import os

import numpy as np

from kvstore import checksums, memory
from kvstore.arrays import Checksums, Digests, Offsets, Sizes, joined, spans, total
from kvstore.views import Views
from kvstore_server.space import PAGE
from kvstore_server.stale import ArenaSpace

_HASH_ON_LOOP_BYTES = 1 << 20  # more is hashed in a thread


class Arena:
    """One memfd. It is sealed, so a client on this host that is given `fd` can only read it."""

    def __init__(self, size: int) -> None:
        self.size = size - size % PAGE
        self.fd = memory.create("kvstore-arena", self.size)
        self.memory = memory.attach_for_writing(self.fd)
        memory.forbid_new_writers(self.fd)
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

    def close(self) -> None:
        os.close(self.fd)
