"""Finds the blocks that were computed on top of a writer's, for a clear by writer.

A prompt's blocks lie on many nodes, so no node can tell by itself. This reads every node's links
from block to parent. A block is *sound* if every block before it is stored, and neither it nor any
of those is the writer's. One whose parent is not sound is a *descendant*. That includes one behind
a gap, since the missing block may have been the writer's, and one whose parent is not named.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from kvstore import protocol
from kvstore.arrays import Fingerprints, Mask, among
from kvstore.keys import fingerprints, follows_another
from kvstore.names import SEEN, UNKNOWN
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.changes import NodeRun
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing.membership import Membership

_CALL_S = 10.0
_REMOVAL_S = 60.0
_MAX_JUMPS = 32  # each doubles how far back is seen, and forged links may form a loop


class Descendants:
    def __init__(self, membership: Membership, clear: pb.ClearRequest, interrupt: Deadline) -> None:
        self._clear, self._interrupt = clear, interrupt
        self._runs: dict[RemoteNode, NodeRun] = {}  # of the nodes that have answered every call
        self._failed: set[RemoteNode] = set()
        self._found = defaultdict[str, pb.ClearReply](pb.ClearReply)  # by node id
        models: set[int] = set()
        prints, parents, tainted = bytearray(), bytearray(), bytearray()
        nodes = membership.up
        all_are_up = not membership.absent() and all(n.up or n in nodes for n in membership.nodes)
        for node in nodes:
            for page in self._pages(node):
                self._runs.setdefault(node, _run_of(node))
                models.update(np.unique(page.keys.lineage["model"][page.selected]).tolist())
                prints += fingerprints(page.keys.digests).tobytes()
                parent, depth = page.keys.lineage["parent"], page.keys.lineage["depth"]
                parents += parent.tobytes()
                tainted += (page.selected | ((parent == 0) & (depth != 0))).tobytes()
        self._sound = sound(
            np.frombuffer(prints, np.uint64),
            np.frombuffer(parents, np.uint64),
            np.frombuffer(tainted, bool),
        )
        # Gaps matter only in the writer's models. But nothing says which an absent node has.
        self._any_model = not all_are_up or bool(self._failed) or UNKNOWN in models
        self._models = np.array(sorted(models), np.uint32)

    def remove(self) -> None:
        """Takes them out of the nodes' indexes, for the clear to erase. A dry run only counts."""
        if not (self._any_model or len(self._models)):
            return
        # They go before the writer's blocks, by which a second try would have to find them.
        self._delete_each()
        if not self._clear.dry_run:
            at_once = pb.ClearRequest(
                models=self._clear.models,
                salts=self._clear.salts,
                writers=self._clear.writers,
                absent_followers=True,
            )
            for node in list(self._runs):
                if reply := node.call(protocol.CLEAR, at_once, self._deadline(_REMOVAL_S)):
                    _add(self._found[node.id], reply.sources, reply.blocks, reply.bytes)
                else:
                    self._fail(node)
            self._delete_each()  # for what engines computed on the writer's blocks meanwhile

    def are_gone_from(self, node: RemoteNode) -> bool:
        """A node that has restarted since may have lost the deletes."""
        return _run_of(node) in self._runs.values()

    def add_to(self, reply: pb.ClearReply, node_id: str) -> None:
        """Adds what `remove` found on a node to its reply to the clear."""
        if found := self._found.pop(node_id, None):
            _add(reply, found.sources, found.blocks, found.bytes)

    def _delete_each(self) -> None:
        for node in list(self._runs):
            blocks, sizes = Counter[int](), Counter[int]()  # by model and writer, in one number
            for page in self._pages(node):
                lineage = page.keys.lineage
                doomed = follows_another(lineage["parent"], lineage["depth"]) & ~page.selected
                doomed &= self._any_model | among(lineage["model"], self._models)
                doomed[doomed] = ~among(lineage["parent"][doomed], self._sound)
                if doomed.any() and not self._clear.dry_run:
                    request = pb.DeleteRequest(keys=page.keys.digests[doomed].tobytes())
                    if node.call(protocol.DELETE, request, self._deadline()) is None:
                        self._fail(node)
                        break
                pairs = lineage["model"].astype(np.uint64) << np.uint64(32) | page.writers
                sources, which = np.unique(pairs[doomed], return_inverse=True)
                for total, weights in (blocks, None), (sizes, page.sizes[doomed]):
                    sums = np.bincount(which, weights).astype(int)
                    total.update(dict(zip(sources.tolist(), sums.tolist(), strict=True)))
            rows = [_row(source, blocks[source], sizes[source]) for source in blocks]
            _add(self._found[node.id], rows, blocks.total(), sizes.total())

    def _pages(self, node: RemoteNode) -> Iterator[queries.ClearPage]:
        cursor = 0
        while page := queries.scan_for(self._clear, cursor).ask(node, self._deadline()):
            yield page
            if not (cursor := page.cursor):
                return
        self._fail(node)

    def _deadline(self, timeout_s: float = _CALL_S) -> Deadline:
        return self._interrupt.branch(timeout_s)

    def _fail(self, node: RemoteNode) -> None:
        self._failed.add(node)
        self._runs.pop(node, None)


def sound(prints: Fingerprints, parents: Fingerprints, tainted: Mask) -> Fingerprints:
    """The sound blocks' fingerprints, sorted. A key may come several times, once for each copy."""
    if not len(prints):
        return prints
    order = prints.argsort()
    prints, parents, tainted = prints[order], parents[order], tainted[order]
    tainted = among(prints, prints[tainted])  # a child may have been computed on any of the copies
    order = parents.argsort()  # searching in order is several times quicker
    ancestors = np.empty_like(order)
    ancestors[order] = prints.searchsorted(parents[order]).clip(max=len(prints) - 1)
    del order
    unlinked = prints[ancestors] != parents
    tainted |= unlinked & (parents != 0)
    ancestors[unlinked] = unlinked.nonzero()[0]
    for _ in range(_MAX_JUMPS):
        tainted |= tainted[ancestors]
        if np.array_equal(further := ancestors[ancestors], ancestors):
            break
        ancestors = further
    return prints[~tainted]


def _run_of(node: RemoteNode) -> NodeRun:
    return NodeRun(node.id, node.hello.run_id)


def _row(source: int, blocks: int, size_bytes: int) -> pb.SourceStats:
    model, writer = map(SEEN.label, divmod(source, 1 << 32))
    return pb.SourceStats(model=model, writer=writer, blocks=blocks, bytes=size_bytes)


def _add(
    reply: pb.ClearReply, rows: Sequence[pb.SourceStats], blocks: int, size_bytes: int
) -> None:
    reply.sources.extend(rows)
    reply.blocks += blocks
    reply.bytes += size_bytes
