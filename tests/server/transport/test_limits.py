"""The stated limits, on a node where they are small."""

import contextlib
import socket
import sys
import time

import grpc
import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_client.local import LocalNode
from tests.blocks import KIB, chain, contents, eventually, figures, holds
from tests.server.raw import bearer, greeting, lane_socket, next_frame, rpc

STRICT = """
from kvstore.wire import framing
from kvstore_server import main
from kvstore_server.transport import limits
framing.IDLE_S, limits.GREETING_S = 1.0, 2.0
limits.CONNECTIONS, limits.GRPC_CALLS, limits.UNGREETED_CONNECTIONS = 16, 8, 8
main.main()
"""


class Strict(LocalNode):
    command = sys.executable, "-c", STRICT


@pytest.fixture
def node(secrets):
    with Strict("--ram=16MiB", *secrets.tenants) as node:
        yield node


@pytest.fixture
def enter(node, secrets):
    with contextlib.ExitStack() as stack:

        def enter(first=b""):
            sock = stack.enter_context(lane_socket(node, token=secrets.a))
            sock.sendall(first)
            return sock

        yield enter


def test_one_tenant_cannot_take_all_connections_or_calls(node, enter, connect, secrets):
    replies = [next_frame(enter(greeting(secrets.a, protocol.ATTACH))) for _ in range(9)]
    assert [type(reply) for reply in replies] == [pb.HelloReply] * 8 + [pb.Refusal]
    assert replies[-1].reason == "the limit of 8 connections has been reached"

    with grpc.insecure_channel(node.address) as channel:
        attach = rpc(channel, protocol.ATTACH, "unary_stream")
        request, calls = pb.HelloRequest(protocol=protocol.VERSION), []
        with pytest.raises(grpc.RpcError, match="limit of 4 calls") as error:
            for _ in range(5):
                calls.append(attach(request, metadata=bearer(secrets.a)))
                next(calls[-1])
        assert (error.value.code().name, len(calls)) == ("RESOURCE_EXHAUSTED", 5)
        for lane in "tcp", "grpc":
            assert connect(node, lane=lane, token=secrets.b).put(chain(1, lane), [b"x"]).all()


def test_a_client_at_the_limit_misses_but_keeps_its_pins(node, enter, connect, secrets):
    client, keys = connect(node, token=secrets.a), chain(2)
    assert client.put(keys, contents(2, KIB)).all()
    assert client.pin(keys, 600).all()
    with client.view(keys):
        while isinstance(next_frame(enter(greeting(secrets.a, protocol.ATTACH))), pb.HelloReply):
            pass
        assert client.match(keys) == 0
    assert figures(connect(node, lane="grpc", token=secrets.a))["pinned_bytes"] == 2 * KIB


def test_silent_connections_make_way_and_are_closed(node, enter, connect, secrets):
    address = enter().getpeername()
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(9)]
        assert "too many connections have sent no Hello" in next_frame(silent[0]).reason
        assert connect(node, lane="tcp", token=secrets.a).put(chain(1), [b"x"]).all()
        assert next_frame(silent[-1]).reason == "no Hello came within 2 s"
    huge = framing.HEADER.pack(framing.MAGIC, protocol.HELLO.code, 100_000)
    assert "the limit is 4096" in next_frame(enter(huge)).reason


def test_idle_connections_close_but_pins_and_views_stay(node, enter, connect, secrets, monkeypatch):
    monkeypatch.setattr(framing, "IDLE_S", 1.0)
    client, keys, blocks = connect(node, token=secrets.a), chain(2), contents(2, 64 * KIB)
    assert client.put(keys, blocks).all()
    with client.view(keys):
        assert client.pin(keys, 600).all()
        next_frame(idle := enter(greeting(secrets.a)))
        assert next_frame(idle).reason == "this connection was idle for 1 s"
        time.sleep(0.1)
        assert holds(client, keys, blocks).all()
        stats = figures(client)
    assert (stats["pinned_bytes"], stats["lent_bytes"]) == (blocks.nbytes, blocks.nbytes)
    assert stats["client"] == {}
    eventually(lambda: not figures(client)["lent_bytes"])
