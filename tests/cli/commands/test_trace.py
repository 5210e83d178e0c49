import gzip

import pytest

from kvstore_cli.errors import CommandError
from kvstore_cli.traffic.trace import read_trace

PLAIN = (
    b'{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]}\n'
    b'{"timestamp": 40, "input_length": 600, "output_length": 5, "hash_ids": [7, 3]}\n'
)
WINDOWS = b"\xef\xbb\xbf" + PLAIN.replace(b"\n", b"\r\n")


@pytest.fixture
def read(tmp_path):
    def read(data, limit=None):
        (tmp_path / "trace").write_bytes(data)
        return read_trace(tmp_path / "trace", limit)

    return read


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        WINDOWS,
        PLAIN.rstrip(),
        PLAIN.replace(b"\n", b"\r"),
        b"\n" + PLAIN.replace(b"\n", b"\n \t\n"),
        gzip.compress(WINDOWS, mtime=0),
    ],
    ids=["plain", "windows", "no last newline", "cr", "blank lines", "gzip"],
)
def test_every_way_of_saving_reads_the_same(read, data):
    trace = read(data)
    requests = [(request.timestamp_ms, request.blocks.tolist()) for request in trace.requests]
    assert requests == [(0, [0, 1, 2]), (40, [0, 3])]
    assert (trace.blocks, trace.distinct_blocks) == (5, 4)
    assert trace.unlimited_hit_rate == pytest.approx(0.2)


def test_an_id_after_another_prefix_is_another_block(write_trace):
    assert read_trace(write_trace([[1, 5], [2, 5], [1, 5, 5]])).distinct_blocks == 5


def test_ids_may_be_hashes_of_any_width(write_trace):
    big = 2**64
    assert read_trace(write_trace([[big], [big + 1], [-1], [big]])).distinct_blocks == 3


def test_a_limit_counts_requests_and_stops_reading(read):
    assert len(read(b"\n\n" + PLAIN + b"cut sho", limit=2).requests) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"hash_ids": [1, 2', "one JSON object"),
        (b"[1, 2]", "one JSON object"),
        (b"\xff\xfe{\0", "UTF-8"),
        (b'{"ids": [1]}', 'no "hash_ids"'),
        (b'{"hash_ids": 4}', "integers, but has 4"),
        (b'{"hash_ids": [1, 2.5]}', "integers, but has 2.5"),
        (b'{"hash_ids": [true]}', "integers, but has True"),
        (b'{"hash_ids": [1], "hits": 2}', '"hits" is 2, but there are 1'),
        (b'{"hash_ids": [1], "matches": -1}', '"matches" must be a whole number'),
        (b'{"hash_ids": [1], "pending": 1}', "true or false, not 1"),
        (b'{"hash_ids": [1], "timestamp": "noon"}', "milliseconds, not 'noon'"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(CommandError, match=f"line 4: .*{cause}"):
        read(PLAIN + b"\n" + line + b"\n" + PLAIN)


@pytest.mark.parametrize("data", [b"", b"\n", b'{"hash_ids": []}'])
def test_a_trace_without_blocks_is_refused(read, data):
    with pytest.raises(CommandError, match="no request with a block"):
        read(data)


def test_a_cut_gzip_file_is_not_taken_for_a_short_trace(read):
    with pytest.raises(CommandError, match="damaged gzip"):
        read(gzip.compress(PLAIN)[:-6])


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(CommandError, match=r"absent\.jsonl: No such file"):
        read_trace(tmp_path / "absent.jsonl")


def test_a_store_can_have_had_no_more_blocks_before_the_trace_than_it_has_room_for(read):
    trace = read(b'{"hash_ids": [1, 2, 3], "hits": 3}\n{"hash_ids": [4, 5], "hits": 1}')
    assert [trace.hit_rate([0, 0], capacity) for capacity in (2, 4, 100)] == [0.4, 0.8, 0.8]


def test_pending_blocks_hit_only_if_the_earlier_request_hit_them_too(read):
    line = b'{"hash_ids": [1, 2], "hits": 0%s}\n'
    trace = read(line % b"" * 2 + line % b', "pending": true')
    assert trace.hit_rate([0, 0, 2], 9) == 0
    assert trace.hit_rate([0, 2, 2], 9) == 4 / 6
