"""Small nodes that are full take a prompt's blocks in turns, and every client still finds them."""

import pytest

from kvstore import Namespace
from kvstore_client.deadline import Deadline
from kvstore_client.routing.lookup import Lookup, Purpose
from tests.blocks import contents
from tests.client.cluster.nodes import copies, holders, scattered, start_nodes, target

SPACE = Namespace("test", "uint8", 1)
BLOCKS = contents(25, 512)
ROOM = 256  # blocks


def prompt(number, length=25):
    return SPACE.keys([number] * length)


def start(stack, names, room=ROOM):
    flags = ["--ram=8MiB", "--eviction=lru", f"--max-blocks={room}"]
    return start_nodes(stack, [[f"--node-id={name}", *flags] for name in names])


def fill(client, nodes, room=ROOM):
    """Until every node has evicted, and has said so."""
    for salt in range(2 * len(nodes)):
        assert client.put(scattered(room, salt), contents(room, 512)).all()
    assert all(node["evicted_blocks"] for node in client.stats().values())
    client.match(scattered(100, "absent"))


@pytest.mark.parametrize("replicas", [1, 2])
def test_small_nodes_fill_evenly_and_any_client_finds_their_blocks(stack, join, replicas):
    client = join(nodes := start(stack, "abcd"), replicas=replicas)
    assert client.put(prompt(0), BLOCKS).all()
    assert holders(nodes, prompt(0)).sum(axis=1).max() >= 24  # in runs, while there is room
    fill(client, nodes)
    assert client.put(keys := prompt(1), BLOCKS).all()
    assert holders(nodes, keys[1:]).sum(axis=1).tolist() == [6 * replicas] * 4
    assert (copies(nodes, keys) == replicas).all()
    assert join(nodes, replicas=replicas).get_into(keys, out := BLOCKS * 0).all()
    assert (out == BLOCKS).all()
    assert [node["orphaned_share"] for node in client.stats().values()] == [0] * 4


def test_nodes_that_hold_many_runs_keep_them_whole(stack, join):
    client = join(nodes := start(stack, "abc", room=600))
    fill(client, nodes, room=600)
    assert client.put(prompt(1), BLOCKS).all()
    assert holders(nodes, prompt(1)).sum(axis=1).max() >= 24


def test_a_new_client_reads_stripes_and_earlier_runs_after_one_lookup(stack, join, monkeypatch):
    client = join(nodes := start(stack, "abc"))
    assert client.put(prompt(0), BLOCKS).all()
    assert client.pin(prompt(0), 60).all()
    fill(client, nodes)
    assert client.put(prompt(1), BLOCKS).all()
    newcomer, rounds, ask = join(nodes), [], Lookup._ask
    monkeypatch.setattr(Lookup, "_ask", lambda *arguments: rounds.append(ask(*arguments)))
    for number in 1, 0:
        assert newcomer.get_into(prompt(number), BLOCKS * 0).all()
    assert len(rounds) == 2


def test_nodes_that_join_hide_no_stripes(stack, join, command):
    nodes = start(stack, "abcdefg")
    fill(client := join(nodes[:4]), nodes[:4])
    keys, blocks = prompt(1, 200), contents(200, 512)
    assert client.put(keys, blocks).all()
    grown = join(nodes)  # the three new nodes are empty
    assert grown.match(keys) == len(keys)
    assert grown.put(keys, blocks ^ 1).all()
    assert (copies(nodes, keys) == 1).all()
    assert grown.get_into(keys, out := blocks * 0).all() and (out == blocks).all()
    assert command("repair", "--target", target(nodes)).report["copied_blocks"] == 0


def test_a_crowd_stays_where_clients_look_once_no_node_is_small(stack, join):
    nodes = start(stack, "a") + start(stack, "bcdefg", room=10_000)
    fill(join(nodes[:1]), nodes[:1])
    client = join(nodes)
    for number in range(60):  # they fork after the second block, and so share a route
        keys = SPACE.keys([0, 0, *[number + 1] * (len(BLOCKS) - 2)])
        assert client.put(keys, BLOCKS).all()
        lookup = client._router.look_up(keys, Deadline(20), Purpose.EVERY_COPY)
        lookup.wait_for_all()
        assert lookup.width == 7 and lookup.held[:, :4].any(axis=1).all()
