import contextlib

import pytest

from tests.server.flash.direct import Direct
from tests.server.flash.served import Served


@pytest.fixture
def folders(tmp_path):
    """Where the `drives`, `served` and `direct` fixtures put their drives."""
    return [tmp_path / f"drive{n}" for n in range(4)]


@contextlib.contextmanager
def _starter(kind, folders):
    with contextlib.ExitStack() as stack:

        def start(count=1, size="16MiB", **settings):
            node = kind(drive=[f"{folder}:{size}" for folder in folders[:count]], **settings)
            return stack.enter_context(contextlib.closing(node.start()))

        yield start


@pytest.fixture
def served(folders):
    """Starts a real node and its client, on some drives of one size."""
    with _starter(Served, folders) as start:
        yield start


@pytest.fixture
def direct(folders):
    """Opens a Store in this process, on some drives of one size."""
    with _starter(Direct, folders) as start:
        yield start
