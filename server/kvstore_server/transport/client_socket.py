"""A client's socket. The loop moves small messages itself, and hands bulk to a thread."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Container
from functools import partial
from itertools import chain
from socket import MSG_DONTWAIT, MSG_WAITALL

import numpy as np

from kvstore import ProtocolError
from kvstore.arrays import Hashes, Sizes
from kvstore.protocol import METHODS, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views, copy_into, pieces, skip
from kvstore.wire import framing
from kvstore.wire.framing import MAX_VIEWS
from kvstore.wire.tls import SECRET_BYTES, TlsSocket
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport import in_place
from kvstore_server.transport.io_threads import IoThreads
from kvstore_server.transport.limits import StallTimer
from kvstore_server.waiting import Clock

_READ_BYTES = 64 << 10
_LOOP_BYTES = 1 << 20  # the largest call whose bytes the loop tries to move itself
_ENCRYPTED_LOOP_BYTES = 256 << 10  # which takes about as long
_CALL_BYTES = 4 << 20  # the most in one system call, so that the watchdog sees progress
_QUIET_THREADS = 8  # as many as one call of a client may keep busy
# `tcpi_bytes_acked` and `tcpi_bytes_received`, in Linux's `struct tcp_info`.
_TCP_BYTE_COUNTS = slice(120, 136)


class ClientSocket:
    """The socket is a blocking one, which suits the threads. The loop passes MSG_DONTWAIT."""

    def __init__(
        self, sock: socket.socket, threads: IoThreads, stats: LaneStats, clock: Clock
    ) -> None:
        self.sock, self.stats = sock, stats
        self.local = sock.family == socket.AF_UNIX
        self.peer = "this host"
        with contextlib.suppress(OSError):  # it has gone already, as the first read will show
            self.peer = self.peer if self.local else sock.getpeername()[0]
        self.timer = StallTimer(self.abort, stats, clock, self._traffic)
        self._loop_bytes = _ENCRYPTED_LOOP_BYTES if isinstance(sock, TlsSocket) else _LOOP_BYTES
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._buffer = b""  # received, but not yet asked for
        self._filled_bytes = 0
        self._readable: asyncio.Future[None] | None = None
        self._consume: Callable[[], bool] | None = None
        self._listening = False
        sock.setblocking(True)

    @property
    def buffered(self) -> bool:
        return bool(self._buffer)

    async def answer_hello(
        self, method: Method, request: pb.HelloRequest, reply: pb.HelloReply
    ) -> None:
        """Then goes on with sealed records, if the TLS handshake agreed on them."""
        tls = self.sock if isinstance(self.sock, TlsSocket) and self.sock.will_seal else None
        if tls:
            reply.record_secret = secrets.token_bytes(SECRET_BYTES)
        await self.write([memoryview(framing.frame(method.code, reply))])
        if tls:
            self.sock = tls.sealed(reply.record_secret, request.record_secret, self._buffer)

    async def read_header(self) -> tuple[Method, int]:
        """A frame's method, and the length of its message."""
        code, length = framing.parse_header(await self.read(framing.HEADER.size))
        if (method := METHODS.get(code)) is None:
            raise ProtocolError(f"there is no method {code}")
        return method, length

    def take_frame(self, methods: Container[Method]) -> tuple[Method, bytes] | None:
        """The next frame's method and message, if it is one of these and all of it has arrived."""
        if len(buffer := self._buffer) >= (start := framing.HEADER.size):
            code, length = framing.parse_header(buffer)
            method, end = METHODS.get(code), start + length
            if method and method in methods and len(buffer) >= end:
                self._buffer = buffer[end:]
                return method, buffer[start:end]
        return None

    async def read(self, count: int) -> bytes:
        """Memory grows only as bytes arrive, whatever length the client has announced."""
        while len(self._buffer) < count:
            await self.fill()
        data, self._buffer = self._buffer[:count], self._buffer[count:]
        return data

    async def fill(self, consume: Callable[[], bool] | None = None) -> None:
        """Waits for more bytes.

        `consume` is called as they arrive, which is a turn of the loop sooner than this returns.
        While it leaves none and returns True, the wait goes on.
        """
        if not self._listening:
            self._listening = True
            self._loop.add_reader(self.sock.fileno(), self._on_readable)
            self.sock.setblocking(True)  # uvloop has just turned that off
        if getattr(self.sock, "buffered", False):
            await asyncio.sleep(0)
            self._receive_more()
        else:
            self._readable, self._consume = self._loop.create_future(), consume
            await self._readable

    async def read_into(self, views: Views, count: int) -> None:
        views, self._buffer = copy_into(self._buffer, views)
        try:
            while views and count <= self._loop_bytes:
                views = self._receive_some(views, MSG_DONTWAIT)
        except BlockingIOError:
            pass
        if views:
            await self._in_thread(self._receive, views)

    async def read_ring_into(self, views: Views, ring_fd: int) -> None:
        await self._in_thread(self._receive_ring, views, ring_fd)

    async def read_in_place(self, views: Views, sizes: Sizes) -> Hashes:
        """Returns the hash of each block."""
        hashes = np.empty(len(sizes), "<u8")

        def receive() -> None:
            hashes[:] = in_place.receive(self.sock, views, sizes, self.timer.restart)

        await self._in_thread(receive)
        return hashes

    def send_now(self, frame: bytes) -> Views:
        """Returns what could not go without waiting, for `write`."""
        try:
            sent = self.sock.sendmsg([frame], (), MSG_DONTWAIT)
        except BlockingIOError:
            sent = 0
        return [memoryview(frame)[sent:]] if sent < len(frame) else []

    async def write(self, views: Views, call_bytes: int = 0) -> None:
        """The views are a frame, and then some or all of a call's `call_bytes` of payload."""
        if call_bytes > self._loop_bytes and len(views) > 1:
            await self._in_thread(self._send, views)
            return
        try:
            while views:
                views = skip(views, self.sock.sendmsg(views[:MAX_VIEWS], (), MSG_DONTWAIT))
        except BlockingIOError:
            await self._in_thread(self._send, views)

    def abort(self) -> None:
        """Makes whatever waits on the socket fail, on the loop or in a thread."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._stop_listening()
        self.sock.close()

    def _traffic(self) -> object:
        """On TCP only the kernel sees a slow client move, while a thread waits in one long call."""
        if self.local:
            return self._filled_bytes
        info = self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTS.stop)
        return info[_TCP_BYTE_COUNTS]

    def _on_readable(self) -> None:
        if (waiter := self._readable) is None or waiter.done():
            self._stop_listening()  # nobody is reading now, so the loop would only spin
            return
        try:
            self._receive_more()
            consumed = self._consume and self._consume() and not self._buffer
        except Exception as error:  # noqa: BLE001 (`fill` raises it again)
            waiter.set_exception(error)
        else:
            if not consumed or getattr(self.sock, "buffered", False):
                waiter.set_result(None)

    def _receive_more(self) -> None:
        try:
            data = self.sock.recv(_READ_BYTES, MSG_DONTWAIT)
        except BlockingIOError:
            return
        if not data:
            raise EOFError
        self._buffer += data
        self._filled_bytes += len(data)

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            self._loop.remove_reader(self.sock.fileno())

    async def _in_thread(self, move: Callable[..., None], *args: object) -> None:
        # Never cancel this wait: the thread would go on using extents that we had released.
        self.timer.restart()
        await self._threads.run(partial(move, *args))

    def _send(self, views: Views) -> None:
        if send_all := getattr(self.sock, "send_all", None):  # it has sealed records
            send_all(views, self.timer.restart, busy=self._threads.busy > _QUIET_THREADS)
            return
        # Cut apart from the frame, the payload's pieces end where the client's do.
        for piece in chain(pieces(views[:1], _CALL_BYTES), pieces(views[1:], _CALL_BYTES)):
            while piece:
                with contextlib.suppress(BlockingIOError):  # only a part of a record has gone
                    piece = skip(piece, self.sock.sendmsg(piece[:MAX_VIEWS]))
            self.timer.restart()

    def _receive(self, views: Views) -> None:
        for piece in pieces(views, _CALL_BYTES):
            while piece:
                with contextlib.suppress(BlockingIOError):  # only a part of a record has come
                    piece = self._receive_some(piece, MSG_WAITALL)
            self.timer.restart()

    def _receive_some(self, views: Views, flags: int) -> Views:
        """Returns what is still to be filled."""
        if not (count := self.sock.recvmsg_into(views[:MAX_VIEWS], 0, flags)[0]):
            raise EOFError
        return skip(views, count)

    def _receive_ring(self, views: Views, ring_fd: int) -> None:
        """Receives a put through the shm lane's ring. The client sends a byte for each full slot.

        The ring is read with preadv. Mapped, each client's would count towards the node's memory.
        """
        slots = list(pieces(views, framing.RING_SLOT_BYTES))
        for turn, piece in enumerate(slots):
            if self._buffer:
                self._buffer = self._buffer[1:]
            elif not self.sock.recv(1):
                raise EOFError
            offset = turn % framing.RING_SLOTS * framing.RING_SLOT_BYTES
            for start in range(0, len(piece), MAX_VIEWS):
                offset += os.preadv(ring_fd, piece[start : start + MAX_VIEWS], offset)
            if turn + framing.RING_SLOTS < len(slots):
                self.sock.send(framing.DONE)
            self.timer.restart()
