"""What only a real device can show. test_tensors.py also has cases for one."""

import subprocess
import sys

import pytest
import torch

from kvstore_client import Paged
from tests.engines.test_tensors import NEEDS_GPU, keys_for

pytestmark = NEEDS_GPU

SHAPE = 64, 1 << 18
BUSY_CYCLES = 500_000_000  # some tenths of a second

each_form = pytest.mark.parametrize(
    "form",
    [lambda blocks: blocks, list, lambda blocks: Paged(blocks.chunk(8, 1)[::-1], range(64))],
    ids=["one tensor", "views", "paged"],
)


@pytest.fixture
def store(start_node, connect):
    return connect(start_node("--ram", "256MiB"))


@each_form
def test_a_put_waits_for_what_the_callers_stream_writes(store, form):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(SHAPE, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        source.fill_(7)
        assert store.put(keys_for(64), form(source)).all()
    out = torch.zeros(SHAPE)
    assert store.get_into(keys_for(64), out).all()
    assert (out == 7).all()


@each_form
def test_a_get_waits_for_the_callers_stream_and_is_complete_for_any_other(store, form):
    assert store.put(keys_for(64), torch.full(SHAPE, 7.0)).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(SHAPE, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        before = out.clone()
        assert store.get_into(keys_for(64), form(out)).all()
    assert (out == 7).all()
    assert not before.any()


@each_form
def test_a_get_that_times_out_never_writes_later(store, form):
    assert store.put(keys_for(64), torch.full(SHAPE, 7.0)).all()
    out = torch.zeros(SHAPE, device="cuda")
    torch.cuda._sleep(4 * BUSY_CYCLES)
    assert not store.get_into(keys_for(64), form(out), timeout=0.1).any()
    torch.cuda.synchronize()
    assert not out.any()


@each_form
def test_calls_reuse_the_staging_memory(store, form):
    out = torch.ones(SHAPE, device="cuda")
    assert store.put(keys_for(64), form(out)).all()
    assert store.get_into(keys_for(64), form(out)).all()
    allocated = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for turn in range(10):
        assert store.put(keys_for(64, str(turn)), form(out)).all()
        store.delete(keys_for(64, str(turn)))
        assert store.get_into(keys_for(64), form(out)).all()
    assert torch.cuda.max_memory_allocated() == allocated


def test_layers_in_allocations_of_their_own_that_span_over_4_gib(store):
    """One kernel reaches them all, by offsets that do not fit in 32 bits."""
    layers = [torch.zeros(1 << 17, 8192, dtype=torch.uint8, device="cuda") for _ in range(5)]
    ids = [(1 << 17) - 1, 0, 77_777]
    blocks = torch.randint(1, 256, (3, 5, 8192), dtype=torch.uint8)
    assert store.put(keys_for(3), blocks).all()
    assert store.get_into(keys_for(3), Paged(layers, ids)).all()
    assert torch.equal(torch.stack([layer[ids] for layer in layers], 1).cpu(), blocks)
    assert [int(layer.any(1).sum()) for layer in layers] == [3] * 5
    assert store.put(keys_for(3, "b"), Paged(layers, ids)).all()
    assert store.get(keys_for(3, "b")) == store.get(keys_for(3))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_rank_makes_no_context_on_the_first_device(start_node):
    """In a process of its own, which has not touched that device."""
    program = f"""
import torch
from kvstore import Namespace
from kvstore_client import Client, Paged
torch.cuda.set_device(1)
keys, layers = Namespace("a", "any", 1).keys(range(64)), torch.ones(4, 64, 1 << 15, device="cuda")
with Client({start_node("--ram", "256MiB").address!r}) as store:
    for move in store.put, store.get_into:
        torch.cuda._sleep({BUSY_CYCLES})
        assert move(keys, Paged(layers, range(64))).all()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
