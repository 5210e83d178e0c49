"""`Paged` over NumPy arrays, against the list of views that defines it."""

import asyncio
import copy
import itertools
import sys
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore import moves
from kvstore_client import AsyncClient, Client, Paged
from kvstore_client.buffers import host, page_map, staging, transfer
from kvstore_client.deadline import Deadline
from kvstore_client.engines import common
from kvstore_client.routing.sinks import BufferSink
from tests.blocks import KIB, MIB, chain, contents
from tests.paged import PAGES, cache_plans, page_ids

_salts = itertools.count()


@pytest.fixture
def store(start_node, connect):
    return connect(start_node())


@pytest.fixture(params=["staged", "in place", "piece by piece"])
def path(request, monkeypatch):
    monkeypatch.setattr(staging, "IN_PLACE_BYTES", 0 if request.param == "in place" else 1 << 30)
    if request.param == "piece by piece":
        monkeypatch.setattr(staging, "_MAX_HOST_STAGE_BYTES", 0)


def layers_of(count, pages, size, seed=0):
    return [contents(pages, size, seed + n) for n in range(count)]


def blank(layers):
    return [np.zeros_like(layer) for layer in layers]


def views(layers, ids):
    return [[layer[page, ...] for layer in layers] for page in ids]


def block_bytes(layers, ids):
    return [b"".join(view.tobytes() for view in block) for block in views(layers, ids)]


def test_any_cache_moves_the_bytes_of_its_list_of_views(store, path, monkeypatch):
    monkeypatch.setattr(staging, "HOST_STAGE_BYTES", 700)
    monkeypatch.setattr(host, "IN_PLACE_BYTES", 40)
    for module in host, moves, transfer:
        monkeypatch.setattr(module, "PIECE_BYTES", 300)

    @settings(max_examples=150, suppress_health_check=HealthCheck)
    @given(cache_plans(reversible=True), page_ids(), st.permutations(range(PAGES)), st.data())
    def check(plan, ids, places, data):
        keys, (_, source) = chain(len(ids), next(_salts)), plan.make(seed=1)
        assert store.put(keys, Paged(source, ids)).all()
        assert store.get(keys) == block_bytes(source, ids)

        held = data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids)))
        store.delete(keys[~np.array(held)])
        (memory, target), (expected, same) = plan.make(seed=2), plan.make(seed=2)
        assert store.get_into(keys, Paged(target, places[: len(ids)])).tolist() == held
        for page, place in itertools.compress(zip(ids, places, strict=False), held):
            for layer, original in zip(same, source, strict=True):
                layer[place] = original[page]
        assert [part.tobytes() for part in memory] == [part.tobytes() for part in expected]

    check()


def test_neighbouring_pages_of_one_piece_are_copied_together(store):
    size, ids, keys = 128 * KIB, [4, 5, 6, 0, 3, 2], chain(6, next(_salts))
    source, target = contents(len(ids), size), np.zeros((8, size), np.uint8)
    blocks = staging.as_batch(Paged([target], ids), len(ids), Deadline(1), writable=True)
    assert [len(view) // size for view in blocks.views(np.arange(6))] == [3, 1, 1, 1]
    held = np.arange(6) != 1
    assert store.put(keys[held], source[held]).all()
    assert (store.get_into(keys, Paged([target], ids)) == held).all()
    assert np.array_equal(target[ids][held], source[held]) and not target[[1, 5, 7]].any()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)])
def test_several_axes_of_pages_count_as_if_flattened(store, path, order):
    shaped = (layer.reshape(4, 3, 5, 8) for layer in layers_of(2, 12, 40))
    source = [x.transpose(order).copy().transpose(np.argsort(order))[:, ::-1] for x in shaped]
    target, keys, ids = blank(source), chain(3, next(_salts)), [7, 0, 11]
    assert store.put(keys, Paged(source, ids, page_axes=2)).all()
    assert store.get(keys) == block_bytes([x.reshape(12, -1) for x in source], ids)
    assert store.get_into(keys, Paged(target, [1, 5, 9], page_axes=2)).all()
    flat = [x.reshape(12, -1) for x in target]
    assert block_bytes(flat, [1, 5, 9]) == store.get(keys)
    assert not np.delete(flat, [1, 5, 9], axis=1).any()


@pytest.mark.parametrize(
    ("page_axes", "cause"), [(0, "from 1"), (4, "from 1"), ("2", "from 1"), (2, "differ")]
)
def test_axes_of_pages_that_do_not_fit_the_layers_are_refused(page_axes, cause):
    with pytest.raises(ValueError, match=cause):
        Paged([np.zeros((4, 2, 8)), np.zeros((4, 3, 8))], [0], page_axes)


@pytest.mark.parametrize(("pages", "size"), [(300, 8 * KIB), (3, MIB), (1, 3)])
def test_every_lane_takes_it(start_node, connect, lane, path, pages, size):
    store, keys = connect(start_node(), lane=lane), chain(pages)
    source, ids = layers_of(3, pages, size), np.random.default_rng(0).permutation(pages)
    assert store.put(keys, Paged(source, ids)).all()
    assert store.get(keys) == block_bytes(source, ids)
    assert store.get_into(keys, Paged(target := blank(source), ids)).all()
    assert np.array_equal(target, source)


def test_the_async_client_takes_it(start_node):
    source = layers_of(3, 5, 100)
    target = blank(source)

    async def round_trip(address):
        async with AsyncClient(address) as store:
            assert (await store.put(chain(5), Paged(source, range(5)))).all()
            assert (await store.get_into(chain(5), Paged(target, range(5)))).all()

    asyncio.run(round_trip(start_node().address))
    assert np.array_equal(target, source)


def test_a_cluster_fills_it_and_its_near_cache(start_node, connect, path):
    *nodes, near = (start_node() for _ in range(3))
    keys, source, ids = chain(24), layers_of(3, 24, 2000), range(23, -1, -1)
    with Client(",".join(n.address for n in nodes), near=near.address) as store:
        assert store.put(keys, Paged(source, ids)).all()
        assert store.get_into(keys, Paged(target := blank(source), ids)).all()
    assert np.array_equal(target, source)
    assert connect(near).get(keys) == block_bytes(source, ids)


def test_it_adopts_the_blocks_that_a_hedge_has_read(path):
    source, rows = layers_of(3, 6, 2000), np.array([1, 2, 5])
    target, deadline = blank(source), Deadline(20)
    sink = BufferSink(
        chain(6), staging.as_batch(Paged(target, range(6)), 6, deadline, writable=True)
    )
    for _ in range(2):  # the second time, none is wanted
        sink.adopt(rows, block_bytes(source, rows), deadline)
    assert np.array_equal(sink.hit.nonzero()[0], rows)
    assert block_bytes(target, rows) == block_bytes(source, rows)
    assert not np.any(views(target, [0, 3, 4]))


def test_indexing_picks_blocks_over_the_same_checked_layers():
    cache = Paged([np.zeros((6, 3), np.int16), np.zeros((7, 2, 2))], [5, 4, 3, 2])
    assert (len(cache), cache.block_bytes) == (4, 38)
    picks = slice(1, 3), [False, True, True, False], [1, 2], np.array([1, 2], np.uint8), range(1, 3)
    for which in picks:
        assert cache[which].ids.tolist() == [4, 3]
        assert cache[which].map is cache.map
    assert len(cache[[]]) == 0
    for which in [-1], [4]:
        with pytest.raises(ValueError, match="no page"):
            cache[which]
    for which in 0, True, [0.0]:
        with pytest.raises(TypeError):
            cache[which]


def test_it_goes_in_several_calls_or_in_an_empty_one(store, path, monkeypatch):
    monkeypatch.setattr(common, "CALL_BYTES", 700)
    blocks = Paged(source := layers_of(3, 9, 100), range(9))
    assert common.in_calls(store.put, chain(9), blocks, blocks.block_bytes).all()
    assert store.get(chain(9)) == block_bytes(source, range(9))
    for nothing in blocks[:0], Paged([np.zeros((0, 4))], []):
        assert store.get_into(chain(0), nothing).tolist() == []


def test_it_keeps_its_ids_and_its_memory(store):
    layers, ids = layers_of(2, 4, MIB), np.array([2, 0])
    expected, blocks = block_bytes(layers, ids), Paged(layers, ids)
    ids[:] = 1
    layers.clear()
    assert store.put(chain(2), blocks).all()
    assert store.get(chain(2)) == expected


def test_a_deep_copy_has_memory_of_its_own(store):
    assert store.put(chain(2), source := contents(2, 10)).all()
    twin = copy.deepcopy(Paged(original := blank([source]), [0, 1]))
    assert store.get_into(chain(2), twin).all()
    assert np.array_equal(twin.map.layers[0], source) and not original[0].any()


def test_layers_too_far_apart_for_one_array_still_move(store, monkeypatch):
    monkeypatch.setattr(page_map, "_MAX_ARRAY_BYTES", 1)
    assert store.put(chain(3), Paged(source := layers_of(5, 3, 24), [2, 0, 1])).all()
    assert store.get(chain(3)) == block_bytes(source, [2, 0, 1])


@pytest.mark.parametrize("writable", [False, True])
def test_other_threads_run_during_a_copy(writable):
    blocks = Paged(list(np.zeros((80, 100, 8 * KIB), np.uint8)), range(100))
    stage = np.zeros(len(blocks) * blocks.block_bytes, np.uint8)
    copier = blocks.map.copier(stage, blocks.map.rows(blocks.ids))
    move, go, ran = copier.scatter if writable else copier.gather, threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that it runs only if the copy lets go of the GIL
    try:
        other.start()
        go.set()
        for _ in range(50):
            if not ran:
                move()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


LAYER = np.zeros((4, 8), np.uint8)


@pytest.mark.parametrize(
    ("layers", "ids", "error", "message"),
    [
        ([LAYER], [0, -1], ValueError, "no page -1"),
        ([LAYER, LAYER[:3]], [3], ValueError, "no page 3; there are 3"),
        ([LAYER], [1.0], TypeError, "whole numbers"),
        ([LAYER], [True], TypeError, "whole numbers"),
        ([LAYER], [[0]], TypeError, "flat sequence"),
        ([LAYER], 2, TypeError, "flat sequence"),
        ([], [], ValueError, "at least one layer"),
        ([b"1234"], [0], TypeError, "an array or a tensor"),
        ([np.zeros(())], [0], TypeError, "first axis"),
        ([np.zeros(4, object)], [0], TypeError, "Python objects"),
        ([LAYER[:, :0]], [0], ValueError, "0 bytes"),
        ([np.broadcast_to(LAYER[0, 0], (1, 129 * MIB))] * 2, [0], ValueError, "256 MiB"),
    ],
)
def test_bad_layers_and_ids_raise(layers, ids, error, message):
    with pytest.raises(error, match=message):
        Paged(layers, ids)


def test_an_output_must_be_writable_and_name_each_page_once(store, path):
    read_only = np.frombuffer(bytes(32), np.uint8).reshape(4, 8)
    for blocks, message in [
        (Paged([LAYER, read_only], [0, 1]), "read-only"),
        (Paged([LAYER, LAYER.copy()], [3, 3]), "page 3 is in the output more than once"),
    ]:
        assert store.put(chain(2), blocks).all()
        with pytest.raises(ValueError, match=message):
            store.get_into(chain(2), blocks)
    with pytest.raises(ValueError, match="3 keys but 2"):
        store.put(chain(3), Paged([LAYER], [0, 1]))
