"""The `tcp` and `shm` lanes: the contract's messages in frames, with the payload raw."""

import asyncio
import contextlib
import logging
import os
import socket
from typing import Any

import numpy as np

from kvstore import ProtocolError, framing, memory, protocol
from kvstore.arrays import Array, joined, spans, total
from kvstore.protocol import CHECKSUM, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL
from kvstore_server.api import Api
from kvstore_server.lanes.movers import Movers
from kvstore_server.lanes.pipe import Pipe
from kvstore_server.lanes.watchdog import Watchdog
from kvstore_server.reading import Part
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
_COPY_BYTES = 1 << 20  # a larger part is sent without a copy,
_LEAST_SPLICE_BYTES = 128 << 10  # unless its extents average less than this
_MAX_AWAITED_BYTES = 32 << 20  # of messages that have been announced, but have not yet arrived


class _BusyError(ProtocolError):
    """A put is refused. That is counted, and no fault of the client's."""


class FramedLanes:
    def __init__(self, api: Api, watchdog: Watchdog) -> None:
        self.api = api
        self.awaited_bytes = 0
        self.stopping = False
        self._watchdog = watchdog
        self._movers = Movers()
        self._listeners = Tasks()
        self._connections = Tasks()
        self._pipes: set[Pipe] = set()

    def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.start(self._accept(listener))

    async def stop(self) -> None:
        self.stopping = True
        await self._listeners.cancel()
        for pipe in self._pipes:
            pipe.abort()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            # An abstract socket has no file permissions, and this lane shows the whole arena.
            public = isinstance(listener.getsockname(), bytes)
            stranger = public and framing.peer_user(sock) not in (0, os.geteuid())
            pipe = Pipe(sock, self._movers)
            self._pipes.add(pipe)
            self._connections.start(self._run(pipe, stranger))

    async def _run(self, pipe: Pipe, stranger: bool) -> None:
        self._watchdog.watches.add(pipe.watch)
        try:
            if stranger:
                raise ProtocolError(
                    "the shm lane is for the node's own user, unless --socket is set"
                )
            if len(self._pipes) > MAX_CONNECTIONS:
                raise ProtocolError(f"this node has its limit of {MAX_CONNECTIONS} connections")
            with contextlib.closing(Connection(self, pipe)) as connection:
                await connection.serve()
        except ProtocolError as error:
            level = logging.DEBUG if isinstance(error, _BusyError) else logging.WARNING
            log.log(level, "closing a connection: %s", error)
            refusal = framing.frame(framing.REFUSAL, pb.Refusal(reason=str(error)))
            with contextlib.suppress(OSError):
                pipe.sock.send(refusal, socket.MSG_DONTWAIT)
        except (EOFError, OSError) as error:
            log.debug("a client went: %r", error)
        finally:
            self._watchdog.watches.remove(pipe.watch)
            self._pipes.remove(pipe)
            pipe.close()


class Connection:
    """Serves one call at a time."""

    def __init__(self, lanes: FramedLanes, pipe: Pipe) -> None:
        self._lanes, self._api, self._store = lanes, lanes.api, lanes.api.store
        self._pipe, self._watch = pipe, pipe.watch
        self._ring_fd: int | None = None  # set on the shm lane
        self._client_id = b""
        self._caller = LOCAL
        self._loans: list[Part] = []

    async def serve(self) -> None:
        await self._greet()
        while True:
            self._watch.pause()
            if not self._pipe.buffered:
                await self._pipe.fill()
            method, request = await self._request()
            self._end_loans()
            if method is protocol.GET:
                await self._get(request)
                continue
            if answer := self._api.instant.get(method):
                reply = answer(request)
            elif method is protocol.PUT:
                reply = await self._put(request)
            elif awaited := self._api.awaited.get(method):
                reply = await awaited(request, self._caller)
            else:
                raise ProtocolError(f"{method.name} must be a connection's first message")
            await self._pipe.write([memoryview(framing.frame(method.code, reply))])

    def close(self) -> None:
        if not self._lanes.stopping:  # open views outlive the node
            self._end_loans()
        if self._client_id:
            self._store.pins.forget(self._client_id)
        if self._ring_fd is not None:
            os.close(self._ring_fd)

    async def _greet(self) -> None:
        method, request = await self._request()
        if method not in (protocol.HELLO, protocol.ATTACH):
            raise ProtocolError(f"a connection must start with Hello, not {method.name}")
        reply = framing.frame(method.code, self._api.hello(request))
        if method is protocol.ATTACH:
            self._client_id = request.client_id
        local = self._pipe.sock.family == socket.AF_UNIX
        host = None if local else self._pipe.sock.getpeername()[0]
        self._caller = self._api.caller(request.client_id, host)
        if local:
            ring_bytes = framing.RING_SLOTS * framing.RING_SLOT_BYTES
            self._ring_fd = memory.create("kvstore-ring", ring_bytes)
            socket.send_fds(self._pipe.sock, [reply], [self._store.ram.fd, self._ring_fd])
        else:
            await self._pipe.write([memoryview(reply)])

    async def _request(self) -> tuple[Method, Any]:
        self._watch.expect_client()
        code, length = framing.parse_header(await self._pipe.read(framing.HEADER.size))
        if (method := protocol.METHODS.get(code)) is None:
            raise ProtocolError(f"there is no method {code}")
        self._lanes.awaited_bytes += length
        try:
            if length > 64 << 10 and self._lanes.awaited_bytes > _MAX_AWAITED_BYTES:
                raise ProtocolError("too many large requests are arriving at once")
            body = await self._pipe.read(length)
        finally:
            self._lanes.awaited_bytes -= length
        self._watch.pause()
        return method, framing.parse_message(method.request, body)

    async def _put(self, request: pb.PutRequest) -> pb.PutReply:
        put, pipe = self._api.parse_put(request), self._pipe
        count = total(put.sizes)
        received = False

        async def receive(offsets: Array) -> Array:
            nonlocal received
            views = spans(self._store.ram.memory, offsets, put.sizes)
            if self._ring_fd is not None and count > framing.INLINE_BYTES:
                await pipe.read_ring_into(views, self._ring_fd)
            else:
                await pipe.read_into(views, count)
            self._watch.expect_client()
            checksums = await pipe.read(len(put.sizes) * CHECKSUM.itemsize)
            self._watch.pause()
            received = True
            return np.frombuffer(checksums, CHECKSUM)

        reply = await self._api.put(put, receive, self._caller)
        if not received:  # closing is quicker than reading a payload only to discard it
            reason = f"no headroom; retry in {reply.retry_ms} ms" if reply.retry_ms else ""
            raise _BusyError(reason or f"no room for {count} bytes in time")
        return reply

    async def _get(self, request: pb.GetRequest) -> None:
        lending = request.borrow and self._ring_fd is not None
        reading = self._api.read(request, self._caller)
        try:
            while True:
                part = await reading.next()
                reply = self._api.describe(reading, part)
                # Until a part is acknowledged, the watchdog may end this connection and its loans
                # unseen. So an empty part comes last, to tell the client that they stand.
                if lending and part.bytes:
                    reply.last = False
                await self._send_part(reply, part, request.borrow)
                if reply.last:
                    return
                self._watch.pause()
        finally:
            reading.close()

    async def _send_part(self, reply: pb.GetReply, part: Part, borrow: bool) -> None:
        pipe, ram = self._pipe, self._store.ram
        offsets = self._store.index.ram.take(part.slots)
        if self._ring_fd is not None and part.bytes > (0 if borrow else framing.INLINE_BYTES):
            reply.offsets, reply.acknowledge = offsets.tobytes(), True
            if borrow and self._store.lend(part):
                reply.lent = True
                self._loans.append(part)
            await pipe.write([_get_frame(reply)])
        elif part.bytes > _COPY_BYTES and part.bytes >= _LEAST_SPLICE_BYTES * len(
            extents := joined(offsets, part.sizes)
        ):
            # The kernel reads these pages only as it delivers them, so they must stay held.
            reply.acknowledge = True
            await pipe.write([_get_frame(reply)])
            await pipe.write_file(ram.fd, extents)
        else:
            await pipe.write(
                [_get_frame(reply), *spans(ram.memory, offsets, part.sizes)], part.bytes
            )
        if reply.acknowledge:
            self._watch.expect_client()
            if await pipe.read(1) != framing.DONE:
                raise ProtocolError("this part must be acknowledged")

    def _end_loans(self) -> None:
        while self._loans:
            self._store.take_back(self._loans.pop())


def _get_frame(reply: pb.GetReply) -> memoryview:
    return memoryview(framing.frame(protocol.GET.code, reply))
