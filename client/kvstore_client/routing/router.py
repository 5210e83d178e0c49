"""Each of the client's calls, as it goes to the nodes.

A call on blocks first looks up which nodes hold them. While only one node is up it skips that, as
there is nothing to choose. A small read looks up only the blocks that their first owners lack.
"""

import atexit
import contextlib
import math
import weakref
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, cluster, protocol, system
from kvstore.arrays import Mask, Positions, leading
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries, reads, writes
from kvstore_client.node.changes import Changes, NodeRun
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import timeout_ms
from kvstore_client.routing import targets
from kvstore_client.routing.copying import BackgroundCopier
from kvstore_client.routing.direct import DirectRead
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.lookup import Lookup, Purpose, count_each
from kvstore_client.routing.membership import ARRIVING, Membership
from kvstore_client.routing.near import NearCopies
from kvstore_client.routing.popularity import Popularity
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.read_repair import ReadRepair
from kvstore_client.routing.reading import HedgedRead, ReadTimes
from kvstore_client.routing.reconcile import leave_deletes
from kvstore_client.routing.sinks import BufferSink, ListSink, Sink
from kvstore_client.routing.topology import Topology
from kvstore_client.routing.writing import write
from kvstore_client.threads import wait_until_idle

_REPORT_S = 0.25  # the longest wait for a node to take the counts of matches
_CHECKPOINT_S = 0.25  # the longest that a delete waits for one
_EXIT_S = 1.0  # the longest wait for background work when the program ends

_routers: "weakref.WeakSet[Router]" = weakref.WeakSet()


class Router:
    def __init__(self, target: str, dialer: Dialer, replicas: int = 1, near: str | None = None):
        self._target, self._replicas = target, replicas
        self._changes = Changes()
        discovery = targets.parse(target)
        self._new_membership = partial(Membership, discovery, dialer, self._changes, replicas, near)
        self.membership = self._new_membership()
        self._popularity, self._read_times = Popularity(), ReadTimes()
        self._copier = BackgroundCopier()
        self._read_repair = ReadRepair(self.membership, replicas)
        self.membership.start()
        _routers.add(self)

    def close(self) -> None:
        self._read_repair.close()
        try:
            self._report_matches(Deadline(_REPORT_S))
        finally:
            self.membership.close()

    def look_up(
        self, keys: Keys, deadline: Deadline, purpose: Purpose = Purpose.READ, cached: int = 0
    ) -> Lookup:
        topology = self.membership.topology(deadline)
        return Lookup(topology, keys, self._replicas, deadline, purpose, cached)

    def match(self, keys: Keys, cached: int, held: Mask | None, deadline: Deadline) -> int:
        if node := self.membership.topology(deadline).only:
            return queries.match(node, keys, cached, held, deadline)
        lookup = self.look_up(keys, deadline, Purpose.MATCH, cached)
        found = lookup.wait(prefix=held is None)
        lookup.finish_match(blocks := leading(found))
        if held is not None:
            held[:] = found
        return blocks

    def estimate(self, keys: Keys, copying: bool, deadline: Deadline) -> float:
        began = monotonic()
        if node := self.membership.topology(deadline).only:
            answer = queries.estimate(keys.digests).ask(node, deadline)
            seconds = _seconds(node, answer, copying)
        else:
            lookup = self.look_up(keys, deadline)
            rows = np.arange(leading(lookup.wait(prefix=True)))
            if len(keys) and not lookup.replied.any():
                return math.inf
            by_node = lookup.rows_by_node(lookup.cells_to_read(rows))
            asked = {node: queries.estimate(keys.digests[its]) for node, its in by_node.items()}
            answers = ask_all(asked, deadline)
            # The nodes work side by side.
            seconds = max([_seconds(n, answers.get(n), copying) for n in asked], default=0.0)
        return seconds + monotonic() - began if copying else seconds

    def contains(self, keys: Keys, deadline: Deadline) -> Mask:
        if node := self.membership.topology(deadline).only:
            return _ask_one(node, protocol.CONTAINS, keys, deadline)
        return self.look_up(keys, deadline).wait()

    def prefetch(self, keys: Keys, deadline: Deadline) -> Mask:
        if node := self.membership.topology(deadline).only:
            return _ask_one(node, protocol.PREFETCH, keys, deadline)
        lookup = self.look_up(keys, deadline)
        by_node = lookup.rows_by_node(lookup.cells_to_read(lookup.wait().nonzero()[0]))
        return _ask_each(by_node, protocol.PREFETCH, keys, deadline)

    def pin(self, keys: Keys, seconds: float, deadline: Deadline) -> Mask:
        """Goes to every copy, so that an unpin finds whichever was pinned."""
        if node := self.membership.topology(deadline).only:
            return _ask_one(node, protocol.PIN, keys, deadline, seconds=seconds)
        lookup = self.look_up(keys, deadline, Purpose.EVERY_COPY)
        lookup.wait(lookup.width)
        by_node = lookup.rows_by_node(np.flatnonzero(lookup.held))
        return _ask_each(by_node, protocol.PIN, keys, deadline, seconds=seconds)

    def put(self, keys: Keys, source: Batch, deadline: Deadline) -> writes.Written:
        if node := self.membership.topology_for_writing(deadline).only:
            return writes.put(node, keys, source, deadline)
        written, lost_a_node = self._put_to_owners(keys, source, deadline)
        if lost_a_node and len(rows := (~written.stored).nonzero()[0]):
            again, _ = self._put_to_owners(keys[rows], Subset(source, rows), deadline)
            written.stored[rows], written.sent[rows] = again.stored, again.sent
        return written

    def get_into(self, keys: Keys, out: Batch, deadline: Deadline) -> Mask:
        if node := (topology := self.membership.topology(deadline)).only:
            return reads.get_into(node, keys, out, deadline)
        self._read(topology, keys, sink := BufferSink(keys, out), deadline)
        return sink.hit

    def get(self, keys: Keys, deadline: Deadline) -> list[Any]:
        if node := (topology := self.membership.topology(deadline)).only:
            return reads.get(node, keys, deadline)
        self._read(topology, keys, sink := ListSink(keys), deadline)
        return sink.found

    def borrow(self, keys: Keys, loans: contextlib.ExitStack, deadline: Deadline) -> list[Any]:
        """Views of the blocks, which are released when `loans` closes."""
        if node := (topology := self.membership.topology(deadline)).only:
            found = reads.borrow(node, keys, loans, deadline)
        else:
            self._read(topology, keys, sink := ListSink(keys, loans), deadline)
            found = sink.found
        views = [None if block is None else memoryview(block) for block in found]
        loans.callback(_release, (view for view in views if view is not None))
        return list(views)

    def delete(self, keys: Keys, deadline: Deadline) -> Mask:
        """Goes to every node, since a copy may be on any that was ever a candidate."""
        query = queries.delete(keys.digests)
        delete = self._delete_on_one if self.membership.alone else self._delete_on_all
        held = delete(query, deadline)
        if self._changes.checkpoint_is_due:
            self._checkpoint(deadline.branch(_CHECKPOINT_S))
        return np.zeros(len(keys), bool) if held is None else held

    def flush(self, deadline: Deadline) -> bool:
        """Also False while a node is away that lacks a change of this client's, or may lose one."""
        membership = self.membership
        in_use, start = membership.topology(deadline).nodes, self._changes.begin_flush()
        if membership.alone:
            request = pb.FlushRequest(timeout_ms=timeout_ms(deadline))
            reply = (node := in_use[0]).call(protocol.FLUSH, request, deadline)
            return bool(reply and reply.synced) and self._changes.end_flush(start, [node.hello], ())
        deleted = self._changes.has_unflushed_deletes

        def ask() -> dict[ProbedNode, pb.FlushReply]:
            if deleted:
                membership.leave_missed_deletes(deadline.branch(deadline.remaining_s / 2))
            # A node that is up but not in use may keep hints, or have taken puts earlier.
            query = queries.flush(deadline)
            return ask_all(dict.fromkeys([*in_use, *membership.up], query), deadline)

        record, replies = membership.record, ask()
        if deleted and not membership.has_read(r.record_digest for r in replies.values()):
            membership.read_record(deadline.branch(deadline.remaining_s / 3))
            if membership.record != record:  # a member that has just joined needs the deletes too
                replies = ask()
        synced = {node: node.hello for node, reply in replies.items() if reply.synced}
        unsynced = membership.expected() - {hello.node_id for hello in synced.values()}
        safe = self._changes.end_flush(start, synced.values(), unsynced)
        return safe and bool(in_use) and synced.keys() >= {*in_use}

    def stats(self, deadline: Deadline) -> dict[str, dict[str, Any]]:
        membership, report = self.membership, {}
        membership.topology(deadline)
        if not membership.nodes:
            report[self._target] = _down(membership.problem)
        self._report_matches(deadline.branch(_REPORT_S))
        membership.survey(deadline.branch(deadline.remaining_s / 3))
        nodes = membership.with_near
        asked = [node for node in nodes if not membership.is_arriving(node)]
        answers = ask_all(dict.fromkeys(asked, queries.stats()), deadline)
        for node in nodes:
            report[node.address] = _figures(node, answers.get(node))
            if node.up and node not in asked:
                report[node.address]["error"] = ARRIVING
            elif node in answers and (twin := membership.used_instead_of(node)):
                report[node.address]["same_id_as"] = twin.address
        if membership.near:
            report[membership.near.address]["near"] = True
        for name, entry in membership.unlisted().items():
            report[name] = _down(membership.why_unlisted(entry)) | {"node_id": entry.node_id}
        return report

    def note_timeout(self, message: str, deadline: Deadline) -> None:
        """For a call that ran out of time in the client. It counts for the first node."""
        if self.membership.closed:
            raise ValueError("the client is closed")
        if not deadline.cancelled and (nodes := self.membership.nodes):
            nodes[0].note("timeouts", message)

    def _delete_on_one(self, query: queries.Query[Mask], deadline: Deadline) -> Mask | None:
        node, held = self.membership.topology(deadline).nodes[0], None
        run = NodeRun(node.id, node.hello.run_id)
        try:
            held = query.ask(node, deadline)
        finally:  # log it even if the call is interrupted, since the node may have applied it
            applied_by = [run] if held is not None and run.run_id else []
            self._changes.note_delete(query.requests, applied_by, complete=held is not None)
        if held is None:
            node.probe_now()
            return None
        return held.copy()  # to make it writable

    def _delete_on_all(self, query: queries.Query[Mask], deadline: Deadline) -> Mask | None:
        membership = self.membership
        membership.topology_for_writing(deadline)
        nodes, members = membership.nodes, cluster.storing_members(membership.record).keys()
        runs = {node: NodeRun(node.id, node.hello.run_id) for node in nodes}
        answer_by = deadline
        if len(members) > 1:  # keep some time to leave hints, in case a node does not answer
            answer_by = deadline.branch(deadline.remaining_s * 3 / 4)
        answers: dict[ProbedNode, Mask] = {}
        try:
            answers = ask_all(dict.fromkeys(membership.with_near, query), answer_by)
        finally:
            reached = [node for node in nodes if node in answers]
            missed_by = members - {node.id for node in reached}
            complete = 0 < len(reached) == len(nodes) and not missed_by
            applied_by = (runs[node] for node in reached if runs[node].run_id)
            deletes = self._changes.note_delete(query.requests, applied_by, complete=complete)
        if missed_by:
            leave_deletes(reached, dict.fromkeys(missed_by, deletes), deadline)
        for node in nodes:
            if not (node in answers or node.down):
                node.probe_now()
        return np.logical_or.reduce([answers[node] for node in reached]) if reached else None

    def _checkpoint(self, deadline: Deadline) -> None:
        """Has the nodes sync this client's deletes, so that a restart costs only the last few."""
        applied = self._changes.begin_checkpoint()
        query = queries.flush(deadline, deletes_only=True)
        replies = ask_all(dict.fromkeys(self.membership.up, query), deadline)
        synced = (NodeRun(n.id, n.hello.run_id) for n, reply in replies.items() if reply.synced)
        self._changes.end_checkpoint(applied, synced)

    def _report_matches(self, deadline: Deadline) -> None:
        """Sends the counts of matches now, which would otherwise go with the next probes."""
        nodes = [n for n in self.membership.up if n.unreported_matches or n.unreported_traced]
        while nodes:
            probes = {node: queries.single(protocol.HELLO, node.next_probe()) for node in nodes}
            nodes = [node for node in ask_all(probes, deadline) if node.unreported_traced]

    def _put_to_owners(
        self, keys: Keys, source: Batch, deadline: Deadline
    ) -> tuple[writes.Written, bool]:
        """Also returns whether a node went down on the way."""
        lookup = self.look_up(keys, deadline, Purpose.PUT)
        lookup.wait(self._replicas)
        found = count_each(lookup.held) > 0
        continuing = lookup.ends_conversation(leading(found))
        if not lookup.topology.striped:
            # New blocks that would crowd one node go to any of their candidates.
            lookup.shuffle(self._popularity.note_put(keys, ~found))
        cells = lookup.cells_to_put(lookup.held)
        by_node, offers = lookup.rows_by_node(cells), lookup.offers(cells)
        born = lookup.births()
        copies, sent = write(
            by_node, keys, source, deadline, continuing=continuing, offers=offers, born=born
        )
        return writes.Written(copies > 0, sent), any(node.whole.down for node in by_node)

    def _read(self, topology: Topology, keys: Keys, sink: Sink, deadline: Deadline) -> None:
        """A read from several nodes, which then starts the copies that are due."""
        if not (topology.nodes and len(keys)):
            return
        purpose = Purpose.COPY if topology.near else Purpose.READ
        lookup = Lookup(topology, keys, self._replicas, deadline, purpose)
        rows, times = np.arange(len(keys)), self._read_times
        near, near_rows, under_way = None, rows[:0], {}
        if topology.near:
            if not len(rows := lookup.wait().nonzero()[0]):
                return
            near = NearCopies(topology.near, lookup, deadline)
            near_rows, rows = near.valid.nonzero()[0], rows[~near.valid[rows]]
        hot = rows[is_hot := self._note_read(lookup, rows)]
        direct = sink.copies and not near and not keys.codec
        if direct and lookup.owners_first and len(hot) < len(rows):
            under_way = DirectRead(lookup, sink, times, deadline).run(rows[~is_hot])
        lookup.shuffle(hot)  # to read these from any holder, and not always from the first owner
        rows = rows[(lookup.wait() & ~sink.hit).take(rows)]
        if len(rows) or len(near_rows):
            HedgedRead(lookup, sink, times, deadline, under_way).run(rows, near_rows)
        self._read_repair.note_read(lookup, sink)
        if near:
            near.fill(sink, self._copier)
        if len(hot) and self._copier.idle and self.membership.enlist():
            self._spread(lookup, hot[sink.hit[hot]])

    def _note_read(self, lookup: Lookup, rows: Positions) -> Mask:
        """Counts a read of these rows. Says which are read often enough to load a node."""
        digests, first_owners = lookup.keys.digests.take(rows, axis=0), lookup.candidates[rows, 0]
        weights = lookup.topology.weights
        return self._popularity.note_read(digests, first_owners, weights, monotonic())

    def _spread(self, lookup: Lookup, hot: Positions) -> None:
        """Starts to copy some of the hot rows to one more of their candidates."""
        lacking = np.zeros_like(lookup.held)
        lacking[hot] = lookup.writable[hot] & ~lookup.held[hot]
        if receivers := lookup.rows_by_node(np.flatnonzero(lacking)):
            receiver, rows = receivers.popitem()
            holder, rows = lookup.rows_by_node(lookup.cells_to_read(rows)).popitem()
            self._copier.start(lookup.keys[rows], holder, receiver)

    def _after_fork(self) -> None:
        """A forked child has its parent's sockets, but none of its threads."""
        for node in self.membership.with_near:
            node.abandon()
        self._changes.after_fork()
        was_closed, self.membership = self.membership.closed, self._new_membership()
        self._read_repair = ReadRepair(self.membership, self._replicas)
        if was_closed:
            self.close()


def _seconds(node: ProbedNode, answer: queries.Estimated | None, copying: bool) -> float:
    """The time to read from one node. Copying overlaps its work."""
    if answer is None:
        return math.inf
    return max(answer.seconds, answer.bytes / node.read_rate.bytes_per_s if copying else 0.0)


def _ask_one(
    node: ProbedNode, method: Method, keys: Keys, deadline: Deadline, **fields: Any
) -> Mask:
    answer = queries.mask(method, keys.digests, **fields).ask(node, deadline)
    return np.zeros(len(keys), bool) if answer is None else answer.copy()  # to make it writable


def _ask_each(
    by_node: dict[ProbedNode, Positions],
    method: Method,
    keys: Keys,
    deadline: Deadline,
    **fields: Any,
) -> Mask:
    """True where any node says so."""
    asked = {n: queries.mask(method, keys.digests[rows], **fields) for n, rows in by_node.items()}
    answers = np.zeros(len(keys), bool)
    for node, answer in ask_all(asked, deadline).items():
        answers[by_node[node][answer]] = True
    return answers


def _release(views: Iterator[memoryview]) -> None:
    while True:
        with contextlib.suppress(BufferError):  # an array still wraps that one; go on with the rest
            for view in views:
                view.release()
            return


def _figures(node: ProbedNode, its_own: dict[str, Any] | None) -> dict[str, Any]:
    """The node's own figures if it gave any, and what this client has seen of it."""
    seen: dict[str, float] = dict(node.problems)
    if (retry_s := node.retry_at - monotonic()) > 0:
        seen["retry_after_s"] = retry_s
    if its_own is None:
        return _down(node.last_problem or "it has not answered yet") | {"client": seen}
    return {"up": True, "lane": node.lane, **its_own, "client": seen}


def _down(error: str) -> dict[str, Any]:
    return {"up": False, "error": error, "client": {}}


@atexit.register
def _end_background_work() -> None:
    """Python ends daemon threads wherever they are, which aborts the process inside C++ code.

    The clients stay open, since other exit handlers may still call them.
    """
    for router in _routers:
        router._read_repair.close()
    wait_until_idle(_EXIT_S)


def _after_fork() -> None:
    for router in _routers:
        router._after_fork()


system.register_at_fork(after_in_child=_after_fork)
