"""Zeroes the bytes that removed blocks have left in one drive's free space.

Their records need no wipe: each commit zeroes those. `stale.py` tracks where such bytes may lie,
and `device/fence.py` keeps a wipe away from the new blocks that go on being written meanwhile.
"""

import asyncio
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvstore.arrays import Bytes, Offsets, Positions, Sizes, batches, distinct, round_up, run_starts
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.jobs import Operation
from kvstore_server.flash.device.transfers import bounce_buffer, write_runs
from kvstore_server.flash.format import layout
from kvstore_server.space import PAGE, Extents, ranges
from kvstore_server.turns import pace

_JOB_BYTES = 4 << 20
_JOB_S = 0.01  # on a slow drive jobs are smaller, since new writes wait for each
_JOB_HOLES = 256
_CHUNKS_A_LISTING = 8192


class Wiper:
    """Call `mark_due`, and then `erase`. Several such pairs may overlap."""

    def __init__(self, drive: Drive) -> None:
        self._drive = drive
        self.unfinished = False  # an erasure has begun that no later one has made good
        self._erasures_due = 0
        self._knows_earlier_runs = False
        self._erasing = asyncio.Lock()
        self._saving_mark = asyncio.Lock()

    @property
    def idle(self) -> bool:
        return not (self._erasing.locked() or self._saving_mark.locked())

    def forget(self) -> None:
        """The drive has been away, so the bytes of removed blocks may lie anywhere."""
        self._knows_earlier_runs = False

    async def mark_due(self) -> None:
        """Notes on the drive that an erasure is due, so that a restart takes it up again."""
        self._erasures_due += 1
        self.unfinished = True
        await self._save_mark()

    async def erase(self) -> bool:
        """Whether all the space that was freed before this call now holds only zeros."""
        drive = self._drive
        async with self._erasing:
            # Until then, blocks that must go may still have their records and their space.
            await drive.changed.until(lambda: not drive.returning)
            failed_writes, transitions = drive.fence.failed_writes, drive.transitions
            await drive.commit()
            if not self._knows_earlier_runs:
                await self._mark_earlier_runs()
            done = await self._wipe_holes()
            await drive.fence.unwatch()
            await drive.fence.until_resized()
            await drive.run_or_fail(partial(drive.files.sync, layout.DATA))
        self._erasures_due -= 1
        # A wipe skips pages that a new block is about to overwrite. If that write failed, the old
        # bytes may still be there.
        done = done and failed_writes == drive.fence.failed_writes
        if done := done and transitions == drive.transitions:
            await self._save_mark()
        if done := done and not drive.fault and transitions == drive.transitions:
            self.unfinished = self._erasures_due > 0
        return done

    async def _save_mark(self) -> None:
        async with self._saving_mark:
            await self._drive.run_or_fail(
                partial(self._drive.files.note_erasure, self._erasures_due > 0)
            )

    async def _mark_earlier_runs(self) -> None:
        """Nothing says what earlier runs left behind, so all that they wrote counts as stale."""
        drive, start = self._drive, 0
        while extents := await drive.run_or_fail(partial(drive.files.written_extents, start)):
            drive.stale.mark(*np.array(extents).T)
            start = extents[-1][1]
        self._knows_earlier_runs = True

    async def _wipe_holes(self) -> bool:
        """Goes through the drive once, so it ends however much is freed meanwhile."""
        drive, first, done = self._drive, 0, True
        while True:
            await pace()
            stale, space = drive.stale, drive.space
            if drive.fault or not len(chunks := stale.take(first, _CHUNKS_A_LISTING, space)):
                return done
            holes = np.hstack((space.holes(*stale.span(chunks)), drive.spare.cumsum(axis=0)))
            done &= await self._wipe(stale.inside(holes, chunks))
            first = chunks.item(-1) + 1

    async def _wipe(self, holes: Extents) -> bool:
        """Zeroes holes, which must have been listed since the last `await`."""
        drive, done = self._drive, True
        if not holes.size:
            return True
        await drive.fence.watch()
        limit = min(_JOB_BYTES, int(drive.bytes_per_s * _JOB_S))
        costs = round_up(holes[1] - holes[0], PAGE)
        for part in batches(costs.clip(min=limit // _JOB_HOLES), limit):
            if drive.fault:
                return False
            if not await self._run(holes[:, part]):
                drive.stale.mark(*holes[:, part])
                done = False
        return done

    async def _run(self, holes: Extents) -> bool:
        drive = self._drive
        async with drive.fence.wiping:
            starts, ends = holes.clip(max=drive.space.size)  # the file may have shrunk
            if not (left := ends > starts).any():
                return True
            starts, ends = starts[left], ends[left]
            work = partial(_overwrite, drive.files, starts, ends, drive.fence.taken())
            count = 2 * int(round_up(ends - starts, PAGE).sum())  # read, and then written
            wiped: _WipeResult | None = await drive.try_run(Operation.WRITE, count, work)
        if wiped:
            drive.count_upkeep(wiped.written_bytes, wiped.read_bytes)
        return bool(wiped and wiped.whole)


@dataclass
class _WipeResult:
    read_bytes: int
    written_bytes: int
    whole: bool  # False if a page that it shares with a live block could not be read


def _overwrite(files: Files, starts: Offsets, ends: Offsets, taken: Extents) -> _WipeResult:
    """Zeroes holes in a data file, but for the pages that `taken` touches. Runs in a thread.

    It reads first. So the live blocks that share a page are written back as they were, which a
    crash cannot spoil, and pages that are clean already cost no wear.
    """
    pages = distinct(ranges(starts // PAGE, (ends - 1) // PAGE + 1))
    with bounce_buffer(len(pages) * PAGE) as bounce:
        return _overwrite_pages(files, np.asarray(bounce), pages, starts, ends, taken)


def _overwrite_pages(
    files: Files, buffer: Bytes, pages: Positions, starts: Offsets, ends: Offsets, taken: Extents
) -> _WipeResult:
    def runs(which: Positions) -> tuple[Offsets, Sizes, Offsets]:
        """The address, length and file offset of each run of neighbours among these pages."""
        first = run_starts(np.diff(pages[which]) == 1)
        lengths = np.diff(first, append=len(which)) * PAGE
        return buffer.ctypes.data + which[first] * PAGE, lengths, pages[which[first]] * PAGE

    addresses, lengths, offsets = runs(np.arange(len(pages)))
    results = files.transfer(aio.READ, addresses, lengths, offsets)
    # For each page: whether it could not be read, whether a hole had any bytes in it, and whether
    # a hole covers all of it. In the last case it can be zeroed even if it could not be read.
    unread = (results < 0).repeat(lengths // PAGE)
    stale, covered = np.zeros(len(pages), bool), np.zeros(len(pages), bool)
    nonzero = buffer.reshape(-1, PAGE).max(axis=1) > 0
    places = pages.searchsorted(starts // PAGE) * PAGE + starts % PAGE
    holes = np.stack((places, places + ends - starts), 1)
    dirty = holes[np.maximum.reduceat(buffer[: holes[-1, 1]], holes.ravel()[:-1])[::2] > 0]
    for start, end in dirty.tolist():
        buffer[start:end] = 0
    stale[ranges(dirty[:, 0] // PAGE, -(-dirty[:, 1] // PAGE))] = True
    firsts = -(-places // PAGE)
    covered[ranges(firsts, np.maximum(holes[:, 1] // PAGE, firsts))] = True

    # A page is untaken if each taken extent that begins before its end also ends by its start.
    begun = np.sort(taken[0]).searchsorted((pages + 1) * PAGE)
    untaken = begun == np.sort(taken[1]).searchsorted(pages * PAGE, "right")
    due = (untaken & np.where(unread, covered, stale & nonzero)).nonzero()[0]
    written_bytes = write_runs(files, *runs(due)) if len(due) else 0
    whole = not (untaken & unread & ~covered).any()
    return _WipeResult(int(results.clip(min=0).sum()), written_bytes, whole)
