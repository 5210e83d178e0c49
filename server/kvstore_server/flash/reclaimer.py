"""Makes room on the drives.

The policy's victims leave holes, which new writes fill, so live data normally stays where it is.
Only when the holes are too small is a window cleared. Its best blocks are moved, as far as an
allowance goes, and the others are evicted.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

import numpy as np

from kvstore.arrays import Array, round_up, total
from kvstore_server.flash.device.drive import STALLED_S, Drive
from kvstore_server.flash.device.transfers import in_writing_order
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.stripe import Stripe
from kvstore_server.ram import Ram
from kvstore_server.space import PAGE, footprints
from kvstore_server.waiting import Signal, Tasks

_MOVES_A_BYTE = 0.12
_RESERVE = 1 / 64  # of the drives is evicted ahead of need, so that writes seldom wait for a sync
_MOST_RESERVE_BYTES = 256 << 20  # for each drive
_SCATTERED = 1 / 12  # with this much free, more eviction is not the cure
_EVICTING_ATTEMPTS = 12
_MOST_WINDOW_BYTES = 16 << 20  # unless a block needs more
_MOST_STEP_BYTES = 64 << 20
_LOAD_PATIENCE_S = 2.0

_BLOCKS_WEIGHED = 1 << 15
_COLDEST_COST = 0.25  # of a byte; the hottest costs 1 more


class Reclaimer:
    def __init__(
        self, stripe: Stripe, loader: Loader, ram: Ram, tasks: Tasks, writes_changed: Signal
    ) -> None:
        self._stripe, self._index, self._loader = stripe, stripe.index, loader
        self._ram, self._tasks, self._writes_changed = ram, tasks, writes_changed
        self._most_move_bytes = min(ram.space.size // 4, 256 << 20)
        self._most_allowance_bytes = sum(drive.size for drive in stripe.drives) / 16
        self._allowance_bytes = self._most_allowance_bytes / 4

    def prepare(self, drives: list[Drive], count_bytes: int) -> None:
        """Call before writing this many new bytes."""
        earned = _MOVES_A_BYTE * round_up(count_bytes, PAGE)
        self._allowance_bytes = min(self._allowance_bytes + earned, self._most_allowance_bytes)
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
        size, free = sum(drive.space.size for drive in drives), _free_soon(drives)
        with_records = [drive for drive in drives if drive.records.free]
        crowded = free < length + size * _SCATTERED and attempt <= _EVICTING_ATTEMPTS
        step = max(length, min((size - free) // 128, _MOST_RESERVE_BYTES))
        if (crowded or not with_records) and self._stripe.evict(step):
            return await self._commit(drives)
        for drive in sorted(with_records, key=lambda drive: -drive.space.free):
            if await self._alone(drive, partial(self._open_window, drive, length)):
                return True
        return False

    async def fit_index(self, drive: Drive, count: int) -> None:
        """Moves the border between the two files a step, if this many more blocks call for it."""
        records, space = drive.records, drive.space
        step_bytes = min(drive.size // 128, self._most_move_bytes, _MOST_STEP_BYTES)
        step = step_bytes // drive.record_bytes
        if records.free < count:
            limit = min(records.limit + step, drive.max_records)
            if limit > records.limit and space.used <= drive.data_bytes(limit):
                await self._alone(drive, partial(self._grow_index, drive, limit))
        elif space.free < space.size // 8:
            limit = records.limit - step
            if limit >= max(2 * (drive.block_count + count), drive.min_records):
                await self._alone(drive, partial(self._shrink_index, drive, limit))

    async def _grow_index(self, drive: Drive, limit: int) -> bool:
        data_bytes = min(drive.data_bytes(limit), drive.space.size)
        if not drive.space.shrink(data_bytes):
            await self._clear(drive, data_bytes, drive.space.size)
        if done := drive.space.shrink(data_bytes) and await drive.resize(data_bytes, limit):
            drive.records.resize(limit)
        return done

    async def _shrink_index(self, drive: Drive, limit: int) -> bool:
        drive.records.resize(limit)
        self._stripe.renumber(drive)
        await drive.commit()
        if done := await drive.resize(data_bytes := drive.data_bytes(limit), limit):
            drive.space.grow(data_bytes)
        return done

    async def _alone(self, drive: Drive, work: Callable[[], Awaitable[bool]]) -> bool:
        """Runs work while no new block goes to the drive. It does not wait for one that stalls."""

        async def run() -> bool:
            try:
                await self._writes_changed.until(lambda: not drive.writes)
                return not drive.fault and await work()
            finally:
                drive.keep_spare()
                drive.compacting = False
                self._writes_changed.notify()

        drive.compacting = True
        task = self._tasks.start(run())
        while drive.responsive and not task.done():
            await asyncio.wait([task], timeout=STALLED_S / 4)
        return not task.done() or task.result()

    async def _open_window(self, drive: Drive, length: int) -> bool:
        usual = max(length, min(drive.space.size // 64, _MOST_WINDOW_BYTES)) + drive.spare_bytes
        for wide in round_up(usual, PAGE), round_up(length, PAGE):
            if (start := _choose_window(self._stripe, drive, wide)) is not None:
                await self._clear(drive, start, start + wide)
                return True
        return False

    async def _clear(self, drive: Drive, start: int, end: int) -> None:
        index = self._index
        slots = self._stripe.within(drive, start, end)
        # Pinned blocks first, as they cannot be evicted instead.
        slots = slots[np.lexsort((-index.rank[slots], index.holds[slots] == 0))]
        affordable = min(self._allowance_bytes, self._most_move_bytes)
        best = slots[index.size[slots].cumsum() <= affordable]
        index.hold(best)
        if loads := self._loader.load(best[index.ram[best] < 0], monotonic() + _LOAD_PATIENCE_S):
            await asyncio.wait(loads, timeout=_LOAD_PATIENCE_S)
        for moving, offsets in self._new_places(drive, best[index.ram[best] >= 0], start, end):
            self._allowance_bytes -= total(sizes := index.size[moving])
            # Each block keeps its old place until its record points at the new one.
            seals = await drive.write(self._ram.memory, index.ram[moving], offsets, sizes)
            if seals is not None:
                self._stripe.moved(drive, moving, offsets, seals)
        index.release(best)
        left = self._stripe.within(drive, start, end, among=slots)
        index.evict(left[index.holds[left] == 0])
        await drive.commit()

    def _new_places(
        self, drive: Drive, slots: Array, start: int, end: int
    ) -> list[tuple[Array, Array]]:
        sizes, places = self._index.size[slots], []
        drive.release_spare()
        window = drive.space.seize(start, end)
        for which in in_writing_order(sizes):
            if len(offsets := drive.allocate(footprints(sizes[which]), small_holes=True)):
                places.append((slots[which[: len(offsets)]], offsets))
        drive.space.give(*window)
        return places

    async def _commit(self, drives: list[Drive]) -> bool:
        await asyncio.wait([self._tasks.start(d.commit()) for d in drives], timeout=STALLED_S)
        return True


def _free_soon(drives: list[Drive]) -> int:
    return sum(drive.space.free + drive.freeing_bytes for drive in drives)


def _choose_window(stripe: Stripe, drive: Drive, wide: int) -> int | None:
    """The start of the window that costs least to clear: few and cold blocks, none of them held.

    Emptiness alone would pick the new blocks beside the last window, again and again. A drive
    with many blocks is only searched around the policy's next victims.
    """
    size = drive.space.size
    reach = max(size * _BLOCKS_WEIGHED // max(drive.block_count, 1), 2 * wide)
    victims, _ = stripe.extents(drive, stripe.on(drive, stripe.next_victims()))
    for middle in [0] if reach >= size else [*victims[::256].tolist(), size // 2]:
        low, high = max(middle - reach, 0), min(middle + reach, size)
        if (start := _cheapest(stripe, drive, wide, low, high)) is not None:
            return start
    return None


def _cheapest(stripe: Stripe, drive: Drive, wide: int, low: int, high: int) -> int | None:
    index, slots = stripe.index, stripe.within(drive, low, high)
    starts, lengths = np.hstack((stripe.extents(drive, slots), drive.spare))
    heat, fixed = np.zeros(len(starts)), np.ones(len(starts), bool)
    heat[index.rank[slots].argsort()] = np.linspace(0, 1, len(slots))
    fixed[: len(slots)] = index.holds[slots] > 0
    order = starts.argsort()
    starts, ends = starts[order], (starts + lengths)[order]

    options = np.unique(round_up(np.append(low, ends), PAGE))
    options = options[options + wide <= high]
    first, stop = ends.searchsorted(options, "right"), starts.searchsorted(options + wide)

    def sums(values: Array) -> Array:
        running = np.append(0, values[order].cumsum())
        inside: Array = running[stop] - running[first]
        return inside

    costs = np.where(sums(fixed), np.inf, sums(lengths * (_COLDEST_COST + heat)))
    return int(options[costs.argmin()]) if np.isfinite(costs).any() else None
