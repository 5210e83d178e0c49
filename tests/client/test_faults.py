"""A node that is dead, frozen or wrong gives misses, on time, and no late bytes."""

import asyncio
import contextlib
import multiprocessing
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

from kvstore import checksums
from kvstore_client import AsyncClient
from kvstore_client.node import reads, single
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.deadlines import ends_within
from tests.nodes import frozen
from tests.server.raw import hello


def assert_all_miss(client, timeout=0.1):
    keys, blocks = chain(4), contents(4, 2 * MIB)

    def view(**options):
        with client.view(keys, **options) as views:
            return any(views)

    for call in (
        lambda **o: client.match(keys, **o),
        lambda **o: client.put(keys, blocks, **o).any(),
        lambda **o: client.get_into(keys, blocks, **o).any(),
        lambda **o: any(client.get(keys[:1], **o)),
        lambda **o: client.delete(keys[3:], **o).any(),
        lambda **o: client.pin(keys, 1, **o).any(),
        lambda **o: any(node["up"] for node in client.stats(**o).values()),
        client.flush,
        view,
    ):
        with ends_within(timeout):
            assert not call(timeout=timeout)


def test_a_dead_node_misses_and_hits_resume_unaided(start_node, connect, lane, caplog):
    caplog.set_level("INFO", "kvstore_client")
    node = start_node()
    client, keys, blocks = connect(node, lane=lane), chain(4), contents(4, 2 * MIB)
    assert client.put(keys, blocks).all()
    node.kill()
    assert_all_miss(client, timeout=2)
    with connect(node, lane=lane) as newcomer:  # left open, it too would say that the node is back
        assert_all_miss(newcomer, timeout=2)
    assert node.address in caplog.text and "the node is back" not in caplog.text
    node.start()
    assert client.put(keys, blocks).all() and holds(client, keys, blocks).all()
    assert caplog.text.count("the node is back") == 1
    assert figures(client)["client"]["failures"] > 0


def test_a_frozen_node_misses_and_its_late_reply_touches_nothing(start_node, connect, lane):
    node = start_node()
    client, keys, blocks = connect(node, lane=lane), chain(3, "kept"), contents(3, 2 * MIB)
    client.put(keys, blocks)
    holds(client, keys, blocks)
    with frozen(node):
        assert not client.get_into(keys, out := np.zeros_like(blocks), timeout=0.1).any()
        out[:] = 7
        assert_all_miss(client)
        assert_all_miss(newcomer := connect(node, lane=lane))
    assert holds(client, keys, blocks).all() and holds(newcomer, keys, blocks).all()
    assert (out == 7).all()


def test_a_node_killed_in_the_middle_of_reads_gives_no_wrong_byte(start_node, connect, lane):
    node = start_node()
    client, keys, blocks = connect(node, lane=lane), chain(8), contents(8, 3 * MIB)
    assert client.put(keys, blocks).all()
    threading.Timer(0.1, node.kill).start()
    eventually(lambda: not all(holds(client, keys, blocks).all() for _ in range(20)))


def test_an_idle_client_lets_go_of_a_dead_nodes_memory(start_node, connect):
    def maps():
        return sum("kvstore-arena" in m.path for m in psutil.Process().memory_maps(grouped=False))

    before, node = maps(), start_node()
    client = connect(node, lane="shm")
    client.put(keys := chain(2), blocks := contents(2, MIB))
    assert holds(client, keys, blocks).all() and maps() > before
    node.kill()
    eventually(lambda: maps() <= before)


@pytest.mark.parametrize("read", ["get_into", "get", "view"])
@pytest.mark.parametrize(("count", "size"), [(1, 100), (3, 100 * KIB)])
def test_a_corrupt_block_is_a_miss_and_can_be_stored_again(
    start_node, connect, drives, tmp_path, lane, read, count, size
):
    node = start_node("--ram=4M", *drives(1, "4MiB"))
    client, keys, blocks = connect(node, lane=lane), chain(count), contents(count, size)
    client.put(keys, blocks)
    assert node.stop() == 0
    data = tmp_path / "drive0" / "kvstore.data"
    with open(data, "r+b") as file:
        file.seek(data.read_bytes().index(blocks[-1].tobytes()) + 50)
        file.write(bytes([blocks[-1, 50] ^ 1]))
    node.start()

    if read == "get_into":
        hit = holds(client, keys, blocks).tolist()
    else:
        with (
            client.view(keys)
            if read == "view"
            else contextlib.nullcontext(client.get(keys)) as found
        ):
            hit = [block is not None for block in found]
    assert hit == client.contains(keys).tolist() == [True] * (count - 1) + [False]
    assert figures(client)["corrupt_blocks"] == 1
    assert client.put(keys, blocks).all() and holds(client, keys, blocks).all()


@contextlib.contextmanager
def relay_that_damages(node):
    """Stands at the node's advertised address, and changes b"good" in what the node sends."""

    def pipe(source, sink, good):
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                sink.sendall(data.replace(b"good", good))
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far, ThreadPoolExecutor() as pool:
                pool.submit(pipe, self.request, far, b"good")
                pipe(far, self.request, b"evil")

    port = hello(node).tcp_port
    with socketserver.ThreadingTCPServer(("127.0.0.2", port), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            relay.shutdown()


@pytest.mark.parametrize("size", [100, 100 * KIB])
def test_bytes_that_change_on_the_way_are_a_miss(start_node, connect, size):
    client = connect(node := start_node("--advertise=127.0.0.2"), lane="tcp")
    keys, blocks = chain(2), [b"good" * (size // 4), b"fine" * (size // 4)]
    with relay_that_damages(node):
        assert client.put(keys, blocks).all()
        assert client.get(keys[:1]) == [None] and client.get(keys[1:]) == blocks[1:]
        assert client.put(keys, blocks).all()
        assert not client.get_into(keys[:1], [bytearray(size)]).any()


def test_the_async_client_has_every_method(start_node, lane):
    async def main():
        keys, blocks = chain(4), contents(4, MIB)
        async with AsyncClient(node.address, lane=lane) as client:
            assert (await client.put(keys, blocks)).all() and await client.flush()
            assert await asyncio.gather(*(client.match(keys) for _ in range(100))) == [4] * 100
            assert (await client.get_into(keys, out := np.zeros_like(blocks))).all()
            assert np.array_equal(out, blocks)
            async with client.view(keys) as views:
                assert list(map(bytes, views)) == await client.get(keys)
            assert (await client.pin(keys, 9)).all() and (await client.prefetch(keys)).all()
            assert (await client.stats())[node.address]["pinned_bytes"] == 4 * MIB
            assert (await client.delete(keys)).all() and not (await client.contains(keys)).any()

    node = start_node()
    asyncio.run(main())


def test_a_cancelled_read_ends_promptly_and_touches_nothing_later(start_node, lane):
    async def main():
        keys, blocks = chain(4), contents(4, 2 * MIB)
        async with AsyncClient(node.address, lane=lane) as client:
            await client.put(keys, blocks)
            with frozen(node), ends_within(0.15), pytest.raises(TimeoutError):
                await asyncio.wait_for(client.get_into(keys, out := np.zeros_like(blocks)), 0.1)
            assert (await client.get_into(keys, blocks.copy())).all()
            assert not out.any()

    node = start_node()
    asyncio.run(main())


def wait_for_room(pool, client, size):
    """Starts a put, and gives it time to reach the node."""
    block = contents(1, size, 1)
    figures(client)
    put = pool.submit(client.put, chain(1, "waiting"), block)
    time.sleep(0.3)
    return put


def test_a_view_that_the_node_dropped_unseen_has_no_wrong_byte(start_node, connect, monkeypatch):
    node = start_node("--ram=8M")
    client, keys, blocks = connect(node, lane="shm"), chain(2), contents(2, 64 * KIB)
    client.put(keys, blocks)
    puts = []

    def hash_as_the_node_freezes(views):
        monkeypatch.undo()
        hashes = checksums.hash_each(views)
        puts.append(wait_for_room(pool, connect(node), 8 * MIB))
        node.process.send_signal(signal.SIGSTOP)
        threading.Timer(1, node.process.send_signal, [signal.SIGCONT]).start()
        time.sleep(0.1)
        return hashes

    monkeypatch.setattr(checksums, "hash_each", hash_as_the_node_freezes)
    with ThreadPoolExecutor() as pool, client.view(keys) as views:
        wait(puts, 2)
        assert all(v is None or v == block.data for v, block in zip(views, blocks, strict=True))


def test_a_view_outlives_a_node_that_stops(start_node, connect, drives):
    node = start_node("--ram=8M", *drives(1))
    client, keys, blocks = connect(node, lane="shm"), chain(2), contents(2, 64 * KIB)
    assert client.put(keys, blocks).all() and client.flush()
    with ThreadPoolExecutor() as pool, client.view(keys) as views:
        wait_for_room(pool, connect(node), 8 * MIB)
        assert node.stop() == 0
        assert b"".join(views) == blocks.tobytes()


@pytest.mark.parametrize(("lane", "count"), [("shm", 1), ("shm", 2), ("tcp", 1), ("tcp", 2)])
def test_a_dropped_reader_condemns_no_good_block(
    start_node, connect, drives, monkeypatch, lane, count
):
    node = start_node("--ram=8M", "--headroom=1", *drives(1))
    client, keys = connect(node, lane=lane), chain(count)
    blocks = contents(count, (MIB + 4 * KIB) // count)
    assert client.put(keys, blocks).all() and client.flush()
    module, mover = (single, "move_large") if count == 1 else (reads, "move_and_hash")

    def stall_then_move(*args):
        monkeypatch.undo()
        assert connect(node).put(chain(1, "other"), contents(1, 8 * MIB, 1)).all()
        return getattr(module, mover)(*args)

    monkeypatch.setattr(module, mover, stall_then_move)
    holds(client, keys, blocks)
    assert figures(client)["corrupt_blocks"] == 0
    assert holds(client, keys, blocks).all()


def test_a_client_works_in_an_exit_handler(start_node, lane):
    script = f"""if True:
        import atexit
        atexit.register(lambda: print(client.flush()))
        from kvstore_client import Client
        client = Client({start_node().address!r}, lane={lane!r})
        client.flush()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"True\n", b"")


def test_the_async_client_across_a_fork_a_cancel_and_a_close(start_node):
    client, keys = AsyncClient(start_node().address), chain(1)
    assert asyncio.run(client.put(keys, [b"x"])).all()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(asyncio.run(client.match(keys)) != 1)
    )
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0

    async def cancel_one_of_two():
        deadline = client.deadline()
        first = asyncio.create_task(client.match(keys, timeout=deadline))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        return await client.match(keys, timeout=deadline)

    assert asyncio.run(cancel_one_of_two()) == 1
    asyncio.run(client.close())
    with pytest.raises(ValueError, match="closed"):
        asyncio.run(client.match(keys))
