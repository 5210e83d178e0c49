"""Stored data keeps opening, and what is not ours is refused and left as it was."""

import os
import shutil
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
from xxhash import xxh3_64_intdigest

from kvstore_client.local import LocalNode
from kvstore_server.cluster import ledger
from kvstore_server.errors import SetupError
from kvstore_server.flash.check import check
from kvstore_server.flash.format import layout
from tests.server.flash.blocks import KIB, SPACE, blocks, hits, store

# Never write this file again. It has two 1 MiB drives that hold CHAIN, but for DELETED, which
# went while drive0 was away.
FIXTURE = Path(__file__).with_name("format-1.tar.xz")
CHAIN = SPACE.keys(range(4 * 8))
CHAIN.lineage["route"] = CHAIN.lineage["route"][0]  # as the archived drives have it
CHAIN_SIZES = [40_000, 40_000, 1, 512, 3000, 32 * KIB, 40_000, 40_000]
DELETED = slice(6, 8)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def server(*flags):
    command = [*LocalNode.command, "--listen=127.0.0.1:0", "--ram=4MiB", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")


def test_version_1_opens(version_1, direct):
    node = direct(2, "1MiB")
    assert hits(node, CHAIN, CHAIN_SIZES) == [True] * 6 + [False] * 2
    slots = node.index.find(CHAIN.digests[:6])
    assert (node.index.lineage(slots) == CHAIN.lineage[:6]).all()
    assert not node.index.caches(slots).any()


def test_a_cache_tag_and_a_deep_block_share_their_four_bytes(version_1, direct, folders):
    node, keys = direct(2, "1MiB"), SPACE.named(["deep"])
    keys.lineage["depth"] = 0x30201
    assert node.run(node.write(keys, [b"block"], cache=0xFFFE)).all() and node.flush()
    node.restart()
    assert hits(node, CHAIN, CHAIN_SIZES) == [True] * 6 + [False] * 2
    slots = node.index.find(keys.digests)
    assert (node.index.depth[slots].item(), node.index.caches(slots).item()) == (0x201, 0xFFFE)
    index = b"".join((folder / layout.INDEX).read_bytes() for folder in folders[:2])
    assert struct.unpack_from("<HH", index, index.index(keys[0]) + 32) == (0x201, 0xFFFE)


def test_version_1_has_the_documented_layout(version_1, folders):
    index, data = ((folders[0] / name).read_bytes() for name in ("kvstore.index", "kvstore.data"))
    assert struct.unpack_from("<8sI", index) == (b"KVSTORE\0", 1)
    assert index[:40] == data[:40] == index[:32] + struct.pack("<Q", xxh3_64_intdigest(index[:32]))
    record = index[4096 : 4096 + 80]
    key, checksum, size, offset, seal = struct.unpack("<8x16sQ24xI4xQQ", record)
    assert seal == xxh3_64_intdigest(record[8:72])
    payload = data[4096 + offset :][:size]
    assert (key, payload) == (CHAIN[0], blocks(CHAIN, CHAIN_SIZES)[0])
    low, high = struct.unpack("<QQ", key)
    assert checksum == xxh3_64_intdigest(payload) ^ (low + high * 0x9E3779B97F4A7C15) % 2**64


def later_format(folder):
    for name in layout.FILES:
        patch(folder / name, 0, layout.with_check(layout.LABEL.pack(layout.MAGIC, 2, bytes(16))))


def half_upgraded(folder):
    patch(
        folder / layout.INDEX, 0, layout.with_check(layout.LABEL.pack(layout.MAGIC, 2, bytes(16)))
    )


def later_label_layout(folder):
    for name in layout.INDEX, layout.DATA:
        patch(folder / name, 8, struct.pack("<I", 2))


def foreign(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / layout.DATA).write_text("someone else's")


def linked(folder):
    (folder / layout.ROSTER).rename(folder / "elsewhere")
    (folder / layout.ROSTER).symlink_to("elsewhere")


def piped(folder):
    (folder / layout.INDEX).unlink()
    os.mkfifo(folder / layout.INDEX)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (later_format, "has format 2.*upgrade"),
        (half_upgraded, "has format 2.*upgrade"),
        (later_label_layout, "has format 2.*upgrade"),
        (foreign, "kvstore.data is not in a format we know"),
        (linked, "symbolic links"),
        (piped, "cannot use drive"),
    ],
)
def test_an_unknown_folder_is_refused_before_any_drive_is_changed(
    version_1, direct, folders, spoil, message
):
    spoil(folders[1])
    before = list(map(contents, folders[:2]))
    with pytest.raises(SetupError, match=message):
        direct(2, "2MiB")
    assert list(map(contents, folders[:2])) == before


def test_a_folder_in_use_is_refused(direct, folders):
    node = direct()
    keys = store(node, "block", 4, 64 * KIB)
    before = contents(folders[0])
    for attempt in direct, lambda: check(folders[0]):
        with pytest.raises(SetupError, match="in use by another node"):
            attempt()
    assert contents(folders[0]) == before
    with pytest.raises(SetupError, match="listed twice"):
        node.restart(drive=[f"{folders[0]}:16MiB", f"{folders[0]}/.:16MiB"])
    node.start(drive=[f"{folders[0]}:16MiB"])
    assert all(hits(node, keys, 64 * KIB))


def test_other_files_in_the_folder_are_left_alone(served, folders):
    folders[0].mkdir()
    others = {"notes.txt": b"mine", "kvstore.data.bak": b"mine too"}
    for name, data in others.items():
        (folders[0] / name).write_bytes(data)
    node = served(1, "1MiB")
    store(node, "block", 64, 64 * KIB)
    node.restart()
    assert contents(folders[0]).keys() == {*others, *layout.FILES, "kvstore.node", ledger.FILE}
    assert others.items() <= contents(folders[0]).items()


@pytest.mark.parametrize(
    ("drive", "words"),
    [("file:16MiB", "Not a directory; name a folder"), ("new:200TiB", "is free; free some space")],
)
def test_an_unusable_drive_gets_one_line_with_a_cure(tmp_path, drive, words):
    (tmp_path / "file").touch()
    result = server(f"--drive={tmp_path / drive}")
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert words in line
    assert str(tmp_path) in line


def test_check_finds_damage_and_changes_nothing(version_1, folders, drives):
    result = server("--check", *drives(2))
    assert (result.returncode, result.stdout.count(", 0 damaged")) == (0, 2)
    good = check(folders[0]).good_blocks
    data = (folders[0] / layout.DATA).read_bytes()
    patch(folders[0] / layout.DATA, data.index(blocks(CHAIN, CHAIN_SIZES)[0]) + 99, b"flip")
    patch(folders[0] / layout.INDEX, layout.record_position(1) + 20, b"flip")
    before = contents(folders[0])
    result = server("--check", *drives(2))
    assert result.returncode == 1
    assert f"drive0: {good - 2} good blocks" in result.stdout
    assert ", 2 damaged" in result.stdout
    assert contents(folders[0]) == before


def test_check_counts_the_blocks_of_a_lost_data_file(version_1, folders):
    good = check(folders[0]).good_blocks
    (folders[0] / layout.DATA).unlink()
    report = check(folders[0])
    assert (report.good_blocks, report.bad_blocks) == (0, good)


def test_check_refuses_a_missing_or_empty_folder(tmp_path):
    with pytest.raises(SetupError, match="no such folder"):
        check(tmp_path / "missing")
    with pytest.raises(SetupError, match="no kvstore label"):
        check(tmp_path)
    assert not list(tmp_path.iterdir())


def test_thousands_of_scattered_records_are_written_each_to_its_place(served):
    node = served(1)
    keys = store(node, "block", 4000, 100)
    node.delete(keys[::2])
    assert node.flush()
    node.restart()
    assert hits(node, keys, 100) == [False, True] * 2000
