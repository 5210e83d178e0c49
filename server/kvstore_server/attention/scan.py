"""The arithmetic of attention over blocks, for a thread. NumPy releases the GIL in each step.

It goes a *tile* at a time: some blocks that stay in the CPU's last cache while they are widened to
float32, hashed and multiplied. So each byte comes from RAM once. Smaller tiles would fit a quicker
cache, but the threads would lose more than that in passing the GIL to and fro.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvstore import checksums
from kvstore.arrays import Hashes
from kvstore.attention import FLOAT, Attention, BlockShape, Floats

_TILE_NUMBERS = 1 << 20  # of keys and values, and again of scores
_FEW_ROWS = 4  # so many are quicker to multiply one by one
# A 16-bit number is moved to the upper half of a float32 as an integer, which NumPy does with
# vector instructions. It converts float16 seven times as slowly, and has no bfloat16.
_STORED_AS = {"bfloat16": "<u2", "float16": "<u2", "float32": "<u4"}
_FLOAT16_BITS = np.uint32(0x8FFFE000).astype(np.int32)  # the sign, then exponent and fraction
# Its exponent keeps its own bias, so it reads as so many times too small. The other factor of each
# product, which has far fewer numbers, makes up for that.
_FLOAT16_GAIN = 2.0 ** (127 - 15)
_FLOAT16_INFINITY = 2.0**16 / _FLOAT16_GAIN  # what its exponent comes to, read as any other


def scan(
    blocks: Sequence[memoryview], shape: BlockShape, queries: Floats
) -> tuple[Attention, Hashes]:
    """The attention of [kv_heads, queries, head_dim] over the blocks, and each block's hash.

    The caller must check the hashes before it uses the attention.
    """
    heads, tokens, width = shape.kv_heads, shape.block_tokens, shape.head_dim
    scores_each = heads * queries.shape[1] * tokens
    step = min(max(_TILE_NUMBERS // max(shape.numbers, scores_each), 1), len(blocks))
    room, stored_as = np.empty(step * shape.numbers + 1, "<i4"), np.dtype(_STORED_AS[shape.dtype])
    # A 16-bit integer that is widened two bytes off fills the upper half of one word, and zeroes
    # the lower half of the next. So the copy into the tile is also the shift.
    room[0], offset = 0, room.itemsize - stored_as.itemsize
    softmax, hashes = _Softmax(queries, _FLOAT16_GAIN if shape.dtype == "float16" else 1), []
    with np.errstate(all="ignore"):  # stored numbers may be anything
        for start in range(0, len(blocks), step):
            some = blocks[start : start + step]
            tile = np.ndarray((2 * heads, len(some), tokens * width), "<u4", room, offset)
            for number, block in enumerate(some):
                tile[:, number] = np.ndarray((2 * heads, tokens * width), stored_as, block)
            hashes.append(checksums.hash_each(some))
            softmax.add(*_as_float32(room[: tile.size], shape.dtype).reshape(2, heads, -1, width))
        return softmax.result(), np.concatenate(hashes)


def _as_float32(bits: NDArray[np.int32], dtype: str) -> Floats:
    """In place. A bfloat16 is the upper half of a float32 already."""
    numbers = bits.view(FLOAT)
    if dtype == "float16":
        # Before the shift, an infinity or a NaN reads as 2**121 or more, so its square overflows.
        # That takes one pass to see, and the exact test takes two.
        has_large = not np.isfinite(numbers.dot(numbers))
        bits >>= 3
        bits &= _FLOAT16_BITS
        if has_large and max(numbers.max(), -numbers.min()) >= _FLOAT16_INFINITY:
            bits[abs(numbers) >= _FLOAT16_INFINITY] |= 0x7F800000
    return numbers


def _product(rows: Floats, matrices: Floats) -> Floats:
    """For each head. BLAS repacks a matrix to multiply it by several rows, but not by one."""
    if rows.shape[1] > _FEW_ROWS:
        return rows @ matrices
    return (rows[:, :, None] @ matrices[:, None])[:, :, 0]


class _Softmax:
    """Running sums, each relative to the highest score so far, so that none overflows."""

    def __init__(self, queries: Floats, gain: float) -> None:
        """The keys and values that it is given are `gain` times too small."""
        self._gain = np.float32(gain)
        self._would_overflow = float(abs(queries).max()) * gain > float(np.finfo(FLOAT).max)
        self._queries = queries if self._would_overflow else queries * self._gain
        self._highest = np.full((*queries.shape[:2], 1), np.finfo(FLOAT).min)
        self._weights, self._values = np.zeros_like(self._highest), np.zeros_like(queries)

    def add(self, keys: Floats, values: Floats) -> None:
        if self._would_overflow:
            keys = keys * self._gain
        scores = _product(self._queries, keys.transpose(0, 2, 1))
        highest = np.maximum(scores.max(axis=2, keepdims=True), self._highest)
        scores -= highest
        weights, shrink = np.exp(scores, out=scores), np.exp(self._highest - highest)
        self._weights = self._weights * shrink + weights.sum(axis=2, keepdims=True)
        if self._gain != 1:
            weights *= self._gain
        self._values *= shrink
        self._values += _product(weights, values)
        self._highest = highest

    def result(self) -> Attention:
        sums = self._highest + np.log(self._weights)
        return Attention(self._values / self._weights, sums[..., 0])
