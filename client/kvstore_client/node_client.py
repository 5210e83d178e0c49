"""Each of the client's calls, as it goes to one node."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np
from google.protobuf.message import Message

from kvstore import Keys, protocol
from kvstore.arrays import Array, leading, total
from kvstore.keys import DIGEST, LINEAGE
from kvstore.protocol import MAX_KEYS, SIZE, SMALL_BYTES, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import drain
from kvstore_client.asking import Located, ask_mask, locating, requests
from kvstore_client.buffers.host import Blocks
from kvstore_client.buffers.staging import Batch
from kvstore_client.conversations import Conversations
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, shares
from kvstore_client.reads import Read, read_small
from kvstore_client.session import Session
from kvstore_client.writer import default_writer
from kvstore_client.writes import Write

_FIRST = np.zeros(1, np.intp)
_FIRST_GUESS_BYTES_PER_S = 2e9
_LEAST_SAMPLE_BYTES = 4 << 20  # a smaller read shows latency, not bandwidth
_STALE_S = 30.0


class NodeClient:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.conversations = Conversations()
        self._writer = node.dialer.writer
        self._retry_at = 0.0
        self._last_read = _FIRST_GUESS_BYTES_PER_S, 0.0  # a rate, and when it was seen

    def close(self) -> None:
        self.node.close()

    def match(self, keys: Keys, deadline: Deadline, cached: int = 0) -> int:
        count = 0
        for part in requests(keys):
            if reply := self._match(keys.digests[part], keys.model, cached - part.start, deadline):
                count = min(count + reply.count, part.stop)
            if count < part.stop:
                if reply and reply.tip:
                    self.conversations.matched(keys, count)
                break
        return count

    def estimate(self, keys: Keys, deadline: Deadline, copying: bool = True) -> float:
        node_s = count_bytes = 0.0
        began = monotonic()
        for part in requests(keys):
            request = pb.KeysRequest(keys=keys.digests[part].tobytes())
            if (reply := self.node.call(protocol.ESTIMATE, request, deadline)) is None:
                return math.inf
            node_s, count_bytes = node_s + reply.seconds, count_bytes + reply.bytes
            if part.start + reply.count < part.stop:
                break
        if not copying:
            return node_s
        # Copying overlaps the node's work.
        return monotonic() - began + max(node_s, count_bytes / self._read_bytes_per_s())

    def ask(self, method: Method, keys: Keys, deadline: Deadline, **fields: Any) -> Array:
        """For the methods that answer with a mask."""
        answers = np.zeros(len(keys), bool)
        for part in requests(keys):
            if outcome := ask_mask(self.node, method, keys.digests[part], deadline, **fields):
                answers[part] = outcome[0]
        return answers

    def locate(
        self, digests: Array, deadline: Deadline, *, origins: bool = False
    ) -> Located | None:
        return locating(digests, origins=origins).ask(self.node, deadline)

    def scan(self, cursor: int, deadline: Deadline) -> tuple[Keys, Array, int] | None:
        """A page of the blocks held, their sizes, and the next cursor, which is 0 at the end."""

        def work(_: Session, connection: Connection) -> tuple[Keys, Array, int]:
            reply = connection.call(protocol.SCAN, pb.ScanRequest(cursor=cursor), deadline)
            digests = unpack("keys", reply.keys, DIGEST)
            keys = Keys(digests, unpack("lineage", reply.lineage, LINEAGE, len(digests)))
            return keys, unpack("sizes", reply.sizes, SIZE, len(keys)), reply.cursor

        return self.node.run(work, deadline)

    def put(
        self,
        keys: Keys,
        source: Batch,
        deadline: Deadline,
        *,
        origins: Array | None = None,
        continuing: bool = False,
    ) -> Array:
        """With `origins`, the blocks are copies that have just been read from another node."""
        continuing = continuing or self.conversations.continues(keys)
        write = Write(self.node, keys, source, deadline, self._writer or default_writer(), origins)
        write.run(continuing=continuing)
        self._retry_at = write.retry_at or self._retry_at
        return write.stored

    def get_into(self, keys: Keys, target: Batch, deadline: Deadline) -> Array:
        hit = np.zeros(len(keys), bool)
        if len(keys) == 1 and isinstance(target, Blocks):
            size = target.sizes.item(0)
            small = size <= SMALL_BYTES and read_small(self.node, keys, size, deadline)
            if small:
                drain(small, target.views(_FIRST))
                hit[0] = True
            if small or small is None:
                return hit

        def read(part: slice) -> None:
            earlier = keys.digests[part.start - part.start % MAX_KEYS : part.start].tobytes()
            Read(self.node, keys, part, deadline).into(target, hit, earlier)

        began, parts = monotonic(), requests(keys)
        if not self.node.shares_memory:  # a socket moves only so much
            parts = [
                slice(part.start + share.start, part.start + share.stop)
                for part in parts
                for share in shares(target.sizes[part])
            ]
        self.node.in_parallel(read, parts, deadline)
        if (count_bytes := total(target.sizes)) >= _LEAST_SAMPLE_BYTES and hit.all():
            # A slow read may have waited for flash, which the node's estimate covers.
            sample, before = count_bytes / (monotonic() - began), self._read_bytes_per_s()
            self._last_read = max(sample, 0.9 * before + 0.1 * sample), monotonic()
        return hit

    def get(self, keys: Keys, deadline: Deadline) -> list[Any]:
        if len(keys) == 1 and (small := read_small(self.node, keys, 0, deadline)) != b"":
            return [small]
        found: list[Any] = [None] * len(keys)
        for part in requests(keys):
            Read(self.node, keys, part, deadline).copies(found)
        return found

    def borrow(self, keys: Keys, loans: contextlib.ExitStack, deadline: Deadline) -> list[Any]:
        """Like `get`, but some blocks may be the node's own memory, until `loans` closes."""
        found: list[Any] = [None] * len(keys)
        for part in requests(keys):
            read = Read(self.node, keys, part, deadline)
            loans.enter_context(read.borrowed(found))
        return found

    def flush(self, deadline: Deadline) -> bool:
        def work(_: Session, connection: Connection) -> bool:
            request = pb.FlushRequest(timeout_ms=deadline.node_ms())
            return bool(connection.call(protocol.FLUSH, request, deadline).synced)

        return bool(self.node.run(work, deadline))

    def stats(self, deadline: Deadline) -> dict[str, dict[str, Any]]:
        node = self.node

        def work(session: Session, connection: Connection) -> dict[str, Any]:
            reply = connection.call(protocol.STATS, pb.StatsRequest(), deadline)
            return {"up": True, "lane": session.ready(deadline).name, **_plain(reply)}

        stats = node.stats(node.run(work, deadline))
        if (retry_s := self._retry_at - monotonic()) > 0:
            stats[node.address]["client"]["retry_after_s"] = retry_s
        return stats

    def _match(
        self, digests: Array, model: str, cached: int, deadline: Deadline
    ) -> pb.MatchReply | None:
        if cached <= 0:
            request = pb.KeysRequest(keys=digests.tobytes(), model=model)
            reply: pb.MatchReply | None = self.node.call(protocol.MATCH, request, deadline)
            return reply
        # Only a Locate can tell the node which blocks to leave on flash.
        masks = {"owned": np.ones(len(digests), bool), "spare": np.arange(len(digests)) < cached}
        if (located := locating(digests, masks, model=model).ask(self.node, deadline)) is None:
            return None
        count = leading(located.mask)
        return pb.MatchReply(count=count, tip=count > 0 and bool(located.tips[count - 1]))

    def _read_bytes_per_s(self) -> float:
        """A low figure lapses, or a caller that it keeps from reading would never update it."""
        rate, seen = self._last_read
        return rate if monotonic() - seen < _STALE_S else max(rate, _FIRST_GUESS_BYTES_PER_S)


def _plain(value: Any) -> Any:
    """Nested messages and repeated fields, as JSON's types."""
    match value:
        case Message():
            return {f.name: _plain(getattr(value, f.name)) for f in value.DESCRIPTOR.fields}
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case bytes():
            return value.hex()
        case Sequence() if not isinstance(value, str):
            return list(map(_plain, value))
    return value
