"""No turn of the loop does work that grows with the index. benchmarks/pauses.py has the times."""

import asyncio
import time
from collections import Counter

import numpy as np
import pytest

from kvstore_server import turns
from kvstore_server.blocks.selection import EVERY_BLOCK
from kvstore_server.eviction import victims
from kvstore_server.flash.device import retry
from kvstore_server.flash.device.changes import Changes
from kvstore_server.index import Index, columns
from tests.server.flash.blocks import KIB, blocks, hits, named, store
from tests.server.flash.faulty import set_fault

SLOTS, STEP = 400_000, 4096
TOUCHED = Counter()  # rows, by column


@pytest.fixture(autouse=True)
def one_short_step_a_turn(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_S", 0)
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.005)
    monkeypatch.setattr(columns, "_SCAN_SLOTS", STEP)
    monkeypatch.setattr(victims, "_MOST_SLOTS", STEP)
    monkeypatch.setattr(victims, "_MOST_BLOCKS", STEP)


class Column(np.ndarray):
    """Counts the rows that are read or written."""

    def __getitem__(self, rows):
        found = self.view(np.ndarray)[rows]
        TOUCHED[id(self)] += np.size(found)
        return found

    def __setitem__(self, rows, values):
        self[rows]
        self.view(np.ndarray)[rows] = values

    def take(self, rows):
        return self[rows]


@pytest.fixture
def large(direct, monkeypatch):
    """A Store that has had many blocks, and now has its few in the last slots."""

    def counting(index, max_blocks, init=Index.__init__):
        init(index, max_blocks)
        index._free_slots.end = SLOTS - 20_000
        index.fingerprint[:] = index._high[:] = index._no_key
        index.ram[:] = index.flash[:] = -1
        for name, column in vars(index).items():
            if isinstance(column, np.ndarray):
                setattr(index, name, column.view(Column))

    monkeypatch.setattr(Index, "__init__", counting)
    node = direct(2, "2MiB", ram="1MiB", max_blocks=SLOTS, max_age="1h", wall_clock=Clock())
    node.keys = store(node, "old", 1500, 2 * KIB)
    return node


class Clock:
    ahead_s = 0

    def __call__(self):
        return time.time() + self.ahead_s


async def large_put(node):
    node.store.delete(node.keys.digests[::16])
    node.index.rank[node.index.find(node.keys.digests)] = np.random.default_rng(0).random(1500)
    keys = named("large", 3)
    for n in range(3):
        assert (await node.write(keys[n : n + 1], blocks(keys[n : n + 1], 400 * KIB))).all()
    assert await node.store.flush(timeout_s=20)
    assert await node.read(keys[2:]) == blocks(keys[2:], 400 * KIB)


async def clear(node):
    assert (await node.store.clear(EVERY_BLOCK, timeout_s=20)).erased
    assert not node.store.stats().blocks


async def expiry(node):
    node._wall_clock.ahead_s = 7200
    await node.store._eraser.expire(time.monotonic() + 20)
    assert not node.index.count


async def clock_going_back(node):
    node._wall_clock.ahead_s = -600
    assert node.contains(node.keys).all() and node.store._visibility.ages.corrections


async def unconfirmed_blocks(node):
    node.store._visibility.hide_until_confirmed()
    node.store.delete(node.keys.digests[:100])
    assert node.store.stats().cluster.unconfirmed_blocks == 1400
    await node.store._eraser.clear_unconfirmed()
    assert not node.store.stats().cluster.unconfirmed_blocks


async def survey(node):
    assert len((await node.store.sample()).fingerprints) == 1500 * 8


async def loss_and_return_of_every_drive(node):
    for drive in node.drives:
        drive.fail("a test")
    while any(drive.fault or drive.returning for drive in node.drives):
        await asyncio.sleep(0.01)
    assert await node.store.flush(timeout_s=20) and node.contains(node.keys).all()


async def smaller_index_file(node):
    node.store.delete(node.keys.digests[:1000])
    await node.store.flush(timeout_s=20)
    drive = node.drives[0]
    assert await node.flash._flusher._reclaimer._shrink_index(drive, limit := drive.block_count)
    slots = node.flash._stripe.on(drive, node.index.find(node.keys.digests))
    assert node.index.record[slots].max() < limit


@pytest.mark.parametrize(
    "work",
    [
        large_put,
        clear,
        expiry,
        clock_going_back,
        unconfirmed_blocks,
        survey,
        loss_and_return_of_every_drive,
        smaller_index_file,
    ],
)
def test_each_turn_touches_a_bounded_part_of_the_index(large, work):
    async def most_in_a_turn():
        job, most = asyncio.create_task(work(large)), 0
        TOUCHED.clear()
        while not job.done():
            await asyncio.sleep(0)
            most = max(most, *TOUCHED.values(), 0)
            TOUCHED.clear()
        await job
        return most

    assert 0 < large.run(most_in_a_turn()) < SLOTS // 10


def test_a_failed_drives_blocks_miss_at_once_and_may_be_stored_again(large, folders):
    async def meanwhile():
        large.drives[0].fail("a test")
        await asyncio.sleep(0)
        assert lost.any() and np.array_equal(large.contains(keys), ~lost)
        cursor, listed = 1, 0
        while cursor:
            page, _, cursor = large.store.listings.scan(cursor)
            listed += len(page)
        assert listed == np.count_nonzero(~lost)
        again = keys[lost][:200]  # they take the RAM of others, but of none whose drive has failed
        assert (await large.write(again, blocks(again, 2 * KIB))).all()
        assert len(survivors) and large.contains(survivors).all()
        assert large.states.failed_drives  # all this came before the end of the scan
        assert await large.store.flush(timeout_s=20)
        return again

    keys = large.keys
    slots = large.index.find(keys.digests)
    on_first, in_ram = large.states.on_drive(0, slots), large.states.in_ram(slots)
    lost, survivors = on_first & ~in_ram, keys[on_first & in_ram]
    set_fault(folders[0], sync="EIO")
    again = large.run(meanwhile())
    assert all(hits(large, again, 2 * KIB))
    assert large.states.on_drive(1, large.index.find(survivors.digests)).any()


def test_cold_reads_do_not_take_the_last_copy_of_a_failed_drives_block(direct):
    async def make_room_for_cold_reads():
        node.drives[0].fail("a test")
        await asyncio.sleep(0)
        assert node.states.failed_drives
        node.flash.loader.probation.make_room(node.arena.size)
        assert node.contains(keys).all()

    node = direct(2)
    keys = store(node, "block", 32, 64 * KIB)
    node.restart()
    assert all(hits(node, keys, 64 * KIB))
    node.run(make_room_for_cold_reads())


def test_a_flush_writes_the_skipped_blocks_for_a_drive_that_returns_meanwhile(large, monkeypatch):
    async def sync_and_end_return(deadline, sync=large.flash._sync_by):
        done = await sync(deadline)
        if drive.returning:
            await large.flash._end_return(drive, erasure_is_due=False)
        return done

    drive, keys = large.drives[0], named("skipped", 4)
    for each in large.drives:
        each.returning = True
    assert large.put(keys, blocks(keys, 2 * KIB)).all()
    assert not large.flush()
    monkeypatch.setattr(large.flash, "_sync_by", sync_and_end_return)
    assert large.flush()


def test_a_commit_syncs_once_for_the_records_that_many_steps_superseded(direct, monkeypatch):
    files, syncs = direct().drives[0].files, []
    monkeypatch.setattr(files, "sync", syncs.append)
    Changes(superseded=list(np.arange(100).reshape(-1, 2))).save(files, (0, 0))
    assert len(syncs) == 1


def test_many_jobs_share_each_turn_and_none_is_starved():
    async def job(name):
        async for _ in turns.in_turns(range(20)):
            steps.append(name)

    async def run():
        jobs = asyncio.gather(*map(job, range(10)))
        while not jobs.done():
            before = len(steps)
            await asyncio.sleep(0)
            assert len(steps) - before <= 2

    steps = []
    asyncio.run(run())
    assert set(steps[:20]) == set(range(10)) and len(steps) == 200
