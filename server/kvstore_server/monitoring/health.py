"""Whether a node should be sent work, as gRPC's health service and /readyz tell it."""

import enum
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from kvstore import protocol
from kvstore_server.waiting import Signal

log = logging.getLogger(__name__)

_SERVICES = "", protocol.SERVICE


class NodeState(enum.StrEnum):
    RECOVERING = enum.auto()
    SERVING = enum.auto()
    DEGRADED = (
        enum.auto()
    )  # every drive has failed, so it serves from RAM alone; or a shard is away
    DRAINING = enum.auto()
    STOPPING = enum.auto()


class Health(HealthServicer):
    """Replaces gRPC's own servicer, in which one watcher that leaves or lags breaks the others."""

    def __init__(self) -> None:
        self.state = NodeState.RECOVERING
        self._changed = Signal()

    @property
    def ready(self) -> bool:
        return self.state is NodeState.SERVING

    def set(self, state: NodeState) -> None:
        if state is not self.state:
            log.info("the node is %s", state, extra={"state": state})
            self.state = state
            self._changed.notify()

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        if request.service not in _SERVICES:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return self._reply(request)

    async def Watch(
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        reply = None
        while True:
            yield (reply := await self._changed.until(partial(self._changed_reply, request, reply)))

    def _changed_reply(
        self, request: HealthCheckRequest, last: HealthCheckResponse | None
    ) -> HealthCheckResponse | None:
        return reply if (reply := self._reply(request)) != last else None

    def _reply(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in _SERVICES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.ready else "NOT_SERVING")
