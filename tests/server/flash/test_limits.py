"""A drive's size, the write-behind bound and the write budget hold, whatever is written."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvstore_server.flash import reclaimer
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store
from tests.server.flash.faulty import set_fault

pytestmark = pytest.mark.long


def bytes_on_disk(folder):
    """What the files take or seem to take, whichever is more."""
    while (stats := _stats(folder)) != _stats(folder):  # the border between them was moving
        pass
    return sum(stats)


def _stats(folder):
    stats = map(os.stat, [folder, *folder.iterdir()])
    return [max(stat.st_size, 512 * stat.st_blocks) for stat in stats]


def written_bytes(node):
    return sum(node.per_drive("written_bytes"))


def cut_power_after(node, monkeypatch, method, calls):
    """Lets this many writes and syncs through, from when the drive's method is first called."""
    original = getattr(node.drives[0], method)

    def arm(*arguments):
        node.power.calls_left = calls
        monkeypatch.setattr(node.drives[0], method, original)
        original(*arguments)

    monkeypatch.setattr(node.drives[0], method, arm)


def test_sizes_hold_when_several_clients_write_ten_times_over(start_node, connect, drives, folders):
    node = start_node("--ram=4MiB", *drives(2, "4MiB"))
    peaks, done = [0, 0], threading.Event()

    def watch():
        while not done.wait(0.002):
            peaks[:] = map(max, peaks, map(bytes_on_disk, folders[:2]))

    def write(name):
        # The writers outrun these small drives, so each put waits its turn for room.
        client, chance = connect(node, timeout=20), np.random.default_rng(name)
        for batch in range(14):
            size = chance.choice([512, 3000, 40_000, 250_000])
            keys = named(f"{name}-{batch}", MIB // size)
            assert client.put(keys, blocks(keys, int(size))).all()
            hits(client, keys[::7], int(size))

    with ThreadPoolExecutor() as threads:
        watching = threads.submit(watch)
        try:
            list(threads.map(write, range(3)))
            node.kill()
            node.start()
            list(threads.map(write, range(3, 6)))
        finally:
            done.set()
    watching.result()
    assert 3.9 * MIB < min(peaks) <= max(peaks) <= 4 * MIB
    client = connect(node)
    assert client.flush()
    assert client.stats()[node.address]["flash_used_bytes"] > 4 * MIB


def test_the_mix_of_sizes_may_shift(served, folders):
    node = served(2, "8MiB", max_blocks=30_000)
    for turn, size in enumerate([MIB, 1, 512, 300_000, 17, 2 * MIB, 4097, 32 * KIB, 512, MIB]):
        count = min(max(2 * MIB // size, 1), 5000)
        for batch in range(10):
            keys = store(node, f"{turn}-{batch}", count, size)
        held = hits(node, keys, size)
        assert sum(held) > 0.5 * count
        assert max(map(bytes_on_disk, folders[:2])) <= 8 * MIB
    node.crash()
    assert hits(node, keys, size) == held


@pytest.mark.parametrize(("size", "share", "cost"), [(256 * KIB, 0.9, 1.05), (512, 0.8, 1.6)])
def test_a_full_drive_is_well_used_and_little_is_rewritten(served, size, share, cost):
    node, count = served(1, "16MiB", ram="2MiB"), 2 * MIB // size
    for batch in range(24):
        store(node, batch, count, size)
    assert node.per_drive("used_bytes")[0] > share * 16 * MIB
    assert written_bytes(node) < cost * 48 * MIB


def test_a_drive_full_of_records_evicts_for_more(served, folders):
    node = served(1, "1MiB", ram="1MiB")
    for batch in range(10):
        keys = store(node, batch, 2000, 1)
    node.crash()
    assert 5000 < node.figures()["blocks"] < 7000
    assert sum(hits(node, keys, 1)) > 1000
    assert bytes_on_disk(folders[0]) <= MIB


def crowd_the_index(node):
    """Leaves an index that takes a third of the drive, with a few records at its far end."""
    tiny = store(node, "tiny", 16_000, 16)
    node.delete(tiny[:-100])
    assert node.pin(tiny[-100:], 600).all()
    assert node.flush()
    return tiny[-100:]


def test_large_blocks_get_back_the_room_that_tiny_ones_took(served, folders):
    node = served(1, "4MiB", ram="1MiB")
    kept = crowd_the_index(node)
    store(node, "large", 300, 32 * KIB)
    assert node.per_drive("used_bytes")[0] > 0.9 * 4 * MIB
    assert bytes_on_disk(folders[0]) <= 4 * MIB
    node.crash()
    assert all(hits(node, kept, 16))


@pytest.mark.parametrize("calls", range(8))
def test_a_power_cut_while_the_index_shrinks_loses_no_block(direct, monkeypatch, calls):
    node = direct(1, "4MiB", ram="1MiB")
    kept = crowd_the_index(node)
    cut_power_after(node, monkeypatch, "supersede", calls)
    large = named("large", 120)
    node.put(large, blocks(large, 32 * KIB))
    assert not node.flush()
    node.crash()
    assert all(hits(node, kept, 16))
    node.delete(kept)  # a block may have had two records
    node.restart()
    assert not node.contains(kept).any()


def test_random_sizes_and_reads_keep_rewriting_bounded(served):
    node, chance = served(1, "16MiB"), np.random.default_rng(0)
    stored = []
    for batch in range(80):
        sizes = chance.integers(32 * KIB, 400 * KIB, 5)
        stored.append((store(node, batch, len(sizes), sizes), sizes))
        hits(node, *stored[chance.integers(max(batch - 15, 0), batch + 1)])
    assert written_bytes(node) < 1.2 * sum(sizes.sum() for _, sizes in stored)
    assert node.per_drive("used_bytes")[0] > 0.8 * 16 * MIB


def scatter(node):
    """Leaves a drive with one block in 16, and no hole as large as 8 KiB."""
    keys = store(node, "small", 6000, 512)
    kept = np.arange(len(keys)) % 16 == 0
    node.delete(keys[~kept])
    assert node.flush()
    return keys[kept]


def test_blocks_that_are_in_the_way_are_moved(served):
    node = served(1, "4MiB", ram="1MiB")
    kept = scatter(node)
    node.restart()
    large = store(node, "large", 60, 40_000)
    assert node.figures()["evicted_blocks"] == 0
    node.crash()
    assert all(hits(node, kept, 512))
    assert all(hits(node, large, 40_000))


@pytest.mark.parametrize("calls", range(14))
def test_a_power_cut_while_blocks_move_loses_none(direct, monkeypatch, calls):
    node = direct(1, "4MiB", ram="1MiB")
    kept = scatter(node)
    cut_power_after(node, monkeypatch, "release_spare", calls)
    large = named("large", 60)
    node.put(large, blocks(large, 40_000))
    assert not node.flush()
    node.crash()
    assert all(hits(node, kept, 512))
    hits(node, large, 40_000)


def test_making_room_on_a_drive_never_waits_for_the_ram_that_queued_blocks_hold(
    direct, monkeypatch
):
    # Blocks are moved through RAM, which only the write that is waiting for the move can free.
    monkeypatch.setattr(reclaimer, "_LOAD_TIMEOUT_S", 3600)  # so that only a true cure passes
    node = direct(1, "4MiB", ram="1MiB")
    scatter(node)
    node.restart()
    large, small = named("large", 1), named("next", 1)
    assert node.put(large, blocks(large, MIB)).all()
    assert node.put(small, blocks(small, 512)).all()
    assert node.flush()
    node.crash()
    assert all(hits(node, large, MIB))


def test_scattered_old_blocks_leave_before_new_large_ones(served):
    node = served(1, "4MiB", ram="1MiB")
    old = store(node, "small", 6000, 512)
    node.delete(old[::4])
    large = [store(node, n, 1, 200_000) for n in range(12)]
    node.crash()
    assert sum(hits(node, keys, 200_000)[0] for keys in large) >= 10


def test_the_index_grows_past_pinned_blocks(served):
    node = served(1, "4MiB")
    large = store(node, "large", 120, 32 * KIB)
    assert node.pin(large[-20:], 600).all()
    node.delete(large[:-20])
    small = store(node, "small", 4000, 100)
    node.crash()
    assert all(hits(node, small, 100))
    assert all(hits(node, large[-20:], 32 * KIB))


def test_puts_wait_for_a_slow_drive_and_are_refused_at_their_deadline(direct, folders):
    node = direct()
    set_fault(folders[0], write="hang")
    keys = named("block", 16)
    stored = [node.put(keys[[n]], blocks(keys[[n]], 256 * KIB), 0.02)[0] for n in range(16)]
    assert stored == [True] * 8 + [False] * 8
    assert node.states.queued_bytes == 2 * MIB  # half the RAM
    assert not node.flush(timeout=0.05)
    set_fault(folders[0])
    assert node.put(keys, blocks(keys, 256 * KIB)).all()
    assert node.flush()


def test_a_block_too_large_for_any_drive_stays_in_ram(served):
    node = served(1, "1MiB")
    small, large = store(node, "small", 4, 64 * KIB), named("large", 1)
    assert node.put(large, blocks(large, MIB)).all()
    assert not node.flush()
    assert all(hits(node, large, MIB))
    node.crash()
    assert all(hits(node, small, 64 * KIB))


@pytest.mark.parametrize("size", [512, 64 * KIB])
def test_the_write_budget_holds_across_restarts_until_the_next_day(direct, size):
    now = 1e9
    node, written = direct(wall_clock=lambda: now, drive_write_budget="2MiB"), 0
    for batch in range(8):
        node.restart()
        keys = named(batch, 512 * KIB // size)
        assert node.put(keys, blocks(keys, size)).all()
        assert node.flush() == (batch < 3)
        assert all(hits(node, keys, size))
        written += written_bytes(node)
    assert 1.7 * MIB < written <= 2 * MIB
    now += 86_400
    assert node.flush()
    node.crash()
    assert all(hits(node, keys, size))
