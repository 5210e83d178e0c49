"""Bytes move in pieces, and each move looks at the deadline. So no step of a call is long."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from kvstore.arrays import Hashes
from kvstore.views import Views, pieces

# Each piece is hashed right after its move, while it is still in the CPU's cache.
PIECE_BYTES = 1 << 20

Move = Callable[[Views], object]  # sends the views, or fills them


def move_large(block: Views, move: Move) -> int:
    """Moves one block piece by piece, and returns its hash."""
    hasher = xxh3_64()
    for piece in pieces(block, PIECE_BYTES):
        move(piece)
        for view in piece:
            hasher.update(view)
    return hasher.intdigest()


def move_stage(move: Move, stage: memoryview, sizes: list[int]) -> Hashes:
    """Moves a stage's blocks, which lie back to back, and returns their hashes."""
    bounds, hashes, moved = [0, *accumulate(sizes)], [], 0
    for start, stop in pairwise(bounds):
        if stop - start > PIECE_BYTES:
            hashes.append(move_large([stage[start:stop]], move))
            continue
        if stop > moved:  # this block, and as many of the next as fit in a piece
            moved = bounds[bisect_right(bounds, start + PIECE_BYTES) - 1]
            move([stage[start:moved]])
        hashes.append(xxh3_64_intdigest(stage[start:stop]))
    return np.array(hashes, "<u8")
