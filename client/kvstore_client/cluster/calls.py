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
from kvstore_client.cluster.copying import Copier
from kvstore_client.cluster.heat import Heat
from kvstore_client.cluster.lookup import Lookup
from kvstore_client.cluster.members import Members
from kvstore_client.cluster.modes import overruled
from kvstore_client.cluster.near import NearRead
from kvstore_client.cluster.peer import Peer, Work, finish
from kvstore_client.cluster.reading import Pace, Reading
from kvstore_client.cluster.sinks import Into, Listing, Sink
from kvstore_client.cluster.writing import homes, write
from kvstore_client.conversations import Conversations
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer
from kvstore_client.node_client import NodeClient
from kvstore_client.staging import Batch, Subset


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

    def look_up(self, keys: Keys, deadline: Deadline, **options: bool) -> Lookup:
        return Lookup(self.members.view(deadline), keys, self._replicas, deadline, **options)

    def match(self, keys: Keys, deadline: Deadline) -> int:
        lookup = self.look_up(keys, deadline, use=True)
        if lookup.ends_at_tip(count := leading(lookup.wait(prefix=True))):
            self._conversations.matched(keys, count)
        return count

    def estimate(self, keys: Keys, deadline: Deadline) -> float:
        began, lookup = monotonic(), self.look_up(keys, deadline)
        count = leading(lookup.wait(prefix=True))
        if len(keys) and not lookup.replied.any():
            return math.inf
        chosen = lookup.first_holders()
        chosen[count:] = False
        lookup_s = monotonic() - began

        def estimate(rows: Array, node: NodeClient, deadline: Deadline) -> float:
            return node.estimate(keys[rows], deadline)

        work: dict[Peer, Work] = {p: partial(estimate, rows) for p, rows in lookup.shares(chosen)}
        times_s = [math.inf if s is None else s for s in _on_each(work, deadline).values()]
        return lookup_s + max(times_s, default=0.0)

    def ask(self, method: Method, keys: Keys, deadline: Deadline, **fields: Any) -> Array:
        if method is protocol.DELETE:
            return self._delete(keys, deadline)
        lookup = self.look_up(keys, deadline)
        if method is protocol.CONTAINS:
            return lookup.wait()
        if method is protocol.PIN:  # every copy, so that an unpin finds whichever was pinned
            lookup.wait(lookup.width)
            chosen = lookup.held.copy()
        else:
            lookup.wait()
            lookup.wait_for_first_choices()
            chosen = lookup.first_holders()

        answers = np.zeros(len(keys), bool)

        def ask(rows: Array, node: NodeClient, deadline: Deadline) -> None:
            answers[rows[node.ask(method, keys[rows], deadline, **fields)]] = True

        _on_each({peer: partial(ask, rows) for peer, rows in lookup.shares(chosen)}, deadline)
        return answers

    def put(self, keys: Keys, source: Batch, deadline: Deadline) -> Array:
        stored = np.zeros(len(keys), bool)
        rows = np.arange(len(keys))
        continuing = self._conversations.continues(keys)
        for _ in range(2):  # once more if a node was lost on the way
            lookup = self.look_up(keys[rows], deadline)
            lookup.wait(self._replicas)
            held = lookup.held.copy()
            found = np.count_nonzero(held, axis=1) > 0
            continuing = continuing or lookup.ends_at_tip(leading(found))
            crowded = self._heat.put(lookup.keys, ~found)
            cells = homes(lookup, lookup.ranks(crowded), held)
            closed = overruled(lookup.view, lookup.keys, Mode.OFF, Mode.READ_ONLY)
            cells[closed] &= held[closed]
            shares = list(lookup.shares(cells))
            self._unflushed.update(peer.hello.node_id for peer, _ in shares)
            blocks = Subset(source, rows)
            stored[rows] = write(shares, lookup.keys, blocks, deadline, continuing=continuing)
            rows = (~stored).nonzero()[0]
            if not (len(rows) and any(peer.down for peer, _ in shares)):
                break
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
        synced = _on_each(dict.fromkeys(up, NodeClient.flush), deadline)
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
        for peer, figures in _on_each(dict.fromkeys(everyone, NodeClient.stats), deadline).items():
            nodes |= figures or peer.node.stats(None)
        if near:
            nodes[near.address]["near"] = True
        return nodes

    def _read(self, keys: Keys, sink: Sink, deadline: Deadline) -> None:
        lookup = self.look_up(keys, deadline, origins=self.members.near is not None)
        if not lookup.held.size:
            return
        near = (peer := self.members.near) and NearRead(peer, keys, deadline)
        found = lookup.wait()
        lookup.wait_for_first_choices()
        nearby = near.valid(lookup) if near else None
        if nearby:
            found[nearby[1]] = False
        hot = np.zeros(len(keys), bool)
        if found.any():
            owners = lookup.candidates[found, 0]
            hot[found] = self._heat.read(keys[found], owners, lookup.view.weights, monotonic())
        Reading(lookup, sink, self._pace, deadline).run(lookup.ranks(hot), nearby)
        if near:
            near.fill(lookup, sink, self._copier)
        if self._copier.idle and hot.any():
            self._spread(lookup, hot & sink.hit)

    def _spread(self, lookup: Lookup, hot: Array) -> None:
        """Starts to copy some of the hot blocks to one more of their candidates."""
        lacking = lookup.writable & ~lookup.held & hot[:, None]
        for target, rows in lookup.shares(lacking):
            source, rows = next(lookup.shares(lookup.first_holders(rows)))
            self._copier.start(lookup.keys[rows], source, target)
            break

    def _delete(self, keys: Keys, deadline: Deadline) -> Array:
        """Goes to every node, since a copy may be on any that was ever a candidate."""
        members = self.members
        members.view(deadline)
        delete, held = members.missed.begin(keys), np.zeros(len(keys), bool)

        def work(peer: Peer, node: NodeClient, deadline: Deadline) -> bool:
            mask, answered = node.try_to_ask(protocol.DELETE, keys, deadline)
            if peer is not members.near:
                held[mask] = True
                if answered:
                    delete.done_by.add(peer.hello.node_id)
            return answered

        peers, answered = members.peers, {}
        try:
            everyone = filter(None, (*peers, members.near))
            answered = _on_each({peer: partial(work, peer) for peer in everyone}, deadline)
        finally:
            late = [peer for peer in peers if not answered.get(peer)]
            for peer in late:
                peer.distrust()
            self._unflushed.update(members.seen)
            complete = bool(peers) and not late and members.seen <= delete.done_by
            members.missed.end(delete, complete=complete)
        return held


def _on_each(work: dict[Peer, Work], deadline: Deadline) -> dict[Peer, Any]:
    jobs = {peer: peer.start(one, deadline) for peer, one in work.items()}
    finish(list(jobs.values()), deadline)
    return {peer: job.result for peer, job in jobs.items()}
