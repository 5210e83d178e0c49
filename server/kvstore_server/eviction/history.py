"""Remembers recent requests in fixed memory, whether or not their blocks are still stored.

A *stretch* is a run of a request's blocks that have the same past. Each request leaves up to four
in a ring, and a table leads from each key to the stretch that last used it. So when a key comes
again, the history knows which stretch is reused, and at what age, even if the block was evicted.

When a node stores too many blocks for the table, only a fixed share of all keys is followed: the
*sampled keys*. Every count here is of those. So is time: the clock ticks for each one requested.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Fingerprints, Positions, run_starts
from kvstore_server.eviction.kinds import CONTINUED, FRESH, LAST, SHARED, kind_of

SampledKeys = NDArray[np.int64]  # fingerprints, as signed numbers
Serials = NDArray[np.int64]  # stretches are numbered as they come; a serial % RING is a row
Rows = NDArray[np.intp]  # of the ring
Counts = NDArray[np.intp]  # of sampled keys; times too are such counts

RING = 1 << 17  # rows
_TABLE = 1 << 20  # entries
_REACH = 8  # the table has room for this many times the blocks stored
_MAX_BRANCHES = 4  # a prefix with more continuations is shared, rather than one conversation's
_MAX_RUNS = 5  # how far back to look: the previous request's four stretches, and the one before
_IN_FLIGHT = 1024  # all calls of one request are expected within this many stretches


class PastStretch(NamedTuple):
    """A row of the ring."""

    used_at: int  # the clock at its request
    last_key: int  # of its whole request, which this identifies
    keys: int  # how many it has
    waiting: int  # how many of them have not been reused yet
    weight: float  # of each key, as evidence
    lifetime: float  # that the policy gave it in the node
    ram_lifetime: float  # and in RAM above flash
    kind: int
    uses: int
    turn: int
    role: int
    matched: bool  # its request began with a match


_FIELDS = "i8", "i8", "i4", "i4", "f4", "f4", "f4", "u2", "u2", "u2", "u1", "?"
PAST_STRETCH = np.dtype(list(zip(PastStretch._fields, _FIELDS, strict=True)))


class Stretch(NamedTuple):
    """A stretch of the request at hand. kinds.py explains the fields that make its kind."""

    stop: int  # where it ends among the request's sampled keys
    role: int
    kind: int
    uses: int
    turn: int
    age: int = 0  # if it is CONTINUED: the time since its last use
    whole: bool = False  # if it is CONTINUED: the request has nothing fresh

    @property
    def hot(self) -> bool:
        """Whether it has been reused too often for that to be chance."""
        return self.uses >= (3 if self.whole else 8)


class KeySample(NamedTuple):
    """The sampled keys of a batch."""

    keys: SampledKeys
    positions: Positions | None  # in the batch; None if every key is sampled
    last_key: int  # 0 if there is none

    def stop(self, count: int) -> int:
        """Where in the batch the first `count` sampled keys end."""
        return count if self.positions is None else self.positions.item(count - 1) + 1


class History:
    def __init__(self) -> None:
        self.clock = 0
        self.share = 1.0  # of all keys, that are sampled
        self.ring = np.zeros(RING, PAST_STRETCH)
        self.end = RING  # the next stretch's serial number
        self.untallied_runs = 0  # in `_reuses`
        # An entry is key ^ serial. The same key gets the serial back. Another key that lands on the
        # entry gets a number outside the ring, so the table need not store keys.
        self._table = np.full(_TABLE, -1, np.int64)
        self._reuses: list[tuple[Serials, Positions, int, int]] = []  # see `take_reuses`

    def make_room_for(self, blocks: int) -> None:
        """Samples few enough keys for the table to cover a node that stores this many blocks."""
        self.share = min(_TABLE / (_REACH * blocks + 1), 1.0)

    def sample(self, fingerprints: Fingerprints) -> KeySample:
        positions = None
        if self.share < 1:
            positions = (fingerprints < np.uint64(self.share * 2**64)).nonzero()[0]
            fingerprints = fingerprints.take(positions)
        keys = fingerprints.view(np.int64)
        return KeySample(keys, positions, keys.item(-1) if len(keys) else 0)

    def latest(self, key: int) -> tuple[PastStretch | None, bool]:
        """The stretch that last used a key, and whether its request may still be under way."""
        serial = self._table.item(key % _TABLE) ^ key
        if not 0 < self.end - serial <= min(RING, self.end - RING):
            return None, False
        return self._stretch(serial), self.end - serial <= _IN_FLIGHT

    def past_stretches(self, sample: KeySample) -> Iterator[tuple[int, PastStretch]]:
        """The stretches that last used these keys, last first, each with where it stops here."""
        known, runs, starts = self._look_up(sample.keys)
        return self._backwards(known, runs, starts)

    def split_request(self, sample: KeySample) -> list[Stretch]:
        """Cuts a new request into stretches, and notes which past ones it reuses."""
        count = len(sample.keys)
        self.clock += count
        known, runs, starts = self._look_up(sample.keys)
        stretches = []
        seen = turn = uses = gap = 0
        if len(known):
            self._reuses.append((runs, starts, len(known), self.clock))
            self.untallied_runs += len(runs)
            # The request that last used its last known key is the one that it continues.
            past = self._backwards(known, runs, starts)
            seen, previous = next(past)
            uses, gap = previous.uses + 1, self.clock - previous.used_at
            turn = previous.turn + 1 if uses <= _MAX_BRANCHES else 0
            # Going back from there, the shared prefix ends where other requests have a part.
            for stop, head in past:
                other_request = head.used_at != previous.used_at
                if other_request or head.role == SHARED or head.uses > _MAX_BRANCHES:
                    kind = kind_of(SHARED, 0, head.uses + 1, self.clock - head.used_at)
                    stretches.append(Stretch(stop, SHARED, kind, head.uses + 1, turn))
                    break
            kind = kind_of(CONTINUED, turn, uses, gap, count - seen)
            stretches.append(Stretch(seen, CONTINUED, kind, uses, turn, gap, seen == count))
        if count - seen > 1:
            kind = kind_of(FRESH, turn, uses, gap, count - seen)
            stretches.append(Stretch(count - 1, FRESH, kind, 0, turn))
        if count > seen:
            stretches.append(Stretch(count, LAST, kind_of(LAST), 0, turn))
        return stretches

    def record(
        self,
        sample: KeySample,
        stretches: list[Stretch],
        lifetimes: list[tuple[float, float]],
        matched: bool,
    ) -> None:
        """Puts a request's stretches in the ring, and points its keys at them."""
        entries = np.empty_like(sample.keys)
        start = 0
        for stretch, pair in zip(stretches, lifetimes, strict=True):
            count = stretch.stop - start
            # A stretch's keys are mostly reused together, so they count as far fewer observations.
            weight = 0.25 * count**-0.5
            self.ring[self.end % RING] = (  # the fields of PastStretch
                *(self.clock, sample.last_key, count, count, weight, *pair, stretch.kind),
                *(min(stretch.uses, 255), min(stretch.turn, 255), stretch.role, matched),
            )
            entries[start : stretch.stop] = self.end
            self.end += 1
            start = stretch.stop
        self._table[sample.keys & (_TABLE - 1)] = entries ^ sample.keys

    def take_reuses(self) -> tuple[Rows, Counts, Counts]:
        """The reuses since the last call: of which rows, how many keys of each, and when."""
        if not self._reuses:
            return np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.intp)
        runs, starts, lengths, clocks = zip(*self._reuses, strict=True)
        self._reuses, self.untallied_runs = [], 0
        each = list(map(len, runs))
        offsets = np.cumsum((0, *lengths))
        counts = np.diff(np.concatenate(starts) + offsets[:-1].repeat(each), append=offsets[-1])
        serials = np.concatenate(runs)
        kept = serials >= self.end - RING
        return serials[kept] % RING, counts[kept], np.repeat(clocks, each)[kept]

    def newest_first(self) -> Rows:
        """The rows of the ring that are in use."""
        return np.arange(self.end - 1, max(self.end - RING, RING) - 1, -1) % RING

    def turnover(self, capacity: float) -> tuple[float, bool]:
        """The age at which LRU would evict with room for this many sampled keys.

        If the ring does not reach even half as far back, this is only a guess, and says False.
        """
        rows = self.newest_first()
        waiting = self.ring["waiting"][rows].clip(0).cumsum()
        last = min(int(waiting.searchsorted(capacity)), len(rows) - 1)
        stretch = PastStretch._make(self.ring.item(rows[last]))
        share = max(waiting.item(last), 1) / capacity
        return (self.clock - stretch.used_at + stretch.keys) / share, share >= 0.5

    def _look_up(self, keys: SampledKeys) -> tuple[Positions, Serials, Positions]:
        """Where the remembered keys are, and their *runs*: those last used by one stretch.

        It gives each run's serial, and its start among the remembered keys.
        """
        serials = self._table.take(keys & (_TABLE - 1)) ^ keys
        oldest = max(self.end - RING, RING)
        known = ((serials - oldest).view(np.uint64) < self.end - oldest).nonzero()[0]
        if not len(known):
            return known, known, known
        if len(known) < len(keys):
            serials = serials.take(known)
        starts = run_starts(serials[1:] == serials[:-1])
        return known, serials.take(starts), starts

    def _backwards(
        self, known: Positions, runs: Serials, starts: Positions
    ) -> Iterator[tuple[int, PastStretch]]:
        stop = len(known)
        for run in range(len(runs))[: -_MAX_RUNS - 1 : -1]:
            yield known.item(stop - 1) + 1, self._stretch(runs.item(run))
            stop = starts.item(run)

    def _stretch(self, serial: int) -> PastStretch:
        return PastStretch._make(self.ring.item(serial % RING))
