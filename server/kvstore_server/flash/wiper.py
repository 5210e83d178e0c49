"""Overwrites the bytes of removed blocks on one drive. Their records go with each commit."""

import asyncio
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvstore.arrays import Array, batches, round_up, run_starts
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.scheduler import Operation
from kvstore_server.flash.device.stale import inside
from kvstore_server.flash.device.transfers import aligned_buffer, write_runs
from kvstore_server.flash.format import layout
from kvstore_server.space import PAGE, ranges

_JOB_BYTES = 4 << 20
_JOB_S = 0.01  # on a slow drive jobs are smaller, since new writes wait for each
_JOB_STRETCHES = 256


class Wiper:
    """Call `promise`, and then `erase`."""

    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self.was_due = False  # when the node started
        self._promises = 0
        self._surveyed = False
        self._erasing = asyncio.Lock()
        self._noting = asyncio.Lock()

    async def promise(self) -> None:
        """Notes on the drive that an erasure is due, so that a restart takes it up again."""
        self._promises += 1
        await self._note()

    async def erase(self) -> bool:
        """Whether all the space that was freed before this call now holds only zeros."""
        drive = self._drive
        async with self._erasing:
            failed_writes = drive.fence.failed_writes
            await drive.commit()
            if not self._surveyed:
                await self._survey()
            done = await self._wipe_holes()
            await drive.fence.unwatch()
            await drive.run_or_fail(partial(drive.files.sync, layout.DATA))
        self._promises -= 1
        # A write that failed has not replaced what was there.
        if done := done and failed_writes == drive.fence.failed_writes:
            await self._note()
        return done and not drive.fault

    async def _note(self) -> None:
        async with self._noting:
            await self._drive.run_or_fail(
                partial(self._drive.files.note_erasure, self._promises > 0)
            )

    async def _survey(self) -> None:
        """Nothing says what earlier runs left behind, so all that they wrote is suspect."""
        drive, start = self._drive, 0
        while extents := await drive.run_or_fail(partial(drive.files.written_extents, start)):
            drive.stale.mark(*np.array(extents).T)
            start = extents[-1][1]
        self._surveyed = True

    async def _wipe_holes(self) -> bool:
        """Goes through the drive once, so it ends however much is freed meanwhile."""
        drive, first, done = self._drive, 0, True
        while not drive.fault and len(chunks := drive.stale.take(first)):
            holes = np.hstack((drive.space.holes(), drive.spare.cumsum(axis=0)))
            done &= await self._wipe(inside(holes, chunks))
            first = chunks.item(-1) + 1
            await asyncio.sleep(0)
        return done

    async def _wipe(self, stretches: Array) -> bool:
        """Takes the starts and ends of stretches that hold no block at this very moment."""
        drive, done = self._drive, True
        if not stretches.size:
            return True
        await drive.fence.watch()
        limit = min(_JOB_BYTES, int(drive.bytes_per_s * _JOB_S))
        costs = round_up(stretches[1] - stretches[0], PAGE)
        for part in batches(costs.clip(min=limit // _JOB_STRETCHES), limit):
            if drive.fault:
                return False
            if not await self._run(stretches[:, part]):
                drive.stale.mark(*stretches[:, part])
                done = False
        return done

    async def _run(self, stretches: Array) -> bool:
        drive = self._drive
        async with drive.fence.wiping:
            starts, ends = stretches.clip(max=drive.space.size)  # the file may have shrunk
            if not (left := ends > starts).any():
                return True
            starts, ends = starts[left], ends[left]
            work = partial(_overwrite, drive.files, starts, ends, drive.fence.taken())
            count = 2 * int(round_up(ends - starts, PAGE).sum())  # read, and then written
            wiped: Wiped | None = await drive.try_run(Operation.WRITE, count, work)
        if wiped:
            drive.count_upkeep(wiped.written_bytes, wiped.read_bytes)
        return bool(wiped and wiped.whole)


@dataclass
class Wiped:
    read_bytes: int
    written_bytes: int
    whole: bool  # False if a page that it shares with a live block could not be read


def _overwrite(files: Files, starts: Array, ends: Array, taken: Array) -> Wiped:
    """Zeroes stretches of a data file, but for the pages that `taken` touches. Runs in a thread.

    It reads first. So the live blocks that share a page are written back as they were, which a
    crash cannot spoil, and pages that are clean already cost no wear.
    """
    pages = np.unique(ranges(starts // PAGE, (ends - 1) // PAGE + 1))
    buffer = np.asarray(aligned_buffer(len(pages) * PAGE))

    def runs(which: Array) -> tuple[Array, Array, Array]:
        first = run_starts(np.diff(pages[which]) == 1)
        lengths = np.diff(first, append=len(which)) * PAGE
        return buffer.ctypes.data + which[first] * PAGE, lengths, pages[which[first]] * PAGE

    addresses, lengths, offsets = runs(np.arange(len(pages)))
    results = files.transfer(aio.READ, addresses, lengths, offsets)
    unread = (results < 0).repeat(lengths // PAGE)
    stale, covered = np.zeros(len(pages), bool), np.zeros(len(pages), bool)
    used = buffer.reshape(-1, PAGE).max(axis=1) > 0
    places = pages.searchsorted(starts // PAGE) * PAGE + starts % PAGE
    for start, end in zip(places.tolist(), (places + ends - starts).tolist(), strict=True):
        covered[-(-start // PAGE) : end // PAGE] = True
        if buffer[start:end].max():
            buffer[start:end] = 0
            stale[start // PAGE : -(-end // PAGE)] = True

    begun = np.sort(taken[0]).searchsorted((pages + 1) * PAGE)
    ours = begun == np.sort(taken[1]).searchsorted(pages * PAGE, "right")
    due = (ours & np.where(unread, covered, stale & used)).nonzero()[0]
    written_bytes = write_runs(files, *runs(due)) if len(due) else 0
    whole = not (ours & unread & ~covered).any()
    return Wiped(int(results.clip(min=0).sum()), written_bytes, whole)
