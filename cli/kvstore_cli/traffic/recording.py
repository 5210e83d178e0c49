"""Turns the calls that nodes have noted into the lines of a trace: one for each request.

A match begins a request. Its line is kept open for a while, since the engine may match the prompt
again while it waits, and may store more blocks after it. docs/cli.md gives the fields.
"""

import heapq
import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvstore.events import Event, Kind

_LATE_S = 10.0  # how long after it happened an event may come, and still be put in its place
_OPEN_S = 60.0


@dataclass(slots=True)
class _Line:
    number: int
    time: float
    ids: list[int]
    hits: int = 0
    matches: int = 1
    pending: bool = False  # an earlier request has yet to put the first block that this misses
    delay: int | None = None  # how many later lines had begun when it first stored a block
    output_ids: list[int] = field(default_factory=list)


@dataclass
class Totals:
    requests: int = 0
    matched_blocks: int = 0  # this and the next count every match, as a node does
    asked_blocks: int = 0
    stored_blocks: int = 0  # this and the next count every copy
    stored_bytes: int = 0


class Recording:
    """Blocks are numbered as they first appear, so nothing of their keys is written."""

    def __init__(self, write: Callable[[str], object], began: float) -> None:
        self.totals = Totals()
        self._write, self._began, self._time = write, began, began
        self._events: list[tuple[float, int, Event]] = []  # a heap, by time and then by arrival
        self._arrivals = itertools.count()
        self._ids: dict[int, int] = {}  # by fingerprint
        self._open: deque[_Line] = deque()
        self._lines = 0
        # Blocks that a match has missed and nobody has put since, with the first line that did.
        self._awaited: dict[int, _Line] = {}
        # Open lines, by their last block. The first has those whose prompt has yet to be put.
        self._waiting: dict[int, _Line] = {}
        self._ending_with: dict[int, _Line] = {}

    @property
    def distinct_blocks(self) -> int:
        return len(self._ids)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            heapq.heappush(self._events, (event.time, next(self._arrivals), event))

    def advance(self, now: float = math.inf) -> None:
        """Writes the lines that can no longer change. With no time, writes all."""
        while self._events and self._events[0][0] < now - _LATE_S:
            *_, event = heapq.heappop(self._events)
            self._time = max(self._time, event.time)
            if len(event.keys):
                (self._match if event.kind == Kind.MATCH else self._put)(event)
        while self._open and self._open[0].time < now - _LATE_S - _OPEN_S:
            self._close(self._open.popleft())

    def _match(self, event: Event) -> None:
        ids, hits = self._number(event.keys.tolist()), event.hits
        self.totals.matched_blocks += hits
        self.totals.asked_blocks += len(ids)
        pending = hits < len(ids) and ids[hits] in self._awaited
        line = self._waiting.get(ids[-1])
        if pending and line and (line.hits, line.ids) == (hits, ids):
            line.matches += 1
            return
        self.totals.requests += 1
        line = self._begin(ids)
        line.hits, line.pending = hits, pending
        self._waiting[ids[-1]] = self._ending_with[ids[-1]] = line
        for block in self._awaited.keys() & ids[:hits]:
            del self._awaited[block]
        for block in ids[hits:]:
            self._awaited.setdefault(block, line)

    def _put(self, event: Event) -> None:
        """Blocks that no match has named go after the request that they follow, or on their own."""
        keys, first_new = event.keys.tolist(), len(self._ids)
        before = self._ids.get(event.parent, -1)
        ids = self._number(keys)
        self.totals.stored_blocks += len(ids)
        self.totals.stored_bytes += len(ids) * event.block_bytes
        for block in ids:
            if (line := self._awaited.pop(block, None)) and line.delay is None:
                line.delay = self._lines - line.number
        if not (new := list(range(first_new, len(self._ids)))):
            return
        if position := ids.index(first_new):
            before = ids[position - 1]
        if line := self._ending_with.pop(before, None):
            (line.output_ids if line.matches else line.ids).extend(new)
        else:
            line = self._begin(new)
            line.matches = 0
        self._ending_with[new[-1]] = line

    def _begin(self, ids: list[int]) -> _Line:
        self._lines += 1
        self._open.append(line := _Line(self._lines, self._time, ids))
        return line

    def _number(self, keys: list[int]) -> list[int]:
        ids = self._ids
        return [ids.setdefault(key, len(ids)) for key in keys]

    def _close(self, line: _Line) -> None:
        for lines, ids in (
            (self._waiting, line.ids),
            (self._ending_with, line.output_ids or line.ids),
        ):
            if lines.get(ids[-1]) is line:
                del lines[ids[-1]]
        timestamp_ms = round((line.time - self._began) * 1000)
        fields: dict[str, object] = {
            "timestamp": timestamp_ms,
            "hash_ids": line.ids,
            "hits": line.hits,
        }
        if line.matches != 1:
            fields["matches"] = line.matches
        if line.pending:
            fields["pending"] = True
        if line.delay:
            fields["delay"] = line.delay
        if line.output_ids:
            fields["output_ids"] = line.output_ids
        self._write(json.dumps(fields) + "\n")
        line.ids = line.output_ids = []  # `_awaited` may have the line for good
