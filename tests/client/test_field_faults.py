"""Faults that other KV stores have had in the field, seen as an engine would see them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvstore_client import Client
from kvstore_client.local import LocalNode
from kvstore_client.node import session
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.client.cluster.nodes import copies, holders, scattered, sees, start_nodes, target
from tests.nodes import frozen

pytestmark = pytest.mark.long


def test_blocks_evicted_between_the_lookup_and_the_read_miss_from_there_on(start_node, connect):
    client = connect(start_node("--ram=8MiB"))
    keys, blocks = chain(24), contents(24, 256 * KIB)
    assert client.put(keys, blocks).all() and client.match(keys) == 24
    assert client.put(chain(16, "other"), blocks[:16]).all()
    hit = holds(client, keys, blocks).tolist()
    assert 0 < sum(hit) < 24 and hit == sorted(hit, reverse=True)
    assert figures(client)["client"] == {}, "an ordinary miss is no problem"


def test_a_node_that_returns_gets_only_the_missing_copies_of_what_is_read():
    with contextlib.ExitStack() as stack:
        nodes = start_nodes(stack, [[f"--node-id={name}"] for name in "abc"])
        client = stack.enter_context(Client(target(nodes), replicas=2))
        sees(client, nodes)
        keys, blocks = scattered(300, "return"), contents(300, KIB)
        assert client.put(keys[:150], blocks[:150]).all()
        (lost,) = holders(nodes[:1], keys)
        nodes[0].kill()
        sees(client, nodes[1:])
        assert client.put(keys[150:], blocks[150:]).all()

        def totals():
            stats = [node for node in client.stats().values() if node["up"]]
            names = "stored_blocks", "read_bytes", "misses"
            sums = [sum(node[name] for node in stats) for name in names]
            return np.array([*sums, sum(node["client"].get("timeouts", 0) for node in stats)])

        def read():
            for start in range(90, 300, 30):
                prompt = slice(start, start + 30)
                assert client.match(keys[prompt]) == 30
                assert holds(client, keys[prompt], blocks[prompt]).all()

        before, wanted = totals(), lost & (np.arange(300) >= 90)
        nodes[0].start()
        sees(client, nodes)
        read()
        eventually(lambda: (copies(nodes, keys[90:]) == 2).all())
        read()
        # What was put while it was away has two copies, and what nobody reads is left as it is.
        assert (holders(nodes[:1], keys) == wanted).all()
        stored, read_bytes, misses, timeouts = totals() - before
        assert (stored, misses, timeouts) == (wanted.sum(), 0, 0)
        # No read is sent to the empty node first. A busy host may make the client hedge a few.
        assert read_bytes < 2 * 2 * blocks[90:].size


def test_the_connections_that_a_burst_opened_close_afterwards(start_node, connect, monkeypatch):
    monkeypatch.setattr(session, "_SPARE_S", 0.2)
    client, keys = connect(node := start_node(), lane="tcp"), chain(1)
    assert client.put(keys, [b"x"]).all()
    descriptors = psutil.Process(node.process.pid).num_fds
    before = descriptors()
    with contextlib.ExitStack() as views:  # each has a connection until it closes
        for _ in range(20):
            views.enter_context(client.view(keys))
        assert descriptors() >= before + 19
    eventually(lambda: client.match(keys) == 1 and descriptors() <= before + 1)


def test_the_threads_that_a_frozen_node_tied_up_end_afterwards(start_node, connect):
    nodes = start_node(), start_node()
    client, keys = connect(target(nodes), replicas=2), scattered(8, "threads")
    sees(client, nodes)
    earlier = set(threading.enumerate())
    with frozen(nodes[0]), ThreadPoolExecutor(16) as users:
        list(users.map(client.contains, [keys] * 16))
    assert len(set(threading.enumerate()) - earlier) > 8
    # Calls go on meanwhile, and must not keep them all in use.
    eventually(lambda: not client.match(keys) and len(set(threading.enumerate()) - earlier) <= 3)


def test_memory_holds_when_several_clients_write_ten_times_over(start_node, connect, drives):
    node = start_node("--ram=8MiB", "--headroom=1", *drives(1, "8MiB"), kind=LocalNode)

    def write(name):
        client, peak = connect(node, lane=name[0]), 0
        blocks = contents(16, 64 * KIB)
        for batch in range(30):
            assert client.put(chain(16, (name, batch)), blocks).all()
            peak = max(peak, psutil.Process(node.process.pid).memory_info().rss)
        assert figures(client)["ram_used_bytes"] <= 8 * MIB
        return peak

    for run in range(2):
        if run:
            node.kill()
            node.start()
        idle = psutil.Process(node.process.pid).memory_info().rss
        with ThreadPoolExecutor() as threads:
            peak = max(threads.map(write, [(lane, run) for lane in ("shm", "tcp", "grpc")]))
        assert peak - idle < 32 * MIB  # of the 90 MiB written
