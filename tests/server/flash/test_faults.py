"""Each fault costs only the blocks that it touches, and the node accepts those again."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kvstore_server.flash import tier
from kvstore_server.flash.format import layout
from tests.blocks import eventually
from tests.deadlines import ends_within
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store
from tests.server.flash.faulty import HUNG_S, FaultyNode, set_fault

pytestmark = pytest.mark.long

LARGE = 64 * KIB


def flip(path, offset, bit=0):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << bit]), offset)


def place_of(folder, key, size):
    return (folder / layout.DATA).read_bytes().index(blocks([key], size)[0])


def states(node):
    return node.per_drive("state")


def assert_heals(node, keys, size):
    assert node.put(keys, blocks(keys, size)).all()
    assert node.flush()
    assert all(hits(node, keys, size))


@pytest.fixture
def cold(served):
    """A node whose blocks are on flash alone, and their keys."""

    def make(drives, count, size):
        node = served(drives, ram="32MiB")  # so they go in one request, and are written in order
        keys = store(node, "block", count, size)
        node.restart(ram="4MiB")
        return node, keys

    return make


def test_a_flipped_payload_bit_is_a_miss(start_node, connect, drives, folders):
    node = start_node(*drives(1, "16MiB"))
    sizes = [512] * 10 + [LARGE] * 10
    keys = store(connect(node), "block", 20, sizes)
    node.stop()
    for n in 3, 13:
        flip(folders[0] / layout.DATA, place_of(folders[0], keys[n], sizes[n]) + 100)
    node.start()
    client = connect(node)
    assert hits(client, keys, sizes) == [n not in (3, 13) for n in range(20)]
    assert client.stats()[node.address]["corrupt_blocks"] == 2
    assert_heals(client, keys, sizes)


def test_a_flipped_bit_anywhere_in_a_record_costs_one_block_at_most(served, folders):
    node, size = served(), layout.RECORD.itemsize
    keys = store(node, "block", 2 * size, 512)
    node.stop()
    for byte in range(size):
        flip(folders[0] / layout.INDEX, layout.record_position(2 * byte) + byte, byte % 8)
    node.start()
    # The first 8 bytes only order the blocks for eviction.
    assert hits(node, keys, 512) == [n % 2 == 1 or n < 2 * 8 for n in range(len(keys))]
    assert_heals(node, keys, 512)


@pytest.mark.parametrize("name", layout.FILES)
def test_a_flipped_bit_in_a_label_is_mended(served, folders, name):
    node = served()
    keys = store(node, "block", 4, LARGE)
    label = (folders[0] / name).read_bytes()[:40]
    for offset in 0, 8, 12, 20, 35:  # one in each field
        node.stop()
        flip(folders[0] / name, offset, 1)
        node.start()
        assert all(hits(node, keys, LARGE))
        assert (folders[0] / name).read_bytes()[:40] == label


@pytest.mark.parametrize(("labels", "kept"), [(2, True), (3, False)])
def test_a_drive_is_emptied_only_if_no_label_is_left(served, folders, labels, kept):
    node = served()
    keys = store(node, "block", 4, LARGE)
    node.stop()
    for name in layout.FILES[:labels]:
        flip(folders[0] / name, 20)
    node.start()
    assert hits(node, keys, LARGE) == [kept] * 4
    assert_heals(node, keys, LARGE)


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("size", [700, LARGE])
def test_a_truncated_data_file(cold, folders, size, running):
    node, keys = cold(1, 20, size)
    os.truncate(folders[0] / layout.DATA, place_of(folders[0], keys[12], size) + size // 2)
    if not running:
        node.restart()
    assert hits(node, keys, size) == [True] * 12 + [False] * 8
    assert states(node) == ["ok"]
    assert_heals(node, keys, size)
    node.crash()
    assert all(hits(node, keys, size))


@pytest.mark.parametrize(
    ("name", "length", "kept"),
    [
        (layout.INDEX, layout.record_position(12) + 40, 12),
        (layout.INDEX, 5, 0),
        (layout.DATA, 0, 0),
        (layout.ROSTER, 0, 20),
        (layout.ROSTER, 4100, 20),
    ],
)
def test_a_file_found_truncated(cold, folders, name, length, kept):
    node, keys = cold(1, 20, LARGE)
    node.stop()
    os.truncate(folders[0] / name, length)
    node.start()
    assert hits(node, keys, LARGE) == [n < kept for n in range(20)]
    assert_heals(node, keys, LARGE)


@pytest.mark.parametrize("seed", range(5))
def test_random_junk_gives_no_wrong_record(served, folders, seed):
    node, chance = served(1, "1MiB"), random.Random(seed)
    keys = store(node, "block", 200, 1000)
    node.stop()
    for name in layout.INDEX, layout.ROSTER:
        with open(folders[0] / name, "r+b") as file:
            for _ in range(5):
                file.seek(chance.randrange(12_000))
                file.write(chance.randbytes(chance.randrange(200)))
    node.start()
    assert sum(hits(node, keys, 1000)) >= 180
    assert_heals(node, keys, 1000)


def test_records_that_overlap_do_not_share_space(served, folders):
    node = served(1, "1MiB")
    old = store(node, "old", 1, LARGE)
    stale = (folders[0] / layout.INDEX).read_bytes()[layout.record_position(0) :][:80]
    node.delete(old)
    node.restart()
    new = store(node, "new", 1, LARGE)
    node.stop()
    with open(folders[0] / layout.INDEX, "r+b") as file:
        file.seek(layout.record_position(5))
        file.write(stale)
    node.start()
    assert hits(node, old + new, LARGE) == [False, True]
    assert node.per_drive("used_bytes")[0] == LARGE


@pytest.mark.parametrize("size", [512, 1000, LARGE])
def test_a_bad_sector_in_a_merged_read_costs_only_its_blocks(direct, folders, size):
    keys = store(node := direct(), "block", 40, size)
    node.restart()
    start = place_of(folders[0], keys[20], size)
    set_fault(folders[0], bad=[layout.DATA, start + 100, start + 101])
    found = hits(node, keys, size)
    assert not found[20]
    assert sum(found) >= 40 - 1 - (node.drives[0].files.sector_bytes + 511) // size
    assert node.contains(keys).tolist() == found
    assert states(node) == ["ok"]
    set_fault(folders[0])
    assert_heals(node, keys, size)


def test_an_unreadable_index_page_costs_only_its_records(cold, folders):
    node, keys = cold(1, 300, 512)
    set_fault(folders[0], bad=[layout.INDEX, 8192 + 512, 8192 + 1024])
    node.restart()
    assert hits(node, keys, 512) == [not 51 <= n <= 102 for n in range(300)]
    assert_heals(node, keys, 512)


def test_a_drive_that_fails_its_reads_is_taken_out(cold, folders):
    node, keys = cold(2, 40, LARGE)
    set_fault(folders[0], read="EIO")
    assert [hits(node, keys[[n]], LARGE)[0] for n in range(40)].count(True) == 20
    assert states(node) == ["failed", "ok"]
    assert_heals(node, keys, LARGE)


@pytest.mark.parametrize("call", ["write", "sync"])
def test_blocks_bound_for_a_failing_drive_go_to_another(cold, folders, call):
    node, old = cold(2, 20, LARGE)
    set_fault(folders[0], **{call: "EIO"})
    node.delete(old[:10])
    new = store(node, "new", 20, LARGE)
    assert states(node) == ["failed", "ok"]
    set_fault(folders[0])
    node.crash()
    assert hits(node, old + new, LARGE) == [False] * 10 + [True] * 30


def test_the_space_of_a_failed_write_comes_back(direct, folders, monkeypatch):
    node = direct()
    files, transfer = node.drives[0].files, node.drives[0].files.transfer

    def fail_once(operation, addresses, lengths, offsets):
        monkeypatch.setattr(files, "transfer", transfer)
        return lengths // 2

    monkeypatch.setattr(files, "transfer", fail_once)
    keys = store(node, "block", 4, LARGE)
    stats = node.drives[0].stats()
    assert (stats.state, stats.errors, stats.used_bytes) == ("ok", 1, 4 * LARGE)
    node.crash()
    assert all(hits(node, keys, LARGE))


def test_a_drive_with_no_room_for_writes_still_serves_reads(cold, folders):
    node, old = cold(1, 20, LARGE)
    set_fault(folders[0], write="ENOSPC")
    new = named("new", 20)
    assert node.put(new, blocks(new, LARGE)).all()
    assert not node.flush()
    assert all(hits(node, old + new, LARGE))
    set_fault(folders[0])
    eventually(node.flush)
    node.crash()
    assert all(hits(node, old + new, LARGE))


def test_a_file_system_that_fills_up_changes_nothing(tmp_path):
    script = """
import atexit, os, sys
from tests.server.flash.blocks import hits, store
from tests.server.flash.served import Served
root = sys.argv[1]
node = Served(drive=[f"{root}/a:4MiB", f"{root}/b:4MiB"]).start()
atexit.register(node.close)
keys = store(node, "old", 20, 65536)
with open(f"{root}/filler", "wb", buffering=0) as filler:
    filler.write(bytes(16 << 20))
assert os.statvfs(root).f_bavail == 0
small = store(node, "small", 4000, 512)
node.restart(drive=[f"{root}/b:4MiB"])
node.delete(keys[:10])
assert node.flush()
node.crash(drive=[f"{root}/a:4MiB", f"{root}/b:4MiB"])
assert hits(node, keys, 65536) == [False] * 10 + [True] * 10 and all(hits(node, small, 512))
"""
    mount = 'mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(tmp_path)]
    probe = "dd", "if=/dev/zero", f"of={tmp_path}/probe", "bs=4096", "count=1", "oflag=direct"
    if subprocess.run([*private, *probe], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, and a tmpfs with O_DIRECT")
    root = Path(__file__).parents[3]
    subprocess.run([*private, sys.executable, "-c", script, str(tmp_path)], check=True, cwd=root)


def test_a_drive_that_vanishes_is_taken_out(cold, folders):
    node, keys = cold(2, 20, LARGE)
    shutil.rmtree(folders[0])
    new = store(node, "new", 20, LARGE)
    assert states(node) == ["failed", "ok"]
    assert sum(hits(node, keys, LARGE)) == 10
    assert_heals(node, keys, LARGE)
    node.crash()
    assert all(hits(node, keys + new, LARGE))


def test_with_every_drive_out_the_node_runs_on_ram(cold, folders):
    node, keys = cold(1, 20, LARGE)
    shutil.rmtree(folders[0])
    assert not node.flush()
    for turn in range(10):
        keys = named(f"ram{turn}", 16)
        assert node.put(keys, blocks(keys, LARGE)).all()
        assert all(hits(node, keys, LARGE))
    assert not node.flush()


def test_a_broken_device_is_left_out_at_start(cold, folders):
    node, keys = cold(2, 20, LARGE)
    node.stop()
    set_fault(folders[0], read="EIO", write="EIO")
    node.start()
    assert states(node) == ["failed", "ok"]
    assert sum(hits(node, keys, LARGE)) == 10
    node.delete(keys[:10])
    assert node.flush()
    set_fault(folders[0])
    node.restart()
    assert hits(node, keys, LARGE) == [False] * 10 + [True] * 10


def test_a_hung_sync_does_not_delay_other_drives(direct, folders):
    node = direct(2)
    set_fault(folders[0], sync="hang")
    first, second = named("first", 2), named("second", 8)
    node.put(first, blocks(first, LARGE))
    assert not node.flush(timeout=1.2)
    assert states(node) == ["stalled", "ok"]
    node.put(second, blocks(second, LARGE))
    while node.states.queued_bytes or node.drives[1].uncommitted:
        node.wait(0.05)
    assert states(node) == ["stalled", "ok"]
    node.power.cut()
    set_fault(folders[0])
    node.restart()
    assert all(hits(node, second, LARGE))


def test_hung_reads_leave_ram_for_the_others(direct, folders, monkeypatch):
    monkeypatch.setattr(tier, "HUNG_S", 60)
    node = direct(2)
    keys = store(node, "block", 120, 128 * KIB)
    node.restart()
    on_first = node.index.flash[node.index.find(keys.digests)] < node.drives[1].base
    set_fault(folders[0], read="hang")
    for n in on_first.nonzero()[0]:
        assert node.get(keys[[n]], timeout=0.005) == [None]
    assert all(hits(node, keys[~on_first], 128 * KIB))
    set_fault(folders[0])
    assert all(hits(node, keys, 128 * KIB))


def test_a_hung_drive_gives_timely_misses_and_shows_in_status(connect, drives, folders):
    with FaultyNode("--ram=16MiB", *drives(2)) as node:
        keys = store(connect(node), "block", 8, MIB)
        node.kill()
        node.start()
        client = connect(node)
        set_fault(folders[0], read="hang", write="hang", sync="hang")
        with ends_within(2):
            assert sum(block is not None for block in client.get(keys)) == 4
        # Writes that went to the hung drive hold their RAM until it is taken out.
        new = store(connect(node, timeout=4 * HUNG_S), "new", 32, MIB)
        while client.stats()[node.address]["drives"][0]["state"] != "failed":
            time.sleep(0.1)
        status = [Path(sys.executable).with_name("kvstore"), "status", "-t", node.address, "--json"]
        report = subprocess.run(status, capture_output=True, text=True).stdout
        failed, fine = json.loads(report)[node.address]["drives"]
        assert (failed["state"], fine["state"]) == ("failed", "ok")
        assert "has not answered" in failed["fault"]
        assert_heals(client, keys, MIB)
        assert node.stop() == 0
        set_fault(folders[0])
        node.start()
        assert all(hits(connect(node), keys + new, MIB))
