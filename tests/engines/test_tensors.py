"""Torch tensors through the client: on the CPU, staged as if they were on a GPU, and on one."""

import asyncio
import collections
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore import Namespace
from kvstore_client import AsyncClient, Client, Paged
from kvstore_client.buffers import channel, staging
from tests.blocks import eventually

pytestmark = pytest.mark.usefixtures("one_thread")

STAGE_BYTES = 40_000  # so that small batches take several stages, and reuse them
DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int64, torch.complex128]
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


class SlowStream:
    """Stands in for a GPU's stream: a copy runs only once someone waits for it or a later one."""

    def __init__(self):
        self.pending = collections.deque()
        self.most_pending = 0
        self.caller_is_idle = threading.Event()
        self.caller_is_idle.set()
        self._lock = threading.Lock()

    def enqueue(self, work, done):
        with self._lock:
            self.pending.append((work, done))
            self.most_pending = max(self.most_pending, len(self.pending))

    def run_until(self, event):
        if hasattr(event, "is_callers"):
            self.caller_is_idle.wait()
        with self._lock, torch.inference_mode():
            while any(done is event for _, done in self.pending):
                self.pending.popleft()[0]()


@pytest.fixture
def small_stages(monkeypatch):
    monkeypatch.setattr(channel, "STAGE_BYTES", STAGE_BYTES)
    monkeypatch.setattr(channel, "STAGES", 3)
    channel.channel_for.cache_clear()
    yield
    channel.channel_for.cache_clear()


@pytest.fixture
def staged(small_stages, monkeypatch):
    monkeypatch.setattr(staging, "needs_staging", lambda _: True)


@pytest.fixture
def stream(staged, monkeypatch):
    slow = SlowStream()
    monkeypatch.setattr(channel.Channel, "enqueue", slow.enqueue)
    monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda event: slow.run_until(event))
    monkeypatch.setattr(torch.cpu.Event, "query", lambda _: slow.caller_is_idle.is_set())
    monkeypatch.setattr(torch.cpu.Event, "record", lambda e, _: setattr(e, "is_callers", True))
    yield slow
    assert not slow.pending


@pytest.fixture(params=["cpu", "staged", "stream", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, small_stages):
    if request.param in ("staged", "stream"):
        request.getfixturevalue(request.param)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def store(start_node, connect):
    return connect(start_node())


def keys_for(count, name="a", codec=None):
    return Namespace(name, "any", 1, codec=codec).keys(range(count))


def noise(*shape, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    raw = torch.randint(1, 256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).squeeze(-1).to(device)


def raw(tensor):
    if isinstance(tensor, list):
        return b"".join(map(raw, tensor))
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


# Each takes a [layers, 2, blocks, tokens, width] cache, and gives all its blocks in some form.
FORMS = {
    "one tensor": lambda cache: cache.view(cache.shape[2], -1),
    "one strided tensor": lambda cache: cache.movedim(2, 0),
    "a view a block": lambda cache: list(cache.unbind(2)),
    "a view a layer": lambda cache: [list(block) for block in cache.unbind(2)],
    "transposed views": lambda cache: [list(block.mT) for block in cache.unbind(2)],
    "mixed views": lambda cache: [[b[0], b[1].mT, *b[2:].flatten(0, 1)] for b in cache.unbind(2)],
}


def test_every_form_and_type_gives_the_same_bytes(start_node, connect, device, lane):
    store = connect(start_node(), lane=lane)
    for name, form in FORMS.items():
        for dtype in DTYPES:
            keys = keys_for(7, f"{name} {dtype}")
            source = noise(3, 2, 7, 16, 64, dtype=dtype, device=device)
            blocks = form(source)
            assert store.put(keys, blocks).all()
            assert store.get(keys) == list(map(raw, blocks)), (name, dtype)

            target = torch.zeros_like(source)
            assert store.get_into(keys, form(target)).all()
            assert raw(target) == raw(source), (name, dtype)


def test_every_form_can_be_compressed(store, device):
    source = torch.randn(3, 2, 7, 16, 64).to(device, torch.bfloat16)
    forms = FORMS | {"pages": lambda cache: Paged(list(cache.movedim(2, 1)), range(7))}
    for name, form in forms.items():
        keys, target = keys_for(7, name, "lossless"), torch.zeros_like(source)
        assert store.put(keys, form(source)).all()
        assert sum(map(len, store.get(keys.without_codec()))) < source.nbytes / 1.4
        assert store.get_into(keys, form(target)).all()
        assert raw(target) == raw(source), name


@pytest.mark.parametrize("form", ["one tensor", "one strided tensor", "a view a layer"])
def test_any_subset_of_blocks_moves(store, device, form):
    source = noise(3, 2, 9, 16, 64, device=device)

    @settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(st.booleans(), min_size=9, max_size=9))
    def check(held):
        keys, blocks = keys_for(9), FORMS[form](source)
        store.delete(keys)
        assert store.put(keys[held], [b for b, h in zip(blocks, held, strict=True) if h]).all()
        target = torch.zeros_like(source)
        assert store.get_into(keys, FORMS[form](target)).tolist() == held
        for got, block, hit in zip(FORMS[form](target), blocks, held, strict=True):
            assert not hit or raw(got) == raw(block)

        assert store.put(keys, blocks).all()  # only the rest
        assert store.get_into(keys, FORMS[form](target)).all()
        assert raw(target) == raw(source)

    check()


def test_blocks_of_any_size(store, device):
    blocks = [noise(size, device=device) for size in (1, 3, STAGE_BYTES, 5, 2 << 20)]
    blocks += [noise(1, device=device)[0], noise(4, 5, device=device)[:1, 2]]
    keys, out = keys_for(len(blocks)), [torch.zeros_like(block) for block in blocks]
    assert store.put(keys, blocks).all()
    assert store.get_into(keys[:1], out[:1]).all()
    assert store.get_into(keys[1:], out[1:]).all()
    assert raw(out) == raw(blocks)
    assert store.get_into(keys[:0], torch.zeros(0, 4, device=device)).tolist() == []


def test_tensors_that_autograd_or_inference_mode_guard(store, device):
    source = torch.randn(4, 100, device=device, requires_grad=True)
    assert store.put(keys_for(4), source * 1).all()
    with torch.inference_mode():
        from_inference = torch.zeros_like(source)
    for out in torch.zeros_like(source, requires_grad=True), from_inference:
        assert store.get_into(keys_for(4), out).all()
        assert torch.equal(out, source)


def test_threads_share_the_stages(store, device):
    def round_trip(number):
        source, keys = (
            noise(3, 2, 20 + number, 16, 64, device=device),
            keys_for(20 + number, str(number)),
        )
        target, form = torch.zeros_like(source), FORMS["a view a layer"]
        assert store.put(keys, form(source)).all()
        assert store.get_into(keys, form(target)).all()
        assert raw(target) == raw(source)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(round_trip, range(12)))


def test_the_async_client_takes_tensors(start_node, device):
    source = noise(5, 5000, device=device)
    target = torch.zeros_like(source)

    async def round_trip(address):
        async with AsyncClient(address) as store:
            assert (await store.put(keys_for(5), source)).all()
            assert (await store.get_into(keys_for(5), target)).all()

    asyncio.run(round_trip(start_node().address))
    assert raw(target) == raw(source)


def test_mistakes_raise(store, device):
    block = torch.zeros(4, device=device)
    with pytest.raises(ValueError, match="2 keys but 1 buffers"):
        store.get_into(keys_for(2), [block])
    with pytest.raises(ValueError, match="0 bytes"):
        store.put(keys_for(2), [block, block[:0]])
    with pytest.raises(TypeError, match="all"):
        store.put(keys_for(2), [block, block.to("meta")])


def test_copies_to_the_device_overlap_the_transfer(store, stream):
    source = noise(12, STAGE_BYTES // 2)
    assert store.put(keys_for(12), source).all()
    assert store.get_into(keys_for(12), torch.zeros_like(source)).all()
    assert stream.most_pending == channel.STAGES


def test_a_run_takes_one_copy_and_one_scatter(store, staged, monkeypatch):
    source, form, moves = noise(3, 2, 50, 4, 8), FORMS["a view a layer"], []
    move = staging.DeviceBlocks._move

    def count(self, pieces, places):
        moves.append(len(pieces))
        move(self, pieces, places)

    monkeypatch.setattr(staging.DeviceBlocks, "_move", count)
    assert store.put(keys_for(50), form(source)).all()
    assert store.get_into(keys_for(50), form(torch.zeros_like(source))).all()
    assert moves == [300, 1, 1, 300]


def test_nothing_is_touched_until_the_callers_stream_gets_there(store, stream):
    source = noise(4, 1000)
    target = torch.zeros_like(source)
    assert store.put(keys_for(4), source).all()

    stream.caller_is_idle.clear()
    assert not store.get_into(keys_for(4), target, timeout=0.2).any()
    assert not store.put(keys_for(4, "b"), source, timeout=0.2).any()
    assert not target.any()
    assert not store.contains(keys_for(4, "b")).any()

    threading.Timer(0.1, stream.caller_is_idle.set).start()
    assert store.get_into(keys_for(4), target).all()
    assert raw(target) == raw(source)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, KeyboardInterrupt])
def test_no_copy_outlives_a_failed_call(start_node, connect, stream, monkeypatch, fault):
    node = start_node()
    store, keys = connect(node, lane="tcp"), keys_for(400)
    source = noise(400, 50_000)  # more than the sockets hold
    target = torch.zeros_like(source)
    assert store.put(keys, source).all()

    def enqueue_and_fail(_, work, done):
        stream.enqueue(work, done)
        if fault is KeyboardInterrupt:
            raise KeyboardInterrupt
        node.process.send_signal(fault)

    monkeypatch.setattr(channel.Channel, "enqueue", enqueue_and_fail)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            store.get_into(keys, target)
    else:
        hit = store.get_into(keys, target, timeout=2)
        assert 0 < hit.sum() < len(keys)
        assert raw(target[hit]) == raw(source[hit])
    assert not stream.pending
    assert channel.channel_for(target.device, True)._stages.qsize() == channel.STAGES


def test_a_cluster_fills_tensors_and_its_near_cache(device, start_node):
    *nodes, near = (start_node().address for _ in range(3))
    keys = Namespace("cluster", "float32", 1).named(map(str, range(24)))
    blocks = torch.randn(24, 2000, device=device)

    def read():
        out = torch.zeros_like(blocks)
        assert client.get_into(keys, out).all() and torch.equal(out, blocks)
        return client.stats()[near]["blocks"] == len(keys)

    with Client(",".join(nodes), near=near) as client:
        assert client.put(keys, blocks).all()
        eventually(read)
        assert read()
