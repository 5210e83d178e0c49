"""The gRPC server: its port, health and reflection, and the checks before each call."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1.health import SERVICE_NAME as HEALTH
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from kvstore import AccessError, ProtocolError, protocol, tokens
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import chunks, framing
from kvstore_server.errors import SetupError
from kvstore_server.host.lobby import Lobby
from kvstore_server.monitoring.health import Health, NodeState
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security.certificate import Certificate
from kvstore_server.transport import limits
from kvstore_server.transport.access import Authenticator, Grant, TurnedAwayError, reason_for
from kvstore_server.transport.grpc_connections import GrpcConnection, GrpcConnections
from kvstore_server.transport.grpc_lane import Context, GrpcService, Handler
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

_OPTIONS = [
    *chunks.KEEPALIVE,
    ("grpc.so_reuseport", 0),  # or a second node would silently share the port
    # Left to grow, each stream's window would let megabytes pile up here unread.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128 << 10),
]
_CODES = {
    "token": StatusCode.PERMISSION_DENIED,
    "limit": StatusCode.RESOURCE_EXHAUSTED,
    "shard": StatusCode.UNAVAILABLE,
}


@dataclass(eq=False)
class _TokenlessCall:
    connections: list[GrpcConnection]


class GrpcServer(grpc.GenericRpcHandler):
    def __init__(
        self,
        authenticator: Authenticator,
        node: pb.HelloReply,
        health: Health,
        stats: LaneStats,
        clock: Clock,
    ) -> None:
        self._authenticator, self._health, self._stats = authenticator, health, stats
        self._node, self._clock = node, clock
        self._methods = {method.path: method for method in protocol.METHODS.values()}
        self._handlers: dict[Grant, dict[Method, Any]] = {}
        self._connections = GrpcConnections(limits.grpc_connections(), stats)
        self._lobby = Lobby[_TokenlessCall]()
        self._tasks = Tasks()
        names = (protocol.SERVICE, HEALTH, reflection.SERVICE_NAME)
        self._reflection: Any = reflection.aio.ReflectionServicer(names)
        self._public = {
            f"/{HEALTH}/Check": self._without_token(self._check),
            f"/{HEALTH}/Watch": self._without_token(self._watch),
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": self._without_token(self._reflect),
        }
        self._server = grpc.aio.server(
            handlers=[self],
            options=[
                *_OPTIONS,
                ("grpc.max_allowed_incoming_connections", limits.grpc_connections()),
                ("grpc.server_handshake_timeout_ms", int(limits.GREETING_S * 1000)),
                ("grpc.max_connection_idle_ms", int(framing.IDLE_S * 1000)),
            ],
            # Above our own limits, so that a refusal can give its reason, and health checks pass.
            maximum_concurrent_rpcs=2 * limits.GRPC_CALLS,
        )

    async def start(self, hosts: list[str], port: int, certificate: Certificate | None) -> int:
        """Returns the port. The hosts are numeric, since gRPC resolves names in its own way."""
        try:
            for host in hosts:
                address = protocol.join_address(host, port)
                if certificate:
                    port = self._server.add_secure_port(address, certificate.for_grpc())
                else:
                    port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise SetupError(f"cannot listen on {address}; choose another with --listen") from None
        await self._server.start()
        # A call names only the client's end. With two addresses of one family, another user could
        # reach the second from the very port from which the owner has reached the first.
        families = {":" in host for host in hosts}
        self._connections.ambiguous = self._authenticator.owner_only and len(families) < len(hosts)
        self._tasks.start(self._connections.follow(port))
        return port

    async def stop(self) -> None:
        await self._server.stop(None)
        await self._tasks.cancel()

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """Chooses a call's handler. gRPC has read no message yet, so a refusal costs no memory."""
        if (method := self._methods.get(call.method)) is None:
            unknown = StatusCode.UNIMPLEMENTED, "there is no such method"
            return self._public.get(call.method) or self._failing(*unknown)
        if self._health.state is NodeState.RECOVERING:
            return self._failing(StatusCode.UNAVAILABLE, "the node is recovering its drives")
        metadata = dict(call.invocation_metadata)
        if metadata.get(protocol.RUN_KEY, run := self._node.run_id.hex()) != run:
            return self._failing(
                StatusCode.UNAVAILABLE, "this is another node, or it has restarted"
            )
        try:
            grant = self._authenticator.enter(_token(metadata))
            grant.allow(method)
        except (AccessError, ProtocolError) as error:
            return self._failing(*self._refusal(error))
        return (self._handlers.get(grant) or self._prepare(grant))[method]

    def _prepare(self, grant: Grant) -> dict[Method, Any]:
        """Each handler is declared to take a stream, and reads its request itself.

        gRPC would otherwise wait for the request first, where no limit counts the call.
        """
        self._handlers = {old: table for old, table in self._handlers.items() if not old.revoked}
        table = self._handlers[grant] = {}
        for method, handler in GrpcService(grant, self._stats, self._clock).handlers.items():
            guarded = self._guarded(grant, method, handler)
            if method in (protocol.ATTACH, protocol.GET):
                table[method] = grpc.stream_stream_rpc_method_handler(guarded)
            else:
                table[method] = grpc.stream_unary_rpc_method_handler(guarded)
        return table

    def _guarded(self, grant: Grant, method: Method, handler: Handler) -> Handler:
        most_calls = self._authenticator.share_of(limits.GRPC_CALLS)
        has_admitted = self._connections.has_admitted

        async def guarded(_: object, context: Context) -> bytes | None:
            if grant.tenant.grpc_calls >= most_calls or not has_admitted(context.peer(), grant):
                await self._admit(grant, context)
            began = self._clock()
            grant.tenant.grpc_calls += 1
            try:
                request = None if method is protocol.PUT else await _request(context)
                grant.allow(method)  # again: the token may have been withdrawn while it was read
                return await handler(request, context)
            except (AccessError, ProtocolError) as error:
                await context.abort(*self._turn_away(error))
            finally:
                grant.tenant.grpc_calls -= 1
                if method is not protocol.ATTACH:
                    self._stats.calls[method].add(self._clock() - began)

        return guarded

    async def _admit(self, grant: Grant, context: Context) -> None:
        """The checks that need the call's connection, which only a handler can learn."""
        authenticator = self._authenticator
        connections = await self._connections.of(context.peer())
        if authenticator.owner_only and not connections:
            await context.abort(StatusCode.UNAVAILABLE, "the node cannot find this connection")
        try:
            for connection in connections:
                authenticator.check_user(connection.peer)
            self._connections.admit(connections, grant)
            if grant.tenant.grpc_calls >= (most := authenticator.share_of(limits.GRPC_CALLS)):
                raise TurnedAwayError("limit", f"the limit of {most} calls has been reached")
        except (AccessError, ProtocolError) as error:
            with self._in_lobby(connections):
                await context.abort(*self._refusal(error))

    # Calls that need no token, or have been refused. They too can last: their caller may not read.

    def _without_token(self, answer: Callable[[Context], Awaitable[None]]) -> Any:
        async def counted(_: object, context: Context) -> None:
            with self._in_lobby(await self._connections.of(context.peer())):
                try:
                    await answer(context)
                except ProtocolError as error:
                    await context.abort(*self._turn_away(error))

        return grpc.stream_stream_rpc_method_handler(counted)

    @contextlib.contextmanager
    def _in_lobby(self, connections: list[GrpcConnection]) -> Iterator[None]:
        call = _TokenlessCall([each for each in connections if not each.authenticated])
        if call.connections:
            self._lobby.add(call, call.connections[0].peer)
        for other in self._lobby.trim(limits.GRPC_CALLS // 4):
            for connection in other.connections:
                if not connection.authenticated:
                    self._connections.push_out(connection, "calls")
        try:
            yield
        finally:
            self._lobby.discard(call)

    def _failing(self, code: StatusCode, why: str) -> Any:
        return self._without_token(lambda context: context.abort(code, why))

    async def _check(self, context: Context) -> None:
        request = framing.parse_message(HealthCheckRequest, await _request(context))
        await context.write((await self._health.Check(request, context)).SerializeToString())

    async def _watch(self, context: Context) -> None:
        request = framing.parse_message(HealthCheckRequest, await _request(context))
        async for reply in self._health.Watch(request, context):
            await context.write(reply.SerializeToString())

    async def _reflect(self, context: Context) -> None:
        async def requests() -> AsyncIterator[ServerReflectionRequest]:
            while isinstance(raw := await context.read(), bytes):
                yield framing.parse_message(ServerReflectionRequest, raw)

        async for reply in self._reflection.ServerReflectionInfo(requests(), context):
            await context.write(reply.SerializeToString())

    def _refusal(self, error: AccessError | ProtocolError) -> tuple[StatusCode, str]:
        log.warning("refusing a gRPC call: %s", error)
        return self._turn_away(error)

    def _turn_away(self, error: AccessError | ProtocolError) -> tuple[StatusCode, str]:
        self._stats.turned_away[reason := reason_for(error)] += 1
        if isinstance(error, AccessError):
            return StatusCode.UNAUTHENTICATED, str(error)
        return _CODES.get(reason, StatusCode.INVALID_ARGUMENT), str(error)


def _token(metadata: dict[str, str | bytes]) -> str:
    value = str(metadata.get(tokens.METADATA_KEY, ""))
    scheme, _, token = value.partition(" ")
    return token.strip() if scheme.lower() == tokens.SCHEME.lower() else ""


async def _request(context: Context) -> bytes:
    if not isinstance(raw := await context.read(), bytes):
        raise ProtocolError("the call has no request")
    return raw
