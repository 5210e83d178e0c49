"""The codec's format, by itself."""

import struct
import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from kvstore_client.buffers import codec, coded
from kvstore_client.deadline import Deadline
from tests.blocks import KIB, MIB, contents, floats

MAGIC = bytes.fromhex("894b565a0d0a1a01")


def encode(block):
    return bytes(codec.encode(memoryview(block), Deadline(60)))


def decode(stored):
    return coded.decoded(stored, Deadline(60))


def by_the_book(block, size=None, planes=None):
    """As docs/compression.md specifies it, with zstd's own default settings."""
    even = block[: len(block) // 2 * 2]
    segments = [even[start : start + 256 * KIB] for start in range(0, len(block), 256 * KIB)]
    halves = [segment[byte::2] for segment in segments for byte in (0, 1)]
    planes = planes or [min(half, zstandard.compress(half), key=len) for half in halves]
    header = MAGIC + struct.pack("<IQ", size or len(block), xxh3_64_intdigest(block))
    lengths = b"".join(struct.pack("<I", len(plane)) for plane in planes)
    return header + lengths + b"".join(planes) + block[len(even) :]


KINDS = {
    "floats": lambda size: floats(1, size).tobytes(),
    "noise": lambda size: contents(1, size).tobytes(),
    "zeros": bytes,
    "noise behind the magic": lambda size: (MAGIC + contents(1, size).tobytes())[:size],
    "encoded already": lambda size: encode(floats(1, size).tobytes()),
}
sizes = st.integers(1, 3000) | st.builds(
    lambda n, off: n * 256 * KIB + off, st.integers(1, 2), st.integers(-2, 2)
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(size=sizes)
@example(size=len(MAGIC))
@example(size=256 * KIB + 1)
def test_any_block_comes_back(kind, size):
    block = KINDS[kind](size)
    assert decode(encode(block)) == decode(by_the_book(block)) == block


@pytest.mark.parametrize("size", [1, 512, 64 * KIB, 3 * MIB + 1])
def test_a_block_that_does_not_shrink_does_not_grow(size):
    block = contents(1, size).tobytes()
    assert encode(block) == block


@pytest.mark.parametrize("size", [32 * KIB, 2 * MIB])
def test_bfloat16_shrinks(size):
    assert size / len(encode(floats(1, size).tobytes())) > 1.43


def test_a_block_that_only_begins_with_noise_shrinks():
    assert len(encode(contents(1, 16 * KIB).tobytes() + bytes(240 * KIB))) < 64 * KIB


def test_a_stored_block_keeps_opening():
    stored = (
        "894b565a0d0a1a01c9000000d820768346cf87a71100000011000000"
        "28b52ffd2064450000106b6b01003f012c28b52ffd206445000010767601003f012c21"
    )
    assert decode(bytes.fromhex(stored)) == b"kv" * 100 + b"!"


@settings(max_examples=400)
@given(st.data())
def test_damage_gives_a_miss_or_the_block(data):
    stored = bytearray(encode(block := floats(1, 4097).tobytes()))
    at = data.draw(st.integers(len(MAGIC), 60) | st.integers(len(MAGIC), len(stored)))
    stored[at : at + data.draw(st.sampled_from([1, 4, 10_000]))] = data.draw(st.binary(max_size=4))
    out = bytearray(len(block))
    assert not codec.decode(bytes(stored), memoryview(out), Deadline(60)) or out == block


@pytest.mark.parametrize("kind", ["floats", "noise"])
def test_decoding_stops_within_a_block(kind):
    class Ending(Deadline):
        def check(self):
            if out[:KIB].any():
                self.cancel()
            return super().check()

    stored, out = encode(KINDS[kind](4 * MIB)), np.zeros(4 * MIB, np.uint8)
    with pytest.raises(TimeoutError):
        codec.decode(stored, out.data, Ending(60))
    assert not out[MIB:].any()


def unsized(data):
    return zstandard.ZstdCompressor(write_content_size=False).compress(data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: by_the_book(bytes(100), planes=[zstandard.compress(bytes(64 * MIB))] * 2),
        lambda: by_the_book(bytes(100), planes=[unsized(bytes(64 * MIB))] * 2),
        lambda: by_the_book(bytes(100), size=2**32 - 1),
        lambda: by_the_book(bytes(100), size=200 * MIB),
        lambda: MAGIC + b"short",
    ],
    ids=["a large plane", "a plane of no stated size", "4 GiB", "200 MiB", "no header"],
)
def test_what_the_bytes_claim_takes_no_memory(make):
    stored = make()
    tracemalloc.start()
    try:
        assert not codec.decode(stored, np.empty(100, np.uint8).data, Deadline(60))
        assert decode(stored) is None
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
