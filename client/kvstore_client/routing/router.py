"""Each of the client's calls, as it goes to the nodes.

A call on blocks first looks up which nodes hold them. While only one node is up it skips that, as
there is nothing to choose.
"""

import contextlib
import math
import weakref
from collections import OrderedDict
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, protocol, system
from kvstore.arrays import Mask, Positions, leading
from kvstore.modes import Mode
from kvstore.protocol import Method
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries, reads, writes
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.missed import MissedDeletes
from kvstore_client.routing import targets
from kvstore_client.routing.copying import BackgroundCopier
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.lookup import Lookup, Purpose, count_each
from kvstore_client.routing.member import Member
from kvstore_client.routing.membership import Membership, Topology
from kvstore_client.routing.near import NearCopies
from kvstore_client.routing.popularity import Popularity
from kvstore_client.routing.reading import HedgedRead, ReadTimes
from kvstore_client.routing.sinks import BufferSink, ListSink, Sink
from kvstore_client.routing.writing import write

_REMEMBERED_CONVERSATIONS = 16_384

_routers: "weakref.WeakSet[Router]" = weakref.WeakSet()


class Router:
    def __init__(self, target: str, dialer: Dialer, replicas: int = 1, near: str | None = None):
        self._target, self._replicas = target, replicas
        self._missed = MissedDeletes()
        discovery = targets.parse(target)
        self._new_membership = partial(Membership, discovery, dialer, near, self._missed)
        self.membership = self._new_membership()
        self._popularity, self._read_times = Popularity(), ReadTimes()
        self._copier = BackgroundCopier()
        self._conversations = _Conversations()
        self._unflushed: set[str] = set()  # the ids of nodes that this client has changed
        self.membership.start()
        _routers.add(self)

    def close(self) -> None:
        self.membership.close()

    def look_up(
        self, keys: Keys, deadline: Deadline, purpose: Purpose = Purpose.READ, cached: int = 0
    ) -> Lookup:
        topology = self.membership.topology(deadline)
        return Lookup(topology, keys, self._replicas, deadline, purpose, cached)

    def match(self, keys: Keys, cached: int, deadline: Deadline) -> int:
        if node := self.membership.topology(deadline).only:
            blocks, at_end = queries.match(node, keys, cached, deadline)
        else:
            lookup = self.look_up(keys, deadline, Purpose.MATCH, cached)
            blocks = leading(lookup.wait(prefix=True))
            at_end = lookup.ends_conversation(blocks)
        if at_end:
            self._conversations.note_end(keys, blocks)
        return blocks

    def estimate(self, keys: Keys, copying: bool, deadline: Deadline) -> float:
        began = monotonic()
        if node := self.membership.topology(deadline).only:
            asked = {node: queries.estimate(keys.digests)}
        else:
            lookup = self.look_up(keys, deadline)
            rows = np.arange(leading(lookup.wait(prefix=True)))
            if len(keys) and not lookup.replied.any():
                return math.inf
            by_node = lookup.rows_by_node(lookup.cells_to_read(rows))
            asked = {node: queries.estimate(keys.digests[its]) for node, its in by_node.items()}
        if len(answers := ask_all(asked, deadline)) < len(asked):
            return math.inf
        # The nodes work side by side, and copying overlaps their work.
        seconds = [answer.seconds for answer in answers.values()]
        if not copying:
            return max(seconds, default=0.0)
        seconds += (answer.bytes / node.read_rate.bytes_per_s for node, answer in answers.items())
        return monotonic() - began + max(seconds, default=0.0)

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
        continuing = self._conversations.is_continued_by(keys)
        if node := self.membership.topology(deadline).only:
            self._unflushed.add(node.id)
            return writes.put(node, keys, source, deadline, continuing=continuing)
        written, lost_a_node = self._put_to_owners(keys, source, deadline, continuing)
        if lost_a_node and len(rows := (~written.stored).nonzero()[0]):
            again, _ = self._put_to_owners(keys[rows], Subset(source, rows), deadline, continuing)
            written.stored[rows], written.sent[rows] = again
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
        if node := (topology := self.membership.topology(deadline)).only:
            return reads.borrow(node, keys, loans, deadline)
        self._read(topology, keys, sink := ListSink(keys, loans), deadline)
        return sink.found

    def delete(self, keys: Keys, deadline: Deadline) -> Mask:
        """Goes to every node, since a copy may be on any that was ever a candidate."""
        membership, held = self.membership, np.zeros(len(keys), bool)
        membership.topology(deadline)
        nodes, query = membership.nodes, queries.mask(protocol.DELETE, keys.digests)
        answers: dict[Member, Mask] = {}
        try:
            answers = ask_all(dict.fromkeys(membership.with_near, query), deadline)
        finally:
            reached = {node.id for node in nodes if node in answers}
            late = [node for node in nodes if node not in answers]
            self._unflushed.update(membership.ids)
            if late or not nodes or not membership.ids <= reached:
                self._missed.add(keys.digests, applied_by=reached)
                for node in late:
                    node.probe_now()
        for node in nodes:
            if node in answers:
                held |= answers[node]
        return held

    def flush(self, deadline: Deadline) -> bool:
        """Also False while a node that this client has changed since the last flush is down."""
        up = self.membership.topology(deadline).nodes
        up_ids = {node.id for node in up}
        down_ids = {node.id for node in self.membership.nodes} - up_ids
        self._unflushed -= up_ids
        synced = ask_all(dict.fromkeys(up, queries.flush(deadline)), deadline)
        failed = [node.id for node in up if not synced.get(node)]
        self._unflushed.update(failed)
        return bool(up) and not failed and down_ids.isdisjoint(self._unflushed)

    def stats(self, deadline: Deadline) -> dict[str, dict[str, Any]]:
        membership, report = self.membership, {}
        membership.topology(deadline)
        if not membership.nodes:
            report[self._target] = {"up": False, "error": membership.problem, "client": {}}
        nodes = membership.with_near
        answers = ask_all(dict.fromkeys(nodes, queries.stats()), deadline)
        for node in nodes:
            report[node.address] = _figures(node, answers.get(node))
        if membership.near:
            report[membership.near.address]["near"] = True
        return report

    def _put_to_owners(
        self, keys: Keys, source: Batch, deadline: Deadline, continuing: bool
    ) -> tuple[writes.Written, bool]:
        """Also returns whether a node went down on the way."""
        lookup = self.look_up(keys, deadline, Purpose.PUT)
        lookup.wait(self._replicas)
        found = count_each(lookup.held) > 0
        continuing = continuing or lookup.ends_conversation(leading(found))
        lookup.shuffle(self._popularity.note_put(keys, ~found))
        cells = lookup.cells_to_put(lookup.held)
        if (closed := lookup.topology.overruled(keys, Mode.OFF, Mode.READ_ONLY)) is not None:
            cells = cells[lookup.held.take(cells) | ~closed[cells // lookup.width]]
        by_node, offers = lookup.rows_by_node(cells), lookup.offers(cells)
        self._unflushed.update(node.id for node in by_node)
        copies, sent = write(by_node, keys, source, deadline, continuing=continuing, offers=offers)
        return writes.Written(copies > 0, sent), any(node.down for node in by_node)

    def _read(self, topology: Topology, keys: Keys, sink: Sink, deadline: Deadline) -> None:
        purpose = Purpose.COPY if topology.near else Purpose.READ
        lookup = Lookup(topology, keys, self._replicas, deadline, purpose)
        rows = lookup.wait().nonzero()[0]
        if not len(rows):
            return
        near, near_rows = None, rows[:0]
        if topology.near:
            near = NearCopies(topology.near, lookup, deadline)
            near_rows, rows = near.valid.nonzero()[0], rows[~near.valid[rows]]
        digests, owners = keys.digests.take(rows, axis=0), lookup.candidates[rows, 0]
        hot = rows[self._popularity.note_read(digests, owners, topology.weights, monotonic())]
        lookup.shuffle(hot)
        HedgedRead(lookup, sink, self._read_times, deadline).run(rows, near_rows)
        if near:
            near.fill(sink, self._copier)
        if len(hot) and self._copier.idle:
            self._spread(lookup, hot[sink.hit[hot]])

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
        self._missed.after_fork()
        was_closed, self.membership = self.membership.closed, self._new_membership()
        if was_closed:
            self.close()


class _Conversations:
    """Remembers the key that follows each stored conversation that a match has found.

    A busy node still admits a put that grows a conversation. It sees that for itself if it holds
    the parent, but not for named keys, which have none, or when the parent is on another node.
    """

    def __init__(self) -> None:
        self._next_keys: OrderedDict[bytes, None] = OrderedDict()

    def note_end(self, keys: Keys, held: int) -> None:
        if held < len(keys):
            self._next_keys[keys[held]] = None
            if len(self._next_keys) > _REMEMBERED_CONVERSATIONS:
                self._next_keys.popitem(last=False)

    def is_continued_by(self, keys: Keys) -> bool:
        return len(keys) > 0 and keys[0] in self._next_keys


def _ask_one(node: Member, method: Method, keys: Keys, deadline: Deadline, **fields: Any) -> Mask:
    answer = queries.mask(method, keys.digests, **fields).ask(node, deadline)
    return np.zeros(len(keys), bool) if answer is None else answer.copy()  # to make it writable


def _ask_each(
    by_node: dict[Member, Positions], method: Method, keys: Keys, deadline: Deadline, **fields: Any
) -> Mask:
    """True where any node says so."""
    asked = {n: queries.mask(method, keys.digests[rows], **fields) for n, rows in by_node.items()}
    answers = np.zeros(len(keys), bool)
    for node, answer in ask_all(asked, deadline).items():
        answers[by_node[node][answer]] = True
    return answers


def _figures(node: Member, its_own: dict[str, Any] | None) -> dict[str, Any]:
    """The node's own figures if it gave any, and what this client has seen of it."""
    seen: dict[str, float] = dict(node.problems)
    if (retry_s := node.retry_at - monotonic()) > 0:
        seen["retry_after_s"] = retry_s
    if its_own is None:
        return {
            "up": False,
            "error": node.last_problem or "it has not answered yet",
            "client": seen,
        }
    return {"up": True, "lane": node.lane, **its_own, "client": seen}


def _after_fork() -> None:
    for router in _routers:
        router._after_fork()


system.register_at_fork(after_in_child=_after_fork)
