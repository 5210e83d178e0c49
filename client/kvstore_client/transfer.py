"""Moves blocks through any lane, in either direction, and hashes them on the way."""

from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64

from kvstore.arrays import Array, batches
from kvstore.views import Cursor, Views, pieces
from kvstore_client.deadline import Deadline
from kvstore_client.staging import Batch, DeviceBlocks, Subset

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
    if isinstance(blocks, DeviceBlocks):
        for run in blocks.runs(which):
            with blocks.staged(which[run]) as host:
                hashes = hash_all(host, np.arange(len(host.sizes)), move)
            yield run, hashes
        return
    sizes = blocks.sizes.take(which)
    for run in batches(sizes, PIECE_BYTES):
        views = blocks.views(which[run])
        if sizes.item(run.start) <= PIECE_BYTES:
            move(views)
            yield run, blocks.hashes(which[run])
            continue
        hasher = xxh3_64()
        for piece in pieces(views, PIECE_BYTES):
            move(piece)
            for view in piece:
                hasher.update(view)
        yield run, np.array([hasher.intdigest()], "<u8")


def hash_all(blocks: Batch, which: Array, move: Move) -> Array:
    return np.concatenate([hashes for _, hashes in move_and_hash(blocks, which, move)])
