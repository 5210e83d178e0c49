"""Writes blocks to flash after their put has been answered, spreading them over the drives.

The queue is taken in *rounds* of a few megabytes for each drive. A round ends once its writes have
been queued, and each drive works through its own queue on its own threads. A round normally waits
until every drive has time for it, so that a prompt is spread evenly. But while blocks pile up, it
leaves out a drive that lags, which so costs only its own share.
"""

import asyncio
from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from kvstore.arrays import Offsets, Sizes, batches, total
from kvstore.protocol import MAX_KEYS
from kvstore_server.flash.device.drive import STALLED_S, Drive
from kvstore_server.flash.device.transfers import in_writing_order
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.reclaimer import Reclaimer
from kvstore_server.flash.stripe import Stripe
from kvstore_server.index import RecordNumbers, Slots
from kvstore_server.ram import Allocator
from kvstore_server.space import LARGE_BYTES, footprints
from kvstore_server.waiting import Clock, Signal, Tasks

_GATHER_S = 0.05  # how long a few blocks wait for others, to make one large write
_GATHER_BYTES = 2 << 20  # for each drive; with this much queued, they wait no longer
_ROUND_BYTES = 8 << 20  # for each drive
_PACK_BYTES = 64 << 10  # small blocks go to one drive until they make this much
_WRITES_A_DRIVE = 3  # with this many queued or running, it has no time for more
_SLOW_SHARE = 0.5  # of the fastest drive's rate
_MAX_ATTEMPTS = 64  # to make room for a block, before it is skipped
_REWRITE = -1  # in place of a round's position in the queue, and ahead of them all


class Flusher:
    def __init__(
        self, stripe: Stripe, loader: Loader, allocator: Allocator, tasks: Tasks, clock: Clock
    ) -> None:
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._allocator, self._arena, self._tasks = allocator, allocator.arena, tasks
        self._probation = loader.probation
        self._changed = Signal()
        self._reclaimer = Reclaimer(stripe, loader, self._arena, tasks, self._changed, clock)
        self._queue = array("i")  # of slots
        self._rewrites = array("i")  # these go first, as any flush may be waiting for them
        self._position = 0  # how many blocks have ever been taken from the queue
        # The rounds and writes under way, counted by the position at which their round began.
        self._unfinished: Counter[int] = Counter()
        self._waiting_flushes = 0
        self._next_drive = 0
        self._gather_bytes = _GATHER_BYTES * len(stripe.drives)

    def write(self, slots: Slots) -> None:
        """Queues those of these distinct, live blocks that are neither on flash nor queued."""
        states = self._states
        if len(slots := slots[~(states.on_flash(slots) | states.queued(slots))]):
            states.queue(slots)
            self._append(self._queue, slots)

    def rewrite(self, slots: Slots) -> None:
        """Queues blocks that are in RAM, and whose drive has failed."""
        self._states.queue(slots)
        self._append(self._rewrites, slots)

    async def catch_up(self, timeout_s: float | None = None) -> bool:
        """Waits until all that is queued now has been written or skipped. False on a timeout."""
        end = self._position + len(self._queue)
        self._waiting_flushes += 1
        self._changed.notify()
        try:
            return bool(await self._changed.until(lambda: self._reached(end), timeout_s=timeout_s))
        finally:
            self._waiting_flushes -= 1

    async def run(self) -> None:
        enough_bytes = min(self._gather_bytes, self._arena.size // 8)
        enough_blocks = min(MAX_KEYS, self._index.max_blocks // 4)
        while True:
            await self._changed.until(lambda: self._queue or self._rewrites)
            await self._changed.until(
                lambda: (
                    self._waiting_flushes
                    or self._allocator.starved
                    or self._states.queued_bytes >= enough_bytes
                    or len(self._queue) >= enough_blocks
                ),
                timeout_s=_GATHER_S,
            )
            await self._until(self._round_may_begin)
            await self._write_round()

    def _append(self, queue: "array[int]", slots: Slots) -> None:
        queue.frombytes(slots.astype(np.intc).tobytes())
        self._changed.notify()

    def _reached(self, end: int) -> bool:
        earlier_work = any(position < end for position in self._unfinished)
        return self._position >= end and not earlier_work and not self._rewrites

    @property
    def _piling_up(self) -> bool:
        return self._states.queued_bytes >= self._gather_bytes

    def _round_may_begin(self) -> bool:
        drives = [drive for drive in self._stripe.drives if drive.responsive]
        running_dry = any(drive.writes < _WRITES_A_DRIVE - 1 for drive in drives)
        return all(map(_has_time, drives)) or (running_dry and self._piling_up)

    async def _write_round(self) -> None:
        index = self._index
        position = _REWRITE if self._rewrites else self._position
        queue = self._rewrites or self._queue
        waiting = np.array(queue[:MAX_KEYS], np.intp)
        # A round is at most 1/64 of the drives, so that making room for it evicts little at once.
        limit = sum(min(_ROUND_BYTES, d.size // 64) for d in self._stripe.drives if _has_time(d))
        slots = waiting[next(batches(waiting_sizes := index.size.take(waiting), limit))]
        later_bytes = total(waiting_sizes[len(slots) :])
        del queue[: len(slots)]
        self._position += 0 if position == _REWRITE else len(slots)
        self._unfinished[position] += 1

        alive = index.alive(slots)
        self._states.skip(slots[~alive])
        slots = slots[alive]
        sizes = index.size[slots]
        self._probation.note_stored(total(sizes))
        if len(slots) and (drives := self._candidates(int(sizes.min()))):
            self._reclaimer.prepare(drives, total(footprints(sizes)), later_bytes)
            await self._until(lambda: any(map(_has_time, drives)))
            await self._spread(slots, list(filter(_has_time, drives)), position)
        else:
            self._skip(slots)
        self._finished(position)

    async def _spread(self, slots: Slots, drives: list[Drive], position: int) -> None:
        """Gives each large block, or pack of small ones, to the next drive in turn."""
        sizes = self._index.size[slots]
        packs = (np.where(sizes >= LARGE_BYTES, _PACK_BYTES, sizes).cumsum() - 1) // _PACK_BYTES
        first, count = self._next_drive, int(packs[-1]) + 1
        self._next_drive += count
        for step in range(min(len(drives), count)):
            drive, share = drives[(first + step) % len(drives)], slots[packs % len(drives) == step]
            for which in in_writing_order(self._index.size[share]):
                await self._place(share[which], drive, position)

    async def _place(self, slots: Slots, preferred: Drive, position: int) -> None:
        """Starts writes for all these blocks, making room as needed, or else skips them."""
        attempt = 0
        while len(slots):
            lengths = footprints(self._index.size[slots])
            drives = self._candidates(length := int(lengths[0]))
            drives.sort(key=lambda d: (d is not preferred, not _has_time(d), -d.space.free))
            if count := await self._start_write(drives, preferred, slots, lengths, position):
                slots, attempt = slots[count:], 0
                continue
            ready = [drive for drive in drives if drive.writable and drive.could_take(length)]
            if drives and not ready:  # they are stalled, and will either answer or be taken out
                await asyncio.sleep(_GATHER_S)
            elif (
                ready
                and attempt < _MAX_ATTEMPTS
                and await self._reclaimer.make_room(ready, length, attempt)
            ):
                attempt += 1
            elif any(d.could_take(length) and d not in drives for d in self._stripe.drives):
                await asyncio.sleep(_GATHER_S)  # a slow drive may have room, once it has time
            else:
                self._skip(slots[lengths >= length])
                slots, attempt = slots[lengths < length], 0

    def _candidates(self, length: int) -> list[Drive]:
        """Rather than wait for room that only a slow drive has, room is made on the others.

        That leaves its room unused, so it is waited for after all if it is most of the stripe.
        """
        drives = [drive for drive in self._stripe.drives if drive.could_take(length)]
        if len(drives) > 1 and self._piling_up:
            least = _SLOW_SHARE * max(drive.bytes_per_s * drive.responsive for drive in drives)
            slow = [drive for drive in drives if drive.bytes_per_s < least]
            if 2 * sum(drive.size for drive in slow) <= sum(drive.size for drive in drives):
                return [drive for drive in drives if drive not in slow or _has_time(drive)]
        return drives

    async def _start_write(
        self,
        drives: list[Drive],
        preferred: Drive,
        slots: Slots,
        lengths: Sizes,
        position: int,
    ) -> int:
        """Starts to write some leading blocks to the first drive with room. Returns how many."""
        for drive in drives:
            if drive is not preferred:  # that one takes its whole share at once
                await self._until(partial(_has_time, drive))
            if drive.writable:
                await self._reclaimer.fit_index(drive, len(slots))
            if drive.writable and len(offsets := drive.allocate(lengths[: drive.records.free])):
                numbers = drive.records.take(len(offsets))
                drive.writes += 1
                self._unfinished[position] += 1
                self._tasks.start(
                    self._write(drive, slots[: len(offsets)], offsets, numbers, position)
                )
                return len(offsets)
        return 0

    async def _until(self, condition: Callable[[], bool]) -> None:
        # Nothing notifies us when a drive stalls, so look again now and then.
        while not await self._changed.until(condition, timeout_s=STALLED_S / 4):
            pass

    async def _write(
        self, drive: Drive, slots: Slots, offsets: Offsets, numbers: RecordNumbers, position: int
    ) -> None:
        index, memory = self._index, self._arena.memory
        with self._states.hold(slots):  # a block that is only queued may be moved within RAM
            seals = await drive.write(memory, index.ram[slots], offsets, index.size[slots])
        if seals is not None:
            self._stripe.written(drive, slots, offsets, seals, numbers)
        else:
            drive.records.give(numbers)
            self._append(self._rewrites, slots)  # they stay queued
        self._finished(position)
        if drive.commit_is_due:
            await drive.commit()
        drive.writes -= 1
        self._changed.notify()

    def _skip(self, slots: Slots) -> None:
        self._states.skip(slots)

    def _finished(self, position: int) -> None:
        self._unfinished -= Counter([position])  # which drops a count that reaches 0
        self._changed.notify()


def _has_time(drive: Drive) -> bool:
    """Also true of a stalled drive, since nothing is to wait for that."""
    return drive.writes < _WRITES_A_DRIVE or not drive.responsive
