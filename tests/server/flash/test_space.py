"""`Space` against a map of every byte."""

import numpy as np
import pytest

from kvstore_server import shelves
from kvstore_server import space as space_module
from kvstore_server.flash.device.records import RecordAllocator
from kvstore_server.space import Space
from kvstore_server.stale import ArenaSpace


@pytest.fixture(params=["one shelf", "many shelves"])
def shelving(request, monkeypatch):
    if request.param == "many shelves":
        for module in shelves, space_module:
            monkeypatch.setattr(module, "SHELF_HOLES", 8)
        monkeypatch.setattr(space_module, "_READY_HOLES", 4)


def runs(mask):
    return np.diff(mask, prepend=False, append=False).nonzero()[0].reshape(-1, 2).T


@pytest.mark.parametrize("seed", range(6))
def test_extents_never_overlap_and_free_bytes_add_up(seed, shelving):
    chance, space = np.random.default_rng(seed), Space(1 << 16)
    used, held = np.zeros(space.size, np.int8), []
    for _ in range(200):
        sizes = chance.integers(1, 200, chance.choice([1, 3]))
        lengths = chance.choice(sizes, chance.choice([1, 8, 100]))
        align, least = chance.choice([1, 1, 64]), chance.choice([0, 0, 300])
        offsets = space.take(lengths, int(align), int(least))
        for offset, length in zip(offsets, lengths, strict=False):
            used[offset : offset + length] += 1
            held.append((offset, length))
        assert used.max() <= 1
        assert space.used == used.sum()
        if len(offsets) < len(lengths):
            chance.shuffle(held)
            freed, held = held[:100], held[100:]
            space.give(*np.array(freed).T)
            for offset, length in freed:
                used[offset : offset + length] = 0
        start, end = np.sort(chance.integers(space.size, size=2))
        assert np.array_equal(space.holes(start, end), runs(used[start:end] == 0) + start)


@pytest.mark.parametrize("seed", range(3))
def test_a_wipe_is_given_each_freed_byte_once(seed, shelving):
    chance, space = np.random.default_rng(seed), ArenaSpace(1 << 16)
    space.take(np.array([space.size]))
    freed, wiped = chance.random(space.size // 16).repeat(16) < 0.6, np.zeros(space.size, int)
    for offsets in np.array_split(chance.permutation(freed[::16].nonzero()[0] * 16), 50):
        space.give(offsets, np.full(len(offsets), 16))
    holes, chunk = space.take_stale(0, 100)
    while chunk:
        for start, end in holes.T:
            wiped[start:end] += 1
        space.give_wiped(holes[0], holes[1] - holes[0])
        holes, chunk = space.take_stale(chunk, 100)
    assert np.array_equal(wiped, freed) and space.free == freed.sum()
    assert np.array_equal(space.holes(0, space.size), runs(freed))


@pytest.mark.parametrize("count", [7, 600])
def test_every_unused_record_is_handed_out(count, shelving):
    unused = np.random.default_rng(0).random(5000) < 0.4
    records, taken = RecordAllocator(unused), []
    while free := records.free:
        taken.append(records.take(count))
        assert len(taken[-1]) == min(count, free)
    assert np.array_equal(np.sort(np.concatenate(taken)), unused.nonzero()[0])


def test_no_call_sorts_more_than_a_few_shelves_of_a_million_holes(monkeypatch):
    def join(holes, join=space_module.join):
        sorted_now.append(holes.shape[1])
        return join(holes)

    def bounded(call, *arguments):
        sorted_now.clear()
        result = call(*arguments)
        assert sum(sorted_now) < 100_000
        return result

    monkeypatch.setattr(space_module, "join", join)
    space, sorted_now = ArenaSpace(2 << 26), []
    space.take(np.array([space.size]))
    offsets = np.random.default_rng(0).permutation(1 << 20) * 128
    for part in offsets.reshape(-1, 4096):
        bounded(space.give, part, np.full(len(part), 64))
    assert not len(bounded(space.take, np.array([65])))
    assert len(bounded(space.take, np.full(5000, 64))) == 5000
    assert bounded(space.take_window, 1 << 26, (1 << 26) + (1 << 20))[1].sum() >= 1 << 17
    assert bounded(space.take_stale, 0, 4096)[0].size
