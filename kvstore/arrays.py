"""A batch is a set of NumPy arrays, each with one entry for each block.

This file names the kinds of array that both sides use, and has the operations that many files need.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # of any kind; prefer a name below
Mask = NDArray[np.bool_]  # yes or no for each block
Positions = NDArray[np.signedinteger[Any]]  # indices into a batch
Sizes = NDArray[np.signedinteger[Any]]  # in bytes
Offsets = NDArray[np.signedinteger[Any]]  # in bytes, from the start of a buffer, arena or file
Seconds = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]  # raw memory
Digests = NDArray[np.uint64]  # keys without their lineage: a row of two halves for each
Fingerprints = NDArray[np.uint64]  # digests folded to 64 bits; see `keys.fingerprints`
Hashes = NDArray[np.uint64]  # of blocks' bytes
Checksums = NDArray[np.uint64]  # hashes bound to their keys; see `checksums.bind`
Births = NDArray[np.integer[Any]]  # when blocks were first stored, in seconds since 1970
Lineage = NDArray[np.void]  # records of `keys.LINEAGE`
CacheTags = NDArray[np.uint16]  # see caches.py
Origins = NDArray[np.void]  # records of `protocol.ORIGIN`


def round_up(value: Any, unit: int) -> Any:
    return -(-value // unit) * unit


def starts_of(sizes: Sizes) -> Offsets:
    """Where each item starts when all lie back to back."""
    starts: Offsets = sizes.cumsum() - sizes
    return starts


def total(sizes: Sizes) -> int:
    # NumPy takes a microsecond to start a sum, which a single small get would feel.
    return sum(sizes.tolist()) if len(sizes) < 32 else int(sizes.sum())


def leading(values: Array) -> int:
    """How many items come before the first that is zero or False. None may be negative."""
    return len(values) if values.all() else int(values.argmin())


def among(values: Array, ordered: Array) -> Mask:
    """Like `np.isin` for a sorted second array, and much quicker to start."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: Mask = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found


def distinct(values: Array) -> Array:
    """Like `np.unique`, and many times quicker for thousands of integers."""
    values = np.sort(values)
    return values[run_starts(values[1:] == values[:-1])] if len(values) > 1 else values


def batches(sizes: Sizes, limit: int) -> Iterator[slice]:
    """Cuts items into runs of at most `limit` in total. A larger item gets a run to itself."""
    if total(sizes) <= limit:
        if len(sizes):
            yield slice(0, len(sizes))
        return
    ends = sizes.cumsum(dtype=np.int64)
    start = done = 0
    while start < len(ends):
        stop = max(int(ends.searchsorted(done + limit, "right")), start + 1)
        yield slice(start, stop)
        start, done = stop, int(ends[stop - 1])


def run_starts(continues: Mask) -> Positions:
    """Where each run of items starts. `continues[n]` says that item n + 1 is in item n's run."""
    return np.concatenate(([True], ~continues)).nonzero()[0]


def joined(offsets: Offsets, sizes: Sizes) -> list[tuple[int, int]]:
    """The start and end of each extent, with neighbours joined."""
    ends = offsets + sizes
    breaks = (offsets[1:] != ends[:-1]).nonzero()[0]
    if not len(breaks):
        return [(offsets.item(0), ends.item(-1))] if len(offsets) else []
    starts = [offsets.item(0), *offsets[breaks + 1].tolist()]
    return list(zip(starts, [*ends[breaks].tolist(), ends.item(-1)], strict=True))


def spans(memory: memoryview, offsets: Offsets, sizes: Sizes) -> list[memoryview]:
    """Views of these extents of the memory, with neighbours joined."""
    return [memory[start:end] for start, end in joined(offsets, sizes)]
