"""Tenants on one node: what they cannot do to each other, and their quotas."""

import asyncio
import mmap
import os
import shutil
import socket
import stat
import threading
import time

import grpc
import numpy as np
import pytest

from kvstore import AccessError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_cli.erasure import erase
from kvstore_client import AsyncClient, Client
from kvstore_client.engines import common
from kvstore_client.node.session import Session
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.chance import dice
from tests.nodes import ForkedNode
from tests.server.raw import bearer, greeting, lane_socket, next_frame, rpc


@pytest.fixture(scope="module")
def node(secrets):
    with ForkedNode("--ram=32MiB", *secrets.tenants) as node:
        yield node


@pytest.fixture
def tenants(tmp_path):
    """Replaces the tenants file, and gives its flag."""

    def write(text):
        (tmp_path / "new").write_text(text)
        return f"--tenants={(tmp_path / 'new').replace(tmp_path / 'tenants.toml')}"

    return write


def test_one_cannot_see_or_change_the_others_blocks(node, connect, secrets, lane):
    a, b = (connect(node, lane=lane, token=token) for token in (secrets.a, secrets.b))
    keys, mine, forged = chain(4, lane), contents(4, 64 * KIB), contents(4, 64 * KIB, 1)
    before = figures(b)
    assert a.put(keys, mine).all()
    assert figures(b)["blocks"] == before["blocks"]
    assert (figures(b)["tenant"], figures(b)["tenants"]) == ("b", [])
    assert b.match(keys) == 0
    assert b.get(keys) == [None] * 4
    assert b.get(keys[:1]) == [None]
    with b.view(keys) as views:
        assert views == [None] * 4
    for call in b.contains, b.prefetch, lambda keys: b.pin(keys, 5), b.delete:
        assert not call(keys).any()
    assert b.put(keys, forged).all()
    assert holds(b, keys, forged).all()
    assert holds(a, keys, mine).all()


def test_the_arena_that_one_maps_has_none_of_the_others_bytes(node, connect, secrets):
    block = dice.randbytes(4096)
    assert connect(node, token=secrets.a).put(chain(1, "mapped"), [block]).all()
    found = {}
    for token in secrets.a, secrets.b:
        with lane_socket(node, "shm", token=token) as sock:
            sock.sendall(greeting(token))
            fds = socket.recv_fds(sock, 4096, 2)[1]
            with mmap.mmap(fds[0], 0, prot=mmap.PROT_READ) as arena:
                found[token] = arena.find(block) >= 0
            for fd in fds:
                os.close(fd)
    assert found == {secrets.a: True, secrets.b: False}


@pytest.mark.parametrize("token", ["", "guess"])
def test_no_lane_can_be_entered_without_a_token(node, secrets, token):
    for lane in "tcp", "shm":
        for method in protocol.HELLO, protocol.ATTACH:
            with lane_socket(node, lane, token=secrets.a) as sock:
                sock.sendall(greeting(token, method))
                data, fds, *_ = socket.recv_fds(sock, 4096, 2)
                assert pb.Refusal.FromString(data[framing.HEADER.size :]).denied
                assert (fds, sock.recv(1)) == ([], b"")
    with grpc.insecure_channel(node.address) as channel:
        for method in protocol.METHODS.values():
            with pytest.raises(grpc.RpcError) as refused:
                rpc(channel, method)(method.request(), metadata=bearer(token))
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("method", [m for m in protocol.METHODS.values() if m.admin])
def test_administration_needs_its_own_token(node, secrets, method):
    for token, code in (secrets.a, "PERMISSION_DENIED"), (f"a:{secrets.a}", "UNAUTHENTICATED"):
        with grpc.insecure_channel(node.address) as channel, pytest.raises(grpc.RpcError) as error:
            rpc(channel, method)(method.request(), metadata=bearer(token))
        assert error.value.code().name == code
    with lane_socket(node, token=secrets.a) as sock:
        sock.sendall(greeting(secrets.a) + framing.frame(method.code, method.request()))
        next_frame(sock)
        assert next_frame(sock).reason == f"{method.name} needs the admin token"


def test_the_admin_token_reaches_each_tenant(node, connect, secrets):
    assert figures(connect(node, token=secrets.admin))["tenants"] == ["a", "b"]
    assert figures(connect(node, token=f"b:{secrets.admin}"))["tenant"] == "b"


@pytest.mark.parametrize("cluster", ["", ","])
def test_a_refused_token_raises_but_not_in_an_adapter(node, cluster):
    target, keys = f"{node.address},{node.address}" if cluster else node.address, chain(2)
    with Client(target, token="guess") as client:
        out = np.zeros((2, 8), np.uint8)
        for call in (
            *(client.match, client.contains, client.get, client.delete, client.estimate),
            lambda keys: client.put(keys, out),
            lambda keys: client.get_into(keys, out),
            lambda keys: client.view(keys).__enter__(),
            lambda _: client.stats(),
            lambda _: client.flush(),
        ):
            with pytest.raises(AccessError, match="does not know this token") as error:
                call(keys)
            assert "guess" not in str(error.value)
    with pytest.raises(AccessError, match="needs a token"):
        asyncio.run(AsyncClient(target).match(keys))
    with common.connect({"target": target, "token": "guess"}, []) as client:
        assert client.match(keys) == 0
        assert not client.put(keys, out).any()
        assert not client.get_into(keys, out).any()


def test_quotas_of_ram_flash_and_pins_hold(start_node, connect, tenants, drives, tmp_path):
    flag = tenants("""
        [tenants.small]
        token = "s"
        ram = "8MiB"
        flash = "16 MiB"
        pins = "1M"
        [tenants.rest]
        token = "r"
    """)
    node = start_node("--ram=24MiB", flag, *drives(2, "24MiB"))
    small, rest = connect(node, token="s"), connect(node, token="r")
    keys, blocks = chain(16), contents(16, 256 * KIB)
    assert rest.put(keys, blocks).all()
    for salt in range(20):
        assert small.put(chain(16, salt), blocks).all()
    assert small.flush()
    assert small.pin(chain(16, 19), 60).sum() == 4
    assert holds(rest, keys, blocks).all()
    sizes = [(figures(c)["ram_bytes"], figures(c)["flash_bytes"]) for c in (small, rest)]
    assert sizes == [(8 * MIB, 16 * MIB), (16 * MIB, 32 * MIB)]
    assert sum(f.stat().st_size for f in tmp_path.glob("drive*/tenants/small/*")) <= 16 * MIB
    assert not any(stat.S_IMODE(p.stat().st_mode) & 0o77 for p in tmp_path.glob("drive*/**/*"))

    node_id = figures(rest)["node_id"]
    assert node.stop() == 0
    node.start()
    assert holds(rest := connect(node, token="r"), keys, blocks).all()
    assert figures(rest)["node_id"] == node_id
    assert not connect(node, token="s").contains(keys).any()


def test_the_bandwidth_quota_slows_only_its_tenant(start_node, connect, tenants, lane):
    text = '[tenants.slow]\ntoken = "s"\nbandwidth = "10MB/s"\n[tenants.free]\ntoken = "f"'
    node = start_node(tenants(text))
    slow, free = connect(node, lane=lane, token="s"), connect(node, lane=lane, token="f")
    keys, blocks = chain(40), contents(40, 100_000)
    began = time.monotonic()
    assert slow.put(keys, blocks).all()
    assert holds(slow, keys, blocks).all()
    assert time.monotonic() - began > 0.7
    hit = slow.get_into(keys, np.zeros_like(blocks), timeout=0.2)
    assert hit.sum() <= 25
    assert free.put(keys, blocks).all()
    assert free.estimate(keys) < 0.35 < slow.estimate(keys)


def test_blocks_from_before_there_were_tenants_stay_with_default(
    start_node, connect, tenants, drives
):
    keys, blocks = chain(8), contents(8, 64 * KIB)
    node = start_node(*drives(2, "16MiB"))
    assert connect(node).put(keys, blocks).all()
    node_id = figures(connect(node))["node_id"]
    node.stop()
    flag = tenants('[tenants.new]\ntoken = "n"\n[tenants.default]\ntoken = "d"')
    node = start_node(flag, *drives(2, "16MiB"))
    assert holds(connect(node, token="d"), keys, blocks).all()
    assert not connect(node, token="n").contains(keys).any()
    assert figures(connect(node, token="n"))["node_id"] == node_id


def test_tokens_rotate_without_a_restart(connect, tenants, tmp_path):
    def accepts(client):
        return client.forgiving().match(keys) == 2

    (token_file := tmp_path / "token").write_text("old-secret\r\n")
    log = tmp_path / "log"
    flags = "--ram=8MiB", "--log-level=debug", tenants('[tenants.a]\ntoken = "old-secret"')
    with log.open("wb") as sink, ForkedNode(*flags, log=sink) as node:
        keys, blocks = chain(2), contents(2, 64 * KIB)
        lanes = "shm", "tcp", "grpc"
        following = [connect(node, lane=lane, token=token_file) for lane in lanes]
        stale = [connect(node, lane=lane, token="old-secret") for lane in lanes]
        assert stale[0].put(keys, blocks).all()

        tenants("[tenants.a]\ntoken = old-secret")
        eventually(lambda: "keeping what was read before" in log.read_text())
        assert all(map(accepts, following + stale))

        tenants('[tenants.a]\ntoken = ["new-secret", "old-secret"]')
        new = connect(node, token="new-secret")
        eventually(lambda: accepts(new))
        assert all(map(accepts, following + stale))
        assert stale[0].pin(keys, 600).all()

        token_file.write_text("new-secret")
        with stale[0].view(keys) as views:
            tenants('[tenants.a]\ntoken = "new-secret"')
            eventually(lambda: not figures(new)["pinned_bytes"])
            assert figures(new)["lent_bytes"] == blocks.nbytes
            assert bytes(views[1]) == blocks[1].tobytes()
        for client in stale:
            with pytest.raises(AccessError):
                client.get(keys)
        for client in following:
            assert holds(client, keys, blocks).all()
    assert "-secret" not in log.read_text()


def test_a_withdrawn_token_raises_while_the_client_is_still_letting_go(
    start_node, connect, tenants, lane, monkeypatch
):
    node = start_node("--ram=8MiB", tenants('[tenants.a]\ntoken = "old"'))
    client = connect(node, lane=lane, token="old")
    assert client.put(chain(1), [b"x"]).all()
    end, letting_go, done = Session.end, threading.Event(), threading.Event()

    def slow_end(session):
        if threading.current_thread() is not threading.main_thread():
            letting_go.set()
            done.wait(1)
        end(session)

    monkeypatch.setattr(Session, "end", slow_end)
    tenants('[tenants.a]\ntoken = "new"')
    assert letting_go.wait(20)
    with pytest.raises(AccessError):
        client.get(chain(1))
    done.set()


def test_a_clear_names_the_folders_that_it_cannot_reach(
    start_node, connect, tenants, drives, tmp_path, monkeypatch
):
    text = 'admin_token = "root"\n[tenants.kept]\ntoken = "k"\n[tenants.chat]\ntoken = "c"\n'
    node = start_node("--ram=8MiB", tenants(text), *drives(1, "8MiB"))
    assert connect(node, token="c").put(chain(1), [b"x"]).all()
    node.stop()
    tenants(text + "flash = 0")
    node.start()
    monkeypatch.setenv("KVSTORE_TOKEN", "root")
    assert erase(node.address, tenant="kept", everything=True)["erased"]
    report, folder = erase(node.address, everything=True), tmp_path / "drive0/tenants/chat"
    assert report["unused_folders"] == [{"node": node.address, "path": str(folder)}]
    assert not report["erased"]
    shutil.rmtree(folder)
    assert erase(node.address, everything=True)["erased"]


def test_a_tenants_part_of_the_drive_limit_is_its_own(start_node, connect, secrets, drives):
    node = start_node("--ram=32MiB", "--drive-limit=4MB/s", *secrets.tenants, *drives(1))
    busy, idle = connect(node, token=secrets.a), connect(node, token=secrets.b)
    assert busy.put(chain(4), contents(4, MIB)).all()
    time.sleep(0.3)
    assert figures(idle)["admission"]["resources"][0]["capacity_bytes_per_s"] == 2e6
