"""The arithmetic of attention over blocks, for a thread. NumPy releases the GIL in each step.

It goes a *tile* at a time: as many blocks as stay in the CPU's cache while they are hashed, widened
to float32 and multiplied. So each byte comes from RAM once.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstore import checksums
from kvstore.arrays import Hashes
from kvstore.attention import FLOAT, Attention, BlockShape, Floats

_TILE_NUMBERS = 256 << 10  # of keys and values, and again of scores
# The bits of a 16-bit number are moved into place as an integer, which NumPy does with vector
# instructions. Its own conversion of float16 takes seven times as long, and it has no bfloat16.
_STORED_AS = {"bfloat16": "<i2", "float16": "<i2", "float32": "<i4"}
_FLOAT16_BITS = np.uint32(0x8FFFE000).astype(np.int32)  # the sign, then exponent and fraction
_FLOAT16_BIAS = np.float32(2.0 ** (127 - 15))
_FLOAT16_INFINITY = 2.0**16  # what its exponent comes to, read as any other


def scan(
    blocks: Sequence[memoryview], shape: BlockShape, queries: Floats
) -> tuple[Attention, Hashes]:
    """The attention of [kv_heads, queries, head_dim] over the blocks, and each block's hash.

    The caller must check the hashes before it uses the attention.
    """
    heads, tokens, width = shape.kv_heads, shape.block_tokens, shape.head_dim
    scores_each = heads * queries.shape[1] * tokens
    step = min(max(_TILE_NUMBERS // max(shape.numbers, scores_each), 1), len(blocks))
    room, stored_as = np.empty(step * shape.numbers, "<i4"), np.dtype(_STORED_AS[shape.dtype])
    softmax, hashes = _Softmax(queries), []
    with np.errstate(all="ignore"):  # stored numbers may be anything
        for start in range(0, len(blocks), step):
            some = blocks[start : start + step]
            tile = room[: len(some) * shape.numbers].reshape(2 * heads, len(some), -1)
            hashes.append(checksums.hash_each(some))
            for number, block in enumerate(some):
                tile[:, number] = np.ndarray((2 * heads, tokens * width), stored_as, block)
            softmax.add(*_as_float32(tile, shape.dtype).reshape(2, heads, -1, width))
        return softmax.result(), np.concatenate(hashes)


def _as_float32(bits: NDArray[np.int32], dtype: str) -> Floats:
    """In place."""
    numbers = bits.view(FLOAT)
    if dtype == "bfloat16":
        bits <<= 16
    elif dtype == "float16":
        bits <<= 13
        bits &= _FLOAT16_BITS
        numbers *= _FLOAT16_BIAS
        if max(numbers.max(), -numbers.min()) >= _FLOAT16_INFINITY:
            bits[abs(numbers) >= _FLOAT16_INFINITY] |= 0x7F800000
    return numbers


class _Softmax:
    """Running sums, each relative to the highest score so far, so that none overflows."""

    def __init__(self, queries: Floats) -> None:
        self._queries = queries
        self._highest = np.full((*queries.shape[:2], 1), np.finfo(FLOAT).min)
        self._weights, self._values = np.zeros_like(self._highest), np.zeros_like(queries)

    def add(self, keys: Floats, values: Floats) -> None:
        scores = self._queries @ keys.transpose(0, 2, 1)
        highest = np.maximum(scores.max(axis=2, keepdims=True), self._highest)
        scores -= highest
        weights, shrink = np.exp(scores, out=scores), np.exp(self._highest - highest)
        self._weights = self._weights * shrink + weights.sum(axis=2, keepdims=True)
        self._values *= shrink
        self._values += weights @ values
        self._highest = highest

    def result(self) -> Attention:
        sums = self._highest + np.log(self._weights)
        return Attention(self._values / self._weights, sums[..., 0])
