"""Read repair: restores, in the background, the copies that reads find missing.

A read asks only a block's owners. So a block that one of them lacks is merely a *suspect*, since
its other copy may be on a fallback. The worker counts its copies on all of its candidates.
"""

import contextlib
import threading
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, Sizes, batches
from kvstore.keys import fingerprints
from kvstore_client import metrics
from kvstore_client.deadline import Deadline
from kvstore_client.routing import keeping
from kvstore_client.routing.copying import BATCH_BYTES, Census, restore
from kvstore_client.routing.lookup import Lookup
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.sinks import Sink
from kvstore_client.routing.topology import Topology
from kvstore_client.threads import ThreadPool, submit, surviving

_MOST_QUEUED = 1 << 15  # blocks; a later read brings back any that found no room
_MOST_REMEMBERED = 1 << 17
_REMEMBER_S = 300.0  # a fallback may evict its copy, which no read would notice
_CENSUS_S = 10.0
_CATCH_UP_S = 10.0  # how long a node that is back may hide its copies before they count as lost
_PAUSE_S = 1.0  # the least, after a copy has failed
_POLL_S = 0.1


class ReadRepair:
    def __init__(self, membership: Membership, replicas: int) -> None:
        self._membership, self._replicas = membership, replicas
        self._queue: list[tuple[Keys, Sizes]] = []
        self._queued_blocks = 0
        # The fingerprints of suspects that are queued, or were found to have all their copies.
        self._seen: set[int] = set()
        self._seen_among: list[tuple[ProbedNode, int, bool]] = []  # the nodes, as they then were
        self._seen_until = 0.0
        self._catching_up_since: float | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._worker = ThreadPool(1)

    def close(self) -> None:
        self._closed.set()
        self._worker.shutdown()

    def note_read(self, lookup: Lookup, sink: Sink) -> None:
        """Queues the hits that an owner lacks."""
        if self._replicas == 1 or (held := lookup.held[:, : self._replicas]).all():
            return
        lacks = lookup.writable[:, : self._replicas] & ~held
        if not len(rows := (sink.hit & lacks.any(axis=1)).nonzero()[0]):
            return
        prints = fingerprints(lookup.keys.digests[rows]).tolist()
        with self._lock:
            self._forget_if_stale(lookup.topology)
            new = {one: at for at, one in enumerate(prints) if one not in self._seen}
            if not (places := list(new.values())[: _MOST_QUEUED - self._queued_blocks]):
                return
            self._seen.update(prints[at] for at in places)
            keys = lookup.keys[rows[places]].without_codec()
            self._queue.append((keys, sink.sizes_of(rows[places])))
            self._queued_blocks += len(places)
            if len(self._queue) == 1 and submit(self._worker, self._work).cancelled():
                self._take_queue()  # no thread could start

    def _forget_if_stale(self, topology: Topology) -> None:
        lapsed = monotonic() >= self._seen_until or len(self._seen) >= _MOST_REMEMBERED
        nodes = [(node, node.arrivals, node.last_probe.draining) for node in topology.nodes]
        if lapsed or nodes != self._seen_among:
            self._seen.clear()
            self._seen_among, self._seen_until = nodes, monotonic() + _REMEMBER_S

    def _take_queue(self) -> list[tuple[Keys, Sizes]]:
        queue, self._queue, self._queued_blocks = self._queue, [], 0
        return queue

    def _work(self) -> None:
        with self._lock:
            queue = self._take_queue()
        keys = Keys.join(keys for keys, _ in queue)
        sizes = np.concatenate([sizes for _, sizes in queue])
        whole = np.zeros(len(keys), bool)
        for batch in batches(sizes, BATCH_BYTES):
            if not self._wait_for_nodes():
                return
            with surviving("read repair"):
                whole[batch] = self._repair(keys[batch])
            if not whole[batch].all():
                self._pause()
                if not whole[batch].any():  # the rest would fare no better
                    break
        with self._lock:  # so that the next read of the others queues them again
            self._seen.difference_update(fingerprints(keys.digests[~whole]).tolist())

    def _wait_for_nodes(self) -> bool:
        """A node that has just come back is about to show its copies. False once closed."""
        while self._membership.catching_up():
            since = self._catching_up_since = self._catching_up_since or monotonic()
            if monotonic() >= since + _CATCH_UP_S or self._closed.wait(_POLL_S):
                break
        else:
            self._catching_up_since = None
        return not self._closed.is_set()

    def _repair(self, keys: Keys) -> Mask:
        """Returns which blocks need nothing more."""
        try:
            topology = self._membership.topology_for_writing(deadline := Deadline(_CENSUS_S))
        except ValueError:  # the client has been closed meanwhile
            return np.zeros(len(keys), bool)
        census = Census(topology, keys, self._replicas, deadline)
        whole = census.known.copy()
        cells = census.lookup.cells_to_read(census.restorable.nonzero()[0])
        for holder, rows in census.lookup.rows_by_node(cells).items():
            whole[rows] = restore(keys[rows], holder, topology, self._replicas)
            metrics.count_short(whole[rows])
            with contextlib.suppress(keeping.KeepError):  # `kvstore repair` would say why
                parts = keeping.parts_on(holder, deadline := Deadline(_CENSUS_S))
                keeping.extend(parts, keys[rows], topology, self._replicas, deadline)
        return whole

    def _pause(self) -> None:
        """A node without headroom says when to try again. Reading for it sooner would be wasted."""
        retry_at = max((node.retry_at for node in self._membership.up), default=0.0)
        self._closed.wait(max(retry_at - monotonic(), _PAUSE_S))
