"""Blocks of keys and values, and attention over them computed the plain way."""

import numpy as np

from kvstore_client import BlockShape

SHAPE = BlockShape("bfloat16", kv_heads=2, block_tokens=16, head_dim=32)


def kv_blocks(count, shape=SHAPE, seed=0):
    """Random blocks as they are stored, and the numbers that those stand for."""
    size = count, 2, shape.kv_heads, shape.block_tokens, shape.head_dim
    numbers = np.random.default_rng(seed).standard_normal(size, np.float32)
    if shape.dtype != "bfloat16":
        return (stored := numbers.astype(shape.dtype)), stored
    bits = numbers.view(np.uint32)
    return (bits >> 16).astype(np.uint16), (bits & 0xFFFF0000).view(np.float32)


def some_queries(heads=4, tokens=3, shape=SHAPE, seed=1):
    return np.random.default_rng(seed).standard_normal((heads, tokens, shape.head_dim), np.float32)


def assert_attends(found, numbers, queries, scale=None):
    assert found is not None
    _, _, kv_heads, _, width = numbers.shape
    by_head = numbers.astype(float).transpose(1, 2, 0, 3, 4).reshape(2, kv_heads, -1, width)
    keys, values = by_head.repeat(len(queries) // kv_heads, axis=1)
    scores = np.einsum("hqd,htd->hqt", queries, keys) * (width**-0.5 if scale is None else scale)
    sums = np.logaddexp.reduce(scores, axis=2)
    np.testing.assert_allclose(found.log_sum_exp, sums, rtol=1e-5, atol=1e-5)
    output = np.exp(scores - sums[..., None]) @ values
    np.testing.assert_allclose(found.output, output, atol=1e-5 * max(abs(scores).max(), 1))
