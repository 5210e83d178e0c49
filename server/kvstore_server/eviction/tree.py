"""What the policies share about the prefix tree: a block is useless without its ancestors."""

import numpy as np

from kvstore.keys import own_routes
from kvstore_server.index import Index, Slots

STEP = 2**-16  # how far a block ranks below its parent
_LONGEST_WALK = 1024
_STEPS_PER_CALL = 16


class AncestorLifter:
    """Keeps a chain's head ranked above its tail, when a request has only the tail.

    Raising the tail alone would have the head evicted first, which makes the tail useless. So the
    ancestors are lifted too. Each step up takes a lookup, so each call earns only a few steps.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._steps_left = 4 * _LONGEST_WALK

    def lift(self, slot: int, rank: float) -> None:
        """Ranks this block's ancestors above `rank`, which is to be its own."""
        self._steps_left = min(self._steps_left + _STEPS_PER_CALL, 4 * _LONGEST_WALK)
        if self._steps_left < _LONGEST_WALK:
            return
        index = self._index
        # The walk is bounded, since a client could send parents that form a loop.
        for _ in range(_LONGEST_WALK):
            if not (slot := index.parent(slot)) or index.rank.item(slot) > rank:
                break
            index.rank[slot] = rank = rank + STEP
            self._steps_left -= 1


def rank_below_parents(index: Index, slots: Slots, top: float) -> None:
    """Ranks blocks that come in no order: down from `top` by depth, or else below their parents."""
    index.rank[slots], index.kind[slots] = top - STEP * index.depth[slots], 0
    parents = index.parents(slots)
    index.rank[slots[parents != 0]] = index.rank[parents[parents != 0]] - STEP


def rank_by_age(index: Index) -> float:
    """Turns ranks that are times into ranks from 0 up, with heads above tails. Returns the top."""
    parts = list(index.slices())
    if not index.count:
        return 0.0
    rank = index.rank[: parts[-1].stop]
    oldest, newest = rank[1:].min(), rank[1:].max()
    ancestor = np.zeros(len(rank), np.int32)
    for part in parts:
        rank[part] = (rank[part] - oldest) * (index.count / max(newest - oldest, 1)) // 1
        ancestor[part] = index.parents(part) * index.alive(part)
    # Pointer doubling: each pass lifts the ancestors twice as far up as the one before.
    for doubling in range(32):  # bounded, since parents could form a loop
        if not ancestor.any():
            break
        for part in parts:
            np.maximum.at(rank, ancestor[part], rank[part] + STEP * 2**doubling)
        ancestor = ancestor[ancestor]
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
        parents, lineage = index.parents(slots), index.lineage(slots)
        lost = (parents == 0) & (lineage["parent"] != 0)
        if not alone:
            lost &= lineage["route"] != own_routes(index.digests(slots))
        orphaned += int(sizes[lost].sum())
        slots, sizes = parents[parents != 0], sizes[parents != 0]
    return orphaned / whole if whole else 0.0
