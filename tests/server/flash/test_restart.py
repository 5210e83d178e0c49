"""What a restart finds, as drives are reordered, added, resized or left out."""

import errno

import numpy as np
import pytest

from kvstore_server.flash import recovery
from kvstore_server.flash.format import layout
from tests.server.flash.blocks import KIB, MIB, SPACE, blocks, hits, named, store

MIXED = [1, 511, 512, 513, 4096, 32 * KIB - 1, 32 * KIB, 100_000] * 10


def flags(folders, size="16MiB"):
    return [f"{folder}:{size}" for folder in folders]


def test_sigterm_flushes_what_was_put(start_node, connect, drives):
    node = start_node(*drives(2), "--drive-limit=20MB/s")
    client, keys = connect(node), named("late", 16)
    assert client.put(keys, blocks(keys, MIB)).all()
    assert node.stop() == 0
    node.start()
    assert all(hits(connect(node), keys, MIB))


def test_lineage_is_restored_without_reading_a_payload(direct):
    node, keys = direct(2), SPACE.keys(range(4 * 50))
    assert node.put(keys, blocks(keys, 40_000)).all()
    node.restart()
    index = node.index
    slots = index.find(keys.digests)
    assert (index.lineage(slots) == keys.lineage).all()
    assert index.parents(slots).tolist() == [0, *slots[:-1]]
    assert node.per_drive("read_bytes") == [0, 0]


def test_space_is_not_used_again_before_its_record_is_gone(direct, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EIO, "no record is written")

    node = direct(1, "1MiB")
    old, new = store(node, "old", 14, 64 * KIB), named("new", 4)
    monkeypatch.setattr(node.drives[0].files, "write", refuse)  # payloads still get through
    node.delete(old)
    node.put(new, blocks(new, 64 * KIB))
    assert not node.flush()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # a host with no note of the delete
    node.restart()
    assert all(hits(node, old, 64 * KIB))


def test_drives_may_be_reordered_and_added(served, folders):
    node = served(2)
    keys = store(node, "old", len(MIXED), MIXED)
    node.crash(drive=flags([folders[2], folders[1], folders[0]]))
    assert all(hits(node, keys, MIXED))
    store(node, "new", 12, 64 * KIB)
    assert node.per_drive("used_bytes")[0] == 4 * 64 * KIB


def test_a_missing_drive_costs_only_its_own_blocks_and_only_while_away(served, folders):
    node = served(2)
    keys = store(node, "block", 20, 64 * KIB)
    node.restart(drive=flags(folders[1:2]))
    assert sum(hits(node, keys, 64 * KIB)) == 10
    assert node.put(keys[:4], blocks(keys[:4], 64 * KIB)).all()  # two are now on both drives
    node.restart(drive=flags(folders[:2]))
    assert all(hits(node, keys, 64 * KIB))
    assert sum(node.per_drive("used_bytes")) == 20 * 64 * KIB
    node.delete(keys)
    node.restart()
    assert not node.contains(keys).any()


@pytest.mark.parametrize("damaged_half", [None, 0, 1])
def test_a_delete_holds_for_a_drive_that_was_away(served, folders, damaged_half):
    node = served(2)
    keys = store(node, "block", 20, 64 * KIB)
    node.restart(drive=flags(folders[1:2]))
    node.delete(keys[:10])
    assert node.flush()
    node.cut_power()
    if damaged_half is not None:
        with open(folders[1] / layout.ROSTER, "r+b") as file:
            half = (len(file.read()) - layout.HEADER_BYTES) // 2
            file.seek(layout.HEADER_BYTES + damaged_half * half + 30)
            file.write(b"junk")
    node.start(drive=flags(folders[:2]))
    assert hits(node, keys, 64 * KIB) == [False] * 10 + [True] * 10
    assert node.put(keys, blocks(keys, 64 * KIB)).all()
    node.restart()
    assert all(hits(node, keys, 64 * KIB))


@pytest.mark.parametrize("deleting", [False, True])
def test_a_drive_is_emptied_beside_a_stranger_that_has_had_deletes(served, folders, deleting):
    node = served(1)
    first = store(node, "first", 4, 64 * KIB)
    node.restart(drive=flags(folders[1:2]))
    second = store(node, "second", 4, 64 * KIB)
    if deleting:
        node.delete(first[:1])
    assert node.flush()
    node.crash(drive=flags(folders[:2]))
    assert hits(node, first + second, 64 * KIB) == [not deleting] * 4 + [True] * 4
    assert node.put(first, blocks(first, 64 * KIB)).all()
    node.restart(drive=flags(folders[:3]))
    assert all(hits(node, first + second, 64 * KIB))


def test_a_drive_that_missed_too_many_deletes_is_emptied(served, folders):
    node = served(2, "1MiB")
    keys = store(node, "block", 8, 64 * KIB)
    node.restart(drive=flags(folders[1:2], "1MiB"))
    node.delete(named("other", 5000))
    node.restart(drive=flags(folders[:2], "1MiB"))
    assert sum(hits(node, keys, 64 * KIB)) == 4
    assert node.per_drive("used_bytes")[0] == 0


@pytest.mark.parametrize("size", [512, 64 * KIB])
def test_a_drive_may_grow_and_shrink(served, folders, size):
    node, count = served(1, "6MiB"), 4 * MIB // size
    keys = store(node, "block", count, size)
    node.restart(drive=flags(folders[:1], "16MiB"))
    more = store(node, "more", count, size)
    assert all(hits(node, keys + more, size))
    node.restart(drive=flags(folders[:1], "4MiB"), allow_shrink=True)
    assert sum(path.stat().st_size for path in folders[0].iterdir()) <= 4 * MIB
    assert 3 * MIB < sum(hits(node, keys + more, size)) * size < 4 * MIB
    assert all(hits(node, store(node, "last", count // 8, size), size))


def test_an_index_that_is_mostly_blank_gives_its_room_back(served, folders):
    node = served(1, "8MiB")
    keys = store(node, "tiny", 16_000, 16)
    assert (folders[0] / layout.INDEX).stat().st_size > MIB
    node.delete(keys[:-100])
    node.restart()
    assert (folders[0] / layout.INDEX).stat().st_size < 32 * KIB
    node.crash()
    assert all(hits(node, keys[-100:], 16))


def test_blocks_beyond_a_lower_cap_do_not_come_back(served):
    node = served(2)
    keys = store(node, "block", 1000, 512)
    node.restart(max_blocks=300, allow_shrink=True)
    assert sum(hits(node, keys, 512)) == 300
    node.delete(keys)
    node.restart(max_blocks=2000)
    assert not node.contains(keys).any()


def test_recovery_in_several_passes_finds_the_same_holes(direct, monkeypatch):
    node, sizes = direct(), np.random.default_rng(0).choice([100, 512, 3000], 5000)
    keys = store(node, "block", len(sizes), sizes)
    node.delete(keys[::3])
    monkeypatch.setattr(recovery, "_BLOCKS_A_PASS", 512)
    node.restart()
    assert node.per_drive("used_bytes")[0] == sizes.sum() - sizes[::3].sum()
    store(node, "filler", 40, 100_000)
    node.restart()
    assert hits(node, keys, sizes) == [n % 3 > 0 for n in range(len(keys))]


def test_a_block_too_large_for_a_smaller_ram_is_a_prompt_miss(served):
    node, sizes = served(), [2 * MIB, 64 * KIB]
    keys = store(node, "block", 2, sizes)
    node.restart(ram="1MiB", allow_shrink=True)
    assert hits(node, keys, sizes) == [False, True]
    assert node.contains(keys).tolist() == [False, True]
