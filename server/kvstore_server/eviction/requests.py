"""Remembers the latest requests, so that later calls can be traced to them.

An engine makes many calls for one prompt. It matches, perhaps again while the request waits, then
reads, and then puts a few blocks at a time. Only the first call shows the whole prompt in order.
So that order is kept here, which also serves keys that name no parent.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from kvstore.arrays import Fingerprints, Mask, Positions
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.history import Stretch
from kvstore_server.eviction.kinds import Traits
from kvstore_server.index import Slots

_MAX_REQUESTS, _MAX_KEYS = 1024, 1 << 16  # that are remembered
_TABLE = 1 << 18  # entries


@dataclass(eq=False, slots=True)
class Request:
    keys: Fingerprints  # in the prompt's order
    slots: Slots  # 0 until a block is stored. It may have been evicted since.
    matched: bool = False  # it began with a match
    ours: Mask | None = None  # in a cluster, the keys that belong on this node
    waiting: bool = False  # it lacks blocks, and has stored none yet
    number: int = 0
    ranked_at: int = 0  # the clock when all of it was last ranked
    top: float = 0.0  # the rank that its first block got then
    ranked_after: int = 0  # how many blocks had been ranked by then
    # For the default policy:
    stretches: list[Stretch] = field(default_factory=list)
    traits: Traits = field(init=False)  # of its last stretch
    putting: bool = False  # it has begun to put its blocks

    @property
    def own_slots(self) -> Slots:
        return self.slots if self.ours is None else self.slots[self.ours]

    def places_in_use(self) -> Positions:
        """Where it has blocks on this node, or is about to."""
        coming = self.putting if self.ours is None else self.putting & self.ours
        return np.flatnonzero((self.slots != 0) | coming)

    def locate(self, keys: Fingerprints, last: int) -> slice | Positions | None:
        """Where these keys are, if all are here. The last of them is known to be at `last`."""
        run = slice(max(last + 1 - len(keys), 0), last + 1)
        if self.keys[run].tobytes() == keys.tobytes():
            return run
        order = self.keys.argsort()
        positions = order.take(self.keys.searchsorted(keys, sorter=order), mode="clip")
        return positions if (self.keys.take(positions) == keys).all() else None


class RecentRequests:
    def __init__(self) -> None:
        self._requests: OrderedDict[int, Request] = OrderedDict()  # by number, oldest first
        self._last_number = self._keys = 0
        # Leads from a key to number * MAX_KEYS + position, unless a later key has taken the entry.
        self._table = np.zeros(_TABLE, np.int64)

    def add(self, request: Request) -> None:
        self._last_number = request.number = self._last_number + 1
        self._requests[request.number] = request
        self._enter(request, 0)

    def extend(self, request: Request, keys: Fingerprints, slots: Slots) -> None:
        """Adds keys to a request's end. It may have up to MAX_KEYS in all."""
        start = len(request.keys)
        request.keys = np.concatenate((request.keys, keys))
        request.slots = np.concatenate((request.slots, slots))
        if request.ours is not None:
            request.ours = np.concatenate((request.ours, np.ones(len(keys), bool)))
        self._requests.move_to_end(request.number)
        self._enter(request, start)

    def find_last(self, keys: Fingerprints, parent: int = 0) -> tuple[Request | None, int]:
        """Like `find` for a batch's last key. If it has lost its entry, those before it lead on."""
        before = keys[:-5:-1].tolist()
        for back, key in (*enumerate(before), (len(keys), parent)):
            if request := self._requests.get((entry := self._table.item(key % _TABLE)) // MAX_KEYS):
                last = entry % MAX_KEYS + back
                if last < len(request.keys) and request.keys.item(last) == before[0]:
                    return request, last
        return None, 0

    def find(self, key: int) -> tuple[Request | None, int]:
        """The latest request that has this key, and the key's position in it."""
        number, position = divmod(self._table.item(key % _TABLE), MAX_KEYS)
        request = self._requests.get(number)
        return (request, position) if request and request.keys.item(position) == key else (None, 0)

    def _enter(self, request: Request, start: int) -> None:
        keys, first = request.keys[start:], request.number * MAX_KEYS + start
        self._table[keys.view(np.int64) & (_TABLE - 1)] = np.arange(first, first + len(keys))
        self._keys += len(keys)
        while self._keys > _MAX_KEYS or len(self._requests) > _MAX_REQUESTS:
            self._keys -= len(self._requests.popitem(last=False)[1].keys)
