"""A node on the client's own host, as a cache in front of the cluster.

No other host's delete can reach it. So its copy of a block counts only if the cluster holds that
key now, with the same checksum: the question crosses the network, and the bytes do not.
"""

from time import monotonic

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Array
from kvstore_client.asking import Located, locating
from kvstore_client.cluster.copying import Copier
from kvstore_client.cluster.jobs import ask_each, on_each
from kvstore_client.cluster.lookup import BRIEF_S, Lookup
from kvstore_client.cluster.peer import Peer
from kvstore_client.cluster.sinks import Sink
from kvstore_client.cluster.writing import write
from kvstore_client.deadline import Deadline

_FILL_SHARE = 1 / 4  # of the time that a read has left


class NearRead:
    def __init__(self, peer: Peer, keys: Keys, deadline: Deadline) -> None:
        self._peer, self._keys, self._deadline = peer, keys, deadline
        self._began = monotonic()
        (job,) = ask_each([(peer, locating(keys.digests))], deadline, BRIEF_S)
        self._answer: Located | None = job.result
        self._valid = np.zeros(len(keys), bool)

    def valid(self, lookup: Lookup) -> tuple[Peer, Array]:
        """The near node, and the rows to read from it."""
        if answer := self._answer:
            same = lookup.checksums == answer.checksums[:, None]
            self._valid = answer.mask & (lookup.held & same).any(axis=1)
        return self._peer, self._valid.nonzero()[0]

    def fill(self, lookup: Lookup, sink: Sink, copier: Copier) -> None:
        """Gives the near node the hits that it lacked."""
        wanted = sink.hit & ~self._valid
        if not (self._answer and wanted.any()):
            return
        left_s = self._began + protocol.COPY_S - monotonic()
        deadline = self._deadline.branch(min(self._deadline.remaining_s * _FILL_SHARE, left_s))
        if deadline.remaining_s <= 0:
            return
        if len(stale := self._keys[wanted & self._answer.mask]):
            on_each({self._peer: lambda node, d: node.ask(protocol.DELETE, stale, d)}, deadline)
        rows = wanted.nonzero()[0]
        if (source := sink.source(rows)) is not None:
            shares = {self._peer: np.arange(len(rows))}
            origins = lookup.origins.take(lookup.holders(rows))
            write(shares, self._keys[rows], source, deadline, origins=origins)
        else:
            holder, rows = lookup.shares(lookup.holders(rows)).popitem()
            copier.start(self._keys[rows], holder, self._peer)
