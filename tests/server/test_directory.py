"""The directory against a search of every block."""

import numpy as np
import pytest

from kvstore.keys import LINEAGE
from kvstore_server.blocks import directory as module
from kvstore_server.blocks.directory import Directory
from kvstore_server.index import Index, columns

BLOCKS, PLACES, SIZE, BASE = 4000, 5000, 100, 1 << 48


@pytest.fixture
def tier(monkeypatch):
    """Its blocks are far more than an area has."""
    monkeypatch.setattr(module, "_AREA_BLOCKS", 512)
    monkeypatch.setattr(module, "_SLOTS_A_WINDOW", 400)
    monkeypatch.setattr(columns, "_SCAN_SLOTS", 256)
    rng, index = np.random.default_rng(0), Index(BLOCKS)
    keys = rng.integers(0, 2**64, (BLOCKS, 2), np.uint64)
    slots = index.add(keys, SIZE, 0, np.zeros(BLOCKS, LINEAGE))
    column = np.full(BLOCKS + 1, -1)
    column[slots] = BASE + rng.permutation(PLACES)[:BLOCKS] * SIZE
    return index, column, Directory(index, column, BASE)


def test_it_finds_the_blocks_of_a_window_while_they_move(tier):
    (_, column, directory), rng = tier, np.random.default_rng(1)

    def inside():
        return set(((column < BASE + end) & (column + SIZE > BASE + start)).nonzero()[0])

    def move_some():
        moving = rng.integers(1, BLOCKS, 20)
        column[moving] = BASE + rng.integers(PLACES, size=20) * SIZE
        directory.entered(moving)
        column[rng.integers(1, BLOCKS)] = -1

    for _ in range(100):
        start = directory.where_to_look(PLACES * SIZE, width := int(rng.choice([150, 3000])))[1]
        directory.note_window(width)
        end = start + width
        for step, slots in enumerate(directory.blocks(start, end)):
            assert set(slots) <= inside()
            move_some()
            if step == rng.integers(30):  # it gives up in the middle of a scan
                break
        assert set().union(*directory.blocks(start, end)) == inside()


def test_a_block_that_has_moved_often_is_given_once(tier, monkeypatch):
    monkeypatch.setattr(module, "_STEP_ENTRIES", 4)
    _, column, directory = tier
    list(directory.blocks(0, 5000))
    for offset in range(50, 4000, 100):
        column[1] = BASE + offset
        directory.entered(np.array([1]))
        found = np.concatenate(list(directory.blocks(0, 5000)))
        assert np.count_nonzero(found == 1) == 1


def test_one_scan_serves_many_windows(tier, monkeypatch):
    (index, _, directory), scans = tier, []
    monkeypatch.setattr(index, "slices", lambda: scans.append(1) or Index.slices(index))
    for _ in range(100):
        low, middle, high = directory.where_to_look(PLACES * SIZE, 500)
        start = max(min(middle, high - 500), low)
        list(directory.blocks(start, start + 500))
        directory.note_window(500)
        assert len(directory._listed) <= 2 * 512 * 24
    assert 2 <= len(scans) <= 11


def test_a_tier_with_few_blocks_stays_one_area_however_often_they_move(tier, monkeypatch):
    monkeypatch.setattr(module, "_AREA_BLOCKS", 2 * BLOCKS)
    _, _, directory = tier
    for _ in range(3):
        list(directory.blocks(0, 500))
        assert directory.area(PLACES * SIZE) == (0, PLACES * SIZE)
        directory.entered(np.arange(1, BLOCKS + 1))
        directory.entered(np.arange(1, BLOCKS + 1))
