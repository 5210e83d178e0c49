"""Hands a node's blocks over to those that will own them without it, and takes it out.

The node keeps its blocks throughout, and serves reads until it has left.
"""

import time
from collections.abc import Callable

from kvstore import cluster, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.probed import PROBE_EVERY_S
from kvstore_client.routing.reconcile import leave_hints
from kvstore_client.routing.sweep import (
    CALL_S,
    HIDDEN,
    Progress,
    ShortOfCopiesError,
    Sweep,
    ask,
    wait_until,
)
from kvstore_client.routing.topology import Topology

_NOTICE_S = 3 * PROBE_EVERY_S  # for every client to stop putting here


def undo(node: RemoteNode) -> bool:
    """Has the node take puts again. Returns whether it had left, and so starts again empty."""
    # Ask first as well: once it has stopped draining, any client's sync has it start afresh.
    before = ask(node, queries.sync(pb.SyncRequest()))
    _set_draining(node, False)
    after = ask(node, queries.sync(pb.SyncRequest()))  # at which such a node drops its blocks
    return any(cluster.has_left(reply.record, reply.hello) for reply in (before, after))


class Drain(Sweep):
    """Call `copy`, and then `leave`. Either raises ShortOfCopiesError if it cannot finish."""

    def __init__(
        self, membership: Membership, node: RemoteNode, replicas: int | None, patience_s: float
    ) -> None:
        super().__init__(membership, replicas, patience_s)
        self._node = node
        self._began = pb.HelloReply()  # what it said as the drain began
        self._receivers: set[bytes] = set()  # the runs of the nodes whose copies have counted
        self._fewest_receivers = cluster.MAX_MEMBERS

    def copy(self, report: Callable[[Progress], object] = lambda _: None) -> Progress:
        self.membership.topology_for_writing(Deadline(CALL_S))
        self._began = _set_draining(self._node, True)
        if cluster.has_left(self.membership.record, self._hello()):
            return self.progress  # it hears of no more erasures, so its blocks may be stale
        time.sleep(_NOTICE_S)
        wait_until(lambda: not self._takes_puts(Sweep.topology(self)), CALL_S)
        self._wait_for_nodes()
        if not wait_until(self._is_up_to_date, min(self._patience_s, CALL_S)):
            raise ShortOfCopiesError(f"{self._node.address} cannot be drained yet: {HIDDEN}")
        self._restore_keeps(self._node)
        for keys, sizes in self._batches(self._node):
            self._restore(self._node, keys, sizes)
            self.progress.blocks += len(keys)
            report(self.progress)
        self._flush()
        if (others := self._fewest_receivers) < self.replicas:
            raise ShortOfCopiesError(
                f"only {others} other node{' was' if others == 1 else 's were'} up, which is too "
                f"few to keep {self.replicas} of each block"
            )
        if self._receivers - _writable_runs(self.topology()):
            raise ShortOfCopiesError("a node that had some of the copies has gone meanwhile")
        return self.progress

    def leave(self) -> None:
        """Takes the node out of the cluster's record."""
        membership, hello = self.membership, self._hello()
        entry = cluster.entry_of(membership.record, hello.node_id)
        if entry is not None and not cluster.has_left(membership.record, hello):
            for node_id in hello.owed:
                self._hand_over_hints(node_id)
            self._flush()
            left = cluster.amended(entry, left=True, ledger_id=hello.ledger_id)
            if not membership.amend(pb.ClusterRecord(members=[left]), Deadline(CALL_S)):
                raise ShortOfCopiesError("no node has recorded that this one leaves")
        # The target need not list the node, so tell it directly too.
        ask(self._node, queries.sync(pb.SyncRequest(record=membership.record)))
        queries.flush(deadline := Deadline(CALL_S)).ask(self._node, deadline)
        self._flush()

    def topology(self) -> Topology:
        """Also notes which nodes the drain counts on."""
        if self._takes_puts(topology := super().topology()):
            raise self._interrupted()
        self._receivers |= _writable_runs(topology)
        self._fewest_receivers = min(self._fewest_receivers, topology.writable)
        return topology

    def _hand_over_hints(self, node_id: str) -> None:
        """This node may be the only one that knows of erasures that a member has missed."""
        topology, cursor = self.topology(), 0
        while True:
            page = ask(self._node, queries.hints(pb.HintsRequest(node_id=node_id, cursor=cursor)))
            for hint in page.hints:
                hint.node_ids.append(node_id)
            holders = [node for node in topology.nodes[: topology.writable] if node.id != node_id]
            if not leave_hints(holders, page.hints, Deadline(CALL_S)):
                raise ShortOfCopiesError(f"no node has taken the erasures that {node_id} missed")
            if not (cursor := page.cursor):
                return

    def _hello(self) -> pb.HelloReply:
        request = pb.HelloRequest(protocol=protocol.VERSION)
        hello: pb.HelloReply = ask(self._node, queries.single(protocol.HELLO, request))
        if not hello.draining or hello.run_id != self._began.run_id:
            raise self._interrupted()
        return hello

    def _is_up_to_date(self) -> bool:
        """Otherwise it would pass on too few blocks, or some that were erased."""
        owed = any(self._began.node_id in node.last_probe.owed for node in self.membership.up)
        return not (owed or self._hello().unconfirmed)

    def _takes_puts(self, topology: Topology) -> bool:
        return any(node.id == self._began.node_id for node in topology.nodes[: topology.writable])

    def _interrupted(self) -> ConnectionError:
        return ConnectionError(f"{self._node.address} has restarted, or no longer drains")


def _set_draining(node: RemoteNode, draining: bool) -> pb.HelloReply:
    request = pb.DrainRequest(draining=draining)
    hello: pb.HelloReply = ask(node, queries.single(protocol.DRAIN, request))
    return hello


def _writable_runs(topology: Topology) -> set[bytes]:
    return {node.last_probe.run_id for node in topology.nodes[: topology.writable]}
