import contextlib

import pytest

from tests.server.flash.direct import Direct


@pytest.fixture
def folders(tmp_path):
    """Where the `drives` and `direct` fixtures put their drives."""
    return [tmp_path / f"drive{n}" for n in range(4)]


@pytest.fixture
def direct(folders):
    """Opens a Store in this process, on some drives of one size."""
    with contextlib.ExitStack() as stack:

        def start(count=1, size="16MiB", **settings):
            node = Direct(drive=[f"{folder}:{size}" for folder in folders[:count]], **settings)
            return stack.enter_context(contextlib.closing(node)).start()

        yield start
