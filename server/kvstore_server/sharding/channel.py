"""Calls from a supervisor to one of its shards, over a pair of Unix sockets.

Nobody else can reach those sockets, so a message is simply a pickle. It is cut into packets, each
of which begins with a byte that says whether more follow. A descriptor rides on the last.
"""

import asyncio
import errno
import itertools
import logging
import os
import pickle
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from kvstore import ProtocolError
from kvstore_server.errors import SetupError
from kvstore_server.waiting import Tasks, until_readable

log = logging.getLogger(__name__)

_PACKET_BYTES = 64 << 10
_MORE, _LAST = b"+", b"."


class Descriptor(NamedTuple):
    """As a call's first argument. The shard gets a copy, which lasts as long as the call."""

    fd: int


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._loop = sock, asyncio.get_running_loop()
        self._unsent: deque[tuple[bytes, list[int]]] = deque()

    def send(self, message: object, descriptor: Descriptor | None = None) -> None:
        """Messages arrive in order. If the other side has gone, `receive` will show that."""
        raw, was_idle = pickle.dumps(message), not self._unsent
        fds = [os.dup(descriptor.fd)] if descriptor else []
        *first, last = (raw[at : at + _PACKET_BYTES] for at in range(0, len(raw), _PACKET_BYTES))
        self._unsent += (*((_MORE + piece, []) for piece in first), (_LAST + last, fds))
        if was_idle and not self._send_unsent():
            self._loop.add_writer(self._sock.fileno(), self._on_writable)

    async def receive(self) -> tuple[Any, list[int]]:
        """A message and any descriptor that came with it. Raises EOFError at the end."""
        pieces = []
        while True:
            try:
                packet, fds, *_ = socket.recv_fds(self._sock, _PACKET_BYTES + 1, 1)
            except BlockingIOError:
                await until_readable(self._sock)
                continue
            except ConnectionError:
                packet = b""
            if not packet:
                raise EOFError
            pieces.append(packet[1:])
            if packet.startswith(_LAST):
                return pickle.loads(b"".join(pieces)), fds

    def close(self) -> None:
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self._send_unsent()  # which now only closes the descriptors

    def _on_writable(self) -> None:
        if self._send_unsent():
            self._loop.remove_writer(self._sock.fileno())

    def _send_unsent(self) -> bool:
        """False if the socket is full."""
        while self._unsent:
            packet, fds = self._unsent.popleft()
            try:
                socket.send_fds(self._sock, [packet], fds)
            except BlockingIOError:
                self._unsent.appendleft((packet, fds))
                return False
            except OSError as error:
                if error.errno == errno.ETOOMANYREFS:  # the shard will find the descriptor missing
                    self._unsent.appendleft((packet, []))
            for fd in fds:
                os.close(fd)
        return True


class Calling:
    """The supervisor's end."""

    def __init__(self, sock: socket.socket) -> None:
        self._channel, self._numbers = Channel(sock), itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._ended = False

    def call(
        self, method: Callable[..., Awaitable[Any]], *arguments: object
    ) -> asyncio.Future[Any]:
        """It fails with OSError if the shard has gone, or either side is out of descriptors."""
        reply: asyncio.Future[Any] = asyncio.Future()
        descriptor = arguments[0] if arguments and isinstance(arguments[0], Descriptor) else None
        try:
            if self._ended:
                raise ConnectionError("the shard has gone")
            self._channel.send((number := next(self._numbers), method, arguments), descriptor)
            self._awaited[number] = reply
        except OSError as error:
            reply.set_exception(error)
        reply.add_done_callback(lambda _: reply.cancelled() or reply.exception())  # unheard is fine
        return reply

    async def run(self) -> None:
        """Takes the replies, until the shard has gone."""
        try:
            while True:
                (number, result, error), _ = await self._channel.receive()
                if not (reply := self._awaited.pop(number)).cancelled():
                    reply.set_exception(error) if error else reply.set_result(result)
        except EOFError:
            pass
        finally:
            self._ended = True
            self._channel.close()
            for reply in self._awaited.values():
                if not reply.cancelled():
                    reply.set_exception(ConnectionError("the shard has gone"))


async def answer_calls(sock: socket.socket, shard: object) -> None:
    """The shard's end. Calls begin in the order of their sending. It returns at the end."""
    channel, tasks = Channel(sock), Tasks()

    async def answer(number: int, method: Any, arguments: list[Any], fds: list[int]) -> None:
        try:
            if arguments and isinstance(arguments[0], Descriptor):
                if not fds:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                arguments[0] = Descriptor(fds[0])
            channel.send((number, await method(shard, *arguments), None))
        except (OSError, ProtocolError, SetupError) as error:
            channel.send((number, None, error))
        except Exception as error:  # as in serving one connection, it is no reason to exit
            log.exception("a call of the supervisor's has failed")
            channel.send((number, None, RuntimeError(repr(error))))
        finally:
            for fd in fds:
                os.close(fd)

    while True:
        try:
            (number, method, arguments), fds = await channel.receive()
        except EOFError:
            return
        tasks.start(answer(number, method, list(arguments), fds))
