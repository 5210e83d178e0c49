"""Puts that the node reads in the client's memory."""

import gc
import os
import signal
import socket
import struct
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import memory, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore.wire.framing import DONE, EXTENT
from kvstore_client import Client, shared_buffer
from kvstore_client.buffers.shared import extent_of
from kvstore_client.node.lanes.framed import FramedConnection
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode
from tests.server.raw import greeting, lane_socket, next_frame

SIZE = 64 * KIB


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram", "64MiB") as node:
        yield node


@pytest.fixture(scope="module")
def client(node):
    with Client(node.address, timeout=30) as client:
        yield client


def shared(blocks):
    copy = shared_buffer(blocks.nbytes).reshape(blocks.shape)
    copy[:] = blocks
    return copy


def test_a_put_from_a_shared_buffer_is_not_copied_by_the_client(client, monkeypatch):
    monkeypatch.delattr(FramedConnection, "put")
    blocks = contents(5, 3 * MIB + 1)
    assert client.put(chain(5, "whole"), shared(blocks)).all()
    assert holds(client, chain(5, "whole"), blocks).all()


def test_every_lane_takes_a_shared_buffer(node, connect, lane):
    blocks, client = contents(3, MIB), connect(node, lane=lane)
    assert client.put(chain(3, lane), shared(blocks)).all()
    assert client.get_into(chain(3, lane), out := shared(np.zeros_like(blocks))).all()
    assert np.array_equal(out, blocks)


def test_blocks_may_lie_anywhere_in_any_buffers(client, monkeypatch):
    monkeypatch.setattr("kvstore_client.buffers.shared._LEAST_EXTENT_BYTES", 0)
    buffers = [shared(contents(1, 4 * MIB, seed))[0] for seed in range(2)]
    buffers.append(contents(1, 4 * MIB, 2)[0])
    lengths = st.integers(1, 100) | st.integers(300 * KIB, 2 * MIB)
    segments = st.tuples(st.sampled_from([0, 0, 0, 1, 1, 2]), st.integers(0, 2 * MIB), lengths)

    @settings(max_examples=40)
    @given(st.lists(st.lists(segments, min_size=1, max_size=2), min_size=1, max_size=5), st.data())
    def check(layout, data):
        blocks = [[buffers[n][at : at + size] for n, at, size in block] for block in layout]
        keys = chain(len(blocks), "anywhere")
        held = data.draw(st.integers(0, len(blocks) - 1))
        assert client.put(keys[held : held + 1], blocks[held : held + 1]).all()
        assert client.put(keys, blocks).all()
        assert client.get(keys) == [b"".join(block) for block in blocks]
        client.delete(keys)

    check()


def test_small_blocks_fill_the_holes_of_a_full_node(start_node, connect):
    client, filler = connect(start_node("--ram", "4MiB")), chain(60, "filler")
    assert client.put(filler, contents(60, SIZE)).all()
    client.delete(filler[::2])
    blocks = contents(70, 23_040, seed=1)
    assert client.put(chain(70), shared(blocks)).all()
    assert holds(client, chain(70), blocks).all()


def test_what_is_written_after_a_timeout_is_never_stored(start_node, connect, monkeypatch):
    node, blocks = start_node(), contents(1, MIB)
    client, buffer, send = connect(node), shared(blocks), FramedConnection._send_with_fd

    def freeze_and_send(connection, *extent, **options):
        node.process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(node.process.pid).status() == psutil.STATUS_STOPPED)
        send(connection, *extent, **options)
        deadline.cancel()

    assert client.put(chain(1, "first"), buffer).all()
    with monkeypatch.context() as patch:
        patch.setattr(FramedConnection, "_send_with_fd", freeze_and_send)
        assert not client.put(chain(1), buffer, timeout=(deadline := client.deadline(60))).any()
    buffer[:] = 0
    node.process.send_signal(signal.SIGCONT)

    eventually(lambda: client.put(chain(1), blocks).all())
    assert holds(client, chain(1), blocks).all()


def test_a_buffer_is_freed_with_its_last_view():
    gc.collect()
    before = psutil.Process().num_fds()
    view = shared_buffer(MIB)[5:].data
    assert psutil.Process().num_fds() == before + 1 and not any(view[:100])
    del view
    assert psutil.Process().num_fds() == before


def test_memory_is_not_taken_for_a_buffer_that_was_freed_in_an_exit_handler():
    script = """if True:
        import atexit, mmap

        @atexit.register  # first, so it runs once `weakref` has stopped calling finalizers
        def reuse_its_address():
            buffers.clear()
            print(shared.extent_of(memoryview(mmap.mmap(-1, 10 << 20))[3 << 20 :])[1])

        from kvstore_client.buffers import shared
        buffers = [shared.shared_buffer(8 << 20)]
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None\n"


def test_a_buffer_whose_descriptor_now_names_another_file_is_copied(client):
    """As in a program that closes all descriptors to become a daemon."""
    buffer, other = shared(blocks := contents(1, MIB)), shared_buffer(MIB)
    os.dup2(extent_of(other.data)[1].fd, extent_of(buffer.data)[1].fd)
    assert client.put(chain(1, "daemon"), buffer).all()
    assert holds(client, chain(1, "daemon"), blocks).all()


@pytest.mark.parametrize(
    ("size", "error", "cause"),
    [
        (0, ValueError, "at least one byte"),
        (-1, ValueError, "at least one byte"),
        (1e6, TypeError, "integer"),
        (1 << 60, MemoryError, "this host has"),
    ],
)
def test_a_buffer_needs_a_possible_size(size, error, cause):
    before = psutil.Process().num_fds()
    with pytest.raises(error, match=cause):
        shared_buffer(size)
    assert psutil.Process().num_fds() <= before


def test_a_refused_put_is_sent_once_and_gives_the_nodes_reason(
    start_node, connect, monkeypatch, caplog
):
    client, blocks = connect(start_node("--ram=16MiB"), timeout=30), contents(1, 12 * MIB)
    assert client.put(chain(1, "pinned"), blocks[:, : 6 * MIB]).all()
    assert client.pin(chain(1, "pinned"), 60).all()
    exchanges, await_done = [], FramedConnection._await_done
    monkeypatch.setattr(
        FramedConnection, "_await_done", lambda *given: exchanges.append(1) or await_done(*given)
    )
    assert not client.put(chain(1), shared(blocks)).any()
    assert f"no room for {12 * MIB} bytes" in caplog.text and len(exchanges) == 1


def test_a_node_that_is_out_of_descriptors_refuses_and_recovers(start_node, connect, caplog):
    node, blocks = start_node(), contents(1, MIB)
    client, process = connect(node, timeout=30), psutil.Process(node.process.pid)
    assert client.put(chain(1, "first"), shared(blocks)).all()
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    assert not client.put(chain(1), shared(blocks)).any()
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert "too many open" in caplog.text
    assert client.put(chain(1), shared(blocks)).all() and holds(client, chain(1), blocks).all()


def begin_put(node, keys, lane="shm", size=SIZE):
    sock = lane_socket(node, lane)
    sock.sendall(greeting())
    next_frame(sock)
    request = pb.PutRequest(keys=bytes(keys), sizes=struct.pack("<I", size), in_place=True)
    sock.sendall(framing.frame(protocol.PUT.code, request))
    return sock


@pytest.fixture
def file():
    with open(memory.create("test", SIZE), "rb") as file:
        yield file.fileno()


def test_extents_may_be_in_a_file_or_follow_on_the_socket(node, client, file):
    block = contents(1, SIZE).tobytes()
    os.pwrite(file, block[:1000], 7)
    with begin_put(node, keys := chain(1, "mixed")) as sock:
        assert sock.recv(1) == DONE
        socket.send_fds(sock, [EXTENT.pack(7, 1000)], [file])
        assert sock.recv(1) == DONE
        sock.sendall(EXTENT.pack(0, SIZE - 1000) + block[1000:])
        assert sock.recv(1) == DONE
        assert not client.contains(keys).any()
        sock.sendall(DONE)
        assert next_frame(sock).mask == b"\1"
    assert client.get(keys) == [block]


@pytest.mark.parametrize(
    ("extent", "files", "reason"),
    [
        (EXTENT.pack(1, SIZE), ["memory"], "past the end"),
        (EXTENT.pack(-1, SIZE), ["memory"], "past the end"),
        (EXTENT.pack(0, SIZE + 1), ["memory"], "longer than the rest"),
        (EXTENT.pack(0, 0), ["memory"], "empty"),
        (EXTENT.pack(0, SIZE)[:5], ["memory"], "one piece"),
        (EXTENT.pack(0, SIZE), ["pipe"], "file in memory"),
        (EXTENT.pack(0, SIZE), ["memory"] * 3, "several files"),
    ],
)
def test_a_bad_extent_is_refused_and_leaves_nothing(node, client, file, extent, files, reason):
    pipe, keys = os.pipe(), chain(1, "bad")
    with begin_put(node, keys) as sock:
        assert sock.recv(1) == DONE
        socket.send_fds(sock, [extent], [pipe[0] if kind == "pipe" else file for kind in files])
        assert reason in next_frame(sock).reason
    any(map(os.close, pipe))
    assert figures(client)["up"] and not client.contains(keys).any()
    folder = f"/proc/{node.process.pid}/fd"
    assert not any("memfd:test" in os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder))


@pytest.mark.parametrize(("way", "size"), [("tcp", SIZE), ("shm", 100)])
def test_only_a_large_local_put_can_be_in_place(node, way, size):
    with begin_put(node, chain(1), way, size) as sock:
        assert "can be in place" in next_frame(sock).reason
