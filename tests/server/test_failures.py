"""An error that nothing expects. The node recovers or exits, and never serves on half dead."""

import itertools

import pytest

from tests.blocks import MIB, chain, contents, eventually
from tests.server.broken import BrokenNode

FAULT = "a planted fault"


@pytest.mark.parametrize(
    "part",
    [
        "kvstore_server.flash.flusher.Flusher._write_round",
        "os.eventfd_read in MainThread",
        "os.eventfd_write in io",
        "kvstore_server.store.Store.tick",
    ],
    ids=["task", "callback", "thread", "tick"],
)
def test_a_node_that_loses_a_part_says_why_and_exits(tmp_path, connect, drives, part):
    with (
        open(tmp_path / "log", "wb") as log,
        BrokenNode(part, "--ram=8MiB", *drives(1, "8MiB"), log=log) as node,
    ):
        client, salts, block = connect(node), itertools.count(), contents(1, 2 * MIB)
        node.break_part()

        def has_exited():
            client.put(chain(1, next(salts)), block)
            return node.process.poll() is not None

        eventually(has_exited)
        assert node.process.poll() == 1
    assert FAULT in (tmp_path / "log").read_text()


def test_an_error_in_one_call_ends_only_its_connection(tmp_path, connect):
    part = "kvstore_server.store.lookups.Lookups.contains"
    with open(tmp_path / "log", "wb") as log, BrokenNode(part, "--ram=4MiB", log=log) as node:
        client = connect(node)
        assert client.put(keys := chain(1), [b"kept"]).all()
        node.break_part()
        eventually(lambda: len(client.contains(keys)) and FAULT in (tmp_path / "log").read_text())
        assert client.get(keys) == [b"kept"] and node.stop() == 0
