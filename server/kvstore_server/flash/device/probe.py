"""Times a drive where no traffic does: at the start, when it is quiet, and after a slow spell.

Its tenants share its speed, so it is timed for all at once, on the files of any one of them.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from time import monotonic

import numpy as np

from kvstore.arrays import round_up
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.jobs import Operation
from kvstore_server.flash.device.meter import BandwidthMeter
from kvstore_server.flash.device.scheduler import MIN_METERED_BYTES, DriveFailedError
from kvstore_server.flash.format.layout import DATA
from kvstore_server.space import PAGE

_MAX_BYTES = 16 << 20
_MAX_S = 0.05  # at the drive's rate limit, or at the rate that it had last

LOOK_EVERY_S = 2.0
# A rate that has not fallen is checked too, since the node may have started in a slow spell.
_MOST_QUIET_LOOKS = 15
_MIN_RETIMED_BYTES, _MAX_RETIMED_BYTES = 64 << 10, 4 << 20


async def probe(drive: Drive, arena: memoryview) -> None:
    """Call while the arena is still empty. A fault is left for real traffic to report."""
    if not (queue := drive.scheduler.queue).read_meter.transfers:
        for timing in await asyncio.to_thread(list, _timed_reads(drive, arena)):
            queue.measured(Operation.READ, *timing)


async def watch(parts: list[Drive]) -> None:
    """Looks after a drive while it is quiet. `parts` has each tenant's part of it."""
    queue = parts[0].scheduler.queue
    meters = queue.meter, queue.read_meter
    await asyncio.gather(_keep_present(parts), *(_keep_timed(parts, meter) for meter in meters))


def _timed_reads(drive: Drive, arena: memoryview) -> Iterator[tuple[int, float, float]]:
    """The bytes, start and end of each. Runs in a thread."""
    length = min(_MAX_BYTES, len(arena), drive.size // 16, int(drive.bytes_per_s * _MAX_S))
    if length < MIN_METERED_BYTES:
        return
    ram, sizes = np.zeros(1, np.int64), np.array([round_up(length, PAGE)])
    # The file system answers a read of never-written space with zeros, without asking the drive.
    # So write first, unless the drive is so full that its start must have been written.
    read_existing = drive.space.used > drive.space.size // 2
    if not read_existing and drive.wear.left_bytes < math.inf:
        return  # none of a daily write budget is spent on timing
    offsets = ram if read_existing else drive.space.take(sizes, PAGE)
    if not len(offsets):
        return
    with contextlib.suppress(OSError):
        if not read_existing:
            transfers.write(drive.files, arena, ram, offsets, sizes)
            drive.files.sync(DATA)
        for _ in range(3):
            start = monotonic()
            count = transfers.read(drive.files, arena, ram, offsets, sizes).read_bytes
            if count:
                yield count, start, monotonic()
    if read_existing:  # or these blocks would be written to the next drive
        np.asarray(arena)[: sizes.item()] = 0
    else:
        drive.space.give(offsets, sizes)


async def _keep_present(parts: list[Drive]) -> None:
    """A commit finds files that have been removed, and a tenant with no changes makes none."""
    for drive in itertools.cycle(parts):
        await asyncio.sleep(LOOK_EVERY_S)
        drive.commit_wanted.set()


async def _keep_timed(parts: list[Drive], meter: BandwidthMeter) -> None:
    """A low rate turns away the very transfers that could correct it. So read without them."""
    best, quiet_looks = 0.0, 0
    while True:
        best, seen = max(best, meter.bytes_per_s), meter.transfers
        await asyncio.sleep(LOOK_EVERY_S)
        quiet_looks = quiet_looks + 1 if meter.transfers == seen else 0
        is_due = quiet_looks >= (1 if meter.bytes_per_s < best / 2 else _MOST_QUIET_LOOKS)
        if is_due and not meter.at_limit and (working := [d for d in parts if d.responsive]):
            quiet_looks, drive = 0, max(working, key=lambda drive: drive.space.used)
            with contextlib.suppress(OSError, DriveFailedError):  # left for real traffic to report
                await _retime(drive, meter)


async def _retime(drive: Drive, meter: BandwidthMeter) -> None:
    """Begins with a short read, which cannot tie up a drive that is still slow."""
    length = 0
    while (longer := _retimed_bytes(meter)) >= 2 * length:
        work = partial(_read_rate, drive.files, length := longer)
        meter.raise_to(await drive.scheduler.run(Operation.READ, length, work))


def _retimed_bytes(meter: BandwidthMeter) -> int:
    length = int(meter.bytes_per_s * _MAX_S)
    return min(max(length, _MIN_RETIMED_BYTES), _MAX_RETIMED_BYTES)


def _read_rate(files: Files, most_bytes: int) -> float:
    """Runs in a thread. Only a part of the file that has been written comes from the drive."""
    start, end = max(files.written_extents(0), key=lambda e: e[1] - e[0], default=(0, 0))
    if not (length := min(end - start, most_bytes) // PAGE * PAGE):
        return 0.0
    ram, offsets, sizes = np.array([[0], [start], [length]])
    with transfers.bounce_buffer(length) as buffer:
        np.asarray(buffer)[::PAGE] = 0  # so that page faults are not timed
        began = monotonic()
        return transfers.read(files, buffer, ram, offsets, sizes).read_bytes / (monotonic() - began)
