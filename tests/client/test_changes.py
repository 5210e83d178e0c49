"""What a client does about changes that a node has missed or lost, alone or as one of many."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore.protocol import MAX_KEYS
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.local import LocalNode
from kvstore_client.node.changes import Changes, NodeRun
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
    client, nodes = absent
    node = nodes[0]
    assert not client.flush()
    node.start()
    eventually(client.flush)
    node.kill()
    node.start()
    other = connect(target(nodes), replicas=2)
    assert holds(other, KEYS, OLD).tolist() == [False] * 4 + [True] * 4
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


@pytest.fixture(params=[1, 2], ids=["alone", "one of two"])
def durable(request, start_node, connect, tmp_path):
    """A client with flushed blocks, and one of its nodes."""
    nodes = [start_node(f"--drive={tmp_path}/{n}:16MiB") for n in range(request.param)]
    client = connect(target(nodes), replicas=2)
    sees(client, nodes)
    assert client.put(KEYS, OLD).all() and client.flush()

    def restart(how):
        how(nodes[0])
        nodes[0].start()
        eventually(lambda: client.stats()[nodes[0].address].get("uptime_s"))
        sees(client, nodes)

    return client, nodes[0], restart


def test_a_crash_makes_the_next_flush_false_and_undoes_no_delete(durable, connect):
    client, node, restart = durable
    assert client.put(chain(8, "unflushed"), NEW).all() and client.delete(KEYS[:4]).all()
    restart(LocalNode.kill)
    assert not client.flush()
    assert holds(connect(node), KEYS, OLD).tolist() == [False] * 4 + [True] * 4
    assert client.put(chain(8, "unflushed"), NEW).all() and client.flush()


def test_a_crash_after_a_flush_loses_nothing(durable):
    client, _, restart = durable
    assert client.delete(KEYS).all() and client.put(KEYS, NEW).all() and client.flush()
    restart(LocalNode.kill)
    assert client.put(chain(8, "later"), NEW).all() and client.flush()
    assert holds(client, KEYS, NEW).all()


def test_a_clean_restart_loses_nothing(start_node, connect, drives):
    client = connect(node := start_node(*drives(1)))
    assert client.put(KEYS, OLD).all() and client.delete(KEYS).all() and client.put(KEYS, NEW).all()
    for _ in range(2):
        assert node.stop() == 0
        node.start()
    assert client.flush() and holds(client, KEYS, NEW).all()


def leaves_hints(client, nodes):
    """Whether the second node keeps any for the first, which is down."""
    assert nodes[0].stop() == 0
    eventually(lambda: client._router.membership.absent())
    assert client._router.membership.leave_missed_deletes(Deadline(20))
    members = client.stats()[nodes[1].address]["cluster"]["members"]
    return any(member["missed_erasures"] for member in members)


@pytest.fixture
def put_again(start_node, connect, tmp_path):
    """A client of two nodes, which has deleted its blocks and put new ones, with no flush."""
    nodes = [start_node(f"--drive={tmp_path}/{name}:16MiB") for name in "ab"]
    sees(client := connect(target(nodes), replicas=2), nodes)
    assert client.put(KEYS, OLD).all() and client.delete(KEYS).all() and client.put(KEYS, NEW).all()
    return client, nodes


def test_a_member_does_not_repeat_a_delete_after_a_clean_restart(put_again, connect):
    client, nodes = put_again
    assert leaves_hints(client, nodes)
    nodes[0].start()
    eventually(client.flush)
    alone = connect(nodes[0])
    eventually(lambda: holds(alone, KEYS, NEW).all())


def test_a_delete_is_not_hinted_once_the_node_has_long_outlived_it(clock, request):
    clock.now = time.monotonic() - 60
    client, nodes = request.getfixturevalue("put_again")
    assert not leaves_hints(client, nodes)


def hello(node_id, run=0, **fields):
    return pb.HelloReply(node_id=node_id, run_id=bytes([run]), **fields)


def numbered(number, keys=1):
    return pb.DeleteRequest(keys=bytes(16 * keys), erasure_id=number.to_bytes(8))


def replay(changes, node):
    run = NodeRun(node.node_id, node.run_id)
    return [int.from_bytes(request.erasure_id) for request in changes.replay(run)]


STEPS = st.tuples(st.sampled_from(["delete", "crash", "flush"]), st.sets(st.sampled_from("ab")))


@given(st.lists(STEPS, max_size=20))
def test_each_node_ends_with_every_delete_and_flush_is_true_only_when_all_are_synced(steps):
    changes, nodes = Changes(), {name: hello(name) for name in "ab"}
    applied, synced, made = {"a": [], "b": []}, {"a": [], "b": []}, []

    def call(name):
        changes.note_run(nodes[name])
        applied[name] += replay(changes, nodes[name])
        assert applied[name] == made

    for number, (step, names) in enumerate(steps, 1):
        for name in names:
            if step == "crash":
                nodes[name], applied[name] = hello(name, number), list(synced[name])
            else:
                call(name)
        if step == "delete":
            runs = [NodeRun(name, nodes[name].run_id) for name in names]
            changes.note_delete([numbered(number)], runs, complete=len(names) == 2)
            for deletes in made, *(applied[name] for name in names):
                deletes.append(number)
        elif step == "flush":
            synced |= {name: list(applied[name]) for name in names}
            reached = [nodes[name] for name in names]
            safe = changes.end_flush(changes.begin_flush(), reached, nodes.keys() - names)
            assert safe == (synced["a"] == synced["b"] == made)


def test_a_new_node_gets_only_the_deletes_that_are_recent_or_that_some_node_missed(clock):
    changes = Changes()
    for number in range(7):
        clock.now += 60
        changes.note_delete([numbered(number)], [], complete=number not in (2, 4))
    changes.note_run(hello("new"))
    assert replay(changes, hello("new")) == [2, 4, 6]


@pytest.mark.parametrize(("count", "keys", "kept"), [(41_000, 1, 40_000), (20, MAX_KEYS, 16)])
def test_the_log_is_bounded_and_a_flush_tells_of_what_it_dropped(count, keys, kept):
    changes = Changes()
    changes.note_run(node := hello("a"))
    for number in range(count):
        changes.note_delete([numbered(number, keys)], [], complete=False)
    assert replay(changes, node) == list(range(count - kept, count))
    assert not changes.end_flush(changes.begin_flush(), [node], [])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr("kvstore_client.node.changes.monotonic", lambda: clock.now)
    return clock


def test_an_old_delete_that_has_only_just_been_made_again_is_not_taken_as_synced(clock):
    changes = Changes()
    changes.note_run(node := hello("a"))
    changes.note_delete([numbered(1)], [], complete=False)
    clock.now += 60
    assert replay(changes, node) == [1]
    changes.note_delete([numbered(2)], [NodeRun("a", node.run_id)], complete=True)
    changes.note_run(crashed := hello("a", 1))
    assert replay(changes, crashed) == [1, 2]
