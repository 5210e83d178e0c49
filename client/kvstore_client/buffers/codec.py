"""The `lossless` codec, for one block. docs/compression.md specifies its format.

The high byte of a 16-bit float has about 3 bits of information, and the low byte has 8. So the even
and the odd bytes go apart, into two *planes*, and each plane is Huffman-coded. KV has no repeats to
speak of, so zstd is set to spend next to no time looking for them.
"""

import struct
import threading
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_64

from kvstore.arrays import Bytes
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore.views import copy
from kvstore_client.deadline import Deadline

_MAGIC = b"\x89KVZ\r\n\x1a\x01"
_HEADER = struct.Struct("<8sIQ")  # the magic, and the size and the hash of the decoded block
_PLANE_BYTES = 128 << 10  # zstd's largest block; a segment's two planes stay in the CPU's cache
_SEGMENT_BYTES = 2 * _PLANE_BYTES
_MOST_GAIN = _PLANE_BYTES // 4  # a plane's length alone takes four bytes
_SAMPLE_BYTES, _SAMPLED_FROM_BYTES = 2 << 10, 32 << 10
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    min_match=7,
    hash_log=6,
    chain_log=6,
    search_log=1,
    window_log=17,
)

Stored = bytes | memoryview


class _MalformedError(Exception):
    pass


class _Zstd(threading.local):
    """A context may be used by only one thread at a time."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def encode(block: memoryview, deadline: Deadline) -> Stored:
    """A block that would not shrink is stored as it is, unless it could pass for an encoded one."""
    table, hasher, lengths = _length_table(len(block)), xxh3_64(), []
    end = _HEADER.size + table.size
    stored = np.empty(end + len(block), np.uint8)
    for segment, words in _segments(block, deadline):
        hasher.update(segment)
        for half in words, words >> 8:
            plane = stored[end : end + len(words)]
            plane[:] = half
            lengths.append(_compress_in_place(plane))
            end += lengths[-1]
    if len(block) % 2:
        stored[end], end = block[-1], end + 1
    if end >= len(block) and not is_encoded(block):
        return block
    _HEADER.pack_into(stored.data, 0, _MAGIC, len(block), hasher.intdigest())
    table.pack_into(stored.data, _HEADER.size, *lengths)
    return stored.data[:end]


def _compress_in_place(plane: Bytes) -> int:
    """Returns its new length. Half of all planes are noise, which a sample shows sooner."""
    if len(plane) >= _SAMPLED_FROM_BYTES:
        sample = plane[:: len(plane) // _SAMPLE_BYTES | 1].tobytes()  # odd, to meet every channel
        if len(_zstd.compress(sample)) >= len(sample):
            return len(plane)
    frame = _zstd.compress(plane.data)
    if len(frame) < len(plane):
        plane.data[: len(frame)] = frame
    return min(len(frame), len(plane))


def is_encoded(stored: Stored) -> bool:
    return stored[: len(_MAGIC)] == _MAGIC


def decoded_size(stored: Stored) -> int:
    """As the stored bytes state it. It is 0 if they state none that they could have."""
    if not is_encoded(stored):
        return len(stored)
    size: int = _HEADER.unpack_from(stored)[1] if len(stored) >= _HEADER.size else 0
    return size if size <= min(MAX_BLOCK_BYTES, len(stored) * _MOST_GAIN) else 0


def decode(stored: Stored, out: memoryview, deadline: Deadline) -> bool:
    """Whether `out` now has the block. Its size bounds the work, whatever the bytes claim."""
    if not 0 < decoded_size(stored) == len(out):
        return False
    if not is_encoded(stored):
        for span in _spans(len(out), deadline):
            copy(out[span], memoryview(stored)[span])
        return True
    try:
        stated: int = _HEADER.unpack_from(stored)[2]
        return _merge_planes(memoryview(stored), out, deadline) == stated
    except (zstandard.ZstdError, struct.error, _MalformedError):
        return False


def _merge_planes(stored: memoryview, out: memoryview, deadline: Deadline) -> int:
    """Returns the hash of the block."""
    hasher, planes = xxh3_64(), _planes(stored, len(out))
    if len(out) % 2:
        out[-1] = stored[-1]
    for segment, words in _segments(out, deadline):
        low, high = (_decompress(next(planes), len(words)) for _ in range(2))
        np.multiply(high, np.uint16(256), out=words, dtype=np.uint16)
        words |= low
        hasher.update(segment)
    return hasher.intdigest()


def _segments(
    block: memoryview, deadline: Deadline
) -> Iterator[tuple[memoryview, NDArray[np.uint16]]]:
    """Each as bytes, and as words, which leave out an odd last byte."""
    for span in _spans(len(block), deadline):
        segment = block[span]
        yield segment, np.frombuffer(segment, "<u2", len(segment) // 2)


def _spans(size: int, deadline: Deadline) -> Iterator[slice]:
    """Where each segment lies, for as long as there is time."""
    for start in range(0, size, _SEGMENT_BYTES):
        deadline.check()
        yield slice(start, start + _SEGMENT_BYTES)


def _length_table(size: int) -> struct.Struct:
    return struct.Struct(f"<{2 * -(-size // _SEGMENT_BYTES)}I")


def _planes(stored: memoryview, size: int) -> Iterator[memoryview]:
    table = _length_table(size)
    first = _HEADER.size + table.size
    bounds = list(accumulate(table.unpack_from(stored, _HEADER.size), initial=first))
    if bounds[-1] + size % 2 != len(stored):
        raise _MalformedError
    return (stored[start:stop] for start, stop in pairwise(bounds))


def _decompress(plane: memoryview, size: int) -> Bytes:
    if len(plane) == size:
        return np.frombuffer(plane, np.uint8)
    # zstandard allocates whatever a frame says, even if it is given a smaller limit.
    if zstandard.frame_content_size(plane) != size:
        raise _MalformedError
    return np.frombuffer(_zstd.decompress(plane), np.uint8)
