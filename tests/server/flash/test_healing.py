"""After a slow spell, a failed drive or a limit of the host, the node is as it was, unaided."""

import asyncio
import errno
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore.modes import Mode
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.local import LocalNode
from kvstore_server.admission.control import LOCAL
from kvstore_server.errors import SetupError
from kvstore_server.flash import tier
from kvstore_server.flash.device import aio, probe, retry
from kvstore_server.flash.device.jobs import Operation
from kvstore_server.flash.device.pool import Pool
from kvstore_server.host import shortage
from kvstore_server.transport.io_threads import IoThreads
from tests.server.flash.blocks import KIB, MIB, block, blocks, hits, named, store, traces
from tests.server.flash.faulty import set_fault

LARGE = 64 * KIB


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.005)
    monkeypatch.setattr(probe, "LOOK_EVERY_S", 0.005)
    monkeypatch.setattr(shortage, "_warned_at", {})


def states(node):
    return node.per_drive("state")


def break_drives(node, folders):
    """They fail at the sync of new blocks. Those are in RAM, and go to any drive that is left."""
    for folder in folders:
        set_fault(folder, sync="EIO")
    node.put(keys := named("breaking", 4), blocks(keys, LARGE))
    node.flush()
    assert states(node).count("failed") == len(folders)


def mend(node, folder):
    (drive,) = (drive for drive in node.drives if drive.files.folder == folder)
    set_fault(folder)
    node.wait_until(lambda: not (drive.fault or drive.returning))


def test_reads_resume_after_a_slow_spell(direct):
    node = direct(2, ram="16MiB")
    keys = store(node, "block", 4, MIB)
    node.restart()
    for _ in range(4):
        node.drives[0].scheduler.queue.measured(Operation.READ, MIB, 0, 6)
    assert node.store.lookups.estimate(keys.digests, LOCAL)[2] > 6
    node.wait_until(lambda: None not in node.get(keys, timeout=2))
    node.wait_until(lambda: node.drives[0].bytes_per_s > MIB)


def test_a_drive_that_is_still_slow_is_still_known_to_be(direct, monkeypatch):
    def slowly(files, length):
        lengths.append(length)
        return 1e5

    monkeypatch.setattr(probe, "_read_rate", slowly)
    lengths = []
    node = direct()
    for _ in range(5):
        node.drives[0].scheduler.queue.measured(Operation.READ, 10**6, 0, 10)
    node.wait_until(lambda: lengths.count(64 * KIB) >= 4)
    assert node.drives[0].read_bytes_per_s == pytest.approx(1e5)


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_drive_returns_with_nothing_that_was_deleted_or_replaced(
    direct, folders, tmp_path, encrypted
):
    (key := tmp_path / "key").write_text("ab" * 32)
    key.chmod(0o600)
    node = direct(2, encryption_key=key if encrypted else None)
    old = store(node, "old", 8, LARGE)
    node.restart()
    break_drives(node, folders[:1])
    node.delete(old)
    replaced = [None] * 4 + [block(key, LARGE, version=1) for key in old[4:]]
    assert node.put(old[4:], replaced[4:]).all() and node.flush()
    mend(node, folders[0])
    assert node.get(old) == replaced
    new = store(node, "new", 8, LARGE)
    assert node.per_drive("used_bytes")[0] == 4 * LARGE
    node.crash()
    assert node.get(old) == replaced and all(hits(node, new, LARGE))


def test_the_only_drive_returns_and_takes_what_ram_has_kept(direct, folders):
    node = direct()
    old = store(node, "old", 4, LARGE)
    for turn in range(2):
        node.delete(named("breaking", 4))
        break_drives(node, folders[:1])
        node.delete(old[[turn]])
        assert not node.flush()
        mend(node, folders[0])
        assert node.flush()
    assert node.per_drive("failures") == [2]
    node.crash()
    assert hits(node, old, LARGE) == [False, False, True, True]


def test_a_clear_that_a_drive_missed_is_finished_on_its_return(direct, folders):
    node, hint = direct(2), pb.Hint(erasure_id=b"id", clear=pb.ClearRequest())
    keys = store(node, "block", 8, LARGE)
    break_drives(node, folders[:1])
    assert node.run(node.store.apply([hint], timeout_s=20)) == []
    assert any(traces(folders, keys))
    mend(node, folders[0])
    node.wait_until(lambda: node.run(node.store.apply([hint], timeout_s=20)) == [b"id"])
    assert not any(traces(folders, keys))


def test_expired_bytes_leave_a_drive_that_returns(direct, folders):
    ahead_s = 0
    node = direct(2, max_age="1h", wall_clock=lambda: time.time() + ahead_s)
    keys = store(node, "block", 8, LARGE)
    break_drives(node, folders[:1])
    ahead_s = 3601
    assert not node.contains(keys).any()
    assert not node.erase(on_absent=None)
    mend(node, folders[0])
    node.wait_until(lambda: not node.flash.erasure_unfinished)
    assert not any(traces(folders, keys))


def test_an_erasure_that_met_an_error_is_repeated(direct, folders, monkeypatch):
    monkeypatch.setattr(tier, "ERASE_AGAIN_S", 0.02)
    node = direct()
    keys = store(node, "block", 4, 512)  # they share a page, which a wipe must read
    node.delete(keys[:2])
    set_fault(folders[0], read="EIO")
    assert not node.erase()
    set_fault(folders[0])
    node.wait_until(lambda: not node.flash.erasure_unfinished)
    assert traces(folders, keys) == [False, False, True, True]


def test_a_drive_stays_out_while_a_write_to_it_may_yet_land(direct, monkeypatch):
    node, began, may_land = direct(), threading.Event(), threading.Event()
    (drive,), transfer = node.drives, node.drives[0].files.transfer

    def hang_once(operation, *request):
        if operation == aio.WRITE and not began.is_set():
            began.set()
            may_land.wait(60)
        return transfer(operation, *request)

    monkeypatch.setattr(drive.files, "transfer", hang_once)
    node.put(keys := named("block", 4), blocks(keys, LARGE))
    node.wait_until(began.is_set)
    drive.fail("it hangs")
    node.wait(20 * retry.FIRST_PAUSE_S)
    assert drive.fault
    may_land.set()
    node.wait_until(node.flush)
    node.crash()
    assert all(hits(node, keys, LARGE))


def test_an_empty_mount_point_is_not_taken_for_the_drive(direct, folders, caplog):
    node = direct()
    caplog.set_level("INFO")
    shutil.rmtree(folders[0])
    folders[0].mkdir()
    assert not node.flush()
    node.wait_until(lambda: "its folder is empty" in caplog.text)
    assert states(node) == ["failed"] and not any(folders[0].iterdir())


def test_drives_that_were_all_broken_at_the_start_keep_modes_and_deletes(direct, folders):
    node = direct(2)
    keys = store(node, "block", 8, LARGE)
    node.run(node.store.set_mode("other", Mode.OFF))
    node.stop()
    for folder in folders[:2]:
        set_fault(folder, sync="EIO")
    node.start()
    node.delete(keys)
    node.wait_until(lambda: not node.flash._keeper._deleted_keys)
    mend(node, folders[0])
    node.wait_until(lambda: [each.mode for each in node.store.stats().models] == [Mode.OFF])
    new = store(node, "new", 4, LARGE)
    node.stop()
    set_fault(folders[1])
    node.start()
    assert not any(hits(node, keys, LARGE)) and all(hits(node, new, LARGE))


@pytest.mark.parametrize(
    ("call", "code"), [("read", "EAGAIN"), ("write", "ENOMEM"), ("sync", "EMFILE")]
)
def test_a_limit_of_the_host_costs_no_drive_and_no_block(direct, folders, caplog, call, code):
    node = direct()
    old = store(node, "old", 8, LARGE)
    node.restart()
    set_fault(folders[0], **{call: code})
    node.put(new := named("new", 8), blocks(new, LARGE))
    limit = shortage.BY_ERRNO[getattr(errno, code)]
    node.wait_until(
        lambda: node.get(old, 0.05) and node.flush(0.05) is not None and limit in caplog.text
    )
    set_fault(folders[0])
    assert node.flush() and all(hits(node, old + new, LARGE))
    assert node.per_drive("errors") == node.per_drive("failures") == [0]
    assert caplog.messages == [limit]


def test_without_an_aio_context_blocks_move_one_by_one(direct, monkeypatch, caplog):
    def no_context():
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    node, sizes = direct(2), [LARGE, 512, 1000] * 8
    with monkeypatch.context() as patch:
        patch.setattr(aio, "queue", Pool(no_context, 8).lease)
        keys = store(node, "block", len(sizes), sizes)
        assert all(node.states.on_flash(slots := node.index.find(keys.digests)))
        node.states.leave_ram(slots)
        assert all(hits(node, keys, sizes))
    assert node.per_drive("errors") == [0, 0]
    assert caplog.messages == [shortage.BY_ERRNO[errno.EAGAIN]]


def test_a_host_with_no_threads_left_is_named_and_costs_no_drive(direct, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    node = direct(2)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        store(node, "block", 32, 256 * KIB)
        with pytest.raises(SetupError, match="ulimit -u"):
            shortage.started_threads(1, "test")
        with pytest.raises(OSError, match="ulimit -u"):
            node.call(lambda: IoThreads().run(print))
    assert node.per_drive("failures") == [0, 0]


def test_a_start_with_too_few_descriptors_names_the_limit():
    command = "prlimit", "--nofile=20", *LocalNode.command, "--listen=127.0.0.1:0"
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2
    assert ended.stderr == f"kvstore-server: {shortage.BY_ERRNO[errno.EMFILE]}\n"


def test_a_side_file_that_hangs_takes_no_thread_that_others_need(direct, folders):
    node = direct(2, "4MiB")
    node.call(lambda: asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1)))
    os.mkfifo(pipe := folders[0] / "kvstore.state.new")  # opening it waits for a reader

    async def set_mode():
        return asyncio.create_task(node.store.set_mode("model", Mode.OFF))

    setting = node.run(set_mode())
    try:
        node.wait_until((folders[1] / "kvstore.state").exists)
        assert node.run(asyncio.wait_for(asyncio.to_thread(lambda: True), 20))
    finally:
        pipe.read_bytes()
        pipe.unlink()
    node.wait_until(setting.done)
