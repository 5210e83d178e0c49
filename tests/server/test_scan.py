"""The arithmetic of attention, without a node."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore.attention import ITEM_BYTES, Attention, BlockShape
from kvstore.checksums import hash_each
from kvstore_server.admission.control import LOCAL
from kvstore_server.attention.attender import _Call
from kvstore_server.attention.scan import scan
from tests.attention import SHAPE, assert_attends, kv_blocks, some_queries

shapes = st.builds(
    BlockShape,
    dtype=st.sampled_from(sorted(ITEM_BYTES)),
    kv_heads=st.integers(1, 4),
    block_tokens=st.sampled_from([1, 7, 64, 256]),
    head_dim=st.sampled_from([1, 5, 64]),
)


def views(blocks):
    return [memoryview(block.tobytes()) for block in blocks]


@settings(max_examples=40)
@given(
    shapes,
    st.integers(1, 9),
    st.sampled_from([0, 0.1, 30]),
    st.lists(st.integers(0, 2), min_size=1),
)
def test_parts_merge_to_the_whole_however_the_blocks_are_dealt(shape, count, scale, dealt):
    blocks, numbers = kv_blocks(len(dealt), shape)
    queries = some_queries(shape.kv_heads, count, shape)
    parts = [Attention.over_nothing(queries)] * 2
    for holder in set(dealt):
        its = views(blocks[np.equal(dealt, holder)])
        attention, hashes = scan(its, shape, queries * np.float32(scale))
        assert np.array_equal(hashes, hash_each(its))
        parts.insert(holder, attention)
    assert_attends(Attention.merge(parts), numbers, queries, scale)


def test_tiny_blocks_are_not_all_taken_in_one_step():
    """They never release the GIL, so the node's other calls would wait for the whole step."""
    shape = BlockShape("float32", 1, 1, 1)
    steps = _Call(np.zeros((16_384, 2)), shape, some_queries(1, 1, shape), 0, LOCAL, 0).steps()
    assert max(step.stop - step.start for step in steps) <= 1024


def test_every_float16_is_read_as_itself():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    block = np.stack([np.zeros_like(values), values])
    shape = BlockShape("float16", 1, 1, len(values))
    attention, _ = scan(views([block]), shape, np.zeros((1, 1, len(values)), np.float32))
    np.testing.assert_array_equal(attention.output.ravel(), values.astype(np.float32))


@pytest.mark.parametrize("query", [1, 2.0**-30, 2.0**16, 2.0**100])
def test_every_float16_key_is_read_as_itself(query):
    keys = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    keys = keys[np.isfinite(keys)]
    queries = np.full((len(keys), 1, 1), query, np.float32)
    shape = BlockShape("float16", len(keys), 1, 1)
    attention, _ = scan(views([np.stack([keys, keys])]), shape, queries)
    np.testing.assert_array_equal(attention.log_sum_exp.ravel(), keys * queries.ravel())


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 65504, 6e-8])
def test_one_odd_float16_among_ordinary_ones(odd):
    (block := np.ones((2, 500), np.float16))[1, 123] = odd
    shape = BlockShape("float16", 1, 1, 500)
    attention, _ = scan(views([block]), shape, np.zeros((1, 1, 500), np.float32))
    np.testing.assert_array_equal(attention.output.ravel(), block[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("outputs", "sums", "expected"),
    [
        ((60_000, 0.001), (-50, 0), 0.001),  # a part with no weight leaves no trace
        ((3e38, -3e38), (0, 0), 0),
        ((1, 3), (1e8, 1e8), 2),  # float32 cannot add log(2) to that
    ],
)
def test_a_merge_of_extremes_in_either_order(outputs, sums, expected):
    parts = [
        Attention(np.float32([[o]]), np.float32([s])) for o, s in zip(outputs, sums, strict=True)
    ]
    for order in parts, parts[::-1]:
        assert Attention.merge(order).output.item() == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_any_bytes_can_be_scanned_without_a_warning():
    noise = np.random.default_rng(0).bytes(SHAPE.block_bytes)
    attention, _ = scan([memoryview(noise)], SHAPE, some_queries(SHAPE.kv_heads))
    assert np.isnan(Attention.merge([attention, attention]).output).any()
