"""What a node reports as durable has been synced, and in the order that makes a crash harmless."""

import contextlib
import shutil

import pytest
from typer.testing import CliRunner

from kvstore_cli.main import build_app
from tests.blocks import eventually
from tests.server.flash.blocks import KIB, blocks, named, store
from tests.server.flash.traced import TracedNode

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")

DATA, INDEX, ROSTER = "kvstore.data", "kvstore.index", "kvstore.roster"
HEADER_BYTES = 4096


@pytest.fixture
def start_traced(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(TracedNode(tmp_path, "--ram=16MiB", *flags))


def kvstore(node, *words):
    result = CliRunner().invoke(build_app(), [*words, f"--target={node.address}"])
    assert result.exit_code == 0, result.output


def assert_durable(node, *written):
    """The files named were written, and nothing that the node has done could be undone."""
    history = node.history()
    assert not history.unsynced()
    assert all(history.find("write", name) for name in written)
    return history


def assert_data_and_index_take_turns(history):
    """A record must follow its payload's sync, and space may be reused only after its record's.

    Files alone show this only if the node writes one batch at a time.
    """
    for name, other in (INDEX, DATA), (DATA, INDEX):
        for write in history.find("write", name):
            assert not history.unsynced_writes(write.path.with_name(other), before=write), write


def assert_synced_before_each_resize(history, name):
    resizes = history.find("resize", name)
    assert resizes
    for resize in resizes:
        assert not history.unsynced_writes(resize.path, before=resize), resize


def test_a_node_serves_only_once_its_new_drives_would_outlast_a_power_cut(start_traced, tmp_path):
    node = start_traced(f"--drive={tmp_path}/new/folder:64MiB")
    history = assert_durable(node, DATA, INDEX, ROSTER, "kvstore.node")
    # A file that grew before its label was safe could be taken for someone else's.
    for name in DATA, INDEX, ROSTER:
        assert_synced_before_each_resize(history, name)


def test_each_tenants_new_folder_is_synced_too(start_traced, drives, secrets):
    assert_durable(start_traced(*drives(1), *secrets.tenants), DATA, INDEX, ROSTER)


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_a_flush_follows_the_payload_and_then_its_record(
    start_traced, connect, drives, secrets, encrypted
):
    key = [f"--encryption-key={secrets.folder}/at-rest.key"] * encrypted
    client = connect(node := start_traced(*drives(2), *key))
    for number, size in enumerate([100, 100, 64 * KIB, 64 * KIB]):
        earlier = len(node.history().calls)
        keys = store(client, number, 1, size)
        history = assert_durable(node)
        steps = [(call.kind, call.path.name) for call in history.calls[earlier:]]
        order = [("write", DATA), ("sync", DATA), ("write", INDEX), ("sync", INDEX)]
        assert [step for step in dict.fromkeys(steps) if step in order] == order

    earlier = len(history.find("write", INDEX))
    assert client.delete(keys).all() and client.flush()
    assert len((history := assert_durable(node)).find("write", INDEX)) > earlier
    assert_data_and_index_take_turns(history)


def test_puts_are_synced_unasked_and_at_a_stop(start_traced, connect, drives):
    def committed():
        history = node.history()
        return len(history.find("write", INDEX)) > earlier and not history.unsynced()

    client, keys = connect(node := start_traced(*drives(1))), named("block", 2)
    earlier = len(node.history().find("write", INDEX))
    assert client.put(keys[:1], blocks(keys[:1], 64 * KIB)).all()
    eventually(committed)
    earlier = len(node.history().find("write", INDEX))
    assert client.put(keys[1:], blocks(keys[1:], 64 * KIB)).all()
    assert node.stop() == 0 and committed()


def test_a_clear_syncs_its_intent_then_the_records_and_then_the_zeros(
    start_traced, connect, drives
):
    store(connect(node := start_traced(*drives(1))), "block", 1, 64 * KIB)
    earlier = len(node.history().find("write", DATA))
    kvstore(node, "clear", "--all")
    history = assert_durable(node)
    assert len(history.find("write", DATA)) > earlier
    assert_data_and_index_take_turns(history)


def test_a_mode_is_synced_before_it_replaces_the_last(start_traced, drives):
    node = start_traced(*drives(1))
    kvstore(node, "mode", "some-model", "off")
    history = assert_durable(node)
    renames = history.find("rename")
    assert any(rename.path.name.startswith("kvstore.state") for rename in renames)
    for rename in renames:
        assert history.find("write", rename.path.name)
        assert not history.unsynced_writes(rename.path, before=rename)


def test_a_command_leaves_no_ledger_to_be_saved_on_a_node_outside_a_cluster(
    start_node, drives, folders, connect
):
    node = start_node(*drives(1))
    kvstore(node, "mode", "some-model", "off")
    assert connect(node).flush() and not list(folders[0].glob("kvstore.cluster*"))


def test_a_delete_for_a_drive_that_is_away_is_synced_one_copy_at_a_time(
    start_node, start_traced, connect, drives, folders
):
    keys = store(connect(node := start_node(*drives(2))), "block", 4, 64 * KIB)
    node.stop()
    client = connect(node := start_traced(*drives(1)))
    earlier = len(node.history().find("write", ROSTER))
    client.delete(keys)
    assert client.flush()

    history, roster = assert_durable(node), folders[0] / ROSTER
    middle = (roster.stat().st_size + HEADER_BYTES) // 2
    first, second = history.find("write", ROSTER)[earlier:]
    assert (first.offset, second.offset) == (HEADER_BYTES, middle)
    assert not history.unsynced_writes(roster, before=second)


@pytest.mark.parametrize("when", ["at a start", "for large blocks"])
def test_records_are_moved_and_synced_before_the_index_shrinks(
    start_node, start_traced, connect, drives, folders, when
):
    flags = *drives(1, "4MiB"), "--ram=2MiB", "--headroom=1"
    client = connect(node := (start_node if when == "at a start" else start_traced)(*flags))
    tiny = store(client, "tiny", 16_000, 16)
    client.delete(tiny[:-100])
    assert client.pin(tiny[-100:], 600).all() and client.flush()
    size = (folders[0] / INDEX).stat().st_size
    if when == "at a start":
        node.stop()
        node = start_traced(*flags)
    else:
        store(client, "large", 120, 32 * KIB)
    assert (folders[0] / INDEX).stat().st_size < size
    assert_synced_before_each_resize(node.history(), INDEX)
