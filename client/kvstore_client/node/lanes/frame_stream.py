"""Frames and raw bytes on a blocking socket, with every wait bounded by a deadline."""

import contextlib
import os
import socket
import struct
from time import monotonic
from typing import Any

from kvstore import AccessError, ProtocolError, system
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views, copy_into, skip
from kvstore.wire import framing
from kvstore.wire.framing import HEADER, MAX_VIEWS
from kvstore.wire.tls import TlsSocket
from kvstore_client.deadline import Deadline

_READ_BYTES = 32 << 10
AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) if system.LINUX else 0
_DONTWAIT = int(socket.MSG_DONTWAIT) if system.LINUX else 0
_POLL_S = 250e-6
_POLL_TRIES = 3  # a far or busy node, or a contended GIL, ends the polling after this many


class LaneClosedError(ProtocolError):
    """This client can never enter this lane, though another lane may admit it."""


class FrameStream:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.replies = 0
        self._buffer = b""
        self._ahead: list[Method] = []  # of the requests that were sent ahead, and await replies
        self._unsent: Views = []  # the rest of those
        self._patience_s = 0.0
        self._quick_replies = 0  # while this is above 0, replies are polled for
        sock.setblocking(True)  # whatever socket.setdefaulttimeout says

    def call(self, method: Method, request: Any, deadline: Deadline) -> Any:
        self.send_frame(method, request, deadline)
        return self.receive_frame(method, deadline)

    def send_ahead(self, *calls: tuple[Method, Any]) -> None:
        """Sends as much of these requests as can go without waiting.

        The next call on this stream has to be the last of them, unless all the replies are taken.
        """
        frames = b""
        for method, request in calls:
            self._ahead.append(method)
            frames += framing.frame(method.code, request)
        try:
            count = self.sock.send(frames, AT_ONCE)
        except OSError:
            count = 0
        if count < len(frames):
            self._unsent = [memoryview(frames)[count:]]

    def has_reply(self, patience: Deadline) -> bool:
        """Waits for the reply to `send_ahead`. True if `call` would now return it at once.

        Any failure gives False, and is left for `call` to raise.
        """
        try:
            self._await_reply(patience)
        except (OSError, ProtocolError):
            return False
        return True

    def take_reply(self, patience: Deadline) -> Any:
        """The first reply to `send_ahead`. If it is late or anything fails, takes nothing: None."""
        try:
            end = self._await_reply(patience)
            reply = framing.parse_message(self._ahead[0].reply, self._buffer[HEADER.size : end])
        except (OSError, ProtocolError):
            return None
        del self._ahead[0]
        self._buffer = self._buffer[end:]
        return reply

    def stop_polling(self) -> None:
        """The next wait for a reply sleeps at once."""
        self._quick_replies = 0

    def connect(self, address: Any, deadline: Deadline) -> None:
        while True:
            self._bound_next_wait(deadline)
            with contextlib.suppress(BlockingIOError):  # still under way; asking again waits on
                self.sock.connect(address)
                return

    def seal(self, our_secret: bytes, their_secret: bytes) -> None:
        """Goes on with sealed records, if the TLS handshake agreed on them."""
        if isinstance(self.sock, TlsSocket) and self.sock.will_seal:
            self.sock = self.sock.sealed(our_secret, their_secret, self._buffer)

    def send_frame(self, method: Method, request: Any, deadline: Deadline) -> None:
        """If it was sent ahead, this sends the rest, and drops the replies that come before its."""
        if not self._ahead:
            self._send([memoryview(framing.frame(method.code, request))], deadline)
            return
        unsent, self._unsent = self._unsent, []
        self._send(unsent, deadline)
        for earlier in self._ahead[:-1]:
            self.receive_frame(earlier, deadline)
        self._ahead.clear()

    def receive_frame(self, method: Method, deadline: Deadline) -> Any:
        code, end = self._await_frame(deadline)
        body, self._buffer = self._buffer[HEADER.size : end], self._buffer[end:]
        self.replies += 1
        if code == method.code:
            return framing.parse_message(method.reply, body)
        if code == framing.REFUSAL:
            refusal = framing.parse_message(pb.Refusal, body)
            if refusal.final:
                raise LaneClosedError(refusal.reason)
            raise (AccessError if refusal.denied else ProtocolError)(refusal.reason)
        raise ProtocolError(f"{method.name} was answered with method {code}")

    def _bound_next_wait(self, deadline: Deadline) -> None:
        if (wait_s := deadline.next_wait_s()) != self._patience_s:
            framing.set_timeouts(self.sock, wait_s)
            self._patience_s = wait_s

    def _await_reply(self, patience: Deadline) -> int:
        """Where the first reply to `send_ahead` ends in the buffer."""
        if not self._buffer:
            self._top_up(1)
        if not self._unsent:
            code, end = self._await_frame(patience)
            if code == self._ahead[0].code:
                return end
        raise ProtocolError("there is no reply to take")

    def _top_up(self, count: int) -> None:
        """Like `_fill`, but only with what has arrived. That needs no time, and no timer set."""
        try:
            while (missing := count - len(self._buffer)) > 0:
                if not (data := self.sock.recv(max(_READ_BYTES, missing), _DONTWAIT)):
                    return
                self._buffer += data
        except BlockingIOError:
            return

    def _await_frame(self, deadline: Deadline) -> tuple[int, int]:
        """Its code, and where it ends in the buffer. After a timeout this can be called again."""
        if not self._buffer:
            began = monotonic()
            if self._quick_replies:
                self._poll(began + _POLL_S)
            if not self._buffer:
                self._fill(1, deadline)
            quick = monotonic() - began < _POLL_S
            self._quick_replies = _POLL_TRIES if quick else max(self._quick_replies - 1, 0)
        if len(self._buffer) < HEADER.size:
            self._fill(HEADER.size, deadline)
        code, length = framing.parse_header(self._buffer)
        if len(self._buffer) < (end := HEADER.size + length):
            self._fill(end, deadline)
        return code, end

    def _poll(self, until: float) -> None:
        """Spins for the reply, since waking a sleeping CPU takes as long as a quick node does."""
        while monotonic() < until:
            try:
                self._buffer = self.sock.recv(_READ_BYTES, _DONTWAIT)
                return
            except BlockingIOError:
                os.sched_yield()

    def _fill(self, count: int, deadline: Deadline) -> None:
        while len(self._buffer) < count:
            self._bound_next_wait(deadline)
            try:
                data = self.sock.recv(max(_READ_BYTES, count - len(self._buffer)))
            except BlockingIOError:
                continue
            if not data:
                raise ConnectionError("the node closed the connection")
            self._buffer += data

    def _send(self, views: Views, deadline: Deadline) -> None:
        while views:
            self._bound_next_wait(deadline)
            try:
                views = skip(views, self.sock.sendmsg(views[:MAX_VIEWS], (), socket.MSG_NOSIGNAL))
            except BlockingIOError:
                continue

    def _receive(self, views: Views, deadline: Deadline) -> None:
        if self._buffer:
            views, self._buffer = copy_into(self._buffer, views)
        while views:
            self._bound_next_wait(deadline)
            try:
                count = self.sock.recvmsg_into(views[:MAX_VIEWS], 0, socket.MSG_WAITALL)[0]
            except BlockingIOError:
                continue
            if not count:
                raise ConnectionError("the node closed the connection in the middle of a block")
            views = skip(views, count)

    def _send_with_fd(self, record: bytes, fd: int, deadline: Deadline) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)
        while True:
            self._bound_next_wait(deadline)
            with contextlib.suppress(BlockingIOError):
                self.sock.sendmsg([record], [rights], socket.MSG_NOSIGNAL)
                return

    def _receive_fds(self, most: int, deadline: Deadline) -> list[int]:
        """Those that come with the stream's first bytes."""
        while True:
            self._bound_next_wait(deadline)
            with contextlib.suppress(BlockingIOError):
                self._buffer, fds, *_ = socket.recv_fds(self.sock, _READ_BYTES, most)
                return fds
