"""Whatever a node answers, a client's call gives the right bytes or a miss, and does not raise."""

import contextlib
import socket
import threading
from unittest import mock

import numpy as np

from kvstore import AccessError, checksums, protocol
from kvstore.arrays import starts_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_client import Client
from kvstore_client.node.lanes.framed import FramedConnection
from kvstore_client.node.session import Session
from tests.fuzz.choices import KEYS, SIZES, Choices
from tests.server.flash.blocks import blocks

_BLOCKS = blocks(KEYS, SIZES)
_ARENA = memoryview(b"".join(_BLOCKS))
_CHECKSUMS = checksums.bind(checksums.hash_each(_BLOCKS), KEYS.digests)
_MOST_REPLIES = 12


class _Node:
    """Stands in for a lane, so nothing is dialled. Its connections parse made-up replies."""

    name = "shm"

    def __init__(self, choices, count):
        self.arena = choices.pick([None, _ARENA])
        self.choices, self.count = choices, count
        self.replies_left = _MOST_REPLIES
        self._closed = threading.Event()
        self.wait_until_closed, self.close = lambda _: self._closed.wait(), self._closed.set

    def connect(self, _):
        ours, theirs = socket.socketpair()
        theirs.close()  # so a reply that is cut short ends at once
        connection = FramedConnection(ours)
        connection.arena = self.arena
        connection._send = lambda *_: None
        connection.sock = mock.Mock(wraps=ours, send=lambda *_: 1)
        receive_frame = connection.receive_frame

        def answer(method, deadline):
            connection._buffer += self._reply(method)
            return receive_frame(method, deadline)

        connection.receive_frame = answer
        return connection

    def _reply(self, method):
        choices, count, self.replies_left = self.choices, self.count, self.replies_left - 1
        if self.replies_left < 0:
            return b""
        if choices.rarely():
            return framing.frame(framing.REFUSAL, choices.message(pb.Refusal, count))
        reply, payload = choices.message(method.reply, count), b""
        if hasattr(reply, "mask") and not choices.rarely():
            reply.mask = bytes(choices.below(2) for _ in range(count))
        if method is protocol.GET:
            if not choices.rarely():
                reply.checksums = _CHECKSUMS[:count].tobytes()
            if not choices.rarely():
                reply.offsets = starts_of(np.array(SIZES[:count])).tobytes() if self.arena else b""
            payload = b"" if reply.offsets else b"".join(_BLOCKS[:count])
        return choices.spoil(framing.frame(method.code, reply) + payload)


def _assert_right(found):
    assert all(got is None or got == block for got, block in zip(found, _BLOCKS, strict=False))


def _get(client, keys):
    _assert_right(client.get(keys))


def _get_into(client, keys):
    out = [bytearray(size) for size in SIZES[: len(keys)]]
    hit = client.get_into(keys, out)
    _assert_right([got if held else None for got, held in zip(out, hit, strict=True)])


def _view(client, keys):
    with client.view(keys) as found:
        _assert_right(found)


def _match(client, keys):
    assert 0 <= client.match(keys) <= len(keys)


def _estimate(client, keys):
    assert client.estimate(keys) >= 0


def _masks(client, keys):
    for mask in client.put(keys, _BLOCKS[: len(keys)]), client.contains(keys), client.pin(keys, 1):
        assert mask.shape == (len(keys),)
        assert set(mask.tobytes()) <= {0, 1}


def _others(client, keys):
    client.delete(keys)
    client.flush(1)
    client.stats()


_CALLS = _get, _get_into, _view, _match, _estimate, _masks, _others


def run(data):
    choices = Choices(data)
    call, keys = choices.pick(_CALLS), KEYS[: 1 + choices.below(len(KEYS))]
    target = choices.pick(["a.invalid:1", "a.invalid:1,b.invalid:1"])

    def attach(session, *_):
        session.hello = pb.HelloReply(put_bytes=1 << 20, max_block_bytes=1 << 20, weight=1)
        if choices.below(2):
            session.hello = choices.message(pb.HelloReply, 1)
        return _Node(choices, len(keys))

    faults = []
    with (
        mock.patch.object(threading, "excepthook", faults.append),
        mock.patch.object(Session, "_attach", attach),
        Client(target, timeout=0.03, token="", tls=False) as client,
        contextlib.suppress(AccessError),
    ):
        call(client, keys)
    for fault in faults:
        raise fault.exc_value
