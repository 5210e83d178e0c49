"""Makes room on the drives.

The policy's victims leave holes, which new writes fill, so live data normally stays where it is.
Only when the holes are too small is a window cleared. Its blocks are written again elsewhere, as
far as an allowance goes, and evicted beyond that.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

import numpy as np

from kvstore.arrays import Array, round_up, total
from kvstore_server.flash.drive import OFFSET_BITS, STALLED_S, Drive
from kvstore_server.flash.format import RECORD
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.stripe import Stripe
from kvstore_server.space import PAGE
from kvstore_server.waiting import Tasks

_REWRITES_A_BYTE = 0.15
_RESERVE = 1 / 64  # of the drives is evicted ahead of need, so that writes seldom wait for a sync
_MOST_RESERVE_BYTES = 256 << 20  # for each drive
_SCATTERED = 1 / 12  # with this much free, more eviction is not the cure


class Reclaimer:
    def __init__(
        self,
        stripe: Stripe,
        loader: Loader,
        tasks: Tasks,
        rewrite: Callable[[Array], None],
        ram_bytes: int,
    ) -> None:
        self._stripe, self._index, self._loader = stripe, stripe.index, loader
        self._tasks, self._rewrite = tasks, rewrite
        self._most_rewrite_bytes = min(ram_bytes // 4, 256 << 20)
        self._allowance_bytes = 0.0

    def prepare(self, drives: list[Drive], count_bytes: int) -> None:
        """Call before writing this many new bytes."""
        earned = self._allowance_bytes + _REWRITES_A_BYTE * count_bytes
        self._allowance_bytes = min(earned, 4 * self._most_rewrite_bytes)
        reserve = sum(min(int(d.space.size * _RESERVE), _MOST_RESERVE_BYTES) for d in drives)
        if (short := count_bytes + reserve - _free_soon(drives)) > 0:
            self._stripe.evict(short)
            for drive in drives:
                if drive.freeing_bytes > drive.space.free // 2:
                    self._tasks.start(drive.commit())

    async def make_room(self, drives: list[Drive], length: int, attempt: int) -> bool:
        """One step towards a hole of this length, gentlest first. False if none is left."""
        if not attempt and any(drive.uncommitted for drive in drives):
            return await self._commit(drives)
        size = sum(drive.space.size for drive in drives)
        free = _free_soon(drives)
        worth_evicting = attempt <= 1 or free < length + size * _SCATTERED
        if worth_evicting and self._stripe.evict(max(length, (size - free) // 128)):
            return await self._commit(drives)
        held = self._index.where(lambda slots: self._index.holds[slots] > 0)
        for drive in sorted(drives, key=lambda drive: -drive.space.free):
            here = held[self._index.flash[held] >> OFFSET_BITS == drive.number]
            offsets, lengths = self._stripe.extents(drive, here)
            wide = round_up(max(length, min(drive.space.size // 64, 16 << 20)), PAGE)
            start = drive.space.emptiest_window(wide, offsets, offsets + lengths)
            if start is not None:
                await self._clear(drive, start, start + wide)
                return await self._commit([drive])
        return False

    async def grow_index(self, drive: Drive) -> None:
        """Gives the index file the end of the data file, as small blocks need more records."""
        step = max(min(drive.records.limit, drive.size // 128 // RECORD.itemsize), 64)
        limit = min(drive.records.limit + step, drive.most_records)
        data_bytes = min(drive.data_bytes(limit), drive.space.size)
        if limit <= drive.records.limit or drive.space.free < drive.space.size - data_bytes:
            return
        if not drive.space.shrink(data_bytes):
            await self._clear(drive, data_bytes, drive.space.size)
            await drive.commit()
            if not drive.space.shrink(data_bytes):
                return
        await drive.resize(limit)

    async def _clear(self, drive: Drive, start: int, end: int) -> None:
        index = self._index
        slots = self._stripe.within(drive, start, end)
        slots = slots[index.holds[slots] == 0]
        best_first = slots[(-index.rank[slots]).argsort()]
        affordable = min(self._allowance_bytes, self._most_rewrite_bytes)
        saved = best_first[index.size[best_first].cumsum() <= affordable]
        self._allowance_bytes -= total(index.size[saved])
        index.hold(slots)
        if loads := self._loader.load(saved[index.ram[saved] < 0], monotonic() + STALLED_S):
            await asyncio.wait(loads, timeout=STALLED_S)
        index.release(slots)
        slots = slots[(index.holds[slots] == 0) & (index.flash[slots] >= 0)]
        saved = slots[np.isin(slots, saved) & (index.ram[slots] >= 0)]
        self._stripe.expel(slots)
        self._rewrite(saved)

    async def _commit(self, drives: list[Drive]) -> bool:
        await asyncio.wait([self._tasks.start(d.commit()) for d in drives], timeout=STALLED_S)
        return True


def _free_soon(drives: list[Drive]) -> int:
    return sum(drive.space.free + drive.freeing_bytes for drive in drives)
