"""How the client behaves on a GPU that an engine owns, shown with a stand-in for `torch.cuda`."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvstore_client import AsyncClient, Paged
from kvstore_client.buffers import channel, staging
from kvstore_client.node import remote
from kvstore_client.node.lanes.framed import FramedConnection
from tests.blocks import eventually
from tests.engines.test_tensors import (  # noqa: F401 (some are fixtures)
    STAGE_BYTES,
    keys_for,
    noise,
    raw,
    small_stages,
    staged,
    store,
)

# ruff: noqa: F811 (a fixture's name is that of a test's argument)

pytestmark = pytest.mark.usefixtures("one_thread")

FORMS = {
    "paged": lambda cache: Paged(cache.unbind(1), range(len(cache))),
    "views": lambda cache: [list(block) for block in cache],
    "one tensor": lambda cache: cache,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


class StrictCuda:
    """Notes every call under the wrong device, and every wait that would spin.

    As with CUDA, each thread starts on a device that is not the tensors'.
    """

    def __init__(self):
        self.faults, self.calls = [], set()
        self.caller_is_idle = threading.Event()
        self.caller_is_idle.set()
        self._thread = threading.local()
        self.pins_shared_memory, self.registered = True, set()

    def cudart(self):
        return self

    def cudaHostRegister(self, address, *_):
        self.check("register")
        if self.pins_shared_memory:
            self.registered.add(address)
        return 0 if self.pins_shared_memory else 1

    def cudaHostUnregister(self, address):
        self.check("unregister")
        self.registered.remove(address)

    def check(self, call):
        self.calls.add(call)
        if not getattr(self._thread, "on_device", False):
            self.faults.append(f"{call} under the wrong device")

    @contextlib.contextmanager
    def device(self, _):
        before, self._thread.on_device = getattr(self._thread, "on_device", False), True
        try:
            yield
        finally:
            self._thread.on_device = before

    def Stream(self, _):
        self.check("Stream")
        return "side"

    def current_stream(self, _):
        self.check("current_stream")
        return "caller's"

    @contextlib.contextmanager
    def stream(self, _):
        self.check("stream")
        yield
        self.check("stream")

    def Event(self, blocking=False):
        self.check("Event")
        return StrictEvent(self, blocking)


class StrictEvent:
    def __init__(self, cuda, blocking):
        self._cuda, self._blocking, self._queried = cuda, blocking, False

    def record(self, stream):
        self._cuda.check("record")
        self._is_callers = stream == "caller's"

    def query(self):
        self._cuda.check("query")
        if self._queried:
            self._cuda.faults.append("an event was polled")
        self._queried = True
        return not self._is_callers or self._cuda.caller_is_idle.is_set()

    def synchronize(self):
        self._cuda.check("synchronize")
        if not self._blocking:
            self._cuda.faults.append("a wait would spin")
        if self._is_callers:
            self._cuda.caller_is_idle.wait()


@pytest.fixture
def cuda(staged, monkeypatch):
    strict, empty = StrictCuda(), torch.empty

    def allocate(*size, pin_memory=False, **options):
        if "device" in options:  # the tests' own tensors name none
            strict.check("pinned memory" if pin_memory else "device memory")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "get_device_module", lambda _: strict)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(
        remote, "_LEAST_STREAM_BYTES", STAGE_BYTES
    )  # so that helper threads take part
    yield strict
    strict.caller_is_idle.set()
    assert strict.faults == []


def test_every_call_is_on_the_device_and_no_wait_spins(start_node, cuda):
    source = noise(40, 3, 2000)

    async def round_trips(address):
        async with AsyncClient(address) as store:
            for name, form in FORMS.items():
                keys, target = keys_for(40, name), torch.zeros_like(source)
                for move, blocks in (store.put, source), (store.get_into, target):
                    cuda.caller_is_idle.clear()
                    threading.Timer(0.1, cuda.caller_is_idle.set).start()
                    assert (await move(keys, form(blocks))).all()
                assert raw(target) == raw(source)

    asyncio.run(round_trips(start_node().address))
    assert cuda.calls == {
        *("Stream", "current_stream", "stream", "Event", "record", "query", "synchronize"),
        *("pinned memory", "register", "device memory"),
    }


@each_form
@pytest.mark.parametrize("pins_shared_memory", [True, False])
def test_the_node_reads_a_puts_stages_in_place(
    start_node, connect, cuda, monkeypatch, form, pins_shared_memory
):
    monkeypatch.delattr(FramedConnection, "put")
    monkeypatch.setattr(remote, "STREAMS", 1)
    cuda.pins_shared_memory, store = pins_shared_memory, connect(start_node())
    for size in STAGE_BYTES // 8, STAGE_BYTES:  # the second makes the stages grow
        source, keys = noise(40, 3, size), keys_for(40, str(size))
        assert store.put(keys, form(source)).all()
        assert b"".join(store.get(keys)) == raw(source)
    assert len(cuda.registered) == channel.STAGES * pins_shared_memory


def test_a_put_works_where_no_shared_buffer_can_be_made(start_node, connect, cuda, monkeypatch):
    def fail(_):
        raise FileNotFoundError("/proc is not mounted")

    monkeypatch.setattr(channel, "shared_buffer", fail)
    store, source = connect(start_node()), noise(4, 3, STAGE_BYTES)
    assert store.put(keys_for(4), source).all()
    assert b"".join(store.get(keys_for(4))) == raw(source)


@each_form
def test_a_get_fills_its_stages_while_the_callers_stream_is_busy(store, cuda, monkeypatch, form):
    source = noise(12, 3, STAGE_BYTES // 8)  # a stage for each block
    target, filled, carry = torch.zeros_like(source), [], staging.move_stage
    assert store.put(keys_for(12), source).all()
    monkeypatch.setattr(
        staging, "move_stage", lambda *run: filled.append(carry(*run)) or filled[-1]
    )
    monkeypatch.setattr(remote, "STREAMS", 1)
    monkeypatch.setattr(channel, "STAGES", 8)
    channel.channel_for.cache_clear()

    cuda.caller_is_idle.clear()
    with ThreadPoolExecutor(1) as thread:
        get = thread.submit(store.get_into, keys_for(12), form(target))
        try:
            eventually(lambda: len(filled) == 4)
            assert not target.any() and not get.done()
            assert channel.channel_for(target.device, True)._stages.qsize() == 4
        finally:
            cuda.caller_is_idle.set()
        assert get.result().all()
    assert raw(target) == raw(source)


@each_form
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_wait_for_the_callers_stream_ends_with_the_deadline(store, cuda, form, ending):
    source = noise(12, 3, STAGE_BYTES // 8)
    target = torch.zeros_like(source)
    assert store.put(keys_for(12), source).all()

    cuda.caller_is_idle.clear()
    for move, keys, blocks in (store.get_into, "a", target), (store.put, "b", source):
        deadline, began = store.deadline(0.3 if ending == "timeout" else 60), time.monotonic()
        if ending == "cancel":
            threading.Timer(0.3, deadline.cancel).start()
        assert not move(keys_for(12, keys), form(blocks), timeout=deadline).any()
        assert time.monotonic() - began < 5
    cuda.caller_is_idle.set()

    assert store.get_into(keys_for(12), form(later := torch.zeros_like(source))).all()
    assert raw(later) == raw(source) and not target.any()
    assert channel.channel_for(target.device, True)._stages.qsize() == channel.STAGES
