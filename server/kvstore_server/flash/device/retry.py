"""Tries a failed drive again, and readies it for its return.

It returns empty. The index forgot its blocks when it failed, so nothing has kept track of which of
them were deleted, cleared or stored again since.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvstore_server.errors import SetupError
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.layout import DATA
from kvstore_server.flash.format.roster import Roster
from kvstore_server.space import PAGE
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 10.0
_LONGEST_PAUSE_S = 600.0


class Retry:
    """The pause doubles with each try, also across returns, so a bad drive is mostly out."""

    def __init__(self, drive: Drive, roster: Roster, clock: Clock) -> None:
        self._drive, self._roster, self._clock = drive, roster, clock
        self._pause_s, self._tried_at = FIRST_PAUSE_S, clock()
        self._unread = bool(drive.fault)  # it failed at the start

    async def until_emptied(self, in_use: Callable[[], bool]) -> bool:
        """Returns whether the drive has an unfinished erasure.

        No try begins while it is `in_use`. A write that hung may still land at any time, and would
        spoil the block that had been given its place.
        """
        if self._clock() - self._tried_at > _LONGEST_PAUSE_S:  # it has worked for long
            self._pause_s = FIRST_PAUSE_S
        while True:
            await asyncio.sleep(self._pause_s)
            if in_use():
                continue
            self._pause_s, self._tried_at = min(2 * self._pause_s, _LONGEST_PAUSE_S), self._clock()
            try:
                return await self._try()
            except (OSError, SetupError) as error:
                log.info("drive %r is still out: %r", str(self._drive.files.folder), str(error))

    async def _try(self) -> bool:
        drive, files = self._drive, self._drive.files
        await self._run(files.reopen)
        await self._run(_check, files)
        if self._unread:
            drive.wear.day, drive.wear.day_bytes = await self._run(files.read_wear)
            for copy in await self._run(files.read_rosters):
                self._roster.merge_late(copy, files.id)
            self._unread = False
        drive.count_upkeep(await self._run(files.erase_all_records))
        limit = await self._run(lambda: files.record_limit)
        limit = min(max(limit, drive.min_records), drive.max_records)
        drive.count_upkeep(await self._run(files.resize, drive.data_bytes(limit), limit))
        due: bool = await self._run(files.erasure_is_due)
        # It may become the only working drive, and must then know what the others have missed.
        await self._run(files.write_roster, self._roster.encode(), drive.roster_bytes)
        drive.start_empty(limit)
        return due

    async def _run(self, work: Callable[..., Any], *arguments: object) -> Any:
        return await self._drive.scheduler.run_while_failed(partial(work, *arguments))


def _check(files: Files) -> None:
    """Reads, writes and syncs a page, but changes nothing: a restart may yet want the blocks."""
    start, length = np.zeros(1, np.int64), np.array([PAGE])
    with transfers.bounce_buffer(PAGE) as page:
        for _ in range(2):  # the file system answers for a page that was never written
            if (outcome := transfers.read(files, page, start, start, length)).error:
                raise OSError(outcome.error, outcome.cause)
            transfers.write(files, page, start, start, length)
            files.sync(DATA)
