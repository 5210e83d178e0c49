"""Lifetimes for one tier, and how far the model is trusted with them.

Lifetimes here are in *turnovers*. One is the traffic that an unused block would outlast under LRU.
"""

from kvstore_server.eviction.history import History, Part
from kvstore_server.eviction.lifetimes import Lifetimes

SHORTEST, LONGEST = 1 / 32, 64
_HOT_LIFETIME = 8
_CLEAR_GAIN = 0.1  # over LRU; a smaller one is not worth the whole risk of being wrong
_RAISES, _RAISE = 8, 2**0.25  # of the rent, in a tier that is overfull


class Tier:
    def __init__(self) -> None:
        self.front: float | None = None  # the rank that it is evicting
        self.turnover = 0.0  # in marks, once the tier is full
        self._lifetimes: Lifetimes | None = None
        self._rent = self._trust = 0.0

    def plan(self, history: History, lifetimes: Lifetimes | None, blocks: float) -> None:
        capacity = max(blocks * history.share, 1)
        self.turnover, remembered = history.turnover(capacity)
        self._lifetimes = lifetimes if remembered else None
        if self._lifetimes:
            self._rent = self._lifetimes.rent(capacity)
            self._trust = min(max(self._lifetimes.gain(self._rent) / _CLEAR_GAIN, 0), 1)

    def lifetime(self, part: Part, overfull: float) -> float:
        """`overfull` is how much life the blocks being evicted still had."""
        # With nothing learned this is LRU, except that what is hot outlasts a scan.
        unlearned = _HOT_LIFETIME if part.hot else 1
        if not (lifetimes := self._lifetimes):
            return unlearned
        learned = lifetimes.best(part.kind, self._rent)
        if learned and overfull > 0:
            # If a loop larger than the tier all came in, each block would go just before its turn.
            raises = min(int(_RAISES * overfull * self.turnover / learned), _RAISES)
            learned = lifetimes.best(part.kind, self._rent * _RAISE**raises)
        longest = min(max(lifetimes.longest / self.turnover, unlearned), LONGEST)
        learned = min(max(learned / self.turnover, SHORTEST), longest)
        return float(learned**self._trust * unlearned ** (1 - self._trust))
