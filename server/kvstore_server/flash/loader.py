"""Brings blocks from flash into RAM. Readers of one block share one read."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from kvstore.arrays import Array, batches, total
from kvstore_server.flash import read_order
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.scheduler import MIN_METERED_BYTES
from kvstore_server.flash.read_order import BACKGROUND, Entry, ReadQueue
from kvstore_server.flash.stripe import Stripe
from kvstore_server.ram import Ram
from kvstore_server.space import LARGE_BYTES
from kvstore_server.waiting import Tasks

_JOB_BYTES = 8 << 20
_JOB_S = 0.005  # on a slow drive jobs are smaller, since one that has begun cannot be passed
_JOB_BLOCKS = 512  # so that a batch of small reads is shared between threads


@dataclass(eq=False)
class _Load(Entry):
    """Its due time is the earliest of its readers', and its deadline the latest."""

    turn: asyncio.Future[bool] = field(default_factory=asyncio.Future)  # False: too late
    task: asyncio.Task[None] = field(init=False)

    def wanted(self) -> bool:
        return monotonic() < self.deadline


class Loader:
    """A load takes RAM only when its turn comes, so a long queue or a slow drive holds none."""

    def __init__(self, stripe: Stripe, ram: Ram, tasks: Tasks) -> None:
        self.on_read: Callable[[Array, int], None] = lambda slots, count: None
        self._stripe, self._index, self._ram, self._tasks = stripe, stripe.index, ram, tasks
        self._job_bytes = min(_JOB_BYTES, ram.space.size // 16)
        self._loads: dict[int, _Load] = {}  # by slot, while in flight
        self._queues = {drive: ReadQueue[_Load]() for drive in stripe.drives}
        self._background = True

    @property
    def queued_reads(self) -> int:
        return sum(len(queue.waiting) + len(queue.running) for queue in self._queues.values())

    def forecast(self, slots: Array, client: bytes, deadline: float) -> tuple[Array, float]:
        """The seconds until each block would be in RAM if it were read now, and the due time."""
        seconds = np.zeros(len(slots))
        cold = (self._index.ram.take(slots) < 0).nonzero()[0]
        if not len(cold):
            return seconds, 0.0
        now, slots = monotonic(), slots[cold]
        sizes = self._index.size[slots]
        if self._loads:  # what is on its way counts among the reads that are ahead
            sizes *= [
                s not in self._loads or self._loads[s].due == BACKGROUND for s in slots.tolist()
            ]
        # A stalled drive costs only its own blocks.
        shares = [(d, which) for d, which in self._stripe.by_drive(slots) if d.responsive]
        backlog_s = 0.0
        for drive, which in shares:
            seconds[cold[which]] = sizes[which].cumsum() / drive.read_bytes_per_s
            backlog_s = max(
                backlog_s, self._queues[drive].bytes_for(client) / drive.read_bytes_per_s
            )
        due = read_order.due_time(now, seconds.max(), backlog_s, deadline)
        for drive, which in shares:
            seconds[cold[which]] += self._queues[drive].bytes_before(due) / drive.read_bytes_per_s
        return seconds, due

    def prefetch(self, slots: Array, deadline: float) -> None:
        """Loads the leading blocks when the drives have time, up to half of RAM in all."""
        index = self._index
        if not np.count_nonzero(cold := index.ram.take(slots) < 0):
            return
        queued = sum(queue.bytes_before(BACKGROUND) for queue in self._queues.values())
        # Any more would only push the leading blocks out again.
        fits = index.size[slots].cumsum() <= self._ram.space.size // 2 - queued
        if len(slots := slots[cold & fits]) and not self._ram.starved:
            self.load(slots, deadline, BACKGROUND)

    def load(
        self, slots: Array, deadline: float, due: float = 0.0, client: bytes = b""
    ) -> dict[asyncio.Task[None], list[int]]:
        """Starts to load blocks that are not in RAM. Returns the positions that each task serves.

        When its task ends, a block is in RAM unless it could not be read in time.
        """
        listed = slots.tolist()
        new = np.array([s for s in dict.fromkeys(listed) if s not in self._loads], np.intp)
        # Leading blocks first, across all the drives.
        for drive, which in sorted(self._jobs(new), key=lambda job: job[1][0]):
            load = _Load(total(self._index.size[new[which]]), client, due, deadline)
            self._index.hold(new[which])
            load.task = self._tasks.start(self._run(load, drive, new[which]))
            self._loads.update(dict.fromkeys(new[which].tolist(), load))
            self._queues[drive].waiting.append(load)
        served = defaultdict(list)
        for position, slot in enumerate(listed):
            served[self._loads[slot]].append(position)
        for load in served:
            if due < load.due:
                load.due, load.client = due, client
            load.deadline = max(load.deadline, deadline)
        self.tick(background=self._background)
        return {load.task: positions for load, positions in served.items()}

    def tick(self, *, background: bool) -> None:
        """`background` says whether loads that nobody waits for may begin."""
        self._background = background
        for drive in self._queues:
            self._dispatch(drive)

    def _dispatch(self, drive: Drive) -> None:
        queue, rate = self._queues[drive], drive.read_bytes_per_s
        for late in queue.drop_late(monotonic(), rate):
            _give_turn(late, False)
        while load := queue.begin_next(rate, background=self._background or bool(drive.fault)):
            _give_turn(load, True)

    def _jobs(self, slots: Array) -> Iterator[tuple[Drive, Array]]:
        sizes, locations = self._index.size[slots], self._index.flash[slots]
        for drive, here in self._stripe.by_drive(slots):
            limit = min(
                self._job_bytes, max(int(drive.read_bytes_per_s * _JOB_S), 2 * MIN_METERED_BYTES)
            )
            small = here[sizes[here] < LARGE_BYTES]
            for which in here[sizes[here] >= LARGE_BYTES], small[locations[small].argsort()]:
                for part in batches(sizes[which].clip(min=limit // _JOB_BLOCKS), limit):
                    yield drive, which[part]

    async def _run(self, load: _Load, drive: Drive, slots: Array) -> None:
        try:
            if await load.turn:
                self.on_read(slots, load.size)
                # A reader with a later deadline may join just as a try is given up.
                while load.wanted() and not drive.fault and not await self._try(load, drive, slots):
                    pass
        finally:
            for slot in slots.tolist():
                del self._loads[slot]
            self._index.release(slots)
            self._queues[drive].end(load)
            self._dispatch(drive)

    async def _try(self, load: _Load, drive: Drive, slots: Array) -> bool:
        index, ram = self._index, self._ram
        sizes = index.size[slots]
        if sizes[0] > ram.space.size:  # stored when the node had more RAM
            index.remove(slots[index.alive(slots)])
            return True
        if not (reservation := await ram.reserve(sizes, load.deadline)):
            return False
        try:
            blocks = index.flash[slots] - drive.base, sizes, self._stripe.seals[slots]
            good = await drive.read(ram.memory, reservation.offsets, *blocks, load.wanted)
            if good is None:
                return False
            ram.settle(reservation, good.nonzero()[0], slots[good])
            if not good.all():
                index.remove(slots[~good & index.alive(slots)])
            return True
        finally:
            ram.cancel(reservation)


def _give_turn(load: _Load, go: bool) -> None:
    if not load.turn.done():  # it is cancelled when the node stops
        load.turn.set_result(go)
