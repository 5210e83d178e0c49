"""A mount that hangs under the tenants file or a certificate must not stall the node.

A pipe stands in for the file, since reading one waits for its writer.
"""

import contextlib
import os
import shutil

import pytest

from tests.blocks import chain, eventually


@pytest.fixture
def folder(secrets, tmp_path):
    return shutil.copytree(secrets.folder, tmp_path / "secrets")


@pytest.fixture
def node(start_node, folder):
    files = {"tenants": "tenants.toml", "tls-cert": "node.pem", "tls-key": "node.key"}
    return start_node(*(f"--{flag}={folder / name}" for flag, name in files.items()))


def hang(path):
    """Puts a pipe in the file's place, and returns its other end once the node is reading it."""

    def other_end():
        with contextlib.suppress(OSError):  # nobody has it open yet
            return open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w")

    os.mkfifo(pipe := path.with_name("pipe"))
    pipe.replace(path)
    return eventually(other_end)


@pytest.mark.parametrize("name", ["tenants.toml", "node.pem", "node.key"])
def test_the_node_serves_and_stops_while_a_file_hangs(node, folder, connect, secrets, name):
    client = connect(node, token=secrets.a, tls=secrets.ca)
    with hang(folder / name):
        assert client.put(keys := chain(1), [b"x"]).all()
        assert client.get(keys) == [b"x"]
        assert node.stop() == 0


def test_a_slow_file_is_taken_up_when_it_arrives(node, folder, connect, secrets):
    text = (folder / "tenants.toml").read_text()
    with hang(folder / "tenants.toml") as pipe:
        pipe.write(text.replace(secrets.a, "late"))
    client = connect(node, token="late", tls=secrets.ca).forgiving()
    eventually(lambda: client.put(chain(1), [b"x"]).all())


def test_tokens_rotate_while_the_certificate_hangs(node, folder, connect, secrets):
    tenants = folder / "tenants.toml"
    client = connect(node, token="new", tls=secrets.ca).forgiving()
    with hang(folder / "node.pem"):
        tenants.write_text(tenants.read_text().replace(secrets.a, "new"))
        eventually(lambda: client.put(chain(1), [b"x"]).all())
