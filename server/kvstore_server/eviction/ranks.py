"""Turns lifetimes into ranks. A block's rank is the time at which it expires, in turnovers.

The lowest rank is evicted first. A block is useless without those before it, so each ranks a tiny
step below its parent, and a chain is evicted from its end.

RAM above flash has lifetimes of its own. They are stored as a *lag*: how much lower a block ranks
in RAM than in the node.
"""

import numpy as np

from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.history import Stretch
from kvstore_server.eviction.kinds import CONTINUED, FRESH
from kvstore_server.eviction.lifetimes import LONGEST, SHORTEST, TierPlan
from kvstore_server.eviction.tree import AncestorLifter, rank_below_parents, rank_by_age
from kvstore_server.index import Index, Ranks, Slots

_STEP = 2**-26
_DESCENT = np.arange(MAX_KEYS) * _STEP
_MAX_LAG = float(np.finfo(np.float16).max)
# Regret counts the requests that LRU would have hit and we missed, less the reverse. Chance alone
# seldom takes it this high.
_MAX_REGRET = 16

LifetimePair = tuple[float, float]  # in the node, and in RAM above flash


class Ranker:
    def __init__(self, index: Index, tiered: bool) -> None:
        self.node, self.ram = TierPlan(), TierPlan()
        self.ram_scale = 1.0  # RAM's turnover over the node's
        self._index, self._tiered = index, tiered
        self._ancestors = AncestorLifter(index, _STEP)
        self._now = self._highest_rank = 0.0
        self._regret = 0
        self._lru_until = 0.0

    def advance(self, turnovers: float) -> None:
        self._now += turnovers

    def recovered(self) -> None:
        """Spreads the blocks found on flash over one turnover, by when they were written."""
        if top := rank_by_age(self._index):
            for slots in self._index.slices():
                self._index.rank[slots] /= top

    def returned(self, slots: Slots) -> None:
        """They get half a turnover, as a restart gives on average."""
        rank_below_parents(self._index, slots, self._base(self.node) + 0.5, _STEP)

    def choose(self, stretches: list[Stretch]) -> list[LifetimePair]:
        """Each stretch's lifetimes, no shorter than those after it. 0 is "not worth keeping"."""
        overfull = self._base(self.node) - self._now
        ram_overfull = (self._base(self.ram) - self._now) / self.ram_scale
        lifetime = ram_lifetime = 0.0
        lifetimes = []
        for stretch in reversed(stretches):
            own = 1 if self._now < self._lru_until else self.node.lifetime(stretch, overfull)
            # A stretch that was seen before always gets some time, as it is about to be read.
            if own > SHORTEST or stretch.role < FRESH:
                lifetime = max(lifetime, own)
            if self._tiered:
                own = self.ram.lifetime(stretch, ram_overfull) * self.ram_scale
                ram_lifetime = max(ram_lifetime, own)
            lifetimes.append((lifetime, ram_lifetime))
        return lifetimes[::-1]

    def compare_with_lru(self, stretch: Stretch, stored: bool) -> None:
        """Falls back to LRU for a turnover, if LRU would have been doing better."""
        if stretch.role == CONTINUED and self.node.turnover:
            self._regret = max(self._regret + (stretch.age < self.node.turnover) - stored, 0)
            if self._regret == _MAX_REGRET:
                self._regret = 0
                # Jump ahead, which ends the long lifetimes that were already given.
                self._now = max(self._now, self._highest_rank - 1)
                self._lru_until = self._now + 1

    def assign(
        self, slots: Slots, stops: list[int], lifetimes: list[LifetimePair], *, new: bool
    ) -> None:
        """Ranks a batch whose stretches end at `stops`, or at its own end for the last."""
        index, descent = self._index, _DESCENT[: len(slots)]
        self._now += _STEP
        base, evicting_rank = self._base(self.node), self.node.evicting_rank
        # What is not worth keeping goes even before expired blocks, so a scan leaves those alone.
        doomed = (base if evicting_rank is None else min(evicting_rank, base)) + SHORTEST
        expiries = [base + lifetime if lifetime else doomed for lifetime, _ in lifetimes]
        ranks = _spread(expiries, stops, len(slots))
        self._highest_rank = max(self._highest_rank, top := ranks.item(0))
        if (ceiling := self._ancestors.ceiling(slots.item(0), top, SHORTEST, new=new)) < top:
            np.minimum(ranks, ceiling, out=ranks)
        ranks -= descent
        if not new:  # a rank never falls, or the block could go below descendants on other branches
            np.maximum(ranks, index.rank.take(slots), out=ranks)
        index.rank[slots] = ranks
        if self._tiered:
            base = self._base(self.ram)
            ranks -= _spread([base + lifetime for _, lifetime in lifetimes], stops, len(slots))
            index.ram_lag[slots] = _as_lag(ranks + descent)

    def order_chain(self, slots: Slots) -> None:
        """Puts each block of a chain below the one before, whatever order they arrived in."""
        descent = _DESCENT[: len(slots)]
        self._index.rank[slots] = np.minimum.accumulate(self._index.rank[slots] + descent) - descent

    def keep_in_ram(self, slots: Slots) -> None:
        """Ranks these blocks above all others in RAM, until their next use ranks them again."""
        if self._tiered:
            rank = self._base(self.ram) + LONGEST * self.ram_scale
            self._index.ram_lag[slots] = _as_lag(self._index.rank[slots] - rank)

    def evicted(self, slots: Slots) -> None:
        self.node.evicting_rank = float(self._index.rank.take(slots).min())
        self._now = max(self._now, self.node.evicting_rank - LONGEST)

    def left_ram(self, slots: Slots) -> None:
        if self._tiered:
            lowest = float(self._index.ram_rank(slots).min())
            self.ram.evicting_rank = min(lowest, self._now + LONGEST * self.ram_scale)

    def _base(self, tier: TierPlan) -> float:
        """The rank from which new lifetimes count.

        That is now, unless the tier is evicting blocks that have not expired. New blocks would then
        rank below all the old ones, and be evicted at once.
        """
        return self._now if tier.evicting_rank is None else max(self._now, tier.evicting_rank)


def _spread(values: list[float], stops: list[int], count: int) -> Ranks:
    """Each stretch's value, repeated for each of its blocks."""
    spread = np.empty(count)
    start = 0
    for value, stop in zip(values, (*stops[:-1], count), strict=True):
        spread[start:stop] = value
        start = stop
    return spread


def _as_lag(lags: Ranks) -> Ranks:
    """Clips them to what the index's float16 column can hold."""
    return np.minimum(np.maximum(lags, -_MAX_LAG), _MAX_LAG)
