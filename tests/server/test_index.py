import numpy as np
import pytest

from kvstore.keys import LINEAGE, fingerprints, unfold
from kvstore.names import UNKNOWN
from kvstore_server.index import Index


def add(index, digests):
    count = len(digests)
    return index.add(digests, np.ones(count), np.zeros(count), np.zeros(count, LINEAGE))


def random_keys(rng, count):
    return rng.integers(0, 2**64, (count, 2), np.uint64)


def test_it_agrees_with_a_plain_list_through_many_rebuilds():
    rng, index, held, gone = np.random.default_rng(0), Index(400_000), [], []
    for _ in range(150):
        keys = random_keys(rng, int(rng.choice([3, 500, 16_000, 16_000])))
        held.append((keys, add(index, keys)))
        if index.count > 350_000 or rng.random() < 0.2:
            keys, slots = held.pop(rng.integers(len(held)))
            index.remove(slots)
            gone.append(keys)
        for keys, slots in held[:: max(len(held) // 3, 1)]:
            assert np.array_equal(index.find(keys), slots)
        assert not any(index.find(keys).any() for keys in gone[-2:])
    assert index.count == sum(len(slots) for _, slots in held)
    assert all(np.array_equal(index.digests(slots), keys) for keys, slots in held)


@pytest.mark.parametrize("count", [2, 100])
def test_keys_with_one_fingerprint_stay_apart(count):
    twins = unfold(np.full(count, 7, np.uint64), np.arange(count, dtype=np.uint64))
    assert len(set(fingerprints(twins))) == 1
    index = Index(count)
    slots = add(index, twins[::2])
    assert index.find(twins).tolist() == [n for slot in slots for n in (slot, 0)]


def test_a_held_block_is_missed_at_once_but_freed_with_its_last_hold():
    index, freed = Index(1), []
    index.on_free.append(freed.extend)
    slots = add(index, keys := random_keys(np.random.default_rng(0), 1))
    index.hold(slots)
    index.hold(slots)
    index.remove(slots)
    index.release(slots)
    assert (index.find(keys).tolist(), freed, index.room) == ([0], [], 0)
    index.release(slots)
    assert (freed, index.room) == (slots.tolist(), 1)


def test_each_block_keeps_its_lineage_writer_and_birth():
    rng, index = np.random.default_rng(0), Index(100)
    lineage = np.zeros(100, LINEAGE)
    for field in LINEAGE.names:
        lineage[field] = rng.integers(0, 2**16 if field == "depth" else 2**32, 100)
    writers, born = rng.integers(0, 2**32, (2, 100), np.uint32)
    slots = index.add(random_keys(rng, 100), 1, 0, lineage, writers, born)
    assert np.array_equal(index.lineage(slots), lineage)
    assert np.array_equal(index.writers(slots), writers)
    assert np.array_equal(index.born[slots], born)


def test_writers_past_the_limit_are_unknown_until_others_have_gone():
    rng, index = np.random.default_rng(0), Index(100_000)
    writers = np.arange(70_000, dtype=np.uint32)
    slots = index.add(random_keys(rng, 70_000), 1, 0, np.zeros(70_000, LINEAGE), writers)
    assert np.array_equal(index.writers(slots), np.where(writers < 65_535, writers, UNKNOWN))
    index.remove(slots[10:])
    late = index.add(random_keys(rng, 1), 1, 0, np.zeros(1, LINEAGE), 80_000)
    assert index.writers(np.append(slots[:10], late)).tolist() == [*range(10), 80_000]
