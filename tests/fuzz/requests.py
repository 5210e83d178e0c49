"""Whatever a client sends on the `tcp` or `shm` lane, the node answers or refuses, and lets go."""

import asyncio
import atexit
import contextlib
import functools
import socket
import time

import numpy as np

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server.api import Api
from kvstore_server.monitoring import lane_stats
from kvstore_server.transport.access import Authenticator, Tenant
from kvstore_server.transport.framed_server import FramedServer
from tests.blocks import where
from tests.fuzz.choices import KEYS, SIZES, Choices
from tests.server.flash.blocks import blocks
from tests.server.flash.direct import Direct

_METHODS = list(protocol.METHODS.values())
_MOST_WAIT_MS = 20  # a request may ask the node to wait, which is no fault


def _script(choices):
    hello = pb.HelloRequest(protocol=protocol.VERSION, client_id=b"fuzz")
    parts = [framing.frame(protocol.ATTACH.code, hello)]
    for _ in range(1 + choices.below(6)):
        method, count = choices.pick(_METHODS), choices.below(len(KEYS) + 1)
        request = choices.message(method.request, count)
        if hasattr(request, "timeout_ms"):
            request.timeout_ms = _MOST_WAIT_MS
        if method is protocol.PUT:
            request.in_place &= choices.rarely()  # which ends the script; see `parsers.extents`
        parts.append(framing.frame(method.code, request))
        if method is protocol.PUT:
            parts.append(bytes(sum(SIZES[:count])) + choices.take(8 * count))
        elif method is protocol.GET:
            parts.append(framing.DONE * choices.below(3))
    return b"".join(map(choices.spoil, parts))


@functools.cache
class _Node:
    """One serves all inputs, as starting it would take most of the time."""

    def __init__(self):
        self.direct = Direct(ram="1MiB", max_blocks=len(KEYS) - 1).start()
        self.faults = []
        self._authenticator = Authenticator(None, owner_only=True)
        self.listeners = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)]
        self.listeners[1].bind("")
        self.listeners[1].listen()
        self.direct.call(self._open)
        atexit.register(self._close)

    async def talk(self, listener, script):
        loop = asyncio.get_running_loop()

        async def send():
            with contextlib.suppress(OSError):
                await loop.sock_sendall(client, script)
                client.shutdown(socket.SHUT_WR)

        with socket.socket(listener.family) as client:
            client.connect(listener.getsockname())
            client.setblocking(False)
            async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
                tasks.create_task(send())
                with contextlib.suppress(ConnectionError):
                    while await loop.sock_recv(client, 1 << 20):
                        pass
                while self._authenticator.tenants[""].connections:
                    await asyncio.sleep(0)
        self.direct.store.tick()

    def _open(self):
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: self.faults.append(fault))
        api = Api(self.direct.store, pb.HelloReply(protocol=protocol.VERSION))
        self._authenticator.open({"": Tenant(self.direct.store, api)})
        self._server = FramedServer(
            self._authenticator, None, lane_stats.for_each_lane(), time.monotonic
        )
        for listener in self.listeners:
            self._server.serve(listener)

    def _close(self):
        self.direct.run(self._server.stop())
        self.direct.close()
        for listener in self.listeners:
            listener.close()


def run(data):
    choices, node = Choices(data), _Node()
    node.direct.put(KEYS[:5], blocks(KEYS[:5], SIZES[:5]), timeout=0.01)
    node.direct.run(node.talk(choices.pick(node.listeners), _script(choices)))
    while node.faults:
        fault = node.faults.pop()
        raise fault.get("exception") or AssertionError(fault["message"])
    stats, index = node.direct.store.stats(), node.direct.index
    assert stats.lent_bytes == 0
    assert index.size[np.flatnonzero(index.holds)].sum() <= stats.pinned_bytes
    node.direct.states.remove(where(index))
