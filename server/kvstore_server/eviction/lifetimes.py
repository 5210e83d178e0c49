"""How long each kind of stretch is worth keeping.

Keeping a block earns its chance of a hit, and costs rent for as long as it waits. Each kind gets
the lifetime that earns the most, and a tier's rent is set so that those lifetimes just fill it.
Hits and rent both grow with a block's size, so the choice is the best for bytes as well.
"""

import numpy as np

from kvstore.arrays import Array
from kvstore_server.eviction.returns import EDGES, WIDTHS, Returns

_RENTS = -40.0, 0.0  # the range searched, as powers of two
_HALVINGS = 12


class Lifetimes:
    """The choices that follow from one fit of the model, in the history's time."""

    def __init__(self, returns: Returns) -> None:
        self.longest = 2 * returns.oldest_return  # beyond this the model is all guesswork
        self._returns = returns
        self._traffic = returns.traffic
        self._hit, self._held = _prospects(returns.hazards(returns.kinds))
        self._chosen: dict[tuple[int, float], float] = {}

    def best(self, kind: int, rent: float) -> float:
        if (lifetime := self._chosen.get((kind, rent))) is None:
            kinds = self._returns.kinds
            row = int(kinds.searchsorted(kind))
            if row < len(kinds) and kinds.item(row) == kind:
                hit, held = self._hit[row], self._held[row]
            else:
                hit, held = _prospects(self._returns.hazards(np.array([kind])))
            lifetime = self._chosen[kind, rent] = EDGES.item((hit - rent * held).argmax())
        return lifetime

    def rent(self, capacity: float) -> float:
        """The highest rent at which the traffic still fills so many marks."""
        low, high = _RENTS
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if self._mean(self._held, 2**middle) > capacity:
                low = middle
            else:
                high = middle
        return float(2**low)

    def gain(self, rent: float) -> float:
        """How many more hits this rent should bring than LRU in the same room, as a share."""
        hit, held = np.einsum("k,tkb->tb", self._traffic, (self._hit, self._held))
        lru = float(np.interp(self._mean(self._held, rent), held, hit))
        return self._mean(self._hit, rent) / lru - 1 if lru else 0.0

    def _mean(self, figure: Array, rent: float) -> float:
        best = (self._hit - rent * self._held).argmax(axis=1)
        return float((self._traffic * figure[np.arange(len(best)), best]).sum())


def _prospects(hazards: Array) -> tuple[Array, Array]:
    """For each kind and each lifetime in EDGES: the chance of a hit, and the mean time held."""
    kinds, bands = hazards.shape
    hits = np.exp(hazards - hazards.cumsum(axis=1)) * -np.expm1(-hazards)
    hit, held = np.zeros((2, kinds, bands + 1))
    hit[:, 1:] = hits.cumsum(axis=1)
    held[:, 1:] = (hits / hazards * WIDTHS[:bands]).cumsum(axis=1)
    return hit, held
