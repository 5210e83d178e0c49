"""Striping, promotion, prefetch, and what a read costs the drives."""

import asyncio
import contextlib
import errno
import math
import threading
from functools import partial

import numpy as np
import pytest

from kvstore_server.flash import probation
from kvstore_server.flash.device import retry
from kvstore_server.flash.recovery import Recovery
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store
from tests.server.flash.test_throughput import fix_rate


def read_bytes(node):
    return sum(node.per_drive("read_bytes"))


@pytest.mark.parametrize(("count", "size"), [(16, 256 * KIB), (4096, 512)])
def test_a_prompt_is_spread_evenly(served, count, size):
    node = served(4)
    store(node, "block", count, size)
    assert node.per_drive("used_bytes") == [count * size // 4] * 4


def test_single_puts_rotate_too(served):
    node = served(4)
    for n in range(8):
        store(node, n, 1, 64 * KIB)
    assert node.per_drive("used_bytes") == [2 * 64 * KIB] * 4


def test_a_get_may_be_larger_than_ram(start_node, connect, drives, lane):
    node = start_node("--ram=8MiB", *drives(2))
    client, sizes = connect(node, lane=lane), [MIB, 512, 100_000, 3] * 30
    keys = store(client, "block", len(sizes), sizes)
    out = [bytearray(size) for size in sizes]
    assert client.get_into(keys, out).all()
    assert out == blocks(keys, sizes)
    assert client.stats()[node.address]["flash_hits"] > len(keys) // 2


def test_a_flash_hit_is_promoted(served):
    node = served(2)
    keys = store(node, "block", 8, 64 * KIB)
    node.restart()
    for _ in range(3):
        assert all(hits(node, keys, 64 * KIB))
    assert ((seen := node.figures())["flash_hits"], seen["ram_hits"]) == (8, 16)
    assert read_bytes(node) == 8 * 64 * KIB


def test_a_prefetch_brings_blocks_into_ram(direct):
    node = direct(2)
    keys = store(node, "block", 8, 64 * KIB)
    node.restart()
    held = node.call(node.store.lookups.prefetch, (keys + named("absent", 1)).digests)
    assert held.tolist() == [True] * 8 + [False]
    while node.index.holds.any():
        node.wait(0.01)
    assert all(hits(node, keys, 64 * KIB))
    assert ((seen := node.store.stats()).flash_hits, seen.ram_hits) == (0, 8)


@pytest.mark.parametrize("size", [4096, 64 * KIB])
def test_concurrent_readers_share_one_read(direct, size):
    node = direct(2)
    keys = store(node, "block", 16, size)
    node.restart()

    async def together():
        return await asyncio.gather(*(node.read(keys[n:] + keys) for n in range(8)))

    assert node.run(together()) == [blocks(keys[n:] + keys, size) for n in range(8)]
    assert read_bytes(node) == 16 * size


def test_a_reader_that_gives_up_does_not_fail_one_that_shares_its_read(direct):
    node = direct()
    keys = store(node, "block", 16, 64 * KIB)
    node.restart(drive_limit="5MB/s")

    async def together():
        return await asyncio.gather(node.read(keys, timeout=0.01), node.read(keys))

    hasty, patient = node.run(together())
    assert None in hasty
    assert patient == blocks(keys, 64 * KIB)


def test_a_block_deleted_during_its_read_keeps_its_place_until_then(direct):
    node = direct(1, "1MiB")
    keys = store(node, "old", 8, 64 * KIB)
    node.restart(drive_limit="2MB/s")

    async def begin():
        task = asyncio.create_task(node.read(keys))
        await asyncio.sleep(0)
        return [task]

    [reading] = node.run(begin())
    node.delete(keys)
    store(node, "new", 8, 64 * KIB)
    assert node.run(asyncio.wait_for(reading, 20)) == blocks(keys, 64 * KIB)
    assert not node.contains(keys).any()


def test_small_blocks_are_packed_and_read_by_the_sector(direct):
    node = direct()
    keys = store(node, "block", 4096, 512)
    assert node.per_drive("written_bytes")[0] < 1.25 * 4096 * 512
    node.restart()
    assert all(hits(node, keys[np.random.default_rng(0).permutation(256) * 16], 512))
    assert read_bytes(node) == 256 * node.drives[0].files.sector_bytes


@pytest.mark.parametrize("sector_bytes", [None, 4096])
@pytest.mark.parametrize("size", [100, 512])
def test_neighbours_are_read_in_one_request(direct, monkeypatch, size, sector_bytes):
    node = direct()
    keys = store(node, "block", 200, size)
    node.restart(ram="64MiB")
    files, requests = node.drives[0].files, []
    files.sector_bytes, transfer = sector_bytes or files.sector_bytes, files.transfer

    def counted(operation, addresses, lengths, offsets):
        assert not ((addresses | lengths | offsets) % files.sector_bytes).any()
        requests.extend(offsets)
        return transfer(operation, addresses, lengths, offsets)

    monkeypatch.setattr(files, "transfer", counted)
    assert all(hits(node, keys[::-1], size))
    assert len(requests) == 1


def test_a_long_read_with_no_time_to_spare_does_not_make_a_short_one_miss(direct):
    node = direct(1, "64MiB", ram="64MiB")
    long, short = store(node, "long", 30, MIB), store(node, "short", 1, 64 * KIB)
    node.restart(drive_limit="1MB/s")

    async def cut_blocks():
        with (
            node.store.get(long.digests, timeout_s=40) as first,
            node.store.get(short.digests, timeout_s=20) as second,
        ):
            return first.cut, second.cut

    assert node.run(cut_blocks()) == (0, 0)
    node.power.cut()


def test_reads_go_ahead_of_waiting_writes(direct):
    node = direct(ram="16MiB")
    old = store(node, "old", 1, 64 * KIB)
    node.restart(drive_limit="2MB/s")
    new = named("new", 12)
    node.put(new, blocks(new, 128 * KIB))
    while node.drives[0].writes < 3:
        node.wait(0.001)
    written = node.per_drive("written_bytes")[0]
    assert all(hits(node, old, 64 * KIB))
    assert node.per_drive("written_bytes")[0] - written < 3 * 256 * KIB


def test_the_reclaimer_does_not_wait_behind_loads_that_wait_for_ram(direct, monkeypatch):
    node = direct()
    wanted, moving = store(node, "wanted", 32, 64 * KIB), store(node, "moving", 1, 64 * KIB)
    node.restart()
    monkeypatch.setattr(node.store._allocator, "reserve", lambda *_: asyncio.Future())
    with node.call(lambda: node.store.get(wanted.digests, timeout_s=60)):
        node.call(node.flash.loader.load_if_room, node.index.find(moving.digests), math.inf)
        node.wait_until(lambda: in_ram(node, moving).all(), seconds=20)


def in_ram(node, keys):
    return node.states.in_ram(node.index.find(keys.digests))


@pytest.mark.parametrize("match_first", [False, True])
def test_a_long_run_of_cold_reads_streams_past_what_is_in_ram(direct, match_first):
    node = direct(eviction="lru")
    hot, cold = store(node, "hot", 32, 64 * KIB), store(node, "cold", 160, 64 * KIB)
    node.restart()
    for keys in hot, hot, *(cold[n : n + 8] for n in range(0, len(cold), 8)):
        if match_first:
            node.call(node.store.lookups.match, keys.digests)
        assert all(hits(node, keys, 64 * KIB))
    assert in_ram(node, hot).all()


def test_many_slow_readers_of_cold_blocks_leave_ram_as_it_was(direct):
    node = direct(2, "32MiB", ram="16MiB", eviction="lru")
    hot = store(node, "hot", 16, 64 * KIB)
    prompts = [store(node, f"cold {n}", 64, 64 * KIB) for n in range(6)]
    node.restart()
    assert all(hits(node, hot, 64 * KIB) + hits(node, hot, 64 * KIB))
    node.flash.loader._load_bytes = 256 * KIB  # a real node's loads are a tiny share of its RAM

    async def read_slowly(keys):
        count = 0
        with node.store.get(keys.digests, timeout_s=20) as get:
            while count < len(keys):
                count += len((part := await get.next_part()).slots)
                assert part.bytes
                await asyncio.sleep(0.05)

    async def together():
        await asyncio.gather(*map(read_slowly, prompts))

    node.run(together())
    assert in_ram(node, hot).all()
    assert node.flash.loader.read_ahead.bytes == node.flash.loader.read_ahead.readers == 0


@contextlib.contextmanager
def two_stalled_readers(node):
    """Gives three cold prompts. Gets of the first two have spent the budget, and then stalled."""
    prompts = [store(node, f"cold {n}", 96, 64 * KIB) for n in range(3)]
    node.restart()
    loader = node.flash.loader
    with contextlib.ExitStack() as gets:
        for keys in prompts[:2]:
            gets.enter_context(node.call(partial(node.store.get, keys.digests, timeout_s=60)))
        node.wait_until(lambda: not any(queue.running for queue in loader._queues.values()))
        assert loader.queued_reads  # they are held back
        try:
            yield prompts
        finally:
            node.call(gets.close)


def test_stalled_readers_hold_up_neither_other_loads_nor_those_that_they_share(direct):
    node = direct(2, "32MiB", ram="16MiB")
    with two_stalled_readers(node) as prompts:
        for keys in prompts[2], prompts[1]:
            assert node.get(keys, timeout=5) == blocks(keys, 64 * KIB)


def test_loads_that_wait_for_a_stalled_reader_make_no_other_get_seem_late(direct, monkeypatch):
    node = direct(1, "32MiB", ram="16MiB")
    with two_stalled_readers(node) as prompts:
        fix_rate(monkeypatch, node.drives[0], 2 * MIB)  # so a prompt is expected to take 3 s
        assert None not in node.get(prompts[2], timeout=3.5)


def test_stalled_readers_do_not_hold_up_an_erasure(direct):
    node = direct(2, "32MiB", ram="16MiB")
    with two_stalled_readers(node) as prompts:
        node.delete(prompts[1])
        assert node.erase(timeout=5)


def test_stalled_readers_do_not_keep_a_failed_drive_from_returning(direct, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.02)
    node = direct(1, "32MiB", ram="16MiB")
    with two_stalled_readers(node):
        node.call(node.drives[0].fail, "a test")
        node.call(node.store._admission.tick)
        node.wait_until(lambda: node.per_drive("state") == ["ok"], seconds=5)


def test_blocks_that_have_streamed_past_stay_when_they_are_read_again_soon(direct):
    node = direct(eviction="lru")
    old, new = store(node, "old", 64, 64 * KIB), store(node, "new", 32, 64 * KIB)
    node.restart()
    assert all(hits(node, old[:32], 64 * KIB) + hits(node, old[:32], 64 * KIB))
    assert all(hits(node, old[32:], 64 * KIB) + hits(node, old[32:], 64 * KIB))
    for all_stay in False, True:
        assert all(hits(node, new[n : n + 4], 64 * KIB) == [True] * 4 for n in range(0, 32, 4))
        assert in_ram(node, new).all() == all_stay


@pytest.mark.parametrize("still_in_ram", [False, True])
def test_a_prefetch_keeps_blocks_that_were_read_before_from_streaming_past(direct, still_in_ram):
    node = direct(eviction="lru")
    asked, cold = store(node, "asked", 16, 64 * KIB), store(node, "cold", 96, 64 * KIB)
    node.restart()
    assert all(hits(node, cold[:32], 64 * KIB) + hits(node, cold[:32], 64 * KIB))
    assert all(hits(node, asked, 64 * KIB))
    if not still_in_ram:
        node.states.leave_ram(node.index.find(asked.digests))
    node.call(node.store.lookups.prefetch, asked.digests)
    node.wait_until(lambda: in_ram(node, asked).all())
    for n in range(32, 64, 4):
        assert all(hits(node, cold[n : n + 4], 64 * KIB))
    assert in_ram(node, asked).all()


def test_probation_follows_only_so_many_loads(direct, monkeypatch):
    monkeypatch.setattr(probation, "_MAX_LOADS", 4)
    node = direct()
    keys = store(node, "block", 16, 32 * KIB)
    node.restart()
    assert all(hits(node, keys[n : n + 1], 32 * KIB) == [True] for n in range(len(keys)))
    followed = node.flash.loader.probation
    assert followed._queue.bytes == followed._remembered.bytes == 4 * 32 * KIB


def test_prompts_that_puts_follow_are_left_to_the_policy(direct):
    node = direct(eviction="lru")
    prompts = [store(node, f"prompt {n}", 7, 64 * KIB) for n in range(16)]
    node.restart()
    for n, keys in enumerate(prompts):
        assert all(hits(node, keys, 64 * KIB))
        store(node, f"answer {n}", 1, 64 * KIB)
    assert [in_ram(node, keys).all() for keys in prompts] == [False] * 8 + [True] * 8


def test_the_drives_are_recovered_at_the_same_time(direct, monkeypatch):
    node = direct(4)
    keys = store(node, "block", 16, 64 * KIB)
    together, prepare = threading.Barrier(4), Recovery.prepare

    def prepare_together(recovery, missed):
        together.wait(20)
        prepare(recovery, missed)

    monkeypatch.setattr(Recovery, "prepare", prepare_together)
    node.restart()
    assert all(hits(node, keys, 64 * KIB))


@pytest.mark.parametrize(("code", "found"), [(errno.EIO, 12), (errno.ENOSPC, 16)])
def test_an_error_in_recovering_one_drive_costs_the_others_nothing(
    direct, monkeypatch, code, found
):
    node = direct(4)
    keys = store(node, "block", 16, 64 * KIB)
    errors, prepare = [OSError(code, "a test")], Recovery.prepare

    def fail_once(recovery, missed):
        if recovery._drive.number == 1 and errors:
            raise errors.pop()
        prepare(recovery, missed)

    monkeypatch.setattr(Recovery, "prepare", fail_once)
    node.restart()
    assert sum(hits(node, keys, 64 * KIB)) == found
