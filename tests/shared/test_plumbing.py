import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore.arrays import batches, spans
from kvstore.units import parse_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor, copy_into, pieces, skip
from kvstore.wire import chunks

cuts = st.lists(st.binary(min_size=1, max_size=9), max_size=6)


@given(cuts, st.lists(st.integers(1, 9), max_size=6))
def test_bytes_survive_any_scatter_and_gather(parts, lengths):
    data, views = b"".join(parts), [memoryview(part) for part in parts]
    for fill in Cursor(views).read_into, lambda targets: copy_into(data, targets)[0]:
        targets = [bytearray(length) for length in lengths]
        left = fill([memoryview(target) for target in targets])
        assert b"".join(targets) == data[: sum(lengths)].ljust(sum(lengths), b"\0")
        assert sum(map(len, left)) == max(sum(lengths) - len(data), 0)
    assert b"".join(itertools.chain.from_iterable(pieces(views, 4))) == data
    assert b"".join(skip(views, 5)) == data[5:]


@given(st.lists(st.integers(1, 20), max_size=40), st.integers(1, 50))
def test_batches_cover_everything_within_the_limit(sizes, limit):
    runs = [sizes[run] for run in batches(np.array(sizes, np.int32), limit)]
    assert list(itertools.chain.from_iterable(runs)) == sizes
    assert all(len(run) == 1 or 0 < sum(run) <= limit for run in runs)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 3)), max_size=8))
def test_spans_hold_the_extents_in_order(extents):
    offsets, sizes = np.array(extents, np.int64).reshape(-1, 2).T
    data = bytes(range(10))
    expected = b"".join(data[start : start + size] for start, size in extents)
    assert b"".join(spans(memoryview(data), offsets, sizes)) == expected


@pytest.mark.parametrize("size", [1, 126, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
def test_chunks_are_ordinary_protobuf(size):
    data = bytes([size % 251]) * size
    raw = chunks.encode([memoryview(data)])
    assert raw == pb.GetReply(data=data).SerializeToString()
    assert chunks.decode(pb.GetReply, raw) == (None, data)
    message, payload = chunks.decode(
        pb.PutRequest, raw + pb.PutRequest(keys=b"k").SerializeToString()
    )
    assert (message.keys, payload) == (b"k", data)


@pytest.mark.parametrize("text", ["64G", "64g", "64Gi", "64GiB", " 64 GiB ", "64gib", "0.0625T"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 64 << 30


@pytest.mark.parametrize("text", ["", "1,5G", "64 G B", "-1G", "G", "64XB", "1e3G"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize("module", ["kvstore_client", "kvstore_cli.main"])
def test_the_client_loads_nothing_heavy(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"aiohttp", "cryptography", "matplotlib", "torch", "transformers", "vllm"}
    assert not heavy.intersection(loaded)
