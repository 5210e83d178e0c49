"""Moves blocks through any lane, in either direction, and hashes them on the way."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from xxhash import xxh3_64

from kvstore.arrays import Array, batches
from kvstore.checksums import hash_each
from kvstore.views import Cursor, Views, pieces
from kvstore_client.deadline import Deadline
from kvstore_client.staging import Batch, Staged, Subset

# Each piece is hashed right after its move, while it is still in the CPU's cache.
PIECE_BYTES = 1 << 20

Move = Callable[[Views], object]  # sends the views, or fills them


def copy_from(memory: Views, deadline: Deadline) -> Move:
    source = Cursor(memory)

    def copy(views: Views) -> None:
        deadline.check()
        source.read_into(views)

    return copy


def move_and_hash(blocks: Batch, which: Array, move: Move) -> Iterator[tuple[slice, Array]]:
    """Yields each run of `which` that has been moved, with its hashes."""
    while isinstance(blocks, Subset):
        which, blocks = blocks.positions.take(which), blocks.whole
    if isinstance(blocks, Staged):
        yield from blocks.transfer(which, partial(_carry, move))
        return
    sizes = blocks.sizes.take(which)
    for run in batches(sizes, PIECE_BYTES):
        views = blocks.views(which[run])
        if sizes.item(run.start) <= PIECE_BYTES:
            move(views)
            yield run, blocks.hashes(which[run])
            continue
        yield run, _move_large(views, move)


def hash_all(blocks: Batch, which: Array, move: Move) -> Array:
    return np.concatenate([hashes for _, hashes in move_and_hash(blocks, which, move)])


def _move_large(block: Views, move: Move) -> Array:
    """Moves one block piece by piece, and returns its hash."""
    hasher = xxh3_64()
    for piece in pieces(block, PIECE_BYTES):
        move(piece)
        for view in piece:
            hasher.update(view)
    return np.array([hasher.intdigest()], "<u8")


def _carry(move: Move, stage: Array, sizes: Array) -> Array:
    """Moves a stage's blocks, which lie back to back, and returns their hashes."""
    memory, bounds, hashes = stage.data, [0, *accumulate(sizes.tolist())], []
    for run in batches(sizes, PIECE_BYTES):
        piece = memory[bounds[run.start] : bounds[run.stop]]
        if len(piece) > PIECE_BYTES:
            hashes.append(_move_large([piece], move))
        else:
            move([piece])
            blocks = pairwise(bounds[run.start : run.stop + 1])
            hashes.append(hash_each([memory[start:stop] for start, stop in blocks]))
    return np.concatenate(hashes)
