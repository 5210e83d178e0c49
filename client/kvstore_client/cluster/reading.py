"""Reads each block from one of its holders, from the next if that fails, and hedges a slow one.

A hedge reads into buffers of its own. The caller's are written by one node at a time, and always a
whole block from its start, so no block is made of two copies.
"""

from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore_client.cluster.jobs import Job, stop, take_turns, wait_for_one
from kvstore_client.cluster.lookup import Lookup
from kvstore_client.cluster.peer import Peer
from kvstore_client.cluster.sinks import Sink
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient

_LEAST_DELAY_S = 0.03
_LOOK_S, _HEDGING_LOOK_S = 0.05, 0.005  # how often a thread that is reading looks at the others
_SLOW = 4  # times the usual
_FIXED_BYTES = 256 << 10  # a read's fixed cost is about that of moving this much
_MOST_HEDGED_BYTES = 256 << 20


class Pace:
    """How long reads take. When all nodes slow down, so does hedging, which would add load."""

    def __init__(self) -> None:
        self.block_bytes = 0  # lately; a `get` is not told the size of its blocks
        self._s_per_byte = 2e-9

    def note(self, seconds: float, size_bytes: int, blocks: int) -> None:
        self.block_bytes = size_bytes // blocks
        self._s_per_byte += (seconds / (size_bytes + _FIXED_BYTES) - self._s_per_byte) / 8

    def slow_s(self, size_bytes: int) -> float:
        return max(_SLOW * self._s_per_byte * (size_bytes + _FIXED_BYTES), _LEAST_DELAY_S)


@dataclass(eq=False)
class _Share:
    """The rows that are being read from one node."""

    rows: Array
    cells: Array  # one for each row, but none on a near node
    size_bytes: int
    job: Job
    hedge_at: float
    hedges: list[tuple[Array, Job]] = field(default_factory=list)


class Reading:
    def __init__(self, lookup: Lookup, sink: Sink, pace: Pace, deadline: Deadline) -> None:
        self._lookup, self._sink, self._pace, self._deadline = lookup, sink, pace, deadline
        self._shares: list[_Share] = []

    def run(self, rows: Array, near: tuple[Peer, Array] | None = None) -> None:
        """`near` is a node, and further rows to read from it before any holder is tried."""
        try:
            if near and len(near[1]):
                self._add(*near, cells=rows[:0])
            self._add_holders(rows)
            # The largest is the one that this thread is sure to do.
            shares = sorted(self._shares, key=lambda share: share.size_bytes)
            size_bytes = sum(share.size_bytes for share in shares)
            take_turns([share.job for share in shares], size_bytes, self._attend_meanwhile)
            while self._attend() and self._deadline.remaining_s > 0:
                self._wait()
        finally:
            for share in self._shares:
                _call_off(share)
            stop(share.job for share in self._shares)
            self._shares.clear()  # their jobs refer back to this, and so to the caller's buffers

    def _wait(self) -> None:
        jobs = [share.job for share in self._shares]
        for share in self._shares:
            jobs += [job for _, job in share.hedges if not job.done]
        if not any(map(_is_beaten, self._shares)):
            wait_for_one(jobs, self._deadline, min(share.hedge_at for share in self._shares))

    def _attend_meanwhile(self) -> float:
        self._attend(may_wait=False)
        hedging = any(share.hedges for share in self._shares)
        next_look = monotonic() + (_HEDGING_LOOK_S if hedging else _LOOK_S)
        return min(next_look, *(share.hedge_at for share in self._shares))

    def _attend(self, *, may_wait: bool = True) -> bool:
        """Whether any share is left."""
        for share in list(self._shares):
            if _is_beaten(share):
                message = "another copy was read in its place"
                share.job.peer.node.note("hedged", message, len(share.rows))
                share.job.withdraw()
            if share.job.done:
                self._end(share, may_wait)
            elif monotonic() >= share.hedge_at:
                self._hedge(share)
        return bool(self._shares)

    def _end(self, share: _Share, may_wait: bool) -> None:
        _ = share.job.result  # raises what its thread did
        for rows, job in share.hedges:
            if _got_all(job):
                self._sink.adopt(rows, job.result, self._deadline)
        _call_off(share)
        share.hedges, share.hedge_at = [], np.inf
        if not (hit := self._sink.hit[share.rows]).all() and self._deadline.remaining_s > 0:
            lookup, missed = self._lookup, share.rows[~hit]
            lookup.held.put(share.cells[~hit[: len(share.cells)]], False)
            if may_wait:
                lookup.wait()
            elif not lookup.is_settled(missed):
                return  # for now, as this thread's own read would stand still meanwhile
            for other in self._add_holders(missed):
                other.job.start()
        self._shares.remove(share)

    def _add_holders(self, rows: Array) -> list[_Share]:
        lookup = self._lookup
        shares = lookup.split(lookup.holders(rows))
        return [self._add(peer, cells // lookup.width, cells) for peer, cells in shares]

    def _add(self, peer: Peer, rows: Array, cells: Array) -> _Share:
        size_bytes = self._sink.bytes_of(rows) or len(rows) * self._pace.block_bytes
        slow_s = min(self._pace.slow_s(size_bytes), self._deadline.remaining_s / 2)
        job = Job(peer, partial(self._read, rows), self._deadline)
        self._shares.append(share := _Share(rows, cells, size_bytes, job, monotonic() + slow_s))
        return share

    def _read(self, rows: Array, node: NodeClient, deadline: Deadline) -> None:
        began = monotonic()
        self._sink.read(rows, node, deadline)
        if self._sink.hit[rows].all():
            self._pace.note(monotonic() - began, self._sink.bytes_of(rows), len(rows))

    def _hedge(self, share: _Share) -> None:
        """Only if the other nodes have it all, since the slow read has to be given up whole."""
        lookup, share.hedge_at = self._lookup, np.inf
        if share.size_bytes > _MOST_HEDGED_BYTES:
            return
        lookup.take_answers()
        if len(cells := lookup.holders(share.rows, but=share.cells)) < len(share.rows):
            lookup.widen(share.rows)
            cells = lookup.holders(share.rows, but=share.cells)
        if len(cells) == len(share.rows):
            for peer, rows in lookup.shares(cells).items():
                job = Job(peer, partial(_get, lookup.keys[rows]), self._deadline)
                job.start()
                share.hedges.append((rows, job))


def _get(keys: Keys, node: NodeClient, deadline: Deadline) -> list[bytes | None]:
    return node.get(keys, deadline)


def _got_all(hedge: Job) -> bool:
    return bool(blocks := hedge.result) and None not in blocks


def _is_beaten(share: _Share) -> bool:
    if not share.hedges or share.job.done or share.job.deadline.withdrawn:
        return False
    return all(_got_all(job) for _, job in share.hedges)


def _call_off(share: _Share) -> None:
    """There is no need to wait for a hedge, which touches nothing of the caller's."""
    for _, job in share.hedges:
        job.withdraw()
