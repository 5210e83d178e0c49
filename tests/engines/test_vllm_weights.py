"""An engine shares blocks by the weights that it has now. See vllm_stand_in.py.

The stand-in's one weight is in every slot that it writes, so a block from other weights is a wrong
read, which fails `settle`.
"""

import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvstore_client.engines.vllm import weights
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in_worker import OLDEST, StandInWorker


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def engines(request, stand_in, store):
    return [stand_in(store.address, ranks=request.param) for _ in range(2)]


def shares(writer, reader):
    writer.generate(prompt := new_prompt(161))
    writer.settle()
    computed = reader.generate(prompt).computed_tokens
    reader.settle()
    return computed == 1


def pause(engine, meanwhile=lambda: None, **options):
    engine.settle()
    engine.core.pause_scheduler(**options)
    meanwhile()
    engine.core.resume_scheduler()


def reload(engine, weight):
    engine.core.collective_rpc("reload_weights", args=(weight,))


each_pause = pytest.mark.parametrize(
    "options", [{}, {"clear_cache": False}, *[{"reset_connector": False}] * (not OLDEST)], ids=str
)


@each_pause
def test_a_pause_does_not_end_sharing(engines, options):
    one, other = engines
    assert shares(other, one)
    pause(one, **options)
    assert shares(other, one)
    pause(one, **options)
    one.generate(prompt := new_prompt(161), 8)
    one.settle()
    assert other.generate(prompt).computed_tokens == 1


@pytest.mark.parametrize("paused", [True, False])
def test_nor_does_a_reload_of_the_same_weights(engines, paused):
    one, other = engines
    assert shares(other, one)
    if paused:
        pause(one, lambda: reload(one, 0))
    else:
        reload(one, 0)
    assert shares(other, one)
    assert shares(one, other)


def test_engines_share_again_once_they_have_the_same_weights(engines):
    one, other = engines
    pause(one, lambda: reload(one, 1))
    assert not shares(other, one) and not shares(one, other)
    pause(other, lambda: reload(other, 1))
    assert shares(other, one) and shares(one, other)


def test_going_back_to_the_first_weights_finds_their_blocks(engines):
    one, _ = engines
    one.generate(prompt := new_prompt(161))
    for weight, computed in (1, 161), (0, 1), (1, 1):
        pause(one, lambda weight=weight: reload(one, weight))
        assert one.generate(prompt).computed_tokens == computed
    one.settle()


@each_pause
def test_a_change_that_no_method_announces_is_found_after_a_pause(engines, options):
    one, other = engines
    assert shares(other, one)
    pause(one, lambda: one.workers[-1].get_model().weight.fill_(1), **options)
    assert not shares(one, other) and not shares(other, one)


def test_or_after_a_reset_of_the_prefix_cache(engines):
    one, other = engines
    assert one.core.reset_prefix_cache()
    assert shares(other, one)
    one.workers[-1].get_model().weight.fill_(1)
    assert one.core.reset_prefix_cache()
    assert not shares(other, one) and not shares(one, other)


def write_a_weight(model):
    model.weight.fill_(1)


def add_a_hook(model):
    model.register_forward_hook(print)


@pytest.mark.parametrize("change", [write_a_weight, add_a_hook])
def test_a_change_by_a_callers_own_code_needs_no_pause(stand_in, store, change):
    one, other = (stand_in(store.address) for _ in range(2))
    one.core.collective_rpc("apply_model", args=(repr,))
    assert shares(other, one)
    one.forget()
    one.core.collective_rpc("apply_model", args=(change,))
    assert not shares(other, one) and not shares(one, other)


@pytest.mark.skipif(OLDEST, reason="it has no such probe")
def test_a_readiness_probe_sets_off_no_hashing(stand_in, store, monkeypatch):
    monkeypatch.setattr(StandInWorker, "has_incomplete_weight_update", lambda _: False, False)
    engine = stand_in(store.address)
    hashed = []
    monkeypatch.setattr(weights, "hash_tensor", hashed.append)
    assert engine.core.is_inference_ready()
    engine.generate(new_prompt(161))
    assert not hashed


def test_an_update_and_a_reset_need_no_pause(engines):
    for engine in engines:
        engine.generate(new_prompt(161))
        engine.settle()
        reload(engine, 1)
        engine.forget()
        engine.add(new_prompt(161))
        time.sleep(
            0.1
        )  # so that it is looked up, and runs before the scheduler hears of the update
        engine.settle()
    assert shares(*engines)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 30])
def test_blocks_left_from_other_weights_are_not_shared(engines, steps, reset):
    """Without a pause, vLLM keeps its own cache and its running requests across an update."""
    one, other = engines
    one.generate(new_prompt(5))
    reload(one, 1)
    running = one.add(prompt := new_prompt(161), 40)
    time.sleep(0.1)  # for its lookup
    for _ in range(steps):
        one.step()
    one.core.collective_rpc("synchronize_device")
    reload(one, 0)
    if reset:
        one.core.reset_prefix_cache(reset_connector=True)  # which fails, as a request is running
    one.run(lambda: running.finished)
    one.generate(prompt + running.tokens)
    one.run(lambda: not one.busy)
    other.generate(prompt + running.tokens)
    other.settle()

    for worker in one.workers:
        worker.forward_pass.wrong_reads.clear()  # from its own cache
    pause(one)
    assert shares(one, other)


def test_the_weights_are_not_read_until_a_request_needs_them(engines, monkeypatch):
    """While an engine sleeps they are not in memory, but it still takes steps."""
    one, _ = engines
    read = []
    monkeypatch.setattr(weights, "hash_tensor", lambda tensor: read.append(tensor) or "")
    one.generate(new_prompt(161))
    one.run(lambda: not one.scheduler.connector.has_pending_push_work())
    one.add(new_prompt(5))
    one.core.pause_scheduler()
    waiting = one.add(new_prompt(161))
    assert one.busy
    one.run(lambda: not one.busy)
    assert not read
    one.core.resume_scheduler()
    one.run(lambda: waiting.finished)
    assert len(read) == len(one.workers)


def test_weights_that_cannot_be_read_count_as_changed(stand_in, store, monkeypatch):
    monkeypatch.setattr(weights, "hash_tensor", lambda tensor: tensor.no_such_thing)
    one, other = stand_in(store.address), stand_in(store.address)
    assert shares(other, one)
    pause(one), pause(other)
    assert not shares(other, one)


@given(
    st.sampled_from([torch.bfloat16, torch.float8_e4m3fn, torch.int32]),
    st.sampled_from([(3, 5), (512, 513), (2100, 2101)]),
    st.lists(st.tuples(st.integers(0, 2999), st.integers(0, 2999)), min_size=1, max_size=2),
    st.booleans(),
)
def test_a_hash_sees_any_flipped_sign_but_not_the_address(one_bits, dtype, shape, places, turned):
    memory = one_bits[: 1 + shape[0] * shape[1] * dtype.itemsize]
    tensor = memory[1:].clone().view(dtype).view(shape)
    before = weights.hash_tensor(tensor.T if turned else tensor)
    if dtype.itemsize == 1:
        elsewhere = memory[1:].view(dtype).view(shape)
        assert weights.hash_tensor(elsewhere.T if turned else elsewhere) == before
    for row, column in {(row % shape[0], column % shape[1]) for row, column in places}:
        tensor.view(torch.uint8)[row, (column + 1) * dtype.itemsize - 1] ^= 0x80
    assert weights.hash_tensor(tensor.T if turned else tensor) != before


@pytest.fixture(scope="module")
def one_bits():
    return torch.full((1 + 2100 * 2101 * 4,), 0xFF, dtype=torch.uint8)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_hash_sees_swapped_values(axis):
    tensor = torch.arange(4 << 16, dtype=torch.int32).view(4, -1)
    assert weights.hash_tensor(tensor) != weights.hash_tensor(tensor.roll(1, axis))
