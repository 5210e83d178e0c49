"""Small puts enter the index in groups, and no call can tell."""

import asyncio

import numpy as np
import pytest

from kvstore import Keys, checksums, events
from kvstore.keys import fingerprints
from kvstore.modes import Mode
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL
from kvstore_server.blocks.selection import EVERY_BLOCK
from kvstore_server.flash.device import retry
from kvstore_server.ram import Arena
from kvstore_server.store import SmallPut, write
from kvstore_server.store.group import chains
from tests.blocks import chain
from tests.server.flash.blocks import KIB, block, blocks, named
from tests.server.flash.faulty import set_fault

SIZE = 500


@pytest.fixture(autouse=True)
def groups_stay_open(monkeypatch):
    monkeypatch.setattr(write, "_GROUP_S", 1e9)
    monkeypatch.setattr(write, "_LONE_S", 1e9)


def join(node, keys, n, size=SIZE, writer=0, began=None):
    key, store = keys[n], node.store
    checksum = checksums.checksum_one(key, data := block(key, size)).to_bytes(8, "little")
    origin = writer, began or store.clock(), False, LOCAL
    lineage = keys.lineage[n : n + 1].tobytes()
    return store.put_small(SmallPut(key, lineage, memoryview(data), checksum, *origin))


def put_each(node, keys, *arguments, **options):
    """Which of the puts joined a group."""
    return node.call(lambda: [join(node, keys, n, *arguments, **options) for n in range(len(keys))])


def with_open_group(node):
    keys = chain(10)
    assert all(put_each(node, keys))
    assert node.index.count < len(keys)
    return keys


def test_many_puts_take_few_commits(direct, monkeypatch):
    node, keys, adds = direct(0), named("many", 500), []
    add = node.states.add
    monkeypatch.setattr(node.states, "add", lambda *args: adds.append(1) or add(*args))
    assert all(put_each(node, keys))
    assert node.get(keys) == blocks(keys, SIZE)
    assert len(adds) < 15


CALLS = {
    "contains": lambda node, keys: node.contains(keys).sum(),
    "match": lambda node, keys: node.store.lookups.match(keys.digests)[0],
    "small get": lambda node, keys: sum(bool(node.store.get_small(key)) for key in keys),
    "pin": lambda node, keys: node.pin(keys, 60).sum(),
    "delete": lambda node, keys: node.delete(keys).sum(),
    "scan": lambda node, _: len(node.store.listings.scan(0)[0]),
    "stored blocks": lambda node, _: node.store.stats().stored_blocks,
    "RAM in use": lambda node, _: node.store.stats().ram_used_bytes / SIZE,
}


@pytest.mark.parametrize("count", CALLS.values(), ids=CALLS)
def test_the_next_call_sees_them_all(direct, count):
    keys = with_open_group(node := direct(0))
    assert count(node, keys) == len(keys)


def test_a_small_get_of_a_block_in_the_group_needs_no_commit(direct, monkeypatch):
    keys, reads = with_open_group(node := direct(0)), []
    monkeypatch.setattr(node.states.policy, "read", lambda slots: reads.extend(slots))
    data = block(key := keys[-1], SIZE)
    assert node.store.get_small(key) == (data, checksums.checksum_one(key, data))
    assert node.index.count < len(keys)
    assert node.store.get_small(key, SIZE + 1) == (b"", 0)
    assert node.store.stats().ram_hits == 1 and reads == [node.index.find_one(key)]


def test_a_flush_syncs_them(direct):
    keys = with_open_group(node := direct(1))
    assert node.flush()
    node.crash()
    assert node.get(keys) == blocks(keys, SIZE)


def test_a_stop_syncs_them(direct):
    keys = with_open_group(node := direct(1))
    node.restart()
    assert node.get(keys) == blocks(keys, SIZE)


def test_they_move_with_the_arena_and_no_later_put_lands_in_its_old_file(direct, monkeypatch):
    monkeypatch.setattr("kvstore_server.stores.Arena", lambda size, **_: Arena(size, movable=True))
    keys = with_open_group(node := direct(0))
    old, later = node.arena.file, named("later", 1)
    assert not node.call(lambda: node.store.retire(old) or join(node, later, 0))
    node.wait_until(lambda: node.arena.file is not old)
    assert node.get(keys) == blocks(keys, SIZE)


def test_they_come_before_the_blocks_of_a_drive_that_returns(direct, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.005)
    node, keys = direct(1), chain(10)
    assert node.put(keys, [b"old"] * len(keys)).all()
    node.restart()
    [drive] = node.drives
    set_fault(drive.files.folder, sync="EIO")
    node.call(drive.fail, "a test")
    node.wait_until(lambda: not node.index.count)
    with_open_group(node)
    set_fault(drive.files.folder)
    node.wait_until(lambda: not (drive.fault or drive.returning))
    assert node.get(keys) == blocks(keys, SIZE)


def test_a_clear_erases_them(direct):
    keys = with_open_group(node := direct(0))
    report = node.run(node.store.clear(EVERY_BLOCK, timeout_s=20))
    assert report.erased and report.blocks.total() == len(keys)
    assert not np.asarray(node.arena.memory).any()


def test_a_group_that_no_call_ends_is_committed_in_time(direct, monkeypatch):
    with_open_group(node := direct(0))
    monkeypatch.setattr(write, "_GROUP_S", 0.2)
    assert all(put_each(node, named("late", 12)))
    node.wait_until(lambda: node.index.count == 22)


def test_a_trace_has_each_put(direct):
    node, request = direct(0), pb.TraceRequest(trace_id=b"trace")
    node.store.trace(request)
    keys = with_open_group(node)
    (page,) = node.store.trace(request).pages
    assert [event.keys.item() for event in events.unpack(page)] == [*fingerprints(keys.digests)]


def test_each_block_keeps_its_size_and_writer(direct):
    node, keys = direct(0), named("mixed", 12)
    sizes, writers = [SIZE] * 9 + [7, 32 * KIB, SIZE], [1, 2, 3] * 4
    for n in range(len(keys)):
        assert all(put_each(node, keys[n : n + 1], sizes[n], writers[n]))
    assert node.get(keys) == blocks(keys, sizes)
    assert node.store.listings.origins(keys.digests)[0]["writer"].tolist() == writers


def test_a_put_that_might_be_refused_joins_no_group(direct):
    keys = with_open_group(node := direct(0))
    assert not any(put_each(node, keys[::-1]))  # the first write wins

    began, late = node.store.clock(), named("late", 1)
    node.delete(late)
    assert not any(put_each(node, late, began=began))

    node.run(node.store.set_mode("flash", Mode.READ_ONLY))
    assert not any(put_each(node, late))
    assert not node.contains(late).any()


def test_a_put_under_way_comes_after_those_that_were_answered(direct):
    node, keys = direct(0), chain(10)
    received = asyncio.Event()

    async def start():
        return asyncio.create_task(node.write(keys, [b"late"] * 10, meanwhile=received.wait()))

    under_way = node.run(start())
    assert all(put_each(node, keys)) and node.index.count < len(keys)
    received.set()
    node.wait_until(under_way.done)
    assert node.get(keys) == blocks(keys, SIZE)


def test_a_group_takes_no_more_blocks_than_the_index_has_room_for(direct):
    node, keys = direct(0, max_blocks=1000), named("full", 1010)
    joined = np.array(put_each(node, keys))
    assert joined.sum() == 1000 and node.contains(keys[joined]).all()


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("length", [1, 40])
def test_eviction_takes_the_same_blocks_as_without_groups(direct, eviction, length):
    keys = Keys.join(chain(length, n) for n in range(1200 // length))
    grouped, plain = (direct(0, ram="4MiB", eviction=eviction) for _ in range(2))
    assert all(put_each(grouped, keys[:900], 4 * KIB))
    grouped.contains(keys)
    assert all(put_each(grouped, keys[900:], 4 * KIB))
    for n in range(len(keys)):
        plain.run(plain.write(keys[n : n + 1], [bytes(4 * KIB)]))
    assert 0 < plain.contains(keys).sum() < len(keys)
    assert np.array_equal(grouped.contains(keys), plain.contains(keys))


def test_the_puts_of_several_prompts_are_told_apart():
    first, second = chain(4, "first"), chain(3, "second")
    keys = first[:2] + second[1:2] + first[2:] + second[2:] + named("alone", 1)
    assert chains(keys) == [[0], [1, 3, 4], [2, 5], [6]]
