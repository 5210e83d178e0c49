"""Writes blocks behind the puts that brought them, dealing them over the drives in turn."""

import asyncio
from array import array
from collections import Counter
from time import monotonic

import numpy as np

from kvstore.arrays import Array, batches, total
from kvstore.protocol import MAX_KEYS
from kvstore_server.flash.device.drive import STALLED_S, Drive
from kvstore_server.flash.device.transfers import in_writing_order
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.reclaimer import Reclaimer
from kvstore_server.flash.stripe import QUEUED, SKIPPED, Stripe
from kvstore_server.ram import Ram
from kvstore_server.space import LARGE_BYTES, footprints
from kvstore_server.waiting import Signal, Tasks

_LINGER_S = 0.05  # how long a trickle waits to become one large write
_ROUND_BYTES = 8 << 20  # for each drive
_PLENTY_BYTES = 2 << 20  # for each drive
_PACK_BYTES = 64 << 10  # the stripe unit of small blocks
_WRITES_A_DRIVE = 3
_MOST_ATTEMPTS = 64


class Flusher:
    """A queued block is held, so it stays in RAM until it has been written."""

    def __init__(self, stripe: Stripe, loader: Loader, ram: Ram, tasks: Tasks) -> None:
        self.unwritten_bytes = 0
        self.has_skipped = False
        self.changed = Signal()
        self._stripe, self._index, self._ram, self._tasks = stripe, stripe.index, ram, tasks
        self._reclaimer = Reclaimer(stripe, loader, ram, tasks, self.changed)
        self._queue = array("i")
        self._rewrites = array("i")  # these go first, as any flush may be waiting for them
        self._taken = 0  # blocks ever taken from the queue
        self._unfinished: Counter[int] = Counter()  # work in hand, by `_taken` when it began
        self._flushes = 0
        self._turn = 0

    def write(self, slots: Array) -> None:
        self._enqueue(self._queue, slots)

    def rewrite(self, slots: Array) -> None:
        """Queues blocks whose write or drive has failed."""
        self._enqueue(self._rewrites, slots)

    async def drain(self, deadline: float | None) -> bool:
        """Waits until all that is queued now has been written or skipped."""
        mark = self._taken + len(self._queue)
        self._flushes += 1
        self.changed.notify()
        try:
            return bool(await self.changed.until(lambda: self._reached(mark), deadline))
        finally:
            self._flushes -= 1

    async def run(self) -> None:
        plenty = min(_PLENTY_BYTES * len(self._stripe.drives), self._ram.space.size // 8)
        while True:
            await self.changed.until(lambda: self._queue or self._rewrites)
            await self.changed.until(
                lambda: (
                    self._flushes
                    or self._ram.starved
                    or self.unwritten_bytes >= plenty
                    or len(self._queue) >= min(MAX_KEYS, self._index.max_blocks // 4)
                ),
                monotonic() + _LINGER_S,
            )
            await self._write_round()

    def _enqueue(self, queue: "array[int]", slots: Array) -> None:
        if len(slots):
            self._index.flash[slots] = QUEUED
            self._index.hold(slots)
            self.unwritten_bytes += total(footprints(self._index.size[slots]))
            queue.frombytes(slots.astype(np.intc).tobytes())
            self.changed.notify()

    def _reached(self, mark: int) -> bool:
        earlier = any(ticket < mark for ticket in self._unfinished)
        return self._taken >= mark and not earlier and not self._rewrites

    async def _write_round(self) -> None:
        index, again = self._index, bool(self._rewrites)
        queue, ticket = (self._rewrites, -1) if again else (self._queue, self._taken)
        slots = np.array(queue[:MAX_KEYS], np.intp)
        # A small drive must not have to evict much of itself at once.
        limit = sum(min(_ROUND_BYTES, drive.size // 64) for drive in self._stripe.drives)
        slots = slots[next(batches(index.size[slots], limit))]
        del queue[: len(slots)]
        self._taken += 0 if again else len(slots)
        self._unfinished[ticket] += 1

        self._finish(slots[~index.alive(slots)])
        slots = slots[index.alive(slots)]
        sizes = index.size[slots]
        if len(slots) and (drives := self._candidates(int(sizes.min()))):
            self._reclaimer.prepare(drives, total(footprints(sizes)))
            await self._deal(slots, drives, ticket)
        else:
            self._skip(slots)
        self._end(ticket)

    async def _deal(self, slots: Array, drives: list[Drive], ticket: int) -> None:
        sizes = self._index.size[slots]
        turns = (np.where(sizes >= LARGE_BYTES, _PACK_BYTES, sizes).cumsum() - 1) // _PACK_BYTES
        first, self._turn = self._turn, self._turn + int(turns[-1]) + 1
        for step in range(min(len(drives), int(turns[-1]) + 1)):
            drive, mine = drives[(first + step) % len(drives)], slots[turns % len(drives) == step]
            for which in in_writing_order(self._index.size[mine]):
                await self._place(mine[which], drive, ticket)

    async def _place(self, slots: Array, preferred: Drive, ticket: int) -> None:
        attempt = 0
        while len(slots):
            lengths = footprints(self._index.size[slots])
            drives = self._candidates(length := int(lengths[0]))
            drives.sort(key=lambda drive: (drive is not preferred, -drive.space.free))
            if count := await self._start_write(drives, slots, lengths, ticket):
                slots, attempt = slots[count:], 0
                continue
            ready = [drive for drive in drives if drive.writable and drive.could_take(length)]
            if drives and not ready:
                await asyncio.sleep(_LINGER_S)
            elif (
                ready
                and attempt < _MOST_ATTEMPTS
                and await self._reclaimer.make_room(ready, length, attempt)
            ):
                attempt += 1
            else:
                self._skip(slots[lengths >= length])
                slots, attempt = slots[lengths < length], 0

    def _candidates(self, length: int) -> list[Drive]:
        return [drive for drive in self._stripe.drives if drive.could_take(length)]

    async def _start_write(
        self, drives: list[Drive], slots: Array, lengths: Array, ticket: int
    ) -> int:
        """Starts to write some leading blocks to the first drive with room. Returns how many."""
        for drive in drives:
            await self._until_not_busy(drive)
            if drive.writable:
                await self._reclaimer.fit_index(drive, len(slots))
            if drive.writable and len(offsets := drive.allocate(lengths[: drive.records.free])):
                numbers = drive.records.take(len(offsets))
                drive.writes += 1
                self._unfinished[ticket] += 1
                self._tasks.start(
                    self._write(drive, slots[: len(offsets)], offsets, numbers, ticket)
                )
                return len(offsets)
        return 0

    async def _until_not_busy(self, drive: Drive) -> None:
        while drive.writes >= _WRITES_A_DRIVE and drive.responsive:
            await self.changed.until(
                lambda: drive.writes < _WRITES_A_DRIVE, monotonic() + STALLED_S / 4
            )

    async def _write(
        self, drive: Drive, slots: Array, offsets: Array, numbers: Array, ticket: int
    ) -> None:
        index = self._index
        sizes = index.size[slots]
        seals = await drive.write(self._ram.memory, index.ram[slots], offsets, sizes)
        if seals is not None:
            self._stripe.written(drive, slots, offsets, seals, numbers)
        else:
            drive.records.give(numbers)
            self.rewrite(slots[index.alive(slots)])
        self._finish(slots)
        self._end(ticket)
        if drive.commit_is_due:
            await drive.commit()
        drive.writes -= 1
        self.changed.notify()

    def _skip(self, slots: Array) -> None:
        self._index.flash[slots] = SKIPPED
        self.has_skipped |= len(slots) > 0
        self._finish(slots)

    def _finish(self, slots: Array) -> None:
        self.unwritten_bytes -= total(footprints(self._index.size[slots]))
        self._index.release(slots)

    def _end(self, ticket: int) -> None:
        self._unfinished -= Counter([ticket])
        self.changed.notify()
