"""A node on the client's own host, as a cache in front of the cluster.

No other host's delete can reach it. So its copy of a block counts only if the cluster holds that
key now, with the same checksum: the question crosses the network, and the bytes do not.
"""

from time import monotonic

import numpy as np

from kvstore import protocol
from kvstore.arrays import Mask
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.copying import BackgroundCopier
from kvstore_client.routing.jobs import ask_all, ask_briefly
from kvstore_client.routing.lookup import Lookup
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.sinks import Sink
from kvstore_client.routing.writing import write

_FILL_SHARE = 1 / 4  # of the time that a read has left


class NearCopies:
    """What the near node has of one read's blocks. Those that are `valid` may be read from it."""

    def __init__(self, node: ProbedNode, lookup: Lookup, deadline: Deadline) -> None:
        self._node, self._lookup, self._deadline = node, lookup, deadline
        self._began = monotonic()
        answers, late = ask_briefly([(node, queries.locate(lookup.keys.digests))], deadline)
        self._located = late[0].result() if late else answers.get(node)
        self.valid: Mask = np.zeros(len(lookup.keys), bool)
        if self._located:
            same = lookup.checksums == self._located.checksums[:, None]
            self.valid = self._located.held & (lookup.held & same).any(axis=1)

    def fill(self, sink: Sink, copier: BackgroundCopier) -> None:
        """After the read, gives the near node the hits that it lacked."""
        node, lookup, keys = self._node, self._lookup, self._lookup.keys
        wanted = sink.hit & ~self.valid
        if not (self._located and wanted.any()):
            return
        left_s = self._began + protocol.COPY_S - monotonic()
        deadline = self._deadline.branch(min(self._deadline.remaining_s * _FILL_SHARE, left_s))
        if deadline.remaining_s <= 0:
            return
        if len(stale := keys.digests[wanted & self._located.held]):
            ask_all({node: queries.mask(protocol.DELETE, stale)}, deadline)
        rows = wanted.nonzero()[0]
        cells = lookup.cells_to_read(rows)
        # Another version of zstd may encode a block differently, so those are copied as stored.
        if not keys.codec and (source := sink.source(rows)) is not None:
            origins = lookup.origins.take(cells)
            write({node: np.arange(len(rows))}, keys[rows], source, deadline, origins=origins)
        else:
            holder, rows = lookup.rows_by_node(cells).popitem()
            copier.start(keys[rows], holder, node)
