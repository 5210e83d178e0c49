"""Remembers recent requests in fixed memory, whether or not their blocks are still held.

A request leaves up to four stretches in a ring, and a table leads from each key to the stretch
that last used it. When a node holds too many blocks for the table, only a sample of the keys is
followed. Those are the *marks*, and all counts and times here are in marks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Array, run_starts
from kvstore_server.eviction.kinds import FRESH, SHARED, THREAD, TIP, kind_of

RING = 1 << 17
_TABLE = 1 << 20
_REACH = 8  # the table has room for this many times the blocks held
_MOST_BRANCHES = 4  # a prefix with more is shared, rather than part of one conversation
_MOST_RUNS = 5  # a request's own four stretches, and the one before
_IN_FLIGHT = 1024  # stretches; a request's calls are expected to fall within so many


class Stretch(NamedTuple):
    born: int
    tip: int  # the last mark of its request
    marks: int
    left: int  # marks that have not returned
    weight: float  # of each mark, as evidence
    life: float  # the policy's, as is the next
    ram_life: float
    kind: int
    uses: int
    turn: int
    role: int
    matched: bool


_FIELDS = "i8", "i8", "i4", "i4", "f4", "f4", "f4", "u2", "u2", "u2", "u1", "?"
STRETCH = np.dtype(list(zip(Stretch._fields, _FIELDS, strict=True)))


class Part(NamedTuple):
    """A stretch of the request at hand."""

    stop: int
    role: int
    kind: int
    uses: int
    turn: int
    age: int = 0  # of a thread
    whole: bool = False  # the request has nothing fresh

    @property
    def hot(self) -> bool:
        """Whether it has come back too often for that to be chance."""
        return self.uses >= (3 if self.whole else 8)


class Marks(NamedTuple):
    """The marks of a batch."""

    keys: Array
    positions: Array | None  # unless every key is a mark
    tip: int  # the last, if there is any

    def stop(self, count: int) -> int:
        """How many keys of the batch the first so many marks stand for."""
        return count if self.positions is None else self.positions.item(count - 1) + 1


class History:
    def __init__(self) -> None:
        self.clock = 0
        self.share = 1.0  # of keys that are marks
        self.ring = np.zeros(RING, STRETCH)
        self.end = RING  # the next stretch's serial number
        self.unread_runs = 0
        # An entry is key ^ serial, so any other key finds a serial that is out of range.
        self._table = np.full(_TABLE, -1, np.int64)
        self._returns: list[tuple[Array, Array, int, int]] = []

    def make_room_for(self, blocks: int) -> None:
        self.share = min(_TABLE / (_REACH * blocks + 1), 1.0)

    def sample(self, prints: Array) -> Marks:
        positions = None
        if self.share < 1:
            positions = (prints < np.uint64(self.share * 2**64)).nonzero()[0]
            prints = prints.take(positions)
        keys = prints.view(np.int64)
        return Marks(keys, positions, keys.item(-1) if len(keys) else 0)

    def latest(self, mark: int) -> tuple[Stretch | None, bool]:
        """The stretch that last used a mark, and whether its request may still be under way."""
        serial = self._table.item(mark % _TABLE) ^ mark
        if not 0 < self.end - serial <= min(RING, self.end - RING):
            return None, False
        return self._stretch(serial), self.end - serial <= _IN_FLIGHT

    def last_stretches(self, marks: Marks) -> Iterator[tuple[int, Stretch]]:
        """The stretches that last used these marks, from the end: where each stops, and its row."""
        known, runs, starts = self._look_up(marks.keys)
        return self._backwards(known, runs, starts)

    def visit(self, marks: Marks) -> list[Part]:
        """Notes which stretches a new request brings back, and cuts it into its own."""
        count = len(marks.keys)
        self.clock += count
        known, runs, starts = self._look_up(marks.keys)
        parts = []
        seen = turn = uses = gap = 0
        if len(known):
            self._returns.append((runs, starts, len(known), self.clock))
            self.unread_runs += len(runs)
            stretches = self._backwards(known, runs, starts)
            seen, anchor = next(stretches)
            uses, gap = anchor.uses + 1, self.clock - anchor.born
            turn = anchor.turn + 1 if uses <= _MOST_BRANCHES else 0
            for stop, head in stretches:
                if head.born != anchor.born or head.role == SHARED or head.uses > _MOST_BRANCHES:
                    kind = kind_of(SHARED, 0, head.uses + 1, self.clock - head.born)
                    parts.append(Part(stop, SHARED, kind, head.uses + 1, turn))
                    break
            kind = kind_of(THREAD, turn, uses, gap, count - seen)
            parts.append(Part(seen, THREAD, kind, uses, turn, gap, seen == count))
        if count - seen > 1:
            kind = kind_of(FRESH, turn, uses, gap, count - seen)
            parts.append(Part(count - 1, FRESH, kind, 0, turn))
        if count > seen:
            parts.append(Part(count, TIP, kind_of(TIP), 0, turn))
        return parts

    def record(
        self, marks: Marks, parts: list[Part], lives: list[tuple[float, float]], matched: bool
    ) -> None:
        entries = np.empty_like(marks.keys)
        start = 0
        for (stop, role, kind, uses, turn, _, _), life in zip(parts, lives, strict=True):
            count = stop - start
            # A stretch's marks mostly return together, so they make far fewer observations.
            weight = 0.25 * count**-0.5
            self.ring[self.end % RING] = (
                *(self.clock, marks.tip, count, count, weight, *life),
                *(kind, min(uses, 255), min(turn, 255), role, matched),
            )
            entries[start:stop] = self.end
            self.end += 1
            start = stop
        self._table[marks.keys & (_TABLE - 1)] = entries ^ marks.keys

    def take_returns(self) -> tuple[Array, Array, Array]:
        """Since the last call: the ring's rows that marks returned from, how many, and when."""
        if not self._returns:
            return np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.intp)
        runs, starts, lengths, clocks = zip(*self._returns, strict=True)
        self._returns, self.unread_runs = [], 0
        each = list(map(len, runs))
        offsets = np.cumsum((0, *lengths))
        counts = np.diff(np.concatenate(starts) + offsets[:-1].repeat(each), append=offsets[-1])
        serials = np.concatenate(runs)
        kept = serials >= self.end - RING
        return serials[kept] % RING, counts[kept], np.repeat(clocks, each)[kept]

    def newest_first(self) -> Array:
        """The rows of the ring that are in use."""
        return np.arange(self.end - 1, max(self.end - RING, RING) - 1, -1) % RING

    def turnover(self, capacity: float) -> tuple[float, bool]:
        """The age at which LRU would evict with room for so many marks.

        If the ring does not reach even half as far back, this is only a guess, and says False.
        """
        rows = self.newest_first()
        waiting = self.ring["left"][rows].clip(0).cumsum()
        last = min(int(waiting.searchsorted(capacity)), len(rows) - 1)
        stretch = Stretch._make(self.ring.item(rows[last]))
        share = max(waiting.item(last), 1) / capacity
        return (self.clock - stretch.born + stretch.marks) / share, share >= 0.5

    def _look_up(self, keys: Array) -> tuple[Array, Array, Array]:
        """Which marks are remembered, and their runs: each one's serial, and start among those."""
        serials = self._table.take(keys & (_TABLE - 1)) ^ keys
        oldest = max(self.end - RING, RING)
        known = ((serials - oldest).view(np.uint64) < self.end - oldest).nonzero()[0]
        if not len(known):
            return known, known, known
        if len(known) < len(keys):
            serials = serials.take(known)
        starts = run_starts(serials[1:] == serials[:-1])
        return known, serials.take(starts), starts

    def _backwards(self, known: Array, runs: Array, starts: Array) -> Iterator[tuple[int, Stretch]]:
        stop = len(known)
        for run in range(len(runs))[: -_MOST_RUNS - 1 : -1]:
            yield known.item(stop - 1) + 1, self._stretch(runs.item(run))
            stop = starts.item(run)

    def _stretch(self, serial: int) -> Stretch:
        return Stretch._make(self.ring.item(serial % RING))
