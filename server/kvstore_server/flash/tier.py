"""The flash tier as the Store sees it: start, write behind, flush, erase and stop.

It ties together the parts that do the work. The flusher writes blocks, and has the reclaimer make
room for them. The loader reads them back. Each drive's wiper zeroes what removed blocks leave.
The roster keeper lists the deletes and clears that a drive misses while it is away.
"""

import asyncio
import contextlib
import errno
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from kvstore.arrays import Digests, Mask
from kvstore_server import eviction
from kvstore_server.blocks.selection import EVERY_BLOCK, Selection
from kvstore_server.blocks.states import BlockStates
from kvstore_server.flash.device import aio, payloads
from kvstore_server.flash.device.drive import STALLED_S, Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.probe import probe
from kvstore_server.flash.device.retry import Retry
from kvstore_server.flash.flusher import Flusher
from kvstore_server.flash.format.layout import Limits
from kvstore_server.flash.format.roster import Missed
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.recovery import Recovery
from kvstore_server.flash.roster_keeper import RosterKeeper
from kvstore_server.flash.stripe import Stripe
from kvstore_server.flash.wiper import Wiper
from kvstore_server.host.folders import make_folder
from kvstore_server.index import Rows, Slots
from kvstore_server.ram import Allocator
from kvstore_server.siblings import Siblings
from kvstore_server.turns import in_steps, in_turns
from kvstore_server.waiting import Clock, Signal, Tasks

log = logging.getLogger(__name__)

HUNG_S = 10.0  # a call this old takes its drive out
ERASE_AGAIN_S = 60.0  # after an erasure that met an I/O error
_COMMIT_EVERY_S = 0.5
_HOLD_POLL_S = 0.02
_DEVICE_ERRORS = errno.EIO, errno.ENXIO, errno.ENODEV


class Readmitter(Protocol):
    """What a drive that returns needs of the rest of the Store."""

    async def can_vouch_for(self, drive: Drive) -> bool:
        """False if the drive may have missed erasures that this node does not know of."""

    async def until_ready(self) -> None:
        """Blocks may be added between the end of this and the next `await`."""

    def adopt(self, slots: Slots) -> None:
        """These blocks have just come back. It ranks them, and may hide or remove some."""


class Flash:
    """It may have no drives. Then it does nothing, and each flush and erasure succeeds."""

    def __init__(
        self,
        states: BlockStates,
        allocator: Allocator,
        drives: list[Drive],
        clock: Clock,
        wall_clock: Clock,
        siblings: Siblings,
    ) -> None:
        self.drives, self.siblings = drives, siblings
        self._states, self._index, self._arena = states, states.index, allocator.arena
        self._clock, self._wall_clock = clock, wall_clock
        self._tasks = Tasks()
        self._stripe = Stripe(states, drives, wall_clock)
        self.loader = Loader(self._stripe, allocator, self._tasks, clock)
        self._flusher = Flusher(self._stripe, self.loader, allocator, self._tasks, clock)
        self._wipers = {drive: Wiper(drive) for drive in drives}
        self._in_use = list(drives)  # those whose blocks the index knows of
        self._forgotten = Signal()  # notified once a failed drive's blocks all are
        self._left_unerased: list[Drive] = []  # by an earlier run
        self._keeper = RosterKeeper(self._stripe, siblings)

    @property
    def erasure_unfinished(self) -> bool:
        """Whether a drive has yet to end an erasure, or to make good one that failed."""
        return any(wiper.unfinished for wiper in self._wipers.values())

    @property
    def lacks_a_drive(self) -> bool:
        """Whether any drive may yet bring blocks back."""
        return any(d.fault or d.returning for d in self.drives) or bool(self.absent_drives())

    async def start(self) -> None:
        """Recovers the drives' blocks, and starts writing behind.

        The slow steps run in threads, so that health checks are answered. Nothing else may use the
        index meanwhile.
        """
        # All drives are claimed before any is opened, so a start that is refused changes none.
        for step in _claim, self._open, self._keeper.check_if_stale:
            await self._one_by_one(step)
        await self._recover()
        await self._one_by_one(self._make_ready)
        self._keeper.unread = {drive for drive in self.drives if drive.fault}
        for drive in self.drives:
            if drive in self._left_unerased and not drive.fault:
                await self._resume_erasure(drive)
            self._tasks.start(_commit_regularly(drive))
            self._tasks.start(_fail_if_hung(drive))
            self._tasks.start(self._repeat_failed_erasures(drive))
        if self.drives:
            self._tasks.start(self._flusher.run())
            self._tasks.start(self._keeper.sync_regularly(_COMMIT_EVERY_S))

    def follow_failures(self, readmitter: Readmitter) -> None:
        """From now on, each drive that fails is taken back once it works again."""
        for drive in self.drives:
            self._tasks.start(self._follow_failures(drive, readmitter))

    async def stop(self) -> None:
        await self._tasks.cancel()
        for drive in self.drives:
            await drive.scheduler.until_idle(STALLED_S)

    def write_behind(self, slots: Slots) -> None:
        """Queues those of these distinct, live blocks that are neither on flash nor queued."""
        if self.drives:
            self._flusher.write(slots)

    def note_released(self, slots: Slots) -> None:
        """These blocks are no longer kept."""
        self._stripe.note_released(slots)

    def note_deletes(self, digests: Digests) -> None:
        """Keeps these keys from coming back with a drive that is absent or has failed."""
        if self.drives:
            self._keeper.note_deletes(digests)

    def note_clear(self, selection: Selection) -> None:
        """A drive that is absent or has failed drops and erases these blocks when it returns."""
        if self.drives:
            self._keeper.note_clear(selection)

    def absent_drives(self) -> list[str]:
        """The names of those that the node was started without, and that may yet return."""
        return self._keeper.absent_drives()

    async def forget_drives(self, names: set[str]) -> tuple[list[str], bool]:
        """Returns the absent drives of these names, and whether a drive has saved the change."""
        return await self._keeper.forget_drives(names), bool(self._stripe.healthy)

    def record_again(self, slots: Slots) -> None:
        """The next commit brings the records of these live blocks up to date."""
        self._stripe.record_again(slots)

    async def commit_if_due(self) -> None:
        """Call between the steps of a large removal, or its records would pile up in memory."""
        if commits := [drive.commit() for drive in self.drives if drive.commit_is_due]:
            await asyncio.shield(asyncio.gather(*commits))

    async def flush(self, deadline: float) -> bool:
        """Whether all earlier puts and deletes were synced in time."""
        if not self.drives:
            return True
        while self._stripe.healthy:
            transitions = [drive.transitions for drive in self.drives]
            await self._write_skipped(deadline)
            if not await self._forget_failed_drives(deadline - self._clock()):
                return False
            if not await self._flusher.catch_up(deadline - self._clock()):
                return False
            if not await self._sync_by(deadline):
                return False
            # If a drive failed or returned meanwhile, more blocks may have been queued.
            if transitions == [drive.transitions for drive in self.drives]:
                return not self._states.skipped_blocks
        await self._sync_by(deadline)  # the host can still note the deletes
        return False

    async def flush_deletes(self, deadline: float) -> bool:
        """Like `flush`, but it waits for no put."""
        if not self.drives:
            return True
        healthy = self._stripe.healthy
        return bool(healthy) and await self._sync_by(deadline) and healthy == self._stripe.healthy

    async def erase(self, deadline: float, on_absent: Selection | None = EVERY_BLOCK) -> bool:
        """Whether the bytes and records of all blocks removed so far left all drives in time.

        The work goes on past the deadline, and after a restart. `on_absent` goes to `note_clear`.
        """
        if not self.drives:
            return True
        if on_absent:
            self.note_clear(on_absent)
        erasing = self._tasks.start(self._erase())
        await asyncio.wait([erasing], timeout=deadline - self._clock())
        return erasing.done() and not erasing.cancelled() and erasing.result()

    async def _open(self, drive: Drive) -> None:
        await self._keeper.merge(drive, await asyncio.to_thread(_open_files, drive.files))

    async def _one_by_one(self, step: Callable[[Drive], Awaitable[None]]) -> None:
        """A step of the start, for each drive that has not failed."""
        for drive in self._stripe.healthy:
            with _starting(drive):
                await step(drive)
            await self._forget_failed_drives()

    def _recovery(self, drive: Drive) -> Recovery:
        max_blocks = self.siblings.block_limit or self._index.max_blocks
        limits = Limits(drive.size, max_blocks, self._arena.size)
        return Recovery(self._stripe, drive, limits, self._wall_clock())

    async def _recover(self) -> None:
        """All drives read their records at once. The blocks then enter the index in their order."""
        recoveries = {drive: self._recovery(drive) for drive in self._stripe.healthy}

        async def prepare(drive: Drive) -> None:
            await drive.scheduler.run_now(recoveries[drive].prepare, self._keeper.missed_by(drive))

        outcomes = await asyncio.gather(*map(prepare, recoveries), return_exceptions=True)
        errors = dict(zip(recoveries, outcomes, strict=True))

        async def add_blocks(drive: Drive) -> None:
            if isinstance(error := errors[drive], OSError) and error.errno == errno.ENOSPC:
                await prepare(drive)  # another drive on its file system may have shrunk since
            elif error:
                raise error
            self._keeper.caught_up(drive)
            async for batch in recoveries[drive].batches():
                slots, born_ns = recoveries[drive].add(*batch, Missed())
                eviction.rank_by_write_time(self._index, slots, born_ns.astype(np.int64))

        await self._one_by_one(add_blocks)

    async def _make_ready(self, drive: Drive) -> None:
        await self._keeper.write_roster(drive)
        await self._keeper.forget_on_host(drive)
        await probe(drive, self._arena.memory)
        if await asyncio.to_thread(drive.files.erasure_is_due):
            self._left_unerased.append(drive)

    async def _erase(self) -> bool:
        wipers = self._wipers.values()
        await asyncio.gather(*(wiper.mark_due() for wiper in wipers))
        await self._keeper.sync()
        # The wipers zero only free space, so every removed block must first give up its extent.
        # That includes those that are still being written or read.
        await self._flusher.catch_up()
        if self._states.removed_blocks:
            async for slots in in_turns(self._index.scan(self._states.removed)):
                while len(slots := self._stripe.free_removed(slots)):
                    self.loader.hurry(slots)
                    await asyncio.sleep(_HOLD_POLL_S)
        payloads.discard_buffers(self.drives[0].files)
        return all(await asyncio.gather(*(wiper.erase() for wiper in wipers)))

    async def _resume_erasure(self, drive: Drive) -> None:
        """Returns once the drive has noted that it is due. The rest goes on in the background."""

        async def finish() -> None:
            if await self._wipers[drive].erase():
                log.info("drive %r: finished an erasure that was due", str(drive.files.folder))

        await self._wipers[drive].mark_due()
        self._tasks.start(finish())

    async def _repeat_failed_erasures(self, drive: Drive) -> None:
        wiper = self._wipers[drive]
        while True:
            await asyncio.sleep(ERASE_AGAIN_S)
            if wiper.unfinished and wiper.idle and not drive.fault:
                await self._resume_erasure(drive)

    async def _sync_by(self, deadline: float) -> bool:
        # A commit must not be cut short, so the sync goes on past the deadline.
        sync = self._tasks.start(self._keeper.sync())
        await asyncio.wait([sync], timeout=deadline - self._clock())
        return sync.done()

    async def _follow_failures(self, drive: Drive, readmitter: Readmitter) -> None:
        wiper, retry = self._wipers[drive], Retry(drive, self._clock)
        while True:
            await drive.changed.until(lambda: drive.fault)
            await self._forget_failed_drives()
            await retry.run(
                partial(self._take_back, drive, readmitter),
                in_use=lambda: not (drive.idle and wiper.idle and self.loader.is_idle(drive)),
            )

    async def _take_back(self, drive: Drive, readmitter: Readmitter) -> None:
        """Recovers a failed drive that works again. It raises OSError only while that is out.

        To the roster the drive is absent until the end. So after a crash at any point, a restart
        drops what it has missed.
        """
        keeper, run = self._keeper, drive.scheduler.run_now
        if drive in keeper.unread:
            await keeper.merge(drive, await run(drive.files.read_rosters))
            if not await readmitter.can_vouch_for(drive):
                keeper.note_stale(drive)
            keeper.unread.remove(drive)
        await keeper.check_if_stale(drive)
        recovery = self._recovery(drive)
        await run(recovery.prepare, keeper.missed_by(drive))
        erasure_is_due = await run(drive.files.erasure_is_due)
        # Once it works it gets a drive epoch, and a restart may trust it alone. So it must first
        # have the list of what it and the others have missed.
        async with keeper.syncing, asyncio.timeout(HUNG_S):
            await keeper.write_roster(drive)
            self._wipers[drive].forget()
            self._in_use.append(drive)
            drive.begin_return()
        async for batch in recovery.batches():
            async for numbers, records in in_turns(zip(*map(in_steps, batch), strict=True)):
                await readmitter.until_ready()
                if not drive.fault:
                    slots, _ = recovery.add(numbers, records, keeper.missed_by(drive))
                    readmitter.adopt(slots)
                    self._stripe.note_released(slots)  # they have ranks now, and may be evicted
        await self._end_return(drive, erasure_is_due=erasure_is_due)

    async def _end_return(self, drive: Drive, *, erasure_is_due: bool) -> None:
        # No flush may end until the rosters are saved. They still list what the drive missed, for
        # which a restart would drop its new blocks.
        async with self._keeper.syncing:
            await drive.commit()
            if (
                erasure_is_due
                or self._wipers[drive].unfinished
                or self._keeper.missed_by(drive).clears
            ):
                await self._resume_erasure(drive)
            if drive.fault:
                return
            self._keeper.caught_up(drive)
            drive.end_return()
            self._tasks.start(self._write_skipped(math.inf))
            await self._keeper.save_roster()
            if not drive.fault:
                await self._keeper.forget_on_host(drive)

    async def _write_skipped(self, deadline: float) -> None:
        """Queues the blocks that no drive could take."""
        states, index = self._states, self._index

        def skipped(rows: Rows) -> Mask:
            return states.skipped(rows) & index.alive(rows)

        if states.skipped_blocks:
            async for slots in in_turns(index.scan(skipped)):
                self._flusher.write(slots)
                if not states.skipped_blocks or self._clock() > deadline:
                    return

    async def _forget_failed_drives(self, timeout_s: float | None = None) -> bool:
        """Their blocks miss at once, unless they are in RAM. False if the rest takes too long."""
        failed = self._states.failed_drives
        for drive in [drive for drive in self._in_use if drive.fault]:
            self._in_use.remove(drive)
            failed.append(drive.number)
            self._tasks.start(self._forget(drive))
        return bool(await self._forgotten.until(lambda: not failed, timeout_s=timeout_s))

    async def _forget(self, drive: Drive) -> None:
        """Its blocks that are in RAM are written to other drives, and the rest are removed."""
        states, index = self._states, self._index
        async for slots in in_turns(index.scan(partial(states.on_drive, drive.number))):
            if len(slots):
                states.lose_flash(slots)
                self._flusher.rewrite(slots[index.alive(slots)])
        states.failed_drives.remove(drive.number)
        self._forgotten.notify()


async def _claim(drive: Drive) -> None:
    await asyncio.to_thread(make_folder, drive.files.folder)
    await asyncio.to_thread(drive.files.claim)


def _open_files(files: Files) -> list[bytes]:
    """Returns the copies of the roster."""
    with aio.queue():  # so that a system without AIO is found now
        files.open()
    return files.read_rosters()


@contextlib.contextmanager
def _starting(drive: Drive) -> Iterator[None]:
    """A broken device is left out, as it would be later. Any other error stops the start."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DEVICE_ERRORS:
            raise drive.files.explain(error) from None
        drive.fail(str(error.strerror))


async def _commit_regularly(drive: Drive) -> None:
    while True:
        await drive.commit_wanted.wait()
        await asyncio.sleep(_COMMIT_EVERY_S)
        await drive.commit()


async def _fail_if_hung(drive: Drive) -> None:
    # After the whole process was frozen, a call looks old for a moment. So it must be seen twice.
    times_seen = 0
    while True:
        await drive.scheduler.until_busy()
        await asyncio.sleep(_COMMIT_EVERY_S)
        times_seen = times_seen + 1 if drive.scheduler.stuck_s > HUNG_S else 0
        if times_seen >= 2:
            drive.fail(f"it has not answered for {HUNG_S:.0f} s")
