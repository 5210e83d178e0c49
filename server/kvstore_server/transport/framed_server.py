"""Accepts connections to the `tcp` and `shm` lanes, admits them, and ends those that overstay."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Mapping
from time import monotonic

from kvstore import AccessError, ProtocolError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore.wire.tls import TlsSocket
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security.certificate import Certificate
from kvstore_server.transport import limits
from kvstore_server.transport.access import WITHDRAWN, Access, Grant, TurnedAwayError, reason_for
from kvstore_server.transport.framed_lane import BusyError, Connection
from kvstore_server.transport.movers import Movers
from kvstore_server.transport.pipe import Pipe
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)


class FramedServer:
    def __init__(
        self, access: Access, certificate: Certificate | None, stats: Mapping[str, LaneStats]
    ) -> None:
        self._access, self._certificate, self._stats = access, certificate, stats
        self._movers = Movers()
        self._listeners = Tasks()
        self._tasks = Tasks()
        self._ungreeted: dict[Pipe, float] = {}  # when each came, oldest first
        self._admitted: dict[Pipe, Connection] = {}

    def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.start(self._accept(listener))

    async def stop(self) -> None:
        await self._listeners.cancel()
        for connection in self._admitted.values():
            connection.leave_loans()
        for pipe in *self._ungreeted, *self._admitted:
            pipe.abort()

    def sweep(self) -> None:
        now = monotonic()
        for pipe, came in list(self._ungreeted.items()):
            if now - came > limits.GREETING_S:
                self._expel(pipe, f"no Hello came within {limits.GREETING_S:g} s")
        for pipe, connection in self._admitted.items():
            if (since := connection.idle_since) is None:
                continue
            if connection.grant.revoked:
                _refuse(pipe, AccessError(WITHDRAWN), logging.INFO)
            elif now - since > framing.IDLE_S and not connection.attached:
                message = f"this connection was idle for {framing.IDLE_S:g} s"
                _refuse(pipe, ProtocolError(message), logging.DEBUG)

    async def _accept(self, listener: socket.socket) -> None:
        local = listener.family == socket.AF_UNIX
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            if self._certificate and not local:
                sock = TlsSocket.over(sock, self._certificate.for_tcp, None)
            if len(self._ungreeted) >= limits.UNGREETED_CONNECTIONS:
                self._expel(next(iter(self._ungreeted)), "too many connections have sent no Hello")
            pipe = Pipe(sock, self._movers, self._stats["shm" if local else "tcp"])
            self._ungreeted[pipe] = monotonic()
            self._tasks.start(self._run(pipe))

    async def _run(self, pipe: Pipe) -> None:
        try:
            with pipe.stats.connection():
                method, hello = await _greeting(pipe)
                self._ungreeted.pop(pipe, None)
                with contextlib.closing(Connection(pipe, self._admit(pipe, hello))) as connection:
                    self._admitted[pipe] = connection
                    await connection.serve(method, hello)
        except BusyError as error:
            _refuse(pipe, error, logging.DEBUG)
        except (ProtocolError, AccessError) as error:
            _turn_away(pipe, error)
        except ssl.SSLError as error:
            pipe.stats.turned_away["tls"] += 1
            log.warning("closing a connection from %s: TLS failed: %s", pipe.peer, error.reason)
        except (EOFError, OSError) as error:
            log.debug("a client went: %r", error)
        finally:
            self._ungreeted.pop(pipe, None)
            self._admitted.pop(pipe, None)
            pipe.close()

    def _admit(self, pipe: Pipe, hello: pb.HelloRequest) -> Grant:
        access = self._access
        grant = access.enter(hello.token)
        if pipe.local and self._certificate and not hello.run_id:
            # Only gRPC gives it, so whoever has it has also passed any check of certificates.
            raise TurnedAwayError("tls", "the shm lane needs the run_id that gRPC gives")
        # An abstract socket has no file permissions, and this lane shows the whole arena.
        public = pipe.local and isinstance(pipe.sock.getsockname(), bytes)
        if public and not access.needs_token and _is_stranger(pipe.sock):
            message = "the shm lane is for the node's own user, unless --socket or --tenants is set"
            raise TurnedAwayError("token", message)
        if grant.tenant.connections >= (most := access.share_of(limits.CONNECTIONS)):
            raise TurnedAwayError("limit", f"the limit of {most} connections has been reached")
        return grant

    def _expel(self, pipe: Pipe, why: str) -> None:
        del self._ungreeted[pipe]
        _turn_away(pipe, TurnedAwayError("limit", why))


async def _greeting(pipe: Pipe) -> tuple[protocol.Method, pb.HelloRequest]:
    method, length = await pipe.read_header()
    if method not in (protocol.HELLO, protocol.ATTACH):
        raise ProtocolError(f"a connection must start with Hello, not {method.name}")
    if length > limits.GREETING_BYTES:
        raise ProtocolError(f"a Hello of {length} bytes; the limit is {limits.GREETING_BYTES}")
    return method, framing.parse_message(pb.HelloRequest, await pipe.read(length))


def _is_stranger(sock: socket.socket) -> bool:
    return framing.peer_user(sock) not in (0, os.geteuid())


def _turn_away(pipe: Pipe, error: ProtocolError | AccessError) -> None:
    pipe.stats.turned_away[reason_for(error)] += 1
    _refuse(pipe, error, logging.WARNING)


def _refuse(pipe: Pipe, error: Exception, level: int) -> None:
    log.log(level, "closing a connection from %s: %s", pipe.peer, error)
    refusal = pb.Refusal(reason=str(error), denied=isinstance(error, AccessError))
    with contextlib.suppress(OSError):
        pipe.sock.send(framing.frame(framing.REFUSAL, refusal), socket.MSG_DONTWAIT)
    pipe.abort()
