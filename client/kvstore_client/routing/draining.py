"""Hands a node's blocks over to those that will own them without it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Mask, Origins, Positions, Sizes, batches, total
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers.staging import Batch
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing.copying import copy
from kvstore_client.routing.lookup import Lookup, Purpose
from kvstore_client.routing.member import PROBE_EVERY_S
from kvstore_client.routing.router import Router
from kvstore_client.routing.topology import Topology
from kvstore_client.routing.writing import write

_CALL_S = 10.0
_NOTICE_S = 3 * PROBE_EVERY_S  # for every client to stop putting here
_BATCH_BYTES = 8 << 20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


@dataclass
class Progress:
    blocks: int = 0  # that have been dealt with: copied, found elsewhere, or gone meanwhile
    copied_blocks: int = 0
    copied_bytes: int = 0
    retries: int = 0


def set_draining(node: RemoteNode, draining: bool) -> pb.HelloReply:
    request = pb.DrainRequest(draining=draining)
    hello: pb.HelloReply | None = node.call(protocol.DRAIN, request, Deadline(_CALL_S))
    if hello is None:
        raise _lost(node)
    return hello


class Drain:
    """Blocks go as ordinary puts, a batch at a time, and again if refused. So the receivers set
    the rate. The node keeps its blocks, and serves reads until it is stopped.
    """

    def __init__(self, router: Router, node: RemoteNode, patience_s: float) -> None:
        self.progress = Progress()
        self._router, self._node, self._patience_s = router, node, patience_s

    def run(self, report: Callable[[Progress], object] = lambda _: None) -> Progress:
        """Raises ConnectionError if the node goes, and TimeoutError if no other takes a batch."""
        self._node_id = set_draining(self._node, True).node_id
        time.sleep(_NOTICE_S)
        deadline = Deadline(_CALL_S)
        while (
            self._takes_puts(self._router.membership.topology(deadline))
            and deadline.remaining_s > 0
        ):
            time.sleep(_FIRST_PAUSE_S)
        cursor = 0
        while True:
            if (page := queries.scan(cursor).ask(self._node, Deadline(_CALL_S))) is None:
                raise _lost(self._node)
            keys, sizes, cursor = page
            order = np.lexsort((keys.lineage["depth"], keys.lineage["route"]))  # chains, in order
            for batch in batches(sizes[order], _BATCH_BYTES):
                self._hand_over(keys[order[batch]], sizes[order[batch]])
                self.progress.blocks += batch.stop - batch.start
                report(self.progress)
            if not cursor:
                return self.progress

    def _hand_over(self, keys: Keys, sizes: Sizes) -> None:
        gives_up_at, pause_s = monotonic() + self._patience_s, _FIRST_PAUSE_S
        while len(rows := self._lacking(keys)):
            keys, sizes = keys[rows], sizes[rows]
            stored = copy(keys, self._node, self._put)
            self.progress.copied_blocks += int(stored.sum())
            self.progress.copied_bytes += total(sizes[stored])
            if stored.all():
                return
            if stored.any():
                gives_up_at, pause_s = monotonic() + self._patience_s, _FIRST_PAUSE_S
            if monotonic() >= gives_up_at:
                raise TimeoutError(f"no other node has taken a block for {self._patience_s:g} s")
            keys, sizes = keys[~stored], sizes[~stored]
            self.progress.retries += 1
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _lacking(self, keys: Keys) -> Positions:
        """The rows that are still here, and have too few copies elsewhere."""
        here = queries.mask(protocol.CONTAINS, keys.digests).ask(self._node, Deadline(_CALL_S))
        if here is None:
            raise _lost(self._node)
        lookup, held = self._look_up(keys, Deadline(_CALL_S))
        return np.flatnonzero(here & (held.sum(axis=1) < _copies_wanted(lookup)))

    def _put(self, keys: Keys, blocks: Batch, origins: Origins, deadline: Deadline) -> Mask:
        lookup, held = self._look_up(keys, deadline)
        by_node = lookup.rows_by_node(lookup.cells_to_put(held))
        written = write(by_node, keys, blocks, deadline, origins=origins)
        return written.copies >= _copies_wanted(lookup)

    def _look_up(self, keys: Keys, deadline: Deadline) -> tuple[Lookup, Mask]:
        """A copy on a node that drains does not count."""
        lookup = self._router.look_up(keys, deadline, Purpose.EVERY_COPY)
        if self._takes_puts(lookup.topology):
            raise ConnectionError(f"{self._node.address} has restarted, or no longer drains")
        lookup.wait(lookup.width)
        return lookup, lookup.held & lookup.writable

    def _takes_puts(self, topology: Topology) -> bool:
        return any(node.id == self._node_id for node in topology.nodes[: topology.writable])


def _copies_wanted(lookup: Lookup) -> int:
    return max(min(lookup.replicas, lookup.topology.writable), 1)


def _lost(node: RemoteNode) -> ConnectionError:
    return ConnectionError(f"no node answers at {node.address} ({node.last_problem})")
