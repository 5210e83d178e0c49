"""The flash tier as the Store sees it."""

import asyncio
from collections.abc import Coroutine
from time import monotonic
from typing import Any

from kvstore.arrays import Array
from kvstore.index import NOWHERE, Index
from kvstore_server.flash import aio
from kvstore_server.flash.drive import HUNG_S, Drive
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.recovery import recover
from kvstore_server.flash.roster import Roster
from kvstore_server.flash.stripe import SKIPPED, Stripe
from kvstore_server.flash.writer import Writer
from kvstore_server.ram import Ram
from kvstore_server.waiting import Tasks

_COMMIT_EVERY_S = 0.5
_MOST_UNSYNCED_KEY_BYTES = 4 << 20


class Flash:
    def __init__(self, index: Index, ram: Ram, drives: list[Drive]) -> None:
        self.drives = drives
        self._index = index
        self._tasks = Tasks()
        self._stripe = Stripe(index, drives)
        self.loader = Loader(self._stripe, ram, self._tasks)
        self._writer = Writer(self._stripe, self.loader, ram, self._tasks)
        self._roster = Roster(min((drive.roster_bytes for drive in drives), default=0))
        self._deletes: bytearray | None = bytearray()  # keys not yet synced; None is "too many"
        self._syncing = asyncio.Lock()

    @property
    def unwritten_bytes(self) -> int:
        return self._writer.unwritten_bytes

    async def start(self) -> None:
        """Recovers the drives' blocks, and starts writing behind."""
        for drive in self.drives:
            with drive.files.explaining():
                await self._roster.load(drive.files)
        for drive in self.drives:
            with drive.files.explaining():
                aio.prepare()  # so that a system without kernel AIO is found now
                recover(self._stripe, drive, self._roster.missed(drive.files.id))
            self._roster.caught_up(drive.files.id)
        for drive in self.drives:
            with drive.files.explaining():
                await self._roster.save(drive.files)
            drive.on_fail = self._lose
            self._tasks.start(drive.scheduler.dispatch())
        if self.drives:
            for work in self._writer.run(), self._commit_regularly(), self._watch_for_hangs():
                self._tasks.start(work)

    async def stop(self) -> None:
        await self._tasks.cancel()

    def write_behind(self, slots: Array) -> None:
        """Queues those of these distinct blocks that are in RAM alone."""
        if self.drives:
            state = self._index.flash[slots]
            self._writer.write(slots[(state == NOWHERE) | (state == SKIPPED)])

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
            if not await self._writer.drain(deadline):
                return False
            if not await self._in_time(self._sync(), deadline):
                return False
            if healthy == self._stripe.healthy:  # or some blocks are being written again
                return not len(self._skipped())
        return False

    def _skipped(self) -> Array:
        index = self._index
        if not self._writer.has_skipped:
            return index.flash[:0]
        skipped = index.where(lambda slots: (index.flash[slots] == SKIPPED) & index.alive(slots))
        self._writer.has_skipped = len(skipped) > 0
        return skipped

    async def _sync(self) -> None:
        async with self._syncing:
            deletes, self._deletes = self._deletes, bytearray()
            await asyncio.gather(*(drive.commit() for drive in self._stripe.healthy))
            present = [drive.files.id for drive in self._stripe.healthy]
            self._roster.note(None if deletes is None else bytes(deletes), present)
            await asyncio.gather(*map(self._save_roster, self._stripe.healthy))

    async def _save_roster(self, drive: Drive) -> None:
        try:
            async with asyncio.timeout(HUNG_S):
                await self._roster.save(drive.files)
        except OSError as error:
            drive.fail(f"cannot write its roster: {error.strerror or 'no answer'}")

    async def _in_time(self, work: Coroutine[Any, Any, None], deadline: float) -> bool:
        """The work goes on past the deadline: a commit must not be cut short."""
        done, _ = await asyncio.wait([self._tasks.start(work)], timeout=deadline - monotonic())
        return bool(done)

    async def _commit_regularly(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            await self._sync()

    async def _watch_for_hangs(self) -> None:
        # Counting checks, not seconds, keeps a node that was itself frozen from blaming a drive.
        strikes = dict.fromkeys(self.drives, 0)
        while True:
            await asyncio.sleep(_COMMIT_EVERY_S)
            for drive in self._stripe.healthy:
                strikes[drive] = strikes[drive] + 1 if drive.scheduler.stuck_s > HUNG_S else 0
                if strikes[drive] > 1:
                    drive.fail(f"it has not answered for {HUNG_S:.0f} s")

    def _lose(self, drive: Drive) -> None:
        self._writer.rewrite(self._stripe.lose(drive))
        self._writer.changed.notify()
