"""A failed drive that works again brings back its blocks, but none that went meanwhile."""

import asyncio
import time

import numpy as np
import pytest

from kvstore.names import tag
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.blocks.selection import EVERY_BLOCK, Selection
from kvstore_server.flash import recovery
from kvstore_server.flash.device import files, retry
from kvstore_server.keeping import keep_file
from kvstore_server.store.readmission import Readmission
from tests.blocks import chain, contents, eventually, figures, holds
from tests.server.flash.blocks import KIB, block, blocks, hits, named, store, traces
from tests.server.flash.faulty import QuicklyHealingNode, set_fault
from tests.server.flash.test_absent_drives import only, put
from tests.server.flash.test_erasure import wait_for_erasure
from tests.server.flash.test_healing import mend, states
from tests.server.flash.test_keeps import HOUR, keep_directly
from tests.server.test_erasure import clear

SIZE = 64 * KIB


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.005)


@pytest.fixture
def batches(monkeypatch):
    """Makes each batch 4 records. Those of a returning drive wait while `allowed` is 0."""

    class Batches:
        allowed = 0

    async def until_ready(readmission, until_ready=Readmission.until_ready):
        while not Batches.allowed:
            await asyncio.sleep(0.002)
        Batches.allowed -= 1
        await until_ready(readmission)

    for module in files, recovery:
        monkeypatch.setattr(module, "RECORDS_PER_READ", 4)
    monkeypatch.setattr(Readmission, "until_ready", until_ready)
    return Batches


def fail(node, number=0):
    """Nothing is left in RAM, so all of the drive's blocks miss."""
    node.restart()
    set_fault(node.drives[number].files.folder, sync="EIO")
    node.call(node.drives[number].fail, "a test")
    node.wait(0)


def return_in_part(node, folder, batches):
    before, batches.allowed = node.index.count, 1
    set_fault(folder)
    node.wait_until(lambda: node.index.count > before)
    assert states(node)[0] == "returning"


@pytest.mark.parametrize(("drives", "encrypted"), [(1, False), (2, True)])
def test_a_drive_brings_back_what_was_not_erased(direct, folders, tmp_path, drives, encrypted):
    (key := tmp_path / "key").write_text("ab" * 32)
    key.chmod(0o600)
    node = direct(drives, "8MiB", encryption_key=key if encrypted else None)
    kept, deleted, cleared = (put(node, chain(8, salt)) for salt in ("kept", "deleted", "cleared"))
    fail(node)
    assert not all(hits(node, kept, SIZE))
    node.delete(deleted)
    assert not clear(node, salts=[tag("cleared")]).erased
    mend(node, folders[0])
    wait_for_erasure(node)
    assert all(hits(node, kept, SIZE)) and node.index.count == len(kept)
    assert sum(node.per_drive("used_bytes")) == len(kept) * SIZE
    assert not any(traces(folders, cleared))
    put(node, deleted)
    node.crash()
    assert all(hits(node, kept + deleted, SIZE)) and not node.contains(cleared).any()


def test_a_key_that_was_stored_again_keeps_its_new_bytes(direct, folders):
    node = direct(2, "4MiB")
    keys = store(node, "block", 8, SIZE)
    fail(node)
    lost = keys[(~node.contains(keys)).nonzero()[0]]
    assert node.put(lost, new := [block(key, SIZE, version=1) for key in lost]).all()
    assert node.flush()
    mend(node, folders[0])
    assert node.get(lost) == new and node.index.count == 8 and node.per_drive("used_bytes")[0] == 0
    node.crash()
    assert node.get(lost) == new


@pytest.mark.parametrize(
    ("drives", "then"), [(1, "a crash"), (2, "it ends"), (2, "it fails again")]
)
def test_a_delete_reaches_blocks_that_are_still_to_come(direct, folders, batches, drives, then):
    node = direct(drives, "4MiB")
    keys = store(node, "block", 24, SIZE)
    fail(node)
    return_in_part(node, folders[0], batches)
    assert sum(hits(node, keys, SIZE)) == node.index.count < 24
    node.delete(keys[2:20])
    if then == "a crash":
        assert node.flush()
        node.crash()
    elif then == "it fails again":
        node.call(node.drives[0].fail, "a test")
    batches.allowed = 100
    mend(node, folders[0])
    for _ in range(2):
        assert hits(node, keys, SIZE) == [True] * 2 + [False] * 18 + [True] * 4
        assert node.flush() and sum(node.per_drive("used_bytes")) == 6 * SIZE
        node.crash()


def test_a_clear_waits_for_the_blocks_that_are_still_to_come(direct, folders, batches):
    node = direct(2, "4MiB")
    kept, gone = (put(node, chain(12, salt)) for salt in ("kept", "gone"))
    fail(node)
    return_in_part(node, folders[0], batches)
    selection = Selection.of(pb.ClearRequest(salts=[tag("gone")]))
    report = node.run(node.store.clear(selection, timeout_s=0.05))
    assert not report.erased and any(traces(folders, gone))
    batches.allowed = 100
    node.wait_until(lambda: report.erased)
    assert not any(traces(folders, gone)) and all(hits(node, kept, SIZE))


def test_no_block_slips_in_behind_the_scan_of_a_clear(direct, folders, batches, monkeypatch):
    async def slowly():
        batches.allowed = 100
        await asyncio.sleep(0.05)

    node = direct(2, "4MiB")
    keys = store(node, "block", 24, SIZE)
    fail(node)
    return_in_part(node, folders[0], batches)
    monkeypatch.setattr(node.flash, "commit_if_due", slowly)  # which follows each step of the scan
    assert node.run(node.store.clear(EVERY_BLOCK, timeout_s=20)).erased
    assert not node.index.count and not any(traces(folders, keys))


def test_descendants_that_return_after_the_scan_for_them_are_cleared(direct, folders):
    node, keys = direct(2, "4MiB"), chain(8, "prompt")
    put(node, keys[:2], "faulty")
    put(node, keys[2:])
    fail(node)
    node.store.listings.scan_for(EVERY_BLOCK, 0)
    mend(node, folders[0])
    assert clear(node, writers=[tag("faulty")], absent_followers=True).erased
    assert not node.contains(keys).any()


@pytest.mark.parametrize("calls", range(2, 32, 6))
def test_a_power_cut_during_a_return_undoes_no_erasure(direct, folders, calls):
    node = direct(2, "4MiB")
    kept, deleted, cleared = (put(node, chain(4, salt)) for salt in ("kept", "deleted", "cleared"))
    fail(node)
    node.delete(deleted)
    clear(node, salts=[tag("cleared")])
    assert node.flush()
    node.power.calls_left = calls
    set_fault(folders[0])
    node.wait_until(lambda: node.power.off or not node.flash.erasure_unfinished)
    node.crash()
    wait_for_erasure(node)
    assert all(hits(node, kept, SIZE)) and node.index.count == len(kept)
    assert not any(traces(folders, cleared))


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_a_full_index_takes_what_fits_and_can_evict_it(direct, folders, eviction):
    node = direct(1, "4MiB", max_blocks=1024, eviction=eviction)
    old = store(node, "old", 1024, 64)
    fail(node)
    new = named("new", 1000)
    assert node.put(new, blocks(new, 64)).all()
    mend(node, folders[0])
    assert node.flush() and all(hits(node, new, 64)) and sum(hits(node, old, 64)) == 24
    assert all(hits(node, store(node, "newer", 1024, 64), 64))


def test_a_full_drive_can_evict_what_it_has_brought_back(direct, folders):
    node = direct(1, "2MiB")
    for turn in range(5):
        store(node, f"old {turn}", 8, SIZE)
    fail(node)
    mend(node, folders[0])
    assert node.index.count > 16
    for turn in range(5):
        assert all(hits(node, store(node, f"new {turn}", 8, SIZE), SIZE))


def test_a_block_from_before_the_clock_was_set_back_does_not_return(direct, folders):
    ahead_s = 600
    node = direct(1, "4MiB", max_age="1h", wall_clock=lambda: time.time() + ahead_s)
    keys = store(node, "block", 4, SIZE)
    fail(node)
    ahead_s = 0
    node.contains(keys)
    ahead_s = 3700
    mend(node, folders[0])
    assert not node.contains(keys).any()


def test_drives_that_were_strangers_at_the_start_keep_their_new_blocks(direct, folders):
    node = direct(1, "4MiB")
    for number in 0, 1:
        node.restart(drive=only(folders, number))
        node.delete(named("any", 1))
    node.restart(drive=only(folders, 0, 1))
    keys = store(node, "block", 8, SIZE)
    node.states.leave_ram(np.unique(node.index.find(keys.digests)))
    node.call(node.drives[0].fail, "a test")
    mend(node, folders[0])
    assert all(hits(node, keys, SIZE))


def start_as_a_member(direct, folders, failing):
    node = direct(2, "4MiB")
    keys = store(node, "block", 8, SIZE)
    ledger = node.store._cluster._ledger
    ledger.merge("a", pb.ClusterRecord(members=[pb.ClusterMember(node_id=n) for n in "ab"]))
    node.stop()
    for folder in folders[:failing]:
        set_fault(folder, sync="EIO")
    return node.start(), keys


def test_returning_blocks_are_hidden_while_the_others_are(direct, folders):
    node, keys = start_as_a_member(direct, folders, failing=1)
    mend(node, folders[0])
    assert node.store.stats().cluster.unconfirmed_blocks == 8 and not node.contains(keys).any()
    node.store._visibility.confirm()
    assert all(hits(node, keys, SIZE))


def test_a_member_that_started_with_no_drive_trusts_none(direct, folders):
    node, keys = start_as_a_member(direct, folders, failing=2)
    for folder in folders[:2]:
        mend(node, folder)
    wait_for_erasure(node)
    assert not node.index.count and not any(traces(folders, keys))


def kept_counts(node):
    return [keep.blocks_here for keep in node.store.list_keeps().keeps]


@pytest.mark.parametrize("drives", [1, 2])
@pytest.mark.parametrize("restart", [False, True])
def test_blocks_that_return_rejoin_their_keep(direct, folders, drives, restart):
    node = direct(drives, "4MiB")
    keys = store(node, "manual", 8, SIZE)
    assert not keep_directly(node, HOUR, keys=keys).refusal
    fail(node)
    assert kept_counts(node) == [8 - 8 // drives]
    node.delete(keys[:2])
    if restart:
        node.restart()
    mend(node, folders[0])
    assert kept_counts(node) == [6] and np.count_nonzero(node.index.kept) == 6
    node.restart()
    assert kept_counts(node) == [6]


def test_a_keep_waits_for_a_drive_that_is_left_out_until_it_is_forgotten(direct, folders):
    node = direct(2, "4MiB")
    assert not keep_directly(node, HOUR, keys=store(node, "manual", 8, SIZE)).refusal
    for numbers, count in ((0,), 4), ((0, 1), 8), ((0,), 4):
        node.restart(drive=only(folders, *numbers))
        assert kept_counts(node) == [count]
    node.run(node.store.forget_drives({str(folders[1])}))
    assert clear(node, salts=[tag("nobody")]).erased
    raw = (folders[0] / keep_file.FILE).read_bytes()
    (saved,) = keep_file._decode(raw, node.store._keeps._file._envelope).keeps
    assert len(saved.keys) == 4 * 16


@pytest.mark.parametrize(("drives", "encrypted"), [(1, True), (2, False)])
def test_erasures_outlast_a_restart_with_every_drive_failed(
    direct, folders, tmp_path, state_folder, drives, encrypted
):
    (key := tmp_path / "key").write_text("ab" * 32)
    node = direct(drives, "8MiB", encryption_key=key if encrypted else None)
    kept, deleted, cleared = (put(node, chain(8, salt)) for salt in ("kept", "deleted", "cleared"))
    for folder, drive in zip(folders, node.drives, strict=False):
        set_fault(folder, sync="EIO")
        node.call(drive.fail, "a test")
    node.delete(deleted)
    assert not clear(node, salts=[tag("cleared")]).erased
    node.stop()
    for folder in folders:
        set_fault(folder)
    node.start()
    wait_for_erasure(node)
    assert all(hits(node, kept, SIZE)) and node.index.count == len(kept)
    assert not any(traces(folders, cleared))
    assert not any(list(state_folder.rglob(f"{drive.files.id.hex()}*")) for drive in node.drives)


def test_each_tenant_gets_back_its_own_blocks_and_keeps(start_node, connect, secrets, tmp_path):
    node = start_node(f"--drive={tmp_path}/drive:32MiB", *secrets.tenants, kind=QuicklyHealingNode)
    keys, blocks = chain(8), {"a": contents(8, SIZE), "b": contents(8, SIZE, seed=1)}
    clients = {name: connect(node, token=getattr(secrets, name), timeout=20) for name in "ab"}

    def all_drives_are(state):
        seen = (each for client in clients.values() for each in client.stats().values())
        return [drive["state"] for each in seen for drive in each["drives"]] == [state] * 2

    for name, client in clients.items():
        assert client.put(keys, blocks[name]).all() and client.keep(keys, HOUR, name=name)
    assert node.stop() == 0
    node.start()
    eventually(lambda: all_drives_are("ok"))
    for name, client in clients.items():
        set_fault(tmp_path / "drive/tenants" / name, sync="EIO")
        assert client.put(chain(1, "breaking"), [b"x"]).all()
    eventually(lambda: all_drives_are("failed"))
    assert [keep.kept_blocks for keep in clients["a"].keeps()] == [0]
    clients["a"].delete(keys[:3])
    for name in clients:
        set_fault(tmp_path / "drive/tenants" / name)
    eventually(lambda: all_drives_are("ok"))
    for name, count in ("a", 5), ("b", 8):
        assert holds(clients[name], keys, blocks[name]).sum() == count
        assert figures(clients[name])["kept_bytes"] == count * SIZE


def test_a_clear_outlasts_a_run_in_which_no_drive_ever_worked(direct, folders):
    node = direct(1, "4MiB")
    keys = put(node, chain(4, "cleared"))
    set_fault(folders[0], sync="EIO")
    node.restart()
    assert not clear(node, salts=[tag("cleared")]).erased
    node.stop()
    set_fault(folders[0])
    wait_for_erasure(node.start())
    assert not node.contains(keys).any() and not any(traces(folders, keys))
