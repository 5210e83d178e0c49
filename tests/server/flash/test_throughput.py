"""What keeps the drives busy: large loads in turn, few commits, and no wait for a slow one.

These count work, and time nothing.
"""

import asyncio
import os
import threading
import time

import numpy as np
import pytest

from kvstore_server.flash.device import aio, drive, transfers
from kvstore_server.flash.device.meter import BandwidthMeter
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store


def spy(monkeypatch, thing, name):
    """Returns a list that gets the arguments of each call."""
    calls, method = [], getattr(thing, name)
    monkeypatch.setattr(thing, name, lambda *given: calls.append(given) or method(*given))
    return calls


def fix_rate(monkeypatch, each_drive, bytes_per_s):
    for meter in each_drive.scheduler.queue.meter, each_drive.scheduler.queue.read_meter:
        meter.bytes_per_s, meter.transfers = bytes_per_s, 100
        monkeypatch.setattr(meter, "record", lambda *_, **__: None)
        monkeypatch.setattr(meter, "raise_to", lambda _: None)


@pytest.mark.parametrize("size", [64 * KIB, MIB + 1])
def test_a_get_from_a_fast_drive_takes_two_loads_whatever_its_blocks(direct, monkeypatch, size):
    node = direct(1, "32MiB", ram="128MiB")
    keys = store(node, "block", 24 * MIB // size, size)
    node.restart()
    fix_rate(monkeypatch, node.drives[0], 5e9)
    loads = spy(monkeypatch, node.drives[0], "read")
    assert all(hits(node, keys, size))
    assert len(loads) == 2


def test_the_loads_of_a_get_that_is_longer_than_its_window_stay_large(direct, monkeypatch):
    node = direct(4, "16MiB", ram="8MiB")
    keys = store(node, "block", 512, 64 * KIB)
    node.restart()
    loads, turn, read = [], threading.Lock(), transfers.read

    def read_one_at_a_time(*given):
        with turn:
            loads.append(given)
            time.sleep(0.002)
            return read(*given)

    monkeypatch.setattr(transfers, "read", read_one_at_a_time)
    assert all(hits(node, keys, 64 * KIB))
    assert len(loads) <= 4 * 16  # each has a drive's share of half a window, or more


def test_loads_grow_with_their_queue_but_not_beyond_50_ms(direct, monkeypatch):
    node = direct(1, "128MiB", ram="128MiB")
    prompts = [store(node, f"prompt {n}", 12, MIB) for n in range(5)]
    node.restart()
    fix_rate(monkeypatch, node.drives[0], 1e8)
    loads = spy(monkeypatch, node.drives[0], "read")

    async def together():
        await asyncio.gather(*map(node.read, prompts))

    node.run(together())
    blocks_in_each = [len(ram) for _, ram, *_ in loads]
    assert (blocks_in_each[0], max(blocks_in_each)) == (2, 4)


@pytest.mark.parametrize("file_bytes", [8 * MIB, 5 * MIB])
def test_a_long_read_waits_for_its_turn_and_tells_how_far_each_request_got(tmp_path, file_bytes):
    (path := tmp_path / "data").write_bytes(data := np.random.default_rng(0).bytes(file_bytes))
    starts, lengths, turn = np.array([0, 1 * MIB]), np.array([MIB, 7 * MIB]), threading.Lock()

    async def read(fd, buffer):
        addresses = np.asarray(buffer).ctypes.data + starts
        with turn:
            reading = asyncio.get_running_loop().run_in_executor(
                None, aio.read_in_turn, turn, fd, addresses, lengths, starts
            )
            await asyncio.wait([reading], timeout=0.05)
            assert not np.asarray(buffer).any()
        return await reading

    with transfers.bounce_buffer(8 * MIB) as buffer:
        results = asyncio.run(read(fd := os.open(path, os.O_RDONLY | os.O_DIRECT), buffer))
        os.close(fd)
        assert results.tolist() == [MIB, file_bytes - MIB]
        assert bytes(buffer[:file_bytes]) == data
    assert not turn.locked()


@pytest.mark.parametrize(("bytes_per_s", "turns"), [(2e9, 1), (7e9, 0)])
def test_a_read_that_would_end_before_the_next_could_begin_takes_no_turn(
    direct, monkeypatch, bytes_per_s, turns
):
    node = direct(1, "32MiB", ram="128MiB")
    keys = store(node, "block", 8, MIB)
    node.restart()
    fix_rate(monkeypatch, node.drives[0], bytes_per_s)
    taken = spy(monkeypatch, aio, "read_in_turn")
    assert all(hits(node, keys, MIB))
    assert len(taken) == turns


def test_the_last_transfer_of_a_burst_does_not_make_the_drive_seem_slow():
    meter = BandwidthMeter(None)
    for burst in range(5):
        for done in range(1, 10):
            meter.record(10**8, 10 * burst, 10 * burst + done / 10, alone=done == 9)
        assert meter.bytes_per_s == pytest.approx(1e9)


def test_one_eviction_makes_room_for_several_queued_blocks(direct, monkeypatch):
    node = direct(1, "16MiB", ram="16MiB")
    store(node, "old", 64, 256 * KIB)
    evictions = spy(monkeypatch, node.flash._stripe, "evict")
    assert all(hits(node, store(node, "new", 30, 256 * KIB), 256 * KIB))
    assert len(evictions) <= 10


@pytest.mark.parametrize("full", [False, True])
def test_a_slow_drive_does_not_hold_up_the_writes_to_the_others(direct, monkeypatch, full):
    monkeypatch.setattr(drive, "STALLED_S", 60)  # it is slow, and so still gets its share
    node = direct(4, "8MiB", ram="64MiB")
    if full:
        store(node, "old", 256, 128 * KIB)
    for each, bytes_per_s in zip(node.drives, [1e8, 1e9, 1e9, 1e9], strict=True):
        fix_rate(monkeypatch, each, bytes_per_s)
    files, go_on = node.drives[0].files, threading.Event()
    transfer = files.transfer
    monkeypatch.setattr(files, "transfer", lambda *given: go_on.wait(60) and transfer(*given))
    before, keys = sum(node.per_drive("written_bytes")), named("new", 160)
    try:
        assert node.put(keys, blocks(keys, 128 * KIB)).all()
        node.wait_until(lambda: sum(node.per_drive("written_bytes")) - before >= 11 * MIB)
        assert node.drives[0].responsive
    finally:
        go_on.set()
    assert node.flush()
    node.restart()
    assert all(hits(node, keys, 128 * KIB))


@pytest.mark.parametrize("first_write_s", [1e-5, 0.1])
def test_one_odd_write_does_not_make_a_drive_slow(direct, first_write_s):
    node = direct(2, "64MiB", ram="16MiB")
    for each in node.drives:
        each.scheduler.queue.meter.__init__(None)
    node.drives[0].scheduler.queue.meter.record(MIB, 0, first_write_s, alone=True)
    store(node, "block", 8, MIB)
    assert node.per_drive("written_bytes") == pytest.approx([4 * MIB] * 2, abs=MIB / 2)


def test_a_slow_drive_that_has_most_of_the_room_is_waited_for(direct, monkeypatch, tmp_path):
    monkeypatch.setattr(drive, "STALLED_S", 60)
    node = direct(0, ram="64MiB")
    node.restart(drive=[f"{tmp_path}/large:32MiB", f"{tmp_path}/small:4MiB"])
    for each, bytes_per_s in zip(node.drives, [1e8, 1e9], strict=True):
        fix_rate(monkeypatch, each, bytes_per_s)
    files = node.drives[0].files
    transfer = files.transfer
    monkeypatch.setattr(files, "transfer", lambda *given: time.sleep(0.01) or transfer(*given))
    keys = store(node, "block", 128, 128 * KIB)
    node.restart()
    assert all(hits(node, keys, 128 * KIB))
