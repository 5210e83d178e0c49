"""Least recently used, with each prompt evicted from its end. The default policy builds on it.

The clock counts requests. A block's *rank* is the clock at its last use, less a tiny step for each
block before it in its prompt, since it is useless without those.

Each call either begins a request or belongs to a recent one (requests.py). A later call ranks its
request again, head first, so it makes no difference how a prompt's puts are cut up or ordered.
"""

import numpy as np

from kvstore.arrays import Digests, Fingerprints, Mask, Positions
from kvstore.keys import fingerprints
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.requests import RecentRequests, Request
from kvstore_server.eviction.tree import STEP, AncestorLifter, rank_below_parents, rank_by_age
from kvstore_server.index import Index, Ranks, Slots

_DESCENT = np.arange(MAX_KEYS) * STEP
# Ranking has a fixed cost, which would slow a small get. So small reads are ranked in batches.
_SMALL_READ, _MAX_DEFERRED = 8, 256  # blocks
_STILL_FRESH = 1 / 64  # of the blocks, that may have been used since a request that is still fresh


class Lru:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._requests = RecentRequests()
        self._ancestors = AncestorLifter(index)
        self._clock = self._blocks_ranked = 0
        self._added_after = 0  # how many blocks had been ranked when the latest were added
        self._deferred: list[int] = []  # the slots of small reads that are yet to be ranked

    def matched(self, digests: Digests, slots: Slots, ours: Mask | None = None) -> None:
        self.settle()
        if not len(slots):
            return
        keys = fingerprints(digests)
        request, last = self._requests.find_last(keys)
        if request and last + 1 == len(request.keys) == len(keys):  # the same prompt again
            if self._is_fresh(request):
                request.matched = True
                return
            if request.matched and request.waiting:  # it is still waiting for its turn
                request.slots = slots.copy()
                self._rank(request)
                return
        self._begin(Request(keys, slots.copy(), matched=True, ours=ours))

    def offered(self, digests: Digests, slots: Slots, parent: int = 0) -> None:
        self.settle()
        if len(slots):
            self._put(fingerprints(digests), slots, parent)

    def added(self, slots: Slots) -> None:
        if len(slots):
            parent = self._index.parent_fingerprint(slots.item(0))
            request, where = self._put(self._index.fingerprint.take(slots), slots, parent, new=True)
            request.waiting, self._added_after = False, self._blocks_ranked
            self._stored(request, where)

    def read(self, slots: Slots) -> None:
        if len(slots) > _SMALL_READ:
            self.settle()
            self._read(slots)
        else:
            self._deferred += slots.tolist()
            if len(self._deferred) >= _MAX_DEFERRED:
                self.settle()

    def prefetched(self, slots: Slots) -> None:
        self.settle()
        if len(slots):
            self._read(slots)

    def returned(self, slots: Slots) -> None:
        rank_below_parents(self._index, slots, self._clock)

    def settle(self) -> None:
        if self._deferred:
            slots = np.array(list(dict.fromkeys(self._deferred)), np.intp)
            self._deferred = []
            self._read(slots)

    def recovered(self) -> None:
        self._clock = int(rank_by_age(self._index)) + 1

    def priority(self, slots: Slots) -> Ranks:
        return self._index.rank[slots]

    def ram_priority(self, slots: Slots) -> Ranks:
        return self.priority(slots)

    def _read(self, slots: Slots) -> None:
        keys = self._index.fingerprint.take(slots)
        request, last = self._requests.find_last(keys)
        if not request or not (request.matched or self._is_fresh(request)):
            self._begin(Request(keys, slots.copy()))
        elif request.locate(keys, last) is None:  # the small reads of several requests
            self._rank(Request(keys, slots))
            self._rank(request)
        elif not self._is_fresh(request):
            # On the tick of a later request, its tail would rank below the blocks of that one.
            self._clock += request.ranked_at != self._clock
            self._rank(request)

    def _put(
        self, keys: Fingerprints, slots: Slots, parent: int, *, new: bool = False
    ) -> tuple[Request, slice | Positions]:
        """Finds the request that these keys are of, and where in it, and ranks it."""
        request, last = self._requests.find_last(keys, parent)
        if (
            request
            and (new or request.matched or request.waiting or self._is_fresh(request))
            and (where := request.locate(keys, last)) is not None
        ):
            request.slots[where] = slots
            if new or request.ranked_at != self._clock:
                self._rank(request)
            return request, where
        request, last = self._requests.find(parent)
        if request and last + 1 == len(request.keys) <= MAX_KEYS - len(keys):
            self._extend(request, keys, slots, new=new)
            return request, slice(last + 1, None)
        self._begin(request := Request(keys, slots.copy()), new=new)
        return request, slice(0, None)

    def _begin(self, request: Request, *, new: bool = False) -> None:
        """A new request. If `new`, its blocks have only just been added."""
        self._clock += 1
        slots = request.own_slots
        request.waiting = len(slots) > 0 and not slots.item(-1)
        self._requests.add(request)
        self._rank(request)

    def _extend(self, request: Request, keys: Fingerprints, slots: Slots, *, new: bool) -> None:
        """A put goes on from the request's last key."""
        self._requests.extend(request, keys, slots)
        self._rank(request)

    def _stored(self, request: Request, where: slice | Positions) -> None:
        """These blocks of the request have been added and ranked."""

    def _is_fresh(self, request: Request) -> bool:
        """Whether ranking it again would make next to no difference."""
        since = max(self._added_after, self._blocks_ranked - self._index.count * _STILL_FRESH)
        return request.ranked_after >= since

    def _rank(self, request: Request) -> None:
        index, slots = self._index, request.slots
        if request.ranked_at:  # since when some may have been evicted
            slots *= index.fingerprint.take(slots) == request.keys
        top = float(self._clock)
        if (first := slots.item(0)) and (depth := index.depth.item(first)):
            self._ancestors.lift(first, top := top - depth * STEP)
        index.rank[slots] = top - _DESCENT[: len(slots)]
        self._blocks_ranked += len(slots)
        request.ranked_at, request.ranked_after, request.top = self._clock, self._blocks_ranked, top
