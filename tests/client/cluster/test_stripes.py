"""Small nodes that are full take a prompt's blocks in turns."""

import pytest

from kvstore import Namespace
from tests.blocks import contents
from tests.client.cluster.nodes import copies, holders, start_nodes

SPACE = Namespace("test", "uint8", 1)
BLOCKS = contents(25, 64 << 10)


def prompt(number):
    return SPACE.keys([number] * len(BLOCKS))


@pytest.mark.parametrize("replicas", [1, 2])
def test_small_nodes_fill_evenly_and_any_client_finds_their_blocks(stack, join, replicas):
    nodes = start_nodes(stack, [[f"--node-id={name}", "--ram=4MiB"] for name in "abcd"])
    client = join(nodes, replicas=replicas)
    assert client.put(prompt(0), BLOCKS).all()
    assert holders(nodes, prompt(0)).sum(axis=1).max() >= 24  # in runs, while there is room
    for number in range(1, 30):
        assert client.put(keys := prompt(number), BLOCKS).all()
    assert holders(nodes, keys[1:]).sum(axis=1).tolist() == [6 * replicas] * 4
    assert (copies(nodes, keys) == replicas).all()
    assert join(nodes, replicas=replicas).get_into(keys, out := BLOCKS * 0).all()
    assert (out == BLOCKS).all()
    assert [node["orphaned_share"] for node in client.stats().values()] == [0] * 4
