"""The ways to read from one node. A block counts only once its checksum has been verified.

If the keys have a codec, each block is decoded as it arrives, by the thread that received it.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, ProtocolError, checksums, protocol
from kvstore.arrays import (
    Checksums,
    Digests,
    Hashes,
    Mask,
    Offsets,
    Positions,
    Sizes,
    batches,
    spans,
    total,
)
from kvstore.moves import PIECE_BYTES, move_large
from kvstore.protocol import (
    CHECKSUM,
    MAX_BLOCK_BYTES,
    MAX_KEYS,
    OFFSET,
    POSITION,
    SIZE,
    unpack,
)
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers import codec, coded
from kvstore_client.buffers.host import Blocks, Scattered
from kvstore_client.buffers.staging import Batch
from kvstore_client.buffers.transfer import Move, copy_from, hash_all, move_and_hash, with_progress
from kvstore_client.deadline import Deadline
from kvstore_client.node import single
from kvstore_client.node.lanes import Connection
from kvstore_client.node.queries import parts_of
from kvstore_client.node.remote import Checkout, RemoteNode, timeout_ms
from kvstore_client.node.session import Session

_OWN_BUFFER_BYTES = 64 << 10  # `get` receives a block this large straight into its `bytes`
_LEAST_SAMPLE_BYTES = 4 << 20  # a smaller read shows latency, not bandwidth
_FIRST = np.zeros(1, np.intp)

_Found = list[Any] | Mask  # the blocks, or else whether each is in the caller's buffer
# From some positions and their stored bytes to their entries in that. An entry is None if its
# block is malformed, and False if its buffer has another size.
_Decode = Callable[[Positions, list[bytes]], list[Any]]


def get_into(node: RemoteNode, keys: Keys, out: Batch, deadline: Deadline) -> Mask:
    if len(out.sizes) == 1 and isinstance(out, Blocks) and not keys.codec:
        views, size = out.views(_FIRST), out.sizes.item(0)
        if size < _LEAST_SAMPLE_BYTES:
            found = single.get_into(node, keys, views, size, deadline)
            if found is not None:
                return np.array((found,))
    hit = np.zeros(len(keys), bool)
    stored_bytes: list[int] = []

    def read(part: slice) -> None:
        earlier = keys.digests[part.start - part.start % MAX_KEYS : part.start].tobytes()
        request = _Read(node, keys, part, deadline)
        (request.decode_into if keys.codec else request.into)(out, hit, earlier)
        stored_bytes.append(request.stored_bytes)

    began, parts = monotonic(), parts_of(keys)
    if node.lane != "shm":  # one socket cannot keep several cores busy, so use a few
        parts = [
            slice(part.start + run.start, part.start + run.stop)
            for part in parts
            for run in node.split_for_streams(out.sizes[part])
        ]
    node.in_parallel(read, parts, deadline)
    if (count_bytes := sum(stored_bytes)) >= _LEAST_SAMPLE_BYTES and hit.all():
        node.read_rate.measured(count_bytes / (monotonic() - began))
    return hit


def get(
    node: RemoteNode, keys: Keys, deadline: Deadline, sent: Checkout | None = None
) -> list[Any]:
    """With `sent`, it goes on with the one request for these keys that was sent ahead there."""
    alone = len(keys) == 1 and not sent and not keys.codec
    if alone and (block := single.get(node, keys, 0, deadline)) != single.UNDECIDED:
        return [block]
    found: list[Any] = [None] * len(keys)
    for part in parts_of(keys):
        _Read(node, keys, part, deadline).copies(found, sent)
    return found


def borrow(
    node: RemoteNode, keys: Keys, loans: contextlib.ExitStack, deadline: Deadline
) -> list[Any]:
    """Like `get`, but some blocks may be the node's own memory, until `loans` closes."""
    if keys.codec:
        return get(node, keys, deadline)
    found: list[Any] = [None] * len(keys)
    for part in parts_of(keys):
        loans.enter_context(_Read(node, keys, part, deadline).borrowed(found))
    return found


@dataclass(slots=True)
class _Reply:
    """Some of a request's blocks. Their bytes are in the arena if there is one, or else follow."""

    positions: Positions
    sizes: Sizes
    checksums: Checksums
    offsets: Offsets
    arena: memoryview | None
    lent: bool
    receive: Move
    report_progress: Callable[[], None]


class _Read:
    """One request, for a part of the keys of a call."""

    def __init__(self, node: RemoteNode, keys: Keys, part: slice, deadline: Deadline) -> None:
        self._node, self._deadline, self._model = node, deadline, keys.model
        self._digests, self._first = keys.digests[part], part.start
        self._codec = keys.codec
        self.stored_bytes = 0  # of the blocks that the node has begun to send
        self._damaged: list[Digests] = []
        self._finished = False

    def into(self, out: Batch, hit: Mask, earlier: bytes) -> None:
        """`earlier` are the keys before these that other connections are reading."""
        mine = slice(self._first, self._first + len(self._digests))
        expected = out.sizes[mine]

        def prepare_buffers() -> None:
            if isinstance(out, Blocks):
                out.prepare(mine)

        def take(reply: _Reply) -> None:
            if reply.sizes.tobytes() != expected.take(reply.positions).tobytes():
                raise ProtocolError("the node sent blocks of other sizes than were asked for")
            which = reply.positions + self._first if self._first else reply.positions
            hashes = np.empty(len(which), CHECKSUM)
            moved = np.zeros(len(which), bool)

            def fill(stream: slice) -> None:
                for run, some in move_and_hash(out, which[stream], self._source(reply, stream)):
                    hashes[stream][run], moved[stream][run] = some, True

            try:
                self._node.in_parallel(fill, self._streams(reply), self._deadline)
            finally:  # what arrived before a deadline or a failure still counts
                hit[which] = self._verify(reply, hashes, moved)

        request = self._request(
            take, prepare_buffers, sizes=expected.tobytes(), earlier_keys=earlier
        )
        self._node.run(request, self._deadline)
        self._report_damage()

    def decode_into(self, out: Batch, hit: Mask, earlier: bytes) -> None:
        """Like `into`. Only the stored bytes say whether a block has the size of its buffer."""

        def decode(which: Positions, stored: list[bytes]) -> list[Any]:
            sizes = np.fromiter(map(codec.decoded_size, stored), SIZE, len(stored))
            fits = (sizes == out.sizes.take(which)) | (sizes == 0)  # `decode` refuses the latter
            good = coded.decode_into(list(compress(stored, fits)), out, which[fits], self._deadline)
            return [next(good) or None if fit else False for fit in fits.tolist()]

        take = partial(self._copy, found=hit, decode=decode)
        self._node.run(self._request(take, earlier_keys=earlier), self._deadline)
        self._report_damage()

    def copies(self, found: list[Any], sent: Checkout | None) -> None:
        def decode(_: Positions, stored: list[bytes]) -> list[Any]:
            return [coded.decoded(block, self._deadline) for block in stored]

        take = partial(self._copy, found=found, decode=decode if self._codec else None)
        self._node.run(self._request(take), self._deadline, sent)
        self._report_damage()

    @contextlib.contextmanager
    def borrowed(self, found: list[Any]) -> Iterator[None]:
        """Like `copies`, but on the `shm` lane the blocks stay in the arena, held until exit."""

        def take(reply: _Reply) -> None:
            if reply.arena is None or not reply.lent:
                self._copy(reply, found)
                return
            extents = zip(reply.offsets.tolist(), reply.sizes.tolist(), strict=True)
            views = [reply.arena[start : start + size] for start, size in extents]
            blocks, rows = Scattered(views, reply.sizes), np.arange(len(views))
            hashes, hashed = np.empty(len(views), CHECKSUM), np.zeros(len(views), bool)

            def hash_some(stream: slice) -> None:
                hashes[stream] = hash_all(blocks, rows[stream], lambda _: self._deadline.check())
                hashed[stream] = True

            self._node.in_parallel(hash_some, self._streams(reply), self._deadline)
            self._keep(reply, hashes, hashed, views, found)

        lender = self._node.run(self._request(take, borrow=True), self._deadline, keep=True)
        mine = slice(self._first, self._first + len(self._digests))
        if lender is None:  # the loans ended with the connection
            found[mine] = [block if isinstance(block, bytes) else None for block in found[mine]]
        try:
            self._report_damage()
            yield
        finally:
            if lender:
                session, connection = lender
                session.give_after_loans(connection)

    def _request(
        self,
        take: Callable[[_Reply], None],
        on_sent: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> Callable[[Session, Connection], tuple[Session, Connection]]:
        """The work for `RemoteNode.run`, which passes each reply to `take`."""

        def work(session: Session, connection: Connection) -> tuple[Session, Connection]:
            keys, deadline = self._digests.tobytes(), self._deadline
            request = pb.GetRequest(
                keys=keys,
                model=self._model,
                timeout_ms=timeout_ms(deadline),
                verifies=True,
                **fields,
            )
            for number, (message, receive) in enumerate(connection.get(request, deadline, on_sent)):
                if not number:
                    self._node.note_misses(message)
                if reply := _parse(message, len(self._digests), connection, receive):
                    self.stored_bytes += total(reply.sizes)
                    take(reply)
            # A node of 0.2.0 sends straight from its arena. If it drops a slow reader and reuses
            # that memory, good blocks fail their checksums. So see that the connection still stands
            # before blaming them. On the `shm` lane, acknowledging the reply has shown that.
            if self._damaged and connection.arena is None:
                connection.call(protocol.CONTAINS, pb.KeysRequest(), deadline)
            self._finished = True
            return session, connection

        return work

    def _streams(self, reply: _Reply) -> list[slice]:
        """Several threads can copy out of the arena, but only one can read a socket."""
        return [slice(None)] if reply.arena is None else self._node.split_for_streams(reply.sizes)

    def _source(self, reply: _Reply, stream: slice) -> Move:
        source = reply.receive
        if reply.arena is not None:
            extents = spans(reply.arena, reply.offsets[stream], reply.sizes[stream])
            source = copy_from(extents, self._deadline)
        return with_progress(source, reply.report_progress)

    def _copy(self, reply: _Reply, found: _Found, decode: _Decode | None = None) -> None:
        if not 1 <= reply.sizes.min() <= reply.sizes.max() <= MAX_BLOCK_BYTES:
            raise ProtocolError("the node sent a block of an impossible size")
        blocks: list[Any] = [None] * len(reply.sizes)
        hashes, moved = np.empty(len(blocks), CHECKSUM), np.zeros(len(blocks), bool)

        def fill(stream: slice) -> None:
            sizes, move, first = reply.sizes[stream], self._source(reply, stream), stream.start or 0
            for run in batches(sizes, PIECE_BYTES):
                place = slice(first + run.start, first + run.stop)
                blocks[place], hashes[place] = _as_bytes(sizes[run].tolist(), move)
                if decode:
                    blocks[place] = decode(reply.positions[place] + self._first, blocks[place])
                    # One that cannot be decoded is as damaged as one that fails its checksum.
                    hashes[place] ^= np.array([block is None for block in blocks[place]])
                moved[place] = True

        try:
            self._node.in_parallel(fill, self._streams(reply), self._deadline)
        finally:  # what arrived before a deadline or a failure still counts
            good = self._keep(reply, hashes, moved, blocks, found)
            if decode:  # a damaged block may state any size
                self._node.note_wrong_sizes(list(compress(blocks, good)).count(False))

    def _keep(
        self, reply: _Reply, hashes: Hashes, moved: Mask, blocks: list[Any], found: _Found
    ) -> list[bool]:
        """Returns which blocks had their checksums."""
        good: list[bool] = self._verify(reply, hashes, moved).tolist()
        for position, block, ok in zip(reply.positions.tolist(), blocks, good, strict=True):
            if ok:
                found[self._first + position] = block
        return good

    def _verify(self, reply: _Reply, hashes: Hashes, moved: Mask) -> Mask:
        digests = self._digests
        if len(reply.positions) < len(digests):
            digests = digests[reply.positions]
        good: Mask = (checksums.bind(hashes, digests) == reply.checksums) & moved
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


def _parse(reply: pb.GetReply, asked: int, connection: Connection, receive: Move) -> _Reply | None:
    positions = unpack("positions", reply.positions, POSITION)
    if not (count := len(positions)):
        return None
    inside = positions.item(0) >= 0 and positions.item(-1) < asked
    if not inside or np.count_nonzero(positions[1:] <= positions[:-1]):
        raise ProtocolError("the node sent blocks that were not asked for")
    offsets = reply.offsets
    return _Reply(
        positions,
        unpack("sizes", reply.sizes, SIZE, count),
        unpack("checksums", reply.checksums, CHECKSUM, count),
        unpack("offsets", offsets, OFFSET, count if offsets else 0),
        connection.arena if offsets else None,
        reply.lent,
        receive,
        connection.report_progress,
    )


def _as_bytes(sizes: list[int], move: Move) -> tuple[list[bytes], Hashes]:
    """The next blocks as `bytes`, and their hashes. They fit in one piece, or are one block."""
    if (count_bytes := sum(sizes)) < _OWN_BUFFER_BYTES * len(sizes):
        buffer = io.BytesIO(bytes(count_bytes))
        move([buffer.getbuffer()])
        blocks = list(map(buffer.read, sizes))
        return blocks, checksums.hash_each(blocks)
    # A BytesIO lets us fill a `bytes`, and then gives it up without a copy.
    buffers = [io.BytesIO(bytes(size)) for size in sizes]
    if count_bytes > PIECE_BYTES:
        hashes = np.array([move_large([buffers[0].getbuffer()], move)], CHECKSUM)
        return [buffers[0].getvalue()], hashes
    move([buffer.getbuffer() for buffer in buffers])
    blocks = [buffer.getvalue() for buffer in buffers]
    return blocks, checksums.hash_each(blocks)
