"""The default policy: each block is kept for as long as blocks like it have been worth keeping.

A request is cut into stretches (history.py) of known kinds (kinds.py). The policy learns when each
kind returns (returns.py), prices that into a lifetime for each tier (lifetimes.py, tier.py), and
ranks blocks by when they expire (ranks.py). An expired block stays until its room is needed, so
with equal lifetimes this is LRU.

This file tells the requests apart. An engine makes several calls for one: it matches, perhaps
again while the request waits, then reads and puts. Only the first is news.
"""

import numpy as np

from kvstore.arrays import Array
from kvstore.keys import fingerprints
from kvstore_server.eviction.history import RING, History, Marks
from kvstore_server.eviction.lifetimes import Lifetimes
from kvstore_server.eviction.ranks import Ranks
from kvstore_server.eviction.returns import Returns
from kvstore_server.eviction.tier import SHORTEST
from kvstore_server.index import Index

_SMALL_READ, _MOST_DEFERRED = 8, 256  # blocks
_MOST_AWAITED = 256  # requests
_HOT_USES = 8  # more of them in quick succession change nothing
_LEAST_EVIDENCE = 32
_OFTEN, _SELDOM = 48, 384  # stretches between updates: at the start, and later
_SCANS = 128  # an update scans the ring, and may do so this often in a lap of it
_MOST_UNREAD_RUNS = 1 << 17


class Adaptive:
    def __init__(self, index: Index, ram_bytes: int = 0) -> None:
        """Give `ram_bytes` if RAM has flash below it, and it gets lifetimes of its own."""
        self._index, self._ram_bytes = index, ram_bytes
        self._history = History()
        self._returns = Returns(self._history)
        self._ranks = Ranks(index, tiered=ram_bytes > 0)
        self._deferred: list[int] = []
        self._awaited: dict[int, None] = {}  # the tips of requests that are yet to be stored

    def matched(self, digests: Array, slots: Array) -> None:
        self._asked(digests, slots, matched=True)

    def offered(self, digests: Array, slots: Array) -> None:
        self._asked(digests, slots, matched=False)

    def read(self, slots: Array) -> None:
        if len(slots) > _SMALL_READ:
            self.settle()
            self._read(slots)
        else:
            self._deferred += slots.tolist()
            if len(self._deferred) >= _MOST_DEFERRED:
                self.settle()

    def prefetched(self, slots: Array) -> None:
        self.settle()
        if len(slots):
            self._read(slots)
            self._ranks.keep_in_ram(slots)

    def added(self, slots: Array) -> None:
        if len(slots):
            marks = self._history.sample(self._index.fingerprint.take(slots))
            self._awaited.pop(marks.tip, None)
            if len(marks.keys) and not self._history.latest(marks.tip)[1]:  # it was not offered
                self._visit(marks, slots, new=True)
            else:
                self._renew(marks, slots, new=True)
            if self._ranks.node.front is not None and not self._ranks.node.turnover:
                self._update()

    def settle(self) -> None:
        if self._deferred:
            slots = np.array(list(dict.fromkeys(self._deferred)), np.intp)
            self._deferred = []
            self._read(slots)

    def recovered(self) -> None:
        self._ranks.recovered()
        self._history.make_room_for(self._index.count)

    def _asked(self, digests: Array, slots: Array, *, matched: bool) -> None:
        self.settle()
        if not len(slots):
            return
        marks = self._history.sample(fingerprints(digests))
        last, under_way = self._history.latest(marks.tip)
        stored = slots.item(-1) != 0
        awaited = last and (last.tip in self._awaited or (last.matched and not matched))
        if stored and not matched and (under_way or not len(marks.keys)):
            self._renew(marks, slots)
            self._ranks.straighten(slots[slots != 0])
        elif not len(marks.keys) or (under_way and awaited):
            if np.count_nonzero(slots):
                self._renew(marks, slots)
        elif not (stored and last and last.uses >= _HOT_USES and self._just_ranked(marks)):
            self._visit(marks, slots, matched=matched)
            if not slots.item(marks.stop(len(marks.keys)) - 1):
                self._awaited[marks.tip] = None
                if len(self._awaited) > _MOST_AWAITED:
                    del self._awaited[next(iter(self._awaited))]

    def _read(self, slots: Array) -> None:
        marks = self._history.sample(self._index.fingerprint.take(slots))
        last, under_way = self._history.latest(marks.tip)
        follows_match = last and under_way and last.matched
        if last and (follows_match or last.uses >= _HOT_USES) and self._just_ranked(marks):
            return
        if follows_match or not len(marks.keys):
            self._renew(marks, slots)
        else:
            self._visit(marks, slots)

    def _just_ranked(self, marks: Marks) -> bool:
        """Whether ranking these again would make next to no difference."""
        history = self._history
        since = history.clock - SHORTEST * self._turnover() * self._ranks.ram_scale
        for mark in marks.tip, marks.keys.item(0):
            stretch, _ = history.latest(mark)
            if not stretch or stretch.born < since or not stretch.life:
                return False
        return True

    def _visit(
        self, marks: Marks, slots: Array, *, matched: bool = False, new: bool = False
    ) -> None:
        """A new request."""
        history, ranks = self._history, self._ranks
        parts = history.visit(marks)
        ranks.advance(len(marks.keys) / self._turnover())
        stops = [marks.stop(part.stop) for part in parts]
        for part, stop in zip(parts, stops, strict=True):
            ranks.judge(part, held=not new and slots.item(stop - 1) != 0)
        lives = ranks.choose(parts)
        history.record(marks, parts, lives, matched)
        ranks.assign(slots, stops, lives, new=new)
        if self._update_is_due():
            self._update()

    def _renew(self, marks: Marks, slots: Array, *, new: bool = False) -> None:
        """Starts the lifetimes that these blocks were given again, and learns nothing from it."""
        stops, lives = [], []
        life = ram_life = 0.0
        for stop, stretch in self._history.last_stretches(marks):
            life, ram_life = max(life, stretch.life), max(ram_life, stretch.ram_life)
            stops.append(marks.stop(stop))
            lives.append((life, ram_life))
        if not stops:
            stops, lives = [len(slots)], [(1.0, self._ranks.ram_scale)]
        self._ranks.assign(slots, stops[::-1], lives[::-1], new=new)

    def _turnover(self) -> float:
        """Until the node is full, every block so far has lasted."""
        return self._ranks.node.turnover or self._history.clock or 1

    def _update_is_due(self) -> bool:
        history, returns = self._history, self._returns
        stretches, ever = history.end - returns.end, history.end - RING
        if stretches < max(min(ever // 8, _SELDOM), _OFTEN, min(ever, RING) // _SCANS):
            return False
        shortest = SHORTEST * self._turnover() * self._ranks.ram_scale
        return (
            history.clock - returns.clock >= shortest
            or stretches > RING // 8
            or history.unread_runs > _MOST_UNREAD_RUNS
        )

    def _update(self) -> None:
        index, history, returns, ranks = self._index, self._history, self._returns, self._ranks
        history.make_room_for(index.count)
        if not history.clock:
            return
        returns.update()
        full, ram_full = ranks.node.front is not None, ranks.ram.front is not None
        learned = (full or ram_full) and returns.evidence >= _LEAST_EVIDENCE
        lifetimes = Lifetimes(returns) if learned else None
        if full:
            ranks.node.plan(history, lifetimes, index.count)
        if ram_full and len(sizes := index.size[index.sample(256)]):
            ranks.ram.plan(history, lifetimes, self._ram_bytes / max(float(sizes.mean()), 1))
            ranks.ram_scale = min(ranks.ram.turnover / self._turnover(), 1)
