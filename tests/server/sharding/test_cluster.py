"""A node with shards among other nodes."""

import contextlib
import itertools
import time

import pytest

from kvstore.etcd import Etcd, EtcdAccess
from kvstore_client import Client
from kvstore_client.routing import draining
from tests.blocks import KIB, contents, eventually, figures, holds
from tests.client.cluster import test_descendants as tainted
from tests.client.cluster.nodes import (
    EtcdServer,
    copies,
    holders,
    scattered,
    sees,
    start_nodes,
    target,
)
from tests.client.cluster.test_keeps import kept_bytes
from tests.nodes import frozen, shards_of
from tests.server.sharding.nodes import crash, shard_away

pytestmark = pytest.mark.long

BLOCKS = contents(90, KIB)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The first has two shards."""
    folder = tmp_path_factory.mktemp("cluster")
    flags = [[f"--drive={folder}/{name}{n}:32MiB" for n in range(2)] for name in "abc"]
    flags[0].append("--shards=2")
    with contextlib.ExitStack() as stack:
        yield start_nodes(stack, flags)


@pytest.fixture
def client(nodes, join):
    return join(nodes, replicas=2, timeout=20)


def stored(client, nodes, salt):
    assert client.put(keys := scattered(len(BLOCKS), salt), BLOCKS).all() and client.flush()
    assert (copies(nodes, keys) == 2).all()
    return keys


def test_it_is_one_member_with_one_copy_of_a_block(nodes, client, command):
    keys = stored(client, nodes, "member")
    stats = client.stats()
    assert all(len(node["cluster"]["members"]) == 3 for node in stats.values())
    assert stats[nodes[0].address]["blocks"] == holders(nodes[:1], keys).sum() > len(keys) / 2
    assert holds(client, keys, BLOCKS).all()
    assert command("status", "-t", target(nodes)).status == 0
    assert command("repair", "--check", "-t", target(nodes)).status == 0


@contextlib.contextmanager
def node_away(node):
    crash(node)
    yield
    node.start()


@pytest.mark.parametrize(
    "away", [node_away, lambda node: shard_away(node, 1)], ids=["node", "shard"]
)
def test_it_hides_its_blocks_until_it_has_what_it_missed(nodes, join, command, away):
    client, where = join(nodes, replicas=2, timeout=20), target(nodes)
    kept, deleted, cleared = (stored(client, nodes, f"{away}{n}") for n in range(3))
    held = holders(nodes[:1], kept).sum()
    with away(nodes[0]):
        assert holds(client, kept, BLOCKS).all()
        client.delete(deleted)
        assert not client.flush() and command("status", "-t", where).status == 1
        assert command("clear", f"--salt={away}2", "-t", where).status == 1
        client.close()
    with Client(nodes[0].address) as alone:
        hidden = figures(alone)["cluster"]["unconfirmed_blocks"]
        assert hidden and alone.contains(kept).sum() < held
    client = join(nodes, replicas=2)
    eventually(lambda: (copies(nodes, kept) >= 2).all())
    assert not copies(nodes, deleted).any() and not copies(nodes, cleared).any()


def test_a_frozen_shard_makes_clients_turn_to_the_other_nodes(nodes, join):
    client, blocks = join(nodes, timeout=0.5), contents(90, 40 * KIB)
    fresh = (scattered(len(blocks), ("frozen", number)) for number in itertools.count())
    assert client.put(next(fresh), blocks, timeout=20).all()
    time.sleep(1)  # for the round that its first put began, which would also leave the node out
    (shard := shards_of(nodes[0])[1]).suspend()
    try:
        eventually(lambda: client.put(next(fresh), blocks).all(), 5)
    finally:
        shard.resume()
    sees(client, nodes)
    assert shards_of(nodes[0])[1] == shard


def test_clear_of_a_writer_finds_descendants_on_every_shard(nodes, command):
    tainted.fill(where := target(nodes), replicas=2)
    assert command("clear", "--writer=faulty", "-t", where).status == 0
    assert holders(nodes, tainted.KEYS).any(axis=0).tolist() == (~tainted.GONE).tolist()


def test_a_repair_and_a_drain_carry_blocks_and_keeps(nodes, client, command, join, monkeypatch):
    stored(client, nodes, "so that the record asks for two copies")
    keys, where = scattered(len(BLOCKS), "kept"), target(nodes)
    for node, half in zip(nodes, (slice(45), slice(45, None)), strict=False):
        with Client(node.address) as alone:
            assert alone.put(keys[half], BLOCKS[half]).all()
    assert join(nodes).keep(keys, 3600, name="kept").copies == 1
    assert command("repair", "-t", where).status == 0
    assert (copies(nodes, keys) >= 2).all() and client.keeps()[0].copies == 2

    monkeypatch.setattr(draining, "_NOTICE_S", 0)  # no client is putting
    assert command("drain", nodes[0].address, "-t", where).status == 0
    assert (copies(nodes[1:], keys) == 2).all() and kept_bytes(nodes[1:]) == 2 * BLOCKS.nbytes
    assert command("drain", nodes[0].address, "--undo", "-t", where).report["emptied"]
    assert not holders(nodes[:1], keys).any()


def test_it_has_one_lease_in_etcd(stack, tmp_path):
    server = stack.enter_context(EtcdServer(tmp_path / "etcd"))
    flag, etcd = f"--etcd={server.address}", Etcd(server.address, "default", EtcdAccess())
    nodes = start_nodes(stack, [[flag, "--shards=2"], [flag]])
    client = stack.enter_context(Client(f"etcd://{server.address}/default", replicas=2))
    sees(client, nodes)
    keys = stored(client, nodes, "etcd")
    with shard_away(nodes[0], 0):
        assert etcd.members()[0] == {node.address for node in nodes}
    with frozen(nodes[1]):
        eventually(lambda: holds(client, keys, BLOCKS).any())
    assert nodes[0].stop() == 0 and etcd.members()[0] == {nodes[1].address}
