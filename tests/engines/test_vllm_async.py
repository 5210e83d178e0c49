"""The connector under vLLM's asynchronous scheduler, as GPU users run it.

A stand-in forward pass checks every slot that attention would read. `settle` fails if one was
wrong, if a request gave the wrong tokens, or if a block is still taken. See vllm_stand_in.py.
"""

import contextlib
import sys
import threading
from functools import partial

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from kvstore import Keys
from kvstore.keys import is_mixed, prompts_in
from kvstore_client import Client
from tests.chance import dice
from tests.engines import vllm_stand_in_gpu as gpu
from tests.engines.vllm_stand_in import BLOCK_TOKENS

WINDOW = 40  # not a whole number of blocks
KINDS = {
    "full": {},
    "window": {"window": WINDOW},
    "two ranks": {"ranks": 2},
    "two ranks, window, layers inside blocks": {"ranks": 2, "window": WINDOW, "layout": "BLHNC"},
}


PATIENT = {"timeout": 20}  # for a test that holds a call up while the engine takes many steps


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def start(request, stand_in, store):
    """Starts engines of one kind, on the module's node."""
    return partial(stand_in, store.address, **request.param)


@pytest.fixture
def text():
    return lambda length: dice.choices(range(gpu.VOCABULARY), k=length)


class Puts:
    """Notes the keys that any client saves, and can keep saves from starting."""

    def __init__(self):
        self.keys = []
        self._allowed = threading.Event()
        self._allowed.set()

    def before_put(self, keys):
        self.keys.append(keys)
        self._allowed.wait()

    @contextlib.contextmanager
    def stalled(self):
        self._allowed.clear()
        try:
            yield
        finally:
            self._allowed.set()


@pytest.fixture
def puts(monkeypatch):
    puts, put = Puts(), Client.put

    def watched_put(client, keys, *args, **options):
        puts.before_put(keys)
        return put(client, keys, *args, **options)

    monkeypatch.setattr(Client, "put", watched_put)
    return puts


def save(start, *prompts):
    engine = start()
    for prompt in prompts:
        engine.generate(prompt)
    engine.settle()


def replay(start, answers):
    """Has a new engine go on from these answers, so that it reads all that was saved for them."""
    engine = start()
    for answer in answers:
        engine.add([*answer.request.prompt_token_ids, *answer.tokens])
    engine.run(lambda: not engine.busy)
    assert engine.stats["loaded_bytes"]
    return engine


def assert_saved(start, answers, but_for_blocks=1):
    engine = replay(start, answers)
    engine.settle()
    computed = max(answer.computed_tokens for answer in engine.answers.values())
    assert computed <= but_for_blocks * BLOCK_TOKENS


def preemptions(answer):
    return answer.request.num_preemptions


def is_loading(answer):
    return answer.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def between_lookup_and_load(engine, answer, action):
    """Runs until the request has blocks for a load, and acts before the workers hear of it."""
    schedule = engine.scheduler.schedule

    def schedule_and_act(*args):
        step = schedule(*args)
        if is_loading(answer):
            engine.scheduler.schedule = schedule
            action()
        return step

    engine.scheduler.schedule = schedule_and_act
    engine.run(lambda: engine.scheduler.schedule is schedule)


def take_steps(engine, count):
    for _ in range(count):
        engine.step()


def test_an_engine_loads_what_another_has_read_and_generated(start, text):
    engine = start(engine_options={"max_num_batched_tokens": 100})
    answer = engine.generate(text(300), 40)
    engine.settle()
    assert_saved(start, [answer])


def decode_side_by_side(engine, text):
    """Requests of different lengths whose blocks fill in the same steps."""
    answers = [engine.add(text(BLOCK_TOKENS * n + 3), 2 * BLOCK_TOKENS) for n in (2, 5, 3, 3)]
    engine.run(lambda: not engine.busy)
    engine.settle()
    assert not engine.stats["failed_saves"]
    return answers


def test_the_requests_of_a_step_share_a_put(start, text, puts):
    answers = decode_side_by_side(start(), text)
    shared = [keys for keys in puts.keys if is_mixed(keys.lineage)]
    # Each prompt adds a block, of which a rank has two heads.
    assert shared and all(2 * len(prompts_in(keys.lineage)) == len(keys) for keys in shared)
    assert_saved(start, answers)


def test_a_shared_put_that_is_refused_is_made_again_for_each_request(start, text, monkeypatch):
    put, refused = Client.put, []

    def refusing_put(client, keys, *args, **options):
        if not is_mixed(keys.lineage):
            return put(client, keys, *args, **options)
        refused.append(keys)
        return np.zeros(len(keys), bool)

    monkeypatch.setattr(Client, "put", refusing_put)
    answers = decode_side_by_side(start(), text)
    assert refused
    assert_saved(start, answers)


def test_blocks_that_vllm_zeroes_are_not_zeroed_over_a_load(start, text):
    start = partial(start, window=WINDOW)  # its layers have a type of their own, hence the zeroing
    save(start, prompt := text(200))
    engine = start(step_s=0.02)
    running = engine.add(text(20), 10)
    engine.run(lambda: running.tokens)
    assert engine.generate(prompt, 20).computed_tokens < 20 + BLOCK_TOKENS
    engine.settle()
    assert all(worker.forward_pass.zeroed_blocks for worker in engine.workers)


def test_preempted_requests_resume_from_the_store(start, text):
    engine = start(blocks=48)
    answers = [engine.add(text(40), 150) for _ in range(6)]
    engine.settle()
    assert any(map(preemptions, answers))
    assert engine.stats["loaded_bytes"]  # the prompts were new, so a preempted request loaded
    assert_saved(start, answers)


def test_rejected_drafts_are_never_saved(start, text):
    engine = start(drafts=3)
    answers = [engine.add(text(30 + extra), 100) for extra in range(6)]
    engine.settle()
    assert engine.workers[0].forward_pass.rejected_drafts
    # A block is saved only once its drafts are known to be accepted, so the last may not be.
    assert_saved(partial(start, drafts=3), answers, but_for_blocks=2)


def test_an_abort_during_a_lookup(start, text, store):
    save(start, prompt := text(200))
    engine = start(settings=PATIENT)
    engine.generate(text(5))
    engine.settle()
    with store.frozen():
        aborted = engine.add(prompt)
        take_steps(engine, 5)
        assert aborted.request.status == RequestStatus.WAITING and not aborted.computed_tokens
        engine.abort(aborted)
        take_steps(engine, 5)
    assert engine.generate(prompt).computed_tokens < BLOCK_TOKENS
    engine.settle()


def test_an_aborted_load_does_not_land_in_blocks_that_others_now_use(start, text, store):
    save(start, prompt := text(200))
    engine = start(settings=PATIENT, blocks=48)
    others = [engine.add(text(20), 200, {"kvstore_save": False}) for _ in range(3)]
    engine.run(lambda: all(other.tokens for other in others))
    aborted = engine.add(prompt)
    with contextlib.ExitStack() as thaw:
        between_lookup_and_load(engine, aborted, lambda: thaw.enter_context(store.frozen()))
        take_steps(engine, 3)
        assert is_loading(aborted)
        engine.abort(aborted)
        take_steps(engine, 150)  # the others grow into every block that is free
        assert not engine.stats["loads"]
    assert engine.generate(prompt).computed_tokens < BLOCK_TOKENS
    engine.settle()


def test_a_load_waits_for_the_step_that_still_writes_its_blocks(start, text):
    save(start, prompt := text(200))
    engine = start(role="kv_consumer", blocks=32, engine_options={"max_model_len": 224})
    aborted = [engine.add(text(200), 20) for _ in range(2)]
    engine.run(lambda: any(answer.tokens for answer in aborted))
    for worker in engine.workers:
        worker.forward_pass.step_s = 0.05
    loading = engine.add(prompt, 2)
    take_steps(engine, 4)  # its lookup ends, but there is no room for it
    assert engine.core.batch_queue and loading.request.status == RequestStatus.WAITING
    for answer in aborted:
        engine.abort(answer)
    engine.settle()
    assert loading.computed_tokens < BLOCK_TOKENS


def abort_during_a_save(engine, text, puts):
    """Then lets other requests take every block that is free, before the save copies anything."""
    with puts.stalled():
        aborted = engine.add(text(200), 20)
        engine.run(lambda: aborted.tokens and puts.keys)
        engine.abort(aborted)
        for _ in range(8):
            engine.generate(text(100), 1, {"kvstore_save": False})
        assert not engine.stats["saved_bytes"]
    engine.settle()
    return aborted


def test_an_abort_during_a_save(start, text, puts):
    engine = start(settings=PATIENT, blocks=48)
    assert_saved(start, [abort_during_a_save(engine, text, puts)])


def test_the_check_finds_wrong_reads_if_saves_do_not_hold_their_blocks(start, text, puts):
    def except_for_the_connector(method):
        def call(blocks):
            if not sys._getframe(1).f_globals["__name__"].startswith("kvstore_client."):
                method(blocks)

        return call

    engine = start(settings=PATIENT, blocks=48)
    pool = engine.scheduler.kv_cache_manager.block_pool
    pool.touch = except_for_the_connector(pool.touch)
    pool.free_blocks = except_for_the_connector(pool.free_blocks)
    assert replay(start, [abort_during_a_save(engine, text, puts)]).wrong_reads


def test_the_check_finds_wrong_reads_if_saves_do_not_wait_for_their_step(start, text, monkeypatch):
    monkeypatch.setattr(gpu.Event, "record", lambda *_: None)
    engine = start(step_s=0.5)
    answer = engine.generate(text(200))
    engine.settle()
    assert replay(start, [answer]).wrong_reads


@pytest.mark.parametrize("fault", ["restarted", "frozen", "emptied", "missing one block"])
def test_a_failed_load_is_computed(start, text, store, puts, fault):
    earlier, prompt = text(100), text(200)
    save(start, earlier)
    puts.keys.clear()
    save(start, prompt)
    engine = start(settings={"timeout": 0.5} if fault == "frozen" else {})
    assert engine.generate(earlier).computed_tokens < BLOCK_TOKENS

    with contextlib.ExitStack() as stack:
        client, keys = stack.enter_context(store.client()), Keys.join(puts.keys)
        in_window = keys[keys.lineage["depth"] == 10]  # so that every group needs it
        action = {
            "restarted": store.restart,
            "frozen": lambda: stack.enter_context(store.frozen()),
            "emptied": lambda: client.delete(keys),
            "missing one block": lambda: client.delete(in_window[:1]),
        }[fault]
        failed = engine.add(prompt, 10)
        between_lookup_and_load(engine, failed, action)
        sharing = engine.add(prompt + text(20), 10)  # it must not use the blocks that failed
        engine.run(lambda: failed.finished and sharing.finished)
    engine.settle()
    assert engine.stats["failed_loads"]
    # Whichever ran first computed at least the two blocks from the missing one on.
    assert max(failed.computed_tokens, sharing.computed_tokens - 20) > 2 * BLOCK_TOKENS


@pytest.mark.parametrize("drafts", [0, 2])
def test_all_of_it_at_once(start, text, store, puts, drafts):
    start = partial(start, drafts=drafts)
    prefixes = [text(dice.randrange(60, 140)) for _ in range(8)]
    save(start, *prefixes)
    engine = start(blocks=48, engine_options={"max_num_batched_tokens": 64})
    answers, aborts = [], 0
    with store.client() as client:
        # Threads decide when loads end, so the same requests do not always cause a preemption.
        while len(answers) < 24 or not aborts or sum(map(preemptions, answers)) < 2:
            assert len(answers) < 200
            prompt = dice.choice(prefixes) + text(dice.randrange(20))
            answers.append(engine.add(prompt, dice.randrange(40, 80)))
            take_steps(engine, dice.randrange(1, 12))
            if dice.random() < 0.4 and (live := [a for a in answers if not a.finished]):
                engine.abort(dice.choice(live))
                aborts += 1
            if dice.random() < 0.3:
                keys = dice.choice(puts.keys)
                client.delete(keys[[dice.randrange(len(keys))]])
    engine.settle()
    assert engine.stats["loaded_bytes"]
    replay(start, answers).settle()
