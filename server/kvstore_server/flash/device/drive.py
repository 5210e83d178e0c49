"""One tenant's part of a drive: its free space, its records, and its health.

Changes gather in memory, and `commit` makes them durable. It keeps two rules, which make a crash at
any moment harmless:

1. A block's bytes are synced before the record that points at them is written.
2. Space is not used again until the record that pointed at it has been changed and synced.

So each record on the drive describes bytes that are there.
"""

import asyncio
import errno
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvstore.arrays import Mask, Offsets, Sizes, round_up, total
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.flash.device import payloads
from kvstore_server.flash.device.changes import Changes
from kvstore_server.flash.device.drive_queue import DriveQueue
from kvstore_server.flash.device.fence import WipeFence
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.jobs import Operation
from kvstore_server.flash.device.records import RecordAllocator
from kvstore_server.flash.device.scheduler import MIN_METERED_BYTES, DriveFailedError, Scheduler
from kvstore_server.flash.device.transfers import ReadOutcome
from kvstore_server.flash.device.wear import Wear
from kvstore_server.flash.format.layout import HEADER_BYTES, Records, Seals
from kvstore_server.host import shortage
from kvstore_server.index import OFFSET_BITS, RecordNumbers
from kvstore_server.space import LARGE_BYTES, PAGE, Space, footprints
from kvstore_server.stale import StaleChunks
from kvstore_server.turns import in_steps, in_turns
from kvstore_server.waiting import Signal

log = logging.getLogger(__name__)

STALLED_S = 1.0  # a call this old makes new writes go to other drives
_FULL_S = 1.0  # how long writes stay away after the file system had no room for one
_SHORTAGE_S = 0.05  # the pause after a call for which the host lacked memory or the like
_ERRORS_IN_A_ROW = 8
# Only a read that lasts this long takes a turn (see `aio.read_in_turn`). The next one must wake,
# get the GIL and reach the drive during its last quarter, or the drive would idle between the two.
_LONG_READ_S = 0.0025
_MIN_LONG_READ_BYTES = 4 << 20
_FRAGMENTED_SHARE = 1 / 48  # with more of the drive than this in holes, smaller holes are used
_MAX_RECORDS_WAITING = 16_384
_OVERHEAD_BYTES = 6 * PAGE  # of a write: its padding, and the index pages that its commit touches


class Drive:
    def __init__(
        self,
        number: int,
        files: Files,
        size: int,
        bytes_per_s: int | None,
        daily_bytes: int | None,
        key: bytes | None = None,
        *,
        queue: DriveQueue,
        clock: Callable[[], float],
        wall_clock: Callable[[], float],
    ) -> None:
        """`clock` is monotonic. `wall_clock` gives seconds since 1970, for the daily budget."""
        self._clock = clock
        files.use_key(key)
        self.record_bytes = files.coding.record_bytes
        self.number, self.files, self.size = number, files, size
        self.base = number << OFFSET_BITS
        self.roster_bytes = round_up(min(size // 256, 4 << 20), 2 * PAGE)
        self.min_records = min(size // 1024, 64 << 20) // self.record_bytes
        self.max_records = min(size // 2 // self.record_bytes, 2**31 - 1)
        self.space = Space(0)
        self.records = RecordAllocator(np.ones(0, bool))
        self.scheduler = Scheduler(queue, bytes_per_s, clock)
        self.wear = Wear(daily_bytes, wall_clock)
        self.stale, self.fence = StaleChunks(size), WipeFence()
        self.fault = ""  # why the drive was taken out, if it was
        # It works again, but takes no new blocks until the index has all its old ones.
        self.returning = False
        self.transitions = 0  # how often it has failed, or begun or ended a return
        self.changed = Signal()  # notified at each
        self.writes = 0  # queued or running
        self.backlog_bytes = 0  # of the blocks that its writer has yet to find a place for
        self.compacting = False  # the reclaimer is moving blocks, so nobody else may allocate
        self.freeing_bytes = 0  # freed, but not usable until the next commit
        # Room set aside for the reclaimer, which has to move blocks just when the drive is full.
        self.spare_bytes = round_up(min(size // 256, 4 << 20), PAGE)
        self.spare = np.empty((2, 0), np.int64)  # offsets and lengths
        self._changes = Changes()
        self.commit_wanted = asyncio.Event()  # set by each change, until a commit begins
        self._committing = asyncio.Lock()
        self._full_until = 0.0
        self._errors_in_a_row: Counter[Operation] = Counter()
        self._stats = pb.DriveStats(
            path=str(files.folder), size_bytes=size, write_budget_bytes=daily_bytes
        )

    def data_bytes(self, record_limit: int) -> int:
        """What is left for blocks, beside an index file of this many records."""
        records_bytes = round_up(record_limit * self.record_bytes, PAGE)
        file_system_bytes = 4 * PAGE + self.size // 8192  # the folder and the extent trees
        rest = self.size - 3 * HEADER_BYTES - self.roster_bytes - file_system_bytes - records_bytes
        return int(rest - rest % PAGE)

    @property
    def block_count(self) -> int:
        return self.records.limit - self.records.free

    @property
    def room_bytes(self) -> int:
        """What will be free after the next commit, once its writer's backlog has been placed."""
        return self.space.free + self.freeing_bytes - self.backlog_bytes

    @property
    def bytes_per_s(self) -> float:
        return self.scheduler.bytes_per_s

    @property
    def read_bytes_per_s(self) -> float:
        return self.scheduler.read_bytes_per_s

    @property
    def responsive(self) -> bool:
        return not self.fault and self.scheduler.stuck_s < STALLED_S

    @property
    def writable(self) -> bool:
        return self.responsive and not (self.compacting or self.returning)

    @property
    def idle(self) -> bool:
        """Whether no call is in the kernel, and no write, move or commit is under way."""
        busy = self.writes or self.compacting or self.committing
        return self.scheduler.idle and not busy

    @property
    def committing(self) -> bool:
        return self._committing.locked()

    @property
    def uncommitted(self) -> bool:
        return bool(self._changes.records or self._changes.extents or self.committing)

    @property
    def commit_is_due(self) -> bool:
        """Whether waiting for the regular commit would let records take too much memory."""
        return self._changes.record_count >= _MAX_RECORDS_WAITING

    def could_take(self, length: int) -> bool:
        """Whether a block this long can go here, once room has been made."""
        return (
            not (self.fault or self.returning)
            and self._clock() >= self._full_until
            and length + PAGE + self.spare_bytes <= self.space.size
            and length + self.record_bytes + _OVERHEAD_BYTES <= self.wear.left_bytes
        )

    def allocate(self, lengths: Sizes, *, small_holes: bool = False) -> Offsets:
        """Offsets for as many of the leading blocks as there is room and write budget for.

        The caller must go on to `write` them, or an erasure would wait for that write for ever.
        """
        costs = (lengths + self.record_bytes).cumsum() + _OVERHEAD_BYTES
        count = int(costs.searchsorted(self.wear.left_bytes, "right"))
        # Filling small holes would make writes small and slow. So leave them to join up as their
        # neighbours are freed, unless they already waste too much of the drive.
        fragmented = self.space.free > self.space.size * _FRAGMENTED_SHARE
        least = 0 if small_holes else min(self.size // 1024, 16 << 10 if fragmented else 256 << 10)
        offsets = self.space.take(lengths[:count], PAGE, least)
        if len(offsets):
            self.wear.charge(int(costs[len(offsets) - 1]))
            self.fence.allocated(offsets, lengths[: len(offsets)])
        return offsets

    def keep_spare(self) -> None:
        if not self.spare.size:
            offsets = self.space.take(lengths := np.array([self.spare_bytes]), PAGE)
            self.spare = np.array((offsets, lengths[: len(offsets)]))

    def release_spare(self) -> None:
        self.space.give(*self.spare)
        self.spare = self.spare[:, :0]

    async def write(
        self, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes
    ) -> Seals | None:
        """Writes to allocated space, and returns the seals. If that fails, the space is freed."""
        async with self.fence.wiping:  # a wipe under way may be zeroing this very space
            pass
        outcome: tuple[int, Seals] | None = await self._transfer(
            Operation.WRITE, sizes, lambda: payloads.write(self.files, arena, ram, offsets, sizes)
        )
        self.fence.written(offsets, succeeded=bool(outcome))
        if self.fault or not outcome:
            self.free(offsets, footprints(sizes))
            return None
        written, seals = outcome
        self._stats.written_bytes += written
        self._errors_in_a_row[Operation.WRITE] = 0
        return seals

    async def read(
        self,
        arena: memoryview,
        ram: Offsets,
        offsets: Offsets,
        sizes: Sizes,
        seals: Seals,
        wanted: Callable[[], bool],
    ) -> Mask | None:
        """Which blocks could be read, or None if the read did not take place."""
        self.files.long_read_bytes = max(self.read_bytes_per_s * _LONG_READ_S, _MIN_LONG_READ_BYTES)
        outcome: ReadOutcome | None = await self._transfer(
            Operation.READ,
            sizes,
            lambda: payloads.read(self.files, arena, ram, offsets, sizes, seals),
            wanted,
        )
        if outcome is None:
            return None
        self._stats.read_bytes += outcome.read_bytes
        if await _waited_out(outcome.error):
            return None
        if read := np.count_nonzero(outcome.good):
            self._errors_in_a_row[Operation.READ] = 0
        if lost := len(sizes) - read:
            # Reads past the end of a truncated file say nothing about the rest of the drive.
            operation = Operation.READ if outcome.error else None
            self._note_error(f"{lost} blocks could not be read: {outcome.cause}", operation)
        return outcome.good

    def record(self, numbers: RecordNumbers, records: Records) -> None:
        self._changes.records.append((numbers, records))
        self._changes.record_count += len(numbers)
        self.commit_wanted.set()

    def erase(self, numbers: RecordNumbers) -> None:
        self.record(numbers, np.zeros(len(numbers), self.files.coding.record))
        self._changes.erased.append(numbers)

    def supersede(self, numbers: RecordNumbers) -> None:
        """Erases old records of blocks that have just been given new ones, to shrink the index."""
        self._changes.superseded.append(numbers)
        self.commit_wanted.set()

    def free(self, offsets: Offsets, lengths: Sizes) -> None:
        """The space comes back after the next commit."""
        self._changes.extents.append((offsets, lengths))
        self.freeing_bytes += total(lengths)
        self.commit_wanted.set()

    async def commit(self) -> None:
        """Makes all changes so far durable, or else takes the drive out."""
        async with self._committing:
            changes, self._changes = self._changes, Changes()
            self.commit_wanted.clear()
            wear = self.wear.day, self.wear.day_bytes
            written = await self.run_or_fail(lambda: changes.save(self.files, wear))
            if self.fault:
                return
            self._stats.written_bytes += written
            if changes.erased:  # only these are charged here; `allocate` charged for new records
                self.wear.charge(changes.erased_bytes)
                async for numbers in in_turns(in_steps(np.concatenate(changes.erased))):
                    self.records.give(numbers)
            if changes.extents:
                async for offsets, lengths in in_turns(in_steps(changes.freed())):
                    self.space.give(offsets, lengths)
                    self.stale.mark(offsets, offsets + lengths)
                    self.freeing_bytes -= total(lengths)

    async def commit_for_room(self) -> None:
        """Waits for a commit that is under way, and makes another only if that would free more."""
        async with self._committing:
            pass
        if self._changes.extents or self._changes.erased:
            await self.commit()

    async def save_roster(self, roster: bytes) -> None:
        await self.run_or_fail(lambda: self.files.write_roster(roster, self.roster_bytes))
        self.count_upkeep(2 * round_up(len(roster), PAGE))

    def count_upkeep(self, written_bytes: int, read_bytes: int = 0) -> None:
        self._stats.read_bytes += read_bytes
        self._stats.written_bytes += written_bytes
        self.wear.charge(written_bytes)

    async def resize(self, data_bytes: int, record_limit: int) -> bool:
        """Shifts room between the data and index files. The end that is cut off must be unused."""
        async with self.fence.wiping, self._committing:
            try:
                wiped_bytes = await self.scheduler.run(
                    Operation.SYNC, 0, lambda: self.files.resize(data_bytes, record_limit)
                )
                self.count_upkeep(wiped_bytes)
            except OSError as error:
                self._note_error(f"cannot resize its files: {error.strerror}", None)
            except DriveFailedError:
                pass
            else:
                return True
        return False

    def fail(self, reason: str) -> None:
        if not self.fault:
            self.fault, self.returning = reason, False
            log.error("drive %r is out: %s", self._stats.path, reason)
            self._stats.failures += 1
            self.scheduler.fail()
            self._note_transition()

    def start_with(self, space: Space, records: RecordAllocator) -> None:
        """Takes what is free on the drive, which is idle and has no block in the index."""
        self.space, self.records = space, records
        self._changes, self.freeing_bytes, self.spare = Changes(), 0, self.spare[:, :0]
        self.keep_spare()

    def begin_return(self) -> None:
        """For a failed drive that works again. It follows `start_with`."""
        self.fault, self.returning = "", True
        self._errors_in_a_row.clear()
        self.scheduler.resume()
        self._note_transition()

    def end_return(self) -> None:
        log.warning("drive %r works again, and has %d blocks", self._stats.path, self.block_count)
        self.returning = False
        self._note_transition()

    @property
    def folder(self) -> Path:
        return self.files.folder

    async def run_aside(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await self.scheduler.run_aside(function, *arguments)

    async def next_transition(self, seen: int) -> int:
        await self.changed.until(lambda: self.transitions != seen)
        return self.transitions

    def close(self) -> None:
        # A call that is stuck may yet write, so the folder stays locked until the process ends.
        if self.scheduler.idle:
            self.files.close()

    def stats(self) -> pb.DriveStats:
        stats = self._stats
        working = "returning" if self.returning else "ok"
        stats.state = "failed" if self.fault else working if self.responsive else "stalled"
        stats.fault, stats.bytes_per_s = self.fault, self.bytes_per_s
        self.wear.charge(0)  # a new day may have begun
        stats.written_today_bytes = self.wear.day_bytes
        used_bytes = self.space.used - self.freeing_bytes - total(self.spare[1])
        stats.used_bytes = 0 if self.fault else used_bytes
        return stats

    async def run_or_fail(self, work: Callable[[], Any]) -> Any:
        """Runs a sync or the like at once. An error takes the drive out, and gives None.

        After a failed sync, nothing says which writes reached the drive. So the work is run again
        only if the host was short of something, and then from its start.
        """
        while not self.fault:
            try:
                return await self.scheduler.run(Operation.SYNC, 0, work)
            except OSError as error:
                if not await _waited_out(error.errno):
                    self._stats.errors += 1
                    self.fail(str(error.strerror))
            except DriveFailedError:
                break
        return None

    async def _transfer(self, operation: Operation, sizes: Sizes, *job: Callable[[], Any]) -> Any:
        count = total(sizes)
        metered = count >= MIN_METERED_BYTES and sizes.item(0) >= LARGE_BYTES
        return await self.try_run(operation, count, *job, metered=metered)

    async def try_run(
        self, operation: Operation, count: int, *job: Callable[[], Any], metered: bool = False
    ) -> Any:
        """Queues a read or write with the scheduler. An error is counted, and gives None."""
        try:
            return await self.scheduler.run(operation, count, *job, metered=metered)
        except OSError as error:
            if await _waited_out(error.errno):
                return None
            # A full file system is no fault of the drive, whose blocks can still be read.
            if full := error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._full_until = self._clock() + _FULL_S
            self._note_error(
                f"a {operation.name.lower()} failed: {error.strerror}", None if full else operation
            )
        except DriveFailedError:
            pass
        return None

    def _note_transition(self) -> None:
        self.transitions += 1
        self.changed.notify()

    def _note_error(self, message: str, operation: Operation | None) -> None:
        """Logs an error. If it names an operation, too many in a row take the drive out."""
        log.warning("drive %r: %s", self._stats.path, message)
        self._stats.errors += 1
        if operation:
            self._errors_in_a_row[operation] += 1
            if self._errors_in_a_row[operation] >= _ERRORS_IN_A_ROW:
                self.fail(f"{_ERRORS_IN_A_ROW} errors in a row, the last: {message}")


async def _waited_out(code: int | None) -> bool:
    """Whether an errno is a limit of the host, and so no fault of the drive. If so, it pauses."""
    if code not in shortage.BY_ERRNO:
        return False
    shortage.warn(shortage.BY_ERRNO[code])
    await asyncio.sleep(_SHORTAGE_S)
    return True
