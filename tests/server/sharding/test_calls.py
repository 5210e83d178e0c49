"""Calls on a node with shards, TLS, tenants and encrypted drives. test_client.py has the rest."""

import contextlib
import shutil
import struct
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest

from kvstore import AccessError, protocol
from kvstore.checksums import checksum_one
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_cli.commands.secrets import secrets as make_secrets
from kvstore_client import KeepError
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode, frozen, shards_of
from tests.server.raw import bearer, greeting, hello, lane_socket, next_frame, rpc
from tests.server.sharding.nodes import kill_shard

KEY = bytes(range(16))


@pytest.fixture(scope="module")
def node(secrets, tmp_path_factory):
    shutil.copytree(secrets.folder, folder := tmp_path_factory.mktemp("sharded") / "secrets")
    (folder / "key").write_text("ab" * 32)
    flags = [
        *("--shards=2", "--ram=128MiB", "--keep-quota=10MiB", f"--encryption-key={folder}/key"),
        *(flag.replace(str(secrets.folder), str(folder)) for flag in secrets.tenants + secrets.tls),
        *(f"--drive={folder.parent}/drive{n}:256MiB" for n in range(4)),
    ]
    with (log := folder / "log").open("wb") as file, ForkedNode(*flags, log=file) as node:
        node.folder = folder
        yield node
    # gRPC logs an error of its own if a client gives up just as a reply is written.
    lines = (line for line in log.read_text().splitlines() if "ExecuteBatchError" not in line)
    assert [line for line in lines if "Traceback" in line] == []


@pytest.fixture
def client_of(node, connect, secrets):
    def client_of(tenant="a", **options):
        token = getattr(secrets, tenant)
        return connect(node, **{"token": token, "tls": secrets.ca, "timeout": 20} | options)

    return client_of


@pytest.fixture
def plain(node, secrets):
    """Makes a call as a gRPC program of the admin's would, for the tenant a."""
    credentials = grpc.ssl_channel_credentials(secrets.ca.read_bytes())
    with grpc.secure_channel(node.address, credentials) as channel:

        def call(method, **fields):
            request, options = method.request(**fields), {"metadata": bearer(secrets.admin)}
            if method is protocol.PUT:
                return rpc(channel, method, "stream_unary")(iter([request]), **options)
            if method is protocol.GET:
                return list(rpc(channel, method, "unary_stream")(request, **options))
            return rpc(channel, method)(request, **options)

        yield call


def sizes(*each):
    return struct.pack(f"<{len(each)}I", *each)


@pytest.mark.parametrize(("count", "size"), [(1, 100), (300, 1000), (10, 200 * KIB + 1)])
def test_every_call(client_of, lane, count, size):
    client, stranger = client_of(lane=lane), client_of("b", lane=lane)
    keys, blocks = chain(count, (lane, size)), contents(count, size)
    assert client.match(keys) == 0 and client.put(keys, blocks).all() and client.flush()
    assert client.match(keys) == count and client.estimate(keys) < 20
    assert client.contains(keys).all() and client.prefetch(keys).all()
    for other in "shm", "tcp", "grpc":
        assert holds(client_of(lane=other), keys, blocks).all()
    with client.view(keys) as views:
        assert list(map(bytes, views)) == client.get(keys) == list(map(bytes, blocks))
    assert client.pin(keys, 60).all() and figures(client)["pinned_bytes"] >= blocks.nbytes
    assert client.keep(keys, 60, name="kept").bytes == blocks.nbytes
    assert [(keep.blocks, keep.copies) for keep in client.keeps()] == [(count, 1)]

    assert not (stranger.match(keys) or any(stranger.get(keys)) or stranger.delete(keys).any())
    assert not (stranger.keeps() or stranger.release("kept") or figures(stranger)["blocks"])

    assert client.release("kept") and not client.keeps()
    client.close()
    client = client_of(lane=lane)
    eventually(lambda: not figures(client)["pinned_bytes"])
    assert client.delete(keys).all() and not any(client.get(keys))


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_blocks_go_straight_to_the_shards_and_evenly(node, client_of, lane):
    client, keys, blocks = client_of(lane=lane), chain(200, lane), contents(200, 8 * KIB)
    assert client.put(chain(8, "first"), blocks[:8]).all() and client.flush()  # which connects
    before = [drive["used_bytes"] for drive in figures(client)["drives"]]
    with frozen(node):
        assert client.put(keys, blocks).all()
        assert client.match(keys) == 200 and holds(client, keys, blocks).all()
    assert client.flush()
    added = np.subtract([drive["used_bytes"] for drive in figures(client)["drives"]], before)
    assert added.reshape(2, 2).sum(axis=1) == pytest.approx(blocks.nbytes / 2, rel=0.1)


def test_a_relayed_get_of_several_windows(client_of):
    client, keys, blocks = client_of(lane="grpc"), chain(5, "windows"), contents(5, 4 * MIB - 1)
    assert client.put(keys, blocks).all() and holds(client, keys, blocks).all()
    assert client.delete(keys).all()


def test_a_plain_grpc_program_sees_one_node(plain, client_of):
    keys, blocks = chain(20, "plain"), [bytes([n]) * (n + 1) for n in range(20)]
    raw, longer = bytes(keys), bytes(chain(22, "plain"))
    assert plain(protocol.OFFER, keys=raw).mask == bytes(20)
    put = plain(protocol.PUT, keys=raw, sizes=sizes(*map(len, blocks)), data=b"".join(blocks))
    assert put.mask == plain(protocol.OFFER, keys=raw).mask == b"\1" * 20
    assert plain(protocol.MATCH, keys=longer).count == 20 and client_of().get(keys) == blocks
    assert plain(protocol.ESTIMATE, keys=longer).bytes == 210
    assert plain(protocol.GET_SMALL, key=keys[3]).data == blocks[3]
    assert plain(protocol.GET_SMALL, key=KEY).absent
    checksums = np.frombuffer(plain(protocol.LOCATE, keys=raw).checksums, "<u8").tolist()
    assert checksums == list(map(checksum_one, keys, blocks))

    replies = plain(protocol.GET, keys=longer)
    order = np.frombuffer(b"".join(reply.positions for reply in replies), "<u4").tolist()
    assert sorted(order) == list(range(20)) and replies[-1].last
    assert b"".join(reply.data for reply in replies) == b"".join(blocks[n] for n in order)

    pages = [plain(protocol.SCAN)]
    while pages[-1].cursor:
        pages.append(plain(protocol.SCAN, cursor=pages[-1].cursor))
    listed = b"".join(page.keys for page in pages)
    assert len(listed) // 16 == plain(protocol.STATS).blocks and all(key in listed for key in keys)
    assert plain(protocol.FLUSH, timeout_ms=20_000).synced
    assert plain(protocol.DELETE, keys=longer).mask == b"\1" * 20 + bytes(2)


def test_an_empty_or_cut_request_is_answered_or_named_as_bad(plain):
    whole = {"keys": KEY + KEY[::-1], "sizes": sizes(1, 1), "data": b"ab"}
    for method in set(protocol.METHODS.values()) - {protocol.TRACE, protocol.ATTACH}:
        empty = method.request()
        packed = [name for name in empty.DESCRIPTOR.fields_by_name if getattr(empty, name) == b""]
        sound = {name: value for name, value in whole.items() if name in packed}
        for fields in {}, *(each | {name: b"cut"} for name in packed for each in ({}, sound)):
            try:
                plain(method, **fields)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, (method.name, fields)
            plain(protocol.DELETE, keys=whole["keys"])


def test_a_block_that_fails_its_checksum_is_not_stored(plain):
    with pytest.raises(grpc.RpcError, match="does not match its checksum"):
        plain(protocol.PUT, keys=KEY, sizes=sizes(2), data=b"ab", checksums=bytes(8))
    assert plain(protocol.CONTAINS, keys=KEY).mask == b"\0"


@contextlib.contextmanager
def greeted(node, secrets, first=b""):
    """A connection to the shm lane, which has shown the token of the tenant a."""
    run_id = hello(node, secrets.a, secrets.ca).run_id
    request = pb.HelloRequest(protocol=protocol.VERSION, token=secrets.a, run_id=run_id)
    with lane_socket(node, "shm", token=secrets.a, ca=secrets.ca) as sock:
        sock.sendall(first + framing.frame(protocol.HELLO.code, request))
        assert next_frame(sock).run_id == run_id
        yield sock


def test_the_supervisor_takes_no_memory_for_a_put_that_no_shard_could_hold(node, secrets):
    request = pb.PutRequest(keys=KEY, sizes=sizes(200 * MIB), timeout_ms=60_000)
    with greeted(node, secrets) as sock:
        sock.settimeout(5)
        sock.sendall(framing.frame(protocol.PUT.code, request))
        assert "no room" in next_frame(sock).reason


def test_a_stalled_put_gives_way_and_keeps_no_other_tenant_waiting(node, secrets, client_of):
    keys, blocks = chain(2, "stalled"), contents(2, 8 * MIB)
    request = pb.PutRequest(keys=bytes(keys[:1]), sizes=sizes(20 * MIB), timeout_ms=60_000)
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            sock = stack.enter_context(greeted(node, secrets))
            sock.sendall(framing.frame(protocol.PUT.code, request))
        for tenant in "b", "a":
            client = client_of(tenant, lane="grpc")
            assert client.put(keys, blocks).all() and client.delete(keys).all()


def test_a_shard_checks_tokens_and_rights_itself(node, secrets):
    def answer(first):
        with lane_socket(node, "shm", token=secrets.a, ca=secrets.ca) as sock:
            sock.sendall(first + greeting("wrong"))
            with contextlib.suppress(ConnectionResetError):
                return sock.recv(4096)
        return b""

    assert b"does not know this token" in answer(shard := bytes([framing.FIRST_SHARD + 1]))
    assert not answer(bytes([framing.FIRST_SHARD + 2]))
    with greeted(node, secrets, shard) as sock:
        sock.sendall(framing.frame(protocol.CLEAR.code, pb.ClearRequest(everything=True)))
        assert "needs the admin token" in next_frame(sock).reason


def test_a_keep_that_one_shard_refuses_is_undone_on_the_others(client_of, plain):
    client, keys = client_of(), chain(20, "refused")
    assert client.put(keys, [bytes(3 * MIB), *contents(19, KIB)]).all()
    kept = client.keep(keys[1:], 60, name="kept")
    with pytest.raises(KeepError, match="quota"):
        client.keep(keys, 60, name="too large")
    unnumbered = pb.KeepInfo(name="kept", seconds=60)
    assert "quota" in plain(protocol.KEEP, keep=unnumbered, keys=bytes(keys)).refusal
    assert [(each.name, each.bytes) for each in client.keeps()] == [("kept", kept.bytes)]
    assert len(plain(protocol.LIST_KEEPS).keeps) == 1 and client.release("kept")


def test_calls_leave_no_descriptor_or_buffer_behind(node, client_of):
    def held():
        processes = psutil.Process(node.process.pid), *shards_of(node).values()
        maps = (each.path for process in processes for each in process.memory_maps(False))
        buffers = sum("kvstore-relay" in path for path in maps)
        return SimpleNamespace(fds=sum(each.num_fds() for each in processes), buffers=buffers)

    before, blocks = held(), contents(6, 100 * KIB)
    for number in range(12):
        with client_of(lane=("shm", "tcp", "grpc")[number % 3]) as client:
            assert client.put(keys := chain(6, ("leak", number)), blocks).all()
            assert holds(client, keys, blocks).all()
            client.get(keys, timeout=0.001)
    eventually(lambda: not held().buffers, 5)
    eventually(lambda: held().fds <= before.fds + 2, 5)


@pytest.mark.long
def test_tokens_and_certificates_reach_every_shard(node, client_of, secrets, tmp_path):
    """It comes last, since it changes both."""

    def replace(path, text):
        (draft := path.with_suffix(".draft")).write_text(text)
        draft.replace(path)

    def is_refused(client):
        with contextlib.suppress(AccessError):
            client.contains(keys)
            return False
        return True

    keys, blocks = chain(20, "rotated"), contents(20, 40 * KIB)
    replace(token := tmp_path / "token", secrets.a)
    client = client_of(token=token, lane="tcp")
    assert client.put(keys, blocks).all() and client.flush()
    with greeted(node, secrets, bytes([framing.FIRST_SHARD + 1])) as sock:
        tenants = node.folder / "tenants.toml"
        replace(tenants, tenants.read_text().replace(secrets.a, new := "n" * 43))
        assert next_frame(sock).denied
    eventually(lambda: is_refused(client))
    replace(token, new)
    assert holds(client, keys, blocks).all()

    make_secrets(other := tmp_path / "other")
    for name in "node.pem", "node.key":
        shutil.copy(other / name, node.folder / name)
    credentials = {"token": new, "tls": other / "ca.pem"}
    client = client_of(lane="tcp", **credentials)
    eventually(lambda: holds(client, keys, blocks).all())
    kill_shard(node, 1, **credentials)
    assert holds(client, keys, blocks).all()
    with lane_socket(node, "shm", token=new, ca=other / "ca.pem") as sock:
        sock.sendall(bytes([framing.FIRST_SHARD + 1]) + greeting(secrets.a))
        assert next_frame(sock).denied
