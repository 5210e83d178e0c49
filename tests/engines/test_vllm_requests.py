"""What one request loads and saves, whatever happens to it. The model is a tiny Llama."""

import random

import numpy as np
import pytest

from kvstore import Namespace
from tests.blocks import eventually
from tests.engines.vllm_engine import connector, transfer
from tests.engines.vllm_models import LLAMA_BLOCK_BYTES as BLOCK
from tests.engines.vllm_models import OPTIONS, assert_same_logits, new_prompt, save_model
from tests.engines.vllm_store import Store

CACHE_BLOCKS = 24


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def options(store):
    return OPTIONS | {
        # Some tests freeze the node, and a call must still be waiting when it thaws.
        "kv_transfer_config": connector(store.address, timeout=30),
        "max_num_batched_tokens": 200,  # chunks that end inside blocks
        "max_num_seqs": 16,
        "num_gpu_blocks_override": CACHE_BLOCKS,
    }


@pytest.fixture(scope="module")
def engine(start_shared_engine, model, options):
    return start_shared_engine(model, env={"VLLM_LOGGING_LEVEL": "DEBUG"}, **options)


@pytest.fixture(scope="module")
def plain(start_shared_engine, model, options):
    """The same engine without the store."""
    return start_shared_engine(model, **options | {"kv_transfer_config": None})


def stored_prompt(store, engine, length):
    prompt = new_prompt(length)
    assert store.serve(engine, prompt).stored == length // 128 * BLOCK
    return prompt


@pytest.mark.parametrize(("length", "blocks"), [(100, 0), (128, 0), (300, 2), (384, 2), (385, 3)])
def test_only_whole_blocks_before_the_last_token_are_loaded(length, blocks, engine, plain, store):
    prompt = stored_prompt(store, engine, length)
    loaded = store.serve(engine, prompt, logits=True)
    assert (loaded.read, loaded.stored) == (blocks * BLOCK, 0)
    assert_same_logits(loaded, plain.generate(prompt, logits=True))


def test_it_loads_only_what_the_engine_lacks(engine, plain, store):
    prompt = stored_prompt(store, engine, 900)
    engine.generate(prompt[:300])
    with store.traffic() as traffic:
        answer = engine.generate(prompt, logits=True)
    assert traffic.read == 5 * BLOCK
    assert_same_logits(answer, plain.generate(prompt, logits=True))


def test_it_saves_only_what_the_store_lacks(engine, store):
    prompt = stored_prompt(store, engine, 300)
    sent = engine.metrics()["vllm:kvstore_saved_bytes"]
    assert store.serve(engine, prompt + new_prompt(400)).stored == 3 * BLOCK
    engine.generate(new_prompt(5))  # a step, to bring the counters up to date
    assert engine.metrics()["vllm:kvstore_saved_bytes"] - sent == 3 * BLOCK


def test_what_the_store_lost_is_saved_again_from_the_engines_cache(engine, store):
    prompt = new_prompt(300)
    engine.generate(prompt)
    store.restart()
    engine.generate(prompt)
    assert store.serve(engine, prompt).read == 2 * BLOCK


def test_a_prefix_that_the_engine_has_still_counts_as_used(engine, store):
    prompt = new_prompt(300)
    engine.generate(prompt)
    matched = store.figure("matched_blocks")
    engine.generate(prompt)
    assert store.figure("matched_blocks") == matched + 2 * 2  # blocks, KV heads


def test_generated_tokens_are_saved(engine, plain, store):
    prompt = new_prompt(100)
    turn = prompt + store.serve(engine, prompt, 200).tokens + new_prompt(10)
    loaded = store.serve(engine, turn, logits=True)
    assert loaded.read == 2 * BLOCK
    assert_same_logits(loaded, plain.generate(turn, logits=True))


def test_a_request_can_opt_out_of_being_stored(engine, store):
    prompt = stored_prompt(store, engine, 300) + new_prompt(300)
    private = transfer(kvstore_save=False)
    served = store.serve(engine, prompt, params=private)
    assert (served.read, served.stored) == (2 * BLOCK, 0)


def test_so_can_one_that_has_only_a_salt_to_say_it_with(engine, store):
    prompt = new_prompt(300)
    assert store.serve(engine, prompt, cache_salt="no-store-alice").stored == 0
    assert store.serve(engine, prompt, cache_salt="alice").stored == 2 * BLOCK


def test_salts_keep_requests_apart(engine, store):
    prompt = stored_prompt(store, engine, 300)
    assert store.serve(engine, prompt, cache_salt="a").read == 0
    assert store.serve(engine, prompt, cache_salt="b").read == 0
    assert store.serve(engine, prompt, cache_salt="a").read == 2 * BLOCK


def test_a_request_for_prompt_logprobs_computes_its_prompt(engine, store):
    prompt = stored_prompt(store, engine, 300)
    assert store.serve(engine, prompt, params={"prompt_logprobs": 1}).read == 0


def test_requests_that_arrive_together_load_their_prefix_once(engine, store):
    prefix = stored_prompt(store, engine, 512)
    with store.traffic() as traffic:
        for request in [engine.submit(prefix + new_prompt(20)) for _ in range(4)]:
            engine.answer(request)
    assert traffic.read == 4 * BLOCK


def test_others_decode_while_a_lookup_a_load_and_a_save_wait(engine, plain, store):
    loaded, looked_up = stored_prompt(store, engine, 300), stored_prompt(store, engine, 300)
    decoding = engine.submit(new_prompt(100), 200)
    eventually(lambda: decoding in engine.step())
    waiting = [engine.submit(loaded, logits=True)]
    engine.look_up()
    with store.frozen():
        waiting.append(engine.submit(looked_up, logits=True))
        assert len(engine.answer(decoding).tokens) == 200
        assert not engine.step().keys() & waiting
    for request, prompt in zip(waiting, (loaded, looked_up), strict=True):
        assert_same_logits(engine.answer(request), plain.generate(prompt, logits=True))
    assert engine.metrics()["vllm:kvstore_failed_saves"] == 0


@pytest.mark.parametrize("during", ["lookup", "load", "save"])
def test_an_aborted_request_frees_its_blocks_and_harms_no_other(during, engine, plain, store):
    prompt = new_prompt(900) if during == "save" else stored_prompt(store, engine, 900)
    other = new_prompt(100)
    bystander = engine.submit(other, 20, logits=True)
    engine.look_up()
    request = engine.submit(prompt, 500)
    if during != "lookup":
        engine.look_up()
    with store.frozen():
        engine.step(4)
        engine.abort(request)
        engine.step(2)
    assert_same_logits(engine.answer(bystander), plain.generate(other, logits=True))
    # This first waits for every block to be free.
    assert_same_logits(
        store.serve(engine, prompt, logits=True), plain.generate(prompt, logits=True)
    )


def test_blocks_are_not_reused_while_they_are_being_saved(engine, plain, store):
    engine.forget()
    prompts = [new_prompt(1100) for _ in range(4)]  # more than the cache holds
    requests = [engine.submit(prompt, 1) for prompt in prompts]
    engine.look_up()
    with store.frozen():
        assert len(engine.step(60).keys() & requests) == 2
    for request in requests:
        engine.answer(request)
    for prompt in prompts:
        loaded = store.serve(engine, prompt, logits=True)
        assert loaded.read == 8 * BLOCK
        assert_same_logits(loaded, plain.generate(prompt, logits=True))


def test_a_preempted_request_resumes_from_the_store(engine, plain, store):
    engine.forget()
    preemptions = engine.metrics()["vllm:num_preemptions"]
    prompts = [new_prompt(600) for _ in range(4)]
    with store.traffic() as traffic:
        requests = [engine.submit(prompt, 450, logits=True) for prompt in prompts]
        answers = [engine.answer(request) for request in requests]
    assert engine.metrics()["vllm:num_preemptions"] > preemptions
    assert traffic.read > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = plain.generate(prompt + answer.tokens[:-1], 1, logits=True)
        assert_same_logits(answer._replace(logits=answer.logits[-1:]), expected)


def test_blocks_evicted_after_the_lookup_are_computed(engine, plain, store):
    store.restart()
    prompt = stored_prompt(store, engine, 1700)
    request = engine.submit(prompt, logits=True)
    engine.look_up()
    with store.client() as client:
        filler, count = Namespace("filler", "uint8", 1), 0
        while store.figure("evicted_blocks") == 0:
            client.put(filler.named([str(count := count + 1)]), np.zeros((1, 4 * BLOCK), np.uint8))
    with store.traffic() as traffic:
        answer = engine.answer(request)
    assert traffic.read < 13 * BLOCK
    assert_same_logits(answer, plain.generate(prompt, logits=True))


def test_random_traffic_with_aborts_and_restarts(engine, plain, store):
    dice = random.Random(0)
    stems = [new_prompt(1000) for _ in range(3)]
    asked = {}
    for _ in range(60):
        prompt = dice.choice(stems)[: dice.randrange(100, 1000)] + new_prompt(dice.randrange(200))
        asked[engine.submit(prompt, dice.randrange(1, 40), logits=True)] = prompt
        lengths = engine.step(dice.randrange(12))
        if dice.random() < 0.2 and (unstarted := [r for r in asked if r not in lengths]):
            engine.abort(request := dice.choice(unstarted))
            del asked[request]
        if dice.random() < 0.08:
            store.restart()
    for request, prompt in asked.items():
        assert_same_logits(engine.answer(request), plain.generate(prompt, 1, logits=True))
    engine.forget()


def test_the_debug_line_gives_the_hit_and_the_reason(engine, store):
    prompt = stored_prompt(store, engine, 300)
    store.serve(engine, prompt + new_prompt(211))
    store.kill()
    engine.generate(new_prompt(257))
    store.start()
    log = engine.log.read_text()
    assert "511 tokens, the engine 0 and the store 256 (the next block is not stored)" in log
    assert "257 tokens, the engine 0 and the store 0 (the store is down: " in log


def test_a_producer_only_saves_and_a_consumer_only_loads(start_engine, model, options, store):
    producer, consumer = (
        start_engine(model, **options | {"kv_transfer_config": connector(store.address, role)})
        for role in ("kv_producer", "kv_consumer")
    )
    prompt = stored_prompt(store, producer, 300)
    assert store.serve(producer, prompt).read == 0
    served = store.serve(consumer, prompt + new_prompt(300))
    assert (served.read, served.stored) == (2 * BLOCK, 0)


def test_rejected_drafts_are_not_saved(start_engine, model, options, plain, store):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    engine = start_engine(model, speculative_config=drafts | {"prompt_lookup_max": 2}, **options)
    prompt = new_prompt(250)
    turn = prompt + store.serve(engine, prompt, 300).tokens
    loaded = store.serve(engine, turn, 1, logits=True)
    metrics = engine.metrics()
    assert (
        metrics["vllm:spec_decode_num_draft_tokens"]
        > metrics["vllm:spec_decode_num_accepted_tokens"]
    )
    assert loaded.read == 4 * BLOCK
    assert_same_logits(loaded, plain.generate(turn, logits=True))


def test_beside_another_connector(start_engine, model, options, plain, store, tmp_path):
    files = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "files")},
    }
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [options["kv_transfer_config"], files]},
    }
    engine = start_engine(model, **OPTIONS | {"kv_transfer_config": both})
    prompt = stored_prompt(store, engine, 300)
    expected = plain.generate(prompt, logits=True)
    assert any((tmp_path / "files").iterdir())
    loaded = store.serve(engine, prompt, logits=True)
    assert loaded.read == 2 * BLOCK
    assert_same_logits(loaded, expected)

    # No one has asked for failed loads to be recomputed.
    request = engine.submit(prompt, logits=True)
    engine.look_up()
    store.restart()
    assert_same_logits(engine.answer(request), expected)
    assert engine.metrics()["vllm:kvstore_failed_loads"] == 1


def test_it_computes_when_that_is_quicker_than_a_slow_drive(start_engine, model, plain, tmp_path):
    with Store("--ram", "64MiB", "--drive", f"{tmp_path}/drive:64MiB") as slow:
        config = connector(slow.address, timeout=60)  # so that a load could be on time
        engine = start_engine(
            model, env={"VLLM_LOGGING_LEVEL": "DEBUG"}, **OPTIONS | {"kv_transfer_config": config}
        )
        prompt = stored_prompt(slow, engine, 400)
        assert slow.serve(engine, prompt).read == 3 * BLOCK
        slow.stop()
        slow.flags += ("--drive-limit", str(BLOCK // 10))  # half a minute for the three
        slow.start()
        computed = slow.serve(engine, prompt)
    assert (computed.read, computed.tokens) == (0, plain.generate(prompt, 4).tokens)
    assert "computing is quicker" in engine.log.read_text()
