"""A conversation that lacks one shard's part is useless, so a busy node stores all or none."""

import contextlib

import pytest

from kvstore_client import Client
from tests.blocks import MIB, close_gate, contents
from tests.client.cluster.nodes import start_nodes
from tests.client.cluster.test_overload import KNOWN, SPACE, USERS, Engine, chained, named

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def engine():
    """Its node knows each user's conversation. One of the two shards is overloaded."""
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, nodes := start_nodes(stack, [["--shards=2", "--link-speed=50kB/s"]]))
        for user in USERS:
            assert all(engine.serve(chained(user, KNOWN)) + engine.serve(named(user, KNOWN)))
        (engine.node,), large = nodes, SPACE.named(["large"])
        with Client(engine.node.address, lane="tcp") as client:
            assert client.put(large, [bytes(8 * MIB)], timeout=20).all()
        close_gate(engine.node, large)
        yield engine


@pytest.mark.parametrize("keys", [chained, named])
def test_known_conversations_grow(engine, keys):
    for blocks in KNOWN + 5, KNOWN + 70:
        assert [user for user in USERS if not all(engine.serve(keys(user, blocks)))] == []


def test_a_new_conversation_is_stored_whole_or_not_at_all(engine, connect, lane):
    client, shares = connect(engine.node, lane=lane, timeout=20), set()
    for user in range(24):
        keys = SPACE.keys([ord(lane[0]) * 100 + user] * 20)
        stored = client.put(keys, contents(20, 8))
        assert (stored == client.contains(keys)).all()
        shares.add(stored.mean())
    assert shares == {0, 1}
