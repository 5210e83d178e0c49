"""The places in which the bytes of a cleared or expired block could outlast the report."""

import asyncio
import os

import numpy as np
import pytest

from kvstore.names import tag
from kvstore_server.flash.device import encrypted, transfers
from kvstore_server.flash.format import layout
from kvstore_server.store import Put
from tests.blocks import KIB, MIB, chain
from tests.server.test_erasure import clear, clearing, in_ram, on_drives, start, wall_clock

__all__ = ["start", "wall_clock"]

MARK = b"<secret>"


def put_secrets(node, count, size):
    keys = chain(count, "secret")
    assert node.put(keys, [MARK * (size // 8)] * count).all() and node.flush()
    return keys


def until(node, condition):
    async def wait():
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    node.run(wait())


async def doomed_put(node, size, death):
    """It reserves RAM and sends nothing. Its connection breaks once `death` is set."""

    async def receive(_):
        await death.wait()
        raise EOFError

    with pytest.raises(EOFError):
        await node.store.put(Put(chain(1, "other"), np.array([size]), 20, admitted=True), receive)


@pytest.mark.parametrize("turns", range(0, 36, 5))
def test_a_put_that_starts_during_a_clear_and_dies_leaves_no_cleared_bytes(start, turns):
    node = start(ram="1MiB")
    put_secrets(node, 16, 64 * KIB)

    async def race():
        job, death = asyncio.create_task(clearing(node, salts=[tag("secret")])), asyncio.Event()
        for _ in range(turns):
            await asyncio.sleep(0)
        put = asyncio.create_task(doomed_put(node, MIB // 2, death))
        for _ in range(200):
            await asyncio.sleep(0)
        assert not (job.done() and in_ram(node, MARK)), "it was reported while the put stalled"
        death.set()
        await put
        assert (await job).erased and not in_ram(node, MARK)

    node.run(race())


def test_expired_bytes_leave_ram_unasked(start):
    node = start(max_age="1s")
    keys = chain(4, "secret")
    node.run(node.write(keys, [MARK * KIB] * 4))
    assert in_ram(node, MARK)
    until(node, lambda: not in_ram(node, MARK))


def test_a_wipe_of_ram_touches_only_what_was_freed_since_the_last(start, monkeypatch):
    node, zeroed = start(ram="32MiB"), []
    put_secrets(node, 16, 64 * KIB)
    monkeypatch.setattr(node.arena, "zero", lambda _, sizes: zeroed.append(sizes.sum()))
    for _ in range(2):
        clear(node, everything=True)
        assert sum(zeroed) == MIB


def test_a_new_drive_is_not_timed_with_the_blocks_of_another(start, tmp_path):
    node = start(1)
    put_secrets(node, 230, 64 * KIB)
    node.restart(drive=[f"{tmp_path}/{n}:16MiB" for n in range(2)])
    assert MARK not in (tmp_path / "1" / layout.DATA).read_bytes() and not in_ram(node, MARK)
    assert clear(node, everything=True).erased and not on_drives(tmp_path, MARK)


@pytest.fixture
def given_back(monkeypatch):
    """The bytes that have been cut off the ends of files."""
    ends, truncate = bytearray(), os.ftruncate

    def spy(fd, length):
        if "kvstore." in (path := os.readlink(f"/proc/self/fd/{fd}")):
            with open(path, "rb") as file:
                ends.extend(file.read()[length:])
        truncate(fd, length)

    monkeypatch.setattr(os, "ftruncate", spy)
    return ends


def test_files_that_shrink_give_back_only_zeros(start, tmp_path, given_back):
    node = start(drive=[f"{tmp_path}/0:4MiB"])
    node.delete(put_secrets(node, 80, 64 * KIB))
    assert node.put(tiny := chain(3000, "tiny"), [MARK] * 3000).all() and node.flush()
    assert (by_data := len(given_back)), "the index has not grown"
    node.delete(tiny[:-10])
    node.restart(drive=[f"{tmp_path}/0:8MiB"])
    assert len(given_back) > by_data, "the index has not shrunk"
    assert not given_back.strip(b"\0") and node.get(tiny[-10:]) == [MARK] * 10


def test_a_drive_whose_labels_are_lost_is_wiped(start, tmp_path, given_back):
    node = start(1)
    put_secrets(node, 4, KIB)
    node.stop()
    for name in layout.FILES:
        with open(tmp_path / "0" / name, "r+b") as file:
            os.pwrite(file.fileno(), b"junk", 20)
    node.start()
    until(node, lambda: not on_drives(tmp_path, MARK))
    assert not given_back[layout.HEADER_BYTES :].strip(b"\0")


def test_bounce_buffers_keep_nothing(start, monkeypatch):
    buffers, address = [], transfers._address
    monkeypatch.setattr(transfers, "_address", lambda view: buffers.append(view) or address(view))
    node = start(1)
    keys = put_secrets(node, 4, 1000)
    node.restart()
    assert all(node.get(keys)) and clear(node, everything=True).erased
    bounces = [bytes(view) for view in buffers if len(view) < MIB]
    assert len(bounces) >= 2 and not any(MARK in bounce for bounce in bounces)


def test_the_ciphers_buffers_keep_nothing(start, tmp_path):
    (key := tmp_path / "key").write_text("ab" * 32)
    node = start(1, encryption_key=key)
    put_secrets(node, 1, 64 * KIB)
    ciphertext = (tmp_path / "0" / layout.DATA).read_bytes()[layout.HEADER_BYTES :].strip(b"\0")
    assert clear(node, everything=True).erased
    with encrypted._stages.lease() as stage:
        assert ciphertext[100:200] not in bytes(stage)
