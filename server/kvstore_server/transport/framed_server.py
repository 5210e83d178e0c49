"""Accepts connections to the `tcp` and `shm` lanes, admits them, and ends those that overstay."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping

from kvstore import AccessError, ProtocolError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore.wire.tls import TlsSocket
from kvstore_server.host import peers
from kvstore_server.host.lobby import Lobby
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security.certificate import Certificate
from kvstore_server.transport import limits
from kvstore_server.transport.access import (
    WITHDRAWN,
    Authenticator,
    Grant,
    TurnedAwayError,
    reason_for,
)
from kvstore_server.transport.client_socket import ClientSocket
from kvstore_server.transport.framed_lane import BusyError, FramedService
from kvstore_server.transport.io_threads import IoThreads
from kvstore_server.transport.polling import Poller
from kvstore_server.waiting import Clock, Tasks, until_readable

log = logging.getLogger(__name__)


class _LaneClosedError(TurnedAwayError):
    """Tells the client not to try this lane again."""


class FramedServer:
    def __init__(
        self,
        authenticator: Authenticator,
        certificate: Certificate | None,
        stats: Mapping[str, LaneStats],
        clock: Clock,
    ) -> None:
        self._authenticator, self._certificate, self._stats = authenticator, certificate, stats
        self._clock = clock
        # On a node with shards: gives a connection to the one of this number.
        self.hand_over: Callable[[int, socket.socket], Awaitable[None]] | None = None
        self._threads, self._poller = IoThreads(), Poller()
        self._listeners = Tasks()
        self._tasks = Tasks(vital=False)  # one for each connection
        self._ungreeted: dict[ClientSocket, float] = {}  # when each came, oldest first
        self._lobby = Lobby[ClientSocket]()  # the same connections, by peer
        self._admitted: dict[ClientSocket, FramedService] = {}

    def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.start(self._accept(listener))

    def take(self, sock: socket.socket) -> None:
        """Serves a connection that has been accepted."""
        try:
            peer = peers.identify(sock)
        except OSError:
            sock.close()
            return
        local = sock.family == socket.AF_UNIX
        if self._certificate and not local:
            sock = TlsSocket.over(sock, self._certificate.for_tcp, None)
        client = ClientSocket(
            sock, self._threads, self._stats["shm" if local else "tcp"], self._clock
        )
        self._ungreeted[client] = self._clock()
        self._lobby.add(client, peer)
        self._tasks.start(self._run(client, peer))
        for other in self._lobby.trim(limits.ungreeted_connections()):
            self._close_ungreeted(other, "too many connections have sent no Hello")

    async def stop(self) -> None:
        await self._listeners.cancel()
        for connection in self._admitted.values():
            connection.abandon_loans()
        for client in self._ungreeted:
            client.abort()
        self.end_sessions()

    def end_sessions(self) -> None:
        for client in self._admitted:
            client.abort()

    def close_overstayers(self) -> None:
        """Closes connections that sent no Hello, are long idle or outdated, or lost their token."""
        now = self._clock()
        for client, came in list(self._ungreeted.items()):
            if now - came > limits.GREETING_S:
                self._close_ungreeted(client, f"no Hello came within {limits.GREETING_S:g} s")
        for client, connection in self._admitted.items():
            if (since := connection.idle_since) is None:
                continue
            if connection.grant.revoked:
                _refuse(client, AccessError(WITHDRAWN), logging.INFO)
            elif connection.is_outdated and not connection.attached:
                client.abort()  # with no refusal, so that the client tries a new connection
            elif now - since > framing.IDLE_S and not connection.attached:
                message = f"this connection was idle for {framing.IDLE_S:g} s"
                _refuse(client, ProtocolError(message), logging.DEBUG)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            self.take(sock)

    async def _run(self, client: ClientSocket, peer: peers.Peer) -> None:
        try:
            if self.hand_over and (shard := await _named_shard(client.sock)) is not None:
                await self.hand_over(shard, client.sock)
                return
            with client.stats.connection():
                method, hello = await _greeting(client)
                self._leave_lobby(client)
                with contextlib.closing(
                    FramedService(
                        client, self._admit(client, peer, hello), self._poller, self._clock
                    )
                ) as connection:
                    self._admitted[client] = connection
                    await connection.serve(method, hello)
        except BusyError as error:
            _refuse(client, error, logging.DEBUG)
        except (ProtocolError, AccessError) as error:
            _turn_away(client, error)
        except ssl.SSLError as error:
            client.stats.turned_away["tls"] += 1
            log.warning("closing a connection from %s: TLS failed: %s", client.peer, error.reason)
        except (EOFError, OSError) as error:
            log.debug("a client went: %r", error)
        finally:
            self._leave_lobby(client)
            self._admitted.pop(client, None)
            client.close()

    def _admit(self, client: ClientSocket, peer: peers.Peer, hello: pb.HelloRequest) -> Grant:
        authenticator = self._authenticator
        authenticator.check_user(peer)
        grant = authenticator.enter(hello.token)
        if client.local and self._certificate and not hello.run_id:
            # This lane has no TLS to check a client's certificate. But only gRPC gives out the
            # run_id, so whoever has that has passed the check there.
            raise TurnedAwayError("tls", "the shm lane needs the run_id that gRPC gives")
        # An abstract socket has no file permissions, and this lane shows the whole arena.
        public = client.local and isinstance(client.sock.getsockname(), bytes)
        if public and not authenticator.needs_token and not peer.is_owner:
            message = "the shm lane is for the node's own user, unless --socket or --tenants is set"
            raise _LaneClosedError("token", message)
        if grant.tenant.connections >= (most := authenticator.share_of(limits.CONNECTIONS)):
            raise TurnedAwayError("limit", f"the limit of {most} connections has been reached")
        room = limits.lane_connections()
        if len(self._admitted) >= room or grant.tenant.connections >= authenticator.share_of(room):
            raise TurnedAwayError("limit", "the node has too many connections; raise ulimit -n")
        return grant

    def _leave_lobby(self, client: ClientSocket) -> None:
        self._ungreeted.pop(client, None)
        self._lobby.discard(client)

    def _close_ungreeted(self, client: ClientSocket, why: str) -> None:
        self._leave_lobby(client)
        _turn_away(client, TurnedAwayError("limit", why))


async def _named_shard(sock: socket.socket) -> int | None:
    """Takes the byte by which a client names a shard, if the connection begins with one."""
    await until_readable(sock)
    first = socket.socket.recv(sock, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT)  # beneath any TLS
    if not first or first[0] < framing.FIRST_SHARD:
        return None
    return socket.socket.recv(sock, 1)[0] - framing.FIRST_SHARD


async def _greeting(client: ClientSocket) -> tuple[protocol.Method, pb.HelloRequest]:
    method, length = await client.read_header()
    if method not in (protocol.HELLO, protocol.ATTACH):
        raise ProtocolError(f"a connection must start with Hello, not {method.name}")
    if length > limits.GREETING_BYTES:
        raise ProtocolError(f"a Hello of {length} bytes; the limit is {limits.GREETING_BYTES}")
    return method, framing.parse_message(pb.HelloRequest, await client.read(length))


def _turn_away(client: ClientSocket, error: ProtocolError | AccessError) -> None:
    client.stats.turned_away[reason_for(error)] += 1
    _refuse(client, error, logging.WARNING)


def _refuse(client: ClientSocket, error: Exception, level: int) -> None:
    log.log(level, "closing a connection from %s: %s", client.peer, error)
    refusal = pb.Refusal(reason=str(error), denied=isinstance(error, AccessError))
    refusal.final = isinstance(error, _LaneClosedError)
    with contextlib.suppress(OSError):
        client.sock.send(framing.frame(framing.REFUSAL, refusal), socket.MSG_DONTWAIT)
    client.abort()
