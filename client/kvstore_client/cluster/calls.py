"""Each of the client's calls, as it goes to a cluster."""

import contextlib
import math
import os
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Array, leading
from kvstore.modes import Mode
from kvstore.protocol import Method
from kvstore_client.asking import masking
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.cluster.copying import Copier
from kvstore_client.cluster.heat import Heat
from kvstore_client.cluster.jobs import ask_each, finish, on_each
from kvstore_client.cluster.lookup import BRIEF_S, Lookup, count_each
from kvstore_client.cluster.members import Members
from kvstore_client.cluster.near import NearRead
from kvstore_client.cluster.peer import Peer, Work
from kvstore_client.cluster.reading import Pace, Reading
from kvstore_client.cluster.sinks import Into, Listing, Sink
from kvstore_client.cluster.writing import write
from kvstore_client.conversations import Conversations
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer
from kvstore_client.node_client import NodeClient


class Cluster:
    """Has the methods of `NodeClient`."""

    def __init__(self, target: str, dialer: Dialer, replicas: int, near: str | None = None) -> None:
        self._target, self._replicas = target, replicas
        self._new_members = partial(Members, target, dialer, near)
        self._members_by_process: dict[int, Members] = {}  # threads do not survive a fork
        self._heat, self._pace, self._copier = Heat(), Pace(), Copier()
        self._conversations = Conversations()
        self._unflushed: set[str] = set()  # node ids
        self._closed = False
        self.members.start()

    @property
    def members(self) -> Members:
        if self._closed:
            raise ValueError("the client is closed")
        known, process = self._members_by_process, os.getpid()
        return known.get(process) or known.setdefault(process, self._new_members())

    def close(self) -> None:
        self._closed = True
        if members := self._members_by_process.get(os.getpid()):
            members.close()

    def look_up(self, keys: Keys, deadline: Deadline, **options: Any) -> Lookup:
        return Lookup(self.members.view(deadline), keys, self._replicas, deadline, **options)

    def match(self, keys: Keys, deadline: Deadline, cached: int = 0) -> int:
        lookup = self.look_up(keys, deadline, everyone=True, use=True, cached=cached)
        if lookup.ends_at_tip(count := leading(lookup.wait(prefix=True))):
            self._conversations.matched(keys, count)
        return count

    def estimate(self, keys: Keys, deadline: Deadline, copying: bool = True) -> float:
        began, lookup = monotonic(), self.look_up(keys, deadline)
        count = leading(lookup.wait(prefix=True))
        if len(keys) and not lookup.replied.any():
            return math.inf
        shares = lookup.shares(lookup.holders(np.arange(count)))
        lookup_s = monotonic() - began if copying else 0.0

        def estimate(rows: Array, node: NodeClient, deadline: Deadline) -> float:
            return node.estimate(keys[rows], deadline, copying)

        work: dict[Peer, Work] = {p: partial(estimate, rows) for p, rows in shares.items()}
        times_s = [math.inf if s is None else s for s in on_each(work, deadline).values()]
        return lookup_s + max(times_s, default=0.0)

    def ask(self, method: Method, keys: Keys, deadline: Deadline, **fields: Any) -> Array:
        if method is protocol.DELETE:
            return self._delete(keys, deadline)
        lookup = self.look_up(keys, deadline, everyone=method is protocol.PIN)
        if method is protocol.CONTAINS:
            return lookup.wait()
        if method is protocol.PIN:  # every copy, so that an unpin finds whichever was pinned
            lookup.wait(lookup.width)
            shares = lookup.shares(np.flatnonzero(lookup.held))
        else:
            shares = lookup.shares(lookup.holders(lookup.wait().nonzero()[0]))
        answers = np.zeros(len(keys), bool)

        def ask(rows: Array, node: NodeClient, deadline: Deadline) -> None:
            answers[rows[node.ask(method, keys[rows], deadline, **fields)]] = True

        on_each({peer: partial(ask, rows) for peer, rows in shares.items()}, deadline)
        return answers

    def put(self, keys: Keys, source: Batch, deadline: Deadline) -> Array:
        stored, rows = np.zeros(len(keys), bool), np.arange(len(keys))
        continuing = self._conversations.continues(keys)
        for _ in range(2):  # once more if a node was lost on the way
            lookup = self.look_up(keys, deadline, everyone=True)
            lookup.wait(self._replicas)
            found = count_each(lookup.held) > 0
            continuing = continuing or lookup.ends_at_tip(leading(found))
            lookup.shuffle(self._heat.put(keys, ~found))
            cells = lookup.homes(lookup.held)
            if (closed := lookup.view.overruled(keys, Mode.OFF, Mode.READ_ONLY)) is not None:
                cells = cells[lookup.held.take(cells) | ~closed[cells // lookup.width]]
            shares = lookup.shares(cells)
            self._unflushed.update(peer.hello.node_id for peer in shares)
            stored[rows] = copies = write(shares, keys, source, deadline, continuing=continuing)
            if not any(peer.down for peer in shares) or copies.all():
                break
            again = (copies == 0).nonzero()[0]
            keys, source, rows = keys[again], Subset(source, again), rows[again]
        return stored

    def get_into(self, keys: Keys, target: Batch, deadline: Deadline) -> Array:
        self._read(keys, sink := Into(keys, target), deadline)
        return sink.hit

    def get(self, keys: Keys, deadline: Deadline) -> list[Any]:
        self._read(keys, sink := Listing(keys), deadline)
        return sink.found

    def borrow(self, keys: Keys, loans: contextlib.ExitStack, deadline: Deadline) -> list[Any]:
        self._read(keys, sink := Listing(keys, loans), deadline)
        return sink.found

    def flush(self, deadline: Deadline) -> bool:
        """Also False while a node that this client has changed since the last flush is down."""
        members = self.members
        up = {peer: peer.hello.node_id for peer in members.view(deadline).peers}
        absent = {peer.hello.node_id for peer in members.peers} - set(up.values())
        self._unflushed.difference_update(up.values())
        synced = on_each(dict.fromkeys(up, NodeClient.flush), deadline)
        self._unflushed.update(node_id for peer, node_id in up.items() if not synced[peer])
        return bool(up) and all(synced.values()) and absent.isdisjoint(self._unflushed)

    def stats(self, deadline: Deadline) -> dict[str, dict[str, Any]]:
        members = self.members
        members.view(deadline)
        peers, near = members.peers, members.near
        nodes = (
            {} if peers else {self._target: {"up": False, "error": members.problem, "client": {}}}
        )
        everyone = [*peers, near] if near else peers
        for peer, figures in on_each(dict.fromkeys(everyone, NodeClient.stats), deadline).items():
            nodes |= figures or peer.node.stats(None)
        if near:
            nodes[near.address]["near"] = True
        return nodes

    def _read(self, keys: Keys, sink: Sink, deadline: Deadline) -> None:
        members = self.members
        view, peer = members.view(deadline), members.near
        lookup = Lookup(view, keys, self._replicas, deadline, origins=peer is not None)
        if not (found := lookup.wait()).any():
            return
        near = NearRead(peer, keys, deadline) if peer else None
        if nearby := near.valid(lookup) if near else None:
            found[nearby[1]] = False
        rows = hot = found.nonzero()[0]
        if len(rows):
            digests, owners = keys.digests.take(rows, axis=0), lookup.candidates[rows, 0]
            hot = rows[self._heat.read(digests, owners, view.weights, monotonic())]
            lookup.shuffle(hot)
        Reading(lookup, sink, self._pace, deadline).run(rows, nearby)
        if near:
            near.fill(lookup, sink, self._copier)
        if len(hot) and self._copier.idle:
            self._spread(lookup, hot[sink.hit[hot]])

    def _spread(self, lookup: Lookup, hot: Array) -> None:
        """Starts to copy some of the hot rows to one more of their candidates."""
        lacking = np.zeros_like(lookup.held)
        lacking[hot] = lookup.writable[hot] & ~lookup.held[hot]
        if targets := lookup.shares(np.flatnonzero(lacking)):
            target, rows = targets.popitem()
            source, rows = lookup.shares(lookup.holders(rows)).popitem()
            self._copier.start(lookup.keys[rows], source, target)

    def _delete(self, keys: Keys, deadline: Deadline) -> Array:
        """Goes to every node, since a copy may be on any that was ever a candidate."""
        members = self.members
        members.view(deadline)
        delete, held = members.missed.begin(keys), np.zeros(len(keys), bool)

        question = masking(protocol.DELETE, keys.digests)
        peers, answered = members.peers, set()
        try:
            everyone = filter(None, (*peers, members.near))
            jobs = ask_each(((peer, question) for peer in everyone), deadline, BRIEF_S)
            finish(jobs, deadline)
            for job in jobs:
                if job.peer is not members.near and job.result is not None:
                    held |= job.result
                    answered.add(job.peer)
                    delete.done_by.add(job.peer.hello.node_id)
        finally:
            late = [peer for peer in peers if peer not in answered]
            for peer in late:
                peer.distrust()
            self._unflushed.update(members.seen)
            complete = bool(peers) and not late and members.seen <= delete.done_by
            members.missed.end(delete, complete=complete)
        return held
