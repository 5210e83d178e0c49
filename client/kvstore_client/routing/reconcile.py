"""Carries between the nodes what each needs from the others, since they never talk to each other.

One round:

1. Read each node's record of the cluster, its modes, and whom it keeps hints for.
2. Bring each node the hints that are kept for it: the deletes and clears that it has missed.
3. Send each node the merged record and modes. Name the witnesses too: the nodes whose hints it now
   has. From those, a node that has restarted decides whether it may serve its old blocks.

A node is used only once a round has brought it up to date.
"""

import secrets
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvstore import cluster, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.changes import LoggedDelete
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode

_STEP_S = 3.0  # the longest wait for each call of a round
_APPLY_MS = 300  # a node is kept out of use for this long at most while it syncs or erases
_HINTS_BYTES = 256 << 10  # in one request, besides the last hint
_HELLO_FIELDS = "run_id", "ledger_id", "drive_epoch"  # a member's entry copies these from its Hello


class RoundResult(NamedTuple):
    record: pb.ClusterRecord
    # The nodes that are up to date, each with the ids of the hints that it is known to have.
    up_to_date: dict[ProbedNode, set[bytes]]
    finished: bool  # nothing has failed, and no erasure is still under way


def run_round(
    nodes: Sequence[ProbedNode],
    near: ProbedNode | None,
    known: pb.ClusterRecord,
    replicas: int | None,
) -> RoundResult:
    """`known` is this client's record of the cluster.

    A client that writes gives its `replicas`, and makes all of these nodes members. One that only
    reads gives None.
    """
    writing = bool(replicas)
    probes = {node: node.last_probe for node in [*nodes, *filter(None, [near])]}

    # Step 1: read.
    asked = with_ledgers(nodes)
    replies = ask_all(dict.fromkeys(asked, queries.sync(pb.SyncRequest())), Deadline(_STEP_S))
    finished = len(replies) == len(asked)

    # Step 2: deliver the hints.
    up_to_date: dict[ProbedNode, set[bytes]] = {}
    for node in probes:
        if node in replies or node not in asked:
            delivery = _deliver_all(node, probes, replies)
            finished &= delivery is not None and delivery.done
            if delivery is not None:
                up_to_date[node] = delivery.ids

    # Step 3: merge, and send each node what it lacks.
    distinct = list({reply.hello.record_digest: reply for reply in replies.values()}.values())
    records = [reply.record for reply in distinct]
    if writing:  # it passes on what it knew, in case all of these nodes have lost it
        records.append(known)
    merged = cluster.merge(records)
    amendments = _amendments(merged, replies, replicas)
    if near and writing and replies:
        amendments.members.extend(_near_entry(merged, near))
    record = cluster.merge([merged, amendments])
    requests = {}
    for node, reply in replies.items():
        # A client that only reads must not merge two clusters just because its target has both.
        peers = [r for r in distinct if writing or _lists(r.record, reply.hello.node_id)]
        request = pb.SyncRequest(
            record=record if len(peers) == len(distinct) else _record_of(peers, amendments),
            modes={peer.modes.settings: peer.modes for peer in [reply, *peers]}.values(),
        )
        if node in up_to_date and reply.hello.unconfirmed:
            request.witnesses.extend(_entry_from(each.hello) for each in replies.values())
            request.run_id = probes[node].run_id
        if _is_news(request, reply):
            requests[node] = queries.sync(request)
    for node in requests.keys() - ask_all(requests, Deadline(_STEP_S)).keys():
        up_to_date.pop(node, None)
        finished = False
    return RoundResult(record if replies else known, up_to_date, finished)


def with_ledgers(nodes: Iterable[ProbedNode]) -> list[ProbedNode]:
    """Leaves out nodes of older versions, and the only node of a target, which is not probed."""
    return [node for node in nodes if node.last_probe.ledger_id]


def leave_hints(
    keepers: Iterable[ProbedNode], hints: Iterable[pb.Hint], deadline: Deadline
) -> bool:
    """Whether some node now keeps each of them."""
    keepers = with_ledgers(keepers)
    return all(
        ask_all(dict.fromkeys(keepers, queries.hints(pb.HintsRequest(keep=batch))), deadline)
        for batch in _batches(hints)
    )


def leave_deletes(
    keepers: Iterable[ProbedNode], missed: dict[str, list[LoggedDelete]], deadline: Deadline
) -> bool:
    """`missed` has the deletes to keep for each absent node."""
    hints: dict[LoggedDelete, pb.Hint] = {}
    for node_id, deletes in missed.items():
        for delete in deletes:
            if delete not in hints:
                request = delete.request
                hints[delete] = pb.Hint(erasure_id=request.erasure_id, keys=request.keys)
            hints[delete].node_ids.append(node_id)
    if kept := leave_hints(keepers, hints.values(), deadline):
        for delete, hint in hints.items():
            delete.hinted |= {*hint.node_ids}
    return kept


class _Delivery(NamedTuple):
    ids: set[bytes]  # of the hints that the node now has
    done: bool  # the keeper no longer needs to keep any of them


def _deliver_all(
    node: ProbedNode,
    probes: dict[ProbedNode, pb.HelloReply],
    replies: dict[ProbedNode, pb.SyncReply],
) -> _Delivery | None:
    """Brings the node its hints from every node that keeps some. None if any fails to answer."""
    node_id, ids, done = probes[node].node_id, set[bytes](), True
    for keeper, reply in replies.items():
        if node_id in reply.hello.owed:
            if (delivery := _deliver(keeper, node, node_id)) is None:
                return None
            ids |= delivery.ids
            done &= delivery.done
    # A probe from before this round may name a hint that another client has delivered since.
    # Count that one too, or the node would seem to lack it until the next probe.
    ids.update(probes[keeper].owed.get(node_id, b"") for keeper in replies)
    return _Delivery(ids, done)


def _deliver(keeper: ProbedNode, node: ProbedNode, node_id: str) -> _Delivery | None:
    """Carries one node's hints to another, a page at a time. None if either fails to answer."""

    def ask(whom: ProbedNode, query: queries.Query[queries.T]) -> queries.T | None:
        return ask_all({whom: query}, Deadline(_STEP_S)).get(whom)

    ids, done, cursor = set[bytes](), True, 0
    while True:
        page = ask(keeper, queries.hints(pb.HintsRequest(node_id=node_id, cursor=cursor)))
        if page is None:
            return None
        request = pb.ApplyRequest(hints=page.hints, timeout_ms=_APPLY_MS)
        if (applied := ask(node, queries.single(protocol.APPLY, request))) is None:
            return None
        ids.update(hint.erasure_id for hint in page.hints)
        removal = queries.hints(pb.HintsRequest(node_id=node_id, done=applied.done))
        done &= len(applied.done) == len(page.hints)
        done &= not applied.done or ask(keeper, removal) is not None
        if page.cursor <= cursor:
            return _Delivery(ids, done)
        cursor = page.cursor


def _amendments(
    record: pb.ClusterRecord, replies: dict[ProbedNode, pb.SyncReply], replicas: int | None
) -> pb.ClusterRecord:
    """What this client has seen that the record lacks."""
    amendments = pb.ClusterRecord()
    entries = {entry.node_id: entry for entry in record.members}
    answering = {reply.hello.node_id for reply in replies.values()}
    absent = [
        entry
        for entry in cluster.storing_members(record).values()
        if entry.node_id not in answering
    ]
    for node, reply in replies.items():
        hello = reply.hello
        entry = entries.get(hello.node_id, pb.ClusterMember(node_id=hello.node_id))
        belongs = hello.node_id in entries and not (entry.left or entry.near)
        seen = _entry_from(hello)
        has_changed = belongs and _differs(entry, seen)
        is_to_join = not belongs and replicas and not cluster.has_left(record, hello)
        if belongs and _has_stale_drives(hello, (each.record for each in replies.values())):
            # A node that finds that it has left drops its blocks, and then joins again.
            amendments.members.append(cluster.amended(entry, left=True, ledger_id=hello.ledger_id))
        elif has_changed or is_to_join:
            fields = {name: getattr(seen, name) for name in _HELLO_FIELDS} | {
                "address": node.address
            }
            amendments.members.append(cluster.amended(entry, left=False, near=False, **fields))
        # A node gets a new id when its drives are emptied, so one that is at a member's address,
        # and has never heard of that member, has taken its place.
        amendments.members.extend(
            cluster.amended(old, left=True)
            for old in absent
            if replicas and old.address == node.address and not _lists(reply.record, old.node_id)
        )
    if replicas and replicas > record.replicas:
        amendments.replicas = replicas
        amendments.replicas_version = cluster.next_version(record.replicas_version)
    return amendments


def _near_entry(record: pb.ClusterRecord, near: ProbedNode) -> Iterator[pb.ClusterMember]:
    """An entry for the near cache, unless the record has one."""
    node_id = near.last_probe.node_id
    if (entry := cluster.entry_of(record, node_id)) is None or entry.left:
        yield cluster.amended(
            entry or pb.ClusterMember(node_id=node_id),
            address=f"{near.address} on {socket.gethostname()}",
            ledger_id=secrets.token_bytes(8),  # it is a new member, even if it was one before
            near=True,
            left=False,
        )


def _record_of(peers: list[pb.SyncReply], amendments: pb.ClusterRecord) -> pb.ClusterRecord:
    """The record of these nodes alone, with the amendments that concern their members."""
    record = cluster.merge(peer.record for peer in peers)
    relevant = [entry for entry in amendments.members if _lists(record, entry.node_id)]
    return cluster.merge([record, pb.ClusterRecord(members=relevant)])


def _is_news(request: pb.SyncRequest, reply: pb.SyncReply) -> bool:
    """Whether the request has witnesses, other modes or another record than the node has."""
    if request.run_id or len(request.modes) > 1:
        return True
    return _lists(request.record, reply.hello.node_id) and request.record != reply.record


def _lists(record: pb.ClusterRecord, node_id: str) -> bool:
    return cluster.entry_of(record, node_id) is not None


def _entry_from(hello: pb.HelloReply) -> pb.ClusterMember:
    return pb.ClusterMember(
        node_id=hello.node_id,
        run_id=hello.run_id,
        ledger_id=hello.ledger_id,
        drive_epoch=b"".join(hello.drive_epochs[-1:]),
    )


def _differs(entry: pb.ClusterMember, seen: pb.ClusterMember) -> bool:
    return any(getattr(entry, name) != getattr(seen, name) for name in _HELLO_FIELDS)


def _has_stale_drives(hello: pb.HelloReply, records: Iterable[pb.ClusterRecord]) -> bool:
    """Whether the node has run without any of its present drives, and so erased on none of them.

    Each node's own record counts, since a merge may prefer an entry made from the stale one.
    """
    entries = (cluster.entry_of(record, hello.node_id) for record in records)
    known = b"", *hello.drive_epochs
    return hello.unconfirmed and any(e and e.drive_epoch not in known for e in entries)


def _batches(hints: Iterable[pb.Hint]) -> Iterator[list[pb.Hint]]:
    batch: list[pb.Hint] = []
    size_bytes = 0
    for hint in hints:
        batch.append(hint)
        if (size_bytes := size_bytes + hint.ByteSize()) >= _HINTS_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
