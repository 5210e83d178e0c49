"""Learns the *hit density* of each kind of stretch at each age: hits for the room-time they take.

This is a survival model. Ages are cut into *bands*, two to each doubling. For each kind and band
it tallies the reuses, and the time that blocks spent waiting at that age. Their ratio is the
*hazard*. Most kinds are too rare to go by their own tallies, so a hazard is fitted as a product of
factors, one for each of the kind's traits. A factor stays near 1 until it has evidence.

A block's hit density is the best ratio of hits to time that keeping it for some while would give.
So a conversation that is due back in a minute is worth keeping now. Hits and room both grow with a
block's size, so the order is the best for bytes as well.
"""

from math import ceil

import numpy as np
from numpy.typing import NDArray

from kvstore_server.eviction.history import RING, History, Stretch
from kvstore_server.eviction.kinds import (
    CONTINUED,
    FIRST_SHARED_LEVEL,
    FRESH,
    GROWTHS,
    LAST,
    LEVELS,
    MAX_KINDS,
    Kind,
)

Table = NDArray[np.float64]  # a row for each kind, and a column for each band
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Counts = NDArray[np.intp]

_EDGES = np.unique(np.append(0, np.ceil(2 ** (np.arange(37) / 2)))).astype(np.intp)  # of the bands
_WIDTHS = np.diff(_EDGES)
_BANDS = len(_WIDTHS)
_BAND_OF_AGE = np.arange(_BANDS, dtype=np.uint8).repeat(_WIDTHS)
_GAP_OF_BAND = np.round(2 * np.log2(_EDGES[1:])).astype(np.intp)  # on the scale of `Kind.gap`
_GROUPS = 4 * LEVELS  # no trait has more

_UNTRIED_HAZARD = 0.1 / (_EDGES[1:] + 4)  # it falls with age, so with no evidence this is LRU
_PRIOR = 5.0  # reuses: the evidence that it takes to move a factor halfway from 1
_HALF_LIFE = 8000  # requests, over which tallies fade
_HORIZONS = 2, 3, 5, 8, 12, 18  # for how many bands a block might be kept
_MIN_INTERVAL, _USUAL_INTERVAL = 8, 256  # requests between fits: at the start, and later
_MOST_TALLIED = 1 << 16  # rows at a time, which bounds the pause
_MAX_UNTALLIED = 1 << 17  # bounds their memory


class ReuseModel:
    def __init__(self, history: History) -> None:
        self.evidence = 0.0  # reuses, of late
        self.hot = np.zeros(MAX_KINDS, bool)  # by number
        self._history = history
        self._numbers: dict[Kind, int] = {}
        self._kinds = np.zeros((MAX_KINDS, len(Kind._fields)), np.uint8)  # by number
        self._before = np.zeros(MAX_KINDS, np.intp)  # the kind that comes before it in a prompt
        self._reused, self._waited, self._density = np.zeros((3, MAX_KINDS, _BANDS))
        self._factors: Floats | None = None  # None if the tallies have changed since their fit
        self._fitted = 0  # how many kinds have their densities
        self._untallied: list[int] = []  # for each reuse: a serial, how many blocks, and the clock
        self._tallied_at = self._tallied_for = 0
        self.number(Kind(FRESH))  # 0, for blocks that were recovered from flash

    def number(self, kind: Kind) -> int:
        """Kinds are numbered as they first come."""
        if (number := self._numbers.get(kind)) is None:
            has_head = kind.role > (CONTINUED if kind.use_level else FRESH)
            before = self.number(kind._replace(role=kind.role - 1)) if has_head else None
            number = self._numbers[kind] = len(self._numbers)
            self._kinds[number], self._before[number] = kind, number if before is None else before
            self.hot[number] = kind.hot
        return number

    def start_at(self, clock: int) -> None:
        self._tallied_at = clock

    def observe(self, reuses: list[Stretch], clock: int) -> None:
        for start, stop, serial in reuses:
            self._untallied += serial, stop - start, clock
        # A tally scans the ring, so it is rarer when that is long.
        rows = self._history.end - self._history.start
        interval = max(min(self._tallied_for // 8, _USUAL_INTERVAL), _MIN_INTERVAL, rows // 256)
        if clock - self._tallied_at >= interval or len(self._untallied) > _MAX_UNTALLIED:
            self._tally(clock)

    def density(self, kinds: NDArray[np.uint16], ages: Floats) -> Floats:
        """From 0 to 1."""
        if self._factors is None:
            self._factors, self._fitted = self._fit(), 0
        if self._fitted < len(self._numbers):
            new, self._fitted = slice(self._fitted, len(self._numbers)), len(self._numbers)
            self._density[new] = _densities(_hazards(self._factors, _traits(self._kinds[new])))
            for _ in FRESH, LAST:  # a tail is useless without its head, so it is never worth more
                self._density[new] = self._density[new].clip(max=self._density[self._before[new]])
        cells = kinds.astype(np.intp) * _BANDS + _band(ages.astype(np.intp))
        return self._density.take(cells)

    def _tally(self, clock: int) -> None:
        """Counts what has happened since the last tally."""
        history, elapsed = self._history, clock - self._tallied_at
        rows, counts, clocks = self._take_untallied()
        np.subtract.at(history.waiting, rows, counts.astype(np.int32))
        # Of a long ring, a sample stands for the rest. With an odd step it has all the roles.
        length = history.end - history.start
        first = clock % (step := ceil(length / _MOST_TALLIED) | 1)
        waiting = (history.waiting[first:length:step] > 0).nonzero()[0] * step + first
        # Each of these waited from the last tally, or from its request if that came later, until
        # its reuse or until now.
        observed = np.concatenate((rows, waiting))
        used_at, kinds = history.used_at[observed], history.kind[observed].astype(np.intp)
        until = np.concatenate((clocks, np.full(len(waiting), clock))) - used_at
        since = (self._tallied_at - used_at).clip(0)
        # A stretch's blocks are mostly reused together, so they count as far fewer observations:
        # one for a stretch of the usual length, however small the blocks are.
        blocks = np.concatenate((counts, history.waiting[waiting] * step))
        weights = blocks / np.sqrt(history.blocks[observed] * history.usual_length)
        waited = self._time_waited(kinds, until, weights) - self._time_waited(kinds, since, weights)
        reuses = slice(len(rows))
        reused = self._sum(kinds[reuses], _band(until[reuses] - 1), weights[reuses])

        fading, known = 0.5 ** (elapsed / _HALF_LIFE), slice(len(self._numbers))
        self._reused[known] = self._reused[known] * fading + reused
        self._waited[known] = self._waited[known] * fading + waited.clip(0)
        self.evidence = self.evidence * fading + reused.sum()
        self._tallied_at, self._tallied_for, self._factors = (
            clock,
            self._tallied_for + elapsed,
            None,
        )

    def _take_untallied(self) -> tuple[Indices, Counts, Counts]:
        """The reuses since the last tally: of which rows, how many blocks of each, and when."""
        serials, counts, clocks = np.array(self._untallied, np.intp).reshape(-1, 3).T
        self._untallied = []
        kept = serials >= self._history.start
        return serials[kept] % RING, counts[kept], clocks[kept]

    def _sum(self, kinds: Indices, bands: NDArray[np.uint8], weights: Floats) -> Table:
        sums = np.bincount(kinds * _BANDS + bands, weights, len(self._numbers) * _BANDS)
        return sums.reshape(-1, _BANDS).astype(np.float64)

    def _time_waited(self, kinds: Indices, ages: Counts, weights: Floats) -> Table:
        """The time spent in each band, on the way from age 0 to these ages."""
        bands = _band(ages)
        stopped = self._sum(kinds, bands, weights)
        partly = self._sum(kinds, bands, weights * (ages - _EDGES[bands]))
        waited: Table = (_from_each_band_on(stopped) - stopped) * _WIDTHS + partly
        return waited

    def _fit(self) -> Floats:
        """A factor for each group of each trait: its reuses over those that the others predict."""
        known = slice(len(self._numbers))
        seen = self._waited[known] > 1e-6
        reused, expected = self._reused[known][seen], (self._waited[known] * _UNTRIED_HAZARD)[seen]
        traits = [np.broadcast_to(trait, seen.shape)[seen] for trait in _traits(self._kinds[known])]
        factors = np.ones((len(traits), _GROUPS))
        for _ in range(2):
            for number, (factor, groups) in enumerate(zip(factors, traits, strict=True)):
                expected /= factor[groups]
                blur = (0.5, 1, 0.5) if number < 2 else (1,)  # neighbouring ages are alike
                actual, predicted = (
                    np.convolve(np.bincount(groups, tally, _GROUPS), blur, "same")
                    for tally in (reused, expected)
                )
                prior = _PRIOR if number else 1
                factor[:] = (actual + prior) / (predicted + prior)
                expected *= factor[groups]
        return factors


def _traits(kinds: NDArray[np.uint8]) -> list[Indices]:
    """Each kind's group at each age, under five traits. A group pools its evidence.

    They are the age, the age over the kind's usual gap, the role, the use level and the growth.
    Shared prefixes, conversations and last blocks are pooled apart.
    """
    role, level, gap, growth = kinds.T.astype(np.intp)[:, :, None]
    family = np.where(role == LAST, 2, level < FIRST_SHARED_LEVEL)
    lateness = np.where(gap > 0, (_GAP_OF_BAND - gap).clip(-8, 12) + 10, 0)
    return [
        np.arange(_BANDS),
        (family == 0) * 32 + lateness,
        role * 2 + (level == 0),
        family * LEVELS + level,
        (family * 2 + (level == 0)) * GROWTHS + growth,
    ]


def _hazards(factors: Floats, traits: list[Indices]) -> Table:
    hazards = _UNTRIED_HAZARD
    for factor, groups in zip(factors, traits, strict=True):
        hazards = hazards * factor[groups]
    return hazards


def _densities(hazards: Table) -> Table:
    reuses = (hazards * _WIDTHS).clip(1e-9, 4)  # expected, of a block that waits all through a band
    hits = np.exp(reuses - reuses.cumsum(axis=1)) * -np.expm1(-reuses)
    density: Table = reuses / _WIDTHS
    hits, stay = _from_each_band_on(hits), _from_each_band_on(hits / density)
    for bands in _HORIZONS:
        now, then = np.s_[:, :-bands], np.s_[:, bands:]
        kept = (hits[now] - hits[then]) / (stay[now] - stay[then] + 1e-300)
        density[now] = np.maximum(density[now], kept)
    return density.clip(max=1)


def _from_each_band_on(table: Table) -> Table:
    return table[:, ::-1].cumsum(axis=1)[:, ::-1]


def _band(ages: Counts) -> NDArray[np.uint8]:
    return _BAND_OF_AGE.take(ages, mode="clip")
