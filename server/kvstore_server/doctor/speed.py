"""Times a file system with the node's own kind of I/O.

The test file has no name, so it cannot be left behind.
"""

import mmap
import os
import tempfile
from fcntl import F_SETFL, fcntl
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Offsets
from kvstore_server.flash.device import aio
from kvstore_server.space import PAGE

PIECE_BYTES = 1 << 20
_BATCH_BYTES = 32 << 20
_SMALL_READS = 1024
_PHASE_S = 0.4


class Speed(NamedTuple):
    write_bytes_per_s: float
    read_bytes_per_s: float
    small_reads_per_s: float
    sample_bytes: int


def measure(folder: Path, most_bytes: int) -> Speed:
    """Writes at most this much, and at least one piece."""
    pieces = np.arange(max(min(most_bytes, _BATCH_BYTES) // PIECE_BYTES, 1)) * PIECE_BYTES
    batch_bytes = len(pieces) * PIECE_BYTES
    random = np.random.default_rng()
    pages = mmap.mmap(-1, batch_bytes, mmap.MAP_PRIVATE)
    pages.write(random.bytes(batch_bytes))  # a drive may compress zeros
    address = np.frombuffer(pages, np.uint8).ctypes.data

    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        fd = file.fileno()
        fcntl(fd, F_SETFL, os.O_DIRECT)
        limit = max(most_bytes // batch_bytes, 1) * batch_bytes
        os.posix_fallocate(fd, 0, limit)

        def move(operation: int, length: int, offsets: Offsets) -> int:
            places = address + np.arange(len(offsets)) * length
            results = aio.transfer(operation, fd, places, np.full(len(offsets), length), offsets)
            if (code := -int(results.min())) > 0:
                raise OSError(code, os.strerror(code))
            return int(results.sum())

        written, start = 0, perf_counter()
        while written < limit and (not written or perf_counter() - start < _PHASE_S):
            written += move(aio.WRITE, PIECE_BYTES, pieces + written)
        os.fdatasync(fd)
        write_rate = written / (perf_counter() - start)

        def read_rate(length: int, count: int) -> float:
            read, start = 0, perf_counter()
            while not read or (read < 4 * written and perf_counter() - start < _PHASE_S):
                read += move(
                    aio.READ, length, random.integers(0, written // length, count) * length
                )
            return read / (perf_counter() - start)

        large = read_rate(PIECE_BYTES, len(pieces))
        small = read_rate(PAGE, min(_SMALL_READS, batch_bytes // PAGE)) / PAGE
    return Speed(write_rate, large, small, written)
