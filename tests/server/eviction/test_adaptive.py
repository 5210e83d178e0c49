import gc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.traffic import generate
from kvstore import Namespace
from kvstore_cli.simulator.simulation import (
    SimulatedNode,
    ideal_lru,
    keys_of,
    simulate,
    whole_under_lru,
)
from kvstore_server.eviction import adaptive, history, reuse, shadow
from kvstore_server.eviction.adaptive import Adaptive
from tests.blocks import where

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error")]

SPACE = Namespace("m", "d", 1)


@pytest.fixture(scope="module", autouse=True)
def no_leftovers():
    """Warnings are errors here, so another module's unclosed socket must not be collected here."""
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        gc.collect()


def gain(shape, share, serve=SimulatedNode.serve, count=1500):
    requests = generate(shape, count)
    capacity = int(share * len(np.unique(np.concatenate(requests))))
    keys, node = keys_of(requests), SimulatedNode(Adaptive, capacity)
    if serve is as_one_node_of_two:
        pairs = zip(requests, keys, strict=True)
        requests = [request[on_this_node(its)] for request, its in pairs]
    return sum(serve(node, its) for its in keys) / ideal_lru(requests, capacity).sum()


def leading(node, keys):
    return int((node.index.find(keys.digests) != 0).cumprod().sum())


@pytest.mark.parametrize(
    ("shape", "share", "least"),
    [
        ("documents", 0.05, 1.2),
        ("agents", 0.05, 1.05),
        ("turns", 0.3, 2),
        ("scans", 0.05, 1.1),
        ("recent", 0.2, 0.98),
        ("documents+recent", 0.2, 0.98),
        ("turns+agents", 0.5, 0.98),
        ("documents+turns", 0.2, 0.99),
    ],
)
def test_it_beats_lru_or_stays_level(shape, share, least):
    assert gain(shape, share) >= least


def without_a_match(node, keys):
    held = leading(node, keys)
    node.read(keys[:held])
    node.put(keys[held:])
    return held


def matching_twice_and_putting_in_pieces(node, keys):
    node.match(keys)
    node.read(keys[: (held := node.match(keys))])
    for start in range(held, len(keys), 16):
        node.put(keys[start : start + 16])
    return held


def on_this_node(keys):
    return keys.lineage["route"] % 2 == 0


def as_one_node_of_two(node, keys):
    node.policy.matched(keys.digests, node.index.find(keys.digests), ours := on_this_node(keys))
    node.read(keys[ours][: (held := leading(node, keys[ours]))])
    node.put(keys[ours][held:])
    return held


@pytest.mark.parametrize(
    "serve", [without_a_match, matching_twice_and_putting_in_pieces, as_one_node_of_two]
)
def test_it_learns_however_the_calls_come(serve):
    assert gain("documents", 0.03, serve) > 1.15


def test_it_learns_from_a_sample_in_a_history_that_wraps(monkeypatch):
    monkeypatch.setattr(history, "_TABLE", 1 << 12)
    monkeypatch.setattr(reuse, "_MOST_TALLIED", 1 << 9)
    for module in adaptive, history, reuse, shadow:
        monkeypatch.setattr(module, "RING", 1 << 11)
    assert gain("documents", 0.06, count=2500) > 1.1


def test_a_model_that_is_always_wrong_loses_under_a_percent(monkeypatch):
    monkeypatch.setattr(reuse.ReuseModel, "density", lambda _, kinds, ages: 1 - 1 / (ages + 2))
    assert gain("agents", 0.15, count=2500) > 0.99


@pytest.mark.parametrize("prompts_held", [5, 40])
def test_what_was_just_stored_is_there_though_its_like_never_comes_back(prompts_held):
    node, prompts = SimulatedNode(Adaptive, 20 * prompts_held), []
    for number in range(400):
        regular = number // 2 % prompts_held
        prompts.append(keys := SPACE.keys([1000 + number if number % 2 else regular] * 20))
        matching_twice_and_putting_in_pieces(node, keys)
        assert all(leading(node, keys) == 20 for keys in prompts[-4:])


@pytest.mark.parametrize("serve", [SimulatedNode.serve, matching_twice_and_putting_in_pieces])
@pytest.mark.parametrize(("shape", "capacity"), [("agents", 200), ("documents", 120)])
def test_a_tiny_node_keeps_each_fresh_prompt_that_lru_would(shape, capacity, serve):
    requests, node = generate(shape, 500), SimulatedNode(Adaptive, capacity)
    prompts = keys_of(requests)
    promised = [whole_under_lru(requests, capacity, later) for later in range(4)]
    assert 0.1 < promised[3].mean() < 0.9
    for number, keys in enumerate(prompts):
        serve(node, keys)
        for later in range(min(number + 1, 4)):
            earlier = prompts[number - later]
            assert leading(node, earlier) == len(earlier) or not promised[later][number - later]


def test_lookups_that_wait_for_their_turn_do_not_use_up_the_promise():
    node, stored = SimulatedNode(Adaptive, 400), []
    regular = [SPACE.keys([number] * 20) for number in range(20)]
    for number in range(200):
        node.serve(regular[number % 20])
        node.serve(regular[(number + 10) % 20])
        for waiting in range(8):
            node.match(SPACE.keys([number, waiting]))
        node.serve(keys := SPACE.keys([1000 + number] * 20))
        stored.append(keys)
        assert all(leading(node, keys) == 20 for keys in stored[-2:])


def test_after_a_shift_it_gives_back_little_of_what_it_has_won():
    requests = generate("documents+recent", 6000)
    capacity = len(np.unique(np.concatenate(requests))) // 20
    hits = simulate(Adaptive, keys_of(requests), capacity).hits
    assert hits[3000:].sum() > 0.98 * ideal_lru(requests, capacity)[3000:].sum()


def test_a_prompt_larger_than_the_node_does_not_empty_it():
    node, hits = SimulatedNode(Adaptive, 160), []
    for number in range(100):
        hits.append(sum(node.serve(SPACE.keys([user] * 30)) for user in range(4)))
        if number % 4 == 0:
            node.serve(SPACE.keys([1000 + number] * 200))
    assert hits[50:] == [120] * 50


def test_hot_prompts_outlast_a_scan_of_three_times_the_capacity():
    node = SimulatedNode(Adaptive, 1000)
    hot = [SPACE.keys([number] * 10) for number in range(30)]
    for keys in hot * 4 + [SPACE.keys([number] * 10) for number in range(100, 400)]:
        node.serve(keys)
    assert [leading(node, keys) for keys in hot] == [10] * 30


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([0, 1, 50]))
def test_any_calls_leave_ranks_that_are_numbers(seed, capacity, ram_bytes):
    random = np.random.default_rng(seed)
    node = SimulatedNode(lambda index: Adaptive(index, ram_bytes, 300), capacity)
    pool = SPACE.keys(range(400))
    for call in random.integers(6, size=400):
        start, count = random.integers(400), random.integers(min(capacity, 40) + 1)
        keys = pool[start : start + count] if start % 2 else pool[random.permutation(400)[:count]]
        slots = node.index.find(keys.digests)
        actions = node.match, node.read, node.put, node.serve
        if call < len(actions):
            actions[call](keys)
        elif call == 4:
            node.policy.prefetched(slots[slots != 0])
        else:
            node.index.remove(slots[slots != 0])
            node.index.free(slots[slots != 0])
    assert np.isfinite(node.policy.ram_priority(where(node.index))).all()
