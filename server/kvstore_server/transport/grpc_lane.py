"""The gRPC lane: the whole API for any language."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import unquote

import grpc

from kvstore import ProtocolError, protocol
from kvstore.arrays import Checksums
from kvstore.protocol import CHECKSUM, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor, Views, pieces
from kvstore.wire import chunks, framing
from kvstore_server.admission.control import LOCAL, Caller
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport.access import Grant
from kvstore_server.transport.limits import StallTimer
from kvstore_server.transport.service import describe
from kvstore_server.waiting import Clock

Context = grpc.aio.ServicerContext[bytes, bytes]
Handler = Callable[[Any, Context], Awaitable[bytes | None]]

_CHUNKS_IN_FLIGHT = 12
_PERMIT_S = 0.1
_REVOKED_WITHIN_S = 1.0


class GrpcService:
    """Serves the calls that bear one token.

    Its handlers parse each message themselves, since gRPC's error for a malformed one says nothing.
    """

    def __init__(self, grant: Grant, stats: LaneStats, clock: Clock) -> None:
        self._grant, self._stats, self._clock = grant, stats, clock
        self._api, self._store = grant.tenant.api, grant.tenant.store
        self._permits = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        self.handlers: dict[Method, Handler] = {
            **{method: self._instant(method) for method in grant.instant},
            **{method: self._awaited(method) for method in self._grant.awaited},
            protocol.ATTACH: self._attach,
            protocol.GET: self._get,
            protocol.PUT: self._put,
        }

    def _instant(self, method: Method) -> Handler:
        async def answer(raw: bytes, _: Context) -> bytes:
            reply = self._grant.instant[method](framing.parse_message(method.request, raw))
            return bytes(reply.SerializeToString())

        return answer

    def _awaited(self, method: Method) -> Handler:
        async def answer(raw: bytes, context: Context) -> bytes:
            request = framing.parse_message(method.request, raw)
            reply = await self._grant.awaited[method](request, self._caller(context))
            return bytes(reply.SerializeToString())

        return answer

    async def _attach(self, raw: bytes, context: Context) -> None:
        request = framing.parse_message(pb.HelloRequest, raw)
        reply = self._api.hello(request)

        def is_over() -> bool:
            return self._grant.revoked or reply.run_id != self._api.node.run_id

        try:
            await context.write(reply.SerializeToString())
            with self._stats.connection():
                # gRPC cancels this call when the client goes.
                while not is_over():
                    await self._grant.tenant.new_run.until(is_over, timeout_s=_REVOKED_WITHIN_S)
        finally:
            if request.client_id:
                self._store.unpin_all(request.client_id)

    async def _put(self, _: object, context: Context) -> bytes:
        with self._stall_timer() as timer:

            async def read() -> bytes | None:
                # gRPC's own iterator would keep each waiting stream's last chunk alive.
                async with self._chunk_permit(timer):
                    raw = await context.read()
                return raw if isinstance(raw, bytes) else None

            first = framing.parse_message(pb.PutRequest, await read() or b"")
            put = self._api.parse_put(first, verify=True)  # any program may be writing
            timer.holder = put

            async def receive(targets: Views) -> Checksums:
                checksums = b""

                def take(message: pb.PutRequest | None, data: memoryview) -> None:
                    nonlocal targets, checksums
                    source = Cursor([data] if data else [])
                    targets = source.read_into(targets)
                    checksums += message.checksums if message else b""
                    if source or len(checksums) > CHECKSUM.itemsize * len(put.sizes):
                        raise ProtocolError("there is more data or checksums than sizes calls for")

                take(first, memoryview(first.data))
                while (raw := await read()) is not None:
                    take(*chunks.decode(pb.PutRequest, raw))
                    del raw  # or it would stay in memory while we wait for the next
                if targets:
                    raise ProtocolError(f"data is {sum(map(len, targets))} bytes short of sizes")
                return unpack("checksums", checksums, CHECKSUM, len(put.sizes) if checksums else 0)

            reply = await self._api.put(put, receive, self._caller(context))
        return reply.SerializeToString()

    async def _get(self, raw: bytes, context: Context) -> None:
        request = framing.parse_message(pb.GetRequest, raw)
        with (
            self._api.get(request, self._caller(context), verify=not request.verifies) as get,
            self._stall_timer() as timer,
        ):
            timer.holder = get
            while True:
                part = await get.next_part()
                payload = pieces(get.views(part), chunks.CHUNK_BYTES)
                opening = describe(get, part).SerializeToString()
                if 0 < part.bytes <= framing.INLINE_BYTES:
                    opening += chunks.encode(next(payload))  # protobuf merges joined messages
                timer.restart()
                await context.write(opening)
                for piece in payload:
                    async with self._chunk_permit(timer):
                        await context.write(chunks.encode(piece))
                timer.stop()
                if part.last:
                    return

    def _caller(self, context: Context) -> Caller:
        peer = unquote(context.peer()).partition(":")[2]  # as in ipv6:%5B::1%5D:50000
        if not peer:  # the call has already been cancelled
            return LOCAL
        return self._store.caller(peer.encode()[-32:], protocol.split_address(peer)[0])

    @contextlib.asynccontextmanager
    async def _chunk_permit(self, timer: StallTimer) -> AsyncIterator[None]:
        """Lets only so many chunks be in gRPC's buffers at once, to bound their memory.

        A permit lapses after a moment, so that a stalled client keeps nobody else waiting.
        """
        timer.stop()
        await self._permits.acquire()
        with contextlib.ExitStack() as permit:
            permit.callback(self._permits.release)
            permit.callback(asyncio.get_running_loop().call_later(_PERMIT_S, permit.close).cancel)
            timer.restart()
            yield
        timer.stop()

    @contextlib.contextmanager
    def _stall_timer(self) -> Iterator[StallTimer]:
        task = asyncio.current_task()
        assert task
        timers = self._grant.tenant.watchdog.timers
        timers.add(timer := StallTimer(task.cancel, self._stats, self._clock))
        try:
            yield timer
        finally:
            timers.remove(timer)
