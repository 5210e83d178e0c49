"""Tries a failed drive again, until it works."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import numpy as np

from kvstore_server.errors import SetupError
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.layout import DATA
from kvstore_server.space import PAGE
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 10.0
_LONGEST_PAUSE_S = 600.0


class Retry:
    """The pause doubles with each try, also across returns, so a bad drive is mostly out."""

    def __init__(self, drive: Drive, clock: Clock) -> None:
        self._drive, self._clock = drive, clock
        self._pause_s, self._tried_at = FIRST_PAUSE_S, clock()

    async def run(
        self, take_back: Callable[[], Awaitable[None]], in_use: Callable[[], bool]
    ) -> None:
        """Returns once the drive has passed a check, and `take_back` has raised no OSError.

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
                await self._drive.scheduler.run_now(_check, self._drive.files)
                return await take_back()
            except (OSError, SetupError) as error:
                log.info("drive %r is still out: %r", str(self._drive.files.folder), str(error))


def _check(files: Files) -> None:
    """Opens the files anew, and reads, writes and syncs a page. It changes nothing."""
    files.reopen()
    start, length = np.zeros(1, np.int64), np.array([PAGE])
    with transfers.bounce_buffer(PAGE) as page:
        for _ in range(2):  # the file system answers for a page that was never written
            if (outcome := transfers.read(files, page, start, start, length)).error:
                raise OSError(outcome.error, outcome.cause)
            transfers.write(files, page, start, start, length)
            files.sync(DATA)
