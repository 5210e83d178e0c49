"""The gate, the meter and the read order, on a made-up clock."""

import asyncio
import heapq
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore_server.admission import link
from kvstore_server.admission.conversations import ExpectedKeys
from kvstore_server.admission.gate import Gate, Resource
from kvstore_server.flash.device.meter import BandwidthMeter
from kvstore_server.flash.read_order import BACKGROUND, QueuedRead, ReadQueue, due_time

CAPACITY = 1e9
TICK_S = 0.1


def simulate(
    offered,
    seconds,
    *,
    think_s=2.0,
    headroom=2,
    models=1,
    turn_share=0.01,
    seed=0,
    speed=lambda _: 1,
):
    """Conversations of five turns. `offered(t, model)` is their load, as a share of capacity.

    `speed(t)` is the share of their capacity that the drives are measured at.

    Returns, for each tick, the share of capacity that was asked for, and who was let in or not.
    """
    rng, gate, turns = np.random.default_rng(seed), Gate(headroom, 0.0), []
    turn_bytes = CAPACITY * turn_share
    ticks = int(seconds / TICK_S)
    served = np.zeros(ticks)
    span = round(10 * turn_share / TICK_S)  # the ticks in which the drives can do ten turns
    load, admitted, refused = np.zeros(ticks), np.zeros((ticks, models)), np.zeros((ticks, models))
    for tick in range(ticks):
        gate.update(now := tick * TICK_S, [CAPACITY * speed(now), math.inf, math.inf])
        for model in range(models):
            for _ in range(rng.poisson(offered(now, model) * CAPACITY / (5 * turn_bytes) * TICK_S)):
                if gate.admit(model):
                    refused[tick, model] += 1
                    continue
                admitted[tick, model] += 1
                for at in now + np.append(0, rng.uniform(0.5, 1.5, 4).cumsum()) * think_s:
                    heapq.heappush(turns, (at, model))
        while turns and turns[0][0] <= now:
            gate.read_at = now
            # The drives cannot do more than their capacity, whatever is asked.
            if served[max(tick + 1 - span, 0) : tick + 1].sum() < span:
                served[tick] += turn_bytes / CAPACITY / TICK_S
                gate.charge(turns[0][1], Resource.FLASH, turn_bytes)
            load[tick] += turn_bytes / CAPACITY / TICK_S
            heapq.heappop(turns)
    return load, admitted, refused


def by_second(values, seconds=1):
    return values.reshape(-1, int(seconds / TICK_S)).mean(axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_bursts_within_the_headroom_are_all_admitted(seed):
    _, admitted, refused = simulate(lambda t, _: 0.9 * (t % 4 < 2), 180, seed=seed)
    assert admitted.sum() > 1000 and not refused.any()


@pytest.mark.parametrize("seed", range(5))
def test_chance_does_not_close_the_gate_on_few_large_conversations(seed):
    _, admitted, refused = simulate(lambda *_: 0.45, 300, turn_share=0.1, seed=seed)
    assert admitted.sum() > 200 and not refused.any()


@pytest.mark.parametrize("turn_share", [0.01, 0.1])
def test_a_small_excess_closes_the_gate_if_it_lasts(turn_share):
    load, _, refused = simulate(lambda *_: 0.65, 600, turn_share=turn_share)
    assert refused.any() and load[3000:].mean() < 0.52


@pytest.mark.parametrize("think_s", [0.2, 2, 20])
def test_overload_settles_near_the_budget_without_swinging(think_s):
    load, _, _ = simulate(lambda *_: 3, 400, think_s=think_s)
    settled = by_second(load, 10)[20:]
    assert settled.min() > 0.25 and settled.max() < 0.65
    assert 0.35 < settled.mean() <= 0.52


def test_the_gate_reopens_by_itself():
    _, admitted, refused = simulate(lambda t, _: 3 if t < 60 else 0.3, 150)
    assert refused[:600].sum() > admitted[:600].sum() and not refused[900:].any()


@pytest.mark.parametrize("slow", [0.6, 0.25, 0.001])
def test_refusals_end_soon_after_a_slow_spell(slow):
    _, _, refused = simulate(lambda *_: 0.4, 260, speed=lambda t: slow if 60 < t < 160 else 1)
    assert refused[:1600].any() and not refused[1900:].any()


def test_the_gate_opens_once_the_readers_have_gone():
    gate, states = Gate(2, 0.0), []
    gate.charge(1, Resource.FLASH, 9 * CAPACITY)
    gate.read_at = 0.0
    for tick in range(400):
        gate.update(tick * TICK_S, [CAPACITY, math.inf, math.inf])
        if not gate.admit(1):
            gate.charge(1, Resource.FLASH, CAPACITY * TICK_S)
        states.append(gate.state)
    assert states[0] == "closed" and set(states[200:]) == {"open"} and gate.used > 1.5


def test_a_new_model_warms_up_beside_one_that_takes_everything():
    _, admitted, refused = simulate(lambda t, model: [3, 0.08 * (t > 60)][model], 160, models=2)
    assert refused[600:, 0].sum() > 3 * admitted[600:, 0].sum()
    assert admitted[:, 1].sum() > 9 * refused[:, 1].sum()


def test_a_headroom_of_one_turns_the_gate_off():
    assert not simulate(lambda *_: 3, 30, headroom=1)[2].any()


def test_the_retry_hint_says_when_the_gate_reopens():
    gate, capacity = Gate(2, 0.0), [CAPACITY, math.inf, math.inf]
    gate.charge(1, Resource.FLASH, 9 * CAPACITY)
    gate.read_at = 0.0
    gate.update(0.1, capacity)
    retry_s = gate.admit(1)
    gate.update(retry_s - 0.2, capacity)
    assert gate.admit(1) and gate.state == "closed"
    gate.update(retry_s + 0.2, capacity)
    assert not gate.admit(1)


def test_the_meter_follows_a_slowdown_but_not_a_hiccup():
    meter, now = BandwidthMeter(None), 0.0

    def transfer(seconds, times=1):
        nonlocal now
        for _ in range(times):
            meter.record(10**7, now, now := now + seconds, alone=True)
            now += 0.5  # idle time is not slowness

    transfer(0.01, 5)
    transfer(3.0)
    assert meter.bytes_per_s == pytest.approx(1e9)
    transfer(0.04, 4)
    assert meter.bytes_per_s == pytest.approx(0.25e9)


def test_the_meter_counts_overlapping_transfers_once_and_keeps_to_the_limit():
    meter, limited = BandwidthMeter(None), BandwidthMeter(1e6)
    for each in meter, limited:
        each.record(10**7, 0.5, 1.0, alone=False)
        each.record(10**7, 0.0, 2.0, alone=True)
    assert (meter.bytes_per_s, limited.bytes_per_s) == (pytest.approx(1e7), 1e6)


def test_short_reads_pass_long_ones_but_not_for_ever():
    long = due_time(0, 1.0, 0, math.inf)
    assert due_time(0.5, 0.01, 0, math.inf) < long < due_time(5, 0.01, 0, math.inf)


def test_a_read_is_not_put_back_past_its_deadline():
    assert due_time(0, 0.5, 9, 2.0) + 0.5 < 2.0


def test_a_client_with_a_backlog_yields_to_one_without():
    assert due_time(0.1, 0.01, 0, math.inf) < due_time(0, 0.01, 0.5, math.inf)


def test_a_short_read_goes_ahead_of_a_long_one_only_if_it_would_be_late():
    queue = ReadQueue()
    queue.waiting = [QueuedRead(10**8, b"", due_time(0, 1.8, 0, 2), 2) for _ in range(18)]
    hurried, patient = (queue.place(0.1, 10**7, 0.05, end, CAPACITY) for end in (1, 9))
    assert queue.bytes_before(hurried) == 0 and patient == 0.1
    assert queue.place(0.1, 10**9, 0.05, 1, CAPACITY) == 0.1  # it is long itself


@pytest.mark.parametrize(("deadline", "bytes_ahead"), [(1, 10**8), (9, 0)])
def test_a_long_read_passes_no_short_one_that_it_would_make_late(deadline, bytes_ahead):
    queue = ReadQueue()
    queue.waiting = [QueuedRead(10**8, b"", due_time(0, 0.1, 0, deadline), deadline)]
    due = queue.place(due_time(0.01, 1.8, 0, 2), 18 * 10**8, 0.01, 2, CAPACITY)
    assert queue.bytes_before(due) == bytes_ahead


def test_a_link_that_was_slow_at_the_start_is_looked_at_again(monkeypatch):
    async def follow():
        following = asyncio.create_task(link.follow_link(slow, "127.0.0.1"))
        while slow.bytes_per_s == 1e6:
            await asyncio.sleep(0.001)
        following.cancel()

    slow = link.Link(1e6)
    monkeypatch.setattr(link, "FOLLOW_EVERY_S", 0)
    asyncio.run(asyncio.wait_for(follow(), 20))
    assert slow == link.find_link("127.0.0.1")


def test_the_queue_runs_the_earliest_drops_the_late_and_holds_background_work():
    queue = ReadQueue()
    guess, second, first, late = queue.waiting = [
        QueuedRead(10**6, b"", due, deadline)
        for due, deadline in [(BACKGROUND, 9), (2, 9), (1, 9), (0, 1)]
    ]
    assert queue.drop_late(1, CAPACITY) == [late]
    begun = [queue.begin_next(CAPACITY, background=False) for _ in range(3)]
    assert begun == [first, second, None]
    assert queue.begin_next(CAPACITY, background=True) is guess


def test_expected_keys_are_bounded_and_the_oldest_go_first():
    expected = ExpectedKeys()
    batches = np.random.default_rng(0).integers(2**64, size=(70, 1100, 2), dtype=np.uint64)
    assert not expected.has(np.zeros(2, np.uint64), newest_only=False)
    for batch in batches:
        expected.add(batch)

    def known(row, newest_only=False):
        return [expected.has(batch[row], newest_only=newest_only) for batch in batches]

    assert known(0) == known(1023) == [False] * 6 + [True] * 64 and not any(known(1024))
    assert known(0, newest_only=True) == [False] * 68 + [True] * 2


@given(st.lists(st.tuples(st.integers(1, 10**8), st.floats(0, 9), st.floats(0, 1)), max_size=20))
def test_exactly_the_reads_that_would_be_late_are_dropped(arrivals):
    queue, now = ReadQueue(), 0
    for size, patience_s, pause_s in arrivals:
        queue.add(QueuedRead(size, b"", now, now + patience_s))
        now += pause_s
        late = [read for read in queue.waiting if now + read.size / CAPACITY > read.deadline]
        assert queue.drop_late(now, CAPACITY) == late
