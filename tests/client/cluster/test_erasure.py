"""Copies keep their origin, and a mode covers the nodes that missed it."""

import contextlib
import time

import pytest

from kvstore import Namespace, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli.erasure import erase
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import draining
from kvstore_client.routing.broadcast import broadcast, open_membership
from tests.blocks import KIB, chain, contents, eventually, holds
from tests.client.cluster.nodes import holders, origins, start_nodes, target


@pytest.fixture(scope="module")
def pair():
    with contextlib.ExitStack() as stack:
        yield start_nodes(stack, [[], []])


def set_mode(nodes, model, mode):
    request = pb.SetModeRequest(model=model, mode=mode)
    assert broadcast(target(nodes), {"": Dialer()}, protocol.SET_MODE, request, 20).replies


def test_a_near_copy_keeps_its_writer_and_age(pair, join, connect):
    (home, near), keys, blocks = pair, chain(4, "near"), contents(4, KIB)
    connect(home, writer="first").put(keys[:2], blocks[:2])
    connect(home, writer="second").put(keys, blocks)
    time.sleep(1)
    reader = join([home], near=near, writer="reader")
    eventually(lambda: holds(reader, keys, blocks).all() and holders([near], keys).all())
    assert origins([near], keys) == origins([home], keys)
    assert erase(near.address, writers=["second"])["sources"][0]["writer"] == "second"
    assert holders([near], keys).tolist() == [[1, 1, 0, 0]]


def test_a_mode_covers_a_node_that_missed_it(pair, join):
    space, client, blocks = Namespace("missed", "uint8", 1), join(pair), contents(40, KIB)
    old, new = (space.named(f"{age}{n}" for n in range(40)) for age in "on")
    assert client.put(old, blocks).all() and holders(pair, old).any(axis=1).all()
    set_mode(pair[:1], "missed", "off")
    eventually(lambda: not holds(client, old, blocks).any())
    assert not client.put(new, blocks).any() and not holders(pair, new).any()
    set_mode(pair[:1], "missed", "read-only")
    eventually(lambda: holds(client, old, blocks).all())
    assert not client.put(new, blocks).any() and client.put(old, blocks).all()
    set_mode(pair, "missed", "on")
    eventually(lambda: client.put(new, blocks).all())


def test_a_drain_keeps_origins_and_a_clear_reaches_both_copies(pair, stack, connect, monkeypatch):
    monkeypatch.setattr(draining, "_NOTICE_S", 0)
    (leaving,), keys = start_nodes(stack, [[]]), Namespace("drained", "uint8", 1).keys(range(8))
    connect(leaving, writer="faulty").put(keys, contents(8, KIB))
    set_mode(nodes := [leaving, pair[0]], "drained", "read-only")
    membership = stack.enter_context(open_membership(target(nodes), Dialer()))
    stack.callback((source := RemoteNode(leaving.address, Dialer())).close)
    assert draining.Drain(membership, source, 1, 20).copy().copied_blocks == 8
    assert origins(pair[:1], keys) == origins([leaving], keys)
    assert erase(target(nodes), writers=["faulty"])["blocks"] == 16
    assert not holders(nodes, keys).any()
