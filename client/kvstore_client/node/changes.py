"""This client's puts and deletes that are not yet known to be safe on each node.

`flush` answers from this. A node that crashes loses what it had not synced: its puts are then
reported, once, by a flush that says False. Deletes are kept in a log, and are made again on a node
that has lost them or never got them, before any other call reaches that node.

The deletes are numbered from 0, and each node has two marks among them:

    0 ............ synced ............ applied ............ logged
      on its drives    a crash may undo these    it has yet to get these

When a node restarts after a crash, `applied` falls back to `synced`. A client that deletes much
keeps those two close with *checkpoints*, at which the nodes sync. The log keeps only the newest
deletes, so a node that needs older ones makes one flush say False.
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

_MOST_DELETES, MOST_LOGGED_KEYS = 4096, 1 << 18
_MOST_UNDELIVERED = 40_000  # in place of _MOST_DELETES, while the oldest is nowhere but in the log
# A node that stops cleanly remembers 1,024 deletes, and its peers keep hints of 250,000 keys.
_CHECKPOINT_DELETES, _CHECKPOINT_KEYS = 1000, 1 << 16
# A node syncs its deletes twice a second, and gives up on a drive after 10 s. So if it still
# answers this long after it got a delete, a crash cannot undo that one.
_SYNCED_AFTER_S = 15.0
_HEARD_OF_S = 15.0  # a client hears of a new member within this time


class NodeRun(NamedTuple):
    """One node, from a start of its process to the end."""

    node_id: str
    run_id: bytes


@dataclass(slots=True, eq=False)
class LoggedDelete:
    request: pb.DeleteRequest
    at: float  # when it was logged
    complete: bool  # every node that this client knew of then got it
    hinted: frozenset[str] = frozenset()  # the nodes for which others now keep it


@dataclass(slots=True)
class _Progress:
    """How far one node is through this client's changes. The marks are numbers of deletes."""

    joined: int  # of the deletes before it joined, it needs only those that were not complete
    applied: int  # by its present run
    synced: int
    run_id: bytes = b""
    replayed_at: float = 0.0  # when a delete was last made again on it
    probed_at: float = 0.0  # when the last probe that it answered was sent
    lost: bool = False  # it lacks deletes that the log no longer has
    # The runs that have taken puts since the last flush, each with the number of its last put.
    put_runs: dict[bytes, int] = field(default_factory=dict)

    def needs(self, number: int, delete: LoggedDelete) -> bool:
        return number >= self.joined or not delete.complete


class FlushStart(NamedTuple):
    """The changes that a flush has to answer for."""

    deletes: int  # how many had been logged
    put_runs: dict[str, dict[bytes, int]]  # `_Progress.put_runs`, by node id


class Changes:
    """Nodes are known by their ids, so this follows a node to a new address."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._deletes: deque[LoggedDelete] = deque()  # the newest
        self._logged = 0  # how many deletes there have been, counting those dropped from the log
        self._keys = 0  # in the deletes that the log still has
        self._puts = 0  # how many there have been
        self._checkpoint = 0  # how many had been logged at the last checkpoint
        self._keys_since_checkpoint = 0
        self._flushed = 0  # the deletes that a flush has found safe
        self._dropped_incomplete = False  # the log has dropped a delete that some node missed
        self._nodes: dict[str, _Progress] = {}

    def after_fork(self) -> None:
        """The lock may be held by a thread that the child does not have."""
        self._lock = threading.RLock()

    def note_run(self, hello: pb.HelloReply) -> None:
        """Call before the first request to each run of a node."""
        with self._lock:
            node = self._progress_of(hello.node_id)
            if node.run_id != hello.run_id:
                # No deleted block can return if the node has no drives, or stopped cleanly.
                if hello.ram_only or node.run_id in hello.synced_runs:
                    node.synced = node.applied
                node.run_id, node.applied = hello.run_id, node.synced

    def note_put(self, hello: pb.HelloReply) -> None:
        if not hello.ram_only:
            with self._lock:
                self._puts += 1
                self._progress_of(hello.node_id).put_runs[hello.run_id] = self._puts

    def note_delete(
        self, requests: list[pb.DeleteRequest], applied_by: Iterable[NodeRun], *, complete: bool
    ) -> list[LoggedDelete]:
        now = monotonic()
        deletes = [LoggedDelete(request, now, complete) for request in requests]
        keys = sum([len(request.keys) for request in requests]) // KEY_BYTES
        with self._lock:
            nodes = [(self._progress_of(run.node_id), run) for run in applied_by]
            before, self._logged = self._logged, self._logged + len(deletes)
            self._deletes += deletes
            self._keys += keys
            self._keys_since_checkpoint += keys
            for node, run in nodes:
                # A node that lacks an earlier delete, or has restarted, gets these by `replay`.
                if (node.applied, node.run_id) == (before, run.run_id):
                    node.applied = self._logged
                    self._presume_synced(node, now - _SYNCED_AFTER_S)
            self._drop_oldest()
        return deletes

    @property
    def checkpoint_is_due(self) -> bool:
        many_calls = self._logged - self._checkpoint >= _CHECKPOINT_DELETES
        return many_calls or self._keys_since_checkpoint >= _CHECKPOINT_KEYS

    def begin_checkpoint(self) -> dict[NodeRun, int]:
        """Returns how many deletes each node has applied, and so is about to sync."""
        with self._lock:
            self._checkpoint, self._keys_since_checkpoint = self._logged, 0
            return {NodeRun(name, node.run_id): node.applied for name, node in self._nodes.items()}

    def end_checkpoint(self, applied: dict[NodeRun, int], synced: Iterable[NodeRun]) -> None:
        with self._lock:
            for run in applied.keys() & synced:
                if (node := self._nodes[run.node_id]).run_id == run.run_id:
                    node.synced = max(node.synced, applied[run])

    def note_probe(self, node_id: str, sent_at: float) -> None:
        with self._lock:
            self._progress_of(node_id).probed_at = sent_at

    @property
    def has_unflushed_deletes(self) -> bool:
        return self._flushed < self._logged

    def is_behind(self, node_id: str) -> bool:
        node = self._nodes.get(node_id)
        return (node.applied if node else 0) < self._logged

    def replay(self, run: NodeRun) -> Iterator[pb.DeleteRequest]:
        """The deletes that a node lacks. Each counts as applied once the next is asked for."""
        while True:
            with self._lock:
                node = self._progress_of(run.node_id)
                if node.run_id != run.run_id or node.applied >= self._logged:
                    return
                if node.applied < self._dropped:
                    log.warning(
                        "kvstore: node %s has missed more deletes than are kept", run.node_id
                    )
                    node.lost, node.applied = True, self._dropped
                number, delete = node.applied, self._deletes[node.applied - self._dropped]
            if node.needs(number, delete):
                yield delete.request
            with self._lock:
                if (node.applied, node.run_id) == (number, run.run_id):
                    node.applied, node.replayed_at = number + 1, monotonic()

    def to_hint(self, node_id: str, *, down: bool) -> list[LoggedDelete]:
        """The deletes for other nodes to keep: those that this one lacks, or may lose if `down`."""
        with self._lock:
            node = self._progress_of(node_id)
            start = max(node.synced if down else node.applied, self._dropped)
            numbered = enumerate(islice(self._deletes, start - self._dropped, None), start)
            # Older ones would only erase newer blocks, or fill the hints so that it drops all.
            synced_before = node.probed_at - _SYNCED_AFTER_S
            return [
                delete
                for number, delete in numbered
                if node_id not in delete.hinted
                and node.needs(number, delete)
                and (number >= node.applied or max(delete.at, node.replayed_at) >= synced_before)
            ]

    def begin_flush(self) -> FlushStart:
        with self._lock:
            put_runs = {name: dict(n.put_runs) for name, n in self._nodes.items() if n.put_runs}
            return FlushStart(self._logged, put_runs)

    def end_flush(
        self, start: FlushStart, synced: Collection[pb.HelloReply], unsynced: Collection[str]
    ) -> bool:
        """Whether all the changes before `start` are safe, now that these nodes have synced.

        `unsynced` are the nodes that have not, but may yet. Any further node has gone for good.
        """
        if not (start.deletes or start.put_runs):
            return True
        with self._lock:
            safe = [self._note_synced(start, hello) for hello in synced]
            safe += (
                node_id not in start.put_runs and self._progress_of(node_id).synced >= start.deletes
                for node_id in unsynced
            )
            gone = start.put_runs.keys() - unsynced
            if gone:
                gone -= {hello.node_id for hello in synced}
            for node_id in gone:
                self._nodes[node_id].put_runs.clear()
            if synced and all(safe):
                self._flushed = max(self._flushed, start.deletes)
            return all(safe) and not gone

    def _drop_oldest(self) -> None:
        while len(self._deletes) > _MOST_DELETES or self._keys > MOST_LOGGED_KEYS:
            undelivered = not (self._deletes[0].complete or self._deletes[0].hinted)
            fits = len(self._deletes) <= _MOST_UNDELIVERED and self._keys <= MOST_LOGGED_KEYS
            if undelivered and fits:
                return
            dropped = self._deletes.popleft()
            self._keys -= len(dropped.request.keys) // KEY_BYTES
            self._dropped_incomplete |= not dropped.complete

    def _note_synced(self, start: FlushStart, hello: pb.HelloReply) -> bool:
        """Whether this node, which has just synced, has all of its changes. A loss is told once."""
        node = self._progress_of(node_id := hello.node_id)
        lost, node.lost = node.lost, False
        node.synced = max(node.synced, min(node.applied, start.deletes))
        for run_id, last_put in start.put_runs.get(node_id, {}).items():
            lost |= run_id != hello.run_id and run_id not in hello.synced_runs  # it crashed
            if node.put_runs.get(run_id) == last_put:  # it has had no put since
                del node.put_runs[run_id]
        return not lost and node.synced >= start.deletes

    def _presume_synced(self, node: _Progress, before: float) -> None:
        """Counts as synced the deletes that the node got before this time."""
        while node.synced < node.applied and node.replayed_at < before:
            if self._deletes[max(node.synced - self._dropped, 0)].at >= before:
                break
            node.synced += 1

    @property
    def _dropped(self) -> int:
        """How many deletes have left the log, and so the number of the oldest that is in it."""
        return self._logged - len(self._deletes)

    def _progress_of(self, node_id: str) -> _Progress:
        if (node := self._nodes.get(node_id)) is None:
            # It may have joined, and been given blocks, a little before this client heard of it.
            since = monotonic() - _HEARD_OF_S
            joined = max(self._first(lambda delete: delete.at >= since), self._flushed)
            first = min(self._first(lambda delete: not delete.complete), joined)
            node = _Progress(joined, applied=first, synced=first, lost=self._dropped_incomplete)
            self._nodes[node_id] = node
        return node

    def _first(self, wanted: Callable[[LoggedDelete], bool]) -> int:
        """The number of the first such delete in the log, or else of the next to be logged."""
        numbered = enumerate(self._deletes, self._dropped)
        return next((number for number, delete in numbered if wanted(delete)), self._logged)
