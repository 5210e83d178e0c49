"""Engines of different widths and block sizes share blocks, where that is safe.

The stand-in's forward pass checks every head of every token that it reads. See vllm_stand_in.py.
"""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import vllm
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import Namespace
from kvstore_client.engines import common
from kvstore_client.engines.vllm import pages
from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.messages import GroupBlocks, Transfer
from kvstore_client.engines.vllm.mover import Mover
from kvstore_client.engines.vllm.parts import SPAN_TOKENS, Parts
from kvstore_client.engines.warming import Prefix, keep_once_saved
from kvstore_client.routing.popularity import Popularity
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_pages import pages_over

pytestmark = pytest.mark.usefixtures("one_thread")

SPACE = Namespace("model", "bfloat16", SPAN_TOKENS)
NARROW, WIDE, LARGE_BLOCKS = {"ranks": 1}, {"ranks": 2}, {"engine_options": {"block_size": 64}}
# The orders in memory of [layer, block, head, token, channel] that vLLM's back ends ask for.
LAYOUTS = [
    (0, 1, 2, 3, 4),
    (0, 1, 3, 2, 4),
    (0, 2, 1, 3, 4),
    (1, 0, 2, 3, 4),
    (1, 0, 3, 2, 4),
    (1, 2, 0, 3, 4),
]


@pytest.fixture
def start(stand_in, store):
    return lambda options: stand_in(store.address, "kv_both", {"always_load": True}, **options)


def serve(engine, store, prompt):
    """How many tokens it computed, and how many bytes the store gained."""
    with store.traffic() as traffic:
        answer = engine.generate(prompt)
        engine.settle()
    return answer.computed_tokens, traffic.stored


@pytest.mark.parametrize(
    ("model", "one", "other"),
    [
        ({"kv_heads": 4}, NARROW, WIDE),
        ({"kv_heads": 16}, NARROW, {"ranks": 4}),
        ({"kv_heads": 1}, NARROW, WIDE),
        ({"kv_heads": 2}, WIDE, {"ranks": 4}),
        ({"latent": True}, NARROW, WIDE | LARGE_BLOCKS),
        ({"kv_heads": 2, "window": 40}, NARROW, WIDE | LARGE_BLOCKS),
        ({"kv_heads": 2, "scales": (0.5,)}, NARROW, WIDE),
        ({"kv_heads": 2, "backend": "CPU_ATTN", "layout": "LBHNC"}, NARROW, WIDE),
        ({"kv_heads": 4}, {"layout": "BLHNC"}, WIDE | LARGE_BLOCKS),
    ],
    ids=str,
)
def test_each_loads_all_that_the_other_saved_and_stores_nothing(start, store, model, one, other):
    engines, sizes = [start(model | one), start(model | other)], set()
    for first, second in engines, engines[::-1]:
        prompt = new_prompt(5 * 64 + 3)
        sizes.add(serve(first, store, prompt)[1])
        assert serve(second, store, prompt) == (3, 0)
        assert second.stats["failed_loads"] == 0
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ({"backend": "UNKNOWN"}, WIDE),
        ({"kernels": "plug_in.attention"}, LARGE_BLOCKS),  # under the name FLASH_ATTN
        ({"kernels": "plug_in.attention"}, {"kernels": "another.attention"}),
        ({"backend": "CPU_ATTN", "layout": "LBHNC"}, LARGE_BLOCKS),
        ({"scales": (0.5, 0.25)}, WIDE),
        ({"engine_options": {"load_format": "dummy"}}, WIDE),
    ],
    ids=str,
)
def test_a_cache_that_cannot_be_cut_is_shared_only_with_its_like(start, store, model, other):
    model, prompt = model | {"kv_heads": 2}, new_prompt(131)
    serve(start(model), store, prompt)
    engine = start(model | other)
    assert serve(engine, store, prompt)[0] == 131
    engine.forget()
    assert serve(engine, store, prompt) == (3, 0)


def test_a_block_that_lacks_one_part_is_computed(start, store):
    narrow, wide = start({"kv_heads": 4}), start({"kv_heads": 4} | WIDE | LARGE_BLOCKS)
    prompt = new_prompt(3 * 64 + 1)
    reply = narrow.generate(prompt, 1, {"kvstore_keys": True}).kv_transfer_params
    narrow.settle()
    with store.client() as client:
        client.delete(Prefix.from_json(reply["kvstore_keys"]).keys[-6:-5])
    part_bytes = SPAN_TOKENS * 4 * 2 * 8 * 2  # layers, K and V, width, bfloat16
    assert serve(wide, store, prompt) == (65, part_bytes)


@pytest.mark.parametrize("window", [None, 40])
def test_a_prefiller_hands_over_to_another_width_and_block_size(start, window):
    model = {"kv_heads": 4, "window": window}
    engines = [start(model), start(model | WIDE | LARGE_BLOCKS)]
    for prefiller, decoder in engines, engines[::-1]:
        prompt = new_prompt(3 * 64 + 40)
        promise = prefiller.generate(prompt, 1, {"do_remote_decode": True}).kv_transfer_params
        assert decoder.generate(prompt, 1, promise).computed_tokens == 40
        decoder.settle()
        assert (decoder.stats["handovers"], decoder.stats["failed_handovers"]) == (1, 0)


def test_a_prompt_that_one_width_warmed_is_kept_for_another(start, store):
    narrow, wide = start({"kv_heads": 4}), start({"kv_heads": 4} | WIDE)
    prompt = new_prompt(161)
    reply = wide.generate(prompt, 1, {"kvstore_keys": True}).kv_transfer_params
    prefix = Prefix.from_json(reply["kvstore_keys"])
    with store.client() as client:
        assert keep_once_saved(client, prefix, 60, "manual", 20).tokens == 160
        store.keep_only(prefix.keys)
        assert serve(narrow, store, prompt) == (1, 0)
        client.release("manual")


def test_descriptions_differ_in_what_keeps_engines_from_sharing(start, monkeypatch, caplog):
    def description(options):
        common._log_once.cache_clear()
        caplog.clear()
        engine = start({"kv_heads": 2} | options)
        for _ in range(2):
            engine.generate(new_prompt(40))
        (line,) = (record for record in caplog.records if record.name == log.name)
        name, _, fields = line.args
        tags = {worker.connector._client.cache_tag for worker in engine.workers}
        assert tags == {engine.scheduler.connector._client.cache_tag} != {0}
        return {"name": name, **json.loads(fields)}

    def differences(one, other):
        return {name for name, _ in description(one).items() ^ description(other).items()}

    monkeypatch.setattr(common, "log", log := logging.Logger("descriptions"))
    log.addHandler(caplog.handler)
    unknown = {"backend": "UNKNOWN"}
    assert not differences({}, WIDE | LARGE_BLOCKS)
    assert {"name", "tensor_parallel_size"} <= differences(unknown, unknown | WIDE)
    overrides = {"engine_options": {"hf_overrides": {"rms_norm_eps": 0.01}}}
    assert differences({}, overrides) == {"name", "config", "config.rms_norm_eps"}


@st.composite
def engines(draw):
    """Its ranks, its block's tokens, its kernel's blocks in each of those, and its layout."""
    ranks, block_tokens = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([16, 32, 64]))
    layout = draw(st.sampled_from(LAYOUTS))
    split = layout[:2] == (0, 1) and draw(st.booleans())
    return ranks, block_tokens, block_tokens // 16 if split else 1, layout


def test_tokens_and_heads_keep_their_places_between_any_two_caches(store):
    def move(kv, prompt, engine, *, saving):
        """Between the store and `kv`, which is [layer, head, token, channel]."""
        ranks, block_tokens, rows, layout = engine
        count = len(prompt) // block_tokens
        spans = Chain(SPACE, prompt, []).keys(block_tokens, 0, count)
        transfer = Transfer(0, "", [GroupBlocks(0, spans, [*range(count)])])
        for rank, heads in enumerate(kv.chunk(ranks, dim=1)):
            blocks = heads.unflatten(2, (count * rows, -1)).movedim(2, 1)
            cache = blocks.permute(layout).contiguous().permute(*np.argsort(layout))
            mover = Mover(client, pages_over(cache, rows, rank=rank, ranks=ranks))
            job = mover.save([transfer])[0] if saving else mover.load(transfer)
            job.future.result()
            mover.close()
            assert not job.missing
            blocks.copy_(cache.clone())

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.sampled_from([4, 12, 32]), engines(), engines())
    def check(heads, writer, reader):
        prompt, written = new_prompt(128), torch.randn(3, heads, 128, 8, dtype=torch.bfloat16)
        move(written, prompt, writer, saving=True)
        move(read := torch.zeros_like(written), prompt, reader, saving=False)
        assert torch.equal(read, written)

    with store.client() as client:
        check()


def test_the_known_back_ends_are_modules_of_this_vllm():
    for module in pages.HEAD_BY_HEAD_BACKENDS:
        source = Path(vllm.__file__).parents[1] / f"{module.replace('.', '/')}.py"
        assert re.search(r"^class \w+Impl\(", source.read_text(), re.MULTILINE), module


def test_packed_heads_that_lie_among_each_other_are_not_cut():
    cache = torch.zeros(1, 4, 16, 2, 8, dtype=torch.bfloat16).transpose(2, 3)
    assert pages_over(cache, backend="CPU_ATTN").fields["tensor_parallel_size"] == 1


def test_one_prompts_parts_are_not_taken_for_a_crowd_of_prompts():
    def crowded(prompt):
        keys = Parts(0, 0, 1, 8, range(8)).keys(Chain(SPACE, prompt, []).keys(16, 0, 64), 64)
        return len(popularity.note_put(keys[16:], np.ones(len(keys) - 16, bool))) > 0

    popularity, shared = Popularity(), new_prompt(32)
    assert [crowded(shared + new_prompt(62 * 16)) for _ in range(5)] == [False] * 4 + [True]
