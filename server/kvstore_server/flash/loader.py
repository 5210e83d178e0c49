"""Brings blocks from flash into RAM. Readers of one block share one read."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from kvstore.arrays import Array, batches
from kvstore_server.flash.drive import Drive
from kvstore_server.flash.scheduler import THREADS
from kvstore_server.flash.stripe import Stripe
from kvstore_server.ram import Ram
from kvstore_server.space import LARGE_BYTES
from kvstore_server.waiting import Tasks

_JOB_BYTES = 8 << 20
_JOB_BLOCKS = 512  # so that a batch of small reads is shared between threads


@dataclass(eq=False)
class _Load:
    deadline: float  # the latest of its readers'
    task: asyncio.Task[None] = field(init=False)

    def wanted(self) -> bool:
        return monotonic() < self.deadline


class Loader:
    def __init__(self, stripe: Stripe, ram: Ram, tasks: Tasks) -> None:
        self._stripe, self._index, self._ram, self._tasks = stripe, stripe.index, ram, tasks
        self._job_bytes = min(_JOB_BYTES, ram.space.size // 16)
        self._loads: dict[int, _Load] = {}  # by slot, while in flight
        # Only loads near the head of a drive's queue take RAM, so a slow drive cannot take it all.
        self._turns = {drive: asyncio.Semaphore(THREADS + 2) for drive in stripe.drives}

    def load(self, slots: Array, deadline: float) -> dict[asyncio.Task[None], list[int]]:
        """Starts to load blocks that are not in RAM. Returns the positions that each task serves.

        When its task ends, a block is in RAM unless it could not be read in time.
        """
        listed = slots.tolist()
        new = np.array([s for s in dict.fromkeys(listed) if s not in self._loads], np.intp)
        # Leading blocks first, across all the drives.
        for drive, which in sorted(self._jobs(new), key=lambda job: job[1][0]):
            load = _Load(deadline)
            self._index.hold(new[which])
            load.task = self._tasks.start(self._run(load, drive, new[which]))
            self._loads.update(dict.fromkeys(new[which].tolist(), load))
        served = defaultdict(list)
        for position, slot in enumerate(listed):
            served[self._loads[slot]].append(position)
        for load in served:
            load.deadline = max(load.deadline, deadline)
        return {load.task: positions for load, positions in served.items()}

    def _jobs(self, slots: Array) -> Iterator[tuple[Drive, Array]]:
        sizes, locations = self._index.size[slots], self._index.flash[slots]
        for drive, here in self._stripe.by_drive(slots):
            small = here[sizes[here] < LARGE_BYTES]
            for which in here[sizes[here] >= LARGE_BYTES], small[locations[small].argsort()]:
                costs = sizes[which].clip(min=self._job_bytes // _JOB_BLOCKS)
                for part in batches(costs, self._job_bytes):
                    yield drive, which[part]

    async def _run(self, load: _Load, drive: Drive, slots: Array) -> None:
        try:
            async with self._turns[drive]:
                # A reader with a later deadline may join just as a try is given up.
                while load.wanted() and not drive.fault and not await self._try(load, drive, slots):
                    pass
        finally:
            for slot in slots.tolist():
                del self._loads[slot]
            self._index.release(slots)

    async def _try(self, load: _Load, drive: Drive, slots: Array) -> bool:
        index, ram = self._index, self._ram
        sizes = index.size[slots]
        if sizes[0] > ram.space.size:  # stored when the node had more RAM
            index.remove(slots[index.alive(slots)])
            return True
        if not (reservation := await ram.reserve(sizes, load.deadline)):
            return False
        try:
            offsets = index.flash[slots] - drive.base
            good = await drive.read(ram.memory, reservation.offsets, offsets, sizes, load.wanted)
            if good is None:
                return False
            ram.settle(reservation, good.nonzero()[0], slots[good])
            if not good.all():
                index.remove(slots[~good & index.alive(slots)])
            return True
        finally:
            ram.cancel(reservation)
