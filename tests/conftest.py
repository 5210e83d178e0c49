import contextlib

import pytest
from hypothesis import settings

from kvstore_client import Client
from kvstore_client.local import LocalNode
from kvstore_client.session import LANES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def start_node():
    """Starts real nodes, given flags. Each has 64 MiB of RAM unless the flags say otherwise."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(LocalNode("--ram", "64MiB", *map(str, flags)))


@pytest.fixture
def connect():
    """Makes clients of a node, with a timeout that a loaded machine can meet."""
    with contextlib.ExitStack() as stack:
        yield lambda node, **options: stack.enter_context(
            Client(node.address, **{"timeout": 20, **options})
        )


@pytest.fixture
def drives(tmp_path):
    """The flags for some drives of one size."""
    return lambda count, size="64MiB": [f"--drive={tmp_path}/drive{n}:{size}" for n in range(count)]


@pytest.fixture(params=LANES)
def lane(request):
    return request.param
