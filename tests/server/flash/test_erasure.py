"""After `erase`, the files hold nothing of a dead block, and the live ones are whole."""

import asyncio
import time
from time import monotonic

import numpy as np
import pytest

from kvstore_server.flash.format import layout
from tests.blocks import eventually
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store, traces
from tests.server.flash.faulty import set_fault
from tests.server.flash.test_format import patch
from tests.server.flash.test_limits import scatter, written_bytes
from tests.server.flash.test_restart import flags

MIXED = np.array([40, 511, 512, 3000, 4096, 20_000, 32 * KIB, 40_000, 100_001] * 8)
DEAD = np.arange(len(MIXED)) % 2 == 0


def drop(node, keys):
    """Removes blocks as a clear does, which cannot name the keys on an absent drive."""
    slots = node.index.find(keys.digests)
    node.states.remove(slots[slots != 0])


def half_dead(node):
    keys = store(node, "block", len(MIXED), MIXED)
    drop(node, keys[DEAD])
    return keys


def assert_erased(node, folders, keys):
    assert traces(folders, keys) == (~DEAD).tolist()
    assert hits(node, keys, MIXED) == (~DEAD).tolist()


def wait_for_erasure(node):
    deadline = monotonic() + 20
    while any(drive.files.erasure_is_due() for drive in node.drives):
        assert monotonic() < deadline
        node.wait(0.01)


def test_dead_blocks_leave_the_pages_that_they_share(direct, folders):
    node = direct(2, "4MiB")
    keys = half_dead(node)
    assert all(traces(folders, keys))
    assert node.erase()
    node.crash()
    assert_erased(node, folders, keys)


def test_what_an_earlier_run_left_behind_goes_too(direct, folders):
    node = direct(2, "4MiB")
    keys = half_dead(node)
    node.restart()
    assert all(traces(folders, keys))
    assert node.erase()
    assert_erased(node, folders, keys)


def test_evicted_and_moved_blocks_leave_nothing(direct, folders):
    node = direct(1, "4MiB", ram="1MiB")
    assert node.erase()
    kept = scatter(node)
    before = node.index.flash[node.index.find(kept.digests)]
    large = store(node, "large", 60, 40_000)
    assert (before != node.index.flash[node.index.find(kept.digests)]).any()
    large += store(node, "more", 60, 40_000)
    assert node.states.evicted_blocks
    drop(node, kept + large)
    assert node.erase()
    assert node.drives[0].block_count == 0, "a record's number has leaked"
    for name in layout.DATA, layout.INDEX:
        assert not (folders[0] / name).read_bytes()[layout.HEADER_BYTES :].strip(b"\0")


def test_a_large_block_takes_no_bytes_of_an_earlier_one_along(direct, folders):
    node = direct(1, "4MiB", ram="1MiB")
    old = store(node, "old", 16, 64 * KIB)
    drop(node, old)
    assert node.erase()
    store(node, "new", 16, 32 * KIB + 1)
    assert not any(traces(folders, old))


def test_a_torn_record_goes(direct, folders):
    node, old = direct(1, "4MiB"), named("old", 2)
    keys = store(node, "block", 1, 40_000)
    node.stop()
    patch(folders[0] / layout.INDEX, layout.record_position(7) + 8, old[1])
    node.start()
    assert node.erase()
    assert not any(traces(folders, old))
    assert all(hits(node, keys, 40_000))


def test_the_first_erasure_after_a_start_reads_no_live_block(direct):
    node = direct(1, "4MiB")
    store(node, "block", 32, 40_000)  # each ends in the middle of a page
    node.restart()
    assert node.erase()
    stats = node.drives[0].stats()
    assert stats.read_bytes <= 2 * MIB - stats.used_bytes  # the rest of the chunks that they touch


def test_a_write_in_flight_is_waited_for_and_the_work_outlasts_the_deadline(direct, folders):
    node, keys = direct(1, "4MiB"), named("block", len(MIXED))
    node.put(keys, blocks(keys, MIXED))
    set_fault(folders[0], write="hang")
    assert not node.flush(timeout=0.05)
    drop(node, keys[DEAD])
    assert not node.erase(timeout=0.1)
    set_fault(folders[0])
    node.wait(0.05)
    wait_for_erasure(node)
    assert_erased(node, folders, keys)


def test_new_blocks_may_take_the_space_that_is_being_wiped(direct, folders):
    node, new = direct(1, "12MiB", ram="32MiB"), named("new", 40)
    drop(node, old := store(node, "old", 44, 256 * KIB))
    set_fault(folders[0], read="hang")
    while not node.drives[0].fence.wiping.locked():
        assert not node.erase(timeout=0.05)
    assert node.put(new, blocks(new, 250_000)).all()
    node.flush(timeout=0.1)
    set_fault(folders[0])
    assert node.erase()
    node.restart()
    assert all(hits(node, new, 250_000))
    assert not any(traces(folders, old))


def test_a_reader_of_a_dead_block_holds_nothing_up(direct, folders):
    node = direct(1, "4MiB")
    keys = store(node, "block", 2, 64 * KIB)
    with node.states.hold(node.index.find(keys.digests)):
        drop(node, keys)
        assert node.erase()
        assert not any(traces(folders, keys))
    assert node.flush()
    assert node.per_drive("used_bytes")[0] == 0


def test_only_what_has_become_stale_is_touched(direct):
    node = direct(1, "64MiB")
    keys = store(node, "block", 64, 256 * KIB)
    drop(node, keys[1:48])
    assert node.erase()
    for dead, most_read, most_written in (keys[:0], 0, 0), (keys[:1], MIB, 272 * KIB):
        read, written = node.per_drive("read_bytes")[0], written_bytes(node)
        drop(node, dead)
        assert node.erase()
        assert node.per_drive("read_bytes")[0] - read <= most_read
        assert written_bytes(node) - written <= most_written
    node.restart()
    assert node.erase()
    assert written_bytes(node) == 0


@pytest.mark.parametrize("calls", range(0, 24, 2))
def test_a_power_cut_harms_no_live_block_and_the_erasure_resumes(direct, folders, calls):
    node = direct(1, "4MiB")
    keys = half_dead(node)
    assert node.flush()
    node.power.calls_left = calls
    node.erase()
    node.crash()
    if calls >= 2:  # the promise was written and synced
        wait_for_erasure(node)
        assert traces(folders, keys) == (~DEAD).tolist()
    assert hits(node, keys, MIXED) == (~DEAD).tolist()


def test_an_absent_drive_is_emptied_and_erased_when_it_returns(direct, folders):
    node = direct(2, "4MiB")
    keys = store(node, "block", len(MIXED), MIXED)
    node.restart(drive=flags(folders[:1], "4MiB"))
    kept = node.contains(keys) & ~DEAD
    node.delete(keys[DEAD])  # which lists their keys in the roster
    assert node.flush()
    assert node.erase()
    assert traces(folders[:1], keys) == kept.tolist()
    node.crash(drive=flags(folders[:2], "4MiB"))
    node.crash()
    wait_for_erasure(node)
    assert traces(folders, keys) == hits(node, keys, MIXED) == kept.tolist()


def test_an_absent_drive_may_keep_its_blocks(direct, folders):
    node = direct(2, "4MiB")
    keys = store(node, "block", len(MIXED), MIXED)
    node.restart(drive=flags(folders[:1], "4MiB"))
    assert node.erase(on_absent=None)
    node.restart(drive=flags(folders[:2], "4MiB"))
    assert all(hits(node, keys, MIXED))


def test_a_failed_drive_is_reported_and_erased_when_it_returns(direct, folders):
    node = direct(2, "4MiB")
    keys = half_dead(node)
    set_fault(folders[1], sync="EIO")
    assert not node.erase()
    set_fault(folders[1])
    node.restart()
    wait_for_erasure(node)
    assert not any(traces(folders[1:], keys))
    assert hits(node, keys, MIXED) == (~DEAD).tolist()  # they were still in RAM


@pytest.mark.parametrize("call", ["read", "write"])
def test_an_error_is_reported_and_the_next_erasure_makes_it_good(direct, folders, call):
    node = direct(1, "4MiB")
    keys = half_dead(node)
    files, failing = node.drives[0].files, int(call == "write")
    transfer = files.transfer
    files.transfer = lambda operation, *runs: (
        np.full(len(runs[0]), -5) if operation == failing else transfer(operation, *runs)
    )
    assert not node.erase()
    files.transfer = transfer
    assert node.erase()
    node.crash()
    assert_erased(node, folders, keys)


@pytest.mark.parametrize("seed", range(2))
def test_erasing_among_puts_moves_and_evictions(direct, folders, seed):
    node, chance = direct(2, "2MiB", ram="1MiB"), np.random.default_rng(seed)
    stored = []

    async def churn():
        for turn in range(150):
            sizes = chance.choice([40, 700, 5000, 40_000] if turn % 50 < 25 else [40, 700], 24)
            await node.write(keys := named(turn, len(sizes)), blocks(keys, sizes))
            stored.append((keys, sizes))
            drop(node, stored[chance.integers(len(stored))][0][::2])
            await asyncio.sleep(0)

    async def erase_meanwhile():
        churning, erased = asyncio.create_task(churn()), []
        while not churning.done():
            dead = [keys[~node.contains(keys)] for keys, _ in stored[-20:]]
            assert await node.flash.erase(monotonic() + 20)
            erased.append(dead)
            if dead and len(erased) % 4 == 0:
                assert not any(traces(folders, sum(dead[1:], dead[0])))
        churning.result()

    node.run(erase_meanwhile())
    node.restart()
    assert node.index.count > 100
    for keys, sizes in stored:
        assert node.contains(keys).tolist() == hits(node, keys, sizes)


def test_the_writer_and_the_birth_outlast_moves_and_restarts(direct, monkeypatch):
    node = direct(1, "4MiB", ram="1MiB")
    add, born = node.index.add, int(time.time()) - 5000
    with monkeypatch.context() as patched:
        patched.setattr(node.index, "add", lambda *a, **_: add(*a[:4], 0xFEEDBEEF, born))
        kept = scatter(node)
    store(node, "large", 60, 40_000)
    node.crash()
    slots = node.index.find(kept.digests)
    assert set(node.index.writers(slots)) == {0xFEEDBEEF}
    assert set(node.index.births(slots)) == {born}


def test_a_running_node_erases_expired_blocks_that_no_call_meets(served, folders):
    node = served(1, "1MiB", max_age="3s")
    keys = store(node, "block", 4, 40_000)
    assert all(traces(folders, keys))
    eventually(lambda: not any(traces(folders, keys)), seconds=6)
    assert not any(hits(node, keys, 40_000))


def test_a_birth_in_the_future_counts_as_long_ago(direct, folders):
    node = direct(1, "1MiB")
    keys = store(node, "block", 1, 512)
    node.stop()
    patch(folders[0] / layout.INDEX, layout.record_position(0) + 7, b"\x30")
    node.start()
    assert node.index.births(node.index.find(keys.digests)) == 0
