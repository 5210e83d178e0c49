import ast
import re
from pathlib import Path

import numpy as np
import pytest

from kvstore.keys import LINEAGE, fingerprints, unfold
from kvstore.names import UNKNOWN
from kvstore_server.index import Index, columns

SERVER = Path(columns.__file__).parents[1]
SOURCES = [*SERVER.rglob("*.py"), *(SERVER.parents[1] / "cli").rglob("*.py")]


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
            index.free(slots)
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


def test_each_block_keeps_its_lineage_writer_and_birth():
    rng, index = np.random.default_rng(0), Index(100)
    lineage = np.zeros(100, LINEAGE)
    for field in LINEAGE.names:
        lineage[field] = rng.integers(0, 2**16 if field == "depth" else 2**32, 100)
    writers, born = rng.integers(0, 2**32, (2, 100), np.uint32)
    slots = index.add(random_keys(rng, 100), 1, 0, lineage, writers, born)
    assert np.array_equal(index.lineage(slots), lineage)
    assert np.array_equal(index.writers(slots), writers)
    assert np.array_equal(index.births(slots), born)


def test_writers_past_the_limit_are_unknown_until_others_have_gone():
    rng, index = np.random.default_rng(0), Index(100_000)
    writers = np.arange(70_000, dtype=np.uint32)
    slots = index.add(random_keys(rng, 70_000), 1, 0, np.zeros(70_000, LINEAGE), writers)
    assert np.array_equal(index.writers(slots), np.where(writers < 65_535, writers, UNKNOWN))
    index.remove(slots[10:])
    late = index.add(random_keys(rng, 1), 1, 0, np.zeros(1, LINEAGE), 80_000)
    assert index.writers(np.append(slots[:10], late)).tolist() == [*range(10), 80_000]


def test_births_move_back_to_1970_at_the_most_and_later_blocks_keep_theirs():
    rng, index = np.random.default_rng(0), Index(100)

    def add_born(births):
        return index.add(
            random_keys(rng, len(births)), 1, 0, np.zeros(len(births), LINEAGE), 0, births
        )

    slots, births = np.zeros(1, int), np.array([2**32 - 1])  # a miss is never too old
    for seconds in 1, 3600, 1_700_000_000, 1_700_000_000, 1_700_000_000, 5:
        new = np.array([0, 1, 3000, 1_800_000_000], np.uint32)
        slots, births = np.append(slots, add_born(new)), np.append(births, new)
        assert np.array_equal(index.births(slots), births)
        index.move_births_back(seconds)
        births[1:] = (births[1:] - seconds).clip(min=0)
        recent = births > 0  # the others would have expired long before their age could wrap
        assert np.array_equal(index.births(slots)[recent], births[recent])
        assert not index.births(slots[-4:-2]).any()
        index.remove(slots[~recent])
        slots, births = slots[recent], births[recent]


def owners():
    """The owner of each column, from the table at the top of columns.py."""
    rows = re.findall(r"^\| (`.*?) +\| `(.*?)`", columns.__doc__, re.MULTILINE)
    return {name: SERVER / owner for names, owner in rows for name in re.findall(r"\w+", names)}


class Source:
    """Finds a file's uses of the index's columns, also through a local name for one."""

    def __init__(self, text):
        self._nodes, self._aliases = list(ast.walk(ast.parse(text))), {}
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                names, values = (getattr(n, "elts", [n]) for n in (node.targets[0], node.value))
                for name, value in zip(names, values, strict=False):
                    # A slice shares the column's memory, but any other subscript makes a copy.
                    if isinstance(getattr(value, "slice", None), ast.Slice):
                        value = value.value
                    if isinstance(name, ast.Name) and (column := self._column(value)):
                        self._aliases[name.id] = column

    def written(self):
        stores = [n for n in self._nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        targets = [n.value for n in stores if isinstance(n, ast.Subscript)]
        targets += [n for n in stores if isinstance(n, ast.Attribute)]
        return set(map(self._column, targets)) - {None}

    def compared_with_a_number(self):
        compares = [n for n in self._nodes if isinstance(n, ast.Compare)]
        lefts = [n.left for n in compares if ast.unparse(n.comparators[0]).lstrip("-").isdigit()]
        return {self._column(n) for left in lefts for n in ast.walk(left)} - {None}

    def _column(self, node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("index"):
            return node.attr
        return self._aliases.get(node.id) if isinstance(node, ast.Name) else None


def test_every_column_has_an_owner():
    arrays = {name for name, value in vars(Index(1)).items() if isinstance(value, np.ndarray)}
    assert set(owners()) == arrays


def test_only_its_owner_writes_a_column():
    writers = {
        (column, path)
        for path in SOURCES
        for column in Source(path.read_text()).written() & owners().keys()
    }
    assert {column for column, _ in writers} >= {"ram", "flash", "holds", "record", "rank"}
    assert not {(c, path) for c, path in writers if not path.is_relative_to(owners()[c])}


def test_a_state_is_tested_only_by_its_name():
    states = {"ram", "flash", "holds"}
    readers = [p for p in SOURCES if Source(p.read_text()).compared_with_a_number() & states]
    assert readers == [SERVER / "blocks/states.py"]
