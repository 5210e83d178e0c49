"""Keeps, across all the nodes that have their blocks.

Each node has only its *part* of a keep: the copies that it holds. A keep is made under a new
version, so that it can be taken back whole if one node refuses. Only once every node has agreed
are the older versions of its name released. A node that misses that is put right by a repair.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Fingerprints, Mask, Sizes, among, total
from kvstore.keys import fingerprints, first_of_each
from kvstore.protocol import FINGERPRINT, MAX_KEYS, SIZE, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.queries import Query, T
from kvstore_client.node.remote import RemoteNode, timeout_ms
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.lookup import Lookup, Purpose, count_each
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.topology import Topology

Label = tuple[str, int]  # a keep's name and version

_WORKING_SHARE = 0.8  # of a keep's time; the rest is for releasing, or for taking it back


class KeepError(Exception):
    """Why blocks were not kept, or keeps not listed or released."""


class NotStoredError(KeepError):
    """Some blocks, or some of their copies, are not in the store."""

    def __init__(self, message: str, missing_copies: int) -> None:
        super().__init__(message)
        self.missing_copies = missing_copies


@dataclass(frozen=True)
class Keep:
    name: str
    model: str
    tokens: int
    blocks: int
    kept_blocks: int  # fewer than `blocks` if some are erased or hidden, or their nodes are away
    bytes: int  # of one copy of each kept block
    copies: int  # the fewest kept copies that any block has
    until: float  # in seconds since 1970
    cut_short: bool  # `until` is sooner than was asked for, because of a node's --max-age


class Part(NamedTuple):
    """What one node has of one keep."""

    info: pb.KeepInfo
    fingerprints: Fingerprints
    sizes: Sizes
    read_at: float  # when `info.seconds` was true, by `monotonic`


class Keeper:
    def __init__(self, membership: Membership, replicas: int) -> None:
        self._membership, self._replicas = membership, replicas

    def keep(self, keys: Keys, seconds: float, name: str, tokens: int, ends: Deadline) -> Keep:
        deadline = ends.branch(ends.remaining_s * _WORKING_SHARE)
        topology = self._in_use(self._membership.topology_for_writing(deadline))
        keys = keys[first_of_each(keys.digests)]
        holders = _holders(keys, topology, self._replicas, deadline)
        listed = _ask(dict.fromkeys(topology.nodes, _list_keeps()), deadline).values()
        versions = [each.version for infos in listed for each in infos if each.name == name]
        version = max(time.time_ns(), max(versions, default=0) + 1)  # clients' clocks may differ
        info = pb.KeepInfo(
            name=name,
            version=version,
            model=keys.model,
            tokens=tokens,
            blocks=len(keys),
            seconds=seconds,
        )
        ended = version, version  # the range to release: at first this keep, should it fail
        try:
            parts = _add(info, holders, deadline)
            ended = 0, version - 1
        finally:
            if versions or ended[0]:
                ask_all(dict.fromkeys(topology.nodes, _release(name, *ended, ends)), ends)
        return _joined(parts)

    def keeps(self, deadline: Deadline) -> list[Keep]:
        versions = _versions(self._in_use(self._membership.topology(deadline)), deadline)
        replaced = _replaced(versions, copies=1)
        return [_joined(parts) for label, parts in versions.items() if label not in replaced]

    def release(self, name: str, deadline: Deadline) -> bool:
        membership = self._membership
        self._in_use(membership.topology(deadline))
        replies = _ask(dict.fromkeys(membership.up, _release(name, 0, 0, deadline)), deadline)
        if unsaved := [node.address for node, reply in replies.items() if not reply.saved]:
            raise KeepError(f"{', '.join(unsaved)} could not save the release; release it again")
        away = membership.expected() - {node.id for node in replies}
        if away and not membership.alone:
            addresses = {entry.node_id: entry.address for entry in membership.record.members}
            raise KeepError(
                f"could not reach {', '.join(sorted(addresses.get(n, n) for n in away))}; "
                "the other nodes have released it, so release it again once all are back"
            )
        return any(reply.released for reply in replies.values())

    def _in_use(self, topology: Topology) -> Topology:
        if not topology.nodes:
            raise KeepError("no node of the store answers")
        return topology


def parts_on(node: RemoteNode, deadline: Deadline) -> list[Part]:
    # Hello comes first, since a node of an earlier release would refuse the rest.
    hello = node.call(protocol.HELLO, pb.HelloRequest(protocol=protocol.VERSION), deadline)
    if hello and not hello.has_keeps:
        return []
    if hello is None or (infos := _list_keeps().ask(node, deadline)) is None:
        raise _no_answer(node)
    parts, read_at = [], monotonic()
    for info in infos:
        asked = [
            pb.ListKeptRequest(name=info.name, version=info.version, start=start)
            for start in range(0, max(info.blocks_here, 1), MAX_KEYS)
        ]
        if (blocks := Query(protocol.LIST_KEPT, asked, _kept_blocks).ask(node, deadline)) is None:
            raise _no_answer(node)
        parts.append(Part(info, *blocks, read_at))
    return parts


def still_on(node: RemoteNode, parts: Iterable[Part], deadline: Deadline) -> list[Part]:
    """Those that have not been released since they were read, which `extend` would undo."""
    if (infos := _list_keeps().ask(node, deadline)) is None:
        raise _no_answer(node)
    listed = {(info.name, info.version) for info in infos}
    return [part for part in parts if (part.info.name, part.info.version) in listed]


def fingerprints_in(parts: Iterable[Part]) -> Fingerprints:
    """Sorted, and each once."""
    return np.unique(np.concatenate([np.empty(0, FINGERPRINT), *(p.fingerprints for p in parts)]))


def extend(
    parts: Sequence[Part], keys: Keys, topology: Topology, replicas: int, deadline: Deadline
) -> None:
    """Those of these blocks that are in one node's parts are then kept on all that have them."""
    prints = fingerprints(keys.digests)
    for part in parts:
        info = pb.KeepInfo()
        info.CopyFrom(part.info)
        info.seconds -= monotonic() - part.read_at
        if info.seconds > 0 and (kept := among(prints, np.sort(part.fingerprints))).any():
            _add(info, _holders(keys[kept], topology, replicas, deadline), deadline)


def faults(topology: Topology, replicas: int, deadline: Deadline) -> Iterator[str]:
    """What a repair has to put right."""
    versions, wanted = _versions(topology, deadline), _wanted_copies(topology, replicas)
    replaced = _replaced(versions, wanted)
    for (name, version), parts in versions.items():
        _, copies = np.unique(np.concatenate([p.fingerprints for p in parts]), return_counts=True)
        if (name, version) in replaced:
            yield f"the keep {name!r} was replaced, but a node still has the old one"
        elif short := np.count_nonzero(copies < wanted):
            yield f"the keep {name!r} has under {wanted} kept copies of {short:,} of its blocks"


def release_replaced(topology: Topology, replicas: int, deadline: Deadline) -> None:
    versions = _versions(topology, deadline)
    for name, version in _replaced(versions, _wanted_copies(topology, replicas)):
        _ask(dict.fromkeys(topology.nodes, _release(name, version, version, deadline)), deadline)


def _versions(topology: Topology, deadline: Deadline) -> dict[Label, list[Part]]:
    """The parts of every version of every keep, in order."""
    versions = defaultdict(list)
    for node in topology.nodes:
        for part in parts_on(node, deadline):
            versions[part.info.name, part.info.version].append(part)
    return dict(sorted(versions.items()))


def _replaced(versions: dict[Label, list[Part]], copies: int) -> set[Label]:
    """The versions that are older than one with so many copies of all its blocks."""
    newest = {name: v for (name, v), parts in versions.items() if _joined(parts).copies >= copies}
    return {(name, version) for name, version in versions if version < newest.get(name, 0)}


def _wanted_copies(topology: Topology, replicas: int) -> int:
    return max(min(replicas, topology.writable), 1)


def _holders(
    keys: Keys, topology: Topology, replicas: int, deadline: Deadline
) -> dict[ProbedNode, Keys]:
    """Which node has which. Raises unless each block has as many copies as a put would give it."""
    by_node: dict[ProbedNode, Mask] = defaultdict(lambda: np.zeros(len(keys), bool))
    copies = np.zeros(len(keys), np.intp)
    for part in queries.parts_of(keys):
        if topology.only:
            query = queries.mask(protocol.CONTAINS, keys.digests[part])
            (held,) = _ask({topology.only: query}, deadline).values()
            copies[part] = by_node[topology.only][part] = held
            continue
        lookup = Lookup(topology, keys[part], replicas, deadline, Purpose.EVERY_COPY)
        lookup.wait_for_all()
        if len(silent := lookup.candidates[~lookup.replied]):
            raise _no_answer(topology.nodes[silent[0]])
        copies[part] = count_each(lookup.held & lookup.writable)
        for node, rows in lookup.rows_by_node(np.flatnonzero(lookup.held)).items():
            by_node[node.whole][part][rows] = True
    wanted = _wanted_copies(topology, replicas)
    if missing := total((wanted - copies).clip(0)):
        absent, short = np.count_nonzero(copies == 0), np.count_nonzero(copies < wanted)
        problem = f"{absent:,} of the {len(keys):,} blocks are not in the store"
        if not absent:
            problem = f"{short:,} of the blocks have under {wanted} copies; run `kvstore repair`"
        raise NotStoredError(problem, missing)
    return {node: keys[held] for node, held in by_node.items()}


def _add(info: pb.KeepInfo, holders: Mapping[ProbedNode, Keys], deadline: Deadline) -> list[Part]:
    def query(keys: Keys) -> Query[list[pb.KeepReply]]:
        asked = [
            pb.KeepRequest(keep=info, keys=bytes(keys[part]), timeout_ms=timeout_ms(deadline))
            for part in queries.parts_of(keys)
        ]
        return Query(protocol.KEEP, asked, list)

    parts = []
    answers = _ask({node: query(keys) for node, keys in holders.items()}, deadline)
    for node, replies in answers.items():
        keys = holders[node]
        for part, reply in zip(queries.parts_of(keys), replies, strict=True):
            if reply.refusal:
                problem = f"{node.address} cannot keep {info.name!r}: {reply.refusal}"
                raise NotStoredError(problem, 1) if reply.lacks_blocks else KeepError(problem)
            sizes = np.frombuffer(reply.sizes, SIZE)
            parts.append(Part(reply.keep, fingerprints(keys.digests[part]), sizes, monotonic()))
    return parts


def _joined(parts: Sequence[Part]) -> Keep:
    info, prints = parts[0].info, np.concatenate([part.fingerprints for part in parts])
    _, firsts, copies = np.unique(prints, return_index=True, return_counts=True)
    left_s = min(part.read_at + part.info.seconds for part in parts) - monotonic()
    return Keep(
        info.name,
        info.model,
        info.tokens,
        info.blocks,
        kept_blocks=len(firsts),
        bytes=total(np.concatenate([part.sizes for part in parts])[firsts]),
        copies=int(copies.min()) if len(firsts) >= max(info.blocks, 1) else 0,
        until=time.time() + left_s,
        cut_short=any(part.info.cut_short for part in parts),
    )


def _ask(asked: Mapping[ProbedNode, Query[T]], deadline: Deadline) -> dict[ProbedNode, T]:
    """Every one of the nodes must answer."""
    answers = ask_all(asked, deadline)
    if silent := [node for node in asked if node not in answers]:
        raise _no_answer(silent[0])
    return answers


def _no_answer(node: RemoteNode) -> KeepError:
    return KeepError(f"{node.address} did not answer ({node.last_problem or 'it timed out'})")


def _list_keeps() -> Query[list[pb.KeepInfo]]:
    return Query(protocol.LIST_KEEPS, [pb.ListKeepsRequest()], lambda r: list(r[0].keeps))


def _kept_blocks(pages: list[pb.ListKeptReply]) -> tuple[Fingerprints, Sizes]:
    prints = [unpack("fingerprints", page.fingerprints, FINGERPRINT) for page in pages]
    sizes = [unpack("sizes", p.sizes, SIZE, len(its)) for p, its in zip(pages, prints, strict=True)]
    return np.concatenate(prints), np.concatenate(sizes)


def _release(name: str, oldest: int, newest: int, deadline: Deadline) -> Query[pb.ReleaseReply]:
    request = pb.ReleaseRequest(
        name=name, oldest_version=oldest, newest_version=newest, timeout_ms=timeout_ms(deadline)
    )
    return queries.single(protocol.RELEASE, request)
