"""Which clients the watchdog drops. Its clock is the test's, which moves on with each step."""

import asyncio
import contextlib
import socket
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from kvstore.views import pieces
from kvstore_client.node import reads
from kvstore_client.node.lanes import framed
from kvstore_server.ram.obstruction import obstructors
from kvstore_server.transport.client_socket import ClientSocket
from kvstore_server.transport.limits import StallTimer, Watchdog
from tests.blocks import KIB, MIB, chain, contents, eventually, holds


def extents(*pairs):
    return tuple(np.array(pairs, np.int64).reshape(-1, 2).T * MIB)


@pytest.mark.parametrize(
    ("wanted", "views", "pins", "stalled", "dropped"),
    [
        ([4], [], [], [[(0, 1)]], []),
        ([4], [], [], [[(0, 1)], [(1, 6)]], [1]),
        ([5], [], [], [[(0, 2)], [(4, 1)]], [1]),
        ([2, 2, 2], [], [], [[(4, 1)]], []),
        ([4], [], [(4, 4)], [[(0, 1)]], [0]),
        ([4], [], [(0, 4)], [[(0, 1)]], []),
        ([6], [(4, 1)], [], [[(0, 1)]], []),
        ([8], [], [], [[], [(0, 1)], [(0, 1)]], [1, 2]),
    ],
    ids=[
        "it waits for something else",
        "one of two is enough",
        "a small hold splits the room",
        "small blocks fit around it",
        "pins take the rest",
        "its block is pinned anyway",
        "a view would still be in the way",
        "two hold one block",
    ],
)
def test_who_is_in_the_way(wanted, views, pins, stalled, dropped):
    stalled = [extents(*held) for held in stalled]
    found = obstructors(8 * MIB, np.array(wanted) * MIB, extents(*views), extents(*pins), stalled)
    assert sorted(found) == dropped


class Watched:
    """A watchdog with one client, which is always in someone's way."""

    def __init__(self):
        self.now, self.stats = 0.0, SimpleNamespace(turned_away=Counter())
        self.watchdog = Watchdog()

    def watch(self, timer):
        self.watchdog.timers.add(timer)
        timer.holder = SimpleNamespace(ram_extents=extents)

    def dropped_after(self, *steps_s):
        store = SimpleNamespace(starved=True, obstructors=lambda held: range(len(held)))
        for step_s in steps_s:
            self.now += step_s
            self.watchdog.check(self.now, store)
        return bool(self.stats.turned_away["stalled"])


def test_a_pause_of_the_node_is_no_stall_of_the_client():
    watched = Watched()
    watched.watch(timer := StallTimer(lambda: None, watched.stats, lambda: watched.now))
    timer.restart()
    assert not watched.dropped_after(0.1, 0.1, 5)
    assert watched.dropped_after(*[0.1] * 8)


@pytest.mark.parametrize("client", ["reads", "writes"])
def test_a_slow_client_on_tcp_is_dropped_only_once_it_stops(client):
    async def run(ours, theirs):
        watched = Watched()
        threads = SimpleNamespace(run=asyncio.to_thread)
        sock = ClientSocket(ours, threads, watched.stats, lambda: watched.now)
        watched.watch(sock.timer)
        move = sock.write if client == "reads" else sock.read_into
        moving = asyncio.create_task(move([memoryview(bytearray(4 * MIB))], 4 * MIB))
        await asyncio.sleep(0)
        with contextlib.closing(theirs):
            for _ in range(6):
                before = sock.timer.traffic()
                if client == "reads":
                    theirs.recv(256 * KIB, socket.MSG_WAITALL)
                else:
                    theirs.sendall(bytes(KIB))
                eventually(lambda before=before: sock.timer.traffic() != before)
                assert not watched.dropped_after(*[0.1] * 5)
            eventually(lambda: watched.dropped_after(*[0.1] * 10))
            with pytest.raises((EOFError, OSError)):
                await moving

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as theirs:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
        theirs.connect(listener.getsockname())
        with listener.accept()[0] as ours:
            asyncio.run(run(ours, theirs))


@pytest.mark.parametrize(("lane", "encrypted"), [("shm", False), ("tcp", False), ("tcp", True)])
def test_a_slow_reader_keeps_its_blocks_while_a_put_waits(
    start_node, connect, secrets, monkeypatch, lane, encrypted
):
    node = start_node("--ram=32MiB", *secrets.tls * encrypted)
    connect = partial(connect, timeout=20, tls=encrypted and secrets.ca)
    keys, blocks = chain(1), contents(1, 24 * MIB)  # far more than a socket's buffers take
    writer, move_and_hash, stored = connect(node), reads.move_and_hash, []

    def put():
        stored.append(writer.put(chain(1, "other"), blocks, timeout=1.2).any())

    def crawl(out, which, move):
        def slowly(views):  # so that none of the node's system calls ends while the put waits
            for piece in pieces(views, 32 * KIB):
                move(piece)
                waiter.join(0.02)

        (waiter := threading.Thread(target=put)).start()
        yield from move_and_hash(out, which, slowly)
        waiter.join()

    def keeps_them():
        writer.delete(chain(1, "other"))
        reader, before = connect(node, lane=lane), len(stored)
        hit = writer.put(keys, blocks).all() and holds(reader, keys, blocks).all()
        return hit and stored[before:] == [False]

    monkeypatch.setattr(reads, "move_and_hash", crawl)
    monkeypatch.setattr(framed, "_REPORT_S", 0.01)
    # A busy host may really stall the reader. But one whose progress went unseen would always fail.
    eventually(keeps_them)
