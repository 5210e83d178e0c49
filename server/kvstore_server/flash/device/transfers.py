"""Moves blocks between the arena and a drive. These run in the drive's threads.

O_DIRECT needs aligned addresses, offsets and lengths. Large blocks are always aligned on both
sides, and move directly. Small ones are packed, so they may have to pass through an aligned
*bounce* buffer. Blocks that lie back to back form a *run*, which takes one request.

Throughout, `ram` has the blocks' offsets in the arena, and `offsets` those in the data file.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvstore.arrays import (
    Mask,
    Offsets,
    Positions,
    Sizes,
    batches,
    round_up,
    run_starts,
    starts_of,
    total,
)
from kvstore.protocol import MAX_KEYS
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.files import Files
from kvstore_server.space import LARGE_BYTES, PAGE, footprints

_BOUNCE_BYTES = 1 << 20
_SMALL_WRITE_BYTES = 2 << 20


@dataclass
class ReadOutcome:
    good: Mask
    read_bytes: int = 0
    error: int = 0  # an errno
    altered: bool = False  # an encrypted block failed its authentication

    @property
    def cause(self) -> str:
        if self.error:
            return os.strerror(self.error)
        return "they are damaged or forged" if self.altered else "the file is truncated"


def in_writing_order(sizes: Sizes) -> Iterator[Positions]:
    """Splits blocks into groups that `write` can take: the large ones, then batches of small."""
    large, small = (sizes >= LARGE_BYTES).nonzero()[0], (sizes < LARGE_BYTES).nonzero()[0]
    if len(large):
        yield large
    # Blocks of whole sectors go first. After an odd size they would straddle sector borders, and
    # each would cost one more sector to read.
    small = small[(sizes[small] % 512 > 0).argsort(kind="stable")]
    for part in batches(sizes[small].clip(min=_SMALL_WRITE_BYTES // MAX_KEYS), _SMALL_WRITE_BYTES):
        yield small[part]


def write(files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes) -> int:
    """Writes blocks that are all large or all small. Returns the bytes written."""
    if sizes.item(0) >= LARGE_BYTES:
        # The padding is written too. Zero it, or bytes of an erased block could reach the drive.
        for start, size in zip(ram.tolist(), sizes.tolist(), strict=True):
            if padding := -size % PAGE:
                arena[start + size : start + size + padding] = bytes(padding)
        return write_runs(files, *_large_runs(arena, ram, offsets, sizes)[:3])
    first, lengths = _runs(footprints(sizes), offsets)
    lengths = round_up(lengths, PAGE)
    with bounce_buffer(int(lengths.sum())) as bounce:
        _copy(bounce, _places(offsets, offsets[first], first, lengths), arena, ram, sizes)
        return write_runs(files, _address(bounce) + starts_of(lengths), lengths, offsets[first])


def write_runs(files: Files, addresses: aio.Addresses, lengths: Sizes, offsets: Offsets) -> int:
    results = files.transfer(aio.WRITE, addresses, lengths, offsets)
    if (results != lengths).any():
        code = -int(results.min())
        raise OSError(code, os.strerror(code)) if code > 0 else OSError(0, "a write was cut short")
    return int(lengths.sum())


def read(
    files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes
) -> ReadOutcome:
    """Reads blocks that are all large, or all small and in the drive's order."""
    outcome = ReadOutcome(np.zeros(len(sizes), bool))
    sector = files.sector_bytes

    def transfer(
        addresses: aio.Addresses, run_lengths: Sizes, starts: Offsets, first: Positions, part: slice
    ) -> None:
        results = files.transfer(aio.READ, addresses, run_lengths, starts)
        if results.tolist() == run_lengths.tolist():
            outcome.read_bytes += total(results)
            outcome.good[part] = True
            return
        outcome.read_bytes += int(results.clip(min=0).sum())
        outcome.error = max(outcome.error, -int(results.min()))
        ends = offsets[part] + sizes[part]
        outcome.good[part] = ends <= (starts + results).repeat(np.diff(first, append=len(ends)))

    def large(part: slice) -> None:
        transfer(*_large_runs(arena, ram[part], offsets[part], sizes[part]), part)

    def directly(part: slice) -> None:
        first, run_lengths = _runs(sizes[part], ram[part], offsets[part])
        transfer(_address(arena) + ram[part][first], run_lengths, offsets[part][first], first, part)

    def bouncing(part: slice) -> None:
        starts = offsets[part] - offsets[part] % sector
        ends = round_up(offsets[part] + sizes[part], sector)
        first = run_starts(starts[1:] <= ends[:-1])
        run_lengths = np.maximum.reduceat(ends, first) - starts[first]
        places = _places(offsets[part], starts[first], first, run_lengths)
        with bounce_buffer(int(run_lengths.sum())) as bounce:
            addresses = _address(bounce) + starts_of(run_lengths)
            transfer(addresses, run_lengths, starts[first], first, part)
            _copy(arena, ram[part], bounce, places, sizes[part])

    if sizes.item(0) >= LARGE_BYTES:
        fetch, parts = large, iter([slice(None)])
    # Small blocks that are aligned could be read directly. But if neighbours on the drive go to
    # scattered places in the arena, that takes many requests, and one read plus a copy is quicker.
    elif not np.bitwise_or.reduce(ram | offsets | sizes) % sector and len(
        _runs(sizes, ram, offsets)[0]
    ) <= 2 * len(_runs(sizes, offsets)[0]):
        fetch, parts = directly, iter([slice(None)])
    else:
        fetch, parts = bouncing, batches(round_up(offsets % sector + sizes, sector), _BOUNCE_BYTES)
    for part in parts:
        fetch(part)
    if outcome.error:  # one bad sector fails its whole run, so retry each block by itself
        for one in (~outcome.good).nonzero()[0].tolist():
            fetch(slice(one, one + 1))
    return outcome


def _large_runs(
    arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes
) -> tuple[aio.Addresses, Sizes, Offsets, Positions]:
    """The address, length, offset and first block of each run. For so few, NumPy is slower."""
    runs: list[list[int]] = []
    base, ends = _address(arena), (-1, -1)
    blocks = zip(ram.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
    for number, (start, offset, size) in enumerate(blocks):
        length = size + -size % PAGE
        if (start, offset) == ends:
            runs[-1][1] += length
        else:
            runs.append([base + start, length, offset, number])
        ends = start + length, offset + length
    columns = np.array(runs).T
    return columns[0], columns[1], columns[2], columns[3]


def _runs(lengths: Sizes, *sides: Offsets) -> tuple[Positions, Sizes]:
    """The first extent and the length of each run that lies back to back on all these sides."""
    adjacent = (offsets[1:] - offsets[:-1] == lengths[:-1] for offsets in sides)
    first = run_starts(functools.reduce(np.logical_and, adjacent))
    return first, np.add.reduceat(lengths, first)


def _places(offsets: Offsets, run_offsets: Offsets, first: Positions, lengths: Sizes) -> Offsets:
    """Where each block lies in a buffer that holds the runs back to back."""
    shifts = starts_of(lengths) - run_offsets
    places: Offsets = offsets + shifts.repeat(np.diff(first, append=len(offsets)))
    return places


def _copy(
    target: memoryview, to: Offsets, source: memoryview, starts: Offsets, sizes: Sizes
) -> None:
    first, lengths = _runs(sizes.astype(np.int64), to, starts)
    runs = zip(to[first].tolist(), starts[first].tolist(), lengths.tolist(), strict=True)
    for target_at, source_at, length in runs:
        target[target_at : target_at + length] = source[source_at : source_at + length]


@contextlib.contextmanager
def bounce_buffer(length: int) -> Iterator[memoryview]:
    """Aligned zeros. They are zeroed again after use, since no clear can reach the freed heap."""
    buffer = np.zeros(length + PAGE, np.uint8)
    start = -buffer.ctypes.data % PAGE
    try:
        yield buffer[start : start + length].data
    finally:
        buffer.fill(0)


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
