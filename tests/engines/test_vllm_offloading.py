"""The tier, under vLLM's engine core, offloading connector and tiering manager.

See vllm_stand_in.py. Its forward pass checks each slot it reads, so a wrong hit fails `settle`.
"""

import threading
import time
from queue import Queue
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.lora.request import LoRARequest
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.request import Request

from kvstore import Namespace
from kvstore.keys import fingerprints
from kvstore_cli.erasure import erase
from kvstore_client.engines.vllm import kernels
from kvstore_client.engines.vllm.offloading import layout
from kvstore_client.engines.vllm.offloading.keys import Chunking, RequestKeys
from tests.blocks import eventually
from tests.chance import dice
from tests.engines import vllm_stand_in_worker as workers
from tests.engines.test_vllm_media import item, received
from tests.engines.vllm_models import new_prompt, save_adapter
from tests.engines.vllm_offloading import offloading, start_with_tiers, tier, tiering_manager
from tests.engines.vllm_pages import attention_layer
from tests.engines.vllm_stand_in_worker import MINOR, StandInWorker

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def start(stand_in, store, monkeypatch):
    def start(settings=None, beside=(), vllm=None, **options):
        config = offloading(tier(store.address, **settings or {}), *beside, **vllm or {})
        return start_with_tiers(stand_in, monkeypatch, config, **options)

    return start


def computed(engine, prompt, **request):
    """How many of the prompt's tokens the engine has to compute."""
    answer = engine.generate(prompt, **request)
    engine.settle()
    return answer.computed_tokens


def shares(writer, reader, **request):
    computed(writer, prompt := new_prompt(161), **request)
    return computed(reader, prompt, **request) == 1


def loading(engine, prompt, meanwhile):
    """Adds a request. `meanwhile` runs after its lookup, just before its load begins."""
    ours = tiering_manager(engine).secondary_tiers[0]

    def submit_load(job):
        del ours.submit_load
        meanwhile()
        ours.submit_load(job)

    ours.submit_load = submit_load
    answer = engine.add(prompt)
    engine.run(lambda: "submit_load" not in vars(ours))
    return answer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranks": 2},
        {"window": 40},
        {"window": 40, "layout": "BLHNC"},
        {"vllm": {"blocks_per_chunk": 2}},
    ],
    ids=str,
)
def test_another_engine_loads_the_prompt_and_stores_nothing(start, store, options):
    one, other = start(**options), start(**options)
    prompt = new_prompt(1121)
    with store.traffic() as first:
        assert computed(one, prompt) == len(prompt)
    with store.traffic() as second:
        assert computed(other, prompt) == 1
    assert 0 < second.read <= first.stored and second.stored == 0


def test_a_cache_with_a_ring_buffer_which_the_connector_refuses(
    start, stand_in, store, monkeypatch
):
    """As DeepSeek-V4's kind has: full attention, windows, and a ring that is never cached."""
    ring, describe, forward_pass = -1, StandInWorker._describe_layer, workers.ForwardPass

    def describe_with_ring(worker, window):
        if window != ring:
            return describe(worker, window)
        shape = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16}
        if MINOR < 35:
            return specs.CircularBufferSpec(**shape)
        return managers.CircularBufferManager.layer_config(specs.AttentionSpec(**shape))

    def layer_configs(worker):
        worker._windows["model.layers.9.ring"] = ring
        return {name: describe_with_ring(worker, size) for name, size in worker._windows.items()}

    def pass_over_ring(model, layers, *rest):
        return forward_pass(model, [layer for layer in layers if layer.window != ring], *rest)

    monkeypatch.setattr(StandInWorker, "get_kv_cache_layer_configs", layer_configs)
    monkeypatch.setattr(StandInWorker, "get_kv_cache_spec", layer_configs)
    monkeypatch.setattr(workers, "ForwardPass", pass_over_ring)
    options = {"window": 40, "engine_options": {"max_model_len": 256}}
    assert shares(start(**options), start(**options))
    with pytest.raises(ValueError, match="cannot restore the cache"):
        stand_in(store.address, **options)


def test_the_hash_seed_and_function_do_not_matter(start, monkeypatch):
    computed(one := start(), prompt := new_prompt(161))
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    other = start(engine_options={"prefix_caching_hash_algo": "sha256_cbor"})
    assert computed(other, prompt) == 1
    assert one.answers["0"].request.block_hashes != other.answers["0"].request.block_hashes


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"revision": "other"}},
        {"engine_options": {"hf_overrides": {"rms_norm_eps": 0.5}}},
        {"layout": "LBNHC"},
        {"backend": "ROCM_ATTN"},  # which vLLM picks by itself, so no setting shows it
        {"kernels": "plug_in.attention"},  # under the name FLASH_ATTN
        {"ranks": 2, "layers": 2},
    ],
    ids=str,
)
def test_chunks_of_the_same_size_but_another_meaning_are_not_shared(start, options):
    assert not shares(start(), start(**options))


def test_a_window_that_began_in_the_engines_own_cache_leaves_no_gap(start):
    one, other = start(window=40), start(window=40)
    computed(one, prompt := new_prompt(145), kv_transfer_params={"max_offload_tokens": 0})
    computed(one, prompt + new_prompt(5))
    computed(other, prompt[:129])  # its window begins before the blocks that the last one had
    assert computed(start(window=40), prompt) == 1


def test_a_kernel_with_smaller_blocks_has_other_keys():
    def fields(*shape):
        layer = attention_layer("FLASHINFER", kv_cache=torch.empty(shape))
        core = MagicMock()
        core.vllm_config.cache_config.kv_cache_layout = "LBHNC"
        core.vllm_config.compilation_config.static_forward_context = {"attn": layer}
        core.model_executor.collective_rpc = lambda report: [report(core)]
        return kernels.of_workers(core)

    assert fields(4, 2, 128, 8) == fields(9, 1, 128, 8) != fields(8, 2, 64, 8)


def test_the_codec_gives_the_same_bytes_from_fewer(start, store):
    stored, prompt = {}, new_prompt(161)
    for codec in None, "lossless":
        with store.traffic() as traffic:
            assert computed(start({"codec": codec}), prompt) == len(prompt)
        assert computed(start({"codec": codec}), prompt) == 1
        stored[codec] = traffic.stored
    assert 0 < stored["lossless"] < stored[None]


def test_only_a_canonical_or_single_copy_leaves_the_width_out():
    def width(*, canonical=False, agnostic=False, replicated=False, module="flash_attn"):
        parallel = SimpleNamespace(tp_size=4, is_parallelism_agnostic=agnostic)
        config = SimpleNamespace(parallel=parallel, canonical_layout=canonical)
        spec = SimpleNamespace(config=config, replicated_layout=replicated)
        return layout._width(spec, [f"vllm.v1.attention.backends.{module}"])

    assert width() == width(canonical=True) == width(agnostic=True) == 4
    assert width(canonical=True, agnostic=True) is None
    assert width(canonical=True, agnostic=True, module="rocm_attn") == 4
    assert width(replicated=True) == 1


def test_a_pause_or_a_reset_does_not_end_sharing(start):
    one, other = start(), start()
    one.core.pause_scheduler()
    one.core.resume_scheduler()
    assert one.core.reset_prefix_cache(reset_connector=True)
    assert shares(one, other) and shares(other, one)


def test_new_weights_end_sharing(start):
    one, other = start(), start()
    one.core.collective_rpc("reload_weights", args=(1,))
    assert not shares(one, other) and not shares(other, one)


def test_so_does_a_sleep_that_drops_the_weights(start, monkeypatch):
    one, other = start(), start()
    monkeypatch.setattr(one.core.model_executor, "sleep", lambda *_, **__: None)
    for level in 1, 2:
        one.core.sleep(level)
        one.core.resume_scheduler()
        assert shares(one, other) == shares(other, one) == (level == 1)


def test_a_load_that_ends_after_an_update_is_not_used(start, store):
    one, other = start(), start()
    computed(one, prompt := new_prompt(161))
    answer = loading(other, prompt, store.freeze)
    try:
        time.sleep(0.1)  # for the load to reach the node
        other.core.collective_rpc("reload_weights", args=(1,))
    finally:
        store.thaw()
    other.settle()
    assert answer.computed_tokens == len(prompt)


def test_an_adapter_goes_by_its_content(start, store, tmp_path):
    def adapter(name, seed):
        return {"lora_request": LoRARequest(name, seed, str(save_adapter(tmp_path / name, seed)))}

    one, other, third = start(), start(), start()
    computed(one, prompt := new_prompt(161), **adapter("a", 1))
    assert computed(other, prompt, **adapter("copy", 1)) == 1
    assert computed(other, prompt) == len(prompt)
    rewritten = adapter("a", 2)
    assert computed(third, prompt, **rewritten) == len(prompt)
    # The first engine's own caches go by the name, and hold chunks of the old content.
    with store.traffic() as traffic:
        computed(one, prompt + new_prompt(64), **rewritten)
    assert traffic.stored == 0


def test_an_adapter_that_is_rewritten_while_its_request_waits_saves_nothing(start, store, tmp_path):
    engine, lora = start(), LoRARequest("a", 1, str(save_adapter(tmp_path, 1)))
    with store.traffic() as traffic:
        answer = engine.add(new_prompt(161), lora_request=lora)
        engine.run(lambda: answer.computed_tokens)
        save_adapter(tmp_path, 2)
        engine.settle()
    assert traffic.stored == 0


def test_an_image_goes_by_its_content(start, store, monkeypatch):
    def stored(**inputs):
        engine = start()
        request = received(engine, item(**inputs))
        with store.traffic() as traffic:
            computed(engine, prompt, mm_features=request.mm_features)
        return traffic.stored

    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # the stand-in has no encoder
    prompt = new_prompt(49)  # three blocks, and the image is in the second
    assert stored() == 0  # its content is not seen
    first = stored(values=torch.ones(3))
    assert stored(values=torch.ones(3)) == 0
    assert stored(values=torch.zeros(3)) == first * 2 // 3 > 0


def test_salts_and_opting_out(start, store):
    one, other = start(), start()
    assert not shares(one, other, kv_transfer_params={"kvstore_save": False})
    computed(one, prompt := new_prompt(161), cache_salt="a")
    assert computed(other, prompt, cache_salt="b") == len(prompt)
    assert computed(other, prompt, cache_salt="a") == 1
    erase(store.address, salts=["a"])
    assert computed(start(), prompt, cache_salt="a") == len(prompt)


def test_a_prefix_in_the_host_buffer_returns_to_a_store_that_lost_it(start, store):
    one, other = start(), start()
    computed(one, prefix := new_prompt(160))
    erase(store.address, everything=True)
    computed(one, prompt := prefix + new_prompt(33))
    assert computed(other, prompt) == 1


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_node_in_trouble_gives_misses_and_then_hits_again(start, store, fault):
    one, other = (start({"timeout": 0.3}, blocks=1024) for _ in range(2))
    computed(one, prefix := new_prompt(160))
    fail, recover = (store.kill, store.start) if fault == "dead" else (store.freeze, store.thaw)
    began = time.monotonic()
    answers = [other.add([*prefix, n]) for n in range(11)]
    answers += [loading(other, [*prefix, 11], fail)]
    try:
        answers += [other.add(new_prompt(161)) for _ in range(40)]
        other.settle()
        # One after another, these loads, lookups and saves would take over ten seconds.
        assert time.monotonic() - began < 4
        assert max(answer.computed_tokens for answer in answers[:12]) == 161
    finally:
        recover()
    while not shares(one, other):
        assert time.monotonic() - began < 30


def test_queued_lookups_are_brief_once_one_has_timed_out(start, store):
    engine = start({"timeout": 1.0})
    ours = tiering_manager(engine).secondary_tiers[0]
    with store.frozen():
        engine.generate(new_prompt(17), kv_transfer_params={"kvstore_save": False})
        for _ in range(48):
            engine.add(new_prompt(17), kv_transfer_params={"kvstore_save": False})
        engine.step()
        began = time.monotonic()
        while any(tracked.asking for tracked in ours._requests.values()):
            ours._receive(ours._transfers.finished.get())
        assert time.monotonic() - began < 0.7  # four at a time, they would take the whole timeout
    engine.settle()


@pytest.mark.parametrize("window", [None, 40])
def test_a_prompt_that_is_larger_than_the_host_buffer_loads_what_fits(start, window):
    one, other = start(window=window), start(window=window, vllm={"host_bytes": 8 * 4096})
    room = len(tiering_manager(other).primary_tier.get_kv_memoryview())
    computed(one, prompt := new_prompt(16 * (room + 4) + 1))
    answer = other.add(prompt)
    other.run(lambda: answer.finished, timeout_s=10)
    other.settle()
    assert window or answer.computed_tokens == 16 * 4 + 1


def test_slots_are_left_alone_once_their_load_has_failed(start, store):
    one, other = start(), start({"timeout": 0.3})
    computed(one, prompt := new_prompt(161))
    try:
        answer = loading(other, prompt, store.freeze)
        other.settle()
        buffer = np.asarray(tiering_manager(other).primary_tier.get_kv_memoryview())
        buffer[:] = 7
    finally:
        store.thaw()
    assert answer.computed_tokens == len(prompt)
    time.sleep(0.3)  # for the node to answer the load, and to take the save
    assert (buffer == 7).all()
    computed(start(), prompt)  # nor has a late save stored what the slots hold now


@pytest.mark.parametrize("state", ["idle", "decoding", "sent a request", "data parallel"])
def test_only_an_idle_engine_pauses_for_the_store(start, store, monkeypatch, state):
    monkeypatch.setattr("kvstore_client.engines.vllm.offloading.tier._LONGEST_PAUSE_S", 0.5)
    monkeypatch.setattr(EngineCore, "input_queue", sent := Queue(), raising=False)
    engine = start(data_parallel_size=2 if state == "data parallel" else 1)
    if state == "sent a request":
        sent.put("request")
    if state == "decoding":
        running = engine.add(new_prompt(17), 100)
        engine.run(lambda: running.tokens)
    with store.frozen():
        engine.add(new_prompt(161))
        began = time.monotonic()
        for _ in range(3):
            engine.step()
        assert (time.monotonic() - began >= 0.5) == (state == "idle")
    engine.settle()


def test_a_request_that_arrives_ends_the_pause(start, store, monkeypatch):
    monkeypatch.setattr("kvstore_client.engines.vllm.offloading.tier._LONGEST_PAUSE_S", 30)
    monkeypatch.setattr(EngineCore, "input_queue", sent := Queue(), raising=False)
    engine = start({"timeout": 30})
    with store.frozen():
        engine.add(new_prompt(161))
        engine.step()
        began = time.monotonic()
        threading.Timer(0.3, sent.put_nowait, ["request"]).start()
        engine.step()
        assert 0.3 <= time.monotonic() - began < 5
    engine.settle()


def test_the_store_learns_in_what_two_engines_differ(start, store):
    for per_chunk in 1, 2:
        start(vllm={"blocks_per_chunk": per_chunk}, engine_options={"served_model_name": "two"})

    def fields():
        described = (each for cache in store.figure("caches") for each in cache["descriptions"])
        return [each["fields"].items() for each in described if each["model"] == "two"]

    eventually(lambda: len(fields()) == 2)
    one, other = fields()
    assert {name for name, _ in one ^ other} == {"blocks_per_chunk", "chunk_bytes"}


def test_a_reset_waits_for_a_load(start, store):
    one, other = start(), start({"timeout": 0.3})
    computed(one, prompt := new_prompt(161))
    try:
        loading(other, prompt, store.freeze)
        assert other.core.reset_prefix_cache(reset_connector=True)  # it asserts that no job is left
    finally:
        store.thaw()
    other.settle()


@pytest.mark.parametrize("window", [None, 40])
def test_crowded_engines_read_nothing_wrong(start, store, window):
    """Their caches and host buffers overflow, requests are aborted, and the store is cleared."""
    options = {"window": window, "blocks": 96, "vllm": {"host_bytes": 80 * 4096}}
    engines, texts = [start(**options), start(**options)], [new_prompt(300) for _ in range(6)]
    with store.traffic() as traffic:
        for turn in range(120):
            engine = dice.choice(engines)
            prompt = dice.choice(texts)[: dice.randrange(20, 300)] + new_prompt(dice.randrange(40))
            answer = engine.add(prompt, dice.randrange(1, 24))
            for _ in range(dice.randrange(8)):
                engine.step()
            if turn % 10 == 0 and not answer.finished:
                engine.abort(answer)
            if turn % 50 == 49:
                erase(store.address, everything=True)
        for engine in engines:
            engine.settle()
            assert not tiering_manager(engine).secondary_tiers[0]._requests
    assert traffic.read > 0


@pytest.mark.skipif(MINOR >= 36, reason="a load gets its slots only after the walk")
def test_a_load_may_evict_a_hit_of_its_own_request(start, store):
    """With holes in the store, vLLM begins to load windows that it then passes over."""
    engine = start(window=40, blocks=96, vllm={"host_bytes": 80 * 4096})
    connector = engine.scheduler.connector.connector_scheduler
    buffer, texts = tiering_manager(engine).primary_tier, [new_prompt(300) for _ in range(5)]
    walk, lookup, prepare_write, hits = connector._lookup, buffer.lookup, buffer.prepare_write, []

    def note_hit(key, *args, **kwargs):
        if (result := lookup(key, *args, **kwargs)) is LookupResult.HIT:
            hits.append(key)
        return result

    def evict_the_first_hit(keys, context, **kwargs):
        buffer.touch([key for key in buffer._policy.chunks if key not in hits[:1]], context)
        return prepare_write(keys, context, **kwargs)

    connector._lookup = lambda *args, **kwargs: hits.clear() or walk(*args, **kwargs)
    buffer.lookup, buffer.prepare_write = note_hit, evict_the_first_hit
    for _ in range(250):
        answer = engine.add(dice.choice(texts)[: dice.randrange(60, 300)], 1)
        engine.settle()
        assert answer.finished and engine.scheduler.reset_prefix_cache()
        store.lose(0.2)


def test_refusals(start, tmp_path):
    files = {"type": "fs", "root_dir": str(tmp_path)}
    with pytest.raises(ValueError, match="chunks of the 'fs' tier"):
        start(beside=[files])
    with pytest.raises(ValueError, match="no setting 'tagret'"):
        start({"tagret": "x"})
    with pytest.raises(ValueError, match=r"codec must be .* not 'zip'"):
        start({"codec": "zip"})
    with pytest.raises(ValueError, match="set blocks_per_chunk to 1"):
        start(window=40, vllm={"blocks_per_chunk": 4})
    assert shares(start({"trust_other_tiers": True}, beside=[files]), start())

    one_host = {"nnodes_within_dp": 1, "use_ray": False, "world_size": 2}
    for parallel, chunk_bytes, reason in [
        ({"nnodes_within_dp": 2}, 4096, "own host"),
        ({"use_ray": True}, 4096, "own host"),
        ({}, 1 << 30, "over the store's limit"),
    ]:
        config = SimpleNamespace(parallel_config=SimpleNamespace(**one_host | parallel))
        with pytest.raises(ValueError, match=reason):
            layout.check(config, SimpleNamespace(kv_bytes_per_chunk=chunk_bytes), None)


def request_keys(count, step, lookahead, seed=0):
    """Of a request with `count` hashes of 4 tokens, for a group of full attention and a window."""
    groups = [
        SimpleNamespace(group_idx=n, hashes_per_chunk=step, sliding_window_size_in_chunks=window)
        for n, window in enumerate((None, 2))
    ]
    chunking = Chunking(groups, 4, has_tails=True, looks_ahead=lookahead)
    hashes = [b"%d %d" % (seed, n) for n in range(count)]
    request = SimpleNamespace(all_token_ids=range(4 * count), mm_features=[], block_hashes=hashes)
    return RequestKeys(Namespace("m", "t", 4, codec="lossless"), request, chunking), groups


@given(st.integers(4, 300), st.integers(1, 4), st.booleans(), st.randoms())
def test_keys_have_their_lineage_in_whatever_order_they_are_asked(count, step, lookahead, random):
    keys, groups = request_keys(count, step, lookahead)
    full, window = (keys.chunks(group).keys for group in groups)
    assert full.lineage["depth"].tolist() == [*range(count // step)]
    assert full.lineage["parent"].tolist() == [0, *fingerprints(full.digests[:-1]).tolist()]
    assert not window.lineage["parent"].any()
    assert full.codec == window.codec == "lossless"
    assert (window.lineage["route"] == full.lineage["route"]).all()

    def entries(runs):
        return {
            name: (key, lineage)
            for run in runs
            for name, key, lineage in zip(*run, run.keys.lineage.tolist(), strict=True)
        }

    every = entries(run for g in groups for run in (keys.chunks(g), keys.tails(g, 0, 4 * count)))
    assert len({key for key, _ in every.values()}) == 2 * count
    some = random.sample([*every], 5)
    afresh, _ = request_keys(count, step, lookahead)
    assert entries(afresh.runs(some)) == {name: every[name] for name in some}
    # Only vLLM's hash covers the tokens after a chunk.
    rehashed, _ = request_keys(count, step, lookahead, seed=1)
    assert (rehashed.chunks(groups[0]).keys == full) == (not lookahead)
