"""Cuts a request into the shards' parts, and makes one reply of theirs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from kvstore import caches
from kvstore.arrays import Mask, Positions
from kvstore.keys import KEY_BYTES
from kvstore.protocol import FINGERPRINT, MASK, MAX_COPIED_NAMES, MAX_LISTED_SOURCES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.store.counters import Traffic

M = TypeVar("M", bound=Message)

_FOR_EACH_KEY = "keys", "sizes", "lineage", "checksums", "origins", "caches", "born"
_COUNTERS = (
    *(field.name for field in fields(Traffic)),
    *(f"{what}_blocks" for what in ("refused", "evicted", "corrupt", "cleared", "expired")),
)
_DRIVE_COUNTERS = "read_bytes", "written_bytes", "errors", "failures"
_GATE_STATES = "off", "open", "paced", "closed"  # the last of any shard's stands for the node


def changed(message: M, **changes: Any) -> M:
    return type(message)(**{field.name: value for field, value in message.ListFields()} | changes)


def part_of(request: M, rows: Positions, **changes: Any) -> M:
    """The same request, for only these of its keys."""
    packed = {f.name: raw for f, raw in request.ListFields() if f.name in _FOR_EACH_KEY}
    count = len(packed.get("keys", b"")) // KEY_BYTES
    parts = {name: _rows(raw, count)[rows].tobytes() for name, raw in packed.items()}
    return changed(request, **parts | changes)


def mask(replies: Iterable[Any], count: int) -> Mask:
    """True where any shard says so."""
    either = np.zeros(count, bool)
    for reply in replies:
        either |= np.frombuffer(reply.mask, MASK)
    return either


def located(replies: Sequence[pb.LocateReply], count: int) -> pb.LocateReply:
    def from_holders(name: str) -> bytes:
        if not (given := [reply for reply in replies if getattr(reply, name)]):
            return b""
        joined = _rows(getattr(given[0], name), count) * np.uint8(0)
        for reply in given:
            held = np.frombuffer(reply.mask, MASK)
            joined[held] = _rows(getattr(reply, name), count)[held]
        return bytes(joined.data)

    return pb.LocateReply(
        mask=mask(replies, count).tobytes(),
        checksums=from_holders("checksums"),
        tips=from_holders("tips"),
        origins=from_holders("origins"),
        caches=from_holders("caches"),
        born=from_holders("born"),
        names=_union(reply.names for reply in replies)[:MAX_COPIED_NAMES],
        clock=min(reply.clock for reply in replies),
        short_of_headroom=any(reply.short_of_headroom for reply in replies),
        traced_at=max(reply.traced_at for reply in replies),
        small=all(reply.small for reply in replies),
    )


def samples(replies: Sequence[pb.SampleReply]) -> pb.SampleReply:
    prints = np.concatenate([np.frombuffer(each.fingerprints, FINGERPRINT) for each in replies])
    highest = min(reply.highest for reply in replies)
    prints = np.unique(prints[prints <= np.uint64(highest)])
    most = 2 * max(len(each.fingerprints) for each in replies) // FINGERPRINT.itemsize + 2048
    if len(prints) > most:
        prints, highest = prints[:most], int(prints[most - 1])
    return pb.SampleReply(fingerprints=prints.tobytes(), highest=highest)


def cleared(replies: Sequence[pb.ClearReply]) -> pb.ClearReply:
    sources = _grouped((s for reply in replies for s in reply.sources), "model", "writer")
    lists = "failed_drives", "opaque_models", "unused_folders", "absent_drives"
    return _summed(
        replies,
        sources=sorted(map(_summed, sources), key=lambda s: -s.bytes)[:MAX_LISTED_SOURCES],
        erased=all(reply.erased for reply in replies),
        **{name: _union(getattr(reply, name) for reply in replies) for name in lists},
    )


def forgotten(replies: Sequence[pb.ForgetDriveReply]) -> pb.ForgetDriveReply:
    return pb.ForgetDriveReply(
        forgotten=_union(reply.forgotten for reply in replies),
        saved=all(reply.saved for reply in replies),
        absent_drives=_union(reply.absent_drives for reply in replies),
    )


def keeps(infos: Iterable[pb.KeepInfo]) -> list[pb.KeepInfo]:
    return [
        changed(
            min(parts, key=lambda part: part.seconds),
            blocks_here=sum(part.blocks_here for part in parts),
        )
        for parts in _grouped(infos, "name", "version")
    ]


def stats(replies: Sequence[pb.StatsReply], **own: Any) -> pb.StatsReply:
    """`own` are the fields that the supervisor knows by itself."""
    models = _grouped((model for reply in replies for model in reply.models), "name")
    drives = _grouped((drive for reply in replies for drive in reply.drives), "path")
    merged = {
        "max_age_s": replies[0].max_age_s,
        "admission": _admission([reply.admission for reply in replies]),
        "models": map(_summed, models),
        "drives": map(_summed, drives),
        "caches": _caches(cache for reply in replies for cache in reply.caches),
    }
    return _summed(replies, **merged | own)


def counters_of(reply: pb.StatsReply) -> pb.StatsReply:
    """What a shard that has gone still adds to the node's figures, so that no counter falls."""
    return pb.StatsReply(
        models=(changed(model, held_bytes=0) for model in reply.models),
        caches=(pb.CacheStats(**_fields(each, "model", "tag", "hits")) for each in reply.caches),
        drives=(pb.DriveStats(**_fields(each, "path", *_DRIVE_COUNTERS)) for each in reply.drives),
        admission=pb.AdmissionStats(refused_blocks=reply.admission.refused_blocks),
        **_fields(reply, *_COUNTERS),
    )


def _caches(parts: Iterable[pb.CacheStats]) -> list[pb.CacheStats]:
    """Within the limits of one node, though each shard may list other caches."""
    kept: list[pb.CacheStats] = []
    descriptions, others = caches.MAX_DESCRIPTIONS, caches.MAX_UNDESCRIBED
    for cache in sorted(caches.merged(parts), key=lambda cache: -cache.held_bytes):
        del cache.descriptions[descriptions:]
        descriptions -= len(cache.descriptions)
        others -= not cache.descriptions
        if cache.descriptions or (others >= 0 and (cache.blocks or cache.hits)):
            kept.append(cache)
    return kept


def _admission(parts: Sequence[pb.AdmissionStats]) -> pb.AdmissionStats:
    gates = [part for part in parts if part.state] or [pb.AdmissionStats(state="off")]
    return _summed(
        parts,
        state=max((gate.state for gate in gates), key=_GATE_STATES.index),
        headroom=gates[0].headroom,
        budget_left=min(gate.budget_left for gate in gates),
        refused_blocks=sum((Counter(dict(part.refused_blocks)) for part in parts), Counter()),
        resources=map(_summed, _grouped((r for part in parts for r in part.resources), "name")),
    )


def _summed(parts: Sequence[M], **given: Any) -> M:
    """Numbers are added up. Any other field is the first's, unless it is given."""
    sums: dict[str, Any] = defaultdict(int)
    for field, value in (each for part in parts for each in part.ListFields()):
        if isinstance(value, int | float) and field.type != FieldDescriptor.TYPE_BOOL:
            sums[field.name] += value
    return changed(parts[0], **sums | given)


def _fields(message: Message, *names: str) -> dict[str, Any]:
    return {name: getattr(message, name) for name in names}


def _grouped(messages: Iterable[M], *by: str) -> list[list[M]]:
    groups = defaultdict(list)
    for message in messages:
        groups[tuple(getattr(message, name) for name in by)].append(message)
    return list(groups.values())


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return sorted(set().union(*lists))


def _rows(raw: bytes, count: int) -> Any:
    return np.frombuffer(raw, np.uint8).reshape(count, -1)
