"""The gRPC server: its port, health and reflection, and the checks before each call."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvstore import AccessError, ProtocolError, protocol, tokens
from kvstore.protocol import Method
from kvstore.wire import chunks, framing
from kvstore_server.errors import SetupError
from kvstore_server.monitoring.health import Health, NodeState
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security.certificate import Certificate
from kvstore_server.transport import limits
from kvstore_server.transport.access import Authenticator, Grant, TurnedAwayError, reason_for
from kvstore_server.transport.grpc_lane import Context, GrpcService, Handler
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

_OPTIONS = [
    *chunks.KEEPALIVE,
    ("grpc.so_reuseport", 0),  # or a second node would silently share the port
    # Left to grow, each stream's window would let megabytes pile up here unread.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128 << 10),
]
_SHAPES: dict[Method, Callable[[Any], Any]] = {
    protocol.ATTACH: grpc.unary_stream_rpc_method_handler,
    protocol.GET: grpc.unary_stream_rpc_method_handler,
    protocol.PUT: grpc.stream_unary_rpc_method_handler,
}
_CODES = {"token": StatusCode.PERMISSION_DENIED, "limit": StatusCode.RESOURCE_EXHAUSTED}


class GrpcServer(grpc.GenericRpcHandler):
    def __init__(
        self,
        authenticator: Authenticator,
        run_id: bytes,
        health: Health,
        stats: LaneStats,
        clock: Clock,
    ) -> None:
        self._authenticator, self._health, self._stats = authenticator, health, stats
        self._run, self._clock = run_id.hex(), clock
        self._methods = {method.path: method for method in protocol.METHODS.values()}
        self._handlers: dict[Grant, dict[Method, Any]] = {}
        self._server = grpc.aio.server(
            handlers=[self],
            options=[
                *_OPTIONS,
                ("grpc.max_allowed_incoming_connections", limits.CONNECTIONS),
                ("grpc.server_handshake_timeout_ms", int(limits.GREETING_S * 1000)),
                ("grpc.max_connection_idle_ms", int(framing.IDLE_S * 1000)),
            ],
            # Above our own limit, so that a refusal can give its reason, and health checks pass.
            maximum_concurrent_rpcs=2 * limits.GRPC_CALLS,
        )

    async def start(self, address: str, certificate: Certificate | None) -> int:
        """Returns the port."""
        try:
            if certificate:
                port = self._server.add_secure_port(address, certificate.for_grpc())
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise SetupError(f"cannot listen on {address}; choose another with --listen") from None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (protocol.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        await self._server.start()
        return port

    async def stop(self) -> None:
        await self._server.stop(None)

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """Chooses a call's handler. gRPC has read no message yet, so a refusal costs no memory."""
        if (method := self._methods.get(call.method)) is None:
            return None
        if self._health.state is NodeState.RECOVERING:
            return _failing(StatusCode.UNAVAILABLE, "the node is recovering its drives")
        metadata = dict(call.invocation_metadata)
        if metadata.get(protocol.RUN_KEY, self._run) != self._run:
            return _failing(StatusCode.UNAVAILABLE, "this is another node, or it has restarted")
        try:
            grant = self._authenticator.enter(_token(metadata))
            grant.allow(method)
            if grant.tenant.grpc_calls >= (most := self._authenticator.share_of(limits.GRPC_CALLS)):
                raise TurnedAwayError("limit", f"the limit of {most} calls has been reached")
        except (AccessError, ProtocolError) as error:
            log.warning("refusing a gRPC call: %s", error)
            return _failing(*self._turn_away(error))
        return (self._handlers.get(grant) or self._prepare(grant))[method]

    def _prepare(self, grant: Grant) -> dict[Method, Any]:
        self._handlers = {old: table for old, table in self._handlers.items() if not old.revoked}
        table = self._handlers[grant] = {}
        for method, handler in GrpcService(grant, self._stats, self._clock).handlers.items():
            shape = _SHAPES.get(method, grpc.unary_unary_rpc_method_handler)
            table[method] = shape(self._guarded(grant, method, handler))
        return table

    def _guarded(self, grant: Grant, method: Method, handler: Handler) -> Handler:
        async def guarded(request: Any, context: Context) -> bytes | None:
            began = self._clock()
            grant.tenant.grpc_calls += 1
            try:
                grant.allow(method)  # again: the token may have been withdrawn while it was read
                return await handler(request, context)
            except (AccessError, ProtocolError) as error:
                await context.abort(*self._turn_away(error))
            finally:
                grant.tenant.grpc_calls -= 1
                if method is not protocol.ATTACH:
                    self._stats.calls[method].add(self._clock() - began)

        return guarded

    def _turn_away(self, error: AccessError | ProtocolError) -> tuple[StatusCode, str]:
        self._stats.turned_away[reason := reason_for(error)] += 1
        if isinstance(error, AccessError):
            return StatusCode.UNAUTHENTICATED, str(error)
        return _CODES.get(reason, StatusCode.INVALID_ARGUMENT), str(error)


def _token(metadata: dict[str, str | bytes]) -> str:
    value = str(metadata.get(tokens.METADATA_KEY, ""))
    scheme, _, token = value.partition(" ")
    return token.strip() if scheme.lower() == tokens.SCHEME.lower() else ""


def _failing(code: StatusCode, why: str) -> Any:
    async def fail(_: object, context: Context) -> NoReturn:
        await context.abort(code, why)

    return grpc.stream_stream_rpc_method_handler(fail)
