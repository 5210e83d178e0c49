"""Each kind of attention and of parallelism: loaded blocks give the logits of computed ones."""

from fractions import Fraction

import numpy as np
import pytest

from kvstore_client.engines.warming import Prefix, keep_once_saved
from tests.engines.vllm_engine import EngineError, connector, transfer
from tests.engines.vllm_models import (
    COARSE_TOLERANCE,
    FAMILIES,
    LLAMA_BLOCK_BYTES,
    OPTIONS,
    TOLERANCE,
    assert_same_logits,
    differ,
    new_prompt,
    save_model,
)

# The CPU's Mamba-2 kernel fails if a step passes the end of a block, so prefill in small chunks.
CHUNKED = {
    "enable_prefix_caching": True,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 8,
    "block_size": 128,
}
# With the CPU's own RoPE kernel, MLA's logits are wrong even without a store, and differently so at
# each width. With PyTorch's they are those of Transformers.
PLAIN_ROPE = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}


@pytest.fixture
def start(start_engine, store, tmp_path):
    def start(family, count=2, changes=None, **options):
        if not (model := tmp_path / family).exists():
            save_model(model, family, **changes or {})
        options = OPTIONS | (PLAIN_ROPE if family == "deepseek_v3" else CHUNKED) | options
        options.setdefault("kv_transfer_config", connector(store.address))
        return [start_engine(model, **options) for _ in range(count)]

    return start


@pytest.mark.parametrize(
    ("family", "dtype"),
    # The CPU's kernel for Qwen3-Next's linear attention takes only bfloat16.
    [(family, "float32") for family in FAMILIES if family != "qwen3_next"]
    + [("llama", "bfloat16"), ("qwen3_next", "bfloat16")],
)
def test_a_new_engine_gives_the_same_logits(family, dtype, start, store):
    first, second = start(family, dtype=dtype)
    tolerance = TOLERANCE if dtype == "float32" else COARSE_TOLERANCE
    prompt = new_prompt(900)
    computed = store.serve(first, prompt, logits=True)
    loaded = store.serve(second, prompt, logits=True)

    assert computed.read == 0
    assert second.metrics()["vllm:kvstore_hit_tokens"] >= 768
    assert 0 < loaded.read <= computed.stored
    assert loaded.stored == 0
    assert_same_logits(loaded, computed, tolerance)
    # The comparison would notice a wrong cache.
    other = store.serve(first, new_prompt(896) + prompt[896:], logits=True)
    assert differ(other, computed)

    # The blocks vanish between the lookup and the load.
    request = second.submit(prompt, logits=True)
    second.look_up()
    store.restart()
    assert_same_logits(second.answer(request), computed, tolerance)
    assert second.metrics()["vllm:kvstore_failed_loads"] == 1


def test_a_window_loads_only_the_blocks_that_it_covers(start, store):
    first, second = start("gemma3_text")
    prompt = new_prompt(1200)
    store.serve(first, prompt)
    branch = prompt[:700] + new_prompt(30)
    loaded = store.serve(second, branch, logits=True)

    # Half of the layers need all five blocks, and the other half the last two.
    assert loaded.read == (5 + 2) * LLAMA_BLOCK_BYTES // 2
    store.restart()
    assert_same_logits(loaded, store.serve(first, branch, logits=True))


def test_a_recurrent_model_resumes_only_where_a_state_was_kept(start, store):
    (engine,) = start("lfm2", 1)
    prompt = new_prompt(900)
    store.serve(engine, prompt)
    assert store.serve(engine, prompt[:700] + new_prompt(30)).read == 0


@pytest.mark.parametrize("length", [900, 896, 897])
def test_a_recurrent_model_hands_over(start, store, length):
    prefiller, decoder = start("lfm2")
    prompt = new_prompt(length)
    handed = prefiller.generate(prompt, 1, logits=True, params=transfer(do_remote_decode=True))
    assert length - handed.kv_transfer_params["kvstore_promise"]["tokens"] <= 128
    loaded = decoder.generate(prompt, 1, logits=True, params=transfer(**handed.kv_transfer_params))
    assert length - decoder.metrics()["vllm:kvstore_hit_tokens"] <= 128
    assert decoder.metrics()["vllm:kvstore_failed_handovers"] == 0
    assert_same_logits(loaded, handed)


@pytest.mark.parametrize("family", ["lfm2", "gemma3_text"])
def test_a_prompt_that_only_the_engine_has_is_kept_whole(start, store, family):
    (engine,) = start(family, 1)
    prompt = new_prompt(896)
    computed = engine.generate(prompt, 1, logits=True, params=transfer(kvstore_save=False))
    asked = engine.generate(prompt, 1, params=transfer(kvstore_keys=True))
    prefix = Prefix.from_json(asked.kv_transfer_params["kvstore_keys"])
    with store.client() as client:
        assert keep_once_saved(client, prefix, 3600, family, 20).tokens == 768
    store.keep_only(prefix.keys)
    assert_same_logits(store.serve(engine, prompt, 1, logits=True), computed)
    assert engine.metrics()["vllm:kvstore_hit_tokens"] == 768


def test_a_recurrent_model_resumes_from_generated_tokens(start, store):
    first, second = start("lfm2", prefix_cache_retention_interval=128)
    prompt = new_prompt(200)
    turn = prompt + first.generate(prompt, 186).tokens
    private = transfer(kvstore_save=False)
    from_own_cache = first.generate(turn, logits=True, params=private)
    loaded = store.serve(second, turn, logits=True)

    assert second.metrics()["vllm:kvstore_hit_tokens"] == 384
    assert_same_logits(loaded, from_own_cache)


@pytest.mark.parametrize(
    ("family", "changes", "blocks", "copies_read"),
    [
        ("llama", {}, 40, 1),
        ("llama", {"num_key_value_heads": 1}, 40, 2),  # both ranks hold that head
        ("deepseek_v3", {}, 300, 2),
    ],
    ids=["GQA", "replicated heads", "MLA"],
)
def test_two_widths_load_each_others_blocks(family, changes, blocks, copies_read, start, store):
    (narrow,) = start(family, 1, changes)
    (wide,) = start(family, 1, num_gpu_blocks_override=blocks, tensor_parallel_size=2)
    sizes = set()
    for writer, reader, copies in (narrow, wide, copies_read), (wide, narrow, 1):
        prompt = new_prompt(900)
        computed = store.serve(writer, prompt, logits=True)
        loaded = store.serve(reader, prompt, logits=True)
        assert reader.metrics()["vllm:kvstore_hit_tokens"] == 896
        assert (loaded.read, loaded.stored) == (copies * computed.stored, 0)
        sizes.add(computed.stored)

        # The same split prefill, by each width from its own cache.
        own = []
        store.restart()
        for engine in writer, reader:
            engine.generate(prompt, 1, params=transfer(kvstore_save=False))
            own.append(engine.generate(prompt, 1, logits=True, params=transfer(kvstore_save=False)))
        apart = np.abs(own[0].logits[0] - own[1].logits[0]).max()
        assert_same_logits(loaded, own[1], 2 * apart)
        assert_same_logits(loaded, computed)
    assert len(sizes) == 1, "no rank may overwrite or repeat another"

    store.serve(narrow, prompt := new_prompt(900))
    request = wide.submit(prompt, logits=True)
    wide.look_up()
    store.restart()
    answer = wide.answer(request)
    assert_same_logits(answer, narrow.generate(prompt, logits=True))
    assert wide.metrics()["vllm:kvstore_failed_loads"] == 2


@pytest.mark.parametrize(
    ("family", "parallel", "blocks", "share_read"),
    [
        ("gemma3_text", "pipeline_parallel_size", 40, Fraction(7 + 2, 7 + 7)),
        ("lfm2", "tensor_parallel_size", 80, 1),
    ],
)
def test_ranks_that_keep_their_width(family, parallel, blocks, share_read, start, store):
    (whole,) = start(family, 1)
    (engine,) = start(family, 1, num_gpu_blocks_override=blocks, **{parallel: 2})
    engine.call("collective_rpc", "execute_dummy_batch")  # a CPU pipeline fails without one
    prompt = new_prompt(900)
    alone = store.serve(whole, prompt)
    computed = store.serve(engine, prompt, logits=True)
    assert computed.read == 0, "another width must miss"
    assert computed.stored == alone.stored, "no rank may overwrite or repeat another"

    for _ in range(3):  # so that the engine's memory has nothing of the prompt
        engine.generate(new_prompt(2000))
    loaded = store.serve(engine, prompt, logits=True)
    assert engine.metrics()["vllm:kvstore_hit_tokens"] == 896
    assert loaded.read == share_read * computed.stored
    assert_same_logits(loaded, computed)

    request = engine.submit(prompt, logits=True)
    engine.look_up()
    store.restart()
    assert_same_logits(engine.answer(request), computed)
    assert engine.metrics()["vllm:kvstore_failed_loads"] == 2


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("lfm2", {"enable_prefix_caching": False}, "only with --enable-prefix-caching"),
        ("llama", {"runner": "pooling"}, "only models that generate"),
        (
            "llama",
            {"kv_transfer_config": connector("127.0.0.1:1", lame="tcp")},
            "no setting 'lame'",
        ),
    ],
)
def test_refusals(family, options, reason, start):
    (engine,) = start(family, 1, **options)
    with pytest.raises(EngineError, match=reason):
        engine.wait()
