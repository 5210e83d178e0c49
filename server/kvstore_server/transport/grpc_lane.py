"""The gRPC lane: the whole API for any language."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import unquote

import grpc
import numpy as np

from kvstore import ProtocolError, checksums, protocol
from kvstore.arrays import Array, spans
from kvstore.protocol import CHECKSUM, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor, pieces
from kvstore.wire import chunks, framing
from kvstore_server.admission.control import LOCAL, Caller
from kvstore_server.holds.reading import Part
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport.access import Grant
from kvstore_server.transport.watchdog import Watch

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[bytes, bytes]
Handler = Callable[[Any, Context], Awaitable[bytes | None]]

_CHUNKS_IN_FLIGHT = 12
_TURN_S = 0.1
_REVOKED_WITHIN_S = 1.0
_HASH_ON_LOOP_BYTES = 1 << 20


class Service:
    """What one token's calls do. Handlers take and give serialised messages, so that a malformed
    one gets a clear error.
    """

    def __init__(self, grant: Grant, stats: LaneStats) -> None:
        self._grant, self._stats = grant, stats
        self._api, self._store = grant.tenant.api, grant.tenant.api.store
        self._turns = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        self.handlers: dict[Method, Handler] = {
            **{method: self._instant(method) for method in grant.instant},
            **{method: self._awaited(method) for method in self._api.awaited},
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
            reply = await self._api.awaited[method](request, self._caller(context))
            return bytes(reply.SerializeToString())

        return answer

    async def _attach(self, raw: bytes, context: Context) -> None:
        request = framing.parse_message(pb.HelloRequest, raw)
        reply = self._api.hello(request)
        try:
            await context.write(reply.SerializeToString())
            with self._stats.connection():
                while not self._grant.revoked:  # or until the call is cancelled
                    await asyncio.sleep(_REVOKED_WITHIN_S)
        finally:
            if request.client_id:
                self._store.pins.forget(request.client_id)

    async def _put(self, _: object, context: Context) -> bytes:
        with self._watched() as watch:

            async def read() -> bytes | None:
                # gRPC's own iterator would keep each waiting stream's last chunk alive.
                async with self._turn(watch):
                    raw = await context.read()
                return raw if isinstance(raw, bytes) else None

            first = framing.parse_message(pb.PutRequest, await read() or b"")
            put = self._api.parse_put(first)

            async def receive(offsets: Array) -> Array:
                targets, claimed = spans(self._store.ram.memory, offsets, put.sizes), b""

                def take(message: pb.PutRequest | None, data: memoryview) -> None:
                    nonlocal targets, claimed
                    source = Cursor([data] if data else [])
                    targets = source.read_into(targets)
                    claimed += message.checksums if message else b""
                    if source or len(claimed) > CHECKSUM.itemsize * len(put.sizes):
                        raise ProtocolError("there is more data or checksums than sizes calls for")

                take(first, memoryview(first.data))
                while (raw := await read()) is not None:
                    take(*chunks.decode(pb.PutRequest, raw))
                    del raw
                if targets:
                    raise ProtocolError(f"data is {sum(map(len, targets))} bytes short of sizes")
                actual = await self._checksums(put.keys.digests, offsets, put.sizes)
                if (
                    claimed
                    and (unpack("checksums", claimed, CHECKSUM, len(actual)) != actual).any()
                ):
                    raise ProtocolError("a block does not match its checksum")
                return actual

            reply = await self._api.put(put, receive, self._caller(context))
        return reply.SerializeToString()

    async def _get(self, raw: bytes, context: Context) -> None:
        request = framing.parse_message(pb.GetRequest, raw)
        reading = self._api.read(request, self._caller(context))
        with contextlib.closing(reading), self._watched() as watch:
            while True:
                part = await reading.next()
                if not request.verifies:
                    part = await self._verified(part)
                reply = self._api.describe(reading, part)
                offsets = self._store.index.ram[part.slots]
                payload = pieces(
                    spans(self._store.ram.memory, offsets, part.sizes), chunks.CHUNK_BYTES
                )
                opening = reply.SerializeToString()
                if 0 < part.bytes <= framing.INLINE_BYTES:
                    opening += chunks.encode(next(payload))  # protobuf merges joined messages
                watch.expect_client()
                await context.write(opening)
                for piece in payload:
                    async with self._turn(watch):
                        await context.write(chunks.encode(piece))
                watch.pause()
                if reading.done:
                    return

    async def _verified(self, part: Part) -> Part:
        """Drops damaged blocks. On this lane the reader may be a program that checks nothing."""
        index = self._store.index
        digests = index.digests(part.slots)
        good = index.alive(part.slots)
        actual = await self._checksums(digests, index.ram[part.slots], part.sizes)
        damaged = good & (actual != index.checksum[part.slots])
        if damaged.any():
            log.warning("dropping %d blocks that fail their checksums", damaged.sum())
            self._store.delete(digests[damaged & index.alive(part.slots)], corrupt=True)
        good &= ~damaged
        sizes = part.sizes[good]
        return Part(part.positions[good], part.slots[good], sizes, int(sizes.sum()))

    async def _checksums(self, digests: Array, offsets: Array, sizes: Array) -> Array:
        memory = self._store.ram.memory
        blocks = (memory[a:b] for a, b in np.stack((offsets, offsets + sizes), 1).tolist())
        if sizes.sum() <= _HASH_ON_LOOP_BYTES:
            return checksums.bind(checksums.hash_each(blocks), digests)
        return checksums.bind(await asyncio.to_thread(checksums.hash_each, blocks), digests)

    def _caller(self, context: Context) -> Caller:
        peer = unquote(context.peer()).partition(":")[2]  # as in ipv6:%5B::1%5D:50000
        if not peer:  # the call has already been cancelled
            return LOCAL
        return self._api.caller(peer.encode()[-32:], protocol.split_address(peer)[0])

    @contextlib.asynccontextmanager
    async def _turn(self, watch: Watch) -> AsyncIterator[None]:
        """Bounds the memory in chunks. A turn lapses, so that a stalled client blocks nobody."""
        watch.pause()
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_TURN_S, turn.close).cancel)
            watch.expect_client()
            yield
        watch.pause()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[Watch]:
        task = asyncio.current_task()
        assert task
        watches = self._grant.tenant.watchdog.watches
        watches.add(watch := Watch(task.cancel, self._stats))
        try:
            yield watch
        finally:
            watches.remove(watch)
