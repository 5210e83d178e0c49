"""The default policy: a window of recent blocks stays, and outside it the least valuable go.

LRU gives every block the same time. But a system prompt comes back in seconds, a conversation in
minutes, and a one-off prompt never. So this policy works in four steps:

1. It cuts each request into *stretches* of blocks with the same past (history.py), and gives each a
   *kind*, such as "the third turn of a conversation that pauses briefly" (kinds.py).
2. It learns the *hit density* of each kind at each age (reuse.py). The lowest is evicted first.
3. The newest blocks are exempt, and go last, in LRU's order. This *window* always has what was just
   stored, since an agent's next step or a hand-over to another engine will read it.
4. It runs LRU in its shadow (shadow.py). The less it is ahead, the wider the window, up to the
   whole node, which is LRU.

No past traffic foretells a *scan*, a long run of one-off prompts. So during one, hot blocks stay.
"""

from math import ceil

import numpy as np

from kvstore.arrays import Fingerprints, Mask, Positions, leading
from kvstore_server.eviction.history import RING, History, Stretch
from kvstore_server.eviction.kinds import FRESH, MAX_KINDS, kind_of
from kvstore_server.eviction.lru import Lru
from kvstore_server.eviction.requests import Request
from kvstore_server.eviction.reuse import ReuseModel
from kvstore_server.eviction.shadow import ShadowLru
from kvstore_server.eviction.tree import rank_below_parents
from kvstore_server.eviction.window import JustStored
from kvstore_server.index import Index, Ranks, Slots

_LEAST_WINDOW = 1 / 32  # of the node
# A scan has at least so many requests, and its blocks come to between these shares of the node.
# Beyond that, it is taken as the new traffic.
_SCAN_REQUESTS, _SHORTEST_SCAN, _LONGEST_SCAN = 8, 1 / 8, 8
_PREFETCH_AGE = 1024  # requests, for which a prefetched block waits in RAM to be read

# Flags in the index's `kind` column, above the kind's number.
_PREFETCHED, _OVERSIZED = np.uint16(MAX_KINDS), np.uint16(2 * MAX_KINDS)
_NUMBER = np.uint16(MAX_KINDS - 1)


class Adaptive(Lru):
    def __init__(self, index: Index, ram_bytes: int = 0, flash_bytes: int = 0) -> None:
        """Without `ram_bytes`, only the index limits how many blocks the node has room for."""
        super().__init__(index)
        self._room_bytes = flash_bytes or ram_bytes or np.inf
        self._ram_share = ram_bytes / flash_bytes if flash_bytes else 0.0
        self._history = History()
        self._model = ReuseModel(self._history)
        self._shadow = ShadowLru(self._history)
        self._just_stored = JustStored()
        self._window = 0, 0.0, 0.0  # when to look again, and what `_window_starts` last gave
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
        if self._blocks_ranked >= self._window[0]:
            self._window = self._blocks_ranked + self._index.count // 64 + 1, *self._window_starts()
        _, lru_start, least_start = self._window
        just_stored = min(least_start, self._just_stored.start(1, self._clock))
        return self._priority(slots, lru_start, just_stored)

    def ram_priority(self, slots: Slots) -> Ranks:
        if not self._ram_share:
            return self.priority(slots)
        # What leaves RAM is still on flash, so RAM is free to choose.
        priority = self._priority(
            slots, np.inf, self._just_stored.start(self._ram_share, self._clock)
        )
        if self._prefetching:
            recent = self._index.rank[slots] > self._clock - _PREFETCH_AGE
            priority[recent & (self._index.kind[slots] & _PREFETCHED != 0)] += 8
        return priority

    def _priority(self, slots: Slots, lru_start: float, just_stored: float) -> Ranks:
        """Blocks that rank above either of these are in the window."""
        rank, kind = self._index.rank[slots], self._index.kind[slots]
        ages = self._clock - rank
        # Age breaks ties, so a prompt goes from its tail, and the window in LRU's order.
        priority: Ranks = 1 - ages.clip(max=2**31) * 2**-32
        if self._model.evidence >= 1:
            # A prompt that is larger than the node cannot stay whole. Keeping its head would only
            # drive out all else.
            window = (rank > lru_start) | ((rank > just_stored) & (kind < _OVERSIZED))
            value = self._model.density(kind & _NUMBER, ages)
            if self._scanning():
                value += self._model.hot[kind & _NUMBER]
            priority *= np.where(window, 4, value)
        return priority

    def _scanning(self) -> bool:
        share = self._one_off_blocks / max(self._index.count, 1)
        return self._one_off_requests >= _SCAN_REQUESTS and _SHORTEST_SCAN < share < _LONGEST_SCAN

    def _window_starts(self) -> tuple[float, float]:
        """The ranks above which are the blocks that are left to LRU, and the least window."""
        ranks = np.sort(self._index.rank[self._index.sample(256)])

        def start(older_share: float) -> float:
            older = int(older_share * len(ranks))
            return ceil(ranks.item(older - 1)) if older else -np.inf

        freedom = self._shadow.freedom(self._index.count, self._typical_blocks())
        return start(freedom) if freedom < 1 else np.inf, start(1 - _LEAST_WINDOW)

    def _typical_blocks(self) -> float:
        return self._just_stored.typical_size * self._index.count

    def _read(self, slots: Slots) -> None:
        super()._read(slots)
        if self._prefetching:
            self._index.kind[slots] &= ~_PREFETCHED

    def _put(
        self, keys: Fingerprints, slots: Slots, parent: int, *, new: bool = False
    ) -> tuple[Request, slice | Positions]:
        request, where = super()._put(keys, slots, parent, new=new)
        self._just_stored.note(request)
        return request, where

    def _begin(self, request: Request, *, new: bool = False) -> None:
        super()._begin(request)
        index, history, clock = self._index, self._history, self._clock
        slots = request.slots if request.ours is None else request.slots[request.ours]
        hits = 0 if new else leading(slots)
        reuses, known = history.look_up(request.keys)
        cuts = history.split(len(request.keys), reuses, hits * (request.ours is None), clock)

        lru_hits = self._reuse(reuses, request.ours)
        if request.ours is None:  # the blocks of which the history knows nothing count as a draw
            start, stop = (reuses[0].start, reuses[-1].stop) if reuses else (0, 0)
            lru_hits += min(hits, start) + max(hits - stop, 0)
        self._shadow.score(len(slots), hits, lru_hits, index.count, self._typical_blocks())

        stops = [0, *cuts]
        while stop := stops.pop():
            start, kind = stops[-1], self._model.number(kind_of(cuts[stop]))
            serial = history.record(stop - start, cuts[stop], kind, clock)
            request.stretches.insert(0, Stretch(start, stop, serial))
        history.enter(request.keys, request.stretches, known, index.count)
        if not new:
            self._label(request, request.slots, 0)

        request.traits = last = cuts[len(request.keys)]
        one_off = 2 * last.growth > len(request.keys)
        self._one_off_requests = (self._one_off_requests + 1) * one_off
        self._one_off_blocks = (self._one_off_blocks + len(slots)) * one_off
        if request.waiting or last.growth:  # in a cluster, the fresh blocks may all go elsewhere
            self._just_stored.note(request)

    def _extend(self, request: Request, keys: Fingerprints, slots: Slots, *, new: bool) -> None:
        """The blocks are taken as fresh, and join the request's last stretch if that is too."""
        super()._extend(request, keys, slots, new=new)
        history, (start, stop, serial) = self._history, request.stretches[-1]
        reuses, known = history.look_up(keys)
        self._reuse(reuses, None)
        role, request.traits = request.traits.role, request.traits._replace(role=FRESH, uses=0)
        kind = self._model.number(kind_of(request.traits))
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
        index, slots = self._index, request.slots[where]
        blocks = len(request.keys) if request.ours is None else np.count_nonzero(request.ours)
        block_size = max(index.size.item(slots.item(0)) / self._room_bytes, 1 / index.max_blocks)
        self._just_stored.measure(request, size := float(blocks * block_size), self._shadow.start)
        if isinstance(where, slice):
            self._label(request, slots, where.start)
        else:
            spread = np.zeros_like(request.slots)
            spread[where] = slots
            self._label(request, spread, 0)
        if size > 1 and request.matched:
            index.kind[slots] |= _OVERSIZED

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
