"""The connector proves itself at start-up, and keeps out of the engine's way.

See vllm_stand_in.py.
"""

import logging
import threading
import time
from concurrent.futures import Future

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvstore_client import Client
from kvstore_client.buffers import staging
from kvstore_client.buffers.page_map import PageCopier
from kvstore_client.engines.vllm import KVStoreConnector, scheduler, worker
from tests.engines import vllm_stand_in_gpu as gpu
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in_worker import OLDEST

newest_only = pytest.mark.skipif(OLDEST, reason="the oldest vLLM lacks the hook")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(staging, "needs_staging", lambda _: True)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_the_self_test_passes_and_leaves_no_trace(stand_in, store, as_on_a_gpu, layout):
    engine = stand_in(store.address, layout=layout)
    assert not any(words.any() for words in engine.workers[0].forward_pass._words)
    engine.generate(prompt := new_prompt(161))
    engine.forget()
    assert engine.generate(prompt).computed_tokens == 1
    engine.settle()


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def reversing(method, axis):
    def wrong(copier):
        copier.rows.copy_(copier.rows.flip(axis))
        return method(copier)

    return wrong


FAULTS = {
    "a gather mixes blocks up": {"gather": reversing(PageCopier.gather, 0)},
    "a scatter mixes layers up": {"scatter": reversing(PageCopier.scatter, 1)},
    "both are wrong in the same way": {
        "gather": reversing(PageCopier.gather, 1),
        "scatter": reversing(PageCopier.scatter, 1),
    },
    "a scatter does nothing": {"scatter": lambda _: None},
    "there is no room for scratch": {"gather": out_of_memory},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_engine_that_fails_it_serves_without_the_store(
    stand_in, store, as_on_a_gpu, monkeypatch, caplog_vllm, fault
):
    healthy = stand_in(store.address)
    healthy.generate(stored := new_prompt(161))
    healthy.settle()
    for name, method in FAULTS[fault].items():
        monkeypatch.setattr(PageCopier, name, method)
    engine = stand_in(store.address)
    with store.traffic() as traffic:
        for prompt in stored, new_prompt(161):
            answer = engine.generate(prompt, 1, {"do_remote_decode": True})
            assert (answer.computed_tokens, answer.kv_transfer_params) == (161, None)
        engine.settle()
    assert (traffic.read, traffic.stored, engine.stats["failed_self_tests"]) == (0, 0, 1)
    assert "serving without the store" in caplog_vllm.text


def test_one_bad_rank_turns_the_store_off_for_all(stand_in, store, monkeypatch):
    verdicts = iter([None, RuntimeError("wrong bytes")])
    monkeypatch.setattr(worker.Mover, "self_test", lambda _: next(verdicts))
    engine = stand_in(store.address, ranks=2)
    with store.traffic() as traffic:
        engine.generate(new_prompt(161))
        engine.settle()
    assert traffic.stored == 0


@pytest.fixture
def caplog_vllm(caplog):
    """vLLM's logger does not pass its records on."""
    scheduler.logger.addHandler(caplog.handler)
    yield caplog
    scheduler.logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(("size", "waits"), [(1, True), (2, False)])
def test_an_idle_data_parallel_rank_does_not_sleep(stand_in, store, monkeypatch, size, waits):
    waited = []
    for module in scheduler, worker:
        monkeypatch.setattr(module, "wait", lambda *args: waited.append(args))
    engine = stand_in(store.address, data_parallel_size=size)
    engine.generate(prompt := new_prompt(161))
    engine.forget()
    assert engine.generate(prompt).computed_tokens == 1
    assert bool(waited) == waits


@pytest.fixture
def busy_gpu(stand_in, store):
    """An engine that has looked a stored prompt up, and is about to run one long step."""
    engine = stand_in(store.address, settings={"always_load": True})
    engine.generate(prompt := new_prompt(161))
    engine.forget()
    engine.workers[0].forward_pass.step_s = 1.5
    engine.add(new_prompt(10))
    loading = engine.add(prompt)
    time.sleep(0.3)
    return engine, loading


def test_a_load_does_not_wait_for_the_step_that_it_starts_with(busy_gpu, monkeypatch):
    engine, _ = busy_gpu
    asked, get_into = Future(), Client.get_into

    def watched(*args, **options):
        asked.set_result(time.monotonic())
        return get_into(*args, **options)

    monkeypatch.setattr(Client, "get_into", watched)
    started = time.monotonic()
    engine.run(asked.done)
    assert asked.result() - started < 1
    engine.settle()


@newest_only
def test_a_load_that_ends_during_a_step_is_reported_with_it(busy_gpu, monkeypatch):
    engine, loading = busy_gpu
    get_into = Client.get_into
    monkeypatch.setattr(Client, "get_into", lambda *args: time.sleep(0.3) or get_into(*args))
    engine.run(lambda: engine.answers["1"].finished)
    assert loading.request.request_id in engine.scheduler.finished_recving_kv_req_ids
    engine.settle()


@newest_only
def test_a_load_starts_while_the_batch_is_full(stand_in, store):
    limits = {"max_num_seqs": 1, "max_num_inflight_kv_loads": 4}
    engine = stand_in(store.address, engine_options=limits)
    engine.generate(prompt := new_prompt(161))
    engine.forget()
    running = engine.add(new_prompt(10), 500)
    engine.run(lambda: running.tokens)
    engine.add(prompt)
    engine.run(lambda: engine.stats["loaded_bytes"])
    assert not running.finished
    engine.settle()


def test_a_step_longer_than_the_timeout_loses_no_save(stand_in, store):
    engine = stand_in(store.address, settings={"timeout": 1})
    engine.generate(new_prompt(5))
    engine.workers[0].forward_pass.step_s = 1.5
    for _ in range(3):
        engine.add(new_prompt(161))
    time.sleep(0.3)
    engine.settle()
    assert (engine.stats["failed_saves"], bool(engine.stats["saved_bytes"])) == (0, True)


def test_every_thread_that_touches_the_device_has_chosen_it(
    stand_in, store, as_on_a_gpu, monkeypatch
):
    chosen, waiting = set(), set()
    monkeypatch.setattr(torch.cpu, "set_device", lambda _: chosen.add(threading.current_thread()))

    def watched_query(event, query=gpu.Event.query):
        waiting.add(threading.current_thread())
        return query(event)

    monkeypatch.setattr(gpu.Event, "query", watched_query)
    engine = stand_in(store.address)
    engine.generate(prompt := new_prompt(161))
    engine.generate(new_prompt(161), 1, {"do_remote_decode": True})
    engine.forget()
    engine.generate(prompt)
    assert len(waiting) >= 3 and waiting <= chosen


def test_the_clients_lines_go_to_vllms_log(stand_in, start_node, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    caplog.set_level("INFO", "vllm")
    (node := start_node()).kill()
    engine = stand_in(node.address, ranks=2)
    engine.generate(new_prompt(100))
    engine.settle()
    node.start()
    engine.generate(new_prompt(100))
    engine.settle()
    lines = [r.levelname for r in caplog.records if f"kvstore {node.address}" in r.getMessage()]
    assert min(map(lines.count, ["WARNING", "INFO"])) >= 3  # from the scheduler and from each rank


def test_routed_expert_output_is_refused(stand_in, store):
    scheduler = stand_in(store.address).scheduler
    scheduler.vllm_config.aux_output_config.enable_return_routed_experts = True
    with pytest.raises(ValueError, match="turn off --enable-return-routed-experts"):
        KVStoreConnector(
            scheduler.vllm_config, KVConnectorRole.SCHEDULER, scheduler.kv_cache_config
        )


@newest_only
def test_vllm_is_told_that_keys_do_not_look_ahead(stand_in, store, monkeypatch):
    scheduler, warnings = stand_in(store.address).scheduler, []
    monkeypatch.setattr(factory.logger, "warning", lambda text, *_: warnings.append(text))
    config = scheduler.vllm_config
    monkeypatch.setattr(type(config), "num_hash_lookahead_tokens", 1)
    vars(config).pop("num_hash_lookahead_tokens", None)
    arguments = config, KVConnectorRole.SCHEDULER, scheduler.kv_cache_config
    factory.KVConnectorFactory.create_connector(*arguments).shutdown()
    assert any("does not support hash lookahead" in text for text in warnings)
