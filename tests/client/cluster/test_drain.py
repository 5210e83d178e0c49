"""What `kvstore drain` promises when it says that a node can be stopped."""

import pytest

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.node import queries
from kvstore_client.routing import draining
from kvstore_client.routing.sweep import ask
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import copies, holders, scattered, sees, start_nodes, target

KEYS, BLOCKS = scattered(60, "drain"), contents(60, KIB)


@pytest.fixture
def drain(command, monkeypatch):
    """Drains the first of these nodes."""
    monkeypatch.setattr(draining, "_NOTICE_S", 0)  # no client is putting
    return lambda nodes, *flags: command("drain", nodes[0].address, "-t", target(nodes), *flags)


def fill(nodes):
    with Client(target(nodes), replicas=2) as client:
        sees(client, nodes)
        assert client.put(KEYS, BLOCKS).all() and client.flush()


def test_a_drain_keeps_the_recorded_copies_and_takes_the_node_out(three, drain, command):
    fill(three)
    assert drain(three).status == 0
    assert drain(three).report["copied_blocks"] == 0
    for node in three:
        node.kill()
    for node in three[1:]:
        node.start()
    assert command("status", "--target", target(three[1:])).status == 0
    assert (copies(three[1:], KEYS) == 2).all()


@pytest.mark.parametrize("way_back", ["undo", "restart"])
def test_a_node_that_has_left_comes_back_empty(three, drain, join, way_back):
    fill(three)
    assert drain(three).status == 0
    if way_back == "undo":
        assert drain(three, "--undo").report["emptied"]
    else:
        three[0].kill()
        three[0].start()
    assert not holders(three[:1], KEYS).any()
    client, fresh = join(three, replicas=2), (scattered(60, n) for n in range(10_000))
    eventually(
        lambda: client.put(keys := next(fresh), BLOCKS).all() and holders(three[:1], keys).any()
    )
    assert not holders(three[:1], KEYS).any() and holds(client, KEYS, BLOCKS).all()


def test_undo_reports_the_emptying_that_another_client_has_set_off(three, drain, monkeypatch):
    def then_another_client_syncs(node, is_draining):
        sync = queries.sync(pb.SyncRequest())
        ledger_id = ask(node, sync).hello.ledger_id
        set_draining(node, is_draining)
        eventually(lambda: ask(node, sync).hello.ledger_id != ledger_id)

    fill(three)
    assert drain(three).status == 0
    set_draining = draining._set_draining
    monkeypatch.setattr(draining, "_set_draining", then_another_client_syncs)
    assert drain(three, "--undo").report["emptied"]


def test_with_too_few_other_nodes_it_copies_what_it_can_and_says_so(three, drain):
    fill(three)
    (its,) = holders(three[:1], KEYS)
    three[1].kill()
    result = drain(three)
    assert result.status == 1 and "only 1 other node" in result.error
    assert holders(three[2:], KEYS).all()
    assert not drain(three, "--undo").report["emptied"]
    assert (holders(three[:1], KEYS) == its).all()
    assert drain(three, "--replicas=1").status == 0


def test_a_node_that_hides_its_blocks_cannot_be_stopped(three, drain):
    fill(three)
    for node in three:
        node.stop()
    for node in three[:2]:
        node.start()
    result = drain(three, "--replicas=1", "--patience=0.2")
    assert result.status == 1 and "hides its blocks" in result.error


def test_a_drain_hands_over_the_erasures_that_a_member_has_missed(stack, drives, drain):
    nodes = _, other, away = start_nodes(stack, [[flag] for flag in drives(3, "32MiB")])
    fill(nodes)
    for node in other, away:
        node.stop()
    with Client(target(nodes), replicas=2) as client:
        client.delete(KEYS[:30])
    other.start()
    assert drain(nodes, "--replicas=1").status == 0
    nodes[0].stop()
    away.start()
    with Client(target(nodes[1:])) as client:
        sees(client, nodes[1:])
        assert holds(client, KEYS, BLOCKS).tolist() == [False] * 30 + [True] * 30
