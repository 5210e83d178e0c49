"""Each method, on each lane."""

import array
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore_client import Client
from tests.blocks import KIB, MIB, chain, contents, figures, holds
from tests.nodes import ForkedNode


@pytest.fixture(
    scope="module", params=[1, pytest.param(2, marks=pytest.mark.long)], ids="{} shards".format
)
def node(request):
    with ForkedNode("--ram", "128MiB", f"--shards={request.param}") as node:
        yield node


@pytest.fixture
def client(node, connect, lane):
    return connect(node, lane=lane)


@pytest.fixture
def fresh(request, client):
    """Keys that no other test uses. Their blocks go afterwards, so that nothing is evicted."""
    made = []
    yield lambda count: made.append(chain(count, (request.node.name, len(made)))) or made[-1]
    for keys in made:
        client.delete(keys)


@pytest.mark.parametrize(
    ("count", "size"),
    [
        (1, 1),
        (1, 32 * KIB),
        (1, 32 * KIB + 1),
        (40_000, 100),
        (70, 23_040),
        (9, MIB + 1),
        (2, 9 * MIB),
    ],
)
def test_every_way_to_read_gives_what_was_put(client, fresh, count, size):
    keys, blocks = fresh(count), contents(count, size)
    assert client.match(keys) == 0 and not holds(client, keys, blocks).any()
    assert client.put(keys, blocks).all()
    assert client.match(keys) == count and holds(client, keys, blocks).all()
    assert client.get(keys) == (expected := [block.tobytes() for block in blocks])
    with client.view(keys) as views:
        assert all(view.readonly for view in views)
        assert list(map(bytes, views)) == expected


def test_gaps(client, fresh):
    keys, blocks = fresh(6), contents(6, 50 * KIB)
    client.put(keys[[0, 1, 3, 5]], blocks[[0, 1, 3, 5]])
    held = [True, True, False, True, False, True]
    assert client.match(keys) == 2
    assert client.contains(keys).tolist() == client.prefetch(keys).tolist() == held
    assert holds(client, keys, blocks).tolist() == held
    assert [block is not None for block in client.get(keys)] == held
    with client.view(keys) as views:
        assert [view is not None for view in views] == held
    assert client.delete(keys).tolist() == held
    assert client.get(keys[:1]) == [None]


def test_no_keys(client):
    none = chain(0)
    assert (client.match(none), client.get(none), client.flush()) == (0, [], True)
    for mask in client.put(none, []), client.get_into(none, np.empty((0, 5))), client.delete(none):
        assert mask.dtype == bool and not len(mask)


def test_the_first_write_wins(client, fresh):
    keys = fresh(2)
    assert client.put(keys[[0, 0]], [b"first", b"second"]).all()
    assert client.put(keys, [b"third", b"new"]).all()
    assert client.get(keys[[0, 1, 0]]) == [b"first", b"new", b"first"]


def test_no_bytes_are_sent_for_a_block_that_the_node_has(client, fresh, monkeypatch):
    keys, blocks, moved = fresh(4), contents(4, MIB), []
    client.put(keys[:3], blocks[:3])
    monkeypatch.setattr("kvstore_client.buffers.host.Rows.views", _spy(moved))
    assert client.put(keys, blocks).all()
    assert moved == [3]


def _spy(seen):
    from kvstore_client.buffers.host import Rows

    views = Rows.views
    return lambda self, which: seen.extend(which.tolist()) or views(self, which)


@pytest.mark.parametrize("count", [1, 2])
def test_a_buffer_of_another_size_is_a_logged_miss(client, fresh, caplog, count):
    client.put(keys := fresh(2), [b"abc", b"def"])
    out = [bytearray(4), bytearray(3)][:count]
    assert client.get_into(keys[:count], out).tolist() == [False, True][:count]
    assert "differ in size" in caplog.text
    assert client.get(keys) == [b"abc", b"def"]


segments = st.lists(st.sampled_from([0, 1, 777, 40 * KIB, MIB - 1]), min_size=1, max_size=4).filter(
    sum
)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(segments, min_size=1, max_size=4))
def test_blocks_may_be_cut_one_way_and_read_another(client, fresh, cuts):
    keys = fresh(len(cuts))
    blocks = [contents(1, sum(cut), seed)[0] for seed, cut in enumerate(cuts)]
    assert client.put(
        keys, [np.split(b, np.cumsum(c)) for b, c in zip(blocks, cuts, strict=True)]
    ).all()
    out = [[bytearray(size) for size in reversed(cut)] for cut in cuts]
    assert client.get_into(keys, out).all()
    assert list(map(b"".join, out)) == [block.tobytes() for block in blocks]
    client.delete(keys)


def test_more_segments_than_one_system_call_takes(client, fresh):
    keys, blocks = fresh(2), contents(2, 3000 * 40).reshape(2, 3000, 40)
    assert client.put(keys, [list(block) for block in blocks]).all()
    out = np.zeros_like(blocks)
    assert client.get_into(keys, [list(block) for block in out]).all()
    assert np.array_equal(out, blocks)


@pytest.mark.parametrize(
    "strided",
    [
        lambda a: a[::2],
        lambda a: a.swapaxes(0, 1),
        lambda a: a[..., ::3],
        lambda a: a[::-1],
        np.transpose,
    ],
)
def test_strided_arrays(client, fresh, strided):
    whole = np.random.default_rng(0).random((4, 3, 600), np.float32)
    source, out = strided(whole), strided(np.zeros_like(whole))
    assert client.put(keys := fresh(len(source)), source).all()
    assert client.get_into(keys, out).all() and np.array_equal(out, source)
    assert client.get(keys[:1]) == [source[0].tobytes()]


def test_any_buffer_is_a_block(client, fresh):
    blocks = [b"a", bytearray(b"b"), memoryview(b"cd"), array.array("i", [1]), np.float16([2])]
    assert client.put(keys := fresh(5), blocks).all()
    assert client.get(keys) == list(map(bytes, blocks))


def test_threads_share_a_client(client, fresh):
    def work(job):
        seed, keys = job
        blocks = contents(len(keys), 3000 * (seed + 1), seed)
        return client.put(keys, blocks).all() and holds(client, keys, blocks).all()

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(work, [(seed, fresh(20)) for seed in range(36)]))


def test_auto_picks_the_fastest_lane(node, connect):
    assert figures(connect(node))["lane"] == "shm"


def test_auto_falls_back_when_the_socket_is_out_of_reach(start_node, connect, tmp_path):
    node = start_node("--socket", tmp_path / "s")
    (tmp_path / "s").unlink()
    assert figures(connect(node))["lane"] == "tcp"
    assert "shm lane" in figures(connect(node, lane="shm"))["error"]


def test_a_forked_child_has_connections_of_its_own(node, connect):
    client, keys, blocks = connect(node), chain(8, "fork"), contents(8, MIB)
    assert client.put(keys, blocks).all() and client.pin(keys, 60).all()

    def child():
        assert all(holds(client, keys, blocks).all() for _ in range(5))
        client.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    assert all(holds(client, keys, blocks).all() for _ in range(5))
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert figures(client)["pinned_bytes"] == 8 * MIB


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda c: c.put(chain(2), [b"a"]), ValueError, "2 keys but 1 buffers"),
        (lambda c: c.put(chain(1), [b""]), ValueError, "from 1 B to 256 MiB"),
        (lambda c: c.put(chain(1), np.empty((1, 256 * MIB + 1), "u1")), ValueError, "256 MiB"),
        (lambda c: c.put(chain(1), ["text"]), TypeError, "not str"),
        (lambda c: c.put(chain(1), b"x"), TypeError, "not bytes"),
        (lambda c: c.put(chain(1), [np.array([object()])]), TypeError, "object"),
        (lambda c: c.get_into(chain(1), [b"x"]), ValueError, "read-only"),
        (lambda c: c.get_into(chain(1), np.broadcast_to(1, (1, 5))), ValueError, "read-only"),
        (lambda c: c.match([b"k" * 16]), TypeError, "Namespace"),
        (lambda c: c.match(chain(1), timeout=0), ValueError, "timeout"),
        (lambda c: c.pin(chain(1), -1), ValueError, "seconds"),
        (lambda c: c.close() or c.match(chain(1)), ValueError, "closed"),
        (lambda _: Client("localhost"), ValueError, "HOST:PORT"),
        (lambda _: Client("127.0.0.1:99999"), ValueError, "HOST:PORT"),
        (lambda _: Client("127.0.0.1:1", lane="rdma"), ValueError, "lane"),
    ],
)
def test_the_callers_mistakes_raise(node, connect, mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(connect(node))
