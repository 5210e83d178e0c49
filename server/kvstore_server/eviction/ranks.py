"""Turns lifetimes into ranks. A block ranks by when it expires, in turnovers of the node."""

import numpy as np

from kvstore.arrays import Array
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction.history import Part
from kvstore_server.eviction.kinds import FRESH, THREAD
from kvstore_server.eviction.tier import LONGEST, SHORTEST, Tier
from kvstore_server.eviction.tree import Chains, rank_by_age
from kvstore_server.index import Index

_STEP = 2**-26
_DESCENT = np.arange(MAX_KEYS) * _STEP
_MOST_LAG = float(np.finfo(np.float16).max)
_MOST_REGRET = 16  # requests; chance seldom runs up so many more losses to LRU than wins

Lives = tuple[float, float]  # in the node, and in RAM above flash


class Ranks:
    def __init__(self, index: Index, tiered: bool) -> None:
        self.node, self.ram = Tier(), Tier()
        self.ram_scale = 1.0  # RAM's turnover over the node's
        self._index, self._tiered = index, tiered
        self._chains = Chains(index, _STEP)
        self._now = self._top = 0.0
        self._regret = 0
        self._lru_until = 0.0
        index.on_evict.append(self._evicting)
        index.on_leave_ram.append(self._leaving_ram)

    def advance(self, turnovers: float) -> None:
        self._now += turnovers

    def recovered(self) -> None:
        if top := rank_by_age(self._index):
            for part in self._index.stretches():
                self._index.rank[part] /= top

    def choose(self, parts: list[Part]) -> list[Lives]:
        """Each stretch lives at least as long as those after it. 0 is for "not worth keeping"."""
        overfull = self._base(self.node) - self._now
        ram_overfull = (self._base(self.ram) - self._now) / self.ram_scale
        life = ram_life = 0.0
        lives = []
        for part in reversed(parts):
            own = 1 if self._now < self._lru_until else self.node.lifetime(part, overfull)
            if own > SHORTEST or part.role < FRESH:  # what was seen before may be about to be read
                life = max(life, own)
            if self._tiered:
                ram_life = max(ram_life, self.ram.lifetime(part, ram_overfull) * self.ram_scale)
            lives.append((life, ram_life))
        return lives[::-1]

    def judge(self, part: Part, held: bool) -> None:
        """Falls back to LRU for a turnover, if LRU would have been doing better."""
        if part.role == THREAD and self.node.turnover:
            self._regret = max(self._regret + (part.age < self.node.turnover) - held, 0)
            if self._regret == _MOST_REGRET:
                self._regret = 0
                self._now = max(self._now, self._top - 1)  # ends the lifetimes already given
                self._lru_until = self._now + 1

    def assign(self, slots: Array, stops: list[int], lives: list[Lives], *, new: bool) -> None:
        """Ranks a batch whose stretches end at `stops`, or at its own end for the last."""
        index, descent = self._index, _DESCENT[: len(slots)]
        self._now += _STEP
        base, front = self._base(self.node), self.node.front
        # What is not worth keeping goes even before expired blocks, so a scan leaves those alone.
        doomed = (base if front is None else min(front, base)) + SHORTEST
        ranks = _spread([base + life if life else doomed for life, _ in lives], stops, len(slots))
        self._top = max(self._top, top := ranks.item(0))
        if (ceiling := self._chains.ceiling(slots.item(0), top, SHORTEST, new=new)) < top:
            np.minimum(ranks, ceiling, out=ranks)
        ranks -= descent
        if not new:  # a rank never falls, since the block may have other descendants than these
            np.maximum(ranks, index.rank.take(slots), out=ranks)
        index.rank[slots] = ranks
        if self._tiered:
            base = self._base(self.ram)
            ranks -= _spread([base + life for _, life in lives], stops, len(slots))
            index.ram_lag[slots] = _as_lag(ranks + descent)

    def straighten(self, slots: Array) -> None:
        """Puts each block of a chain below the one before, whatever order they arrived in."""
        descent = _DESCENT[: len(slots)]
        self._index.rank[slots] = np.minimum.accumulate(self._index.rank[slots] + descent) - descent

    def keep_in_ram(self, slots: Array) -> None:
        """Above all else there, until their next use ranks them again."""
        if self._tiered:
            rank = self._base(self.ram) + LONGEST * self.ram_scale
            self._index.ram_lag[slots] = _as_lag(self._index.rank[slots] - rank)

    def _base(self, tier: Tier) -> float:
        """Where lifetimes start. If old ones overfill the tier, new blocks must not pay for it."""
        return self._now if tier.front is None else max(self._now, tier.front)

    def _evicting(self, slots: Array) -> None:
        self.node.front = float(self._index.rank.take(slots).min())
        self._now = max(self._now, self.node.front - LONGEST)

    def _leaving_ram(self, slots: Array) -> None:
        if self._tiered:
            lowest = float(self._index.ram_rank(slots).min())
            self.ram.front = min(lowest, self._now + LONGEST * self.ram_scale)


def _spread(values: list[float], stops: list[int], count: int) -> Array:
    spread = np.empty(count)
    start = 0
    for value, stop in zip(values, (*stops[:-1], count), strict=True):
        spread[start:stop] = value
        start = stop
    return spread


def _as_lag(lags: Array) -> Array:
    """Within what the float16 column holds."""
    return np.minimum(np.maximum(lags, -_MOST_LAG), _MOST_LAG)
