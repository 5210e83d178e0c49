"""Learns how likely each kind of stretch is to return, at each age.

This is a survival model. For each kind and band of ages it tallies the returns, and the time that
blocks spent waiting at that age; a block that is still waiting counts too. Their ratio is the
hazard. Most kinds are too rare to go by their own tallies, so a kind's hazard is its family's,
times a factor for each of its traits. A factor stays near 1 until it has evidence.
"""

import numpy as np

from kvstore.arrays import Array
from kvstore_server.eviction.history import History
from kvstore_server.eviction.kinds import KINDS, traits

_BANDS_AN_OCTAVE = 3
_BANDS = 30 * _BANDS_AN_OCTAVE
EDGES = np.concatenate(([0], 16 * 2 ** (np.arange(_BANDS) / _BANDS_AN_OCTAVE)))
WIDTHS = np.diff(EDGES)

_HALF_LIFE = 24_000  # stretches
_TRAFFIC_HALF_LIFE = 900  # the mix of kinds takes far less data than their hazards
_UNTRIED_HAZARD = 0.05  # a band's chance of a return, at an age that nothing has reached
_PRIOR = 16  # observations that it takes to move a factor
_SURPRISE = 80  # a deviance that chance and slow drift stay well under
_FORGETTING = 10  # beyond that, each so much more keeps 1/e of the past
_VALUES = 256  # of a trait


def _blur(octaves: float) -> Array:
    distance = np.subtract.outer(np.arange(_BANDS), np.arange(_BANDS)) / _BANDS_AN_OCTAVE
    weights: Array = np.exp(-0.5 * (distance / octaves) ** 2)
    return weights * (weights > 1e-6)


_FAMILY_BLUR, _TRAIT_BLUR = _blur(0.5), _blur(2)


class Returns:
    def __init__(self, history: History) -> None:
        self.kinds = np.empty(0, np.intp)  # those with tallies, in order
        self.evidence = 0.0  # returns seen since the traffic last changed
        self.clock, self.end = history.clock, history.end  # at the last update
        self._history = history
        self._returned = self._waited = np.zeros((0, 1))  # a row a kind, and a column a band
        self._arrived = np.zeros(0)
        self._families = np.zeros((3, 0))
        self._factors: list[Array] = []

    @property
    def traffic(self) -> Array:
        """Each kind's share of the marks of late."""
        shares: Array = self._arrived / self._arrived.sum()
        return shares

    @property
    def oldest_return(self) -> float:
        """The age by which all but a stray return have come."""
        by_age = self._returned.sum(axis=0).cumsum()
        return float(EDGES[by_age.searchsorted(by_age[-1] - 1) + 1])

    def hazards(self, kinds: Array) -> Array:
        """Expected returns in each band, for a block that waits all through it."""
        family, values = traits(kinds)
        hazards: Array = self._families[family]
        for factor, value in zip(self._factors, values, strict=True):
            hazards *= factor[value]
        return hazards

    def update(self) -> None:
        """Tallies what has happened since the last update, and fits the model again."""
        history, ring = self._history, self._history.ring
        stretches = history.end - self.end
        rows, counts, clocks = history.take_returns()
        np.subtract.at(ring["left"], rows, counts.astype(np.int32))
        used = history.newest_first()
        new, waiting = used[:stretches], used[ring["left"][used] > 0]

        # Each of these waited from the last update, or its birth, until its return or now.
        everyone = np.concatenate((rows, waiting))
        born = ring["born"][everyone]
        weights = ring["weight"][everyone] * np.concatenate((counts, ring["left"][waiting]))
        until = np.concatenate((clocks, np.full(len(waiting), history.clock))) - born
        since = (self.clock - born).clip(0)
        row_of = self._extend(ring["kind"][np.concatenate((everyone, new))], until.max(initial=0))
        kinds = row_of[ring["kind"][everyone]]
        waited = self._wait(kinds, until, weights) - self._wait(kinds, since, weights)
        returns = slice(len(rows))
        returned = self._tally(kinds[returns], _band(until[returns]), weights[returns])
        waited = waited.clip(0)

        kept = np.exp(-max(self._deviance(returned, waited) - _SURPRISE, 0) / _FORGETTING)
        if kept < 1:  # or the old traffic would go on teaching that nothing returns
            ring["weight"][used[stretches:]] *= kept
        fading = kept * 0.5 ** (stretches / _HALF_LIFE)
        self._returned = self._returned * fading + returned
        self._waited = self._waited * fading + waited
        self._arrived *= kept * 0.5 ** (stretches / _TRAFFIC_HALF_LIFE)
        self._arrived += np.bincount(row_of[ring["kind"][new]], ring["marks"][new], len(self.kinds))
        self.clock, self.end = history.clock, history.end
        self.evidence = (self.evidence + returned.sum()) * fading
        self._fit()

    def _extend(self, kinds: Array, age: int) -> Array:
        """Gives the tallies these kinds and ages, and drops faded ones. Returns each kind's row."""
        alive = self._waited.sum(axis=1) + self._returned.sum(axis=1) > 1e-3
        present = np.zeros(KINDS, bool)
        present[kinds] = present[self.kinds[alive]] = True
        row_of: Array = present.cumsum() - 1
        old, width = row_of[self.kinds[alive]], self._waited.shape[1]
        self.kinds = present.nonzero()[0]
        bands = min(max(width, int(_band(4 * age)) + 1), _BANDS)
        returned, waited = np.zeros((2, len(self.kinds), bands))
        arrived = np.zeros(len(self.kinds))
        returned[old, :width] = self._returned[alive]
        waited[old, :width] = self._waited[alive]
        arrived[old] = self._arrived[alive]
        self._returned, self._waited, self._arrived = returned, waited, arrived
        return row_of

    def _tally(self, rows: Array, bands: Array, weights: Array) -> Array:
        shape = self._waited.shape
        return np.bincount(rows * shape[1] + bands, weights, self._waited.size).reshape(shape)

    def _wait(self, rows: Array, ages: Array, weights: Array) -> Array:
        """Time spent in each band, in widths of that band, on the way from birth to these ages."""
        bands = _band(ages)
        stopped = self._tally(rows, bands, weights)
        partly = self._tally(rows, bands, weights * (ages - EDGES[bands]) / WIDTHS[bands])
        waited: Array = stopped[:, ::-1].cumsum(axis=1)[:, ::-1] - stopped + partly
        return waited

    def _deviance(self, returned: Array, waited: Array) -> float:
        """How unlike the past these returns were, by family and rough age: a G-test."""
        family, _ = traits(self.kinds)
        spans = np.arange(0, waited.shape[1], 2 * _BANDS_AN_OCTAVE)
        seen, times = (
            np.array([np.add.reduceat(_sums(family, t), spans, axis=1) + 1e-9 for t in tallies])
            for tallies in ((returned, self._returned), (waited, self._waited))
        )
        expected = times * seen.sum(axis=0) / times.sum(axis=0)
        return float(2 * (seen * np.log(seen / expected)).sum())

    def _fit(self) -> None:
        family, values = traits(self.kinds)
        returned, waited = self._returned, self._waited
        self._families = np.full((3, waited.shape[1]), _UNTRIED_HAZARD)
        self._families[: family.max() + 1] = _ratio(
            _sums(family, returned), _sums(family, waited), _FAMILY_BLUR, _UNTRIED_HAZARD, 1
        )
        expected = waited * self._families[family]
        self._factors = []
        for value in values:
            present, value = np.unique(value, return_inverse=True)
            seen, due = _sums(value, returned), _sums(value, expected)
            level = ((seen.sum(axis=1) + _PRIOR) / (due.sum(axis=1) + _PRIOR))[:, None]
            factor = level * _ratio(seen, due * level, _TRAIT_BLUR, _PRIOR / 2, _PRIOR / 2)
            expected *= factor[value]
            self._factors.append(np.ones((_VALUES, waited.shape[1])))
            self._factors[-1][present] = factor


def _band(ages: Array | int) -> Array:
    octaves = np.log2(np.maximum(ages, 1) / EDGES[1])
    bands: Array = (octaves * _BANDS_AN_OCTAVE + 1).astype(np.intp).clip(0, _BANDS - 1)
    return bands


def _sums(groups: Array, rows: Array) -> Array:
    bands = rows.shape[1]
    cells = groups[:, None] * bands + np.arange(bands)
    return np.bincount(cells.ravel(), rows.ravel()).reshape(-1, bands)


def _ratio(
    above: Array, below: Array, blur: Array, prior_above: float, prior_below: float
) -> Array:
    bands = above.shape[1]
    # Unlike a matrix product, einsum wakes no BLAS threads.
    above, below = np.einsum("tvb,bc->tvc", (above, below), blur[:bands, :bands])
    ratio: Array = (above + prior_above) / (below + prior_below)
    return ratio
