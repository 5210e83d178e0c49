"""The ways to read from a node. A block counts only once its checksum has been verified."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore import Keys, ProtocolError, checksums, protocol
from kvstore.arrays import Array, batches, spans, total
from kvstore.protocol import CHECKSUM, MAX_BLOCK_BYTES, OFFSET, POSITION, SIZE, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers.host import Blocks, Scattered
from kvstore_client.buffers.staging import Batch
from kvstore_client.buffers.transfer import PIECE_BYTES, Move, copy_from, hash_all, move_and_hash
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, shares
from kvstore_client.session import Session

_OWN_BUFFER_BYTES = 64 << 10  # `get` receives a block this large straight into its `bytes`


@dataclass(slots=True)
class _Part:
    """Some of a request's blocks: in the arena if there is one, or else on the wire."""

    positions: Array
    sizes: Array
    checksums: Array
    offsets: Array
    arena: memoryview | None
    lent: bool
    receive: Move


class Read:
    """One request, for a part of the keys of a call."""

    def __init__(self, node: Node, keys: Keys, part: slice, deadline: Deadline) -> None:
        self._node, self._deadline, self._model = node, deadline, keys.model
        self._digests, self._first = keys.digests[part], part.start
        self._damaged: list[Array] = []
        self._finished = False

    def into(self, out: Batch, hit: Array, earlier: bytes = b"") -> None:
        """`earlier` are the keys before these that other connections are reading."""
        mine = slice(self._first, self._first + len(self._digests))
        expected = out.sizes[mine]

        def meanwhile() -> None:
            if isinstance(out, Blocks):
                out.prepare(mine)

        def take(part: _Part) -> None:
            if part.sizes.tobytes() != expected.take(part.positions).tobytes():
                raise ProtocolError("the node sent blocks of other sizes than were asked for")
            which = part.positions + self._first if self._first else part.positions
            hashes = np.empty(len(which), CHECKSUM)
            moved = np.zeros(len(which), bool)

            def fill(share: slice) -> None:
                for run, some in move_and_hash(out, which[share], self._source(part, share)):
                    hashes[share][run], moved[share][run] = some, True

            try:
                self._node.in_parallel(fill, self._shares(part), self._deadline)
            finally:  # what arrived before a deadline or a failure still counts
                hit[which] = self._verify(part, hashes, moved)

        request = self._request(take, meanwhile, sizes=expected.tobytes(), earlier_keys=earlier)
        self._node.run(request, self._deadline)
        self._report_damage()

    def copies(self, found: list[Any]) -> None:
        self._node.run(self._request(lambda part: self._copy(part, found)), self._deadline)
        self._report_damage()

    @contextlib.contextmanager
    def borrowed(self, found: list[Any]) -> Iterator[None]:
        """Like `copies`, but on the `shm` lane the blocks stay in the arena, held until exit."""

        def take(part: _Part) -> None:
            if part.arena is None or not part.lent:
                return self._copy(part, found)
            extents = zip(part.offsets.tolist(), part.sizes.tolist(), strict=True)
            views = [part.arena[start : start + size] for start, size in extents]
            hashes = checksums.hash_each(view for view in views if self._deadline.check())
            return self._keep(part, hashes, views, found)

        outcome = self._node.run_and_keep(self._request(take, borrow=True), self._deadline)
        mine = slice(self._first, self._first + len(self._digests))
        if outcome is None:  # the loans ended with the connection
            found[mine] = [block if isinstance(block, bytes) else None for block in found[mine]]
        try:
            self._report_damage()
            yield
        finally:
            if outcome:
                outcome[1].give_after_loans(outcome[2])

    def _request(
        self,
        take: Callable[[_Part], None],
        meanwhile: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> Callable[[Session, Connection], None]:
        def work(_: Session, connection: Connection) -> None:
            keys, deadline = self._digests.tobytes(), self._deadline
            request = pb.GetRequest(
                keys=keys, model=self._model, timeout_ms=deadline.node_ms(), verifies=True, **fields
            )
            for number, (reply, receive) in enumerate(connection.get(request, deadline, meanwhile)):
                if not number and (reply.wrong_sizes or reply.cut):
                    self._note_misses(reply)
                if part := _parse(reply, len(self._digests), connection.arena, receive):
                    take(part)
            # A node that drops a slow reader reuses its blocks' memory, which looks like damage.
            if self._damaged and connection.arena is None:  # on `shm`, acknowledging has failed
                connection.call(protocol.CONTAINS, pb.KeysRequest(), deadline)
            self._finished = True

        return work

    def _note_misses(self, reply: pb.GetReply) -> None:
        if count := reply.wrong_sizes:
            self._node.note(
                "wrong_sizes", f"{count} blocks differ in size from their buffers", count
            )
        if count := reply.cut:
            self._node.note("cut", f"{count} blocks would have been late", count)

    def _shares(self, part: _Part) -> list[slice]:
        """Several threads can copy out of the arena, but only one can read a socket."""
        return [slice(None)] if part.arena is None else shares(part.sizes)

    def _source(self, part: _Part, share: slice) -> Move:
        if part.arena is None:
            return part.receive
        return copy_from(spans(part.arena, part.offsets[share], part.sizes[share]), self._deadline)

    def _copy(self, part: _Part, found: list[Any]) -> None:
        if not 1 <= part.sizes.min() <= part.sizes.max() <= MAX_BLOCK_BYTES:
            raise ProtocolError("the node sent a block of an impossible size")
        blocks: list[Any] = [None] * len(part.sizes)
        hashes = np.empty(len(blocks), CHECKSUM)

        def fill(share: slice) -> None:
            blocks[share], hashes[share] = _as_bytes(part.sizes[share], self._source(part, share))

        self._node.in_parallel(fill, self._shares(part), self._deadline)
        self._keep(part, hashes, blocks, found)

    def _keep(self, part: _Part, hashes: Array, blocks: list[Any], found: list[Any]) -> None:
        good = self._verify(part, hashes, np.ones(len(blocks), bool))
        for position, block, ok in zip(part.positions.tolist(), blocks, good.tolist(), strict=True):
            if ok:
                found[self._first + position] = block

    def _verify(self, part: _Part, hashes: Array, moved: Array) -> Array:
        digests = self._digests
        if len(part.positions) < len(digests):
            digests = digests[part.positions]
        good: Array = (checksums.bind(hashes, digests) == part.checksums) & moved
        if good.tobytes() != moved.tobytes():
            self._damaged.append(digests[moved & ~good])
        return good

    def _report_damage(self) -> None:
        """Has the node drop its bad copies, so that it accepts those blocks again."""
        if self._damaged and self._finished:
            digests = np.concatenate(self._damaged)
            message = f"{len(digests)} blocks failed their checksums"
            self._node.note("corrupt", message, len(digests))
            request = pb.DeleteRequest(keys=digests.tobytes(), corrupt=True)
            self._node.call(protocol.DELETE, request, self._deadline)


def read_small(node: Node, keys: Keys, size: int, deadline: Deadline) -> bytes | None:
    """One block by the short cut: None for a miss, or no bytes if it takes a full `Read`."""
    request = pb.GetSmallRequest(key=(key := bytes(keys)), size=size, model=keys.model)
    reply = node.call(protocol.GET_SMALL, request, deadline)
    if reply is None or reply.absent:
        return None
    block: bytes = reply.data
    right = size in (0, len(block)) and checksums.checksum_one(key, block) == reply.checksum
    return block if right else b""


def _parse(reply: pb.GetReply, asked: int, arena: memoryview | None, receive: Move) -> _Part | None:
    positions = unpack("positions", reply.positions, POSITION)
    if not (count := len(positions)):
        return None
    inside = positions.item(0) >= 0 and positions.item(-1) < asked
    if not inside or np.count_nonzero(positions[1:] <= positions[:-1]):
        raise ProtocolError("the node sent blocks that were not asked for")
    offsets = reply.offsets
    return _Part(
        positions,
        unpack("sizes", reply.sizes, SIZE, count),
        unpack("checksums", reply.checksums, CHECKSUM, count),
        unpack("offsets", offsets, OFFSET, count if offsets else 0),
        arena if offsets else None,
        reply.lent,
        receive,
    )


def _as_bytes(sizes: Array, move: Move) -> tuple[list[bytes], Array]:
    """The next blocks as `bytes`, and their hashes."""
    if total(sizes) < _OWN_BUFFER_BYTES * len(sizes):
        blocks: list[bytes] = []
        for run in batches(sizes, PIECE_BYTES):
            listed = sizes[run].tolist()
            buffer = io.BytesIO(bytes(sum(listed)))
            move([buffer.getbuffer()])
            blocks += map(buffer.read, listed)
        return blocks, checksums.hash_each(blocks)
    # A BytesIO lets us fill a `bytes`, and then gives it up without a copy.
    buffers = [io.BytesIO(bytes(size)) for size in sizes.tolist()]
    hashes = hash_all(Scattered([b.getbuffer() for b in buffers]), np.arange(len(sizes)), move)
    return [buffer.getvalue() for buffer in buffers], hashes
