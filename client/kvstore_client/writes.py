"""A put to one node: an offer, and then the blocks that the node lacks."""

from time import monotonic

import numpy as np

from kvstore import Keys, checksums, protocol
from kvstore.arrays import Array, total
from kvstore.names import SEEN
from kvstore.protocol import MASK, MAX_COPIED_NAMES, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.asking import ask_mask, requests
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, shares
from kvstore_client.session import Session
from kvstore_client.staging import Batch
from kvstore_client.transfer import Move, hash_all


class Write:
    def __init__(
        self,
        node: Node,
        keys: Keys,
        source: Batch,
        deadline: Deadline,
        writer: str,
        origins: Array | None,
    ) -> None:
        self.stored = np.zeros(len(keys), bool)
        self.retry_at = 0.0
        self._node, self._keys, self._source, self._deadline = node, keys, source, deadline
        self._writer, self._origins = writer, origins
        self._offered_at = 0.0  # by the node's clock, which tells it what a clear has overtaken

    def run(self, *, continuing: bool) -> None:
        for part in requests(self._keys):
            rows = np.arange(part.start, part.stop)
            while len(rows):
                rows = self._put(rows, continuing)

    def _put(self, rows: Array, continuing: bool) -> Array:
        """Returns the rows to offer again: those of other models, if the first's is not on."""
        node, deadline, sizes = self._node, self._deadline, self._source.sizes
        keys = self._keys if len(rows) == len(self._keys) else self._keys[rows]
        offer = ask_mask(
            node,
            protocol.OFFER,
            keys.digests,
            deadline,
            first_lineage=keys.lineage[:1].tobytes(),
            continuing=continuing,
            copy=self._origins is not None,
            model=keys.model,
        )
        if not offer:
            return rows[:0]
        held, answer, limits = offer
        self.stored[rows], missing = held, rows[~held]
        self._offered_at = self._offered_at or answer.clock
        if answer.mode:
            others: Array = keys.lineage["model"] != keys.lineage["model"][0]
            node.note("mode", f"{keys.model} is {answer.mode}", int((~held & ~others).sum()))
            return rows.compress(others)
        if answer.retry_ms:
            self.retry_at = monotonic() + answer.retry_ms / 1000
            message = f"no headroom for a new conversation; retry in {answer.retry_ms} ms"
            node.note("refused", message, len(missing))
            return rows[:0]
        fits = sizes[missing] <= limits.max_block_bytes
        if not fits.all():
            message = f"the node's RAM is too small for blocks over {limits.max_block_bytes} bytes"
            node.note("too_large", message, int((~fits).sum()))
            missing = missing[fits]

        overtaken = []

        def store(which: Array) -> None:
            if self._store(which) and which[0] > missing[0]:
                overtaken.append(which)

        puts = [missing[share] for share in shares(sizes[missing], limits.put_bytes)]
        node.in_parallel(store, puts, deadline)
        if overtaken:
            ask_mask(node, protocol.OFFER, keys.digests, deadline, continuing=True)
        return rows[:0]

    def _store(self, which: Array) -> bool | None:
        """Whether the blocks arrived before their parent."""
        digests, lineage = self._keys.digests[which], self._keys.lineage.take(which)
        sizes = self._source.sizes[which]

        def send(move: Move) -> bytes:
            return checksums.bind(hash_all(self._source, which, move), digests).tobytes()

        def work(_: Session, connection: Connection) -> bool:
            request = pb.PutRequest(
                keys=digests.tobytes(),
                sizes=sizes.tobytes(),
                lineage=lineage.tobytes(),
                timeout_ms=self._deadline.node_ms(),
                admitted=True,
                offered_at=self._offered_at,
            )
            if self._origins is None:
                request.writer = self._writer
            else:
                origins = self._origins[which]
                tags = np.union1d(origins["writer"], lineage["model"])[:MAX_COPIED_NAMES]
                request.copy, request.origins = True, origins.tobytes()
                request.names.extend(map(SEEN.label, tags.tolist()))
            reply = connection.put(request, total(sizes), send, self._deadline)
            self.stored[which] = unpack("mask", reply.mask, MASK, len(which))
            return reply.before_parent

        return self._node.run(work, self._deadline)
