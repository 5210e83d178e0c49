"""What a node does with clients that are not ours: plain gRPC, bad frames and stalls."""

import mmap
import os
import socket
import struct
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvstore import protocol
from kvstore.checksums import checksum_one
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server.admission.control import LOCAL
from kvstore_server.transport.grpc_lane import GrpcService
from tests.blocks import MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode
from tests.server.raw import lane_socket, next_frame, rpc

HELLO = framing.frame(protocol.HELLO.code, pb.HelloRequest(protocol=protocol.VERSION))
KEY = bytes(range(16))


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram", "32MiB") as node:
        yield node


@pytest.fixture
def channel(node):
    with grpc.insecure_channel(node.address) as channel:
        yield channel


def put_frame(keys, *sizes):
    request = pb.PutRequest(
        keys=keys, sizes=struct.pack(f"<{len(sizes)}I", *sizes), timeout_ms=60_000
    )
    return framing.frame(protocol.PUT.code, request)


def test_health_and_reflection(channel):
    for service in "", protocol.SERVICE:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert protocol.SERVICE in database.get_services()
    (service,) = database.FindFileContainingSymbol(protocol.SERVICE).service
    assert {m.name for m in service.method} == {m.name for m in protocol.METHODS.values()}


def test_a_plain_grpc_client_needs_no_checksums_and_shares_blocks(node, channel, connect):
    keys = chain(2, "plain")
    first = pb.PutRequest(keys=bytes(keys), sizes=struct.pack("<2I", 3, 4), data=b"ab")
    reply = rpc(channel, protocol.PUT, "stream_unary")(iter([first, pb.PutRequest(data=b"cdefg")]))
    assert reply.mask == b"\1\1"
    assert connect(node).get(keys) == [b"abc", b"defg"]
    replies = list(rpc(channel, protocol.GET, "unary_stream")(pb.GetRequest(keys=KEY + keys[1])))
    assert replies[0].positions == struct.pack("<I", 1)
    assert replies[0].checksums == struct.pack("<Q", checksum_one(keys[1], b"defg"))
    assert b"".join(reply.data for reply in replies) == b"defg"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"keys": b"short"}, "keys has 5 bytes"),
        ({"sizes": b""}, "sizes has 0 bytes"),
        ({"sizes": bytes(4)}, "1 B or more"),
        ({"sizes": b"\xff" * 4}, "1 B or more"),
        ({"sizes": struct.pack("<I", 257 * MIB)}, "in all"),
        ({"lineage": b"x"}, "lineage has 1 bytes"),
        ({"data": b"a"}, "1 bytes short"),
        ({"data": b"abc"}, "more data"),
        ({"checksums": bytes(8)}, "does not match its checksum"),
    ],
)
def test_a_bad_grpc_put_names_its_cause_and_stores_nothing(node, channel, connect, fields, cause):
    before = figures(connect(node))["ram_used_bytes"]
    request = pb.PutRequest(**{"keys": KEY, "sizes": struct.pack("<I", 2), "data": b"ab"} | fields)
    with pytest.raises(grpc.RpcError) as caught:
        rpc(channel, protocol.PUT, "stream_unary")(iter([request]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()
    assert figures(connect(node))["ram_used_bytes"] == before


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "not a kvstore frame"),
        (framing.HEADER.pack(b"KV", 1, 2**32 - 1), "the limit is"),
        (framing.frame(protocol.HELLO.code, pb.HelloRequest(protocol=99)), "protocol 1, not 99"),
        (framing.frame(protocol.MATCH.code, pb.KeysRequest()), "must start with Hello"),
        (HELLO + framing.HEADER.pack(b"KV", 77, 0), "no method 77"),
        (HELLO + framing.HEADER.pack(b"KV", 3, 2) + b"\xff\xff", "not a valid KeysRequest"),
        (HELLO + framing.frame(3, pb.KeysRequest(keys=bytes(16 * 16_385))), "limit is 16384"),
        (HELLO + put_frame(KEY, 2**31 - 1), "in all"),
        (HELLO + put_frame(KEY, 200 * MIB), "no room"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("lane", ["tcp", "shm"])
def test_a_bad_frame_closes_that_connection_alone(node, connect, lane, sent, cause):
    client = connect(node, lane=lane)
    assert client.put(keys := chain(1, cause), [b"kept"]).all()
    with lane_socket(node, lane) as sock:
        sock.sendall(sent)
        assert cause.encode() in sock.makefile("rb").read()
    assert client.get(keys) == [b"kept"]
    assert figures(client)["client"] == {}


def test_random_damage_to_frames_harms_nobody_else(tmp_path, connect):
    rng, keys = np.random.default_rng(0), bytes(chain(2, "fuzz"))
    talk = put_frame(keys, 3, 5) + bytes(8 + 16)
    for method in protocol.GET, protocol.MATCH, protocol.PIN, protocol.DELETE:
        talk += framing.frame(method.code, method.request(keys=keys))
    with open(tmp_path / "log", "wb") as log, ForkedNode("--ram", "8MiB", log=log) as node:
        with lane_socket(node) as sock:
            address = sock.getpeername()
        for _ in range(400):
            damaged = np.frombuffer(talk, np.uint8).copy()
            damaged[rng.integers(len(talk), size=2)] = rng.integers(256, size=2)
            with socket.create_connection(address) as sock:
                sock.sendall(HELLO + damaged[: rng.integers(1, 2 * len(talk))].tobytes())
                sock.shutdown(socket.SHUT_WR)
                sock.makefile("rb").read()
        assert connect(node).put(chain(7), contents(7, MIB)).all()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_half_a_put_is_never_seen_and_blocks_no_other_writer(node, connect):
    client, keys, blocks = connect(node), chain(1, "half"), contents(1, 2 * MIB)
    before = figures(client)["ram_used_bytes"]
    with lane_socket(node) as sock:
        sock.sendall(HELLO + put_frame(bytes(keys), 2 * MIB) + bytes(MIB))
        eventually(lambda: figures(client)["ram_used_bytes"] > before)
        assert not client.contains(keys).any()
        assert client.put(keys, blocks).all()
    eventually(lambda: figures(client)["ram_used_bytes"] == before + 2 * MIB)
    assert holds(client, keys, blocks).all()


@pytest.mark.parametrize("stall", ["tcp put", "tcp get", "shm get", "grpc get"])
def test_a_stalled_client_gives_way_when_its_room_is_needed(start_node, connect, stall):
    node = start_node("--ram", "32MiB")
    client, keys = connect(node), chain(1)
    lane, call = stall.split()
    request = pb.GetRequest(keys=bytes(keys), timeout_ms=60_000)
    if call == "get":
        client.put(keys, contents(1, 24 * MIB))
    with (
        grpc.insecure_channel(node.address) as channel,
        lane_socket(node, lane.replace("grpc", "tcp")) as sock,
    ):
        if lane == "grpc":
            next(stream := rpc(channel, protocol.GET, "unary_stream")(request))
            assert stream.is_active()
        elif call == "get":
            sock.sendall(HELLO + framing.frame(protocol.GET.code, request))
        else:
            sock.sendall(HELLO + put_frame(bytes(keys), 24 * MIB))
        eventually(lambda: figures(client)["read_bytes" if call == "get" else "ram_used_bytes"])
        assert client.put(other := chain(1, "other"), block := contents(1, 24 * MIB, 1)).all()
    assert holds(client, other, block).all()


def test_only_a_stalled_client_that_is_in_the_way_is_dropped(start_node, connect):
    node = start_node("--ram", "32MiB")
    client = connect(node)
    with lane_socket(node, "shm") as small, lane_socket(node, "shm") as large:
        for sock, size in (small, MIB), (large, 24 * MIB):
            assert client.put(keys := chain(1, size), contents(1, size)).all()
            sock.sendall(HELLO + framing.frame(protocol.GET.code, pb.GetRequest(keys=bytes(keys))))
            assert next_frame(sock).run_id and next_frame(sock).acknowledge
        assert client.put(chain(1, "other"), contents(1, 24 * MIB), timeout=20).all()
        assert large.recv(1) == b""
        small.sendall(framing.DONE + framing.frame(protocol.CONTAINS.code, pb.KeysRequest()))
        assert next_frame(small).mask == b""


def test_a_client_cannot_write_to_the_arena(node):
    with lane_socket(node, "shm") as sock:
        sock.sendall(HELLO)
        arena, ring = socket.recv_fds(sock, 1024, 2)[1]
    for attempt in (
        lambda: mmap.mmap(arena, 4096),
        lambda: os.pwrite(arena, b"x", 0),
        lambda: os.ftruncate(arena, 0),
        lambda: os.ftruncate(ring, 0),
    ):
        with pytest.raises(PermissionError):
            attempt()
    os.close(arena)
    os.close(ring)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_not_shown_the_arena(node):
    with lane_socket(node, "shm") as sock:
        address = sock.getpeername()
    with socket.socket(socket.AF_UNIX) as sock:
        os.seteuid(65534)
        try:
            sock.connect(address)
        finally:
            os.seteuid(0)
        sock.sendall(HELLO)
        message, fds, *_ = socket.recv_fds(sock, 1024, 2)
    assert b"own user" in message and not fds


def test_a_grpc_call_that_was_given_up_has_no_peer():
    assert GrpcService._caller(None, SimpleNamespace(peer=lambda: "unknown")) == LOCAL
