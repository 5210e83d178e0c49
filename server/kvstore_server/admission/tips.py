"""Tells a conversation that grows from a new one that only shares its system prompt."""

import numpy as np

from kvstore.arrays import Array
from kvstore_server.index import Index

_MANY = 2


class Tips:
    """A conversation grows at its tip, or one block short of it if its last block was partial.

    Counts the blocks that were stored below each block, up to two.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._below = np.zeros(index.max_blocks + 1, np.uint8)

    def is_tip(self, slot: int) -> bool:
        return slot != 0 and self._below.item(slot) < _MANY

    def are_tips(self, slots: Array) -> Array:
        tips: Array = (slots != 0) & (self._below.take(slots) < _MANY)
        return tips

    def added(self, slots: Array) -> None:
        """These new blocks came in one put, in prefix order."""
        if not len(slots):
            return
        self._below[slots] = _MANY
        self._below[slots[-2:]] = (1, 0)[-len(slots[-2:]) :]
        parent = self._index.parent(slots.item(0))
        self._below[parent] = min(self._below.item(parent) + len(slots), _MANY)
