"""A put to one node: an offer, and then the blocks that the node lacks."""

from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, checksums, protocol
from kvstore.arrays import Array, total
from kvstore.names import SEEN
from kvstore.protocol import MASK, MAX_COPIED_NAMES, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.framing import INLINE_BYTES
from kvstore_client.asking import ask_mask, requests
from kvstore_client.buffers.staging import Batch
from kvstore_client.buffers.transfer import Move, hash_all
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, shares
from kvstore_client.session import Session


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
        node, keys = self._node, self._keys if len(rows) == len(self._keys) else self._keys[rows]
        hints = {"continuing": continuing, "model": keys.model}
        if total(self._source.sizes.take(rows)) <= INLINE_BYTES:  # quicker to send than to offer
            answer, limits = self._store(rows, **hints), None
        else:
            answer, limits = self._offer(rows, keys, **hints)
        if answer is None or not len(missing := rows[~self.stored.take(rows)]):
            return rows[:0]
        if answer.mode:
            others: Array = keys.lineage["model"] != keys.lineage["model"][0]
            node.note(
                "mode", f"{keys.model} is {answer.mode}", int((~self.stored[rows] & ~others).sum())
            )
            return rows.compress(others)
        if answer.retry_ms:
            self.retry_at = monotonic() + answer.retry_ms / 1000
            message = f"no headroom for a new conversation; retry in {answer.retry_ms} ms"
            node.note("refused", message, len(missing))
        elif limits:
            self._send(missing, keys, limits)
        else:
            node.note("refused", "no room in time", len(missing))
        return rows[:0]

    def _offer(self, rows: Array, keys: Keys, **hints: Any) -> tuple[Any, pb.HelloReply | None]:
        hints |= {"first_lineage": keys.lineage[:1].tobytes(), "copy": self._origins is not None}
        offer = ask_mask(self._node, protocol.OFFER, keys.digests, self._deadline, **hints)
        if not offer:
            return None, None
        self.stored[rows], answer, limits = offer
        self._offered_at = self._offered_at or answer.clock
        return answer, limits

    def _send(self, missing: Array, offered: Keys, limits: pb.HelloReply) -> None:
        node, deadline, sizes = self._node, self._deadline, self._source.sizes
        fits = sizes[missing] <= limits.max_block_bytes
        if not fits.all():
            message = f"the node's RAM is too small for blocks over {limits.max_block_bytes} bytes"
            node.note("too_large", message, int((~fits).sum()))
            missing = missing[fits]

        overtaken = []

        def store(which: Array) -> None:
            reply = self._store(which, admitted=True)
            if reply and reply.before_parent and which[0] > missing[0]:
                overtaken.append(which)

        puts = [missing[share] for share in shares(sizes[missing], limits.put_bytes)]
        node.in_parallel(store, puts, deadline)
        if overtaken:
            ask_mask(node, protocol.OFFER, offered.digests, deadline, continuing=True)

    def _store(self, which: Array, **fields: Any) -> pb.PutReply | None:
        digests, lineage = self._keys.digests.take(which, axis=0), self._keys.lineage.take(which)
        sizes = self._source.sizes.take(which)

        def send(move: Move) -> bytes:
            return checksums.bind(hash_all(self._source, which, move), digests).tobytes()

        def work(_: Session, connection: Connection) -> pb.PutReply:
            request = pb.PutRequest(
                keys=digests.tobytes(),
                sizes=sizes.tobytes(),
                lineage=lineage.tobytes(),
                timeout_ms=self._deadline.node_ms(),
                offered_at=self._offered_at,
                **fields,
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
            return reply

        return self._node.run(work, self._deadline)
