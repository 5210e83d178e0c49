"""Times a drive at start, so that admission has a figure before any traffic."""

import contextlib
import math
from time import monotonic

import numpy as np

from kvstore.arrays import round_up
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.scheduler import MIN_METERED_BYTES, Operation
from kvstore_server.flash.format.layout import DATA
from kvstore_server.space import PAGE

_MAX_BYTES = 16 << 20
_MAX_S = 0.05  # at the drive's rate limit


def probe(drive: Drive, arena: memoryview) -> None:
    """Call while the arena is still empty. A fault is left for real traffic to report."""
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
                drive.scheduler.measured(Operation.READ, count, start, monotonic())
    if read_existing:  # or these blocks would be written to the next drive
        np.asarray(arena)[: sizes.item()] = 0
    else:
        drive.space.give(offsets, sizes)
