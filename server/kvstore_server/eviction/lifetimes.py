"""Chooses how long each kind of stretch is worth keeping.

Keeping a block earns its chance of a hit, and costs *rent* for as long as it waits. Each kind gets
the lifetime that earns the most, and a tier's rent is set so that those lifetimes just fill it.
Hits and rent both grow with a block's size, so the choice is the best for bytes as well.

`LifetimeChooser` works in the history's time. `TierPlan` gives lifetimes in *turnovers*. A turnover
is how long an unused block would last in the tier under LRU, so a lifetime of 1 for all is LRU.
"""

import numpy as np

from kvstore_server.eviction.history import History, Stretch
from kvstore_server.eviction.reuse import EDGES, WIDTHS, ReuseModel, Table

SHORTEST, LONGEST = 1 / 32, 64  # lifetimes, in turnovers
_HOT_LIFETIME = 8
# The model is fully trusted if it promises this much more than LRU. For less, the lifetimes move
# only part of the way from LRU's, since the model may be wrong.
_CLEAR_GAIN = 0.1
_RAISES, _RAISE = 8, 2**0.25  # an overfull tier raises its rent up to so often, by this factor
_RENTS = -40.0, 0.0  # the range searched, as powers of two
_HALVINGS = 12


class LifetimeChooser:
    """The choices that follow from one fit of the reuse model."""

    def __init__(self, model: ReuseModel) -> None:
        self.longest = 2 * model.oldest_reuse  # beyond this the model is all guesswork
        self._model = model
        self._traffic = model.traffic
        self._hit, self._stay = _prospects(model.hazards(model.kinds))
        self._chosen: dict[tuple[int, float], float] = {}

    def best(self, kind: int, rent: float) -> float:
        """The lifetime with the most hits less rent."""
        if (lifetime := self._chosen.get((kind, rent))) is None:
            kinds = self._model.kinds
            row = int(kinds.searchsorted(kind))
            if row < len(kinds) and kinds.item(row) == kind:
                hit, stay = self._hit[row], self._stay[row]
            else:
                hit, stay = _prospects(self._model.hazards(np.array([kind])))
            lifetime = self._chosen[kind, rent] = EDGES.item((hit - rent * stay).argmax())
        return lifetime

    def rent(self, capacity: float) -> float:
        """The highest rent at which the traffic still fills room for this many sampled keys."""
        low, high = _RENTS
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if self._mean(self._stay, 2**middle) > capacity:
                low = middle
            else:
                high = middle
        return float(2**low)

    def gain(self, rent: float) -> float:
        """How many more hits this rent should bring than LRU in the same room, as a share."""
        hit, stay = np.einsum("k,tkb->tb", self._traffic, (self._hit, self._stay))
        lru = float(np.interp(self._mean(self._stay, rent), stay, hit))
        return self._mean(self._hit, rent) / lru - 1 if lru else 0.0

    def _mean(self, figure: Table, rent: float) -> float:
        """The figure's mean over the traffic, when each kind has its best lifetime."""
        best = (self._hit - rent * self._stay).argmax(axis=1)
        return float((self._traffic * figure[np.arange(len(best)), best]).sum())


class TierPlan:
    """Lifetimes for one tier, and how far the model is trusted with them."""

    def __init__(self) -> None:
        self.evicting_rank: float | None = None  # of its latest victims; None until it is full
        self.turnover = 0.0  # in the history's time; 0 until it is full
        self._chooser: LifetimeChooser | None = None
        self._rent = self._trust = 0.0

    def plan(self, history: History, chooser: LifetimeChooser | None, blocks: float) -> None:
        capacity = max(blocks * history.share, 1)
        self.turnover, remembered = history.turnover(capacity)
        self._chooser = chooser if remembered else None
        if self._chooser:
            self._rent = self._chooser.rent(capacity)
            self._trust = min(max(self._chooser.gain(self._rent) / _CLEAR_GAIN, 0), 1)

    def lifetime(self, stretch: Stretch, overfull: float) -> float:
        """In turnovers. `overfull` is how much lifetime the tier's latest victims still had."""
        # With nothing learned this is LRU, except that what is hot outlasts a scan.
        unlearned = _HOT_LIFETIME if stretch.hot else 1
        if not (chooser := self._chooser):
            return unlearned
        learned = chooser.best(stretch.kind, self._rent)
        if learned and overfull > 0:
            # The tier evicts blocks before they expire, so it must admit fewer. Otherwise, in a
            # loop larger than the tier, each block would be evicted just before its reuse.
            raises = min(int(_RAISES * overfull * self.turnover / learned), _RAISES)
            learned = chooser.best(stretch.kind, self._rent * _RAISE**raises)
        longest = min(max(chooser.longest / self.turnover, unlearned), LONGEST)
        learned = min(max(learned / self.turnover, SHORTEST), longest)
        return float(learned**self._trust * unlearned ** (1 - self._trust))


def _prospects(hazards: Table) -> tuple[Table, Table]:
    """For each kind and each lifetime in EDGES: the chance of a hit, and the mean stay."""
    kinds, bands = hazards.shape
    hits = np.exp(hazards - hazards.cumsum(axis=1)) * -np.expm1(-hazards)
    hit, stay = np.zeros((2, kinds, bands + 1))
    hit[:, 1:] = hits.cumsum(axis=1)
    stay[:, 1:] = (hits / hazards * WIDTHS[:bands]).cumsum(axis=1)
    return hit, stay
