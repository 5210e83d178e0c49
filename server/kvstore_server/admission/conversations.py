"""Tells a conversation that grows from a new one that only shares its system prompt."""

import numpy as np

from kvstore.arrays import Digests, Mask
from kvstore.protocol import MAX_CONTINUING_KEYS
from kvstore_server.index import Index, Slots, sparse_column

# A block's byte is _MANY if it has two descendants or more. Otherwise it is an end, and has _ONE if
# it has one, plus a mark of the key that followed it in the last match, or 0 before any.
_MANY, _ONE, _MARKS = 255, 128, 126
_EXPECTED_KEYS = 1 << 16
_NEWEST_KEYS = 2048


class ConversationEnds:
    """Knows which blocks end a stored conversation. The contract calls such a block a `tip`.

    A conversation grows from its last block, or from the one before if the last was partial. So
    this counts each block's stored descendants, up to two, and a block with fewer is an end. A
    shared system prompt has many, so a put below it starts a new conversation.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._descendants = sparse_column(index.max_blocks + 1, np.uint8)

    def is_end(self, slot: int) -> bool:
        return slot != 0 and self._descendants.item(slot) < _MANY

    def are_ends(self, slots: Slots) -> Mask:
        ends: Mask = (slots != 0) & (self._descendants.take(slots) < _MANY)
        return ends

    def followed(self, end: int, next_key: Digests) -> None:
        """A match has stopped at this end. If another went on differently, it is a shared prefix.

        Puts cannot show that for named keys, which have no parent.
        """
        byte, mark = self._descendants.item(end), next_key.item(0) % _MARKS + 1
        self._descendants[end] = byte | mark if byte % _ONE in (0, mark) else _MANY

    def added(self, slots: Slots) -> None:
        """These new blocks came in one put, in prefix order."""
        if not len(slots):
            return
        self._descendants[slots] = _MANY
        last_two = slots[-2:]
        self._descendants[last_two] = (_ONE, 0)[-len(last_two) :]
        parent = self._index.parent(slots.item(0))
        self._descendants[parent] = min(self._descendants.item(parent) + _ONE * len(slots), _MANY)


class ExpectedKeys:
    """The keys that recent matches missed just after a conversation's end.

    Their put grows that conversation. It may come from another client, and the node may not see
    its parent: a named key has none, and a chain's may be on another node.
    """

    def __init__(self) -> None:
        self._ring = np.zeros(_EXPECTED_KEYS, np.uint32)  # 32 bits of each key
        self._next = self._filled = 0

    def add(self, digests: Digests) -> None:
        lows = digests[:MAX_CONTINUING_KEYS, 0]
        start = self._next if self._next + len(lows) <= _EXPECTED_KEYS else 0
        self._next = start + len(lows)
        self._ring[start : self._next] = lows
        self._filled = max(self._filled, self._next)

    def has(self, key: Digests, *, newest_only: bool) -> bool:
        """To search them all takes about 20 microseconds."""
        newest = slice(max(self._next - _NEWEST_KEYS, 0), self._next)
        lows = self._ring[newest] if newest_only else self._ring[: self._filled]
        return len(lows) > 0 and bool(np.count_nonzero(lows == key.item(0) % 2**32))
