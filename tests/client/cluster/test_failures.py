"""Nodes that die, freeze, return and leave. long_faults.py does the like under load."""

import contextlib
import json
import signal
import threading
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from kvstore import Keys, Namespace
from kvstore_cli.main import build_app
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries, writes
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.lanes.framed import FramedConnection
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import copying, direct, draining
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.sweep import ShortOfCopiesError
from kvstore_client.threads import ThreadPool
from tests.blocks import KIB, chain, close_gate, contents, eventually, holds
from tests.client.cluster.nodes import holders, scattered, sees, start_nodes, target
from tests.client.test_faults import assert_all_miss, frozen


@pytest.fixture
def alone(stack):
    def alone(node):
        stack.callback((remote := RemoteNode(node.address, Dialer())).close)
        return remote

    return alone


@pytest.fixture
def as_if_large(monkeypatch):
    """Reads then go straight into the caller's buffers, as those of large blocks do."""
    monkeypatch.setattr(direct, "_SHARE_BYTES", 0)


def test_a_node_dies_and_returns_at_another_address(four, join, stack, drives):
    (node,) = start_nodes(stack, [drives(1, "32MiB")])
    nodes, address = [*four[:2], node], node.address
    moved = address.replace("127.0.0.1", "127.0.0.2")
    double = stack.enter_context(Client(f"{target(nodes)},{moved}", replicas=2))
    single, keys, blocks = join(nodes), scattered(120, "dies"), contents(120, KIB)
    sees(double, nodes)
    assert double.put(keys[:90], blocks[:90]).all() and single.put(keys[90:], blocks[90:]).all()
    assert double.flush()
    (its,) = holders([node], keys)
    node_id = double.stats()[address]["node_id"]

    node.kill()
    assert holds(double, keys[:90], blocks[:90]).all() and double.match(keys[:90]) == 90
    assert (holds(single, keys[90:], blocks[90:]) == ~its[90:]).all()
    assert single.put(scattered(30, "meanwhile"), blocks[:30]).all()
    assert double.delete(keys[:30]).all() and not double.flush()

    node.address = moved
    node.start()
    sees(double, nodes)
    assert double.stats()[moved]["node_id"] == node_id
    assert holds(double, keys, blocks).tolist() == [False] * 30 + [True] * 90
    assert holds(double, scattered(30, "meanwhile"), blocks[:30]).all()
    assert not holders(nodes, keys[:30]).any() and double.flush()


def test_a_frozen_node_costs_nothing_once_it_is_known(four, join, monkeypatch):
    client = join(four, replicas=2, timeout=20)  # which tells its calls from its probes
    keys, blocks = scattered(60, "frozen"), contents(60, KIB)
    client.put(keys, blocks)
    with frozen(four[0]):
        assert holds(client, keys, blocks).all() and client.match(keys) == 60
        sees(client, four[1:])

        called, run = [], RemoteNode.run

        def watched(node, work, deadline, *args, **options):
            if deadline.remaining_s > 5:  # not a probe
                called.append(node.address)
            return run(node, work, deadline, *args, **options)

        monkeypatch.setattr(RemoteNode, "run", watched)
        assert holds(client, keys, blocks).all() and client.delete(keys[:20]).all()
        assert client.put(scattered(60, "thawed"), blocks).all()
        assert set(called) == {node.address for node in four[1:]}
    sees(client, four)
    assert not holders(four, keys[:20]).any()


def test_when_all_nodes_are_frozen_every_call_misses_on_time(four, join, stack):
    client = join(four[:2], replicas=2)
    with frozen(four[0]), frozen(four[1]):
        assert_all_miss(client)
        assert_all_miss(stack.enter_context(Client(target(four[:2]))))
    sees(client, four[:2])


@pytest.mark.parametrize("fault", ["stalls", "breaks"])
@pytest.mark.usefixtures("as_if_large")
def test_a_read_that_stops_halfway_is_replaced_whole(four, join, connect, monkeypatch, fault):
    """The two copies differ, as two engines' work may, so a mixture would show."""
    keys, copies = chain(1, fault), contents(2, 256 * KIB)
    for node, copy in zip(four[:2], copies, strict=True):
        connect(node).put(keys, [copy])
    client, receive = join(four[:2], replicas=2, lane="tcp"), FramedConnection._receive
    first, begun, ended = threading.Lock(), np.zeros(128 * KIB, np.uint8), []

    def faulty(connection, views, deadline):
        if not first.acquire(blocking=False):
            return receive(connection, views, deadline)
        receive(connection, [views[0][: len(begun)]], deadline)
        begun[:] = views[0][: len(begun)]
        with contextlib.suppress(TimeoutError):
            while fault == "stalls":
                time.sleep(deadline.next_wait_s())
        time.sleep(0.1)
        views[0][:8] = bytes(8)  # the last bytes that were on their way
        ended.append(True)
        raise ConnectionError

    monkeypatch.setattr(FramedConnection, "_receive", faulty)
    assert client.get_into(keys, out := np.zeros_like(copies[:1])).all() and ended
    (other,) = (copy for copy in copies if not np.array_equal(copy[: len(begun)], begun))
    assert np.array_equal(out[0], other)
    hedged = sum(node["client"].get("hedged", 0) for node in client.stats().values())
    assert hedged >= (fault == "stalls")


def test_a_copy_that_crosses_a_delete_is_refused(four, join, alone):
    client, keys, source, other = join(four), chain(4, "crossed"), alone(four[0]), alone(four[1])
    with Client(four[0].address) as writer:
        writer.put(keys, contents(4, KIB))

    def store(some, blocks, origins, deadline):
        client.delete(keys[:2])
        return writes.put(other, some, blocks, deadline, origins=origins).stored

    stored = copying.copy(keys, source, store)
    assert stored.tolist() == client.contains(keys).tolist() == [0, 0, 1, 1]
    assert client.put(keys, contents(4, KIB)).all()


def described(node):
    """Each block's lineage, size and checksum."""
    blocks, cursor = {}, 0
    while True:
        keys, sizes, cursor = queries.scan(cursor).ask(node, Deadline(20))
        checksums = queries.locate(keys.digests).ask(node, Deadline(20)).checksums
        figures = zip(keys.lineage.tolist(), sizes, checksums, strict=True)
        blocks |= zip(keys, figures, strict=True)
        if not cursor:
            return blocks


def test_a_drained_node_can_go_without_a_miss(stack, four, join, alone):
    (node,) = start_nodes(stack, [[]])
    nodes = [*four[:2], node]
    client = join(nodes, replicas=2)
    keys = Keys.join([chain(200, "drained"), scattered(100, "drained")])
    client.put(keys, blocks := contents(300, KIB))
    before = described(alone(node))

    command = ["drain", node.address, f"--target={target(nodes)}", "--replicas=2", "--json"]
    report = json.loads(CliRunner().invoke(build_app(), command).stdout)
    assert report["blocks"] == report["copied_blocks"] == len(before) > 0
    assert client.put(later := scattered(50, "later"), blocks[:50]).all()
    assert not holders([node], later).any() and client.stats()[node.address]["draining"]
    assert all(before.items() <= described(alone(other)).items() for other in four[:2])

    assert CliRunner().invoke(build_app(), ["drain", node.address, "--undo"]).exit_code == 0
    assert not client.stats()[node.address]["draining"]
    node.kill()
    assert holds(client, keys, blocks).all()
    assert "no node answers" in str(CliRunner().invoke(build_app(), command).exception)


def test_a_drain_waits_for_a_receiver_that_refuses(stack, join, connect, alone, monkeypatch):
    nodes = leaving, full = start_nodes(stack, [[], ["--max-blocks=8"]])
    keys, blocks, pinned = chain(8, "waits"), contents(8, KIB), chain(8, "pinned")
    connect(leaving).put(keys, blocks)
    (pinner := connect(full)).put(pinned, blocks)
    pinner.pin(pinned, 60)
    client, membership = join(nodes), stack.enter_context(open_membership(target(nodes), Dialer()))
    monkeypatch.setattr(draining, "_NOTICE_S", 0)

    with pytest.raises(ShortOfCopiesError, match="no other node has taken a block"):
        draining.Drain(membership, alone(leaving), 1, 0).copy()
    assert holds(client, keys, blocks).all()

    def unpin():
        eventually(lambda: drain.progress.retries)
        client.delete(keys[:1])
        pinner.pin(pinned, 0)

    drain = draining.Drain(membership, alone(leaving), 1, 20)
    threading.Thread(target=unpin).start()
    assert drain.copy().copied_blocks == 7
    assert holds(connect(full), keys, blocks).tolist() == [False] + [True] * 7


def test_without_headroom_a_conversation_still_grows_onto_another_node(stack, join):
    def talk(user, blocks):
        keys = space.keys([0, *[user] * (blocks - 1)])
        held = client.match(keys)
        return client.put(keys[held:], contents(blocks - held, 8)).all()

    nodes = start_nodes(stack, [["--link-speed=50kB/s", f"--node-id={name}"] for name in "ab"])
    client, space = join(nodes, lane="tcp"), Namespace("test", "uint8", 1)
    assert all(talk(user, 32) for user in range(1, 9))
    assert client.put(scattered(64, "flood"), contents(64, 256 * KIB)).all()
    for node in nodes:
        close_gate(node, scattered(64, "flood"))
    assert not any(talk(user, 32) for user in range(9, 13))
    assert all(talk(user, 40) for user in range(1, 9))


@pytest.mark.parametrize("stalled", ["_receive", "put"])
@pytest.mark.usefixtures("as_if_large")
def test_the_callers_own_share_holds_up_no_other(four, join, monkeypatch, stalled):
    client, keys, blocks = join(four, lane="tcp"), scattered(40, stalled), contents(40, KIB)
    caller, original, others = threading.get_ident(), getattr(FramedConnection, stalled), set()

    def after_the_others(connection, *args):
        while threading.get_ident() == caller and len(others) < 3:
            time.sleep(args[-1].next_wait_s())
        result = original(connection, *args)
        others.add(connection)
        return result

    monkeypatch.setattr(FramedConnection, stalled, after_the_others)
    assert client.put(keys, blocks).all() and holds(client, keys, blocks).all()
    assert len(others) >= 4


def test_a_late_answer_is_never_taken_for_the_next_ones(four, join):
    client, keys = join(four, replicas=2, lane="tcp"), scattered(60, "late")
    client.put(keys[:30], contents(30, KIB))
    for _ in range(3):
        with frozen(four[0]):
            assert client.contains(keys[:30]).all()
        assert not client.contains(keys[30:]).any()
    sees(client, four)


def test_a_thread_that_cannot_start_leaves_no_work_behind(four, join, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    keys = Namespace("test", "uint8", 1).named(f"threadless {n}" for n in range(64))
    blocks = contents(64, 64 * KIB)
    assert join(four).put(keys, blocks).all()
    client, out = join(four, lane="tcp"), np.zeros_like(blocks)
    for node in client._router.membership.nodes:
        node.threads = ThreadPool(4)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not client.get_into(keys, out).all()
    out[:] = 0
    assert holds(client, keys, blocks).all()
    assert not out.any()


@pytest.mark.parametrize("large", [False, True])
def test_a_search_for_another_copy_does_not_hold_up_the_callers_own_read(
    start_node, join, connect, request, large
):
    if large:
        request.getfixturevalue("as_if_large")
    nodes = {node.address: node for node in (start_node("--ram=4MiB") for _ in range(3))}
    client = join(nodes.values(), lane="tcp")
    keys = Namespace("test", "uint8", 1).named(map(str, range(64)))
    topology = client._router.membership.topology(client.deadline())
    frozen, fallback, _ = (nodes[node.address] for node in topology.nodes)
    owners = topology.candidates(keys, 1)[:, 0].tolist()
    keys = keys[[owners.index(2), owners.index(0)]]
    assert client.put(keys[:1], [bytes(100)]).all()
    assert connect(fallback).put(keys[1:], [bytes(300)]).all()  # not the size that is asked for
    frozen.process.send_signal(signal.SIGSTOP)
    hit = client.get_into(keys, [bytearray(100), bytearray(200)], timeout=0.8)
    assert hit.tolist() == [True, False]


@pytest.mark.parametrize("stalled_s", [0, 0.1], ids=["at once", "after another thread stepped in"])
def test_an_interrupted_read_touches_nothing_later(four, join, monkeypatch, stalled_s):
    client, keys = join(four, lane="tcp"), scattered(40, f"interrupted {stalled_s}")
    assert client.put(keys, blocks := contents(40, 64 * KIB)).all()
    caller, receive = threading.get_ident(), FramedConnection._receive

    def slow(connection, views, deadline):
        if threading.get_ident() == caller:
            time.sleep(stalled_s)
            raise KeyboardInterrupt
        time.sleep(0.3)
        views[0][:1] = b"x"
        receive(connection, views, deadline)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FramedConnection, "_receive", slow)
        client.get_into(keys, out := np.zeros_like(blocks))
    out[:] = 0
    time.sleep(0.5)
    assert not out.any() and holds(client, keys, blocks).all()
