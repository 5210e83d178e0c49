"""Brings blocks from flash into RAM.

A *load* is one read of some blocks from one drive. All who want a block share its load. It takes
RAM only when its turn on the drive comes, so a long queue or a slow drive ties up none.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from kvstore.arrays import Positions, Seconds, Sizes, batches, total
from kvstore_server.blocks.states import Hold
from kvstore_server.flash import read_order
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.scheduler import MIN_METERED_BYTES
from kvstore_server.flash.probation import Probation
from kvstore_server.flash.read_ahead import ReadAhead, Reader
from kvstore_server.flash.read_order import BACKGROUND, URGENT, QueuedRead, ReadQueue
from kvstore_server.flash.stripe import Stripe
from kvstore_server.index import Slots
from kvstore_server.ram import Allocator, Reservation
from kvstore_server.space import LARGE_BYTES
from kvstore_server.waiting import Clock, Tasks

# The loop does about as much for a large load as for a small one, so they are large.
_LOAD_BYTES = 32 << 20
_LOAD_S = 0.008  # on a slow drive loads are smaller, since none can overtake one that has begun
# A long queue may mean that the loop cannot keep up. Loads then grow, to a share of what waits.
_QUEUE_SHARE = 0.25
_LONGEST_LOAD_S = 0.05
# From an idle drive a get of this much takes two loads, so that its client can copy the first while
# the second is read.
_HALVED_BYTES = 16 << 20
_LOAD_BLOCKS = 512  # so that a batch of small blocks is shared between the drive's threads
_FOREGROUND = math.nextafter(BACKGROUND, 0)  # the last due time of any get
# Making room for several loads costs little more than for one. So it is made for as many as are
# queued, up to one load or this share of RAM.
_ROOM_SHARE, _MOST_ROOM_BYTES = 1 / 32, 256 << 20


@dataclass(eq=False)
class _Load(QueuedRead):
    """Its due time is the earliest of its readers', and its deadline the latest."""

    drive: Drive
    hold: Hold
    sizes: Sizes
    reader: Reader | None  # the get that it is for, unless others want it too
    reservation: Reservation | None  # if it was given its RAM ahead of its turn
    turn: asyncio.Future[bool] = field(default_factory=asyncio.Future)  # False: it is too late
    task: asyncio.Task[None] = field(init=False)

    def may_begin(self) -> bool:
        # On a failed drive it only ends, which the drive has to wait for before it can return.
        return not self.reader or bool(self.drive.fault) or self.reader.may_begin(self.size)


class Loader:
    def __init__(self, stripe: Stripe, allocator: Allocator, tasks: Tasks, clock: Clock) -> None:
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._allocator, self._arena = allocator, allocator.arena
        self._tasks, self._clock = tasks, clock
        self._load_bytes = min(_LOAD_BYTES, self._arena.size // 8)
        self._unplaced_bytes = 0  # of the loads that have no RAM yet
        self._loads: dict[int, _Load] = {}  # by slot, until they end
        self.probation = Probation(stripe, self._arena.space)
        self.read_ahead = ReadAhead(self._arena.size, self._dispatch_all)
        self._queues = {drive: ReadQueue[_Load]() for drive in stripe.drives}
        self.wanted_at = -math.inf  # when a client last wanted a block that was only on flash
        self._background_allowed = True
        self._read_bytes: Counter[int] = Counter()

    @property
    def queued_reads(self) -> int:
        if not self._loads:
            return 0
        return sum(len(queue.waiting) + len(queue.running) for queue in self._queues.values())

    def is_idle(self, drive: Drive) -> bool:
        return not (self._queues[drive].waiting or self._queues[drive].running)

    def take_read_bytes(self) -> Counter[int]:
        """The bytes of the loads that have begun since the last call, by model."""
        read_bytes, self._read_bytes = self._read_bytes, Counter()
        return read_bytes

    def forecast(self, slots: Slots, client: bytes, deadline: float) -> tuple[Seconds, float]:
        """The seconds until each block would be in RAM, and the due time to `load` them with."""
        seconds = np.zeros(len(slots))
        cold = (~self._states.in_ram(slots)).nonzero()[0]
        if not len(cold):
            return seconds, URGENT
        slots, self.wanted_at = slots[cold], (now := self._clock())
        sizes, paused = self._index.size[slots], self.read_ahead.paused_readers()
        if not self._loads.keys().isdisjoint(listed := slots.tolist()):
            # A block that is on its way is counted below, among the bytes ahead.
            loads = map(self._loads.get, listed)
            sizes *= [not load or load.due == BACKGROUND or load.reader in paused for load in loads]
        # A stalled drive is left out, or its blocks would have the whole get cut as too late.
        shares = [(d, which) for d, which in self._stripe.by_drive(slots) if d.responsive]
        backlog_s = 0.0
        for drive, which in shares:
            seconds[cold[which]] = sizes[which].cumsum() / drive.read_bytes_per_s
            backlog_s = max(
                backlog_s, self._queues[drive].bytes_for(client) / drive.read_bytes_per_s
            )
        due = read_order.due_time(now, seconds.max(), backlog_s, deadline)
        for drive, which in shares:
            if (queue := self._queues[drive]).waiting:
                due = queue.place(due, total(sizes[which]), now, deadline, drive.read_bytes_per_s)
        for drive, which in shares:
            ahead = (queue := self._queues[drive]).bytes_before(due)
            if paused:  # their loads let others pass
                ahead -= sum(
                    load.size for load in queue.waiting if load.reader in paused and load.due <= due
                )
            if ahead:
                seconds[cold[which]] += ahead / drive.read_bytes_per_s
        return seconds, due

    def load(
        self,
        slots: Slots,
        deadline: float,
        due: float,
        client: bytes = b"",
        reader: Reader | None = None,
    ) -> dict[asyncio.Task[None], Positions]:
        """Starts to load blocks that are not in RAM. Returns the positions that each task serves.

        They ascend. When its task ends, a block is in RAM unless it could not be read in time.
        """
        served = {
            self._start(drive, slots[which], client, due, deadline, reader): np.sort(which)
            for drive, which in self._plan(slots)
        }
        if sum(map(len, served.values())) < len(slots):
            served = self._share_loads(slots, client, due, deadline, reader)
        self._dispatch_all()
        return {load.task: positions for load, positions in served.items()}

    def load_if_room(self, slots: Slots, deadline: float) -> list[asyncio.Task[None]]:
        """Starts to load the blocks that RAM has room for now. These tasks wait only for a drive.

        It leaves out blocks that another load is bringing, since that one may be waiting for RAM.
        """
        tasks = []
        for drive, which in self._plan(slots):
            if reservation := self._allocator.try_reserve(self._index.size[new := slots[which]]):
                tasks.append(self._start(drive, new, b"", URGENT, deadline, None, reservation).task)
        return tasks

    def prefetch(self, slots: Slots, deadline: float) -> None:
        """Loads the leading blocks when the drives have time."""
        self.probation.note_prefetched(slots)
        if (in_ram := self._states.in_ram(slots)).all() or self._allocator.starved:
            return
        queued = sum(queue.bytes_before(BACKGROUND) for queue in self._queues.values())
        # Beyond half of RAM, the later blocks would only push the leading ones out again.
        fits = self._index.size[slots].cumsum() <= self._arena.size // 2 - queued
        self.load(slots[~in_ram & fits], deadline, BACKGROUND)

    def hurry(self, slots: Slots) -> None:
        """The loads of these blocks no longer wait for a client to take its earlier blocks."""
        for load in filter(None, map(self._loads.get, slots.tolist())):
            load.reader = None
        self._dispatch_all()

    def tick(self, *, background: bool) -> None:
        """Drops loads that have become late. `background` says whether prefetches may begin."""
        self._background_allowed = background
        self._dispatch_all()

    def _share_loads(
        self, slots: Slots, client: bytes, due: float, deadline: float, reader: Reader | None
    ) -> dict[_Load, Positions]:
        """Makes this reader one of each block's load. Returns the positions that each serves."""
        served = defaultdict(list)
        for position, slot in enumerate(slots.tolist()):
            served[self._loads[slot]].append(position)
        for load in served:
            if due < load.due:
                load.due, load.client = due, client
            load.deadline = max(load.deadline, deadline)
            if reader and reader is not load.reader:  # it must not wait for another's client
                load.reader = None
        return {load: np.array(positions) for load, positions in served.items()}

    def _plan(self, slots: Slots) -> list[tuple[Drive, Positions]]:
        """Cuts the blocks that have no load yet into loads, with the leading blocks first."""
        listed, new = slots.tolist(), np.arange(len(slots))
        if len(set(listed).difference(self._loads)) < len(listed):
            new = np.sort(np.unique(slots, return_index=True)[1])
            new = new[[listed[position] not in self._loads for position in new.tolist()]]
        loads = [(drive, new[which]) for drive, which in self._cut(slots[new])]
        return sorted(loads, key=lambda load: load[1].item(0))

    def _cut(self, slots: Slots) -> Iterator[tuple[Drive, Positions]]:
        sizes = self._index.size.take(slots)
        all_large = sizes.min(initial=LARGE_BYTES) >= LARGE_BYTES
        for drive, here in self._stripe.by_drive(slots):
            groups = [here]
            if not all_large:
                small = here[sizes[here] < LARGE_BYTES]  # sorted, so that neighbours share a read
                small = small[self._index.flash[slots[small]].argsort()]
                groups = [here[sizes[here] >= LARGE_BYTES], small]
            for which in groups:
                limit = self._most_load_bytes(drive, some := sizes.take(which))
                for part in batches(np.maximum(some, limit // _LOAD_BLOCKS), limit):
                    yield drive, which[part]

    def _most_load_bytes(self, drive: Drive, sizes: Sizes) -> int:
        """For one load of these blocks, such that the loads come out about equal."""
        rate, queued = drive.read_bytes_per_s, self._queues[drive].bytes_before(_FOREGROUND)
        limit = int(min(max(queued * _QUEUE_SHARE, rate * _LOAD_S), rate * _LONGEST_LOAD_S))
        limit = min(max(limit, 2 * MIN_METERED_BYTES), self._load_bytes)
        count_bytes = total(sizes)
        least_loads = 2 if count_bytes >= _HALVED_BYTES and self.is_idle(drive) else 1
        loads = max(-(-count_bytes // limit), least_loads)
        return limit if loads == 1 else count_bytes // loads + min(sizes.item(0) - 1, limit // 4)

    def _start(
        self,
        drive: Drive,
        slots: Slots,
        client: bytes,
        due: float,
        deadline: float,
        reader: Reader | None,
        reservation: Reservation | None = None,
    ) -> _Load:
        sizes, hold = self._index.size.take(slots), self._states.hold(slots, fixed=False)
        load = _Load(total(sizes), client, due, deadline, drive, hold, sizes, reader, reservation)
        load.task = self._tasks.start(self._run(load))
        self._loads.update(dict.fromkeys(slots.tolist(), load))
        if reservation:  # the running loads may be waiting for RAM, and RAM for this one
            self._queues[drive].running.append(load)
            _give_turn(load, True)
        else:
            self._unplaced_bytes += load.size
            self._queues[drive].add(load)
        return load

    def _dispatch_all(self) -> None:
        for drive in self._queues:
            self._dispatch(drive)

    def _dispatch(self, drive: Drive) -> None:
        queue, rate = self._queues[drive], drive.read_bytes_per_s
        if not queue.waiting:
            return
        for late in queue.drop_late(self._clock(), rate):
            _give_turn(late, False)
        # A failed drive's prefetches always go, since they then end and release their blocks.
        background = self._background_allowed or bool(drive.fault)
        # A drive that hangs ties up the RAM of its running loads, so they may take only so much.
        while queue.running_bytes() < self._arena.size // 4 and (
            load := queue.begin_next(rate, background=background)
        ):
            if load.reader:
                load.reader.began(load.task, load.size)
            _give_turn(load, True)

    async def _run(self, load: _Load) -> None:
        slots = load.hold.slots
        try:
            if await load.turn:
                if not load.reservation:  # or it is the reclaimer's
                    self.wanted_at = self._clock()
                self._read_bytes[self._index.models(slots[:1]).item()] += load.size
                # A reader with a later deadline may join just as a try is given up for lateness.
                while self._wanted(load) and not load.drive.fault and not await self._try(load):
                    pass
        finally:
            for slot in slots.tolist():
                del self._loads[slot]
            if load.reservation:
                load.reservation.release()
            else:
                self._unplaced_bytes -= load.size
            load.hold.release()
            self._queues[load.drive].end(load)
            self._dispatch(load.drive)

    def _wanted(self, load: _Load) -> bool:
        return self._clock() < load.deadline

    async def _try(self, load: _Load) -> bool:
        """False if the read did not take place. Blocks that cannot be read are removed."""
        index, drive, slots = self._index, load.drive, load.hold.slots
        if not (reservation := load.reservation or await self._reserve(load)):
            return False
        on_drive = index.flash.take(slots) - drive.base, load.sizes, self._stripe.seals[slots]
        good = await drive.read(
            self._arena.memory, reservation.offsets, *on_drive, lambda: self._wanted(load)
        )
        if good is None:
            return False
        reservation.assign(which := good.nonzero()[0], slots.take(which))
        if load.sizes.item(0) >= LARGE_BYTES:
            self.probation.note_loaded(slots, load.size)
        if len(which) < len(slots):
            self._states.remove(slots[~good & index.alive(slots)])
        return True

    async def _reserve(self, load: _Load) -> Reservation | None:
        if (space := self._arena.space).free < load.size:
            several = min(int(space.size * _ROOM_SHARE), _MOST_ROOM_BYTES)
            wanted = min(self._unplaced_bytes, max(several, self._load_bytes))
            self.probation.make_room(wanted)
            if space.free < load.size:
                self._states.policy.settle()
                self._allocator.evict_until_free(wanted)
        load.reservation = await self._allocator.reserve(load.sizes, load.deadline - self._clock())
        self._unplaced_bytes -= load.size if load.reservation else 0
        return load.reservation


def _give_turn(load: _Load, go: bool) -> None:
    if not load.turn.done():  # it has been cancelled if the node is stopping
        load.turn.set_result(go)
