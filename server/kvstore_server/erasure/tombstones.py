"""Recent deletes, so that a copy that was on its way from another node cannot undo one."""

import numpy as np

from kvstore.arrays import Array
from kvstore.keys import fingerprints
from kvstore.protocol import COPY_S

LIFE_S = 3 * COPY_S  # the copy's own time, and that of a delete that reaches its source last
_ENTRIES = 1 << 18
_ANY = 0  # stands for several keys that share an entry


class Tombstones:
    """Fixed in size. When crowded it also covers keys that were not deleted, and never fewer."""

    def __init__(self) -> None:
        self._prints = np.zeros(_ENTRIES, np.uint64)
        self._ends = np.zeros(_ENTRIES, np.float64)

    def add(self, digests: Array, now: float) -> None:
        prints, entries = _entries(digests)
        taken = (self._ends[entries] > now) & (self._prints[entries] != prints)
        self._prints[entries] = prints
        self._prints[entries[taken | (self._prints[entries] != prints)]] = _ANY
        self._ends[entries] = now + LIFE_S

    def cover(self, digests: Array, now: float) -> Array:
        prints, entries = _entries(digests)
        found = self._prints[entries]
        covered: Array = (self._ends[entries] > now) & ((found == prints) | (found == _ANY))
        return covered


def _entries(digests: Array) -> tuple[Array, Array]:
    prints = fingerprints(digests)
    return prints, (prints % np.uint64(_ENTRIES)).astype(np.intp)
