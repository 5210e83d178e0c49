"""Each drive has its own writer, so what holds one up costs the others nothing."""

import asyncio
import threading

import numpy as np
import pytest

from kvstore_server.flash.device import drive
from kvstore_server.index import OFFSET_BITS
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store
from tests.server.flash.test_throughput import fix_rate

LARGE = 64 * KIB


def drives_of(node, keys):
    """The number of each block's drive, or a negative one."""
    return node.index.flash[node.index.find(keys.digests)] >> OFFSET_BITS


def alike(node, monkeypatch):
    for each in node.drives:
        fix_rate(monkeypatch, each, 1e9)
    return node


def full(node, size=LARGE):
    for turn in range(5):
        store(node, f"old{turn}", sum(node.per_drive("size_bytes")) // 4 // size, size)
    return node


@pytest.mark.parametrize("state", [lambda node: node, full], ids=["empty", "full"])
def test_consecutive_blocks_rotate_over_equal_drives(direct, monkeypatch, state):
    node = state(alike(direct(4, "8MiB", ram="32MiB", eviction="lru"), monkeypatch))
    for prompt in range(4):
        places = drives_of(node, store(node, prompt, 26, LARGE))
        assert set(places[:12]) == set(places[-12:]) == {0, 1, 2, 3}
        assert np.bincount(places).min() >= 5


def test_a_full_drive_whose_commit_lasts_holds_up_no_other(direct, monkeypatch):
    monkeypatch.setattr(drive, "STALLED_S", 60)
    node = full(alike(direct(4, "8MiB", ram="64MiB", eviction="lru"), monkeypatch))
    go_on = threading.Event()
    monkeypatch.setattr(node.drives[0].files, "sync", lambda _: go_on.wait(60))
    keys = named("new", 240)
    try:
        assert node.put(keys, blocks(keys, LARGE)).all()
        node.wait_until(lambda: node.states.queued_bytes < 8 * MIB, seconds=5)  # no pile is left
        assert node.drives[0].committing and node.drives[0].responsive
    finally:
        go_on.set()
    assert node.flush()
    node.restart()
    assert all(hits(node, keys, LARGE))


def test_a_drive_that_compacts_holds_up_no_other(direct, monkeypatch):
    node = alike(direct(2, "8MiB", ram="64MiB"), monkeypatch)
    reclaimer, go_on = node.flash._flusher._reclaimer, asyncio.Event()
    fit_index = reclaimer.fit_index

    async def compact_first(each, count):
        if each is node.drives[0] and not go_on.is_set():
            await reclaimer._exclusively(each, go_on.wait)
        await fit_index(each, count)

    monkeypatch.setattr(reclaimer, "fit_index", compact_first)
    keys = named("new", 112)
    assert node.put(keys, blocks(keys, LARGE)).all()
    node.wait_until(lambda: node.states.queued_bytes <= 4 * MIB, seconds=5)
    assert node.drives[0].compacting
    node.call(go_on.set)
    assert node.flush()
    node.restart()
    assert all(hits(node, keys, LARGE))


def test_blocks_that_wait_for_room_on_a_drive_that_stalls_go_to_the_others(direct, monkeypatch):
    monkeypatch.setattr(drive, "STALLED_S", 0.1)
    node = full(alike(direct(2, "4MiB", ram="16MiB", eviction="lru"), monkeypatch))
    go_on = threading.Event()
    monkeypatch.setattr(node.drives[0].files, "sync", lambda _: go_on.wait(60))
    keys = named("new", 24)
    try:
        assert node.put(keys, blocks(keys, LARGE)).all()
        node.wait_until(lambda: not node.states.queued_bytes, seconds=5)
        assert node.per_drive("state") == ["stalled", "ok"]
        assert (drives_of(node, keys) >= 0).all()
    finally:
        go_on.set()


@pytest.mark.parametrize("seed", range(4))
def test_unequal_drives_take_any_sizes_and_evict_nothing_while_there_is_room(
    direct, folders, monkeypatch, seed
):
    chance, node = np.random.default_rng(seed), direct(0, ram="32MiB")
    sizes = [1, *chance.integers(2, 12, 3).tolist()]
    node.restart(drive=[f"{f}:{size}MiB" for f, size in zip(folders, sizes, strict=True)])
    alike(node, monkeypatch)
    stored, left_bytes = [], sum(sizes) * MIB * 0.6
    while True:
        lengths = chance.integers(1, chance.choice([3000, 100_000, 400_000]), 12)
        if (left_bytes := left_bytes - lengths.sum()) < 0:
            break
        stored.append((keys := named(len(stored), len(lengths)), lengths))
        assert node.put(keys, blocks(keys, lengths)).all()
    assert node.flush()
    assert not any(each.backlog_bytes for each in node.drives)
    node.crash()
    assert all(all(hits(node, *each)) for each in stored)
