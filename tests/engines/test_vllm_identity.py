"""Engines and requests that would compute different bytes never share a block."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from kvstore_client.engines.vllm import naming
from tests.engines import vllm_models as models
from tests.engines.vllm_engine import SMOL, SMOL_OPTIONS, SMOL_TOKEN_BYTES, EngineError, connector
from tests.engines.vllm_models import LLAMA_BLOCK_BYTES as BLOCK
from tests.engines.vllm_models import assert_same_logits, differ, new_prompt


@pytest.fixture
def model(tmp_path):
    return models.save_model(tmp_path / "llama")


@pytest.fixture
def start(start_engine, store):
    defaults = models.OPTIONS | {"kv_transfer_config": connector(store.address)}
    return lambda model, **options: start_engine(model, **defaults | options)


def caches_in_status(store, model):
    command = [Path(sys.executable).with_name("kvstore"), "status", "--target", store.address]
    (node,) = json.loads(subprocess.check_output([*command, "--json"])).values()
    return [
        cache
        for cache in node["caches"]
        if any(each["model"] == model for each in cache["descriptions"])
    ]


def test_settings_that_change_the_bytes_miss(start, model, store):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    changes = [
        {},
        {"dtype": "bfloat16"},
        {"dtype": "float16"},  # as wide as bfloat16, so only the key can tell
        {"block_size": 64},
        {"hf_overrides": rope},
        {"load_format": "dummy"},
    ]
    if torch.cpu._is_avx512_supported():  # vLLM has no fp8 kernels for other x86 CPUs
        changes.append({"dtype": "bfloat16", "kv_cache_dtype": "fp8"})
    prompt = new_prompt(300)
    for change, engine in [(change, start(model, **change)) for change in changes]:
        served = store.serve(engine, prompt)
        assert (served.read, bool(served.stored)) == (0, True), change
        assert engine.metrics()["vllm:kvstore_hit_tokens"] == 0, change

    caches = caches_in_status(store, str(model))
    assert len(caches) == len(changes)
    causes = {"dtype", "block_size", "config.rope_parameters.rope_theta", "random weights"}
    for cache in caches:
        assert cache["held_bytes"] and causes <= set(cache["descriptions"][0]["differs_in"])


def test_each_dtype_of_the_cache_has_keys_of_its_own(model):
    """From vLLM's own configs, since most CPUs cannot run an engine with these caches."""

    def key(cache_dtype):
        arguments = EngineArgs(model=str(model), kv_cache_dtype=cache_dtype, **models.OPTIONS)
        with mock.patch.dict(os.environ):  # which vLLM writes to
            config = arguments.create_engine_config()
        return naming.namespace(config, None).named(["block"])[0]

    dtypes = "auto", "bfloat16", "float16", "fp8_e4m3", "fp8_e5m2"  # two pairs of equal width
    assert len({key(dtype) for dtype in dtypes}) == len(dtypes)
    assert key("fp8_e4m3") == key("fp8_e4m3")


def test_a_copy_of_the_weights_hits_and_new_weights_at_the_same_path_miss(
    start, model, store, tmp_path
):
    first = start(model, served_model_name="tiny")
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    smaller = {"max_model_len": 1024, "kv_cache_memory_bytes": 8 << 20}
    second = start(copy, served_model_name="tiny", env={"PYTHONHASHSEED": "7"}, **smaller)
    prompt = new_prompt(300)
    store.serve(first, prompt)
    assert store.serve(second, prompt).read == 2 * BLOCK

    models.save_model(model, seed=1)
    assert store.serve(start(model, served_model_name="tiny"), prompt).read == 0


def test_a_hub_model_shares_with_a_copy_of_its_folder_whatever_else_is_in_it(
    start_engine, store, tmp_path
):
    def serve(model):
        options = {"served_model_name": SMOL, "kv_transfer_config": connector(store.address)}
        with start_engine(model, **SMOL_OPTIONS | options) as engine:
            served = store.serve(engine, prompt, 1)
        return served.read, served.stored

    prompt, block_bytes = new_prompt(130), 128 * SMOL_TOKEN_BYTES
    assert serve(SMOL) == (0, block_bytes)
    snapshot = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    copy = shutil.copytree(snapshot, tmp_path / "copy")
    assert serve(copy) == (block_bytes, 0)
    (copy / "README.ours.md").write_text("Our copy.")
    assert serve(copy) == (block_bytes, 0)
    (cache,) = caches_in_status(store, SMOL)
    assert (cache["held_bytes"], len(cache["descriptions"])) == (block_bytes, 1)


def test_weights_updated_in_place_miss(start, model, store, tmp_path):
    updated, unchanged = start(model), start(model)
    prompt, later = new_prompt(300), new_prompt(300)
    before = store.serve(updated, prompt, logits=True)

    path = str(models.save_model(tmp_path / "trained", seed=1))
    updated.call("collective_rpc", "reload_weights", kwargs={"weights_path": path})
    after = store.serve(updated, prompt, logits=True)
    assert after.read == 0
    assert differ(before, after)
    # It goes on caching for itself, and others get nothing of that.
    store.serve(updated, later)
    assert store.serve(updated, later).read == 2 * BLOCK
    assert store.serve(unchanged, later).read == 0

    # Once its weights are another engine's again, so are its blocks.
    updated.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(model)})
    updated.forget(reset_connector=True)
    restored = store.serve(updated, prompt, logits=True)
    assert restored.read == 2 * BLOCK
    assert_same_logits(restored, before)


def test_an_update_of_one_value_in_a_linear_layer_misses(start, model, store, tmp_path):
    """On a CPU, vLLM keeps these layers outside the model's parameters."""
    engine, prompt = start(model), new_prompt(300)
    store.serve(engine, prompt)
    trained = shutil.copytree(model, tmp_path / "trained")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][3, 5] *= 1.001
    save_file(tensors, trained / "model.safetensors")
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(trained)})
    engine.forget(reset_connector=True)
    assert store.serve(engine, prompt).read == 0


def test_a_sleep_or_a_reset_with_the_same_weights_hits(start, model, store):
    engine, prompt = start(model), new_prompt(300)
    store.serve(engine, prompt)
    engine.forget(reset_connector=True)
    assert store.serve(engine, prompt).read == 2 * BLOCK
    engine.call("sleep")
    engine.call("wake_up")
    assert store.serve(engine, prompt).read == 2 * BLOCK


def test_an_adapter_counts_by_its_content(start, model, store, tmp_path):
    first, second = start(model, enable_lora=True), start(model, enable_lora=True)
    prompt = new_prompt(300)

    def lora(name, number, folder, **options):
        path = str(tmp_path / folder)
        return {"lora_name": name, "lora_int_id": number, "lora_path": path, **options}

    def serve(engine, adapter, tokens=prompt):
        return store.serve(engine, tokens, logits=True, lora=adapter)

    for folder, seed in ("a", 1), ("copy of a", 1), ("b", 2):
        models.save_adapter(tmp_path / folder, seed)
    base, tuned = serve(first, None), serve(first, lora("x", 1, "a"))
    assert tuned.read == 0
    assert differ(base, tuned)
    assert serve(second, lora("x", 1, "b")).read == 0
    renamed = serve(second, lora("y", 2, "copy of a"))
    assert renamed.read == 2 * BLOCK
    assert_same_logits(renamed, tuned)

    # The files change, but the engine goes on with the adapter that it has loaded.
    models.save_adapter(tmp_path / "a", seed=3)
    assert serve(first, lora("x", 1, "a"), new_prompt(300)).stored == 0
    reloaded = serve(first, lora("x", 1, "a", load_inplace=True))
    assert (reloaded.read, reloaded.stored) == (0, 2 * BLOCK)
    assert differ(reloaded, tuned)

    # vLLM's own prefix cache does not notice a reload, and its stale blocks must stay there.
    other = new_prompt(300)
    first.generate(other, lora=lora("x", 1, "a"))
    models.save_adapter(tmp_path / "a", seed=4)
    with store.traffic() as traffic:
        first.generate(other, lora=lora("x", 1, "a", load_inplace=True))
    assert traffic.stored == 0


def test_another_image_misses_from_its_block_on(start, store, tmp_path):
    model = models.save_vision_model(tmp_path / "vision")
    first, second = (start(model, skip_tokenizer_init=False) for _ in range(2))
    prompt = [*new_prompt(300), models.IMAGE, *new_prompt(100)]

    def image(colour, uuid=None):
        picture = Image.new("RGB", (48, 48), colour)
        return {"multi_modal_data": {"image": picture}, "multi_modal_uuids": {"image": [uuid]}}

    def serve(engine, *picture):
        return store.serve(engine, prompt, logits=True, **image(*picture))

    red = serve(first, "red")
    same, blue = serve(second, "red"), serve(second, "blue")
    assert (same.read, blue.read) == (4 * BLOCK, 2 * BLOCK)
    assert_same_logits(same, red)
    assert differ(blue, red)

    # A uuid that one caller gave to one image does not bring its blocks to another image.
    serve(first, "red", "a")
    other = serve(second, "blue", "a")
    assert other.read == 2 * BLOCK
    assert_same_logits(other, blue)

    # Nor do the engine's own caches pass them on, once it has forgotten the first image's pixels.
    first.generate(prompt, **image("red", "b"))
    first.call("reset_mm_cache")
    first.generate(prompt, **image("blue", "b"))
    first.forget()
    other = serve(second, "blue", "b")
    assert other.read == 4 * BLOCK
    assert_same_logits(other, blue)


def test_images_that_vllm_does_not_hash_are_refused(start, tmp_path):
    model = models.save_vision_model(tmp_path / "vision")
    uncached = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    with pytest.raises(EngineError, match="numbers images instead of hashing"):
        start(model, skip_tokenizer_init=False, **uncached).wait()
