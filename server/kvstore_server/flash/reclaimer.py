"""Makes room on the drives, for the flusher and the drives' writers.

Evicted blocks leave holes, which new writes fill, so live data normally stays where it is. Only
when the holes are too small is a window of the drive *compacted*: its best blocks are moved, and
the others are evicted. Moves wear the drive, so they come out of an allowance that new writes earn.

A writer waits for all of this, while queued blocks may be filling RAM. So nothing here may wait for
room in RAM: only the writers could make it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from kvstore.arrays import Mask, Offsets, round_up, total
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.transfers import in_writing_order
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.stripe import Stripe
from kvstore_server.flash.windows import choose_window
from kvstore_server.index import Rows, Slots
from kvstore_server.ram import Arena
from kvstore_server.space import PAGE, footprints
from kvstore_server.turns import in_turns, pace
from kvstore_server.waiting import Clock, Signal, Tasks

_MOVES_A_BYTE = 0.12  # the bytes of allowance that each new byte earns
# Freed space is usable only after a commit. So that writes need not wait, this much is freed early.
_AHEAD_SHARE = 1 / 64
_QUEUED_SHARE = 1 / 16  # and up to this much more, for blocks that are queued
_MAX_AHEAD_BYTES = 256 << 20  # for each drive
_FRAGMENTED_SHARE = 1 / 12  # if this much is free and no hole fits, compact instead of evicting
_UNUSED_SHARE = 1 / 8  # of the stripe; busy drives with more room than this are waited for
_EVICTING_ATTEMPTS = 12  # and also once this many evictions have made no hole that fits
_MAX_WINDOW_BYTES = 16 << 20  # unless a block needs more
_MAX_RESIZE_BYTES = 64 << 20  # that go between the index file and the data file in one step
_LOAD_TIMEOUT_S = 2.0
_BLOCKS_A_LOAD = 512  # for which one step finds room in RAM


class Reclaimer:
    def __init__(
        self,
        stripe: Stripe,
        loader: Loader,
        arena: Arena,
        tasks: Tasks,
        writes_changed: Signal,
        clock: Clock,
    ) -> None:
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._loader, self._arena, self._tasks = loader, arena, tasks
        self._writes_changed, self._clock = writes_changed, clock
        self._max_move_bytes = min(arena.size // 4, 256 << 20)  # moves go through RAM
        self._max_allowance_bytes = sum(drive.size for drive in stripe.drives) / 16
        self._allowance_bytes = self._max_allowance_bytes / 4

    def prepare(self, drives: list[Drive], count_bytes: int, later_bytes: int) -> None:
        """Call before writing this many new bytes. It evicts for them, and a little ahead.

        It also evicts for some `later_bytes`, which are queued, so that one commit serves them all.
        """
        healthy, earned = self._stripe.healthy, _MOVES_A_BYTE * round_up(count_bytes, PAGE)
        self._allowance_bytes = min(self._allowance_bytes + earned, self._max_allowance_bytes)
        short = count_bytes + _share_of(drives, _AHEAD_SHARE) - sum(d.room_bytes for d in drives)
        if short > 0:
            short += min(later_bytes, _share_of(drives, _QUEUED_SHARE))
            self._stripe.evict(short * _size(healthy) // _size(drives))  # victims lie on them all
        for drive in healthy:
            if drive.freeing_bytes > drive.space.free // 2 and not drive.committing:
                self._tasks.start(drive.commit())

    def are_worth_waiting_for(self, drives: list[Drive]) -> bool:
        """Whether these busy drives have so much room that nothing should be evicted for others."""
        room_bytes = sum(drive.room_bytes for drive in drives)
        return room_bytes > _UNUSED_SHARE * _size(self._stripe.healthy)

    async def make_room(self, drive: Drive, length: int, attempt: int) -> bool:
        """One step towards a hole of this length: evict, or compact. False if neither helps."""
        await pace()
        full = is_full(drive, length) and attempt <= _EVICTING_ATTEMPTS
        # The victims lie on all drives. So another writer may just have evicted for this one too.
        if (full or not drive.records.free) and (
            drive.freeing_bytes >= _eviction_step([drive], length)
            or self._stripe.evict(_eviction_step(self._stripe.healthy, length))
        ):
            await drive.commit_for_room()
            return True
        work = partial(self._open_window, drive, length)
        return bool(drive.records.free) and await self._exclusively(drive, work)

    async def fit_index(self, drive: Drive, count: int) -> None:
        """Shifts some room between the index and data files, if `count` more blocks call for it.

        The two share the drive's size. Small blocks need many records, and large ones few.
        """
        records, space = drive.records, drive.space
        step_bytes = min(drive.size // 128, self._max_move_bytes, _MAX_RESIZE_BYTES)
        step = step_bytes // drive.record_bytes
        if records.free < count:
            limit = min(records.limit + step, drive.max_records)
            if limit > records.limit and space.used <= drive.data_bytes(limit):
                await self._exclusively(drive, partial(self._grow_index, drive, limit))
        elif space.free < space.size // 8:
            limit = records.limit - step
            if limit >= max(2 * (drive.block_count + count), drive.min_records):
                await self._exclusively(drive, partial(self._shrink_index, drive, limit))

    async def _grow_index(self, drive: Drive, limit: int) -> bool:
        before = drive.space.size
        if not drive.space.shrink(data_bytes := min(drive.data_bytes(limit), before)):
            await self._compact(drive, data_bytes, before)
            if not drive.space.shrink(data_bytes):
                return False
        with drive.fence.resizing():
            if done := await drive.resize(data_bytes, limit):
                drive.records.resize(limit)
            else:  # the end may still have dead blocks, so erasures must go on reaching it
                drive.space.grow(before)
                drive.stale.mark(np.array([data_bytes]), np.array([before]))
                drive.fence.failed_writes += 1
        return done

    async def _shrink_index(self, drive: Drive, limit: int) -> bool:
        index, on_drive = self._index, partial(self._states.on_drive, drive.number)

        def beyond_limit(rows: Rows) -> Mask:
            return (index.record[rows] >= limit) & on_drive(rows) & index.alive(rows)

        drive.records.resize(limit)
        async for slots in in_turns(index.scan(beyond_limit)):
            self._stripe.renumber(drive, slots)
            if drive.commit_is_due:
                await drive.commit()
        await drive.commit()
        if done := await drive.resize(data_bytes := drive.data_bytes(limit), limit):
            drive.space.grow(data_bytes)
        return done

    async def _exclusively(self, drive: Drive, work: Callable[[], Awaitable[bool]]) -> bool:
        """Runs work while no new block goes to the drive, and returns its result."""
        drive.compacting = True
        try:
            await self._writes_changed.until(lambda: not drive.writes)
            return not drive.fault and await work()
        finally:
            drive.keep_spare()
            drive.compacting = False

    async def _open_window(self, drive: Drive, length: int) -> bool:
        """Compacts a window of the usual width, or failing that one just long enough."""
        usual = max(length, min(drive.space.size // 64, _MAX_WINDOW_BYTES)) + drive.spare_bytes
        for width in round_up(usual, PAGE), round_up(length, PAGE):
            if (start := await choose_window(self._stripe, drive, width)) is not None:
                await self._compact(drive, start, start + width)
                return True
        return False

    async def _compact(self, drive: Drive, start: int, end: int) -> None:
        """Empties a window, but for held and kept blocks that could not be moved."""
        size, directory = self._index.size, self._states.drive_directories[drive.number]
        blocks = directory.blocks(start, end)
        parts = [(slots, total(size[slots])) async for slots in in_turns(blocks) if len(slots)]
        in_all = sum(part_bytes for _, part_bytes in parts)
        affordable = int(min(self._allowance_bytes, self._max_move_bytes))
        async for slots, part_bytes in in_turns(parts):
            if drive.fault:
                return
            slots = directory.still_in(slots, start, end)
            await self._move_best(drive, slots, affordable * part_bytes // in_all, start, end)
            await pace()
            left = directory.still_in(slots, start, end)
            self._states.evict(left[~self._index.held(left) & ~self._index.kept[left]])
        await drive.commit()
        await pace()
        drive.space.join_up(start, end)

    async def _move_best(
        self, drive: Drive, slots: Slots, affordable: int, start: int, end: int
    ) -> None:
        index = self._index
        # Kept and held blocks first, as they cannot be evicted instead. Then by priority.
        priority = self._states.policy.priority(slots)
        slots = slots[np.lexsort((-priority, ~index.held(slots), ~index.kept[slots]))]
        # Kept blocks move even on credit, or they could leave no window for a large block.
        kept_bytes = total(index.size[slots[index.kept[slots]]])
        affordable = min(max(affordable, kept_bytes), self._max_move_bytes)
        best = slots[index.size[slots].cumsum() <= affordable]
        with self._states.hold(best, fixed=False):
            await self._move(drive, best, start, end)

    async def _move(self, drive: Drive, slots: Slots, start: int, end: int) -> None:
        """Moves held blocks out of a window, as far as there is room in RAM and on the drive."""
        index, in_ram = self._index, self._states.in_ram
        loads = []
        async for part in in_turns(np.array_split(slots, len(slots) // _BLOCKS_A_LOAD + 1)):
            deadline = self._clock() + _LOAD_TIMEOUT_S
            loads += self._loader.load_if_room(part[~in_ram(part)], deadline)
        if loads:
            await asyncio.wait(loads, timeout=_LOAD_TIMEOUT_S)
        await pace()
        for moving, offsets in self._allocate_outside(drive, slots[in_ram(slots)], start, end):
            self._allowance_bytes -= total(sizes := index.size[moving])
            with self._states.hold(moving):
                seals = await drive.write(self._arena.memory, index.ram[moving], offsets, sizes)
            if seals is not None:
                self._stripe.moved(drive, moving, offsets, seals)

    def _allocate_outside(
        self, drive: Drive, slots: Slots, start: int, end: int
    ) -> list[tuple[Slots, Offsets]]:
        sizes, places = self._index.size[slots], []
        drive.release_spare()
        holes_inside = drive.space.take_window(start, end)
        for which in in_writing_order(sizes):
            if len(offsets := drive.allocate(footprints(sizes[which]), small_holes=True)):
                places.append((slots[which[: len(offsets)]], offsets))
        drive.space.give(*holes_inside)
        return places


def is_full(drive: Drive, length: int) -> bool:
    """Whether so little is free that blocks should be evicted, if no hole of this length is."""
    return _free_after_commit([drive]) < length + drive.space.size * _FRAGMENTED_SHARE


def _eviction_step(drives: list[Drive], length: int) -> int:
    used = _size(drives) - _free_after_commit(drives)
    return max(length, min(used // 128, _MAX_AHEAD_BYTES))


def _size(drives: list[Drive]) -> int:
    return sum(drive.space.size for drive in drives)


def _share_of(drives: list[Drive], share: float) -> int:
    return sum(min(int(drive.space.size * share), _MAX_AHEAD_BYTES) for drive in drives)


def _free_after_commit(drives: list[Drive]) -> int:
    return sum(drive.space.free + drive.freeing_bytes for drive in drives)
