import signal

import pytest

from tests.cli.commands.conftest import invoke, kvstore  # noqa: F401
from tests.cli.load.fake_engine import FakeEngine


@pytest.fixture
def start_engine():
    engines = []
    yield lambda **options: engines.append(FakeEngine(**options)) or engines[-1]
    for engine in engines:
        engine.close()


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
