"""Small reads, which ask the owners for the blocks with no lookup."""

import threading
import time
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore import protocol
from kvstore.wire import framing
from kvstore_client.node.lanes.framed import FramedConnection
from kvstore_client.routing import direct
from tests.blocks import KIB, chain, contents, eventually, holds
from tests.client.cluster.nodes import copies, holders, scattered, sees, start_nodes
from tests.nodes import frozen


@pytest.fixture
def requests(monkeypatch):
    """Counts those that ask after blocks, by method."""
    counts, frame, lock = Counter(), framing.frame, threading.Lock()

    def counting(code, message):
        if (name := protocol.METHODS[code].name) in ("Get", "GetSmall", "Contains"):
            with lock:
                counts[name] += 1
        return frame(code, message)

    monkeypatch.setattr(framing, "frame", counting)
    return counts


def summed(client, figure):
    return sum(node[figure] for node in client.stats().values())


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("lane", ["tcp", "shm"])
@pytest.mark.parametrize("size", [8, 8 * KIB])
def test_a_read_that_hits_takes_one_round_trip(four, join, requests, lane, replicas, size):
    client = join(four, lane=lane, replicas=replicas)
    keys, blocks = scattered(80, "once"), contents(80, size)
    assert client.put(keys, blocks).all()

    def costs(read):
        requests.clear()
        assert read()
        return requests == Counter(Get=4, Contains=4 * (replicas - 1))

    # A probe may have a node's only connection, or the machine may hold a node up.
    eventually(lambda: costs(lambda: holds(client, keys, blocks).all()))
    eventually(lambda: costs(lambda: client.get(keys) == list(map(bytes, blocks))))


def test_blocks_are_found_wherever_they_lie(stack, join, connect):
    nodes = start_nodes(stack, [[]] * 5)  # so that each is a candidate
    client, alone, salts = join(nodes, replicas=2), list(map(connect, nodes)), iter(range(1000))
    block = st.tuples(st.sampled_from([1, 700, 40_000]), st.sets(st.integers(0, 4), max_size=2))

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.lists(block, min_size=1, max_size=12), st.data())
    def check(blocks, data):
        keys = scattered(len(blocks), next(salts))
        values = [contents(1, size, seed).tobytes() for seed, (size, _) in enumerate(blocks)]
        for row, (_, places) in enumerate(blocks):
            for place in places:
                assert alone[place].put(keys[row : row + 1], [values[row]]).all()
        rows = data.draw(st.lists(st.integers(0, len(blocks) - 1), min_size=1, max_size=20))
        expected = [values[row] if blocks[row][1] else None for row in rows]
        assert client.get(keys[rows]) == expected

        out = [bytearray(len(values[row])) for row in rows]
        out[wrong := data.draw(st.integers(0, len(rows) - 1))].append(0)
        expected[wrong] = None
        hit = client.get_into(keys[rows], out)
        assert [bytes(b) if ok else None for b, ok in zip(out, hit, strict=True)] == expected

    check()


def test_a_frozen_owner_holds_up_neither_hits_nor_misses(four, join):
    client = join(four, replicas=2, lane="tcp")
    keys, blocks = scattered(80, "frozen"), contents(80, KIB)
    assert client.put(keys[:60], blocks[:60]).all()
    with frozen(four[0]):  # the call's time is up before a probe could find that out
        hit = client.get_into(keys, out := np.zeros_like(blocks), timeout=0.9)
        assert hit.tolist() == [True] * 60 + [False] * 20 and (out[:60] == blocks[:60]).all()
        out[:] = 0
    assert holds(client, keys, blocks).sum() == 60 and not out.any()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("lane", ["tcp", "shm"])
def test_a_late_get_is_not_made_again(four, join, monkeypatch, lane, replicas):
    client = join(four, lane=lane, replicas=replicas)
    keys, blocks = scattered(80, "late"), contents(80, 4 * KIB)
    assert client.put(keys[:70], blocks[:70]).all()
    monkeypatch.setattr(FramedConnection, "take_reply", lambda *_: None)
    monkeypatch.setattr(FramedConnection, "take_part", lambda *_: None)
    monkeypatch.setattr(direct, "BRIEF_S", 20)  # or a slow lookup would turn to other copies
    monkeypatch.setattr("kvstore_client.routing.reading._LEAST_DELAY_S", 20)
    assert holds(client, keys, blocks).tolist() == [True] * 70 + [False] * 10
    assert summed(client, "ram_hits") == 70
    assert client.contains(keys).sum() == 70  # no reply was left on a connection


@pytest.mark.parametrize("fault", ["stalls", "breaks"])
def test_a_reply_that_stops_halfway_is_replaced_whole(four, join, connect, monkeypatch, fault):
    """The two copies differ, as two engines' work may, so a mixture would show."""
    keys, versions = chain(1, f"direct {fault}"), contents(2, 256 * KIB)
    for node, version in zip(four[:2], versions, strict=True):
        connect(node).put(keys, [version])
    client, out = join(four[:2], replicas=2, lane="tcp"), np.zeros_like(versions[:1])
    receive, begun = FramedConnection._receive, {}

    def take_half(connection, patience):
        connection._fill(128 * KIB, client.deadline())
        begun[connection] = connection._buffer[-KIB:]

    def faulty(connection, views, deadline):
        if connection not in begun:
            return receive(connection, views, deadline)
        while fault == "stalls":
            time.sleep(deadline.next_wait_s())
        raise ConnectionError

    monkeypatch.setattr(FramedConnection, "take_part", take_half)
    monkeypatch.setattr(FramedConnection, "_receive", faulty)
    for _ in range(20):  # a probe may have the node's only connection
        assert client.get_into(keys, out).all()
        if begun:
            break
    (other,) = (each for each in versions if next(iter(begun.values())) not in each.tobytes())
    assert np.array_equal(out[0], other)


@pytest.mark.parametrize("limit", [[], ["--drive-limit=1MB/s"]], ids=["quick", "slow"])
def test_a_get_comes_in_parts_from_ram_and_flash(stack, join, tmp_path, limit):
    flags = [[f"--drive={tmp_path}/{name}{n}:16MiB" for n in range(2)] for name in "ab"]
    client = join(nodes := start_nodes(stack, flags), lane="tcp", timeout=20)
    keys, blocks = scattered(60, "parts"), contents(60, 8 * KIB)
    assert client.put(keys[:50], blocks[:50]).all() and client.flush()
    for node in nodes:
        node.stop()
        node.flags += tuple(limit)
        node.start()
    eventually(lambda: client.contains(keys[:50]).all())
    sees(client, nodes)
    assert client.put(keys[50:], blocks[50:]).all() and holds(client, keys, blocks).all()
    assert (summed(client, "flash_hits"), summed(client, "ram_hits")) == (50, 10)


def test_a_damaged_copy_is_dropped_and_the_other_read(three, join):
    client = join(three, replicas=2)
    keys, blocks = scattered(30, "damaged"), contents(30, KIB)
    assert client.put(keys, blocks).all() and client.flush()
    (its,) = holders(three[:1], keys)
    three[0].stop()
    with open(three[0].drive / "kvstore.data", "r+b") as file:
        data = file.read()
        for block in blocks[its]:
            file.seek(data.index(block.tobytes()))
            file.write(bytes([block[0] ^ 1]))
    three[0].start()
    sees(client, three)
    eventually(lambda: (copies(three, keys) == 2).all())
    assert holds(client, keys, blocks).all() and summed(client, "corrupt_blocks") > 0


def test_an_interrupt_leaves_no_reply_for_the_next_call(four, join, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    client, keys, blocks = join(four, lane="tcp"), scattered(80, "stopped"), contents(80, KIB)
    assert client.put(keys, blocks).all()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FramedConnection, "take_part", interrupt)
        client.get(keys[:40])
    assert holds(client, keys[40:], blocks[40:]).all()
    assert not any(node["client"] for node in client.stats().values())


def test_replies_that_have_come_are_left_once_the_time_is_up(four, join, monkeypatch):
    def slow(connection, patience):
        taken.append(take(connection, patience))
        time.sleep(max(deadline.remaining_s, 0))
        return taken[-1]

    client, keys = join(four, lane="tcp"), scattered(80, "overdue")
    assert client.put(keys, contents(80, KIB)).all()
    take, taken, deadline = FramedConnection.take_part, [], client.deadline(0.3)
    monkeypatch.setattr(FramedConnection, "take_part", slow)
    client.get(keys, timeout=deadline)
    assert len(taken) == 1
