import contextlib
import itertools
import logging

import pytest
import torch

from tests.chance import dice
from tests.engines.vllm_engine import Engine
from tests.engines.vllm_store import SecureStore, Store


def pytest_collection_modifyitems(items):
    # A test may start several engines, and download a model first.
    for item in items:
        if "engines" in item.path.parts and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(autouse=True)
def seed_torch(seed_the_dice):
    torch.manual_seed(dice.getrandbits(32))


@pytest.fixture(autouse=True)
def restore_the_clients_log():
    """An adapter gives it to its engine, for the rest of the process."""
    yield
    log = logging.getLogger("kvstore_client")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@contextlib.contextmanager
def _engines(folder):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(
            Engine(model, folder / f"engine{next(numbers)}.log", **options)
        )


@pytest.fixture
def start_engine(tmp_path):
    """Starts vLLM engines. Several start at once, since only the first call to each waits."""
    with _engines(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def start_shared_engine(tmp_path_factory):
    with _engines(tmp_path_factory.mktemp("engines")) as start:
        yield start


@pytest.fixture(scope="module")
def store():
    """A node for all of a module's engines."""
    with Store("--ram", "128MiB") as node:
        yield node


@pytest.fixture
def secure_store(tmp_path):
    with SecureStore(tmp_path / "secrets", "--ram", "128MiB") as node:
        yield node


@pytest.fixture
def one_thread():
    """Torch's threads spin, which on a busy machine makes each small copy take milliseconds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def stand_in():
    """Starts vLLM's engine core over stand-ins for GPUs."""
    from tests.engines.vllm_stand_in import stand_in_engines  # importing vLLM takes seconds

    with stand_in_engines() as start:
        yield start
