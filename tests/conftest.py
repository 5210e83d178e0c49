import contextlib
import gc
import signal
from types import SimpleNamespace

import pytest
from hypothesis import settings

from kvstore_cli.commands.secrets import secrets as make_secrets
from kvstore_client import Client
from kvstore_client.node.dialer import LANES
from tests.chance import dice
from tests.nodes import ForkedNode

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    # Started last, the longest test would keep one worker busy while the others are done.
    items.sort(key=lambda item: item.path.name != "test_store_machine.py")


def pytest_collection_finish():
    # Otherwise each full collection goes through every imported module, in the middle of some call.
    gc.freeze()


@pytest.fixture(autouse=True)
def seed_the_dice(request):
    dice.seed(request.node.nodeid)


@pytest.fixture(autouse=True, scope="session")
def state_folder(tmp_path_factory):
    """Keeps the nodes' notes of absent drives out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STATE_DIRECTORY", raising=False)
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
        yield folder


@pytest.fixture
def start_node():
    """Starts real nodes, given flags. Each has 64 MiB of RAM unless the flags say otherwise."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, kind=ForkedNode: stack.enter_context(
            kind("--ram", "64MiB", *map(str, flags))
        )


@pytest.fixture
def connect():
    """Makes clients of a node, or of a target."""
    with contextlib.ExitStack() as stack:
        yield lambda node, **options: stack.enter_context(
            Client(getattr(node, "address", node), **options)
        )


@pytest.fixture
def drives(tmp_path):
    """The flags for some drives of one size."""
    return lambda count, size="64MiB": [f"--drive={tmp_path}/drive{n}:{size}" for n in range(count)]


@pytest.fixture(params=LANES)
def lane(request):
    return request.param


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    """What `kvstore secrets` makes for the tenants a and b, and the flags and options to use it."""
    make_secrets(folder := tmp_path_factory.mktemp("secrets"), tenant=["a", "b"])
    return SimpleNamespace(
        folder=folder,
        tenants=[f"--tenants={folder}/tenants.toml"],
        tls=[f"--tls-cert={folder}/node.pem", f"--tls-key={folder}/node.key"],
        ca=folder / "ca.pem",
        **{name: (folder / f"{name}.token").read_text().strip() for name in ("a", "b", "admin")},
    )
