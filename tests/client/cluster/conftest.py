import contextlib
import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kvstore_cli.errors import CommandError
from kvstore_cli.main import build_app
from kvstore_client import Client
from tests.client.cluster.nodes import sees, start_nodes, target


@pytest.fixture
def four(stack):
    return start_nodes(stack, [[f"--node-id={name}"] for name in "abcd"])


@pytest.fixture
def three(stack, tmp_path):
    """Nodes with a drive each, at `node.drive`."""
    folders = [tmp_path / name for name in "abc"]
    nodes = start_nodes(stack, [[f"--drive={folder}:32MiB"] for folder in folders])
    for node, folder in zip(nodes, folders, strict=True):
        node.drive = folder
    return nodes


@pytest.fixture
def command():
    """Runs a `kvstore` command. Gives its status, its JSON report, and the text of its error."""

    def command(*arguments):
        result = CliRunner().invoke(build_app(), [*map(str, arguments), "--json"])
        if not isinstance(result.exception, CommandError | SystemExit | None):
            raise result.exception
        report = json.loads(result.stdout or "null")
        return SimpleNamespace(status=result.exit_code, report=report, error=str(result.exception))

    return command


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
