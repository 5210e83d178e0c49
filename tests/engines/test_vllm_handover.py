"""A prefiller's answer goes straight to a decoder, as through a proxy. See vllm_stand_in.py."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvstore_client import Client
from kvstore_client.metrics import problems
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in import BLOCK_TOKENS

TO_PREFILLER = {"do_remote_decode": True}
TIMEOUT_S = 2  # the default


@pytest.fixture
def saves(monkeypatch, stand_in):
    """Each put first waits for `delay_s`, or until the test ends."""
    saves, put, ended = SimpleNamespace(delay_s=0.0), Client.put, threading.Event()

    def slow_put(client, keys, blocks, **_):
        ended.wait(saves.delay_s)
        return put(client, keys, blocks)

    monkeypatch.setattr(Client, "put", slow_put)
    yield saves
    ended.set()


@pytest.fixture
def pair(stand_in, store, saves):
    def start(settings=None, **options):
        roles = "kv_producer", "kv_consumer"
        engines = [stand_in(store.address, role, settings, **options) for role in roles]
        for engine in engines:
            engine.generate(new_prompt(5))
        return engines

    return start


def prefill(prefiller, prompt):
    """The parameters that a proxy would pass on."""
    return json.loads(json.dumps(prefiller.generate(prompt, 1, TO_PREFILLER).kv_transfer_params))


def timed(engine, prompt, parameters):
    started = time.monotonic()
    answer = engine.generate(prompt, 2, parameters)
    return answer.computed_tokens - 1, time.monotonic() - started


@pytest.mark.parametrize("options", [{}, {"ranks": 2, "window": 40}], ids=str)
def test_each_of_100_handovers_recomputes_at_most_a_block(pair, saves, options):
    prefiller, decoder = pair(**options)
    dice, recomputed = random.Random(0), []
    for _ in range(100):
        saves.delay_s = dice.choice([0, 0.01, 0.05])
        prompt = new_prompt(dice.choice([dice.randrange(17, 600), 32 * BLOCK_TOKENS]))
        recomputed.append(timed(decoder, prompt, prefill(prefiller, prompt))[0])
    prefiller.settle()
    decoder.settle()
    assert max(recomputed) <= BLOCK_TOKENS
    assert (decoder.stats["handovers"], decoder.stats["failed_handovers"]) == (100, 0)


def test_a_save_of_two_seconds_is_waited_for_while_others_decode(pair, saves):
    prefiller, decoder = pair({"timeout": 4}, blocks=512)
    saves.delay_s, prompt = 2, new_prompt(1921)
    answer = decoder.add(prompt, 1, prefill(prefiller, prompt))
    decoder.generate(new_prompt(100), 20)
    assert not answer.tokens
    decoder.run(lambda: answer.finished)
    decoder.settle()
    assert answer.computed_tokens == 1
    assert decoder.stats["handover_seconds"] > 1


def test_a_save_may_outlast_the_timeout_while_its_blocks_keep_coming(pair, saves):
    prefiller, decoder = pair(engine_options={"max_num_batched_tokens": 128})
    saves.delay_s, prompt = TIMEOUT_S / 3, new_prompt(6 * 128 + 1)
    recomputed, seconds = timed(decoder, prompt, prefill(prefiller, prompt))
    assert (recomputed, seconds > TIMEOUT_S) == (1, True)


def test_a_prefiller_that_never_saves_costs_at_most_the_timeout(pair, saves):
    prefiller, decoder = pair()
    saves.delay_s, prompts = 600, [new_prompt(100) for _ in range(10)]
    prefills = [prefiller.add(prompt, 1, TO_PREFILLER) for prompt in prompts]
    prefiller.run(lambda: all(answer.finished for answer in prefills))
    promises, timeouts = [answer.kv_transfer_params for answer in prefills], problems["timeouts"]
    started = time.monotonic()
    answers = [decoder.add(*request) for request in zip(prompts, [1] * 10, promises, strict=True)]
    decoder.run(lambda: all(answer.computed_tokens for answer in answers))
    assert TIMEOUT_S / 2 < time.monotonic() - started < TIMEOUT_S
    decoder.settle()
    assert decoder.stats["failed_handovers"] == 10
    assert problems["timeouts"] == timeouts, "the store is not to blame"


def test_a_prefiller_slows_down_to_the_pace_of_its_saves(pair, saves):
    prefiller, decoder = pair(engine_options={"max_num_batched_tokens": 128}, step_s=0.05)
    saves.delay_s = 0.2
    prefills = [prefiller.add(new_prompt(128), 1, TO_PREFILLER) for _ in range(30)]
    while prefills:
        prefiller.step()
        decoder.step()
        for answer in [answer for answer in prefills if answer.finished]:
            prefills.remove(answer)
            decoder.add(answer.request.prompt_token_ids, 1, answer.kv_transfer_params)
    decoder.settle()
    assert (decoder.stats["handovers"], decoder.stats["failed_handovers"]) == (30, 0)


def test_another_connectors_handover_is_not_held_up(pair, saves):
    prefiller, decoder = pair()
    saves.delay_s, prompt = 600, new_prompt(100)
    timed(decoder, prompt, prefill(prefiller, prompt) | {"remote_engine_id": "prefiller"})
    decoder.settle()
    assert decoder.stats["handovers"] == 0


def test_a_handover_does_not_queue_behind_other_saves(stand_in, store, monkeypatch):
    prefiller, decoder = stand_in(store.address), stand_in(store.address)
    put, gate = Client.put, threading.Event()

    def stall_long_prompts(client, keys, *args, **options):
        gate.wait(60 * (len(keys) > 10))
        return put(client, keys, *args, **options)

    monkeypatch.setattr(Client, "put", stall_long_prompts)
    prefiller.generate(new_prompt(500))
    prompt = new_prompt(5 * BLOCK_TOKENS + 1)
    recomputed, _ = timed(decoder, prompt, prefill(prefiller, prompt))
    gate.set()
    assert recomputed == 1


def test_prefillers_reuse_earlier_turns(stand_in, store):
    first, second, decoder = (stand_in(store.address) for _ in range(3))
    prompt = new_prompt(300)
    reply = decoder.generate(prompt, 110, prefill(first, prompt)).tokens
    decoder.settle()
    turn = prompt + reply + new_prompt(20)
    answer = second.generate(turn, 1, TO_PREFILLER)
    assert answer.computed_tokens == len(turn) - 400
    assert timed(decoder, turn, answer.kv_transfer_params)[0] == len(turn) % BLOCK_TOKENS


def test_only_a_request_that_is_handed_over_and_saved_gets_a_promise(stand_in, store):
    engine = stand_in(store.address)
    assert engine.generate(new_prompt(100)).kv_transfer_params is None
    assert prefill(engine, new_prompt(BLOCK_TOKENS)) is None
    private = TO_PREFILLER | {"kvstore_save": False}
    assert engine.generate(new_prompt(100), 1, private).kv_transfer_params is None


def test_a_prefiller_stops_promising_while_its_saves_fail(pair, store):
    prefiller, _ = pair()

    def promises():
        parameters = prefill(prefiller, new_prompt(100))
        prefiller.settle()
        return parameters is not None

    store.kill()
    promises(), promises()
    assert not promises()
    store.start()
    promises()
    assert promises()


def test_a_promise_from_another_kind_of_engine_is_not_waited_for(stand_in, store):
    prefiller, decoder = stand_in(store.address, head_size=16), stand_in(store.address)
    prompt = new_prompt(100)
    assert timed(decoder, prompt, prefill(prefiller, prompt))[0] == 100
    decoder.settle()
    assert (decoder.stats["failed_handovers"], decoder.stats["handover_seconds"]) == (1, 0)


def test_forged_promises_harm_nothing(pair):
    prefiller, decoder = pair()
    real = prefill(prefiller, new_prompt(100))["kvstore_promise"]
    values = None, "x", -16, 0, 17, 1e9, 2**63, True, [96], {}
    forged = [real, *values, *({**real, field: value} for field in real for value in values)]
    for promise in forged:
        assert timed(decoder, new_prompt(100), {"kvstore_promise": promise})[0] == 100
    decoder.settle()
    assert decoder.stats["handover_seconds"] == 0


def test_a_prefiller_whose_load_fails_still_hands_over(stand_in, store, monkeypatch):
    prefiller, decoder = stand_in(store.address), stand_in(store.address)
    prefiller.generate(prompt := new_prompt(161))
    prefiller.forget()
    with monkeypatch.context() as patch:
        patch.setattr(Client, "get_into", lambda client, keys, _: client.delete(keys) & False)
        parameters = prefill(prefiller, prompt)
    assert prefiller.stats["failed_loads"] == 1
    assert timed(decoder, prompt, parameters)[0] == 1


def test_a_decoder_shuts_down_at_once_while_it_waits(pair, saves):
    prefiller, decoder = pair({"timeout": 100})
    saves.delay_s, prompt = 600, new_prompt(100)
    decoder.abort(decoder.add(prompt, 1, prefill(prefiller, prompt)))
    decoder.settle()
    with ThreadPoolExecutor() as threads:
        threads.submit(decoder.close).result(10)
