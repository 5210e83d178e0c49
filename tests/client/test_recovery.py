"""A client finds its own way back after a failed attach, or an error in a background thread."""

import os
import socket
import threading

import pytest

from kvstore import protocol
from kvstore_client.node import session
from kvstore_client.node.lanes.framed import FramedLane
from kvstore_client.routing import reconcile, targets
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.probed import ProbedNode
from tests.blocks import KIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram=8MiB") as node:
        yield node


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(session, "_FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(session, "_LAST_RETRY_S", 0.02)


def test_a_client_moves_to_each_better_lane_with_its_pins(
    node, connect, monkeypatch, quick_retries
):
    failing, open_connection = {"shm", "tcp"}, FramedLane._open
    hang, hanging, released = (threading.Event() for _ in range(3))

    def lose_the_reply(lane, greeting, deadline):
        connection = open_connection(lane, greeting, deadline)
        if greeting is protocol.ATTACH and lane.name in failing:
            connection.close()
            if hang.is_set():
                hanging.set()
                released.wait(60)
            raise TimeoutError("no answer before the deadline")
        return connection

    monkeypatch.setattr(FramedLane, "_open", lose_the_reply)
    client, keys, blocks = connect(node), chain(4), contents(4, 64 * KIB)
    assert client.put(keys, blocks).all() and client.pin(keys, 600).all()
    hang.set()
    assert hanging.wait(20)
    assert figures(client)["lane"] == "grpc" and holds(client, keys, blocks).all()
    released.set()
    for lane in "tcp", "shm":
        failing.remove(lane)
        eventually(lambda lane=lane: figures(client)["lane"] == lane)
        assert holds(client, keys, blocks).all()
    with client.view(keys):
        stats = figures(client)
    assert (stats["pinned_bytes"], stats["lent_bytes"]) == (blocks.nbytes, blocks.nbytes)
    assert stats["client"] == {}
    client.close()
    other = connect(node)
    eventually(lambda: not figures(other)["pinned_bytes"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_lane_that_is_not_for_this_user_is_tried_only_once(start_node, connect, monkeypatch):
    node, plain_connect = start_node("--allow-unauthenticated"), socket.socket.connect

    def connect_as_nobody(sock, address):
        os.seteuid(65534 if sock.family == socket.AF_UNIX else 0)
        try:
            plain_connect(sock, address)
        finally:
            os.seteuid(0)

    monkeypatch.setattr(socket.socket, "connect", connect_as_nobody)
    assert figures(client := connect(node))["lane"] == "tcp"
    assert not client._router.membership.nodes[0]._session._better


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ProbedNode, "next_probe"),
        (Membership, "_refresh"),
        (Membership, "_adopt"),
        (targets.AddressList, "updates"),
        (reconcile, "run_round"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_error_ends_no_background_thread(node, connect, monkeypatch, caplog, owner, name):
    working, faults = getattr(owner, name), [ZeroDivisionError("a planted fault")]

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return working(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    monkeypatch.setattr(targets, "RETRY_S", 0.01)
    monkeypatch.setattr("kvstore_client.threads._quiet_until", {})
    client = connect(f"{node.address},{node.address.replace('127.0.0.1', 'localhost')}")
    eventually(lambda: client.put(chain(1, name), [b"x"], timeout=0.2).all())
    eventually(lambda: "a planted fault" in caplog.text)
    eventually(lambda: all(entry["up"] for entry in client.stats().values()))


def test_a_process_with_no_thread_to_spare_misses_and_then_recovers(node, connect, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    client = connect(node)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not client.put(chain(1, "threads"), [b"x"]).any()
    assert client.put(chain(1, "threads"), [b"x"]).all()
