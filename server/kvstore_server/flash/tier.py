"""The flash tier as the Store sees it."""

import asyncio
import contextlib
import errno
import logging
from collections.abc import Coroutine, Iterator
from time import monotonic
from typing import Any

import numpy as np

from kvstore.arrays import Array
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.drive import STALLED_S, Drive
from kvstore_server.flash.device.files import make_folder
from kvstore_server.flash.device.probe import probe
from kvstore_server.flash.flusher import Flusher
from kvstore_server.flash.format.roster import Roster
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.recovery import Recovery
from kvstore_server.flash.stripe import SKIPPED, Stripe
from kvstore_server.flash.wiper import Wiper
from kvstore_server.index import NOWHERE, Index
from kvstore_server.ram import Ram
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

HUNG_S = 10.0  # a call this old takes its drive out
_COMMIT_EVERY_S = 0.5
_READER_POLL_S = 0.02
_MOST_UNSYNCED_KEY_BYTES = 4 << 20
_DEVICE_ERRORS = errno.EIO, errno.ENXIO, errno.ENODEV


class Flash:
    def __init__(self, index: Index, ram: Ram, drives: list[Drive]) -> None:
        self.drives = drives
        self._index, self._ram = index, ram
        self._tasks = Tasks()
        self._stripe = Stripe(index, drives)
        self.loader = Loader(self._stripe, ram, self._tasks)
        self._flusher = Flusher(self._stripe, self.loader, ram, self._tasks)
        self._wipers = {drive: Wiper(drive) for drive in drives}
        rooms = (d.roster_bytes // 2 - d.files.coding.roster_overhead_bytes for d in drives)
        self._roster = Roster(min(rooms, default=0))
        self._deletes: bytearray | None = bytearray()  # keys not yet synced; None is "too many"
        self._syncing = asyncio.Lock()
        for drive in drives:
            drive.on_fail = self._lose

    @property
    def unwritten_bytes(self) -> int:
        return self._flusher.unwritten_bytes

    async def start(self) -> None:
        """Recovers the drives' blocks, and starts writing behind.

        Each step runs in a thread, so that health checks are answered. Nothing else may use the
        index meanwhile.
        """
        for step in _claim, self._open, self._recover, self._ready:  # none is changed by the first
            for drive in self._stripe.healthy:
                with _starting(drive):
                    await asyncio.to_thread(step, drive)
        for drive in self._stripe.healthy:
            if self._wipers[drive].was_due:
                self._tasks.start(self._resume_erasure(drive))
            for work in drive.scheduler.dispatch(), self._commit_regularly(drive), _watch(drive):
                self._tasks.start(work)
        if self.drives:
            self._tasks.start(self._flusher.run())
            self._tasks.start(self._sync_deletes_regularly())

    async def stop(self) -> None:
        await self._tasks.cancel()
        for drive in self.drives:
            await drive.scheduler.until_idle(monotonic() + STALLED_S)

    def write_behind(self, slots: Array) -> None:
        """Queues those of these distinct blocks that are in RAM alone."""
        if self.drives:
            state = self._index.flash[slots]
            self._flusher.write(slots[(state == NOWHERE) | (state == SKIPPED)])

    def deleted(self, digests: Array) -> None:
        if self.drives and self._deletes is not None:
            self._deletes += digests.tobytes()
            if len(self._deletes) > _MOST_UNSYNCED_KEY_BYTES:
                self._deletes = None

    async def flush(self, deadline: float) -> bool:
        """Whether all earlier puts and deletes were synced in time. Without drives, True."""
        if not self.drives:
            return True
        self.write_behind(self._skipped())
        while healthy := self._stripe.healthy:
            if not await self._flusher.drain(deadline):
                return False
            if not await self._in_time(self._sync(), deadline):
                return False
            if healthy == self._stripe.healthy:  # or some blocks are being written again
                return not len(self._skipped())
        return False

    async def erase(self, deadline: float, *, keep_absent: bool = False) -> bool:
        """Whether the bytes and records of all blocks removed so far left all drives in time.

        The work goes on past the deadline, and after a restart. Nothing says what an absent or
        failed drive holds, so it is emptied when it returns, unless `keep_absent`.
        """
        if not self.drives:
            return True
        if not keep_absent:
            self._deletes = None
        erasing = self._tasks.start(self._erase())
        await asyncio.wait([erasing], timeout=deadline - monotonic())
        return erasing.done() and not erasing.cancelled() and erasing.result()

    def _open(self, drive: Drive) -> None:
        with aio.queue():  # so that a system without AIO is found now
            drive.files.open()
        for copy in drive.files.read_rosters():
            self._roster.merge(copy)

    def _recover(self, drive: Drive) -> None:
        Recovery(self._stripe, drive).run(self._roster.missed(drive.files.id))
        self._roster.caught_up(drive.files.id)

    def _ready(self, drive: Drive) -> None:
        drive.files.write_roster(self._roster.encode(), drive.roster_bytes)
        probe(drive, self._ram.memory)
        self._wipers[drive].was_due = drive.files.erasure_is_due()

    async def _erase(self) -> bool:
        wipers = self._wipers.values()
        await asyncio.gather(*(wiper.promise() for wiper in wipers))
        await self._sync()
        await self._flusher.drain(None)  # dead blocks may be on their way to a drive
        for part in self._index.stretches():
            slots = np.arange(part.start, part.stop)
            while len(slots := self._stripe.free_dead(slots)):
                await asyncio.sleep(_READER_POLL_S)
            await asyncio.sleep(0)
        return all(await asyncio.gather(*(wiper.erase() for wiper in wipers)))

    async def _resume_erasure(self, drive: Drive) -> None:
        wiper = self._wipers[drive]
        await wiper.promise()
        if await wiper.erase():
            log.info("drive %r: finished an erasure that was due", str(drive.files.folder))

    def _skipped(self) -> Array:
        index = self._index
        if not self._flusher.has_skipped:
            return index.flash[:0]
        skipped = index.where(lambda slots: index.flash[slots] == SKIPPED)
        skipped = skipped[index.alive(skipped)]
        self._flusher.has_skipped = len(skipped) > 0
        return skipped

    async def _sync(self) -> None:
        async with self._syncing:
            deletes, self._deletes = self._deletes, bytearray()
            await asyncio.gather(*(drive.commit() for drive in self._stripe.healthy))
            present = self._stripe.healthy
            keys = None if deletes is None else bytes(deletes)
            if self._roster.note(keys, (drive.files.id for drive in present)):
                roster = self._roster.encode()
                await asyncio.gather(*(drive.save_roster(roster) for drive in present))

    async def _in_time(self, work: Coroutine[Any, Any, None], deadline: float) -> bool:
        """The work goes on past the deadline: a commit must not be cut short."""
        done, _ = await asyncio.wait([self._tasks.start(work)], timeout=deadline - monotonic())
        return bool(done)

    async def _commit_regularly(self, drive: Drive) -> None:
        while not drive.fault:
            await asyncio.sleep(_COMMIT_EVERY_S)
            await drive.commit()

    async def _sync_deletes_regularly(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            if self._deletes != bytearray():
                await self._sync()

    def _lose(self, drive: Drive) -> None:
        self._flusher.rewrite(self._stripe.lose(drive))
        self._flusher.changed.notify()


def _claim(drive: Drive) -> None:
    make_folder(drive.files.folder)
    drive.files.claim()


@contextlib.contextmanager
def _starting(drive: Drive) -> Iterator[None]:
    """A broken device is left out, as it would be later. A mistake stops the start."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DEVICE_ERRORS:
            raise drive.files.explain(error) from None
        drive.fail(str(error.strerror))


async def _watch(drive: Drive) -> None:
    # Checking twice keeps a node that was itself frozen from blaming a drive.
    strikes = 0
    while strikes < 2:
        await asyncio.sleep(_COMMIT_EVERY_S)
        strikes = strikes + 1 if drive.scheduler.stuck_s > HUNG_S else 0
    drive.fail(f"it has not answered for {HUNG_S:.0f} s")
