"""The node's counts by cache, and which descriptions it keeps."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import ProtocolError, names
from kvstore.caches import MAX_DESCRIPTIONS, cache_tag
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import checks
from kvstore_server.erasure.descriptions import Description, Descriptions
from kvstore_server.index import sources
from kvstore_server.index.sources import Sources

TAGS = st.sampled_from([0, 1, 0xFFFF])
BLOCKS = st.tuples(st.sampled_from([1, 0xFFFFFFFE]), TAGS, TAGS, st.integers(1, 256 << 20))


def by_cache(table):
    models, tags, *sums = (column.tolist() for column in table.by_cache())
    return dict(zip(zip(models, tags, strict=True), zip(*sums, strict=True), strict=True))


@settings(max_examples=60)
@given(st.lists(st.tuples(st.lists(BLOCKS, min_size=1, max_size=12), st.integers(0, 12))))
def test_the_totals_are_those_of_the_blocks(puts):
    table, blocks, held, hits = Sources(), Counter(), Counter(), Counter()
    for put, removed in puts:
        models, writers, tags, sizes = np.array(put).T
        sizes = sizes.astype(np.int32)
        given = (int(each[0]) if len(set(each)) == 1 else each for each in (writers, tags))
        numbers = np.full(len(put), table.take(models.astype(np.uint32), *given, sizes), np.uint16)
        table.count_hits(numbers)
        table.give(numbers[:removed], sizes[:removed])
        for row, (model, _, tag, size) in enumerate(put):
            hits[model, tag] += 1
            blocks[model, tag] += row >= removed
            held[model, tag] += size * (row >= removed)
    assert by_cache(table) == {cache: (blocks[cache], held[cache], hits[cache]) for cache in hits}


def test_a_cache_keeps_its_hits_when_its_old_writers_are_forgotten():
    table, model, size = Sources(), np.ones(1, np.uint32), np.ones(1, np.int32)
    table.take(model, 0, 7, size)
    writers = np.arange(1, sources.MAX_SOURCES - 1, dtype=np.uint32)
    numbers = table.take(model.repeat(len(writers)), writers, 7, sizes := size.repeat(len(writers)))
    table.count_hits(numbers)
    table.give(numbers, sizes)
    table.take(model, 0, 8, size)  # no number is free
    assert by_cache(table) == {(1, 7): (1, 1, len(writers)), (1, 8): (1, 1, 0)}


def description(number):
    return Description("model", f"{number:012x}", {"number": str(number)})


@pytest.fixture
def node():
    node = SimpleNamespace(now=0.0, sources=Sources())
    node.descriptions = Descriptions(node, lambda: node.now)
    node.kept = lambda: {int(each.id, 16) for each in node.descriptions}
    node.store_block = lambda number: node.sources.take(
        np.array([names.tag("model")], np.uint32),
        *(0, cache_tag(description(number).id), np.ones(1, np.int32)),
    )
    return node


def test_a_description_stays_while_it_is_renewed_or_has_blocks(node):
    node.descriptions.learn(map(description, range(3)))
    node.store_block(0)
    for node.now, kept in (3500, {0, 1, 2}), (3700, {0, 1}):
        node.descriptions.learn([description(1)])
        node.descriptions.tick()
        assert node.kept() == kept


def test_a_new_description_displaces_only_lapsed_ones_and_first_those_without_blocks(node):
    everyone = set(range(MAX_DESCRIPTIONS))
    assert not node.descriptions.learn(map(description, everyone))
    assert "limit" in node.descriptions.learn([description(1000)]) and node.kept() == everyone
    node.store_block(0)
    node.now = 100
    assert not node.descriptions.learn(map(description, [1000, 2, 1001]))
    assert node.kept() == everyone - {1, 3} | {1000, 1001}


@pytest.mark.parametrize(
    ("changes", "count", "words"),
    [
        ({"id": "xyz"}, 1, "hex"),
        ({"id": "0" * 12 + "\n"}, 1, "hex"),
        ({"model": ""}, 1, "model"),
        ({"fields": {"long": "x" * 4096}}, 1, "4096 bytes"),
        ({}, MAX_DESCRIPTIONS + 1, "more than 128"),
    ],
)
def test_a_bad_description_is_refused_with_its_cause(changes, count, words):
    cache = pb.CacheDescription(**description(1)._asdict() | changes)
    with pytest.raises(ProtocolError, match=words):
        checks.descriptions(pb.DescribeRequest(caches=[cache] * count))


def test_a_cache_tag_must_fit_its_record():
    with pytest.raises(ProtocolError, match="65535 at most"):
        checks.cache_tag(pb.PutRequest(cache=1 << 16))
