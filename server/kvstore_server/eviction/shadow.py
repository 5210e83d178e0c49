"""Runs LRU in the policy's shadow, and lets the policy differ from it only as far as it is ahead.

The *lead* is the policy's hits less LRU's. Each block that LRU holds and the policy has evicted
puts at most one hit of that lead at risk. So the lead buys the share of the node in which the
policy may choose, and the rest holds the most recently used blocks. With no lead that is all of it,
and the policy is LRU.
"""

import numpy as np

from kvstore_server.eviction.history import RING, History

# What the policy may lose in finding out whether it wins: a stake at the start, in typical prompts,
# and then this share of LRU's hits.
_STAKE, _ALLOWED_LOSS = 6, 0.005
# An old win or loss must not excuse or punish for ever. So the lead is bounded by what the node
# can put at risk, and this many typical prompts besides.
_MEMORY = 32
# The blocks that the policy gives up are those that it thinks least likely to be hit.
_RISK = 0.25  # their chance of a hit, over that of LRU's blocks in general
# If LRU's hit rate falls to this share of its usual one, the traffic has changed. Past losses are
# then dropped, since LRU's few hits would never pay them off.
_COLLAPSE = 1 / 3


class ShadowLru:
    """It holds no keys: only how many blocks of each of the history's stretches LRU would have."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._held = np.zeros(RING, np.int32)
        self.start = history.start  # it holds nothing of the stretches before this one
        self._blocks = 0
        self._lead = self._hits = self._asked = 0.0  # the last two are LRU's, and fade
        self._all_hits = self._all_asked = 0

    def take(self, serial: int, blocks: int) -> int:
        """A request uses so many blocks of a past stretch. Returns how many LRU would have had."""
        held: int = self._held.item(row := serial % RING)
        self._held[row] = held - (hits := min(held, blocks))
        self._blocks -= hits
        return hits

    def hold(self, serial: int, blocks: int) -> None:
        if serial >= self.start:
            self._held[serial % RING] = self._held.item(serial % RING) + blocks
            self._blocks += blocks

    def evict(self, capacity: int) -> None:
        """The history records each request tail first, so its order is LRU's."""
        held = self._held
        # The ring is about to reuse its oldest rows.
        first_safe = self._history.end - RING + 8
        while (excess := self._blocks - capacity) > 0 or self.start < first_safe:
            count = held.item(row := self.start % RING)
            evicted = count if self.start < first_safe else min(count, excess)
            held[row], self._blocks = count - evicted, self._blocks - evicted
            self.start += evicted == count

    def score(self, asked: int, hits: int, lru_hits: int, capacity: int, prompt: float) -> None:
        """Counts a request. `prompt` is how many blocks a typical one has."""
        memory, enough = (capacity * share + _MEMORY * prompt + 1 for share in (1, _RISK))
        self._lead = min(max(self._lead + hits - (1 - _ALLOWED_LOSS) * lru_hits, -memory), enough)
        fading = 0.5 ** (asked / memory)
        self._hits, self._asked = self._hits * fading + lru_hits, self._asked * fading + asked
        self._all_hits, self._all_asked = self._all_hits + lru_hits, self._all_asked + asked
        if self._hits * self._all_asked < _COLLAPSE * self._all_hits * self._asked:
            self._lead = max(self._lead, 0)

    def freedom(self, capacity: int, prompt: float) -> float:
        """The share of the node in which the policy may keep what it likes."""
        # After a restart, or if the ring is too short for the node, LRU's hits are not all known.
        if (lead := self._lead + _STAKE * prompt) <= 0 or self._blocks < capacity / 2:
            return 0.0
        at_risk = capacity * _RISK * self._hits / max(self._asked, 1)
        return min(lead / max(at_risk, 1), 1.0)
