"""Moves blocks between the arena and a drive. These run in the drive's threads.

Large blocks are page-aligned on both sides and move directly. Small ones are packed, so they pass
through an aligned buffer.
"""

import os
from dataclasses import dataclass

import numpy as np

from kvstore.arrays import Array, batches, round_up, run_starts, spans, starts_of
from kvstore.views import Cursor
from kvstore_server.flash import aio
from kvstore_server.flash.files import Files
from kvstore_server.space import LARGE_BYTES, PAGE, footprints

_BOUNCE_BYTES = 1 << 20


@dataclass
class ReadOutcome:
    good: Array
    read_bytes: int = 0
    error: int = 0  # an errno


def write(files: Files, arena: memoryview, ram: Array, offsets: Array, sizes: Array) -> int:
    """Writes blocks that are all large or all small. Returns the bytes written."""
    if sizes[0] >= LARGE_BYTES:
        addresses, lengths = _address(arena) + ram, footprints(sizes)
        first = run_starts((ram[1:] == (ram + lengths)[:-1]) & _adjacent(offsets, lengths))
        addresses, lengths = addresses[first], np.add.reduceat(lengths, first)
    else:
        first = run_starts(_adjacent(offsets, sizes))
        lengths = round_up(np.add.reduceat(sizes.astype(np.int64), first), PAGE)
        bounce = _aligned_buffer(int(lengths.sum()))
        places = _places(offsets, offsets[first], first, lengths)
        Cursor(spans(arena, ram, sizes)).read_into(spans(bounce, places, sizes))
        addresses = _address(bounce) + starts_of(lengths)
    results = files.transfer(aio.WRITE, addresses, lengths, offsets[first])
    if (results != lengths).any():
        code = -int(results.min())
        raise OSError(code, os.strerror(code)) if code > 0 else OSError(0, "a write was cut short")
    return int(lengths.sum())


def read(files: Files, arena: memoryview, ram: Array, offsets: Array, sizes: Array) -> ReadOutcome:
    """Reads blocks that are all large, or all small and in the drive's order."""
    outcome = ReadOutcome(np.zeros(len(sizes), bool))

    def transfer(addresses: Array, lengths: Array, offsets: Array) -> Array:
        results = files.transfer(aio.READ, addresses, lengths, offsets)
        outcome.read_bytes += int(results.clip(min=0).sum())
        outcome.error = max(outcome.error, -int(results.min()))
        return results

    def read_small(part: slice) -> None:
        starts = offsets[part] - offsets[part] % files.sector_bytes
        ends = round_up(offsets[part] + sizes[part], files.sector_bytes)
        first = run_starts(starts[1:] <= ends[:-1])
        lengths = np.maximum.reduceat(ends, first) - starts[first]
        bounce = _aligned_buffer(int(lengths.sum()))
        results = transfer(_address(bounce) + starts_of(lengths), lengths, starts[first])
        places = _places(offsets[part], starts[first], first, lengths)
        filled = (starts_of(lengths) + results).repeat(np.diff(first, append=len(places)))
        outcome.good[part] = places + sizes[part] <= filled
        Cursor(spans(bounce, places, sizes[part])).read_into(spans(arena, ram[part], sizes[part]))

    if sizes[0] >= LARGE_BYTES:
        outcome.good = transfer(_address(arena) + ram, footprints(sizes), offsets) >= sizes
        return outcome
    padded = round_up(offsets % files.sector_bytes + sizes, files.sector_bytes)
    for part in batches(padded, _BOUNCE_BYTES):
        read_small(part)
    if outcome.error:  # one bad sector fails a whole merged read
        for one in (~outcome.good).nonzero()[0].tolist():
            read_small(slice(one, one + 1))
    return outcome


def _adjacent(offsets: Array, lengths: Array) -> Array:
    adjacent: Array = offsets[1:] == (offsets + lengths)[:-1]
    return adjacent


def _places(offsets: Array, run_offsets: Array, first: Array, lengths: Array) -> Array:
    """Where each block lies in a buffer that holds the runs back to back."""
    shifts = starts_of(lengths) - run_offsets
    places: Array = offsets + shifts.repeat(np.diff(first, append=len(offsets)))
    return places


def _aligned_buffer(length: int) -> memoryview:
    buffer = np.zeros(length + PAGE, np.uint8)
    start = -buffer.ctypes.data % PAGE
    return buffer[start : start + length].data


def _address(view: memoryview) -> int:
    return np.asarray(view).ctypes.data
