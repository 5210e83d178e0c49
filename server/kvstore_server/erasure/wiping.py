"""Zeroes each byte of the arena that is no block's: evicted and moved blocks leave theirs."""

import asyncio
from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Array, batches
from kvstore_server.ram import Ram

_WINDOWS = 32  # one at a time is kept from puts
_STEP_BYTES = 8 << 20  # between two turns of the loop
_LEAST_BYTES = 2 << 10  # a smaller extent takes as long as this


async def wipe_free_space(ram: Ram) -> None:
    step = -(-ram.space.size // _WINDOWS)
    for start in range(0, ram.space.size, step):
        holes = ram.reserve_holes(start, start + step)
        try:
            for offsets, lengths in _steps(holes.offsets, holes.lengths):
                ram.zero(offsets, lengths)
                await asyncio.sleep(0)
        finally:
            ram.cancel(holes)
        await asyncio.sleep(0)


def _steps(offsets: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    for run in batches(lengths.clip(min=_LEAST_BYTES), _STEP_BYTES):
        for done in range(0, int(lengths[run].max()), _STEP_BYTES):  # a long hole runs alone
            yield offsets[run] + done, np.minimum(lengths[run] - done, _STEP_BYTES)
