"""Learns how likely each kind of stretch is to be reused, at each age.

This is a survival model. Ages are cut into *bands*, three to each doubling. For each kind and band
it tallies the reuses, and the time that blocks spent waiting at that age; a block that is still
waiting counts too. Their ratio is the *hazard*.

Most kinds are too rare to go by their own tallies. So a kind's hazard is its family's, times a
factor for each of its traits (see kinds.py). A factor stays near 1 until it has evidence.

Old tallies fade slowly, or at once when new ones differ from them by more than chance explains.
"""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from kvstore_server.eviction.history import Counts, History
from kvstore_server.eviction.kinds import KINDS, Groups, Kinds, traits

Table = NDArray[np.float64]  # a row for each kind or group, and a column for each band
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]  # of a table's rows, or of its bands

_BANDS_PER_OCTAVE = 3
_BANDS = 30 * _BANDS_PER_OCTAVE
# The ages at which the bands start and end.
EDGES = np.concatenate(([0], 16 * 2 ** (np.arange(_BANDS) / _BANDS_PER_OCTAVE)))
WIDTHS = np.diff(EDGES)

_HALF_LIFE = 24_000  # stretches
_TRAFFIC_HALF_LIFE = 900  # the mix of kinds takes far less data than their hazards
_UNTRIED_HAZARD = 0.05  # a band's chance of a reuse, at an age that nothing has reached
_PRIOR = 16  # observations that it takes to move a factor
_SURPRISE = 80  # a deviance that chance and slow drift stay well under
_FORGETTING = 10  # each this much of deviance beyond _SURPRISE keeps 1/e of the old tallies
_MAX_GROUPS = 256  # under one trait


def _blur(octaves: float) -> Table:
    """A matrix that smooths a row over its neighbouring bands."""
    distance = np.subtract.outer(np.arange(_BANDS), np.arange(_BANDS)) / _BANDS_PER_OCTAVE
    weights: Table = np.exp(-0.5 * (distance / octaves) ** 2)
    return weights * (weights > 1e-6)


_FAMILY_BLUR, _TRAIT_BLUR = _blur(0.5), _blur(2)


class ReuseModel:
    def __init__(self, history: History) -> None:
        self.kinds = np.empty(0, np.intp)  # those with tallies, in order
        self.evidence = 0.0  # reuses seen since the traffic last changed
        self.clock, self.end = history.clock, history.end  # at the last update
        self._history = history
        self._reused = self._waited = np.zeros((0, 1))
        self._arrived = np.zeros(0)  # keys requested of late, for each kind
        self._families = np.zeros((3, 0))  # each family's hazards
        self._factors: list[Table] = []

    @property
    def traffic(self) -> Floats:
        """Each kind's share of the keys requested of late."""
        shares: Floats = self._arrived / self._arrived.sum()
        return shares

    @property
    def oldest_reuse(self) -> float:
        """The age by which all but a stray reuse have come."""
        by_age = self._reused.sum(axis=0).cumsum()
        return float(EDGES[by_age.searchsorted(by_age[-1] - 1) + 1])

    def hazards(self, kinds: Kinds) -> Table:
        """Expected reuses in each band, for a block that waits all through it."""
        family, groupings = traits(kinds)
        hazards: Table = self._families[family]
        for factor, group in zip(self._factors, groupings, strict=True):
            hazards *= factor[group]
        return hazards

    def update(self) -> None:
        """Tallies what has happened since the last update, and fits the model again."""
        history, ring = self._history, self._history.ring
        stretches = history.end - self.end
        rows, counts, clocks = history.take_reuses()
        np.subtract.at(ring["waiting"], rows, counts.astype(np.int32))
        used = history.newest_first()
        new, waiting = used[:stretches], used[ring["waiting"][used] > 0]

        # Each of these waited from the last update, or from its request if that came later, until
        # its reuse or until now.
        observed = np.concatenate((rows, waiting))
        used_at = ring["used_at"][observed]
        weights = ring["weight"][observed] * np.concatenate((counts, ring["waiting"][waiting]))
        until = np.concatenate((clocks, np.full(len(waiting), history.clock))) - used_at
        since = (self.clock - used_at).clip(0)
        row_of = self._extend(ring["kind"][np.concatenate((observed, new))], until.max(initial=0))
        kinds = row_of[ring["kind"][observed]]
        waited = self._time_waited(kinds, until, weights) - self._time_waited(kinds, since, weights)
        reuses = slice(len(rows))
        reused = self._tally(kinds[reuses], _band(until[reuses]), weights[reuses])
        waited = waited.clip(0)

        kept = np.exp(-max(self._deviance(reused, waited) - _SURPRISE, 0) / _FORGETTING)
        if kept < 1:
            # The traffic has changed. The old traffic's stretches will now wait for ever, and at
            # full weight they would go on teaching that nothing is reused.
            ring["weight"][used[stretches:]] *= kept
        fading = kept * 0.5 ** (stretches / _HALF_LIFE)
        self._reused = self._reused * fading + reused
        self._waited = self._waited * fading + waited
        self._arrived *= kept * 0.5 ** (stretches / _TRAFFIC_HALF_LIFE)
        self._arrived += np.bincount(row_of[ring["kind"][new]], ring["keys"][new], len(self.kinds))
        self.clock, self.end = history.clock, history.end
        self.evidence = (self.evidence + reused.sum()) * fading
        self._fit()

    def _extend(self, kinds: Kinds, age: int) -> Indices:
        """Gives the tallies these kinds and ages, and drops faded ones. Returns each kind's row."""
        alive = self._waited.sum(axis=1) + self._reused.sum(axis=1) > 1e-3
        present = np.zeros(KINDS, bool)
        present[kinds] = present[self.kinds[alive]] = True
        row_of: Indices = present.cumsum() - 1
        old, width = row_of[self.kinds[alive]], self._waited.shape[1]
        self.kinds = present.nonzero()[0]
        bands = min(max(width, int(_band(4 * age)) + 1), _BANDS)
        reused, waited = np.zeros((2, len(self.kinds), bands))
        arrived = np.zeros(len(self.kinds))
        reused[old, :width] = self._reused[alive]
        waited[old, :width] = self._waited[alive]
        arrived[old] = self._arrived[alive]
        self._reused, self._waited, self._arrived = reused, waited, arrived
        return row_of

    def _tally(self, rows: Indices, bands: Indices, weights: Floats) -> Table:
        shape = self._waited.shape
        sums = np.bincount(rows * shape[1] + bands, weights, self._waited.size)
        return cast(Table, sums.reshape(shape))

    def _time_waited(self, rows: Indices, ages: Counts, weights: Floats) -> Table:
        """Time spent in each band, in widths of that band, on the way from age 0 to these ages."""
        bands = _band(ages)
        stopped = self._tally(rows, bands, weights)
        partly = self._tally(rows, bands, weights * (ages - EDGES[bands]) / WIDTHS[bands])
        waited: Table = stopped[:, ::-1].cumsum(axis=1)[:, ::-1] - stopped + partly
        return waited

    def _deviance(self, reused: Table, waited: Table) -> float:
        """How unlike the past these reuses were, by family and rough age: a G-test."""
        family, _ = traits(self.kinds)
        spans = np.arange(0, waited.shape[1], 2 * _BANDS_PER_OCTAVE)
        seen, times = (
            np.array([np.add.reduceat(_pooled(family, t), spans, axis=1) + 1e-9 for t in tallies])
            for tallies in ((reused, self._reused), (waited, self._waited))
        )
        expected = times * seen.sum(axis=0) / times.sum(axis=0)
        return float(2 * (seen * np.log(seen / expected)).sum())

    def _fit(self) -> None:
        family, groupings = traits(self.kinds)
        reused, waited = self._reused, self._waited
        self._families = np.full((3, waited.shape[1]), _UNTRIED_HAZARD)
        self._families[: family.max() + 1] = _smoothed_ratio(
            _pooled(family, reused), _pooled(family, waited), _FAMILY_BLUR, _UNTRIED_HAZARD, 1
        )
        expected = waited * self._families[family]
        self._factors = []
        for group in groupings:
            present, group = np.unique(group, return_inverse=True)
            seen, predicted = _pooled(group, reused), _pooled(group, expected)
            level = ((seen.sum(axis=1) + _PRIOR) / (predicted.sum(axis=1) + _PRIOR))[:, None]
            factor = level * _smoothed_ratio(
                seen, predicted * level, _TRAIT_BLUR, _PRIOR / 2, _PRIOR / 2
            )
            expected *= factor[group]
            self._factors.append(np.ones((_MAX_GROUPS, waited.shape[1])))
            self._factors[-1][present] = factor


def _band(ages: Counts | int) -> Indices:
    octaves = np.log2(np.maximum(ages, 1) / EDGES[1])
    bands: Indices = (octaves * _BANDS_PER_OCTAVE + 1).astype(np.intp).clip(0, _BANDS - 1)
    return bands


def _pooled(groups: Groups, rows: Table) -> Table:
    """Adds up the rows of each group."""
    bands = rows.shape[1]
    cells = groups[:, None] * bands + np.arange(bands)
    return cast(Table, np.bincount(cells.ravel(), rows.ravel()).reshape(-1, bands))


def _smoothed_ratio(
    top: Table, bottom: Table, blur: Table, prior_top: float, prior_bottom: float
) -> Table:
    """top / bottom, each smoothed over the bands. With little data it is the priors' ratio."""
    bands = top.shape[1]
    # Unlike a matrix product, einsum wakes no BLAS threads.
    top, bottom = np.einsum("tvb,bc->tvc", (top, bottom), blur[:bands, :bands])
    ratio: Table = (top + prior_top) / (bottom + prior_bottom)
    return ratio
