"""The RAM tier's limits, eviction and holds, through a real node."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvstore_client.local import LocalNode
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.chance import dice


def flood(client, total=48 * MIB, size=64 * KIB, each=lambda: None):
    blocks = contents(MIB // size, size)
    for _ in range(total // MIB):
        assert client.put(chain(len(blocks), dice.random()), blocks).all()
        each()


def test_the_mix_of_sizes_may_shift(start_node, connect):
    client = connect(start_node("--ram", "16MiB"))
    hot, hot_blocks = chain(50, "hot"), contents(50, 700)
    client.put(hot, hot_blocks)
    for size in 512, 4 * MIB, 23_040, MIB + 1, 3000, 7 * MIB:
        count = max(MIB // size, 1)
        blocks, written = contents(count, size, size), []
        for turn in range(40 * MIB // blocks.nbytes):
            written.append(keys := chain(count, (size, turn)))
            assert client.put(keys, blocks).all()
            assert client.match(hot) == len(hot)
        assert sum(holds(client, keys, blocks).sum() for keys in written) * size > 6 * MIB
        assert holds(client, hot, hot_blocks).all()


def test_a_large_block_fits_among_scattered_small_ones(start_node, connect):
    client = connect(start_node("--ram", "16MiB"))
    keys, blocks = chain(15_000), contents(15_000, KIB)
    assert client.put(keys, blocks).all()
    client.delete(keys[np.arange(len(keys)) % 8 > 0])
    assert client.put(large := chain(1, "large"), block := contents(1, 6 * MIB)).all()
    assert holds(client, large, block).all()
    assert holds(client, keys[::8], blocks[::8]).all()


def test_the_smallest_and_the_largest_block(start_node, connect):
    client = connect(start_node("--ram", "300MiB"))
    blocks = [b"x", np.arange(32 * MIB, dtype=np.uint64)]
    assert client.put(keys := chain(2), blocks).all()
    with client.view(keys[:1]) as (tiny,):
        assert tiny == b"x"
    blocks[1][:] = 0
    assert client.get_into(keys[1:], blocks[1:]).all()
    assert np.array_equal(blocks[1][::4099], np.arange(0, 32 * MIB, 4099))


def test_a_block_larger_than_the_node_is_refused_and_nothing_is_lost(start_node, connect):
    client = connect(start_node("--ram", "4MiB"))
    keys = chain(3)
    assert client.put(keys, [b"a", bytes(5 * MIB), b"c"]).tolist() == [True, False, True]
    assert client.get(keys) == [b"a", None, b"c"]


def test_a_full_index_evicts(start_node, connect):
    client = connect(start_node("--max-blocks", 1000))
    for turn in range(30):
        assert client.put(keys := chain(100, turn), blocks := contents(100, 8, turn)).all()
    assert holds(client, keys, blocks).all()
    assert 900 <= figures(client)["blocks"] <= 1000
    assert client.put(chain(1500), contents(1500, 8)).sum() == 1000


def test_readers_and_writers_racing_with_eviction_see_no_wrong_byte(start_node, connect):
    node = start_node("--ram", "16MiB", kind=LocalNode)

    def work(seed):
        client, rng, hits = (
            connect(node, lane=["shm", "tcp", "grpc"][seed % 3]),
            np.random.default_rng(seed),
            0,
        )
        for _ in range(60):
            which = int(rng.integers(40))
            size = int(1.42**which) + 1
            count = min(2 * MIB // size, 300)
            keys, blocks = chain(count, which), contents(count, size, which)
            hits += holds(client, keys, blocks).sum()
            assert client.put(keys, blocks).all()
        return hits

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(work, range(6))) > 0
    stats = figures(connect(node))
    assert stats["evicted_blocks"] > 0 and stats["corrupt_blocks"] == 0
    assert psutil.Process(node.process.pid).memory_info().rss < (16 + 200) * MIB


def test_a_pin_holds_until_its_time(start_node, connect, lane):
    client = connect(start_node("--ram", "8MiB"), lane=lane)
    keys, blocks = chain(8), contents(8, 64 * KIB)
    client.put(keys[:6], blocks[:6])
    assert client.pin(keys, 60).tolist() == [True] * 6 + [False] * 2
    flood(client, 24 * MIB)
    assert holds(client, keys, blocks).sum() == 6
    client.pin(keys[:3], 0.05)
    eventually(lambda: figures(client)["pinned_bytes"] == 3 * 64 * KIB)
    client.delete(keys)
    assert figures(client)["pinned_bytes"] == 0


def test_pins_leave_room_for_other_work(start_node, connect):
    client = connect(start_node("--ram", "8MiB"))
    client.put(keys := chain(7), contents(7, MIB))
    for _ in range(2):  # renewing takes no more room
        assert client.pin(keys, 60).tolist() == [True] * 4 + [False] * 3
    flood(client, 16 * MIB)


def test_a_view_stays_right_while_the_tier_turns_over(start_node, connect):
    client = connect(start_node("--ram", "16MiB"), lane="shm")
    keys, blocks = chain(12), contents(12, MIB)
    client.put(keys, blocks)
    with client.view(keys) as views:
        assert figures(client)["lent_bytes"] == 4 * MIB  # the cap; the others are copies
        client.delete(keys[:2])
        flood(client)
        assert [bytes(view) for view in views] == [block.tobytes() for block in blocks]
    eventually(lambda: figures(client)["lent_bytes"] == 0)


@pytest.mark.parametrize("lane", ["shm", "grpc"])
def test_the_holds_of_a_dead_client_end(start_node, connect, lane):
    node = start_node()
    client = connect(node)
    client.put(chain(4), contents(4, MIB))
    code = f"""
from kvstore_client import Client
from tests.blocks import chain
client = Client({node.address!r}, lane={lane!r})
with client.view(chain(4)):
    print(client.pin(chain(4), 600).sum(), flush=True)
    input()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as other:
        assert other.stdout.readline() == b"4\n"
        assert figures(client)["pinned_bytes"] == 4 * MIB
        other.kill()
    client.delete(chain(4)[:1])
    eventually(lambda: figures(client)["pinned_bytes"] + figures(client)["lent_bytes"] == 0)
    assert figures(client)["ram_used_bytes"] == 3 * MIB


@pytest.mark.parametrize("keep", ["pin", "view"])
def test_a_few_scattered_blocks_keep_no_large_one_out(start_node, connect, drives, keep):
    node = start_node("--ram", "32MiB", "--headroom=1", *drives(1, "128MiB"))
    client, cold, large = connect(node, lane="shm"), chain(1, "cold"), contents(1, 4 * MIB)
    assert client.put(cold, large).all() and client.flush()
    keys, blocks = chain(512), contents(512, 64 * KIB, 1)
    assert client.put(keys, blocks, timeout=20).all() and client.flush()
    keys, blocks = keys[::16], blocks[::16]  # one in each MiB
    with client.view(keys if keep == "view" else keys[:0], timeout=20) as views:
        if keep == "pin":
            assert client.pin(keys, 600).all()
        else:
            assert figures(client)["lent_bytes"] >= blocks.nbytes // 2
        assert holds(client, cold, large).all()
        assert client.put(chain(1, "new"), large, timeout=5).all()
        assert b"".join(views) == (blocks.tobytes() if keep == "view" else b"")
    assert holds(client, keys, blocks).all()
