"""The encrypted `tcp` lane after its Hello, under the calls that the lane makes on a plain socket.

Python's `ssl` takes a call, and so the GIL, for each 16 KiB. These records are far larger, and are
sealed from the sender's memory and opened into the receiver's, with the GIL released.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Callable
from threading import Semaphore
from typing import Any, Self

import numpy as np

from kvstore.views import Views, copy, skip
from kvstore.wire import records
from kvstore.wire.records import HEADER, MAX_DATA_BYTES, TAG_BYTES, RecordCipher, RecordError

_OVERHEAD_BYTES = HEADER.size + TAG_BYTES
_AHEAD_BYTES = 32 << 10  # read with a header, so that a small record takes one system call
_ALONE_BYTES = 128 << 10  # a smaller view is quicker to copy beside others than to send alone
_SLACK_BYTES = 16 << 10  # in a buffer, so that a frame and several records' overhead fit too
_CACHE_LINE_BYTES = 64
_DONTWAIT, _WAITALL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL)
_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_NOTHING = memoryview(b"")

# A connection has a buffer only while a record is on its way. These never hold plaintext.
_spare_buffers: deque[memoryview] = deque(maxlen=16)
_long_sends = Semaphore(64)  # only so many at once use the whole of their buffers


class SealedSocket(socket.socket):
    """A call moves one record at most. After BlockingIOError, repeat the call.

    Even a blocking call waits only once, so that a client gets to check its deadline.
    """

    _outgoing = _NOTHING  # the buffer of the record that is being sent
    _unsent = _NOTHING  # the part of it that the kernel has not taken yet
    _sealed_bytes = 0  # how many of the caller's bytes are in it
    _streak_bytes = 0  # sent since the last `recv`, and so of one payload

    _ahead = _NOTHING  # received, and not yet opened: the start of the next record, or more
    _incoming = _NOTHING  # the buffer of a record that did not arrive with its header
    _missing = _NOTHING  # the part of it that is still to be received
    _unread = _NOTHING  # opened, but not yet asked for

    _sealer: RecordCipher
    _opener: RecordCipher

    @classmethod
    def over(cls, other: socket.socket, our_secret: bytes, their_secret: bytes) -> Self:
        """Takes over the other socket's connection."""
        sock = cls(fileno=other.detach())
        sock.setblocking(True)  # whatever socket.setdefaulttimeout says
        sock._sealer, sock._opener = RecordCipher(our_secret), RecordCipher(their_secret)
        return sock

    @property
    def buffered(self) -> bool:
        """Whether there is more to read, although the descriptor may not be readable."""
        if len(ahead := self._ahead) < HEADER.size:
            return bool(self._unread)
        return bool(self._unread) or len(ahead) >= HEADER.size + HEADER.unpack_from(ahead)[0]

    def recv(self, count: int, flags: int = 0, /) -> bytes:
        self._streak_bytes = 0
        if not self._unread:
            self._open_next(_NOTHING, flags)
        data, self._unread = self._unread[:count], self._unread[count:] or _NOTHING
        return data.tobytes()

    def recvmsg_into(self, views: Any, _: int = 0, flags: int = 0, /) -> tuple[int, Any, int, Any]:
        if not self._unread and (count := self._open_next(views[0], flags)):
            return count, [], 0, None
        unread, count = self._unread, 0
        for view in views:
            if len(piece := unread[count : count + len(view)]) < len(view):
                copy(view[: len(piece)], piece)
                count += len(piece)
                break
            copy(view, piece)
            count += len(piece)
        self._unread = unread[count:] or _NOTHING
        return count, [], 0, None

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self.sendmsg([memoryview(data)], (), flags)

    def sendmsg(self, views: Any, _: Any = (), flags: int = 0, address: Any = None, /) -> int:
        """Bytes count as sent only once their whole record has gone to the kernel."""
        if not self._unsent:
            if not (data := _next_data(views, _usual_bytes(self._streak_bytes))):
                return 0
            self._outgoing = buffer = _take_buffer()
            self._unsent, self._sealed_bytes = buffer[: self._seal(data, buffer, 0)], len(data)
            self._streak_bytes += len(data)
        self._unsent = self._unsent[super().send(self._unsent, _NOSIGNAL | int(flags)) :]
        if self._unsent:
            raise BlockingIOError
        _spare_buffers.append(self._outgoing)
        self._outgoing = self._unsent = _NOTHING
        return self._sealed_bytes

    def send_all(self, views: Views, on_progress: Callable[[], None], *, busy: bool) -> None:
        """For a thread, on a socket with no timeout. Short records share a system call.

        A record's bytes empty the CPU's caches, so even the little code between two calls holds
        the GIL for some 15 µs. A `busy` process therefore makes its records as long as it may,
        though the receiver then has more to copy, and waits longer for its first bytes.
        """
        if self._unsent:  # `sendmsg` has sealed the first bytes already
            super().sendall(self._unsent, _NOSIGNAL)
            views = skip(views, self._sealed_bytes)
            self._outgoing = self._unsent = _NOTHING
        if busy and _long_sends.acquire(blocking=False):
            try:
                self._send_records(views, MAX_DATA_BYTES, on_progress)
            finally:
                _long_sends.release()
        else:
            self._send_records(views, _usual_bytes(sum(map(len, views))), on_progress)

    def _send_records(self, views: Views, most_bytes: int, on_progress: Callable[[], None]) -> None:
        send, buffer, end = super().sendall, _take_buffer(), 0
        while data := _next_data(views, most_bytes):
            if end + len(data) + _OVERHEAD_BYTES > most_bytes + _SLACK_BYTES:
                send(buffer[:end], _NOSIGNAL)
                on_progress()
                end = 0
            end, views = self._seal(data, buffer, end), skip(views, len(data))
        send(buffer[:end], _NOSIGNAL)
        _spare_buffers.append(buffer)

    def _seal(self, data: memoryview | bytes, buffer: memoryview, start: int) -> int:
        """Puts a record at this place in the buffer, and returns its end."""
        HEADER.pack_into(buffer, start, length := len(data) + TAG_BYTES)
        body = start + HEADER.size
        self._sealer.seal(buffer[start:body], data, buffer[body : body + length])
        return body + length

    def _open_next(self, target: memoryview, flags: int) -> int:
        """Opens a record into the target if it fits, and returns its size. Else into `_unread`.

        If the other side has closed, it fills neither.
        """
        try:
            if not (record := self._receive_record(int(flags) & _DONTWAIT)):
                return 0
            fits = (size := len(record) - _OVERHEAD_BYTES) <= len(target)
            data = target[:size] if fits else np.empty(size, np.uint8).data
            self._opener.open(record[: HEADER.size], record[HEADER.size :], data)
        except RecordError:
            with contextlib.suppress(OSError):
                self.shutdown(socket.SHUT_RDWR)
            raise
        if buffer := self._incoming:
            self._incoming = self._missing = _NOTHING
            _spare_buffers.append(buffer)
        if fits:
            return size
        self._unread = data
        return 0

    def _receive_record(self, flags: int) -> memoryview:
        """The next record, or nothing if the other side has closed."""
        if not self._missing:
            while len(self._ahead) < HEADER.size:
                if not (more := super().recv(_AHEAD_BYTES, flags)):
                    return _NOTHING
                self._ahead = memoryview(self._ahead.tobytes() + more)
                flags = _DONTWAIT
            ahead = self._ahead
            size = records.record_bytes(ahead)
            self._ahead = ahead[size:] or _NOTHING
            if len(ahead) >= size:
                return ahead[:size]
            self._incoming = _take_buffer()
            self._incoming[: len(ahead)] = ahead
            self._missing = self._incoming[len(ahead) : size]
        if not (count := super().recv_into(self._missing, 0, flags | _WAITALL)):
            return _NOTHING
        self._missing = self._missing[count:]
        if self._missing:
            raise BlockingIOError
        return self._incoming[: records.record_bytes(self._incoming)]


def _take_buffer() -> memoryview:
    try:
        return _spare_buffers.pop()
    except IndexError:
        buffer = np.empty(_CACHE_LINE_BYTES + MAX_DATA_BYTES + _SLACK_BYTES, np.uint8)
    # The ciphertext, which follows the header, is quickest to move if it starts on a cache line.
    return buffer[-(buffer.ctypes.data + HEADER.size) % _CACHE_LINE_BYTES :].data


def _usual_bytes(payload_bytes: int) -> int:
    """In a record. Of a short payload, the receiver should open one while the next is sealed.

    A client receives 1 MiB at a time. It would open a longer record aside, and then copy it.
    """
    return 512 << 10 if payload_bytes <= 4 << 20 else 1 << 20


def _next_data(views: Views, most_bytes: int) -> memoryview | bytes:
    """What the next record holds: the start of a large view, or the small views before one."""
    count, small = 0, []
    for view in views:
        if len(view) >= _ALONE_BYTES and not count:
            return view[:most_bytes]
        if len(view) >= _ALONE_BYTES or (count := count + len(view)) > most_bytes:
            break
        small.append(view)
    return small[0] if len(small) == 1 else b"".join(small)
