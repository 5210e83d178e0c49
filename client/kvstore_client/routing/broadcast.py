"""One call to every node of a target, draining or not, noting each member that does not get it."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from time import sleep
from typing import Any

from kvstore import cluster, protocol
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.changes import Changes
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import targets
from kvstore_client.routing.descendants import Descendants
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.reconcile import leave_hints

_HELLO_S = 5.0  # so that a frozen node does not take all of a long call's time
_HINTS_S = 10.0
_NEAR_S = 5.0  # for the clients of near caches to bring them a clear
_NOT_IN_TARGET = "it is a member too; give the whole cluster as --target"
_POLL_S = 0.1


@dataclass
class Answers:
    replies: dict[tuple[str, str], Any] = field(default_factory=dict)  # by address and tenant
    unreachable: dict[str, str] = field(default_factory=dict)  # the cause, by address
    # Whether every node that should have got the call is known, and so is in one of the above.
    absent_are_named: bool = True
    hints_kept: bool = True  # other nodes keep a clear for each member that has missed it


@contextlib.contextmanager
def open_membership(
    target: str, dialer: Dialer, *, always_probe: bool = False
) -> Iterator[Membership]:
    """Raises ConnectionError if the target cannot say which nodes there are."""
    membership = Membership(targets.parse(target), dialer, Changes(), always_probe=always_probe)
    with contextlib.closing(membership):
        membership.topology(Deadline(2 * _HELLO_S))
        if not membership.nodes:
            raise ConnectionError(f"cannot list the nodes of {target}: {membership.problem}")
        yield membership


def broadcast(
    target: str, tenants: Mapping[str, Dialer], method: Method, request: Any, timeout_s: float
) -> Answers:
    """All at once. A clear is also left as a hint for each member that does not get it.

    A clear by writer also takes the descendants of that writer's blocks.
    """
    answers, interrupt = Answers(), Deadline(86_400)
    if erasing := method is protocol.CLEAR and not request.dry_run:
        request.erasure_id = os.urandom(protocol.ERASURE_ID_BYTES)
    by_writer = method is protocol.CLEAR and bool(request.writers)
    listed = isinstance(targets.parse(target), targets.AddressList)

    def leave_clear(membership: Membership, node_ids: set[str]) -> None:
        if erasing and not _leave_clear(membership, request, node_ids):
            answers.hints_kept = False

    def call(
        membership: Membership, tenant: str, descendants: Descendants | None, address: str
    ) -> str:
        """Returns the node's id if it has answered."""
        deadline = interrupt.branch(_HELLO_S + timeout_s)
        with contextlib.closing(RemoteNode(address, tenants[tenant])) as node:
            greeted = _greet(node, membership, deadline.branch(_HELLO_S))
            keeps_descendants = descendants and not descendants.are_gone_from(node)
            asked = _with_followers(request) if keeps_descendants else request
            if not greeted or (reply := node.call(method, asked, deadline)) is None:
                answers.unreachable[address] = node.last_problem
                return ""
            if descendants:
                descendants.add_to(reply, node.id)
            answers.replies[address, tenant] = reply
            return node.id

    def call_all(tenant: str) -> None:
        with open_membership(target, tenants[tenant]) as membership:
            addresses = [node.address for node in membership.nodes]
            away = _members(membership) - {node.id for node in membership.up}
            # The hints go first, since the calls are long. But a near cache that was cleared before
            # the search for descendants would fill again from the members during it.
            near = {e.node_id for e in membership.record.members if e.near and by_writer}
            leave_clear(membership, away - near)
            descendants = None
            if by_writer:
                descendants = Descendants(membership, request, interrupt)
                descendants.remove()
                leave_clear(membership, away & near)
            with ThreadPoolExecutor(len(addresses)) as threads:
                reached = set(
                    threads.map(partial(call, membership, tenant, descendants), addresses)
                )
            if not (listed or membership.record.members):
                answers.absent_are_named = False
            answers.unreachable |= _not_called(membership, reached, answers.unreachable)
            leave_clear(membership, _members(membership) - away - reached)
            if erasing:
                answers.unreachable |= _near_caches_behind(membership, interrupt.branch(_NEAR_S))
            if erasing and membership.alone and reached != {""}:
                for address in _fellow_members(membership):
                    answers.unreachable[address], answers.hints_kept = _NOT_IN_TARGET, False

    with ThreadPoolExecutor(len(tenants)) as threads:
        try:
            list(threads.map(call_all, tenants))
        finally:
            interrupt.cancel()
    answers.replies = dict(sorted(answers.replies.items()))
    answers.unreachable = dict(sorted(answers.unreachable.items()))
    return answers


def _greet(node: RemoteNode, membership: Membership, deadline: Deadline) -> bool:
    """Also asks it who the members are, since it may have been too slow for the probes."""
    hello = node.call(protocol.HELLO, pb.HelloRequest(protocol=protocol.VERSION), deadline)
    if hello is None or not hello.ledger_id:
        return hello is not None
    if reply := node.call(protocol.SYNC, pb.SyncRequest(), deadline):
        membership.learn([reply.record])
    return reply is not None


def _members(membership: Membership) -> set[str]:
    return {entry.node_id for entry in membership.record.members if not entry.left}


def _not_called(
    membership: Membership, reached: set[str], failed: Collection[str]
) -> dict[str, str]:
    """The members that the target did not lead to, with the cause."""
    missed = {name: e for name, e in membership.unlisted().items() if e.node_id not in reached}
    if not (missed or failed):  # the target may have changed since the calls began
        members = cluster.storing_members(membership.record).values()
        missed = {entry.address: entry for entry in members if entry.node_id not in reached}
    return {name: membership.why_unlisted(entry) for name, entry in missed.items()}


def _fellow_members(membership: Membership) -> list[str]:
    """The addresses of the rest of the cluster, for a target that is only one of its nodes."""
    replies = ask_all({membership.nodes[0]: queries.sync(pb.SyncRequest())}, Deadline(_HELLO_S))
    return [
        f"{entry.address} ({entry.node_id})"
        for reply in replies.values()
        for entry in reply.record.members
        if not entry.left and entry.node_id != reply.hello.node_id
    ]


def _with_followers(request: pb.ClearRequest) -> pb.ClearRequest:
    """For a node that keeps a writer's descendants. It drops every block that could be one."""
    wider = pb.ClearRequest(followers=bool(request.writers))
    wider.MergeFrom(request)
    return wider


def _leave_clear(membership: Membership, request: pb.ClearRequest, node_ids: set[str]) -> bool:
    if not node_ids:
        return True
    hint = pb.Hint(erasure_id=request.erasure_id, clear=_with_followers(request), node_ids=node_ids)
    deadline = Deadline(_HINTS_S)
    kept = leave_hints(membership.up, [hint], deadline)
    replies = ask_all(dict.fromkeys(membership.up, queries.flush(deadline)), deadline)
    return kept and any(reply.synced for reply in replies.values())


def _near_caches_behind(membership: Membership, deadline: Deadline) -> dict[str, str]:
    """Only its own host's clients can reach a near cache. Waits for them to bring it its hints."""
    near = [entry for entry in membership.record.members if entry.near and not entry.left]
    while near:
        query = queries.sync(pb.SyncRequest())
        replies = ask_all(dict.fromkeys(membership.up, query), Deadline(_HELLO_S)).values()
        if replies:
            near = [e for e in near if any(e.node_id in reply.hello.owed for reply in replies)]
        if deadline.remaining_s <= 0:
            break
        sleep(_POLL_S if near else 0)
    cause = "it is a near cache, and no client on its host has brought it the clear yet"
    return {f"{entry.address} ({entry.node_id})": cause for entry in near}
