"""Ranks for a whole prefix tree at once."""

import numpy as np

from kvstore.index import Index

STEP = 2**-10  # how far a block ranks below its parent


def rank_by_age(index: Index) -> float:
    """Turns ranks that are times into ranks from 0 up, with heads above tails. Returns the top."""
    parts = list(index.stretches())
    if not index.count:
        return 0.0
    rank = index.rank[: parts[-1].stop]
    oldest, newest = rank[1:].min(), rank[1:].max()
    above = np.zeros(len(rank), np.int32)
    for part in parts:
        rank[part] = (rank[part] - oldest) * (index.count / max(newest - oldest, 1)) // 1
        above[part] = index.parents(part) * index.alive(part)
    # Pointer doubling: each pass lifts the ancestors twice as far up as the one before.
    for doubling in range(32):  # a client could make a loop of parents
        if not above.any():
            break
        for part in parts:
            np.maximum.at(rank, above[part], rank[part] + STEP * 2**doubling)
        above = above[above]
    return float(rank[1:].max())
