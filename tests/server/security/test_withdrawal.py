"""What a process sees through its map of the arena, once its token has been withdrawn."""

import asyncio
import contextlib
import mmap
import os
import re
import resource
import socket
from pathlib import Path

import numpy as np
import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server.ram import Arena
from kvstore_server.ram.relocation import Relocator
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode
from tests.server.flash.direct import Direct
from tests.server.raw import greeting, lane_socket, next_frame
from tests.server.test_allocator import Churn


@pytest.fixture
def set_tokens(tmp_path):
    def write(*tokens):
        (tmp_path / "new").write_text(f"[tenants.a]\ntoken = {list(tokens)}")
        return f"--tenants={(tmp_path / 'new').replace(tmp_path / 'tenants.toml')}"

    return write


@contextlib.contextmanager
def arena_of(node, token):
    """A connection to the shm lane, and the descriptor of the arena that it was given."""
    with lane_socket(node, "shm", token=token) as sock:
        sock.sendall(greeting(token))
        arena, ring = socket.recv_fds(sock, 4096, 2)[1]
        os.close(ring)
        with open(arena, "rb") as file:
            yield sock, file.fileno()


def test_an_old_map_shows_no_later_block_and_other_clients_lose_nothing(
    start_node, connect, set_tokens, tmp_path
):
    drive = f"--drive={tmp_path}/drive:64MiB"
    node = start_node("--ram=16MiB", drive, set_tokens("stolen", "kept"))
    client, remote = (connect(node, lane=lane, token="kept", timeout=30) for lane in ("shm", "tcp"))
    keys, blocks = chain(40), contents(40, 100 * KIB + 1)
    assert client.put(keys, blocks).all()
    assert client.pin(keys[:1], 600).all()
    with arena_of(node, "stolen") as (sock, fd), mmap.mmap(fd, 0, prot=mmap.PROT_READ) as stolen:
        assert stolen.find(blocks[0].tobytes()) >= 0
        with client.view(keys[7:8]) as (view,):
            set_tokens("kept")
            assert next_frame(sock).denied
            later, later_blocks = chain(4, "later"), contents(4, MIB, 1)
            assert client.put(later, later_blocks).all()
            assert all(stolen.find(block[:64].tobytes()) < 0 for block in later_blocks)
            eventually(lambda: np.count_nonzero(stolen) == np.count_nonzero(blocks[7]))
            assert bytes(view) == blocks[7].tobytes()
        eventually(lambda: not np.count_nonzero(stolen))

    def views_lie_in_the_arena():
        with client.view(later[:1]) as (view,):
            assert bytes(view) == later_blocks[0].tobytes()
            return figures(remote)["lent_bytes"]

    eventually(views_lie_in_the_arena)
    for reader in client, remote:
        assert holds(reader, keys, blocks).all() and holds(reader, later, later_blocks).all()
    assert figures(remote)["pinned_bytes"] >= len(blocks[0])

    with arena_of(node, "kept") as (sock, fd):  # this client has not said that it remaps
        sock.sendall(
            framing.frame(protocol.GET.code, pb.GetRequest(keys=keys.digests[0].tobytes()))
        )
        assert not next_frame(sock).offsets
        with pytest.raises(PermissionError):
            mmap.mmap(fd, 4096)
        assert not os.fstat(fd).st_mode & 0o277  # or any user could open it anew through /proc


@pytest.fixture
def churn():
    with contextlib.closing(Arena(8 * MIB, movable=True)) as arena:
        yield Churn(arena, np.random.default_rng(0))


def test_no_block_is_put_or_moved_into_a_chunk_that_has_yet_to_move(churn):
    arena = churn.arena
    for _ in range(60):
        assert churn.put(churn.rng.integers(1, 100 * KIB, 4))
    churn.hold_anew(0.2, 2)
    with mmap.mmap(arena.file.client_fd, 0, prot=mmap.PROT_READ) as old:
        before = np.frombuffer(old[:], np.uint8)
        arena.begin_move()
        while not arena.file.vacated.all():
            assert churn.put(churn.rng.integers(1, MIB // 2, 1))
            now = np.frombuffer(old[:], np.uint8)
            assert not now[now != before].any()
    churn.check()


def test_a_move_waits_for_a_put_that_is_under_way(churn, monkeypatch):
    monkeypatch.setattr("kvstore_server.ram.relocation._SETTLE_S", None)
    arena, allocator, sizes = churn.arena, churn.allocator, np.array([KIB])

    async def relocate():
        old, relocator = arena.file, Relocator(allocator, churn.states)
        with allocator.try_reserve(sizes):
            relocator.start()
            waiting = asyncio.create_task(allocator.reserve(sizes, 60))
            for _ in range(20):
                await asyncio.sleep(0)
            assert not waiting.done() and not old.vacated.any()
        assert await waiting
        while arena.file is old:
            await asyncio.sleep(0)
        await relocator.stop()

    asyncio.run(relocate())


def test_a_put_that_the_move_did_not_wait_for_is_refused(monkeypatch):
    """Some of its bytes may be lost, and a checksum that the node made would not show that."""
    monkeypatch.setattr("kvstore_server.ram.relocation._SETTLE_S", 0)
    monkeypatch.setattr("kvstore_server.stores.Arena", lambda size, **_: Arena(size, movable=True))

    async def move():
        node.store.retire(old := node.arena.file)
        while node.arena.file is old:
            await asyncio.sleep(0)

    with contextlib.closing(node := Direct().start()):
        assert not node.run(node.write(chain(1), [b"block"], meanwhile=move())).any()
        assert node.run(node.write(chain(1), [b"block"])).all()


def test_the_arena_is_left_out_of_core_dumps(churn):
    churn.arena.begin_move()
    churn.arena.move(1)
    maps = re.findall(r"(?s)kvstore-arena.*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text())
    assert len(maps) >= 3 and all("dd" in flags.split() for flags in maps)


@contextlib.contextmanager
def out_of_descriptors(pid):
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def test_a_move_waits_until_there_is_a_descriptor_for_the_new_file(churn):
    async def relocate():
        old, relocator = churn.arena.file, Relocator(churn.allocator, churn.states)
        with out_of_descriptors(os.getpid()):
            relocator.start()
            for _ in range(20):
                await asyncio.sleep(0)
        assert churn.allocator.paused
        assert await churn.allocator.reserve(np.array([KIB]), 20)
        while churn.arena.file is old:
            await asyncio.sleep(0)
        await relocator.stop()

    asyncio.run(relocate())


def test_a_withdrawal_that_cannot_be_read_at_first_is_read_again(set_tokens, tmp_path):
    with (
        open(log := tmp_path / "log", "wb") as file,
        ForkedNode("--ram=4MiB", set_tokens("stolen", "kept"), log=file) as node,
        arena_of(node, "stolen") as (sock, _),
    ):
        with out_of_descriptors(node.process.pid):
            set_tokens("kept")
            eventually(lambda: "keeping what was read before" in log.read_text())
        assert next_frame(sock).denied
