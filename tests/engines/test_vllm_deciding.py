"""Whether a hit is loaded or computed, and what a lookup costs. See vllm_stand_in.py."""

import time
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore_client import Client
from kvstore_client.engines.vllm import worker
from kvstore_client.engines.vllm.messages import Loaded
from kvstore_client.engines.vllm.rates import LoadRate, PrefillRate
from tests.blocks import eventually
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in import BLOCK_TOKENS
from tests.engines.vllm_store import Store

H100_TOKENS_PER_S = 22_000


def loads(engine, prompt):
    """Whether a stored prompt is loaded, rather than computed."""
    engine.forget()
    computed = engine.generate(prompt).computed_tokens
    engine.settle()
    assert computed in (1, len(prompt))
    return computed == 1


@pytest.mark.parametrize(
    ("shape", "tokens", "tokens_per_s"),
    [
        ({"layers": 32, "head_size": 512}, 2048, 33_000),
        ({"layers": 80, "head_size": 64, "ranks": 8}, 1024, 12_000),
    ],
    ids=["Llama-8B", "Llama-70B on eight ranks"],
)
def test_a_gpu_loads_its_hits_from_ram(stand_in, monkeypatch, shape, tokens, tokens_per_s):
    """The caches have their real sizes. The times of a GPU and of its link are made up."""
    block_s = BLOCK_TOKENS * shape["layers"] * 8 * shape["head_size"] / 10e9
    monkeypatch.setattr(PrefillRate, "seconds_for", lambda _, count: count / tokens_per_s)
    monkeypatch.setattr(worker, "Loaded", lambda *load: Loaded(*load[:3], load[2] * block_s))
    with Store("--ram", "512MiB") as store:
        engine = stand_in(
            store.address,
            blocks=tokens // BLOCK_TOKENS + 8,
            engine_options={"max_model_len": tokens + 2},
            **shape,
        )
        engine.generate(prompt := new_prompt(tokens + 1))
        assert [loads(engine, prompt) for _ in range(3)] == [True] * 3
        assert engine.stats["declined_loads"] == 0


@pytest.fixture
def link(monkeypatch):
    """Adds `delay_s` to each read of each worker."""
    link, get_into = SimpleNamespace(delay_s=0.0), Client.get_into

    def slow_get_into(*args, **options):
        time.sleep(link.delay_s)
        return get_into(*args, **options)

    monkeypatch.setattr(Client, "get_into", slow_get_into)
    return link


@pytest.fixture
def gpu_with_a_hit(stand_in, store):
    def start(tokens_per_s=H100_TOKENS_PER_S, settings=None, **options):
        engine = stand_in(
            store.address, "kv_both", settings, prefill_rate=tokens_per_s, blocks=512, **options
        )
        engine.generate(prompt := new_prompt(2049))
        return engine, prompt

    return start


def test_slow_loads_are_declined_until_a_trial_finds_them_quick(gpu_with_a_hit, link):
    engine, prompt = gpu_with_a_hit()
    link.delay_s = 1.5
    assert [loads(engine, prompt) for _ in range(4)] == [True, False, True, False]
    assert (engine.stats["declined_loads"], engine.stats["declined_tokens"]) == (2, 2 * 2048)
    link.delay_s = 0
    assert [loads(engine, prompt) for _ in range(4)] == [True] * 4


def test_the_times_of_ranks_are_not_added_up(gpu_with_a_hit, link):
    engine, prompt = gpu_with_a_hit(tokens_per_s=2000, ranks=8)
    link.delay_s = 0.4
    assert [loads(engine, prompt) for _ in range(3)] == [True] * 3


def test_always_load_ignores_the_times(gpu_with_a_hit, link):
    engine, prompt = gpu_with_a_hit(settings={"always_load": True})
    link.delay_s = 1.5
    assert [loads(engine, prompt) for _ in range(2)] == [True] * 2


def test_a_request_that_resumes_is_not_timed_as_a_prefill(gpu_with_a_hit, monkeypatch):
    engine, _ = gpu_with_a_hit()
    running = engine.add(new_prompt(1000), 30, {"kvstore_save": False})
    engine.run(lambda: len(running.tokens) > 3)
    engine.core.pause_scheduler("keep", clear_cache=False)
    engine.run(lambda: not engine.core.batch_queue)
    engine.core.pause_scheduler("keep")
    engine.core.resume_scheduler()
    timed = []
    monkeypatch.setattr(PrefillRate, "began", lambda _, *prefill: timed.append(prefill))
    engine.settle()
    assert running.computed_tokens > 2000 and not timed


seconds = st.floats(0.001, 100)
timed_loads = st.lists(st.tuples(st.integers(0, 5000), seconds), min_size=1, max_size=10)


@given(timed_loads, st.integers(0, 100))
def test_no_history_keeps_a_quick_store_from_being_used(history, declined):
    rate = LoadRate()
    for blocks, load_s in history:
        rate.observe(blocks, load_s, 0.0, now=0.0)
    for _ in range(declined):
        rate.declines(1000, 0.0, 0.1, now=0.0)
    assert not all(rate.declines(1000, 0.0, 0.1, now=0.0) for _ in range(declined + 2))
    assert not rate.declines(1000, 0.0, 0.1, now=31.0)
    rate.observe(1000, 0.09, 0.0, now=31.0)
    assert not any(rate.declines(1000, 0.0, 0.1, now=31.0) for _ in range(10))


@pytest.mark.parametrize(
    "load", [(1, 0.04, 0.0), (1000, 5.0, 4.0)], ids=["a short load", "a load from flash"]
)
def test_latency_and_waits_for_flash_do_not_lower_the_rate(load):
    rate = LoadRate()
    assert not rate.declines(1000, 9.0, 0.1, now=0.0), "nothing has been timed"
    rate.observe(*load, now=0.0)
    assert not rate.declines(1000, 0.0, 0.1, now=0.0)
    assert rate.declines(1000, 9.0, 0.1, now=0.0), "the store says that it would be slow"


def test_one_stalled_load_does_not_lower_the_rate_but_two_do():
    rate = LoadRate()
    rate.observe(8, 0.01, 0.0, now=0.0)
    rate.observe(8, 2.0, 0.0, now=0.0)
    assert not rate.declines(8, 0.0, 0.1, now=0.0)
    rate.observe(8, 2.0, 0.0, now=0.0)
    assert rate.declines(8, 0.0, 0.1, now=0.0)


def all_up(client):
    return all(node["up"] for node in client.stats().values())


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_lookup_leaves_on_flash_what_the_engine_has(stand_in, start_node, tmp_path, nodes):
    started = [start_node(f"--drive={tmp_path}/{n}:64MiB") for n in range(nodes)]
    target = ",".join(node.address for node in started)
    writer, engine = (stand_in(target, head_size=64, ranks=2) for _ in range(2))
    writer.generate(prompt := new_prompt(40 * BLOCK_TOKENS + 1))
    writer.settle()
    engine.generate(prompt[: 30 * BLOCK_TOKENS + 1])
    engine.settle()
    with Client(target) as client:
        assert client.flush()
        for node in started:
            node.stop()
            node.start()
    for half in engine.scheduler, *engine.workers:
        eventually(partial(all_up, half.connector._client))

    def matched():
        """A cluster's client reports its matches with its next probe, or when asked for stats."""
        nodes = engine.scheduler.connector._client.stats().values()
        return sum(node["matched_blocks"] for node in nodes)

    before, matched_before = engine.stats["loaded_bytes"], matched()
    assert engine.generate(prompt).computed_tokens == 1
    engine.settle()
    with Client(target) as client:
        figures = client.stats().values()
    from_flash = sum(drive["read_bytes"] for node in figures for drive in node["drives"])
    assert from_flash == engine.stats["loaded_bytes"] - before
    eventually(lambda: matched() - matched_before == 4 * 40)  # KV heads, blocks
