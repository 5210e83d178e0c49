"""Tells a conversation that grows from a new one that only shares its system prompt."""

import numpy as np

from kvstore.arrays import Mask
from kvstore_server.index import Index, Slots

_MANY = 2


class ConversationEnds:
    """Knows which blocks end a stored conversation. The contract calls such a block a `tip`.

    A conversation grows from its last block, or from the one before if the last was partial. So
    this counts each block's stored descendants, up to two, and a block with fewer is an end. A
    shared system prompt has many, so a put below it starts a new conversation.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._descendants = np.zeros(index.max_blocks + 1, np.uint8)

    def is_end(self, slot: int) -> bool:
        return slot != 0 and self._descendants.item(slot) < _MANY

    def are_ends(self, slots: Slots) -> Mask:
        ends: Mask = (slots != 0) & (self._descendants.take(slots) < _MANY)
        return ends

    def added(self, slots: Slots) -> None:
        """These new blocks came in one put, in prefix order."""
        if not len(slots):
            return
        self._descendants[slots] = _MANY
        last_two = slots[-2:]
        self._descendants[last_two] = (1, 0)[-len(last_two) :]
        parent = self._index.parent(slots.item(0))
        self._descendants[parent] = min(self._descendants.item(parent) + len(slots), _MANY)
