"""Moves blocks through any lane, in either direction, and hashes them on the way."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from kvstore.arrays import Hashes, Positions, batches
from kvstore.views import Cursor, Views, pieces
from kvstore_client.buffers.staging import Batch, Staged, Subset
from kvstore_client.deadline import Deadline

# Each piece is hashed right after its move, while it is still in the CPU's cache.
PIECE_BYTES = 1 << 20

Move = Callable[[Views], object]  # sends the views, or fills them


def copy_from(memory: Views, deadline: Deadline) -> Move:
    source = Cursor(memory)

    def copy(views: Views) -> None:
        deadline.check()
        source.read_into(views)

    return copy


def move_and_hash(blocks: Batch, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
    """Yields each run of `which` that has been moved, with its hashes."""
    while isinstance(blocks, Subset):
        which, blocks = blocks.positions.take(which), blocks.whole
    if isinstance(blocks, Staged):
        yield from blocks.transfer(which, partial(_move_stage, move))
        return
    sizes = blocks.sizes.take(which)
    for run in batches(sizes, PIECE_BYTES):
        views = blocks.views(which[run])
        if sizes.item(run.start) <= PIECE_BYTES:
            move(views)
            yield run, blocks.hashes(which[run])
            continue
        yield run, np.array([_move_large(views, move)], "<u8")


def hash_all(blocks: Batch, which: Positions, move: Move) -> Hashes:
    return np.concatenate([hashes for _, hashes in move_and_hash(blocks, which, move)])


def _move_large(block: Views, move: Move) -> int:
    """Moves one block piece by piece, and returns its hash."""
    hasher = xxh3_64()
    for piece in pieces(block, PIECE_BYTES):
        move(piece)
        for view in piece:
            hasher.update(view)
    return hasher.intdigest()


def _move_stage(move: Move, stage: memoryview, sizes: list[int]) -> Hashes:
    """Moves a stage's blocks, which lie back to back, and returns their hashes."""
    bounds, hashes, moved = [0, *accumulate(sizes)], [], 0
    for start, stop in pairwise(bounds):
        if stop - start > PIECE_BYTES:
            hashes.append(_move_large([stage[start:stop]], move))
            continue
        if stop > moved:  # this block, and as many of the next as fit in a piece
            moved = bounds[bisect_right(bounds, start + PIECE_BYTES) - 1]
            move([stage[start:moved]])
        hashes.append(xxh3_64_intdigest(stage[start:stop]))
    return np.array(hashes, "<u8")
