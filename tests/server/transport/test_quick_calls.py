"""Calls that the node answers as they arrive, without waking their connection's task."""

import asyncio

import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server.transport import polling
from tests.blocks import chain, contents
from tests.server import raw


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_replies_keep_their_order_when_one_is_too_long_to_go_at_once(start_node, connect, lane):
    node, keys = start_node(), chain(protocol.MAX_KEYS - 1)
    assert connect(node, timeout=20).put(keys, contents(len(keys), 1)).all()
    scan = framing.frame(protocol.SCAN.code, pb.ScanRequest())
    match = framing.frame(protocol.MATCH.code, pb.KeysRequest(keys=bytes(keys[:3])))
    with raw.lane_socket(node, lane) as sock:
        sock.sendall(raw.greeting())
        raw.next_frame(sock)
        with sock.makefile("rb") as stream:

            def reply(method):
                _, length = framing.parse_header(stream.read(framing.HEADER.size))
                return method.reply.FromString(stream.read(length))

            sock.sendall(scan + match + match[:5])
            assert reply(protocol.SCAN).keys == bytes(keys)
            assert reply(protocol.MATCH).count == 3
            sock.sendall(match[5:])
            assert reply(protocol.MATCH).count == 3


def test_the_loop_stays_awake_only_for_a_moment(monkeypatch):
    turns = []
    monkeypatch.setattr(polling.os, "sched_yield", lambda: turns.append(1))
    monkeypatch.setattr(polling, "monotonic", lambda: 1 + len(turns) * polling.QUICK_S / 2.5)

    async def run():
        poller = polling.Poller()
        poller.stay_awake()
        poller.stay_awake()
        for _ in range(10):
            await asyncio.sleep(0)

    asyncio.run(run())
    assert len(turns) == 3
