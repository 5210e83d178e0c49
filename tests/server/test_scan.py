"""The arithmetic of attention, without a node."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore.attention import ITEM_BYTES, Attention, BlockShape
from kvstore.checksums import hash_each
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


def test_every_float16_is_read_as_itself():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    block = np.stack([np.zeros_like(values), values])
    shape = BlockShape("float16", 1, 1, len(values))
    attention, _ = scan(views([block]), shape, np.zeros((1, 1, len(values)), np.float32))
    np.testing.assert_array_equal(attention.output.ravel(), values.astype(np.float32))


@pytest.mark.filterwarnings("error")
def test_any_bytes_can_be_scanned_without_a_warning():
    noise = np.random.default_rng(0).bytes(SHAPE.block_bytes)
    attention, _ = scan([memoryview(noise)], SHAPE, some_queries(SHAPE.kv_heads))
    assert np.isnan(Attention.merge([attention, attention]).output).any()
