"""Goes through the blocks of whole nodes and makes up their copies, for `drain` and `repair`.

Copies go as ordinary puts, a batch at a time, and again if refused. So the receivers set the pace.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Fingerprints, Mask, Sizes, among, batches, total
from kvstore.keys import fingerprints
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import keeping
from kvstore_client.routing.copying import BATCH_BYTES, Census, restore
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.topology import Topology

CALL_S = 10.0
HIDDEN = "it has restarted, and hides its blocks until the other members have answered"
_CATCH_UP_S = 2.0
_FLUSH_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class ShortOfCopiesError(Exception):
    """Why some blocks cannot be given all their copies now."""


@dataclass
class Progress:
    blocks: int = 0  # that have been dealt with: copied, found elsewhere, or gone meanwhile
    copied_blocks: int = 0
    copied_bytes: int = 0
    retries: int = 0


class Sweep:
    """Its methods raise ConnectionError if the node that they go through stops answering."""

    def __init__(self, membership: Membership, replicas: int | None, patience_s: float) -> None:
        """`replicas` defaults to what the cluster has recorded."""
        self.membership, self.progress = membership, Progress()
        self.replicas = replicas or membership.record.replicas or 1
        self._patience_s = patience_s

    def topology(self) -> Topology:
        return self.membership.topology(Deadline(CALL_S))

    def _wait_for_nodes(self) -> None:
        """A node that has just come back is about to show its copies."""
        wait_until(lambda: not self.membership.catching_up(), _CATCH_UP_S)

    def _batches(
        self, node: RemoteNode, only: Fingerprints | None = None
    ) -> Iterator[tuple[Keys, Sizes]]:
        """The node's blocks, or `only` those with these sorted fingerprints, in order."""
        cursor = 0
        while True:
            keys, sizes, cursor = ask(node, queries.scan(cursor))
            order = np.lexsort((keys.lineage["depth"], keys.lineage["route"]))
            if only is not None:
                order = order[among(fingerprints(keys.digests[order]), only)]
            for batch in batches(sizes[order], BATCH_BYTES):
                yield keys[order[batch]], sizes[order[batch]]
            if not cursor:
                return

    def _census(self, node: RemoteNode, keys: Keys) -> tuple[Census, Mask]:
        """Also returns which blocks the node still serves."""
        census = Census(self.topology(), keys, self.replicas, Deadline(CALL_S))
        return census, ask(node, queries.mask(protocol.CONTAINS, keys.digests))

    def _restore(self, node: RemoteNode, keys: Keys, sizes: Sizes) -> None:
        """Returns once no node could take another copy that these blocks need."""
        gives_up_at, pause_s = monotonic() + self._patience_s, _FIRST_PAUSE_S
        while True:
            census, here = self._census(node, keys)
            if not (rows := here & (census.restorable | ~census.known)).any():
                return
            keys, sizes = keys[rows], sizes[rows]
            restored = restore(keys, node, census.lookup.topology, self.replicas)
            self.progress.copied_blocks += int(restored.sum())
            self.progress.copied_bytes += total(sizes[restored])
            if restored.all():
                return
            if restored.any():
                gives_up_at, pause_s = monotonic() + self._patience_s, _FIRST_PAUSE_S
            if monotonic() >= gives_up_at:
                raise ShortOfCopiesError(
                    f"no other node has taken a block for {self._patience_s:g} s"
                )
            keys, sizes = keys[~restored], sizes[~restored]
            self.progress.retries += 1
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _restore_keeps(self, node: RemoteNode) -> None:
        """Makes up the copies of the node's kept blocks, and has them all kept.

        It comes before any other copying, which could evict the copies that are not kept yet.
        """
        try:
            if not (parts := keeping.parts_on(node, Deadline(CALL_S))):
                return
            for keys, sizes in self._batches(node, only=keeping.fingerprints_in(parts)):
                self._restore(node, keys, sizes)
                parts = keeping.still_on(node, parts, Deadline(CALL_S))
                keeping.extend(parts, keys, self.topology(), self.replicas, Deadline(_FLUSH_S))
        except keeping.KeepError as error:
            raise ShortOfCopiesError(str(error)) from None

    def _flush(self) -> None:
        topology, deadline = self.topology(), Deadline(_FLUSH_S)
        nodes = topology.nodes[: topology.writable]
        replies = ask_all(dict.fromkeys(nodes, queries.flush(deadline)), deadline)
        synced = {node for node, reply in replies.items() if reply.synced}
        if unsynced := [node.address for node in nodes if node not in synced]:
            raise ShortOfCopiesError(f"{', '.join(unsynced)} could not sync the copies to flash")


def ask(node: RemoteNode, query: queries.Query[queries.T]) -> queries.T:
    if (answer := query.ask(node, Deadline(CALL_S))) is None:
        raise ConnectionError(f"no node answers at {node.address} ({node.last_problem})")
    return answer


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    ends = monotonic() + seconds
    while not condition():
        if monotonic() >= ends:
            return False
        time.sleep(_FIRST_PAUSE_S)
    return True
