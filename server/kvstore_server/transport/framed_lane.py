"""The `tcp` and `shm` lanes: the contract's messages in frames, with the payload raw."""

import os
import socket
from time import monotonic
from typing import Any

import numpy as np

from kvstore import ProtocolError, memory, protocol
from kvstore.arrays import Array, joined, spans, total
from kvstore.protocol import CHECKSUM, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server.admission.control import LOCAL
from kvstore_server.holds.reading import Part
from kvstore_server.transport import limits
from kvstore_server.transport.access import Grant, TurnedAwayError
from kvstore_server.transport.pipe import Pipe

_COPY_BYTES = 1 << 20  # a larger part is sent without a copy,
_LEAST_SPLICE_BYTES = 128 << 10  # unless its extents average less than this


class BusyError(ProtocolError):
    """A put is refused. That is counted, and no fault of the client's."""


class Connection:
    """Serves one call at a time, for a client that has been admitted."""

    def __init__(self, pipe: Pipe, grant: Grant) -> None:
        self.grant = grant
        self.attached = False
        self.idle_since: float | None = None  # None during a call, or while it has a view open
        self._tenant, self._api, self._store = (
            grant.tenant,
            grant.tenant.api,
            grant.tenant.api.store,
        )
        self._pipe, self._watch = pipe, pipe.watch
        self._ring_fd: int | None = None  # set on the shm lane
        self._client_id = b""
        self._caller = LOCAL
        self._loans: list[Part] = []
        self._tenant.connections += 1
        self._tenant.watchdog.watches.add(self._watch)

    async def serve(self, greeting: Method, hello: pb.HelloRequest) -> None:
        await self._greet(greeting, hello)
        pipe, ended = self._pipe, monotonic()
        while True:
            self._watch.pause()
            self.idle_since = None if self._loans else ended
            while not pipe.buffered:
                await pipe.fill()
            self.idle_since = None
            method, request = await self._request()
            began = monotonic()
            self._end_loans()
            self.grant.allow(method)
            if method is protocol.GET:
                await self._get(request)
            else:
                if answer := self.grant.instant.get(method):
                    reply = answer(request)
                elif method is protocol.PUT:
                    reply = await self._put(request)
                elif awaited := self._api.awaited.get(method):
                    reply = await awaited(request, self._caller)
                else:
                    raise ProtocolError(f"{method.name} must be a connection's first message")
                await pipe.write([memoryview(framing.frame(method.code, reply))])
            pipe.stats.calls[method].add((ended := monotonic()) - began)

    def leave_loans(self) -> None:
        """Open views outlive the node, so their blocks must stay as they are while it stops."""
        self._loans = []

    def close(self) -> None:
        self._tenant.connections -= 1
        self._tenant.watchdog.watches.remove(self._watch)
        self._end_loans()
        if self._client_id:
            self._store.pins.forget(self._client_id)
        if self._ring_fd is not None:
            os.close(self._ring_fd)

    async def _greet(self, method: Method, request: pb.HelloRequest) -> None:
        pipe = self._pipe
        reply = framing.frame(method.code, self._api.hello(request))
        if method is protocol.ATTACH:
            self.attached, self._client_id = True, request.client_id
        host = None if pipe.local else pipe.sock.getpeername()[0]
        self._caller = self._api.caller(request.client_id, host)
        if pipe.local:
            ring_bytes = framing.RING_SLOTS * framing.RING_SLOT_BYTES
            self._ring_fd = memory.create("kvstore-ring", ring_bytes)
            socket.send_fds(pipe.sock, [reply], [self._store.ram.fd, self._ring_fd])
        else:
            await pipe.write([memoryview(reply)])

    async def _request(self) -> tuple[Method, Any]:
        self._watch.expect_client()
        method, length = await self._pipe.read_header()
        self._tenant.awaited_bytes += length
        try:
            if length > 64 << 10 and self._tenant.awaited_bytes > limits.AWAITED_BYTES:
                raise TurnedAwayError("limit", "too many large requests are arriving at once")
            body = await self._pipe.read(length)
        finally:
            self._tenant.awaited_bytes -= length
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
        if not received and count <= framing.INLINE_BYTES:
            self._watch.expect_client()
            await pipe.read(count + len(put.sizes) * CHECKSUM.itemsize)
        elif not received:  # closing is quicker than reading a payload only to discard it
            reason = f"no headroom; retry in {reply.retry_ms} ms" if reply.retry_ms else ""
            raise BusyError(reason or f"no room for {count} bytes in time")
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
        elif (
            part.bytes > _COPY_BYTES
            and not pipe.encrypted
            and part.bytes >= _LEAST_SPLICE_BYTES * len(extents := joined(offsets, part.sizes))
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
