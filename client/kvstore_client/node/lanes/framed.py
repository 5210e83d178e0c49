"""The `tcp` and `shm` lanes, on blocking sockets."""

import contextlib
import io
import math
import os
import secrets
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, NamedTuple

from kvstore import ProtocolError, memory, protocol
from kvstore.protocol import CHECKSUM, POSITION, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor, Views
from kvstore.wire import framing
from kvstore.wire.framing import EXTENT, HEADER, RING_SLOT_BYTES, RING_SLOTS
from kvstore.wire.tls import SECRET_BYTES, TlsSocket
from kvstore_client.buffers.shared import Extent
from kvstore_client.buffers.transfer import Move
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Endpoint
from kvstore_client.node.lanes.frame_stream import AT_ONCE, FrameStream

_DISCARD_UNSENT = struct.pack("ii", 1, 0)  # for SO_LINGER: on, for no time
_REPORT_S = 0.1  # between two reports of progress
_MOST_TAKEN_BYTES = 2 << 20  # a larger part is not worth a copy in the stream's buffer


class Part(NamedTuple):
    """A part of a get, in memory of the client's own. Its blocks are not yet verified."""

    reply: pb.GetReply  # it has a position and a checksum for each block
    blocks: list[bytes]
    bytes: int


class _ArenaMap(NamedTuple):
    inode: int  # the node moves its arena to a new file when a token is withdrawn
    memory: memoryview


class FramedLane:
    """One connection, the anchor, stays idle. When it ends, each side knows the other is gone."""

    def __init__(
        self,
        family: int,
        address: Any,
        endpoint: Endpoint,
        hello: pb.HelloRequest,
        deadline: Deadline,
    ) -> None:
        self.name = "shm" if family == socket.AF_UNIX else "tcp"
        self._tls = endpoint.tls.for_tcp() if endpoint.tls and self.name == "tcp" else None
        self._node_name, self._shard = endpoint.node_name, endpoint.shard
        self._arena: _ArenaMap | None = None
        self._family, self._address, self._hello = (
            family,
            address,
            pb.HelloRequest(token=endpoint.token, remaps=True),
        )
        self._hello.MergeFrom(hello)
        self._anchor = self._open(protocol.ATTACH, deadline)

    def connect(self, deadline: Deadline) -> "FramedConnection":
        return self._open(protocol.HELLO, deadline)

    def wait_until_closed(self, on_closed: Callable[[], None]) -> None:
        with contextlib.closing(self._anchor):
            with contextlib.suppress(OSError):
                self._anchor.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(16))
                while True:
                    with contextlib.suppress(BlockingIOError):  # only a part of a record
                        self._anchor.sock.recv(1)
                        break
            on_closed()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._anchor.sock.shutdown(socket.SHUT_RDWR)

    def abandon(self) -> None:
        self._anchor.close()

    def _open(self, greeting: Method, deadline: Deadline) -> "FramedConnection":
        local = self.name == "shm"
        sock = socket.socket(self._family)
        if self._tls:
            sock = TlsSocket.over(sock, self._tls, self._node_name)
        connection = FramedConnection(sock)
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            if not local:
                framing.tune_tcp(connection.sock, self._address[0])
            connection.connect(self._address, deadline)
            if self._shard is not None:  # it goes beneath any TLS, which the shard is to answer
                socket.socket.send(sock, bytes([framing.FIRST_SHARD + self._shard]), AT_ONCE)
            hello = pb.HelloRequest(
                record_secret=secrets.token_bytes(SECRET_BYTES) if self._tls else b""
            )
            hello.MergeFrom(self._hello)
            connection.send_frame(greeting, hello, deadline)
            if local:
                self._arena = connection.share_memory(self._arena, deadline)
            reply = connection.receive_frame(greeting, deadline)
            connection.seal(hello.record_secret, reply.record_secret)
            connection.reads_in_place = local and reply.reads_in_place
            on_error.pop_all()
        return connection


class FramedConnection(FrameStream):
    """Adds the exchanges that move blocks."""

    lane_id = 0
    reads_in_place = False  # whether the node takes `put_in_place`

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._report_at = math.inf
        self.arena: memoryview | None = None
        self._ring_fd = -1
        self._ring: memoryview | None = None

    def put(
        self, request: pb.PutRequest, count: int, send: Callable[[Move], bytes], deadline: Deadline
    ) -> pb.PutReply:
        try:
            self._send_put(request, count, send, deadline)
            reply: pb.PutReply = self.receive_frame(protocol.PUT, deadline)
        except BaseException:
            # After an ordinary close, TCP would go on trying to deliver a put that was given up.
            with contextlib.suppress(OSError):
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_UNSENT)
            raise
        return reply

    def put_in_place(
        self, request: pb.PutRequest, payload: Iterable[Extent], deadline: Deadline
    ) -> pb.PutReply:
        """The node copies and hashes the blocks. It has copied each extent before the next."""
        request.in_place = True
        self.send_frame(protocol.PUT, request, deadline)
        self._await_done(deadline)  # only now does the node listen for descriptors
        for view, place in payload:
            if place:
                self._send_with_fd(EXTENT.pack(place.offset, len(view)), place.fd, deadline)
            else:
                self._send([memoryview(EXTENT.pack(0, len(view))), view], deadline)
            self._await_done(deadline)
        self._send([memoryview(framing.DONE)], deadline)  # the buffers were ours to lend until now
        reply: pb.PutReply = self.receive_frame(protocol.PUT, deadline)
        return reply

    def get(
        self, request: pb.GetRequest, deadline: Deadline, on_sent: Callable[[], None]
    ) -> Iterator[tuple[pb.GetReply, Move]]:
        self.send_frame(protocol.GET, request, deadline)
        on_sent()
        while True:
            reply = self.receive_frame(protocol.GET, deadline)
            self._report_at = monotonic() + _REPORT_S if reply.report_progress else math.inf
            yield reply, lambda views: self._receive(views, deadline)
            if reply.acknowledge:
                self.sock.send(framing.DONE, socket.MSG_NOSIGNAL)
            if reply.last:
                return

    def take_part(self, patience: Deadline) -> Part | None:
        """The next part of a get that was sent ahead.

        If it is late or large, or anything fails, this takes nothing, and `get` can go on with it.
        """
        try:
            end = self._await_reply(patience)
            reply = framing.parse_message(pb.GetReply, self._buffer[HEADER.size : end])
            count = len(reply.positions) // POSITION.itemsize
            sizes = struct.unpack(f"<{count}I", reply.sizes)
            if (
                (count_bytes := sum(sizes)) > _MOST_TAKEN_BYTES
                or len(reply.positions) != count * POSITION.itemsize
                or len(reply.checksums) != count * CHECKSUM.itemsize
            ):
                return None
            if reply.offsets and (arena := self.arena):
                extents = zip(struct.unpack(f"<{count}Q", reply.offsets), sizes, strict=True)
                blocks = [arena[start : start + size].tobytes() for start, size in extents]
            else:
                if len(self._buffer) < end + count_bytes:
                    self._top_up(end + count_bytes)
                    self._fill(end + count_bytes, patience)
                (payload := io.BytesIO(self._buffer)).seek(end)
                blocks, end = list(map(payload.read, sizes)), end + count_bytes
            if reply.acknowledge:
                self.sock.send(framing.DONE, AT_ONCE)
        except (OSError, ProtocolError, struct.error):
            return None
        self._buffer = self._buffer[end:]
        if reply.last:
            self._ahead.clear()
        return Part(reply, blocks, count_bytes)

    def report_progress(self) -> None:
        if (now := monotonic()) >= self._report_at:
            self._report_at = now + _REPORT_S
            with contextlib.suppress(OSError):  # the acknowledgement will fail too, if it matters
                self.sock.send(framing.WORKING, AT_ONCE)

    def close(self) -> None:
        self.sock.close()
        if self._ring_fd >= 0:
            os.close(self._ring_fd)
        self._ring_fd, self._ring, self.arena = -1, None, None

    def share_memory(self, arena: _ArenaMap | None, deadline: Deadline) -> _ArenaMap | None:
        """Takes the descriptors that come with the node's greeting. Returns the mapped arena."""
        if len(fds := self._receive_fds(2, deadline)) == 2:  # else it is a refusal
            arena_fd, self._ring_fd = fds
            os.set_inheritable(self._ring_fd, False)
            try:
                inode = os.fstat(arena_fd).st_ino
                if arena is None or arena.inode != inode:
                    arena = _ArenaMap(inode, memory.attach(arena_fd))
                self.arena = arena.memory
            finally:
                os.close(arena_fd)
        return arena

    def _send_put(
        self, request: pb.PutRequest, count: int, send: Callable[[Move], bytes], deadline: Deadline
    ) -> None:
        header = [memoryview(framing.frame(protocol.PUT.code, request))]
        if count <= framing.INLINE_BYTES:
            # A copy, since a GPU's stage is given back before these are sent.
            checksums = send(lambda views: header.append(memoryview(b"".join(views))))
            self._send([*header, memoryview(checksums)], deadline)
        else:
            self._send(header, deadline)
            in_band = self._ring_fd < 0
            checksums = send(
                (lambda v: self._send(v, deadline))
                if in_band
                else self._ring_writer(count, deadline)
            )
            self._send([memoryview(checksums)], deadline)

    def _await_done(self, deadline: Deadline) -> None:
        """Within a put. A refusal may come in its place."""
        self._fill(1, deadline)
        if not self._buffer.startswith(framing.DONE):
            self.receive_frame(protocol.PUT, deadline)
            raise ProtocolError("the node answered a put before it had the blocks")
        self._buffer = self._buffer[1:]

    def _ring_writer(self, count: int, deadline: Deadline) -> Move:
        """Fills the ring's slots in turn. The node reads each while we fill the next."""
        if self._ring is None:
            self._ring = memory.attach_for_writing(self._ring_fd)
        ring, turn, left = self._ring, 0, count
        room: Views = []

        def move(views: Views) -> None:
            nonlocal turn, left, room
            source = Cursor(views)
            while source:
                if not room:
                    if turn >= RING_SLOTS:
                        self._await_done(deadline)
                    start, length = turn % RING_SLOTS * RING_SLOT_BYTES, min(left, RING_SLOT_BYTES)
                    room, turn, left = [ring[start : start + length]], turn + 1, left - length
                if not (room := source.read_into(room)):
                    self._send([memoryview(framing.DONE)], deadline)

        return move
