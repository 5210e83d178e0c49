"""The `tcp` and `shm` lanes: the contract's messages in frames, with the payload raw."""

import os
import socket
from typing import Any

import numpy as np

from kvstore import ProtocolError, memory, protocol
from kvstore.arrays import Checksums, total
from kvstore.checksums import bind
from kvstore.protocol import CHECKSUM, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore.wire import framing
from kvstore_server.admission.control import LOCAL
from kvstore_server.store import ArenaFile, GetPart, Loan
from kvstore_server.transport import limits
from kvstore_server.transport.access import Grant, TurnedAwayError
from kvstore_server.transport.client_socket import ClientSocket
from kvstore_server.transport.polling import QUICK_S, Poller
from kvstore_server.transport.service import Get, describe
from kvstore_server.waiting import Clock

_METHODS = frozenset(protocol.METHODS.values())


class BusyError(ProtocolError):
    """A large put is refused, and its connection must close. The client has done no wrong."""


class FramedService:
    """Serves one connection whose token has been accepted, a call at a time."""

    def __init__(self, client: ClientSocket, grant: Grant, poller: Poller, clock: Clock) -> None:
        self.grant = grant
        self.attached = False  # its pins end with this connection, so it is never closed as idle
        self.idle_since: float | None = None  # None during a call, or while it has a view open
        self._tenant, self._api, self._store = grant.tenant, grant.tenant.api, grant.tenant.store
        self._client, self._timer = client, client.timer
        self._poller, self._clock = poller, clock
        self._method = protocol.HELLO  # of the last call
        self._began = self._ended = clock()
        self._unsent: Views = []  # of its reply
        self._ring_fd: int | None = None  # set on the shm lane
        self._client_id = b""
        self._caller = LOCAL
        self._mapped: ArenaFile | None = None  # the file that the client reads offsets in
        self._loans: list[tuple[Loan, GetPart]] = []  # they last until the next request
        self._tenant.connections += 1
        self._tenant.watchdog.timers.add(self._timer)

    @property
    def is_outdated(self) -> bool:
        """Whether it gets copies, though a new connection could read in the arena."""
        return bool(self._mapped and self._mapped is not self._store.arena_file)

    async def serve(self, greeting: Method, hello: pb.HelloRequest) -> None:
        await self._greet(greeting, hello)
        client = self._client
        while True:
            self._rest()
            while not (client.buffered or self._unsent):
                await client.fill(self._answer_at_once)
            if not self._unsent:
                self.idle_since = None
                method, body = client.take_frame(_METHODS) or await self._read_frame()
                await self._answer(method, self._begin_call(method, body))
            if self._unsent:
                unsent, self._unsent = self._unsent, []
                await client.write(unsent)
            self._end_call()

    def abandon_loans(self) -> None:
        """Call when the node stops. A view outlives the node, so its blocks must stay held."""
        self._loans = []

    def close(self) -> None:
        self._tenant.connections -= 1
        self._tenant.watchdog.timers.remove(self._timer)
        self._end_loans()
        if self._client_id:
            self._store.unpin_all(self._client_id)
        if self._ring_fd is not None:
            os.close(self._ring_fd)

    async def _greet(self, method: Method, request: pb.HelloRequest) -> None:
        client = self._client
        reply = self._api.hello(request)
        if method is protocol.ATTACH:
            self.attached, self._client_id = True, request.client_id
        host = None if client.local else client.sock.getpeername()[0]
        self._caller = self._store.caller(request.client_id, host)
        if client.local and (file := self._store.arena_file):
            ring_bytes = framing.RING_SLOTS * framing.RING_SLOT_BYTES
            self._ring_fd = memory.create("kvstore-ring", ring_bytes)
            self.grant.arena_file = file
            self._mapped = file if file.is_first or request.remaps else None
            frame = framing.frame(method.code, reply)
            socket.send_fds(client.sock, [frame], [file.client_fd, self._ring_fd])
        else:
            await client.answer_hello(method, request, reply)

    def _answer_at_once(self) -> bool:
        """Serves a whole call without waking the task, if it needs no waiting."""
        instant = self.grant.instant
        if not (frame := self._client.take_frame(instant)):
            return False
        self._reply(instant[frame[0]](self._begin_call(*frame)))
        if self._unsent:
            return False
        self._end_call()
        self._rest()
        return True

    async def _answer(self, method: Method, request: Any) -> None:
        if method is protocol.GET:
            await self._get(request)
        elif method is protocol.PUT:
            self._reply(await self._put(request))
        elif answer := self.grant.instant.get(method):
            self._reply(answer(request))
        elif awaited := self.grant.awaited.get(method):
            self._reply(await awaited(request, self._caller))
        else:
            raise ProtocolError(f"{method.name} must be a connection's first message")

    def _begin_call(self, method: Method, body: bytes) -> Any:
        """Returns the request."""
        request = framing.parse_message(method.request, body)
        self._method, self._began, self.idle_since = method, self._clock(), None
        self._end_loans()
        self.grant.allow(method)
        return request

    def _reply(self, reply: Any) -> None:
        self._unsent = self._client.send_now(framing.frame(self._method.code, reply))

    def _end_call(self) -> None:
        if self._began - self._ended < QUICK_S:
            self._poller.stay_awake()
        self._ended = self._clock()
        self._client.stats.calls[self._method].add(self._ended - self._began)

    def _rest(self) -> None:
        self._timer.stop()
        self._timer.holder = None
        self.idle_since = None if self._loans else self._ended

    async def _read_frame(self) -> tuple[Method, bytes]:
        self._timer.restart()
        method, length = await self._client.read_header()
        self._tenant.awaited_bytes += length
        try:
            if length > 64 << 10 and self._tenant.awaited_bytes > limits.AWAITED_BYTES:
                raise TurnedAwayError("limit", "too many large requests are arriving at once")
            body = await self._client.read(length)
        finally:
            self._tenant.awaited_bytes -= length
        self._timer.stop()
        return method, body

    async def _put(self, request: pb.PutRequest) -> pb.PutReply:
        if not request.in_place and (
            reply := await self._api.put_small(request, self._read_payload, self._caller)
        ):
            return reply
        put, client = self._api.parse_put(request), self._client
        count = total(put.sizes)
        if request.in_place and (self._ring_fd is None or count <= framing.INLINE_BYTES):
            raise ProtocolError("only a put of over 32 KiB on the shm lane can be in place")
        received = False

        async def receive(views: Views) -> Checksums:
            nonlocal received
            if request.in_place:
                checksums = bind(await client.read_in_place(views, put.sizes), put.keys.digests)
            else:
                if self._ring_fd is not None and count > framing.INLINE_BYTES:
                    await client.read_ring_into(views, self._ring_fd)
                else:
                    await client.read_into(views, count)
                self._timer.restart()
                sent = await client.read(len(put.sizes) * CHECKSUM.itemsize)
                checksums = np.frombuffer(sent, CHECKSUM)
            self._timer.stop()
            received = True
            return checksums

        self._timer.holder = put
        reply = await self._api.put(put, receive, self._caller)
        self._timer.holder = None
        if not received and count <= framing.INLINE_BYTES:  # skip the payload
            self._timer.restart()
            await client.read(count + len(put.sizes) * CHECKSUM.itemsize)
        elif not received:  # closing is quicker than reading a payload only to discard it
            reason = f"no headroom; retry in {reply.retry_ms} ms" if reply.retry_ms else ""
            raise BusyError(reason or f"no room for {count} bytes in time")
        return reply

    async def _read_payload(self, count: int) -> bytes:
        self._timer.restart()
        payload = await self._client.read(count)
        self._timer.stop()
        return payload

    async def _get(self, request: pb.GetRequest) -> None:
        lending = request.borrow and self._ring_fd is not None
        with self._api.get(request, self._caller) as get:
            self._timer.holder = get
            while True:
                part = await get.next_part()
                reply = describe(get, part)
                # Until the client acknowledges a part, the watchdog may end this connection and
                # its loans without the client knowing. An empty last part tells it that they stand.
                if lending and part.bytes:
                    reply.last = False
                await self._send_part(reply, get, part, request.borrow)
                if reply.last:
                    return
                self._timer.stop()

    async def _send_part(self, reply: pb.GetReply, get: Get, part: GetPart, borrow: bool) -> None:
        client, file = self._client, self._mapped
        in_place = file is self._store.arena_file and not (file and file.retired)
        if not (file and in_place) or part.bytes <= (0 if borrow else framing.INLINE_BYTES):
            await client.write([_get_frame(reply), *get.views(part)], get.bytes)
            return
        # The client reads the blocks in its map of the file, so they must stay until it has them.
        reply.offsets = part.offsets.tobytes()
        if borrow and (loan := get.lend(part)):
            reply.lent = True
            self._loans.append((loan, part))
        reply.acknowledge = reply.report_progress = True
        file.begin_read(part.offsets, part.sizes)
        try:
            await client.write([_get_frame(reply)])
            self._timer.restart()
            while (answer := await client.read(1)) == framing.WORKING:
                pass
            if answer != framing.DONE:
                raise ProtocolError("this part must be acknowledged")
        finally:
            if not reply.lent:
                file.end_read(part.offsets)

    def _end_loans(self) -> None:
        while self._loans:
            loan, part = self._loans.pop()
            assert self._mapped
            self._mapped.end_read(part.offsets)
            loan.release()


def _get_frame(reply: pb.GetReply) -> memoryview:
    return memoryview(framing.frame(protocol.GET.code, reply))
