"""The users and the modelled GPU, on no clock."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import load_fit
from kvstore_cli.load import paper
from kvstore_cli.load.gpu import Gpu, GpuModel
from kvstore_cli.load.users import Request, Users

WORKLOAD, MODEL = paper.WORKLOAD, GpuModel()


def crowd_requests(users, engines, seconds, seed=0):
    crowd = Users(WORKLOAD, engines, seed)
    crowd.join(users, 0)
    return crowd.requests(0, seconds / 3) + crowd.requests(seconds / 3, seconds)


@given(st.integers(1, 40), st.integers(2, 8), st.integers(0, 99))
@settings(max_examples=25)
def test_each_user_asks_once_an_interval_and_moves_every_time(users, engines, seed):
    turns = defaultdict(list)
    for request in crowd_requests(users, engines, 100, seed):
        turns[request.user].append(request)
    assert [len(each) for each in turns.values()] == [5] * users
    for before, after in (pair for each in turns.values() for pair in pairwise(each)):
        assert after.due - before.due == pytest.approx(20)
        assert after.engine != before.engine
        assert after.turn == before.turn + 1


def test_a_turn_extends_the_one_before_and_prompts_average_three_gigabytes():
    prompts = [WORKLOAD.prompt(Request(0, 0, 7, turn)) for turn in range(8)]
    shared = [np.cumprod(a[: len(b)] == b[: len(a)]).sum() for a, b in pairwise(prompts)]
    assert {len(p) - n for p, n in zip(prompts[1:], shared, strict=True)} == {WORKLOAD.turn_tokens}
    assert np.mean([len(p) for p in prompts]) * MODEL.token_bytes == pytest.approx(3e9, rel=1e-3)
    assert (WORKLOAD.prompt(Request(0, 0, 8, 0))[:16] != prompts[0][:16]).any()


def test_the_shipped_model_gives_the_papers_figures_without_offload():
    assert load_fit.levels_off_at(MODEL) == pytest.approx(160, rel=0.01)
    held = replace(WORKLOAD, settle_s=100)
    assert [load_fit.held(MODEL, n, held)["met"]["p50"] for n in (140, 160)] == [True, False]


def test_a_gpu_computes_only_what_it_neither_kept_nor_loaded():
    jobs, loading, output = [], [], []
    gpu = Gpu(MODEL, WORKLOAD, jobs.append, output.append, loading.append)
    gpu.submit(Request(0, 0, 0, 0), 0)
    gpu.resume(loading.pop(), 0, 0)
    gpu.submit(Request(20, 0, 0, 2), 20)
    gpu.resume(loading.pop(), 2048, 20.25)
    gpu.advance(100)
    cold, warm = jobs
    assert cold.first_token == pytest.approx(MODEL.prefill_s(0, cold.prompt_tokens), rel=0.05)
    assert warm.gpu_hit_tokens == cold.prompt_tokens // 256 * 256
    rest_s = MODEL.prefill_s(warm.gpu_hit_tokens + 2048, warm.prompt_tokens) + MODEL.decode_s(0)
    assert warm.sample().first_token_s == pytest.approx(0.25 + rest_s)
    assert sum(tokens for _, tokens in output) == 2 * WORKLOAD.reply_tokens


@given(st.integers(1, 80), st.integers(0, 99))
@settings(max_examples=10)
def test_every_request_is_answered_or_given_up_whatever_the_load(users, seed):
    jobs, output = [], []
    gpu = Gpu(MODEL, WORKLOAD, jobs.append, output.append)
    for request in (requests := crowd_requests(users, 1, 60, seed)):
        gpu.submit(request, request.due)
    gpu.advance(1e6)
    assert sorted(job.request for job in jobs) == requests
    served = sum(job.first_token < math.inf for job in jobs)
    assert sum(tokens for _, tokens in output) == served * WORKLOAD.reply_tokens
    assert max(tokens for _, tokens in output) * WORKLOAD.prompt_tokens(0) < 64e9 / 131_072
