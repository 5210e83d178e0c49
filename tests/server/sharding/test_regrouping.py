"""Drives open whole with any number of shards, and what was erased stays erased."""

import tarfile

import pytest

from kvstore import Keys
from tests.blocks import KIB, MIB, chain, contents, figures, holds
from tests.server.flash import test_encryption, test_format
from tests.server.flash.blocks import hits
from tests.server.flash.faulty import set_fault
from tests.server.raw import refusal
from tests.server.sharding.nodes import FaultyNode, crash

pytestmark = pytest.mark.long

BLOCKS = contents(48, 40 * KIB)


@pytest.fixture
def open_with(start_node, connect):
    """Starts a node with so many shards. Gives it and its client."""

    def open_with(shards, *flags, **options):
        node = start_node(f"--shards={shards}", *flags, **options)
        return node, connect(node, timeout=20)

    return open_with


def stored(client, salt):
    assert client.put(keys := chain(len(BLOCKS), salt), BLOCKS).all() and client.flush()
    return keys


def test_blocks_keeps_modes_and_the_id_outlast_any_change(open_with, drives, command, connect):
    live, gone, kept, ids = [], [], {}, set()
    for turn, shards in enumerate([2, 3, 1, 4, 2]):
        flags = drives(4)
        node, client = open_with(shards, *flags[turn % 4 :], *flags[: turn % 4])
        ids.add((seen := figures(client))["node_id"])
        assert seen["blocks"] == len(live) * len(BLOCKS)
        for reader in client, connect(node, lane="grpc", timeout=20):
            assert all(holds(reader, keys, BLOCKS).all() for keys in live)
            assert not any(reader.contains(keys).any() for keys in gone)
        assert {keep.name: keep.bytes for keep in client.keeps()} == kept
        modes = {model["name"]: model["mode"] for model in seen["models"]}
        assert [name for name, mode in modes.items() if mode == "off"] == [f"m{turn - 1}"][:turn]

        assert all(client.put(keys, BLOCKS).all() for keys in live)  # which stores no second copy
        live += (stored(client, f"{name}{turn}") for name in ("deleted", "cleared", "kept"))
        kept[f"k{turn}"] = client.keep(live[-1], 3600, name=f"k{turn}").bytes
        assert command("mode", f"m{turn}", "off", "-t", node.address).status == 0
        if turn:  # what the last grouping wrote
            assert command("mode", f"m{turn - 1}", "on", "-t", node.address).status == 0
            gone += live.pop(-6), live.pop(-5)
            assert client.delete(gone[-2]).all()
            cleared = command("clear", f"--salt=cleared{turn - 1}", "-t", node.address)
            assert (cleared.status, cleared.report["blocks"]) == (0, len(BLOCKS))
        if turn > 1:
            assert client.release(f"k{turn - 2}") and kept.pop(f"k{turn - 2}")
        assert client.flush()
        crash(node) if turn % 2 else node.stop()
    assert len(ids) == 1


@pytest.mark.parametrize("format", [test_format, test_encryption], ids=["1", "101"])
def test_the_drives_of_version_0_2_open_whole(open_with, drives, tmp_path, format):
    with tarfile.open(format.FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    (key := tmp_path / "key").write_text(test_encryption.KEY.hex())
    flags = [f"--encryption-key={key}"] * (format is test_encryption)
    _, client = open_with(2, *drives(2, "1MiB"), *flags)
    assert hits(client, test_format.CHAIN, test_format.CHAIN_SIZES) == [True] * 6 + [False] * 2


@pytest.mark.parametrize("how", ["absent", "failed"])
def test_a_drive_that_was_out_drops_what_it_missed_in_any_shard(
    open_with, drives, command, tmp_path, how
):
    flags = drives(4)
    node, client = open_with(1 if how == "absent" else 2, *flags, kind=FaultyNode)
    kept, deleted, cleared = (stored(client, salt) for salt in ("kept", "deleted", "cleared"))
    client.keep(kept, 3600, name="kept")
    if how == "absent":
        node.stop()
        node, client = open_with(2, *flags[:3])
    else:
        set_fault(tmp_path / "drive3", write="EIO", sync="EIO", read="EIO")
    client.delete(deleted)
    assert client.flush()
    assert sum(drive["state"] == "ok" for drive in figures(client)["drives"]) == 3
    result = command("clear", "--salt=cleared", "-t", node.address)
    assert result.status == 1 and "drive3" in result.error + str(result.report)
    assert client.flush()
    crash(node)
    _, client = open_with(3, *flags)  # the drive now has a shard to itself
    assert not client.contains(Keys.join([deleted, cleared])).any()
    assert holds(client, kept, BLOCKS).all()
    assert [keep.bytes for keep in client.keeps()] == [BLOCKS.nbytes]


def test_a_full_index_loses_nothing(open_with, drives):
    flags, blocks = drives(3), contents(300, KIB)
    node, client = open_with(1, flags[0], "--max-blocks=300")
    assert client.put(keys := chain(300), blocks).all() and node.stop() == 0
    node, client = open_with(2, *flags[:2], "--max-blocks=300")
    assert holds(client, keys, blocks).all()
    for salt in range(4):  # the second shard fills its half of the index too
        client.put(chain(100, salt), blocks[:100])
    assert client.flush() and (count := figures(client)["blocks"]) > 400 and node.stop() == 0
    _, client = open_with(3, *flags, "--max-blocks=300")  # a new drive, so they are all settled
    assert figures(client)["blocks"] == count


def test_a_refused_start_changes_nothing(open_with, drives, tmp_path):
    def files():
        return [test_format.contents(folder) for folder in sorted(tmp_path.glob("drive*"))]

    flags = drives(3, "16MiB")
    node, client = open_with(1, *flags[:2], "--ram=4MiB")
    assert client.put(chain(1), contents(1, 3 * MIB)).all()
    assert "in use by another node" in refusal("--shards=2", *flags[:2])
    node.stop()
    before = files()
    assert "which --shards leaves it" in refusal("--shards=2", *flags[1::-1])
    assert "a drive of its own" in refusal("--shards=3", *flags[:2])
    assert files() == before
