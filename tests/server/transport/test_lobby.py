"""Connections and calls without a token, on a node that has fewer descriptors than they want."""

import contextlib
import select
import socket
import sys
import time
from collections import Counter

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.local import LocalNode
from kvstore_server.host.lobby import Lobby
from kvstore_server.host.peers import Peer
from tests.blocks import chain, eventually, figures
from tests.scraping import MetricsPort
from tests.server.raw import greeting, hello, lane_socket, next_frame

DESCRIPTORS, CALLS = 256, 16
SMALL = f"""
import resource
from kvstore_server import main
from kvstore_server.transport import limits
resource.setrlimit(resource.RLIMIT_NOFILE, ({DESCRIPTORS}, {DESCRIPTORS}))
limits.GRPC_CALLS, limits.GREETING_S = {CALLS}, 600
main.main()
"""
HALF_A_HANDSHAKE = b"\x16\x03\x01\x02\x00\x01"


class Small(LocalNode):
    command = sys.executable, "-c", SMALL


@pytest.fixture(scope="module")
def node(secrets):
    metrics = MetricsPort()
    with Small("--ram=16MiB", *secrets.tenants, *secrets.tls, metrics.flag) as node:
        node.metrics = metrics
        yield node


@pytest.fixture
def join(node, connect, secrets):
    return lambda lane: connect(node, lane=lane, token=secrets.a, tls=secrets.ca, timeout=30)


@pytest.fixture
def open_channel(node, secrets):
    """Each has a connection of its own."""
    credentials = grpc.ssl_channel_credentials(secrets.ca.read_bytes())
    options = [("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(grpc.secure_channel(node.address, credentials, options))


def count_open(sockets):
    poll = select.poll()
    for sock in sockets:
        poll.register(sock, select.POLLRDHUP)
    return len(sockets) - len(poll.poll(0))


@pytest.mark.parametrize(("port", "kept"), [("grpc", 32), ("tcp", 16), ("metrics", 16)])
def test_idle_connections_keep_nobody_out_and_push_nobody_out(node, join, secrets, port, kept):
    address = {
        "grpc": protocol.split_address(node.address),
        "tcp": ("127.0.0.1", hello(node, secrets.a, secrets.ca).tcp_port),
        "metrics": protocol.split_address(node.metrics.address),
    }[port]
    earlier = [join(lane) for lane in ("grpc", "tcp")]
    eventually(lambda: not figures(earlier[0])["pinned_bytes"])
    for number, client in enumerate(earlier):
        assert client.put(keys := chain(1, (port, number)), [b"x"]).all()
        assert client.pin(keys, 600).all()
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(DESCRIPTORS + 50):
            idle.append(sock := stack.enter_context(socket.create_connection(address, 20)))
            with contextlib.suppress(ConnectionError):
                sock.send(b"GET /" if port == "metrics" else HALF_A_HANDSHAKE)
        eventually(lambda: count_open(idle) <= kept)
        for lane in "grpc", "tcp", "shm":
            assert join(lane).get(keys) == [b"x"]
        assert node.metrics.get("/readyz")[0] == 200
    assert figures(earlier[0])["pinned_bytes"] == 2  # they would have ended with their connections


def test_connections_that_grpc_accepts_late_make_way_too(node):
    process, address = psutil.Process(node.process.pid), protocol.split_address(node.address)
    with contextlib.ExitStack() as stack:
        process.rlimit(psutil.RLIMIT_NOFILE, (3, DESCRIPTORS))
        try:
            idle = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(60)]
            time.sleep(0.3)  # for the scan that their signals set off, which finds none of them
        finally:
            process.rlimit(psutil.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        eventually(lambda: count_open(idle) <= 32)


def test_health_watchers_keep_nobody_out(node, join, open_channel):
    watches = []
    for _ in range(12):
        health = HealthStub(open_channel())
        for _ in range(3):
            watches.append(health.Watch(HealthCheckRequest()))
            assert next(watches[-1]).status == HealthCheckResponse.SERVING
    eventually(lambda: sum(not watch.done() for watch in watches) <= CALLS // 4)
    assert join("grpc").put(chain(1, "watched"), [b"x"]).all()


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=60))
def test_the_oldest_of_the_peer_with_most_makes_way(arrivals):
    lobby, inside = Lobby(), {}
    for number, (user, leaves) in enumerate(arrivals):
        lobby.add(number, Peer(user=user))
        inside[number] = user
        if leaves:
            lobby.discard(number)
            del inside[number]
        for out in lobby.trim(5):
            counts = Counter(inside.values())
            assert counts[inside[out]] == max(counts.values()) and len(inside) == 6
            assert out == min(other for other in inside if inside[other] == inside[out])
            del inside[out]
        assert len(inside) <= 5


def test_the_lanes_leave_descriptors_for_the_node_and_for_other_tenants(connect, secrets):
    with Small("--ram=16MiB", *secrets.tenants) as node, contextlib.ExitStack() as stack:
        address, replies = stack.enter_context(lane_socket(node, token=secrets.a)).getpeername(), []
        for _ in range(22):
            sock = stack.enter_context(socket.create_connection(address, 20))
            sock.sendall(greeting(secrets.a, protocol.ATTACH))
            replies.append(next_frame(sock))
        assert [type(reply) for reply in replies] == [pb.HelloReply] * 21 + [pb.Refusal]
        assert "raise ulimit -n" in replies[-1].reason
        assert connect(node, lane="shm", token=secrets.b, timeout=20).put(chain(1), [b"x"]).all()
