"""From what was noted down to the verdict, with sides whose answers are made up."""

import contextlib
import math
from collections import Counter

import pytest

from kvstore_cli.load import figures, paper
from kvstore_cli.load.ramp import Ramp, extended
from kvstore_cli.load.records import Log, Sample, Snapshot, StepRecord, TimedTransfer


def window(samples, transfers=(), busy_ms=100):
    cpu = Counter(cpu_busy_ms=busy_ms, cpu_idle_ms=1000 - busy_ms)
    snapshots = [Snapshot(0, Counter()), Snapshot(10, cpu)]
    return StepRecord(1, 0, 10, Log(samples, [], list(transfers)), 0, snapshots)


class Side:
    """Serves `users` in a step, and `held_users` in a hold."""

    def __init__(self, users, held_users=None, delay_s=0.0):
        self.users, self.held_users, self.delay_s = users, held_users or users, delay_s

    def steps(self, levels):
        most = self.users if len(levels) > 1 else self.held_users
        for users in levels:
            slow = users > most
            yield window([Sample(0, 2 if slow else 0.5, 100, delay_s=self.delay_s * slow)])


def run(without, ours, most=1000, hold_s=120, overload=True):
    sides = {"without_store": without, "with_store": ours}
    ramp = Ramp(paper.WORKLOAD, paper.USERS, most, hold_s, overload)
    steps = list(ramp.run(lambda name, _: contextlib.nullcontext(sides[name])))
    return steps, figures.verdict(steps)["p50"]


def test_a_ramp_extends_itself_and_a_hold_that_misses_moves_down():
    steps, most = run(Side(160, 150), Side(430, 380))
    assert [step["users"] for step in steps[13:]] == [280, 320, 360, 420, 480, 160, 140, 420, 360]
    assert most["with_store"] == {"users": 360, "limit": "latency", "held": True, "missed_at": 420}
    assert most["ratio"] == 360 / 140


def test_real_engines_get_no_step_after_their_first_miss():
    steps, _ = run(Side(40), Side(100), hold_s=0, overload=False)
    assert [bool(step["without_store"]) for step in steps] == [True] * 3 + [False] * 3


def test_a_limit_that_was_not_found_is_only_a_floor():
    assert run(Side(140), Side(5000), most=300)[1]["with_store"]["limit"] == "not reached"
    assert run(Side(140), Side(200, delay_s=1.5))[1]["with_store"]["limit"] == "load generator"
    assert run(Side(10), Side(200))[1]["ratio"] is None


def test_extension_always_rises():
    assert extended([1], 4) == [1, 2, 3, 4]
    assert extended([100], 140) == [100, 115, 130, 140]
    assert extended([2, 4, 8], 8) == [2, 4, 8]


def test_failures_count_as_slow_and_cannot_hide_behind_the_median():
    samples = [Sample(0, 0.1, 100)] * 97 + [Sample(0, math.inf, 100, failure="no")] * 3
    step = figures.step_figures(window(samples), 1)
    assert (step["first_token"]["p50_s"], step["first_token"]["p99_s"]) == (0.1, None)
    assert step["met"] == {"p50": False, "p99": False}


def test_traffic_is_spread_over_the_time_that_it_took():
    transfers = (
        TimedTransfer(-1, 1, 200, 0, 4),
        TimedTransfer(0.5, 2.5, 800, 0, 10),
        TimedTransfer(5, 6, 0, 100, 1),
    )
    traffic = figures.step_figures(window([], transfers), 1)["traffic"]
    assert (traffic["average_bytes_per_s"], traffic["peak_bytes_per_s"]) == (100, 400)
    assert traffic["write_share"] == pytest.approx(0.1)
    assert traffic["outstanding_blocks"] == {"average": 2.5, "peak": 14}


@pytest.mark.parametrize(("load_s", "kept_up"), [(0.1, False), (None, True)])
def test_a_full_host_is_blamed_unless_real_engines_may_be_filling_it(load_s, kept_up):
    step = figures.step_figures(window([Sample(0, 2, 100, load_s=load_s)], busy_ms=990), 1)
    assert figures.kept_up(step) == kept_up
