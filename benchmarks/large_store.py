"""A real Store with very many blocks, filled far more quickly than puts or a restart could.

It is full, and as jumbled as after long use. Each of its ten drives has a tenth of the blocks, in
an order that has nothing to do with their slots or ranks, and a hole after every fifteenth. One
block in 25 is in RAM too, which is full.

The index, the policy, the arena, the free space and the drives' threads are the node's own. These
are stood in for:

- Blocks enter through `BlockStates` a million at a time. Their bytes are never written, so the data
  files are sparse, and all blocks read as zeros.
- Only the first drive has its records on disk, so only that one can return. The others encode
  theirs and write them to /dev/null.
- Nothing is synced.
"""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.flash import PROMPT_BLOCKS, new_keys, random
from kvstore.arrays import Array
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.records import RecordAllocator
from kvstore_server.flash.format.layout import HEADER_BYTES, RECORD
from kvstore_server.index import Slots
from kvstore_server.security.tenants import Share
from kvstore_server.settings import Settings
from kvstore_server.space import Space
from kvstore_server.store import Store
from kvstore_server.stores import open_stores
from kvstore_server.waiting import Clock

DRIVES, BLOCK_BYTES, MAX_AGE_S = 10, 512, 86_400
MODEL, RARE_MODEL = 1, 2  # tags; every other block in a drive's first hundredth has the second
OLD_SHARE = 1 / 200  # of the blocks, which lie between those, and are half of MAX_AGE_S old

_BATCH = 1_000_000
_A_HOLE = 15  # blocks
_IN_RAM = 25  # one block in this many
_SPARE_ENTRIES = 305_000  # nearly what a hash table takes beyond 1.4 times its blocks
_SHUFFLE = 2_654_435_761  # a prime


class SparseFiles(Files):
    def write_pieces(self, name: str, data: bytes, lengths: Array, offsets: Array) -> None:
        if self.folder.name != "0" and (name := os.devnull) not in self._fds:
            self._fds[name] = os.open(name, os.O_WRONLY)
        super().write_pieces(name, data, lengths, offsets)

    def sync(self, name: str) -> None:
        pass

    def _resize(self, bodies: dict[str, int]) -> int:
        for name, body in bodies.items():
            os.ftruncate(self._fds[name], HEADER_BYTES + body)
        return 0


@contextlib.asynccontextmanager
async def open_large_store(folder: Path, blocks: int, wall_clock: Clock) -> AsyncIterator[Store]:
    """`blocks` must be a multiple of a million."""
    each = blocks // DRIVES
    size = int(each * (BLOCK_BYTES * (1 + 1 / _A_HOLE) + RECORD.itemsize * 1.02)) + (12 << 20)
    settings = Settings.model_validate(
        {
            "ram": blocks // _IN_RAM * BLOCK_BYTES,
            "drive": [f"{folder / str(number)}:{size}" for number in range(DRIVES)],
            "max_blocks": blocks,
            "max_age": f"{MAX_AGE_S}s",
            "headroom": 1,
        }
    )
    shares, node = {"large": Share(settings)}, pb.HelloReply()
    async with open_stores(
        shares, node, lambda _: [], SparseFiles, wall_clock=wall_clock
    ) as stores:
        _Filler(stores["large"], each).fill()
        yield stores["large"]


@dataclass
class _Filler:
    store: Store
    each: int  # blocks, on a drive

    def fill(self) -> None:
        index, arena = self.store._index, self.store._arena
        for drive in self.store._flash.drives:
            self._lay_out(drive)
        # The hash table that a node would have had since it was this full, and is about to replace.
        index.rehash_for(int((index.max_blocks - _SPARE_ENTRIES) / 1.4))
        for first in range(0, index.max_blocks, _BATCH):
            self._add(np.arange(first, first + _BATCH))
        count = arena.size // BLOCK_BYTES
        arena.space.take(np.array([count * BLOCK_BYTES]))
        slots = np.arange(count) * _IN_RAM + random.integers(1, _IN_RAM + 1, count)
        self.store._states.enter_ram(slots, random.permutation(count) * BLOCK_BYTES)

    def _lay_out(self, drive: Drive) -> None:
        limit = int(self.each * 1.02)
        space = Space(drive.data_bytes(limit))
        starts = _offsets(np.arange(_A_HOLE, self.each, _A_HOLE)) - BLOCK_BYTES
        end = _offsets(np.array(self.each - 1)) + BLOCK_BYTES
        space.set_holes(np.hstack(((starts, starts + BLOCK_BYTES), [[end], [space.size]])))
        drive.files.resize(space.size, limit)
        drive.start_with(space, RecordAllocator(np.arange(limit) >= self.each))

    def _add(self, serials: Array) -> None:
        store, keys, now = self.store, new_keys(len(serials)), int(time.time())
        numbers = serials // DRIVES  # of their records
        places = numbers * _SHUFFLE % self.each
        near_start = places < 2 * OLD_SHARE * self.each
        keys.lineage["model"] = np.where(near_start & (places % 2 == 0), RARE_MODEL, MODEL)
        born = np.where(near_start & (places % 2 == 1), now - MAX_AGE_S // 2, now)
        sizes = np.full(len(serials), BLOCK_BYTES)
        slots = store._states.add(keys, sizes, np.zeros(len(serials), np.uint64), 0, born)
        self._rank(slots)
        for drive in store._flash.drives:
            its = slice(drive.number, None, DRIVES)
            offsets = _offsets(places[its])
            store._index.record[slots[its]] = numbers[its]
            store._states.set_location(slots[its], drive.base + offsets)
            if not drive.number:
                records = store._flash._stripe.records(slots[its], offsets, time.time_ns())
                drive.files.write_records(numbers[its], records)

    def _rank(self, slots: Slots) -> None:
        """Each prompt was last used at some time before the policy's first request."""
        index, prompts = self.store._index, np.arange(len(slots)) // PROMPT_BLOCKS
        ages = random.integers(1, index.max_blocks // PROMPT_BLOCKS, prompts[-1] + 1)
        index.kind[slots] = 0  # as a restart leaves it
        index.rank[slots] = -(ages[prompts] + index.depth[slots] / 2**16)


def _offsets(places: Array) -> Array:
    offsets: Array = (places + places // _A_HOLE) * BLOCK_BYTES
    return offsets
