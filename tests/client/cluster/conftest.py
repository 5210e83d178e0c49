import contextlib

import pytest

from kvstore_client import Client
from tests.client.cluster.nodes import sees, start_nodes, target


@pytest.fixture(scope="module")
def four():
    """Nodes that tests share. A test leaves them all running."""
    with contextlib.ExitStack() as stack:
        yield start_nodes(stack, [[f"--node-id={name}"] for name in "abcd"])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def join(stack):
    """Makes a client of some nodes, once it has found them all."""

    def join(nodes, near=None, **options):
        options = {"near": near and near.address, **options}
        client = stack.enter_context(Client(target(nodes), **options))
        sees(client, [*nodes, near] if near else nodes)
        return client

    return join
