"""One drive: its free space, its records, and its health.

Two orders make a crash harmless, and `commit` keeps both. A block's bytes are synced before its
record is written, and a record's erasure is synced before its space is used again. So each
record on the drive describes bytes that are there.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvstore.arrays import Array, round_up, total
from kvstore.numbers import Numbers
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.flash import format as disk
from kvstore_server.flash import transfers
from kvstore_server.flash.files import Files
from kvstore_server.flash.format import HEADER_BYTES, RECORD
from kvstore_server.flash.scheduler import DriveFailedError, Kind, Scheduler
from kvstore_server.space import PAGE, Space

log = logging.getLogger(__name__)

OFFSET_BITS = 48  # a location is a drive's number above an offset of this many bits
STALLED_S = 1.0  # a call this old makes new writes go to other drives
HUNG_S = 10.0  # and one this old takes the drive out
_ERRORS_IN_A_ROW = 8
_DAY_S = 86_400


@dataclass
class _Changes:
    """What the next commit will make durable, and what it will then set free."""

    records: list[tuple[Array, Array]] = field(default_factory=list)
    erased: list[Array] = field(default_factory=list)
    extents: list[tuple[Array, Array]] = field(default_factory=list)


class Drive:
    def __init__(
        self, number: int, files: Files, size: int, bytes_per_s: int | None, daily_bytes: int | None
    ) -> None:
        self.number, self.files, self.size = number, files, size
        self.base = number << OFFSET_BITS
        self.roster_bytes = round_up(min(size // 256, 4 << 20), 2 * PAGE)
        self.space = Space(0)
        self.records = Numbers(0, 0)
        self.scheduler = Scheduler(bytes_per_s)
        self.fault = ""
        self.on_fail: Callable[[Drive], None] = lambda _: None
        self.writes = 0  # queued or running
        self.freeing_bytes = 0
        self._daily_bytes = daily_bytes
        self._day, self._day_bytes = 0, 0
        self._changes = _Changes()
        self._committing = asyncio.Lock()
        self._errors_in_a_row = 0
        self._stats = pb.DriveStats(path=str(files.folder), size_bytes=size)

    def data_bytes(self, record_limit: int) -> int:
        """What is left for blocks, beside an index file of this many records."""
        index_bytes = round_up(record_limit * RECORD.itemsize, PAGE)
        file_system_bytes = 4 * PAGE + self.size // 8192  # the folder and the extent trees
        rest = self.size - 2 * HEADER_BYTES - self.roster_bytes - file_system_bytes - index_bytes
        return int(rest - rest % PAGE)

    @property
    def most_records(self) -> int:
        return min(self.size // 2 // RECORD.itemsize, 2**31 - 1)

    @property
    def responsive(self) -> bool:
        return not self.fault and self.scheduler.stuck_s < STALLED_S

    @property
    def uncommitted(self) -> bool:
        return bool(self._changes.records or self._changes.extents or self._committing.locked())

    @property
    def allowance_bytes(self) -> float:
        """What may still be written today."""
        if self._day != (today := int(time.time()) // _DAY_S):
            self._day, self._day_bytes = today, 0
        return np.inf if self._daily_bytes is None else self._daily_bytes - self._day_bytes

    def restore_wear(self) -> None:
        self._day, self._day_bytes = self.files.read_wear()

    def allocate(self, lengths: Array) -> tuple[Array, Array]:
        """Offsets and record numbers for as many of the leading blocks as there is room for."""
        costs = (lengths + RECORD.itemsize).cumsum() + PAGE
        count = min(int(costs.searchsorted(self.allowance_bytes, "right")), self.records.free)
        # Leaving small holes alone keeps writes large.
        offsets = self.space.take(lengths[:count], PAGE, least=min(self.size // 1024, 256 << 10))
        if len(offsets):
            self._day_bytes += int(costs[len(offsets) - 1])
        return offsets, self.records.take(len(offsets))

    async def write(self, arena: memoryview, ram: Array, offsets: Array, sizes: Array) -> bool:
        written = await self._io(
            Kind.WRITE, sizes, lambda: transfers.write(self.files, arena, ram, offsets, sizes)
        )
        if written:
            self._stats.written_bytes += written
            self._errors_in_a_row = 0
        return bool(written) and not self.fault

    async def read(
        self,
        arena: memoryview,
        ram: Array,
        offsets: Array,
        sizes: Array,
        wanted: Callable[[], bool],
    ) -> Array | None:
        """Which blocks could be read, or None if the read did not take place."""
        outcome: transfers.ReadOutcome | None = await self._io(
            Kind.READ, sizes, lambda: transfers.read(self.files, arena, ram, offsets, sizes), wanted
        )
        if outcome is None:
            return None
        self._stats.read_bytes += outcome.read_bytes
        if outcome.good.any():
            self._errors_in_a_row = 0
        if lost := np.count_nonzero(~outcome.good):
            # Reads past the end of a truncated file say nothing about the rest of the drive.
            cause = os.strerror(outcome.error) if outcome.error else "the file is truncated"
            self._note_error(f"{lost} blocks could not be read: {cause}", bool(outcome.error))
        return outcome.good

    def record(self, numbers: Array, records: Array) -> None:
        self._changes.records.append((numbers, records))

    def erase(self, numbers: Array) -> None:
        self.record(numbers, np.zeros(len(numbers), RECORD))
        self._changes.erased.append(numbers)

    def free(self, offsets: Array, lengths: Array) -> None:
        """The space comes back after the next commit."""
        self._changes.extents.append((offsets, lengths))
        self.freeing_bytes += total(lengths)

    async def commit(self) -> None:
        """Makes all changes so far durable, or else takes the drive out."""
        async with self._committing:
            changes, self._changes = self._changes, _Changes()
            wear = disk.sealed(disk.WEAR.pack(self._day, self._day_bytes))
            if not await self._must(lambda: self._commit(changes, wear)):
                return
            for numbers in changes.erased:
                self.records.give(numbers)
            for offsets, lengths in changes.extents:
                self.space.give(offsets, lengths)
                self.freeing_bytes -= total(lengths)

    async def resize(self, record_limit: int) -> None:
        """Moves the border between the two files, once `space` has shrunk to make room."""
        async with self._committing:
            try:
                await self.scheduler.run(
                    Kind.SYNC, 0, lambda: self.files.resize(self.space.size, record_limit)
                )
            except OSError as error:
                self._note_error(f"cannot grow the index: {error.strerror}", counts=False)
            except DriveFailedError:
                pass
            else:
                self.records.limit = record_limit

    def fail(self, reason: str) -> None:
        if not self.fault:
            self.fault = reason
            log.error("drive %r is out until the node restarts: %s", self._stats.path, reason)
            self.scheduler.fail()
            self.on_fail(self)

    def stats(self) -> pb.DriveStats:
        self._stats.state = "failed" if self.fault else "ok" if self.responsive else "stalled"
        self._stats.fault = self.fault
        self._stats.used_bytes = 0 if self.fault else self.space.used - self.freeing_bytes
        return self._stats

    def _commit(self, changes: _Changes, wear: bytes) -> None:
        if changes.records:
            numbers, records = map(np.concatenate, zip(*changes.records, strict=True))
            if len(new := records["size"].nonzero()[0]):
                records["check"][new] = disk.record_checks(records[new])
                self.files.sync_data()
            self.files.write_records(numbers, records)
            self.files.write_index(wear, disk.WEAR_OFFSET)
            self.files.sync_index()
        self.files.check_present()

    async def _must(self, work: Callable[[], None]) -> bool:
        # After a failed sync nothing says what is on the drive, so it cannot be tried again.
        try:
            await self.scheduler.run(Kind.SYNC, 0, work)
        except OSError as error:
            self._stats.errors += 1
            self.fail(str(error.strerror))
        except DriveFailedError:
            pass
        return not self.fault

    async def _io(
        self,
        kind: Kind,
        sizes: Array,
        work: Callable[[], Any],
        wanted: Callable[[], bool] = lambda: True,
    ) -> Any:
        try:
            return await self.scheduler.run(kind, total(sizes), work, wanted)
        except OSError as error:
            self._note_error(f"a {kind.name.lower()} failed: {error.strerror}", counts=True)
        except DriveFailedError:
            pass
        return None

    def _note_error(self, message: str, counts: bool) -> None:
        log.warning("drive %r: %s", self._stats.path, message)
        self._stats.errors += 1
        self._errors_in_a_row += counts
        if self._errors_in_a_row >= _ERRORS_IN_A_ROW:
            self.fail(f"{self._errors_in_a_row} errors in a row, the last: {message}")
