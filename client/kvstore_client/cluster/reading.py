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
from kvstore_client.cluster.lookup import Lookup, best
from kvstore_client.cluster.peer import Job, Peer, stop, wait_for_one
from kvstore_client.cluster.sinks import Sink
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient

_LEAST_DELAY_S = 0.03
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

    peer: Peer
    rows: Array
    job: Job
    hedge_at: float
    hedges: list[tuple[Array, Job]] = field(default_factory=list)


class Reading:
    def __init__(self, lookup: Lookup, sink: Sink, pace: Pace, deadline: Deadline) -> None:
        self._lookup, self._sink, self._pace, self._deadline = lookup, sink, pace, deadline
        self._tried = np.zeros_like(lookup.held)
        self._shares: list[_Share] = []

    def run(self, ranks: Array, first: tuple[Peer, Array] | None = None) -> None:
        """`first` is a node, and rows to read from it before any holder is tried."""
        self._ranks = ranks
        try:
            rest = np.ones(len(ranks), bool)
            if first and len(first[1]):
                self._start(*first)
                rest[first[1]] = False
            self._try_next(rest.nonzero()[0])
            while self._shares and self._wait():
                for share in list(self._shares):
                    self._attend(share)
        finally:
            for share in self._shares:
                _call_off(share)
            stop(share.job for share in self._shares)

    def _wait(self) -> bool:
        jobs = [share.job for share in self._shares]
        for share in self._shares:
            jobs += [job for _, job in share.hedges if not job.done]
        if not any(map(_has_won, self._shares)):
            wait_for_one(jobs, self._deadline, min(share.hedge_at for share in self._shares))
        return self._deadline.remaining_s > 0

    def _attend(self, share: _Share) -> None:
        if not share.job.done and _has_won(share):
            share.peer.node.note("hedged", "another copy was read in its place", len(share.rows))
            share.job.deadline.withdraw()
            stop([share.job])
        if share.job.done:
            _ = share.job.result  # raises what its thread did
            for rows, job in share.hedges:
                if _got_all(job):
                    self._sink.adopt(rows, job.result, self._deadline)
            _call_off(share)
            self._shares.remove(share)
            self._try_next(share.rows[~self._sink.hit[share.rows]])
        elif monotonic() >= share.hedge_at:
            self._hedge(share)

    def _try_next(self, rows: Array) -> None:
        if len(rows):
            chosen = self._next_holders(rows)
            self._tried |= chosen
            for peer, some in self._lookup.shares(chosen):
                self._start(peer, some)

    def _next_holders(self, rows: Array) -> Array:
        chosen = np.zeros_like(self._tried)
        chosen[rows] = best(self._lookup.held[rows] & ~self._tried[rows], self._ranks[rows])
        return chosen

    def _start(self, peer: Peer, rows: Array) -> None:
        slow_s = min(self._pace.slow_s(self._bytes_of(rows)), self._deadline.remaining_s / 2)
        job = peer.start(partial(self._read, rows), self._deadline)
        self._shares.append(_Share(peer, rows, job, monotonic() + slow_s))

    def _read(self, rows: Array, node: NodeClient, deadline: Deadline) -> None:
        began = monotonic()
        self._sink.read(rows, node, deadline)
        if self._sink.hit[rows].all():
            self._pace.note(monotonic() - began, self._sink.bytes_of(rows), len(rows))

    def _bytes_of(self, rows: Array) -> int:
        return self._sink.bytes_of(rows) or len(rows) * self._pace.block_bytes

    def _hedge(self, share: _Share) -> None:
        """Only if the other nodes have it all, since the slow read has to be given up whole."""
        share.hedge_at = np.inf
        chosen = self._next_holders(share.rows)
        if chosen.sum() == len(share.rows) and self._bytes_of(share.rows) <= _MOST_HEDGED_BYTES:
            for peer, rows in self._lookup.shares(chosen):
                job = peer.start(partial(_get, self._lookup.keys[rows]), self._deadline)
                share.hedges.append((rows, job))


def _get(keys: Keys, node: NodeClient, deadline: Deadline) -> list[bytes | None]:
    return node.get(keys, deadline)


def _got_all(hedge: Job) -> bool:
    return bool(blocks := hedge.result) and None not in blocks


def _has_won(share: _Share) -> bool:
    return bool(share.hedges) and all(_got_all(job) for _, job in share.hedges)


def _call_off(share: _Share) -> None:
    """There is no need to wait for a hedge, which touches nothing of the caller's."""
    for _, job in share.hedges:
        job.deadline.withdraw()
