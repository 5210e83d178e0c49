"""Reads each block from one of its holders, from the next if that fails, and hedges a slow one.

A hedge is a second read of the same blocks from other nodes, into buffers of its own. The caller's
buffers are written by one node at a time, and always a whole block from its start, so no block is
made of two copies.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from kvstore.arrays import Positions, among
from kvstore_client.deadline import Deadline
from kvstore_client.node import reads
from kvstore_client.routing.jobs import Job, stop, take_turns, wait_for_all, wait_for_one
from kvstore_client.routing.lookup import Cells, Lookup
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.sinks import Sink

_LEAST_DELAY_S = 0.03
_SLOW = 4  # times the usual
_FIXED_BYTES = 256 << 10  # a read's fixed cost is about that of moving this much
_MOST_HEDGED_BYTES = 256 << 20


class ReadTimes:
    """How long reads take. When all nodes slow down, so does hedging, which would add load."""

    def __init__(self) -> None:
        self.block_bytes = 0  # lately; a `get` is not told the size of its blocks
        self._s_per_byte = 2e-9

    def note(self, seconds: float, size_bytes: int, blocks: int, nodes: int = 1) -> None:
        self.block_bytes = size_bytes // blocks
        self._s_per_byte += (seconds / (size_bytes + nodes * _FIXED_BYTES) - self._s_per_byte) / 8

    def slow_s(self, size_bytes: int) -> float:
        return max(_SLOW * self._s_per_byte * (size_bytes + _FIXED_BYTES), _LEAST_DELAY_S)


class PrivateRead(NamedTuple):
    """A read into buffers of its own: a hedge, or a direct get that is late."""

    rows: Positions
    job: Job[list[Any]]

    @property
    def whole(self) -> bool:
        return (blocks := self.job.result()) is not None and None not in blocks


@dataclass(eq=False)
class _NodeRead:
    """The rows that are being read from one node."""

    rows: Positions
    cells: Cells  # one for each row, but none on a near node, which is not in the lookup
    size_bytes: int
    job: Job[None]
    hedge_at: float
    hedges: list[PrivateRead] = field(default_factory=list)

    @property
    def beaten(self) -> bool:
        """Whether it still runs although its hedges have all of its blocks."""
        running = not (self.job.done or self.job.deadline.cancelled)
        return running and bool(self.hedges) and all(hedge.whole for hedge in self.hedges)

    def cancel_hedges(self) -> None:
        """There is no need to wait for them, as they touch nothing of the caller's."""
        for hedge in self.hedges:
            hedge.job.cancel()


class HedgedRead:
    def __init__(
        self,
        lookup: Lookup,
        sink: Sink,
        times: ReadTimes,
        deadline: Deadline,
        under_way: dict[ProbedNode, PrivateRead],
    ) -> None:
        """What a get that is `under_way` has asked of its node is not asked of that node again."""
        self._under_way = under_way
        self._lookup, self._sink, self._times, self._deadline = lookup, sink, times, deadline
        self._reads: list[_NodeRead] = []

    def run(self, rows: Positions, near_rows: Positions) -> None:
        """Reads `rows` from their holders, and `near_rows` from the near node or else likewise."""
        try:
            if len(near_rows) and (near := self._lookup.topology.near):
                self._add(near, near_rows, cells=rows[:0])
            self._add_holders(rows)
            # The last is the one that this thread is sure to do, so that should be the largest.
            jobs = [read.job for read in sorted(self._reads, key=lambda read: read.size_bytes)]
            size_bytes = sum(read.size_bytes for read in self._reads)
            take_turns(jobs, size_bytes, self._supervise, self._deadline)
        finally:
            for read in self._reads:
                read.cancel_hedges()
            stop(read.job for read in self._reads)
            self._reads.clear()  # a cycle through their jobs would keep the caller's buffers alive

    def _supervise(self) -> None:
        while True:
            for read in list(self._reads):
                if read.beaten:
                    read.job.node.note("hedged", "another copy was read instead", len(read.rows))
                    read.job.cancel()
                if read.job.done:
                    self._finish(read)
                elif monotonic() >= read.hedge_at:
                    self._hedge(read)
            if not self._reads or self._deadline.remaining_s <= 0:
                return
            self._wait()

    def _wait(self) -> None:
        jobs: list[Job[Any]] = [read.job for read in self._reads]
        jobs += (hedge.job for read in self._reads for hedge in read.hedges if not hedge.job.done)
        if not any(read.beaten for read in self._reads):
            wait_for_one(jobs, self._deadline, min(read.hedge_at for read in self._reads))

    def _finish(self, read: _NodeRead) -> None:
        """Takes what its hedges have, and turns to other holders for what is still missing."""
        read.job.result()  # raises what its thread raised
        for hedge in read.hedges:
            if hedge.whole:
                self._sink.adopt(hedge.rows, hedge.job.result() or [], self._deadline)
        read.cancel_hedges()
        self._reads.remove(read)
        if not (hit := self._sink.hit[read.rows]).all() and self._deadline.remaining_s > 0:
            self._lookup.held.put(read.cells[~hit[: len(read.cells)]], False)
            self._lookup.wait()
            for other in self._add_holders(read.rows[~hit]):
                other.job.start()

    def _add_holders(self, rows: Positions) -> list[_NodeRead]:
        lookup = self._lookup
        by_node = lookup.cells_by_node(lookup.cells_to_read(rows))
        return [self._add(node, cells // lookup.width, cells) for node, cells in by_node]

    def _add(self, node: ProbedNode, rows: Positions, cells: Cells) -> _NodeRead:
        size_bytes = self._sink.bytes_of(rows) or len(rows) * self._times.block_bytes
        slow_s = min(self._times.slow_s(size_bytes), self._deadline.remaining_s / 2)
        job: Job[None] = Job(node, partial(self._read, node, rows), self._deadline)
        self._reads.append(read := _NodeRead(rows, cells, size_bytes, job, monotonic() + slow_s))
        return read

    def _read(self, node: ProbedNode, rows: Positions, deadline: Deadline) -> None:
        began = monotonic()
        earlier = self._under_way.pop(node, None)
        if len(rest := self._take_over(earlier, rows, deadline) if earlier else rows):
            self._sink.read(node, rest, deadline)
        if self._sink.hit[rows].all():
            self._times.note(monotonic() - began, self._sink.bytes_of(rows), len(rows))

    def _take_over(self, earlier: PrivateRead, rows: Positions, deadline: Deadline) -> Positions:
        """Waits for a get, and takes what it has of these rows. Returns those that it leaves."""
        deadline.on_cancel(earlier.job.cancel)
        wait_for_all([earlier.job], deadline)
        stop([earlier.job])
        if not (blocks := earlier.job.result()):
            return rows
        places = among(earlier.rows, rows).nonzero()[0]
        self._sink.adopt(earlier.rows[places], [blocks[place] for place in places], deadline)
        return rows[~among(rows, earlier.rows)]

    def _hedge(self, read: _NodeRead) -> None:
        """Only if the other nodes have it all, since the slow read has to be given up whole."""
        lookup, read.hedge_at = self._lookup, math.inf
        if read.size_bytes > _MOST_HEDGED_BYTES:
            return
        lookup.take_answers()
        if len(cells := lookup.cells_to_read(read.rows, but=read.cells)) < len(read.rows):
            lookup.widen(read.rows)
            cells = lookup.cells_to_read(read.rows, but=read.cells)
        if len(cells) == len(read.rows):
            for node, rows in lookup.rows_by_node(cells).items():
                job = Job(node, partial(reads.get, node, lookup.keys[rows]), self._deadline)
                job.start()
                read.hedges.append(PrivateRead(rows, job))
