"""Which nodes there are, and which of them are in use.

    listed by the target -> up: a probe has answered -> in use: brought up to date (`reconcile`)

The cluster's own record says who belongs to it. A member that is not up is *absent*, whether or not
the target still lists it.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from kvstore import cluster
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.changes import Changes
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing import reconcile, targets
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.survey import survey
from kvstore_client.routing.topology import Topology
from kvstore_client.threads import surviving

log = logging.getLogger(__name__)

# A node that etcd or DNS stops listing is kept for this long if it answers: they may be at fault.
_UNLISTED_S = 30.0
_FIRST_PROBES_S = 1.5  # how long a new client's calls wait for the last nodes to answer
_FIRST_RETRY_S, _LAST_RETRY_S = 0.2, 5.0  # of a round that was not finished
_HINTS_S = _SURVEY_S = 3.0
_SURVEY_RETRY_S = 1.0
_SURVEY_FRESH_S = 10.0  # a client makes no second survey within this time

ARRIVING = "it is being brought up to date"
UNLISTED = "it is a member, but the target does not list it; start it, or use `kvstore forget`"
_REPLACED = "a new node answers at its address, and takes its place at the next put or repair"


class _UpToDate(NamedTuple):
    """What the last round that brought a node up to date has found."""

    arrivals: int  # the node's own count as the round began; if it has grown, another is due
    hints: set[bytes]  # the ids of the hints that the node has


class _NodeState(NamedTuple):
    """What the probes say of a node that is up. Any change in it calls for a round."""

    node: ProbedNode
    arrivals: int
    record_digest: bytes
    drive_epoch: list[bytes]  # the newest, if it has any
    draining: bool
    owed_hints: set[bytes]

    @classmethod
    def of(cls, node: ProbedNode, owed_hints: set[bytes]) -> "_NodeState":
        arrivals, probe = node.arrivals, node.last_probe
        newest = probe.drive_epochs[-1:]
        return cls(node, arrivals, probe.record_digest, newest, probe.draining, owed_hints)


class Membership:
    """Follows the target, and keeps the topology up to date. It serves one process."""

    def __init__(
        self,
        discovery: targets.Discovery,
        dialer: Dialer,
        changes: Changes,
        replicas: int = 1,
        near: str | None = None,
        *,
        always_probe: bool = False,
    ) -> None:
        """With `always_probe`, a target of one address is followed like any other."""
        self.nodes: list[ProbedNode] = []  # one for each address, up or not
        self.up: list[ProbedNode] = []  # one for each node
        self.near: ProbedNode | None = None
        self.record = pb.ClusterRecord()
        self.problem = "it has not answered yet"  # why there are no nodes, if there are none
        self._discovery, self._changes, self._replicas = discovery, changes, replicas
        self._near_address = near and targets.node_address(near)
        self._dialer = dialer
        if dialer.tls and not dialer.tls.name and isinstance(discovery, targets.DnsName):
            # The addresses come from DNS, which is not to be trusted with whom they belong to.
            self._dialer = replace(dialer, tls=replace(dialer.tls, name=discovery.name))
        self._topology = Topology()
        self._attachment: object = None  # of the only node, when `_topology` was made
        self._read_digests: set[bytes] = set()
        self._up_to_date: dict[ProbedNode, _UpToDate] = {}
        self._tried: set[ProbedNode] = set()  # those that a round has included, even in vain
        self._states: list[_NodeState] | None = None  # when a round was last asked for
        self._surveyed_at, self._survey_was_due = -math.inf, False
        self._started = False
        self._listed = False  # the target has given its addresses, or failed to
        self._settled = False  # each node is down or has had a round, so calls no longer wait
        self._writing = bool(near)  # rounds are to make the nodes members
        self._enlisted = False  # such a round has ended
        self._lock = threading.Condition()
        self._closed, self._round_due = threading.Event(), threading.Event()
        addresses = discovery.addresses if isinstance(discovery, targets.AddressList) else ()
        self.alone = len(addresses) == 1 and not (near or always_probe)
        if self.alone:  # there is nothing to follow, to probe or to reconcile
            self.nodes = self.up = [ProbedNode(address, dialer, changes) for address in addresses]
            self._topology = Topology(self.nodes)
            self._started = self._settled = self._enlisted = True

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    @property
    def denial(self) -> str:
        """Why the token is refused, if no node takes it. While it is rotated, only some may."""
        for node in self.up:
            if not node.denial:
                return ""
        return next((node.denial for node in self.nodes if node.denial), "")

    @property
    def with_near(self) -> list[ProbedNode]:
        return [*self.nodes, self.near] if self.near else self.nodes

    def absent(self) -> list[pb.ClusterMember]:
        up = {node.id for node in self.up}
        return [
            entry for name, entry in cluster.storing_members(self.record).items() if name not in up
        ]

    def expected(self) -> set[str]:
        """The ids of the members and the listed nodes, or the address of one never heard from."""
        left = [entry for entry in self.record.members if entry.left]
        names = {
            *cluster.storing_members(self.record),
            *(node.id or node.address for node in self.nodes),
        }
        return names.difference(*((entry.node_id, entry.address) for entry in left))

    def unlisted(self) -> dict[str, pb.ClusterMember]:
        """The absent members that the target does not list, each under a name for reports."""
        down = [node for node in self.nodes if not node.up]
        absent = self.absent()
        addresses = {entry.address for entry in absent}
        # A listed address that has never answered may be a member's, spelt in another way. So leave
        # out one member for each such address, or that node would be reported twice.
        unknown = sum(not node.id and node.address not in addresses for node in down)
        named = {node.id or node.address for node in down}
        rest = [entry for entry in absent if named.isdisjoint((entry.node_id, entry.address))]
        taken = {node.address for node in self.with_near}
        return {
            f"{entry.address} ({entry.node_id})" if entry.address in taken else entry.address: entry
            for entry in rest[unknown:]
        }

    def why_unlisted(self, entry: pb.ClusterMember) -> str:
        new = (node for node in self.up if cluster.entry_of(self.record, node.id) is None)
        return _REPLACED if any(node.address == entry.address for node in new) else UNLISTED

    def used_instead_of(self, node: ProbedNode) -> ProbedNode | None:
        """Another node that has this one's id, and is the one that clients use."""
        probe = node.last_probe
        twins = (twin for twin in self.up if twin.last_probe.node_id == probe.node_id)
        return next((twin for twin in twins if twin.last_probe.run_id != probe.run_id), None)

    def is_arriving(self, node: ProbedNode) -> bool:
        """Whether it is new or back, and has yet to be probed or to be brought up to date."""
        if self.alone or node.down:
            return False
        if node.up and node is not self.near and node not in self.up:
            # Either another address is used for its id, or `_refresh` has yet to see it.
            return not any(twin.id == node.id for twin in self.up)
        state = self._up_to_date.get(node)
        return state is None or state.arrivals != node.arrivals

    def catching_up(self) -> list[ProbedNode]:
        """The nodes that are not down, but whose blocks no call can see yet."""
        in_use = self._topology.nodes

        def is_catching_up(node: ProbedNode) -> bool:
            if cluster.has_left(self.record, node.last_probe):
                return False
            if node in self.up:
                return node.last_probe.unconfirmed or node not in in_use
            return self.is_arriving(node)

        return list(filter(is_catching_up, self.nodes))

    def start(self) -> None:
        with self._lock:
            if not self._started:
                self._started, self._first_probes_end = True, monotonic() + _FIRST_PROBES_S
                if self._near_address:
                    local = replace(self._dialer, lane="auto")
                    self.near = ProbedNode(self._near_address, local, on_change=self._refresh)
                for work in self._keep_following, self._keep_reconciling:
                    threading.Thread(target=work, name="kvstore", daemon=True).start()

    def topology(self, deadline: Deadline) -> Topology:
        """A new client's calls wait to hear of every node, but not for all of their time."""
        if not self._settled:
            if self.closed:
                raise ValueError("the client is closed")
            self.start()
            until = min(monotonic() + deadline.remaining_s / 2, self._first_probes_end)
            self._wait(
                lambda: self._settled or (self._topology.nodes and monotonic() >= until), deadline
            )
        if self.alone and not (self._attachment and self._attachment is self.nodes[0].attachment):
            self._look_for_shards(self.nodes[0], deadline)
        return self._topology

    def enlist(self) -> bool:
        """Starts to make the target's nodes members. True once that is done.

        It comes before any put, copy or delete, so that no node with blocks is forgotten later.
        """
        if not self._enlisted:
            self._writing = True
            self._round_due.set()
        return self._enlisted

    def topology_for_writing(self, deadline: Deadline) -> Topology:
        if not self.enlist():
            self.topology(deadline)
            self._wait(lambda: self._enlisted, deadline.branch(deadline.remaining_s / 2))
        return self.topology(deadline)

    def leave_missed_deletes(self, deadline: Deadline) -> bool:
        """Has the nodes keep this client's deletes for any member that may lack them."""
        absent = {entry.node_id for entry in self.absent()}
        missed = {
            node_id: self._changes.to_hint(node_id, down=node_id in absent)
            for node_id in cluster.storing_members(self.record)
            if node_id in absent or self._changes.is_behind(node_id)
        }
        return reconcile.leave_deletes(self.up, missed, deadline)

    def survey(self, deadline: Deadline, fresh_s: float = _SURVEY_FRESH_S) -> None:
        """Gives the nodes a new count of the blocks that are short of copies."""
        if self.record.replicas > 1 and monotonic() - self._surveyed_at >= fresh_s:
            self._surveyed_at = monotonic()
            survey(reconcile.with_ledgers(self._topology.nodes), self.record.replicas, deadline)

    def learn(self, records: Iterable[pb.ClusterRecord]) -> None:
        if not self.alone:
            with self._lock:
                self.record = cluster.merge([self.record, *records])
                self._refresh()

    def has_read(self, record_digests: Iterable[bytes]) -> bool:
        """Whether `record` takes in the records that have these. Older nodes give none."""
        return self._read_digests.issuperset(filter(None, record_digests))

    def read_record(self, deadline: Deadline) -> None:
        """Takes in the changes that the next probes would find."""
        self._sync(pb.SyncRequest(), deadline)

    def amend(self, amendments: pb.ClusterRecord, deadline: Deadline) -> bool:
        """Changes the cluster's record. Returns whether any node has taken that."""
        record = cluster.merge([self.record, amendments])
        return self._sync(pb.SyncRequest(record=record), deadline)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._round_due.set()
            self._settled = False
            for node in self.with_near:
                node.close()

    def _look_for_shards(self, node: ProbedNode, deadline: Deadline) -> None:
        """For the only node, which no probe follows. One that had no shards is not waited for."""
        if node.attachment or node.hello.shard_weights or not node.id:
            node.connect(deadline)
        with self._lock:
            self._attachment, self._topology = node.attachment, Topology(self.nodes)

    def _sync(self, request: pb.SyncRequest, deadline: Deadline) -> bool:
        asked = dict.fromkeys(reconcile.with_ledgers(self.up), queries.sync(request))
        replies = ask_all(asked, deadline).values()
        self.learn(reply.record for reply in replies)
        self._read_digests = {reply.hello.record_digest for reply in replies}
        return bool(replies)

    def _wait(self, condition: Callable[[], object], deadline: Deadline) -> None:
        with self._lock:
            while not (condition() or self.closed) and (left_s := deadline.remaining_s) > 0:
                self._lock.wait(min(left_s, 0.01))

    def _keep_following(self) -> None:
        while not self.closed:
            with surviving("following the target"):
                self._follow()
            self._closed.wait(targets.RETRY_S)

    def _follow(self) -> None:
        for update in targets.follow(self._discovery, self._closed):
            with self._lock:
                if isinstance(update, str):
                    self.problem = update
                elif not self.closed:
                    self.problem = "it lists no node"
                    self._adopt(update)
                self._listed = True
                self._refresh()

    def _adopt(self, addresses: set[str]) -> None:
        """Takes the target's new list. A node that is not on it closes itself after a while."""
        nodes = {node.address: node for node in self.nodes if not node.closed}
        for address, node in nodes.items():
            grace = min(node.listed_until, monotonic() + _UNLISTED_S)
            node.listed_until = math.inf if address in addresses else grace
        for address in addresses - nodes.keys():
            nodes[address] = ProbedNode(address, self._dialer, self._changes, self._refresh)
        self.nodes = [nodes[address] for address in sorted(nodes)]

    def _keep_reconciling(self) -> None:
        retry_s: float | None = None
        while True:
            self._round_due.wait(retry_s)
            self._round_due.clear()
            if self.closed:
                return
            finished = False
            with surviving("a round"):
                finished = self._reconcile()
                if self._survey_is_due:
                    self.survey(Deadline(_SURVEY_S), fresh_s=_SURVEY_RETRY_S)
                    finished = False  # until a probe shows that the node has had it
            retry_s = None if finished else min(2 * (retry_s or _FIRST_RETRY_S / 2), _LAST_RETRY_S)

    def _reconcile(self) -> bool:
        """Runs one round. False if it has to be tried again."""
        with self._lock:
            nodes, writing = self.up, self._writing
            near = self.near if self.near and self.near.up else None
            arrivals = {node: node.arrivals for node in filter(None, [*nodes, near])}
        result = reconcile.run_round(nodes, near, self.record, self._replicas if writing else None)
        with self._lock:
            self.record = cluster.merge([self.record, result.record])
            self._tried = {node for node in (*self._tried, *arrivals) if not node.closed}
            self._up_to_date = {n: s for n, s in self._up_to_date.items() if not n.closed}
            if writing and not self._enlisted:  # a node that missed this round is no member yet
                self._up_to_date.clear()
            for node, hints in result.up_to_date.items():
                self._up_to_date[node] = _UpToDate(arrivals[node], hints)
            self._enlisted |= writing
            self._refresh()
        return self.leave_missed_deletes(Deadline(_HINTS_S)) and result.finished

    def _refresh(self) -> None:
        """Makes the topology anew from the last probes, and asks for a round if they have news."""
        with self._lock:
            if self.closed:
                return
            self.nodes = [node for node in self.nodes if not node.closed]
            # Probes end at any time. Read `up` once, or a node that came up in between would pass
            # for one that needs no round.
            answering = {node for node in self.with_near if node.up}
            self.up = _one_for_each_id([node for node in self.nodes if node in answering])
            near = self.near if self.near in answering else None
            owed = {node: self._owed_to(node) for node in filter(None, [*self.up, near])}
            in_use = [node for node in self.up if self._is_usable(node) and not owed[node]]
            self._topology = Topology(in_use, near if near in self._up_to_date else None)
            states = [_NodeState.of(node, hints) for node, hints in owed.items()]
            if states != self._states or self._survey_is_due != self._survey_was_due:
                self._survey_was_due = self._survey_is_due
                self._states = states
                self._round_due.set()
            # A new client's calls wait for each node that is in its first probe, or that is up.
            # A second address of a node answers but is not in `owed`, and gets no round.
            awaited = (
                n for n in self.with_near if not n.down and (n not in answering or n in owed)
            )
            self._settled |= self._listed and self._tried.issuperset(awaited)
            self._lock.notify_all()

    @property
    def _survey_is_due(self) -> bool:
        """One node's word is enough. Hearing all would make more clients begin at once."""
        return any(node.last_probe.survey_is_due for node in self._topology.nodes[:1])

    def _is_usable(self, node: ProbedNode) -> bool:
        return not (self.is_arriving(node) or cluster.has_left(self.record, node.last_probe))

    def _owed_to(self, node: ProbedNode) -> set[bytes]:
        """Hints that others keep for the node, and that it is not known to have."""
        node_id, state = node.last_probe.node_id, self._up_to_date.get(node)
        newest = (keeper.last_probe.owed.get(node_id) for keeper in self.up)
        return set(filter(None, newest)) - (state.hints if state else set())


def _one_for_each_id(nodes: list[ProbedNode]) -> list[ProbedNode]:
    """Two addresses may lead to one node. If two nodes have one id, every client uses the same."""
    by_id: dict[str, ProbedNode] = {}
    for node in sorted(nodes, key=lambda node: node.last_probe.run_id):
        first = by_id.setdefault(node.last_probe.node_id, node)
        if first.last_probe.run_id != node.last_probe.run_id:
            log.warning(
                "kvstore %s is not used: it has the id of %s; give it its own --node-id",
                *(node.address, first.address),
            )
    return list(by_id.values())
