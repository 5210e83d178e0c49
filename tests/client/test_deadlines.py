"""Whatever holds a call up, it ends by its deadline."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import AsyncClient, Client
from tests.blocks import KIB, MIB, chain, contents, figures
from tests.client.cluster.nodes import sees, target
from tests.deadlines import ends_within
from tests.nodes import frozen
from tests.server.flash.faulty import FaultyNode, set_fault
from tests.server.raw import rpc

TIMEOUT_S = 0.3
KEYS, BLOCKS = chain(4), contents(4, 2 * MIB)  # more than a socket takes without being read
NEW_KEYS = chain(4, "new")


def view(client, **options):
    with client.view(KEYS, **options) as views:
        return any(views)


# Each call says whether any of it succeeded.
READS = {
    "get_into": lambda client, **o: client.get_into(KEYS, np.empty_like(BLOCKS), **o).any(),
    "get": lambda client, **o: any(client.get(KEYS, **o)),
    "get one": lambda client, **o: any(client.get(KEYS[:1], **o)),
    "view": view,
}
WRITES = {
    "put": lambda client, **o: client.put(NEW_KEYS, BLOCKS, **o).any(),
    "small put": lambda client, **o: client.put(NEW_KEYS[:1], [bytes(KIB)], **o).any(),
    "flush": lambda client, **o: client.flush(**o),
}
QUESTIONS = {
    "match": lambda client, **o: client.match(KEYS, **o),
    "estimate": lambda client, **o: client.estimate(KEYS, **o) < np.inf,
    "contains": lambda client, **o: client.contains(KEYS, **o).any(),
    "prefetch": lambda client, **o: client.prefetch(KEYS, **o).any(),
    "pin": lambda client, **o: client.pin(KEYS, 1, **o).any(),
    "delete": lambda client, **o: client.delete(KEYS, **o).any(),
    "stats": lambda client, **o: any(node["up"] for node in client.stats(**o).values()),
}
EVERY_CALL = READS | WRITES | QUESTIONS


def assert_each_fails_on_time(calls, clients):
    """All at once, since a client that has seen a node fail may not wait for it again."""

    def check(name, client):
        with ends_within(TIMEOUT_S):
            assert not calls[name](client, timeout=TIMEOUT_S)

    with ThreadPoolExecutor(len(calls)) as threads:
        checks = {name: threads.submit(check, name, clients[name]) for name in calls}
    assert not {name: error for name, done in checks.items() if (error := done.exception())}


@pytest.fixture
def connect_each(connect):
    """Makes a client for each call, with a connection open."""

    def connect_each(calls, node, **options):
        clients = {name: connect(node, **options) for name in calls}
        assert all(figures(client)["up"] for client in clients.values())
        return clients

    return connect_each


@pytest.fixture
def hung_reads(connect, drives, tmp_path):
    """A node that has BLOCKS only on a drive, whose reads hang."""
    with FaultyNode("--ram=64MiB", *drives(1)) as node:
        assert connect(node).put(KEYS, BLOCKS).all() and node.stop() == 0
        node.start()
        set_fault(tmp_path / "drive0", read="hang")
        yield node


@pytest.fixture
def full(connect, drives, tmp_path):
    """A node that has no room, because its drive's writes hang."""
    with FaultyNode("--ram=16MiB", "--headroom=1", *drives(1)) as node:
        set_fault(tmp_path / "drive0", write="hang")
        assert connect(node).put(chain(8, "unwritten"), contents(8, MIB)).all()
        yield node


def test_a_frozen_node(start_node, connect, connect_each, lane):
    node = start_node()
    assert connect(node).put(KEYS, BLOCKS).all()
    clients = connect_each(EVERY_CALL, node, lane=lane)
    with frozen(node):
        assert_each_fails_on_time(EVERY_CALL, clients)
        assert_each_fails_on_time(EVERY_CALL, clients)  # these must connect again
        newcomers = {name: connect(node, lane=lane) for name in EVERY_CALL}
        assert_each_fails_on_time(EVERY_CALL, newcomers)


def test_a_drive_that_hangs(hung_reads, connect_each, lane):
    assert_each_fails_on_time(READS, connect_each(READS, hung_reads, lane=lane))


def test_a_slow_drive(start_node, connect, drives, lane):
    node, keys, blocks = start_node(*drives(1)), chain(64), contents(64, 64 * KIB)
    assert connect(node).put(keys, blocks).all() and node.stop() == 0
    client = connect(start_node(*drives(1), "--drive-limit=2MB/s"), lane=lane)
    with ends_within(1):
        hit = client.get_into(keys, blocks, timeout=1)
    assert 0 < hit.sum() < len(keys)


def test_a_full_node(full, connect_each, lane):
    assert_each_fails_on_time(WRITES, connect_each(WRITES, full, lane=lane))


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_frozen_cluster(start_node, connect, lane, replicas):
    nodes = start_node(), start_node()
    clients = {name: connect(target(nodes), lane=lane, replicas=replicas) for name in EVERY_CALL}
    for client in clients.values():
        sees(client, nodes)
    assert client.put(KEYS, BLOCKS).all()
    with frozen(nodes[0]), frozen(nodes[1]):
        assert_each_fails_on_time(EVERY_CALL, clients)
        newcomers = {name: connect(target(nodes), lane=lane) for name in EVERY_CALL}
        assert_each_fails_on_time(EVERY_CALL, newcomers)


def test_a_cluster_whose_drive_hangs(hung_reads, start_node, connect, lane):
    nodes = hung_reads, start_node()
    clients = {name: connect(target(nodes), lane=lane, replicas=2) for name in READS}
    for client in clients.values():
        sees(client, nodes)
    assert_each_fails_on_time(READS, clients)


def test_the_default_is_two_seconds(start_node):
    with Client((node := start_node()).address) as client, frozen(node), ends_within(2):
        assert not client.match(KEYS)


def test_calls_share_a_deadline(start_node, connect, lane):
    client = connect(node := start_node(), lane=lane)
    with frozen(node), ends_within(TIMEOUT_S):
        deadline = client.deadline(TIMEOUT_S)
        assert not any(call(client, timeout=deadline) for call in EVERY_CALL.values())


def test_a_cancelled_deadline_ends_its_call(hung_reads, connect, lane):
    client = connect(hung_reads, lane=lane)
    deadline = client.deadline(60)
    threading.Timer(TIMEOUT_S, deadline.cancel).start()
    with ends_within(TIMEOUT_S + 0.05):  # a wait looks for a cancel this often
        assert not READS["get_into"](client, timeout=deadline)


def test_async_calls_that_wait_for_a_thread_keep_their_deadlines(start_node, lane):
    async def main():
        async with AsyncClient(node.address, lane=lane, timeout=TIMEOUT_S) as client:
            # They all end at once, and take turns on one core for up to a millisecond each.
            with frozen(node), ends_within(TIMEOUT_S + 200 * 0.001):
                assert not any(await asyncio.gather(*(client.match(KEYS) for _ in range(200))))

    node = start_node()
    asyncio.run(main())


class TestTheNodeItself:
    """A gRPC program may set no deadline of its own, and rely on its request's `timeout_ms`."""

    def call(self, node, method, shape, **fields):
        request = method.request(timeout_ms=int(TIMEOUT_S * 1000), **fields)
        with grpc.insecure_channel(node.address) as channel:
            rpc(channel, protocol.STATS)(pb.StatsRequest())  # connects
            with ends_within(TIMEOUT_S):
                reply = rpc(channel, method, shape)(
                    iter([request]) if shape == "stream_unary" else request
                )
                return list(reply) if shape == "unary_stream" else reply

    def test_a_get(self, hung_reads):
        replies = self.call(hung_reads, protocol.GET, "unary_stream", keys=bytes(KEYS))
        assert not any(reply.positions for reply in replies)

    def test_a_put(self, full):
        block = {"keys": KEYS[0], "sizes": np.uint32(KIB).tobytes(), "data": bytes(KIB)}
        assert self.call(full, protocol.PUT, "stream_unary", **block).mask == b"\0"

    def test_a_flush(self, full):
        assert not self.call(full, protocol.FLUSH, "unary_unary").synced

    def test_a_clear(self, full):
        assert not self.call(full, protocol.CLEAR, "unary_unary", everything=True).erased
