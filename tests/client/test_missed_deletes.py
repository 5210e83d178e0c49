"""A delete that a node did not get reaches it later, whether it is alone or one of many."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore.protocol import MAX_KEYS
from kvstore_client import Client
from kvstore_client.node.missed import MissedDeletes
from tests.blocks import KIB, chain, contents, eventually, holds
from tests.client.cluster.nodes import sees, target

KEYS, OLD, NEW = chain(8), contents(8, KIB), contents(8, KIB, seed=1)


@pytest.fixture(params=[1, 2], ids=["alone", "one of two"])
def absent(request, start_node, drives, lane):
    """A client, and its nodes. The first is stopped, and has missed the delete of four blocks."""
    nodes = [start_node(*drives(1)), *(start_node() for _ in range(request.param - 1))]
    with Client(target(nodes), lane=lane, replicas=2) as client:
        sees(client, nodes)
        assert client.put(KEYS, OLD).all() and client.flush()
        nodes[0].stop()
        client.delete(KEYS[:4])
        yield client, nodes


def test_other_clients_miss_although_the_deleter_makes_no_further_call(absent, connect):
    _, (node, *_) = absent
    node.start()
    other = connect(node)
    eventually(lambda: holds(other, KEYS, OLD).tolist() == [False] * 4 + [True] * 4)


def test_flush_is_false_until_the_delete_is_durable(absent, connect):
    client, (node, *_) = absent
    assert not client.flush()
    node.start()
    eventually(client.flush)
    node.kill()
    node.start()
    assert holds(connect(node), KEYS, OLD).tolist() == [False] * 4 + [True] * 4


def test_a_later_put_neither_meets_the_old_block_nor_is_deleted(start_node, connect, drives, lane):
    node = start_node(*drives(1))
    client = connect(node, lane=lane)
    assert client.put(KEYS, OLD).all() and node.stop() == 0
    assert not client.delete(KEYS).any()
    node.start()
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda n: client.put(KEYS[n : n + 1], [NEW[n]]).all(), range(8)))
    assert holds(client, KEYS, NEW).all()


def replay(log, node_id):
    replayed = []
    while log.has_for(node_id):
        digests, position = log.next_for(node_id)
        assert len(digests) <= MAX_KEYS
        replayed += digests[:, 0].tolist()
        log.applied(node_id, position)
    return replayed


def numbered(start, count):
    return np.arange(start, start + count, dtype=np.uint64)[:, None].repeat(2, axis=1)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 9, MAX_KEYS + 1]), st.sets(st.sampled_from("ab"))),
        max_size=8,
    )
)
def test_each_node_gets_exactly_what_it_missed_in_order(deletes):
    log, owed, start = MissedDeletes(), {"a": [], "b": [], "unknown": []}, 0
    for count, reached in deletes:
        for node_id in reached:  # as any call to it begins
            assert replay(log, node_id) == owed[node_id]
            owed[node_id] = []
        log.add(numbered(start, count), applied_by=reached)
        for node_id in owed.keys() - reached:
            owed[node_id] += range(start, start + count)
        start += count
    assert {node_id: replay(log, node_id) for node_id in owed} == owed


def test_the_log_is_bounded_and_the_newest_stay(caplog):
    log = MissedDeletes()
    for number in range(5000):
        log.add(numbered(number, 1), applied_by=[])
    assert replay(log, "a") == list(range(5000 - 4096, 5000))
    log.add(numbered(0, 1 << 19), applied_by=[])
    assert replay(log, "a") == list(range(1 << 18, 1 << 19))
    assert len(caplog.records) == 1
