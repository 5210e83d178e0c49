"""What this client knows of whether a put grows a conversation that the store holds.

A node sees that for itself if it holds the parent. It cannot for named keys, which have none, or
when the parent is on another node.
"""

from collections import OrderedDict

from kvstore import Keys

_REMEMBERED = 16_384


class Conversations:
    def __init__(self) -> None:
        self._next_keys: OrderedDict[bytes, None] = OrderedDict()

    def matched(self, keys: Keys, count: int) -> None:
        """The first `count` keys are held, and end at a conversation's tip."""
        if count < len(keys):
            self._next_keys[keys[count]] = None
            if len(self._next_keys) > _REMEMBERED:
                self._next_keys.popitem(last=False)

    def continues(self, keys: Keys) -> bool:
        return len(keys) > 0 and keys[0] in self._next_keys
