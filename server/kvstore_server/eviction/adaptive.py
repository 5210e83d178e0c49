"""The default policy: a window of recent blocks stays, and outside it the least valuable go.

LRU gives every block the same time. But a system prompt comes back in seconds, a conversation in
minutes, and a one-off prompt never. So this policy works in four steps:

1. It cuts each request into *stretches* of blocks with the same past (history.py), and gives each a
   *kind*, such as "the third turn of a conversation that pauses briefly" (kinds.py).
2. It learns the *hit density* of each kind at each age (reuse.py). The lowest is evicted first.
3. The newest blocks are exempt, and go last, in LRU's order. This *window* always has what was just
   stored, since an agent's next step or a hand-over to another engine will read it.
4. It runs LRU in its shadow (shadow.py). While it falls behind, the window is the whole node,
   which is LRU.

No past traffic foretells a *scan*, a long run of one-off prompts. So during one, hot blocks stay.
"""

from math import ceil

import numpy as np

from kvstore.arrays import Fingerprints, Mask, Positions, leading
from kvstore_server.eviction.history import RING, History, Stretch
from kvstore_server.eviction.kinds import FRESH, MAX_KINDS, Traits, kind_of
from kvstore_server.eviction.lru import Lru
from kvstore_server.eviction.requests import Request
from kvstore_server.eviction.reuse import ReuseModel
from kvstore_server.eviction.shadow import ShadowLru
from kvstore_server.eviction.tree import rank_below_parents
from kvstore_server.eviction.window import JustStored
from kvstore_server.index import Index, Ranks, Slots

_NEWEST = 1 / 32  # of the node, which is in the window however many requests it comes to
# A scan has at least so many requests, and its blocks come to between these shares of the node.
# Beyond that, it is taken as the new traffic.
_SCAN_REQUESTS, _SHORTEST_SCAN, _LONGEST_SCAN = 8, 1 / 8, 8
_PREFETCH_AGE = 1024  # requests, for which a prefetched block waits in RAM to be read
# Any other block's priority is at most 2: its hit density, and 1 more if it is hot.
_WINDOW_PRIORITY, _PREFETCH_PRIORITY = 4, 8

_PREFETCHED = np.uint16(MAX_KINDS)  # a flag in the index's `kind` column, above the kind's number
_NUMBER = np.uint16(MAX_KINDS - 1)


class Adaptive(Lru):
    def __init__(self, index: Index, ram_bytes: int = 0, flash_bytes: int = 0) -> None:
        """Without `ram_bytes`, only the index limits how many blocks the node has room for."""
        super().__init__(index)
        self._ram_share = ram_bytes / flash_bytes if flash_bytes else 0.0
        self._history = History()
        self._model = ReuseModel(self._history)
        self._shadow = ShadowLru(self._history)
        self._just_stored = JustStored(index, flash_bytes or ram_bytes or np.inf)
        self._newest_rank = 0.0  # what `_newest_start` last gave
        self._newest_due = 0  # it samples again once so many blocks have been ranked
        self._one_off_requests = self._one_off_blocks = 0  # in a row
        self._prefetching = False

    def prefetched(self, slots: Slots) -> None:
        super().prefetched(slots)
        if self._ram_share:
            self._prefetching = True
            self._index.kind[slots] |= _PREFETCHED

    def returned(self, slots: Slots) -> None:
        """They count as middle-aged, so that they do not push out what was just stored."""
        index = self._index
        index.rank[slots] = np.inf
        others = (ranks := index.rank[index.sample(256)])[ranks < np.inf]
        rank_below_parents(index, slots, ceil(np.median(others)) if len(others) else self._clock)

    def recovered(self) -> None:
        super().recovered()
        self._model.start_at(self._clock)

    def priority(self, slots: Slots) -> Ranks:
        if not self._shadow.lets_the_policy_choose(self._index.count):
            return self._priority(slots, -np.inf)
        return self._priority(slots, min(self._newest_start(), self._just_stored.start()))

    def ram_priority(self, slots: Slots) -> Ranks:
        if not self._ram_share:
            return self.priority(slots)
        # What leaves RAM is still on flash, so RAM is free to choose.
        priority = self._priority(slots, self._just_stored.start_in_ram(self._ram_share))
        if self._prefetching:
            recent = self._index.rank[slots] > self._clock - _PREFETCH_AGE
            priority[recent & (self._index.kind[slots] & _PREFETCHED != 0)] += _PREFETCH_PRIORITY
        return priority

    def _priority(self, slots: Slots, window_start: float) -> Ranks:
        rank, kind = self._index.rank[slots], self._index.kind[slots]
        ages = self._clock - rank
        # Age breaks ties, so a prompt goes from its tail, and the window in LRU's order.
        priority: Ranks = 1 - ages.clip(max=2**31) * 2**-32
        if self._model.evidence >= 1:
            value = self._model.density(kind & _NUMBER, ages)
            if self._scanning():
                value += self._model.hot[kind & _NUMBER]
            priority *= np.where(rank > window_start, _WINDOW_PRIORITY, value)
        return priority

    def _scanning(self) -> bool:
        share = self._one_off_blocks / max(self._index.count, 1)
        return self._one_off_requests >= _SCAN_REQUESTS and _SHORTEST_SCAN < share < _LONGEST_SCAN

    def _newest_start(self) -> float:
        """The rank above which the newest blocks are."""
        index = self._index
        if self._blocks_ranked >= self._newest_due:
            ranks = np.sort(index.rank[index.sample(256)])
            older = int((1 - _NEWEST) * len(ranks))
            self._newest_rank = ceil(ranks.item(older - 1)) if older else -np.inf
            self._newest_due = self._blocks_ranked + index.count // 64 + 1
        return self._newest_rank

    def _read(self, slots: Slots) -> None:
        super()._read(slots)
        if self._prefetching:
            self._index.kind[slots] &= ~_PREFETCHED

    def _put(
        self, keys: Fingerprints, slots: Slots, parent: int, *, new: bool = False
    ) -> tuple[Request, slice | Positions]:
        request, where = super()._put(keys, slots, parent, new=new)
        request.putting = True
        self._just_stored.note(request, storing=True)
        return request, where

    def _begin(self, request: Request, *, new: bool = False) -> None:
        super()._begin(request)
        index, history, clock = self._index, self._history, self._clock
        slots = request.own_slots
        # In a cluster, a block that belongs here may be on a fallback. So a gap ends no prefix.
        found = leading(slots) if request.ours is None else int(np.count_nonzero(slots))
        hits = 0 if new else found
        reuses, known = history.look_up(request.keys)
        cuts = history.split(len(request.keys), reuses, hits * (request.ours is None), clock)

        lru_hits = self._reuse(reuses, request.ours)
        if request.ours is None:  # the blocks of which the history knows nothing count as a draw
            start, stop = (reuses[0].start, reuses[-1].stop) if reuses else (0, 0)
            lru_hits += min(hits, start) + max(hits - stop, 0)
        self._shadow.score(len(slots), hits, lru_hits, index.count)

        stops = [0, *cuts]
        while stop := stops.pop():
            start, kind = stops[-1], self._kind(cuts[stop])
            serial = history.record(stop - start, cuts[stop], kind, clock)
            request.stretches.insert(0, Stretch(start, stop, serial))
        history.enter(request.keys, request.stretches, known, index.count)
        if not new:
            self._label(request, request.slots, 0)

        request.traits = last = cuts[len(request.keys)]
        one_off = 2 * last.growth > len(request.keys)
        self._one_off_requests = (self._one_off_requests + 1) * one_off
        self._one_off_blocks = (self._one_off_blocks + len(slots)) * one_off
        # In a cluster its fresh blocks may all go elsewhere, and then no put will come.
        self._just_stored.note(request, storing=last.growth > 0 and not request.waiting)

    def _extend(self, request: Request, keys: Fingerprints, slots: Slots, *, new: bool) -> None:
        """The blocks are taken as fresh, and join the request's last stretch if that is too."""
        super()._extend(request, keys, slots, new=new)
        history, (start, stop, serial) = self._history, request.stretches[-1]
        reuses, known = history.look_up(keys)
        self._reuse(reuses, None)
        role, request.traits = request.traits.role, request.traits._replace(role=FRESH, uses=0)
        kind = self._kind(request.traits)
        if role < FRESH:
            start, used_at = stop, history.used_at.item(serial % RING)
            serial = history.record(len(keys), request.traits, kind, used_at)
        else:
            history.lengthen(serial, len(keys), kind)
            self._index.kind[request.slots.item(stop - 1)] = kind  # it is no longer the last
            request.stretches.pop()
        request.stretches.append(Stretch(start, stop + len(keys), serial))
        history.enter(keys, [Stretch(0, len(keys), serial)], known, self._index.count)
        if not new:
            self._label(request, slots, stop)

    def _stored(self, request: Request, where: slice | Positions) -> None:
        slots = request.slots[where]
        if isinstance(where, slice):
            self._label(request, slots, where.start)
        else:
            spread = np.zeros_like(request.slots)
            spread[where] = slots
            self._label(request, spread, 0)

    def _kind(self, traits: Traits) -> int:
        return self._model.number(kind_of(traits, self._history.usual_length))

    def _reuse(self, reuses: list[Stretch], ours: Mask | None) -> int:
        """Learns from these. Returns how many of their blocks LRU would have had."""
        self._model.observe(reuses, self._clock)
        lru_hits = 0
        for start, stop, serial in reuses:
            blocks = stop - start if ours is None else int(np.count_nonzero(ours[start:stop]))
            lru_hits += self._shadow.take(serial, blocks)
        return lru_hits

    def _label(self, request: Request, slots: Slots, first: int) -> None:
        """Gives the request's blocks from `first` on their kinds, and puts them in the shadow."""
        for start, stop, serial in request.stretches:
            part = slots[max(start - first, 0) : max(stop - first, 0)]
            if stored := int(np.count_nonzero(part)):
                self._index.kind[part] = self._history.kind.item(serial % RING)
                self._shadow.hold(serial, stored)
        self._shadow.evict(self._index.count)
