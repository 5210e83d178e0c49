"""What the policies share about the prefix tree: a block is useless without its ancestors."""

import numpy as np

from kvstore.namespace import run_start
from kvstore_server.index import Index

STEP = 2**-10  # how far a block ranks below its parent
_LONGEST_WALK = 1024
_STEPS_A_CALL = 16


class Chains:
    """Keeps a call that starts inside a chain from leaving the head below the tail."""

    def __init__(self, index: Index, step: float) -> None:
        self._index, self._step = index, step
        self._allowance = 4 * _LONGEST_WALK  # steps; each takes a lookup

    def ceiling(self, slot: int, wanted: float, slack: float, *, new: bool) -> float:
        """The highest rank for a block. Ancestors over `slack` below `wanted` are lifted first."""
        index = self._index
        self._allowance = min(self._allowance + _STEPS_A_CALL, 4 * _LONGEST_WALK)
        if not slot or not (above := index.parent(slot)):
            return wanted
        rank: float = index.rank.item(above)
        if rank >= wanted - slack:
            return rank - self._step
        if self._allowance < _LONGEST_WALK:
            return rank - self._step if new else wanted
        stale: list[int] = []
        # A client could make a loop of parents.
        while above and index.rank.item(above) < wanted - slack and len(stale) < _LONGEST_WALK:
            stale.append(above)
            above = index.parent(above)
        self._allowance -= len(stale)
        if above:
            wanted = min(wanted, index.rank.item(above) - self._step * (len(stale) + 1))
        lifted = wanted + self._step * np.arange(1, len(stale) + 1)
        index.rank[stale] = np.maximum(index.rank[stale], lifted)
        return wanted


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


def orphaned_share(
    index: Index, samples: int = 256, reach: int = 128, alone: bool = False
) -> float:
    """The share of bytes that have lost one of their `reach` nearest ancestors, from a sample.

    A parent on another route may be on another node, so it counts as lost only if `alone`.
    """
    slots = index.sample(samples)
    sizes = index.size[slots].astype(np.int64)
    whole, orphaned = int(sizes.sum()), 0
    for _ in range(reach):
        if not len(slots):
            break
        parents = index.parents(slots)
        depth = index.depth[slots]
        lost = (parents == 0) & (depth != (0 if alone else run_start(depth)))
        orphaned += int(sizes[lost].sum())
        slots, sizes = parents[parents != 0], sizes[parents != 0]
    return orphaned / whole if whole else 0.0
