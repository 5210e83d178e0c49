"""What only a real device can show. test_tensors.py also has cases for one."""

import pytest
import torch

from tests.engines.test_tensors import NEEDS_GPU, keys_for

pytestmark = NEEDS_GPU

SHAPE = 64, 1 << 18
BUSY_CYCLES = 500_000_000  # some tenths of a second


@pytest.fixture
def store(start_node, connect):
    return connect(start_node("--ram", "256MiB"))


def test_a_put_waits_for_what_the_callers_stream_writes(store):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(SHAPE, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        source.fill_(7)
        assert store.put(keys_for(64), source).all()
    out = torch.zeros(SHAPE)
    assert store.get_into(keys_for(64), out).all()
    assert (out == 7).all()


def test_a_get_waits_for_the_callers_stream_and_is_complete_for_any_other(store):
    assert store.put(keys_for(64), torch.full(SHAPE, 7.0)).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.zeros(SHAPE, device="cuda")
        torch.cuda._sleep(BUSY_CYCLES)
        before = out.clone()
        assert store.get_into(keys_for(64), list(out)).all()
    assert (out == 7).all()
    assert not before.any()


def test_a_get_that_times_out_never_writes_later(store):
    assert store.put(keys_for(64), torch.full(SHAPE, 7.0)).all()
    out = torch.zeros(SHAPE, device="cuda")
    torch.cuda._sleep(4 * BUSY_CYCLES)
    assert not store.get_into(keys_for(64), out, timeout=0.1).any()
    torch.cuda.synchronize()
    assert not out.any()


def test_calls_reuse_the_staging_memory(store):
    out = torch.ones(SHAPE, device="cuda")
    assert store.put(keys_for(64), out).all()
    assert store.get_into(keys_for(64), list(out)).all()
    allocated = torch.cuda.memory_allocated()
    for _ in range(10):
        assert store.get_into(keys_for(64), list(out)).all()
    assert torch.cuda.memory_allocated() == allocated
