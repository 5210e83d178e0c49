"""The record of a cluster: who belongs to it, and how many copies it keeps.

Every member stores the record, and clients carry it between them. Each entry has a version, and
merging keeps the highest. So records agree in the end, in whatever order they meet.
"""

from collections.abc import Iterable
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb

MAX_MEMBERS = 1024


def merge(records: Iterable[pb.ClusterRecord]) -> pb.ClusterRecord:
    records = [pb.ClusterRecord(), *records]
    oldest_first = sorted((each for record in records for each in record.members), key=_precedence)
    latest = {member.node_id: member for member in oldest_first}
    # Leaving is final, even if the node has gone on restarting where nobody had heard of that.
    for gone in oldest_first:
        if gone.left and gone.ledger_id == (entry := latest[gone.node_id]).ledger_id:
            latest[gone.node_id] = _changed(entry, left=True)
    kept = sorted(latest.values(), key=_worth_keeping)[-MAX_MEMBERS:]
    version, replicas = max((record.replicas_version, record.replicas) for record in records)
    members = sorted(kept, key=lambda member: member.node_id)
    return pb.ClusterRecord(members=members, replicas=replicas, replicas_version=version)


def entry_of(record: pb.ClusterRecord, node_id: str) -> pb.ClusterMember | None:
    return next((member for member in record.members if member.node_id == node_id), None)


def storing_members(record: pb.ClusterRecord) -> dict[str, pb.ClusterMember]:
    """The members that blocks are placed on, by id: no near cache, and none that has left."""
    return {each.node_id: each for each in record.members if not (each.left or each.near)}


def has_left(record: pb.ClusterRecord, hello: pb.HelloReply) -> bool:
    """A node that has left stops being that member once it has started again empty."""
    entry = entry_of(record, hello.node_id)
    return entry is not None and entry.left and entry.ledger_id == hello.ledger_id


def amended(entry: pb.ClusterMember, **changes: Any) -> pb.ClusterMember:
    """The next version of an entry."""
    return _changed(entry, version=next_version(entry.version), **changes)


def next_version(version: int) -> int:
    return min(version + 1, 2**64 - 1)


def _changed(entry: pb.ClusterMember, **changes: Any) -> pb.ClusterMember:
    return pb.ClusterMember(**{field.name: value for field, value in entry.ListFields()} | changes)


def _precedence(member: pb.ClusterMember) -> tuple[int, bool, bytes]:
    return member.version, member.left, member.SerializeToString(deterministic=True)


def _worth_keeping(member: pb.ClusterMember) -> tuple[bool, bool, str]:
    """Near caches go first from a record that is too long. Their clients add them again."""
    return not member.near, not member.left, member.node_id
