"""This client's puts and deletes that are not yet known to be safe on each node.

`flush` answers from this. A node that crashes loses what it had not synced: its puts are then
reported, once, by a flush that says False. Deletes are kept in a log, and are made again on a node
that has lost them or never got them, before any other call reaches that node.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import NamedTuple

from kvstore.keys import KEY_BYTES
from kvstore.v1 import kvstore_pb2 as pb

log = logging.getLogger(__name__)

_MOST_DELETES, _MOST_KEYS = 4096, 1 << 18
# A node syncs its deletes twice a second, and gives up on a drive after 10 s. So if it still
# answers this long after it got a delete, a crash cannot undo that one.
_SYNCED_AFTER_S = 15.0
_HEARD_OF_S = 15.0  # a client has heard of a new member by this time


class Run(NamedTuple):
    """One run of one node."""

    node_id: str
    run_id: bytes


@dataclass(slots=True, eq=False)
class LoggedDelete:
    request: pb.DeleteRequest
    at: float
    complete: bool  # every node that this client knew of then got it
    hinted: set[str] = field(default_factory=set)  # the nodes for which others now keep it


@dataclass(slots=True)
class _Progress:
    """One node's. The numbers count deletes from the start of the log."""

    joined: int  # of the deletes before this, it needs only those that were not complete
    applied: int  # by its present run
    synced: int
    run_id: bytes = b""
    replayed_at: float = 0.0
    lost: bool = False  # it lacks deletes that the log no longer has
    put_runs: dict[bytes, int] = field(default_factory=dict)  # with the number of the last put


class FlushStart(NamedTuple):
    deletes: int
    put_runs: dict[str, dict[bytes, int]]


class Changes:
    """Nodes are known by their ids, so this follows a node to a new address."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._deletes: deque[LoggedDelete] = deque()  # the newest
        self._logged = self._keys = self._puts = 0  # with the deletes that have been dropped
        self._flushed = 0  # the deletes that a flush has found safe
        self._dropped_incomplete = False
        self._nodes: dict[str, _Progress] = {}

    def after_fork(self) -> None:
        """The lock may be held by a thread that the child does not have."""
        self._lock = threading.RLock()

    def note_run(self, hello: pb.HelloReply) -> None:
        """Call before the first request to each run of a node."""
        with self._lock:
            node = self._of(hello.node_id)
            if node.run_id != hello.run_id:
                if hello.ram_only or node.run_id in hello.synced_runs:
                    node.synced = node.applied
                node.run_id, node.applied = hello.run_id, node.synced

    def note_put(self, hello: pb.HelloReply) -> None:
        if not hello.ram_only:
            with self._lock:
                self._puts += 1
                self._of(hello.node_id).put_runs[hello.run_id] = self._puts

    def note_delete(
        self, requests: list[pb.DeleteRequest], applied_by: Iterable[Run], *, complete: bool
    ) -> list[LoggedDelete]:
        now = monotonic()
        deletes = [LoggedDelete(request, now, complete) for request in requests]
        with self._lock:
            nodes = [(self._of(run.node_id), run) for run in applied_by]
            before, self._logged = self._logged, self._logged + len(deletes)
            self._deletes += deletes
            self._keys += sum(len(request.keys) for request in requests) // KEY_BYTES
            for node, run in nodes:
                if (node.applied, node.run_id) == (before, run.run_id):
                    node.applied = self._logged
                    self._presume_synced(node, now - _SYNCED_AFTER_S)
            while len(self._deletes) > _MOST_DELETES or self._keys > _MOST_KEYS:
                dropped = self._deletes.popleft()
                self._keys -= len(dropped.request.keys) // KEY_BYTES
                self._dropped_incomplete |= not dropped.complete
        return deletes

    @property
    def has_unflushed_deletes(self) -> bool:
        return self._flushed < self._logged

    def is_behind(self, node_id: str) -> bool:
        node = self._nodes.get(node_id)
        return (node.applied if node else 0) < self._logged

    def replay(self, run: Run) -> Iterator[pb.DeleteRequest]:
        """The deletes that a node lacks. Each counts as applied once the next is asked for."""
        while True:
            with self._lock:
                node = self._of(run.node_id)
                if node.run_id != run.run_id or node.applied >= self._logged:
                    return
                if node.applied < self._dropped:
                    log.warning(
                        "kvstore: node %s has missed more deletes than are kept", run.node_id
                    )
                    node.lost, node.applied = True, self._dropped
                number, delete = node.applied, self._deletes[node.applied - self._dropped]
            if number >= node.joined or not delete.complete:
                yield delete.request
            with self._lock:
                if (node.applied, node.run_id) == (number, run.run_id):
                    node.applied, node.replayed_at = number + 1, monotonic()

    def to_hint(self, node_id: str, *, down: bool) -> list[LoggedDelete]:
        """The deletes for other nodes to keep: those that this one lacks, or may lose if `down`."""
        with self._lock:
            node = self._of(node_id)
            start = max(node.synced if down else node.applied, self._dropped)
            numbered = enumerate(islice(self._deletes, start - self._dropped, None), start)
            return [
                delete
                for number, delete in numbered
                if node_id not in delete.hinted and (number >= node.joined or not delete.complete)
            ]

    def begin_flush(self) -> FlushStart:
        with self._lock:
            put_runs = {name: dict(n.put_runs) for name, n in self._nodes.items() if n.put_runs}
            return FlushStart(self._logged, put_runs)

    def end_flush(
        self, start: FlushStart, synced: Collection[pb.HelloReply], others: Collection[str]
    ) -> bool:
        """Whether all the changes before `start` are safe, now that these nodes have synced.

        `others` are the nodes that have not, but may yet. Any further node has gone for good.
        """
        with self._lock:
            safe = [self._settle(start, hello) for hello in synced]
            safe += (
                node_id not in start.put_runs and self._of(node_id).synced >= start.deletes
                for node_id in others
            )
            gone = start.put_runs.keys() - {*others, *(hello.node_id for hello in synced)}
            for node_id in gone:
                self._nodes[node_id].put_runs.clear()
            if synced and all(safe):
                self._flushed = max(self._flushed, start.deletes)
            return all(safe) and not gone

    def _settle(self, start: FlushStart, hello: pb.HelloReply) -> bool:
        node, put_runs = self._of(hello.node_id), start.put_runs.get(hello.node_id, {})
        lost = node.lost or not put_runs.keys() <= {hello.run_id, *hello.synced_runs}
        node.lost, node.synced = False, max(node.synced, min(node.applied, start.deletes))
        for run_id, _ in put_runs.items() & node.put_runs.items():  # unless it has had a put since
            del node.put_runs[run_id]
        return not lost and node.synced >= start.deletes

    def _presume_synced(self, node: _Progress, before: float) -> None:
        while node.synced < node.applied and node.replayed_at < before:
            if self._deletes[max(node.synced - self._dropped, 0)].at >= before:
                break
            node.synced += 1

    @property
    def _dropped(self) -> int:
        return self._logged - len(self._deletes)

    def _of(self, node_id: str) -> _Progress:
        if (node := self._nodes.get(node_id)) is None:
            # It may have joined, and been given blocks, a little before this client heard of it.
            since = monotonic() - _HEARD_OF_S
            joined = max(self._first(lambda delete: delete.at >= since), self._flushed)
            first = min(self._first(lambda delete: not delete.complete), joined)
            node = _Progress(joined, first, first, lost=self._dropped_incomplete)
            self._nodes[node_id] = node
        return node

    def _first(self, wanted: Callable[[LoggedDelete], bool]) -> int:
        numbered = enumerate(self._deletes, self._dropped)
        return next((number for number, delete in numbered if wanted(delete)), self._logged)
