"""The tier under real engines: loaded chunks give the logits of computed ones."""

import pytest

from tests.blocks import eventually
from tests.engines.test_vllm_families import CHUNKED, PLAIN_ROPE
from tests.engines.vllm_models import OPTIONS, assert_same_logits, differ, new_prompt, save_model
from tests.engines.vllm_offloading import offloading, tier


@pytest.fixture
def start(start_engine, store, tmp_path):
    def start(family, seed=0, vllm=None, **options):
        model = tmp_path / f"{family}{seed}"
        if not model.exists():
            save_model(model, family, seed)
        return start_engine(
            model,
            served_model_name=family,
            kv_transfer_config=offloading(tier(store.address), **vllm or {}),
            worker_extension_cls="tests.engines.vllm_offloading.Extension",
            **OPTIONS | (PLAIN_ROPE if family == "deepseek_v3" else CHUNKED) | options,
        )

    return start


def serve(store, engine, prompt):
    """Gives the answer and the bytes read, once the saves have ended."""
    with store.traffic() as traffic:
        answer = engine.generate(prompt, logits=True)
    stored = [-1]

    def quiet():
        engine.generate([1], 2)  # an engine in the caller's process saves only as it steps
        stored.append(store.figure("stored_bytes"))
        return stored[-1] == stored[-2]

    eventually(quiet)
    return answer, traffic.read


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("gemma3_text", {}), ("lfm2", {"prefix_match_unit": 16})]
)
def test_another_engine_loads_the_same_logits(start, store, family, options):
    first, second = (start(family, **options) for _ in range(2))
    prompt = new_prompt(950)
    computed, _ = serve(store, first, prompt)
    loaded, read = serve(store, second, prompt)
    assert read > 0
    # With recurrent layers, the prompt's last part of a chunk is stored too.
    hits = 944 if family == "lfm2" else 896
    assert second.metrics()["vllm:external_prefix_cache_hits"] == hits
    assert_same_logits(loaded, computed)
    if family == "llama":
        tuned, read = serve(store, start(family, seed=1), prompt)
        assert read == 0 and differ(tuned, computed)
    if family == "lfm2":
        computed, _ = serve(store, first, prompt := new_prompt(100))
        assert_same_logits(serve(store, second, prompt)[0], computed)
        assert second.metrics()["vllm:external_prefix_cache_hits"] == hits + 96


@pytest.mark.parametrize(("family", "canonical"), [("llama", True), ("deepseek_v3", False)])
def test_widths_share(start, store, family, canonical):
    vllm = {"canonical_layout": canonical}
    narrow, wide = (start(family, vllm=vllm, tensor_parallel_size=width) for width in (1, 2))
    for writer, reader in (narrow, wide), (wide, narrow):
        computed, _ = serve(store, writer, prompt := new_prompt(900))
        loaded, read = serve(store, reader, prompt)
        assert read > 0
        assert_same_logits(loaded, computed)
