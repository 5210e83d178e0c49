"""Which blocks count as *just stored*. They are not evicted while any others are left.

The promise is that a prompt is whole for the next three requests that store anything, wherever LRU
would keep it whole. So the last four such requests stay, with all that was used between them. In a
node that cannot hold them all, a prompt that LRU would cut anyway is left to the policy.
"""

from collections import deque
from itertools import accumulate
from operator import attrgetter

import numpy as np

from kvstore_server.eviction.requests import Request
from kvstore_server.eviction.tree import STEP
from kvstore_server.index import Index

_PROMISED = 4  # requests
_MOST = 6  # requests that stay, if they take no more than half of the tier


class JustStored:
    def __init__(self, index: Index, room_bytes: float) -> None:
        self._index, self._room_bytes = index, room_bytes
        self._storing: dict[Request, None] = {}  # oldest first
        self._latest: deque[Request] = deque(maxlen=_PROMISED)

    def note(self, request: Request, *, storing: bool) -> None:
        """The request has begun, or has put blocks."""
        if request not in self._latest:
            self._latest.append(request)
        if storing:
            self._storing.pop(request, None)
            self._storing[request] = None
            if len(self._storing) > _MOST:
                del self._storing[next(iter(self._storing))]

    def start(self) -> float:
        """The rank above which they are."""
        if len(requests := self._in_half_of(self._index.count)) >= _PROMISED:
            return _start_of(requests)
        return self._start_of_whole_prompts()

    def start_in_ram(self, share: float) -> float:
        """The same for RAM above flash, which has this share of the node's room."""
        return _start_of(self._in_half_of(self._index.count * share) or [*self._storing][-1:])

    def _in_half_of(self, blocks: float) -> list[Request]:
        requests = [*reversed(self._storing)]
        totals = accumulate(len(request.own_slots) for request in requests)
        return requests[: sum(total <= blocks / 2 for total in totals)]

    def _start_of_whole_prompts(self) -> float:
        """Plays LRU on the latest requests, to find the last block of a prompt that stays whole."""
        requests = sorted(
            {*[*self._storing][-_PROMISED:], *self._latest},
            key=attrgetter("ranked_after"),
            reverse=True,
        )
        if not requests:
            return np.inf
        index, keys, ranks, sizes = self._index, [], [], []
        # Until a request has a block here, its blocks are taken to be small, which protects more.
        known = [index.size.item(request.slots.max()) for request in requests]
        least = min(filter(None, known), default=0)
        for request, size in zip(requests, known, strict=True):
            places = request.places_in_use()
            keys.append(request.keys[places])
            ranks.append(request.top - STEP * places)
            sizes.append(np.full(len(places), size or least))
        # LRU keeps each block by its first place in this order, for as far as there is room.
        _, firsts, numbers = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        is_first = np.bincount(firsts, minlength=len(numbers))
        fits = (np.concatenate(sizes) * is_first).cumsum() <= self._room_bytes
        fits &= is_first.cumsum() <= index.max_blocks
        prompts = np.split(firsts[numbers], np.cumsum([len(each) for each in keys[:-1]], dtype=int))
        whole = [places for places in prompts if len(places) and fits[places].all()]
        if not whole:
            return np.inf
        return float(np.concatenate(ranks)[np.concatenate(whole)].min()) - STEP / 2


def _start_of(requests: list[Request]) -> float:
    return min((request.ranked_at - 1 for request in requests), default=np.inf)
