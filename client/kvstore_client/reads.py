"""The three ways to read from a node. A block counts only once its checksum has been verified."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvstore import ProtocolError, checksums, protocol
from kvstore.arrays import Array, batches, total
from kvstore.protocol import CHECKSUM, MAX_BLOCK_BYTES, OFFSET, POSITION, SIZE, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers import Blocks, Scattered
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node
from kvstore_client.session import Session
from kvstore_client.transfer import PIECE_BYTES, Move, hash_all, move_and_hash

_OWN_BUFFER_BYTES = 64 << 10  # `get` receives a block this large straight into its `bytes`


class Read:
    """One request, for the keys from position `first` of a call."""

    def __init__(self, node: Node, digests: Array, first: int, deadline: Deadline) -> None:
        self._node, self._digests, self._first, self._deadline = node, digests, first, deadline
        self._damaged: list[Array] = []

    def into(self, out: Blocks, hit: Array) -> None:
        expected = out.sizes[self._first : self._first + len(self._digests)]

        def take(_: Session, reply: pb.GetReply, positions: Array, move: Move) -> None:
            if reply.sizes != expected.take(positions).tobytes():
                raise ProtocolError("the node sent blocks of other sizes than were asked for")
            which = positions + self._first if self._first else positions
            hashes = np.zeros(len(which), CHECKSUM)
            done = 0
            try:
                for run, hashes[run] in move_and_hash(out, which, move):
                    done = run.stop
            finally:  # what arrived before a deadline or a failure still counts
                hit[which[:done]] = self._verify(reply, positions, hashes, done)

        self._node.run(self._request(take, sizes=expected.tobytes()), self._deadline)
        self._report_damage()

    def copies(self, found: list[Any]) -> None:
        self._node.run(self._request(self._copier(found)), self._deadline)
        self._report_damage()

    @contextlib.contextmanager
    def borrowed(self, found: list[Any]) -> Iterator[None]:
        """Like `copies`, but on the `shm` lane the blocks stay in the arena, held until exit."""
        copy = self._copier(found)

        def take(session: Session, reply: pb.GetReply, positions: Array, move: Move) -> None:
            arena = session.ready(self._deadline).arena
            if arena is None or not reply.lent:
                return copy(session, reply, positions, move)
            offsets = unpack("offsets", reply.offsets, OFFSET, len(positions))
            ends = offsets + _sizes(reply, positions)
            views = [arena[a:b] for a, b in zip(offsets.tolist(), ends.tolist(), strict=True)]
            hashes = checksums.hash_each(view for view in views if self._deadline.check())
            return self._keep(found, reply, positions, hashes, views)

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
        self, take: Callable[[Session, pb.GetReply, Array, Move], None], **fields: Any
    ) -> Callable[[Session, Connection], None]:
        def work(session: Session, connection: Connection) -> None:
            keys, deadline = self._digests.tobytes(), self._deadline
            request = pb.GetRequest(keys=keys, timeout_ms=deadline.node_ms(), **fields)
            for reply, move in connection.get(request, deadline):
                if len(positions := unpack("positions", reply.positions, POSITION)):
                    if not _increasing_below(positions, len(self._digests)):
                        raise ProtocolError("the node sent blocks that were not asked for")
                    take(session, reply, positions, move)
                if reply.wrong_sizes and reply.last:
                    message = f"{reply.wrong_sizes} blocks differ in size from their buffers"
                    self._node.note("wrong_sizes", message, reply.wrong_sizes)

        return work

    def _copier(self, found: list[Any]) -> Callable[[Session, pb.GetReply, Array, Move], None]:
        def take(_: Session, reply: pb.GetReply, positions: Array, move: Move) -> None:
            blocks, hashes = _receive_bytes(_sizes(reply, positions), move)
            self._keep(found, reply, positions, hashes, blocks)

        return take

    def _keep(
        self,
        found: list[Any],
        reply: pb.GetReply,
        positions: Array,
        hashes: Array,
        blocks: list[Any],
    ) -> None:
        good = self._verify(reply, positions, hashes, len(hashes))
        for position, block, ok in zip(positions.tolist(), blocks, good.tolist(), strict=True):
            if ok:
                found[self._first + position] = block

    def _verify(self, reply: pb.GetReply, positions: Array, hashes: Array, count: int) -> Array:
        """Which of a part's first `count` blocks are right."""
        stored = unpack("checksums", reply.checksums, CHECKSUM, len(positions))
        digests = self._digests.take(positions, axis=0)
        good: Array = (checksums.bind(hashes, digests) == stored)[:count]
        if np.count_nonzero(good) < count:
            self._damaged.append(digests[:count][~good])
        return good

    def _report_damage(self) -> None:
        """Has the node drop its bad copies, so that it accepts those blocks again."""
        if self._damaged:
            digests = np.concatenate(self._damaged)
            self._node.note(
                "corrupt", f"{len(digests)} blocks failed their checksums", len(digests)
            )
            request = pb.DeleteRequest(keys=digests.tobytes(), corrupt=True)
            self._node.call(protocol.DELETE, request, self._deadline)


def read_small(node: Node, key: bytes, size: int, deadline: Deadline) -> bytes | None:
    """One block by the short cut: None for a miss, or no bytes if it takes a full `Read`."""
    reply = node.call(protocol.GET_SMALL, pb.GetSmallRequest(key=key, size=size), deadline)
    if reply is None or reply.absent:
        return None
    block: bytes = reply.data
    right = size in (0, len(block)) and checksums.checksum_one(key, block) == reply.checksum
    return block if right else b""


def _increasing_below(positions: Array, limit: int) -> bool:
    inside = positions.item(0) >= 0 and positions.item(-1) < limit
    return inside and (len(positions) == 1 or bool((positions[1:] > positions[:-1]).all()))


def _sizes(reply: pb.GetReply, positions: Array) -> Array:
    sizes = unpack("sizes", reply.sizes, SIZE, len(positions))
    listed = sizes.tolist()
    if not 1 <= min(listed) <= max(listed) <= MAX_BLOCK_BYTES:
        raise ProtocolError("the node sent a block of an impossible size")
    return sizes


def _receive_bytes(sizes: Array, move: Move) -> tuple[list[bytes], Array]:
    count = total(sizes)
    if count < _OWN_BUFFER_BYTES * len(sizes):
        blocks: list[bytes] = []
        for run in batches(sizes, PIECE_BYTES):
            listed = sizes[run].tolist()
            buffer = io.BytesIO(bytes(sum(listed)))
            move([buffer.getbuffer()])
            blocks += map(buffer.read, listed)
        return blocks, checksums.hash_each(blocks)
    # A BytesIO lets us fill a `bytes`, and then gives it up without a copy.
    buffers = [io.BytesIO(bytes(size)) for size in sizes.tolist()]
    hashes = hash_all(Scattered([[b.getbuffer()] for b in buffers]), np.arange(len(sizes)), move)
    return [buffer.getvalue() for buffer in buffers], hashes
