"""Runs LRU in the policy's shadow, and lets the policy differ from it only while it keeps up.

The *deficit* is how many hits the policy has lost to LRU since it was last furthest ahead. Past
wins do not count, so a change in the traffic is soon noticed. While the deficit is over a few
prompts, the node runs LRU. That pays it off, since a small share of LRU's hits is forgiven.
"""

import numpy as np

from kvstore_server.eviction.history import RING, History

_STAKE = 6  # typical prompts: the largest deficit with which the policy may still choose
_FORGIVEN = 0.005  # of LRU's hits
_MEMORY = 32  # LRU's hit rate fades over the node's blocks, and this many typical prompts besides
# If LRU's hit rate falls to this share of its usual one, the traffic has changed. The deficit is
# then dropped, since LRU's few hits would never pay it off.
_COLLAPSE = 1 / 3
_MOST_ROWS = 1024  # that one call evicts. After a clear, the next calls evict the rest.


class ShadowLru:
    """It holds no keys: only how many blocks of each of the history's stretches LRU would have."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._held = np.zeros(RING, np.int32)
        self._start = history.start  # it holds nothing of the stretches before this one
        self._blocks = 0
        self._prompt = 0.0  # the length of the prompt that a typical block is in
        self._deficit = 0.0
        self._hits = self._asked = 0.0  # LRU's, of late
        self._all_hits = self._all_asked = 0

    def take(self, serial: int, blocks: int) -> int:
        """A request uses so many blocks of a past stretch. Returns how many LRU would have had."""
        held: int = self._held.item(row := serial % RING)
        self._held[row] = held - (hits := min(held, blocks))
        self._blocks -= hits
        return hits

    def hold(self, serial: int, blocks: int) -> None:
        if serial >= self._start:
            self._held[serial % RING] = self._held.item(serial % RING) + blocks
            self._blocks += blocks

    def evict(self, capacity: int) -> None:
        """The history records each request tail first, so its order is LRU's."""
        held = self._held
        # The ring is about to reuse its oldest rows.
        first_safe = self._history.end - RING + 8
        stop = self._start + _MOST_ROWS
        while self._start < first_safe or (self._blocks > capacity and self._start < stop):
            count = held.item(row := self._start % RING)
            evicted = count if self._start < first_safe else min(count, self._blocks - capacity)
            held[row], self._blocks = count - evicted, self._blocks - evicted
            self._start += evicted == count

    def score(self, asked: int, hits: int, lru_hits: int, capacity: int) -> None:
        """Counts a request."""
        memory = capacity + _MEMORY * self._prompt + 1
        fading = 0.5 ** (asked / memory)
        self._hits, self._asked = self._hits * fading + lru_hits, self._asked * fading + asked
        self._all_hits, self._all_asked = self._all_hits + lru_hits, self._all_asked + asked
        self._prompt += (asked - self._prompt) * asked / max(self._asked, 1)
        deficit = self._deficit + (1 - _FORGIVEN) * lru_hits - hits
        self._deficit = min(max(deficit, 0), memory)
        if self._hits * self._all_asked < _COLLAPSE * self._all_hits * self._asked:
            self._deficit = 0

    def lets_the_policy_choose(self, capacity: int) -> bool:
        # After a restart, or if the ring is too short for the node, LRU's hits are not all known.
        return self._deficit <= _STAKE * self._prompt and self._blocks >= capacity / 2
