"""Times a drive at start, so that admission has a figure before any traffic."""

import contextlib
import math
from time import monotonic

import numpy as np

from kvstore.arrays import round_up
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.scheduler import LEAST_METERED_BYTES, Kind
from kvstore_server.flash.format.layout import DATA
from kvstore_server.space import PAGE

_MOST_BYTES = 16 << 20
_MOST_S = 0.05  # at the drive's rate limit


def probe(drive: Drive, arena: memoryview) -> None:
    """Call while the arena is still empty. A fault is left for real traffic to report."""
    length = min(_MOST_BYTES, len(arena), drive.size // 16, int(drive.bytes_per_s * _MOST_S))
    if length < LEAST_METERED_BYTES:
        return
    place, sizes = np.zeros(1, np.int64), np.array([round_up(length, PAGE)])
    # Space that was never written reads as zeros without the drive being asked.
    written = drive.space.used > drive.space.size // 2
    if not written and drive.wear.left_bytes < math.inf:
        return  # a write budget is for blocks
    offsets = place if written else drive.space.take(sizes, PAGE)
    if not len(offsets):
        return
    with contextlib.suppress(OSError):
        if not written:
            transfers.write(drive.files, arena, place, offsets, sizes)
            drive.files.sync(DATA)
        for _ in range(3):
            start = monotonic()
            count = transfers.read(drive.files, arena, place, offsets, sizes).read_bytes
            if count:
                drive.scheduler.measured(Kind.READ, count, start, monotonic())
    if not written:
        drive.space.give(offsets, sizes)
