"""`Paged` over tensors: on the CPU, staged as if they were on a GPU, and on one."""

import collections
import contextlib
import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from benchmarks import paged as benchmark
from kvstore_client import Client, Paged
from kvstore_client.buffers import channel, staging
from kvstore_client.engines import common
from kvstore_client.node import remote
from tests.engines.test_tensors import (  # noqa: F401 (some are fixtures)
    DTYPES,
    device,
    keys_for,
    noise,
    raw,
    small_stages,
    staged,
    store,
    stream,
)
from tests.paged import PAGES, cache_plans, page_ids

# ruff: noqa: F811 (a fixture's name is that of a test's argument)

pytestmark = pytest.mark.usefixtures("one_thread")

_names = map(str, itertools.count())


def as_tensors(memory, layers, device):
    """The same memory and views of it, on the device."""
    wholes, tensors = [torch.from_numpy(part).to(device) for part in memory], []
    for layer in layers:
        n = next(n for n, part in enumerate(memory) if np.may_share_memory(part, layer))
        offset = (layer.ctypes.data - memory[n].ctypes.data) // layer.itemsize
        strides = [stride // layer.itemsize for stride in layer.strides]
        tensors.append(wholes[n].as_strided(layer.shape, strides, offset))
    return wholes, tensors


def views(layers, ids):
    return [[layer[page] for layer in layers] for page in ids]


def test_any_cache_moves_the_bytes_of_its_list_of_views(store, device, monkeypatch):
    monkeypatch.setattr(channel, "STAGE_BYTES", 1000)

    @settings(max_examples=60, suppress_health_check=HealthCheck)
    @given(cache_plans(), page_ids(), st.permutations(range(PAGES)), st.data())
    def check(plan, ids, places, data):
        keys, (_, source) = keys_for(len(ids), next(_names)), as_tensors(*plan.make(1), device)
        assert store.put(keys, Paged(source, ids)).all()
        assert store.get(keys) == list(map(raw, views(source, ids)))

        held = data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids)))
        store.delete(keys[~np.array(held)])
        (memory, target), (expected, same) = (as_tensors(*plan.make(2), device) for _ in "ab")
        assert store.get_into(keys, Paged(target, places[: len(ids)])).tolist() == held
        for page, place in itertools.compress(zip(ids, places, strict=False), held):
            for layer, original in zip(same, source, strict=True):
                layer[place] = original[page]
        assert raw(memory) == raw(expected)

    check()


def test_layers_of_every_type_on_every_lane(start_node, connect, device, lane):
    store, ids = connect(start_node(), lane=lane), torch.tensor([8, 0, 3, 1, 7, 2, 6])
    source = [noise(9, 16, 64, dtype=dtype, device=device) for dtype in DTYPES * 2]
    target = list(map(torch.zeros_like, source))
    assert store.put(keys_for(7), Paged(source, ids)).all()
    assert store.get_into(keys_for(7), Paged(target, range(9))[ids]).all()
    assert store.get(keys_for(7)) == list(map(raw, views(source, ids)))
    assert raw(views(target, ids)) == raw(views(source, ids))
    assert not any(raw(views(target, [4, 5])))


def test_layers_that_autograd_or_inference_mode_guard(store, device):
    source = torch.randn(4, 100, device=device, requires_grad=True)
    assert store.put(keys_for(4), Paged([source * 1], range(4))).all()
    with torch.inference_mode():
        from_inference = torch.zeros_like(source)
    for out in torch.zeros_like(source, requires_grad=True), from_inference:
        assert store.get_into(keys_for(4), Paged([out], range(4))).all()
        assert torch.equal(out, source)


def test_a_cluster_fills_pages(start_node, device):
    source = [noise(24, 2000 + n // 2, device=device) for n in range(4)]
    target = list(map(torch.zeros_like, source))
    with Client(",".join(start_node().address for _ in "ab")) as client:
        assert client.put(keys_for(24), Paged(source, range(24))).all()
        assert client.get_into(keys_for(24), Paged(target, range(24))).all()
    assert raw(target) == raw(source)


def test_layers_that_cannot_be_reached_raise(device):
    layer = torch.zeros(4, 4, device=device)
    for other, message in [
        (layer.to("meta"), "on meta"),
        (layer.to_sparse(), "dense"),
        (layer.to(torch.complex64).conj(), "as they are"),
    ]:
        with pytest.raises(TypeError, match=message):
            Paged([layer, other], [0])


def test_layers_on_two_devices_raise():
    with FakeTensorMode():
        layers = [torch.empty(4, 4, device=name) for name in ("cuda:0", "cuda:1")]
        for pair in itertools.combinations([*layers, np.zeros((4, 4))], 2):
            with pytest.raises(TypeError, match="on one device"):
                Paged(pair, [0])


class Counting(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self._seen = seen

    @contextlib.contextmanager
    def on_this_thread(self):
        """A plain `with` also sets global flags, which threads would restore out of order."""
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self._seen.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.fixture
def operations(monkeypatch):
    """Counts the torch operations of a function, also in threads that the test has started."""
    seen, run = [], threading.Thread.run

    def run_counting(thread):
        with Counting(seen).on_this_thread():
            run(thread)

    def count(function, *arguments):
        seen.clear()
        with Counting(seen).on_this_thread():
            assert function(*arguments).all()
        return collections.Counter(seen)

    monkeypatch.setattr(threading.Thread, "run", run_counting)
    return count


@pytest.mark.parametrize("model", [*benchmark.LAYOUTS, "DeepSeek-V3.2"])
def test_a_long_load_takes_few_operations(operations, store, staged, monkeypatch, model):
    """32k tokens in shrunk pages and stages. A view for each page would take 163,840."""
    kinds = 1 if model in benchmark.LAYOUTS else 2
    layers = benchmark.vllm_layers(model) if kinds == 1 else benchmark.deepseek_layers()
    blocks, expected = Paged(layers, benchmark.shuffled(len(layers[0]))), raw(layers)
    arguments = keys_for(len(blocks)), blocks, blocks.block_bytes
    monkeypatch.setattr(channel, "STAGE_BYTES", (16 << 20) // benchmark.SHRINK)
    monkeypatch.setattr(common, "CALL_BYTES", common.CALL_BYTES // benchmark.SHRINK)
    monkeypatch.setattr(remote, "_LEAST_STREAM_BYTES", 4096)

    save = operations(common.in_calls, store.put, *arguments)
    for layer in layers:
        layer.zero_()
    load = operations(common.in_calls, store.get_into, *arguments)
    assert raw(layers) == expected

    runs = load["copy_"]
    assert 80 <= runs <= 250
    assert load["index_put_"] == kinds * runs
    assert 2 * save["index"] == kinds * save["copy_"] <= kinds * 500
    assert load.total() < 1500 and save.total() < 2200
    assert load["empty"] <= channel.STAGES + 1  # the stages and the scratch, and no temporaries

    monkeypatch.setattr(staging, "needs_staging", lambda _: False)
    assert not operations(common.in_calls, store.get_into, *arguments)


def test_deterministic_mode_takes_no_indexed_write(operations, store, device):
    source = [noise(9, 16, 64, device=device).mT + n for n in range(3)]
    target = list(map(torch.zeros_like, source))
    torch.use_deterministic_algorithms(True)
    try:
        assert store.put(keys_for(9), Paged(source, range(9))).all()
        assert not operations(store.get_into, keys_for(9), Paged(target, range(9)))["index_put_"]
    finally:
        torch.use_deterministic_algorithms(False)
    assert raw(target) == raw(source)
