"""TLS for the `tcp` lane, under the calls that the lane makes on a plain socket.

`ssl.SSLSocket` takes no flags and no lists of buffers, and makes a system call or two for each
16 KiB record. Here OpenSSL works on memory, and the socket moves many records at a time.

If both sides name SEALED_PROTOCOL in the handshake, TLS carries only the Hello and its reply. Each
has a secret for the records that its sender goes on with (sealed.py).
"""

import contextlib
import socket
import ssl
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from kvstore.errors import ProtocolError

if TYPE_CHECKING:
    from kvstore.wire.sealed import SealedSocket

SEALED_PROTOCOL = "kvstore-sealed/1"  # for ALPN
SECRET_BYTES = 32

_RECORD_BYTES = 16 << 10
_BATCH_BYTES = 256 << 10  # small enough to stay in the CPU's cache


class TlsSocket(socket.socket):
    """The handshake happens within the first calls. After BlockingIOError, repeat the call."""

    _has_waited = False
    _unsent = memoryview(b"")  # TLS records that the kernel has not taken yet
    _encrypted_bytes = 0  # how many of the caller's bytes are in those records

    @classmethod
    def over(cls, plain: socket.socket, context: ssl.SSLContext, node_name: str | None) -> Self:
        """Takes over the plain socket. A client gives the name that the node must prove."""
        sock = cls(fileno=plain.detach())
        sock._begin(context, node_name)
        return sock

    @property
    def buffered(self) -> bool:
        """Whether there may be more to read, although the descriptor is not readable."""
        return bool(self._incoming.pending or self._tls.pending())

    @property
    def will_seal(self) -> bool:
        return self._tls.selected_alpn_protocol() == SEALED_PROTOCOL

    def sealed(self, our_secret: bytes, their_secret: bytes, unread: bytes) -> "SealedSocket":
        """Hands the connection on. `unread` is what the caller has received beyond the Hello."""
        from kvstore.wire.sealed import SealedSocket  # only TLS needs `cryptography` loaded

        if len(their_secret) != SECRET_BYTES:
            raise ProtocolError(f"{SEALED_PROTOCOL} needs a record_secret of {SECRET_BYTES} bytes")
        if unread or self.buffered:
            raise ProtocolError(f"with {SEALED_PROTOCOL}, TLS must end with the Hello")
        return SealedSocket.over(self, our_secret, their_secret)

    def recv(self, count: int, flags: int = 0, /) -> bytes:
        self._has_waited = False
        while True:
            try:
                return self._tls.read(min(count, _RECORD_BYTES))
            except ssl.SSLError as error:
                if not self._feed_openssl(error, flags):
                    return b""

    def recvmsg_into(self, views: Any, _: int = 0, flags: int = 0, /) -> tuple[int, Any, int, Any]:
        read: Any = self._tls.read
        count, self._has_waited = 0, False
        try:
            for view in views:
                while view:
                    try:
                        if not (length := read(_RECORD_BYTES, view)):
                            return count, [], 0, None
                        view, count = view[length:], count + length
                    except ssl.SSLError as error:
                        if not self._feed_openssl(error, socket.MSG_DONTWAIT if count else flags):
                            return count, [], 0, None
        except BlockingIOError:
            if not count:
                raise
        return count, [], 0, None

    def send(self, data: Any, flags: int = 0, /) -> int:
        return self.sendmsg([memoryview(data)], (), flags)

    def sendmsg(self, views: Any, _: Any = (), flags: int = 0, address: Any = None, /) -> int:
        """Bytes count as sent only once their records have gone to the kernel."""
        self._has_waited = False
        while not self._encrypted_bytes:
            try:
                self._encrypted_bytes = self._encrypt(views)
            except ssl.SSLError as error:
                if not self._feed_openssl(error, flags):
                    raise ConnectionError("the connection closed in its TLS handshake") from None
        self._flush(flags)
        count, self._encrypted_bytes = self._encrypted_bytes, 0
        return count

    def _begin(self, context: ssl.SSLContext, node_name: str | None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, node_name is None, node_name)

    def _encrypt(self, views: Iterable[memoryview]) -> int:
        count, batch = 0, []
        for view in views:
            batch.append(view[: _BATCH_BYTES - count])
            if (count := count + len(batch[-1])) == _BATCH_BYTES:
                break
        # Joined, since OpenSSL would make a short record of each small view.
        rest = batch[0] if len(batch) == 1 else memoryview(b"".join(batch))
        while rest:
            rest = rest[self._tls.write(rest) :]
        return count

    def _feed_openssl(self, error: ssl.SSLError, flags: int) -> bool:
        """Receives the bytes that OpenSSL is waiting for. False if the other side has closed."""
        if not isinstance(error, ssl.SSLWantReadError):
            with contextlib.suppress(OSError):  # an alert, which tells the other side why
                self._flush(socket.MSG_DONTWAIT)
            raise error
        self._flush(flags)
        return self._incoming.write(super().recv(_BATCH_BYTES, self._socket_flags(flags))) > 0

    def _flush(self, flags: int) -> None:
        while self._unsent or self._outgoing.pending:
            self._unsent = self._unsent or memoryview(self._outgoing.read())
            self._unsent = self._unsent[super().send(self._unsent, self._socket_flags(flags)) :]

    def _socket_flags(self, flags: int) -> int:
        """Lets a client block only once in a call, so that it gets to check its deadline."""
        flags = socket.MSG_DONTWAIT if self._has_waited else flags & socket.MSG_DONTWAIT
        self._has_waited = not self._tls.server_side
        return flags | socket.MSG_NOSIGNAL
