"""A real engine's events, as Dynamo's real indexer understands them. test_dynamo.py runs these."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.blocks import eventually
from tests.engines.dynamo import Indexer, events_config
from tests.engines.programs import free_ports
from tests.engines.vllm_engine import BLOCK_TOKENS, connector
from tests.engines.vllm_models import (
    LLAMA_BLOCK_BYTES,
    OPTIONS,
    new_prompt,
    save_adapter,
    save_model,
)
from tests.engines.vllm_store import Store

BLOCKS = 5
TOKENS = BLOCKS * BLOCK_TOKENS
SALT = "dynamo-cache-salt:s"  # what Dynamo's worker makes of the salt "s"


@pytest.fixture(scope="module")
def store():
    with Store("--ram", "8MiB") as node:
        yield node


@pytest.fixture(scope="module")
def running(start_shared_engine, store, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("dynamo"), free_ports(1)
    engine = start_shared_engine(
        save_model(folder / "model"),
        served_model_name="m",
        kv_transfer_config=connector(store.address, always_load=True),
        kv_events_config=events_config(port),
        enable_lora=True,
        **OPTIONS,
    )
    with Indexer(port, BLOCK_TOKENS, folder / "indexer.log") as indexer:
        yield engine.wait(), indexer.wait()


def test_after_eviction_it_agrees_with_what_the_engine_loads(running, store):
    engine, indexer = running
    prompts = [new_prompt(TOKENS + 1) for _ in range(10)]
    for prompt in prompts:
        engine.generate(prompt, 1)
    engine.forget_and_warm_up()  # which also wipes the indexer
    assert store.figure("evicted_blocks")
    held = store.figure("ram_used_bytes") // LLAMA_BLOCK_BYTES * BLOCK_TOKENS

    def believed():
        return [indexer.tokens(prompt) for prompt in prompts]

    eventually(lambda: [*map(sum, zip(*believed(), strict=True))] == [0, held])
    for prompt, (_, tokens) in zip(prompts, believed(), strict=True):
        with store.traffic() as traffic:
            unsaved = {"extra_args": {"kv_transfer_params": {"kvstore_save": False}}}
            engine.generate(prompt, 1, params=unsaved)
        assert traffic.read // LLAMA_BLOCK_BYTES * BLOCK_TOKENS == tokens


def test_it_tells_salts_and_adapters_apart_and_sees_a_clear_on_an_idle_engine(
    running, store, tmp_path
):
    engine, indexer = running
    prompt = new_prompt(TOKENS + 1)
    lora = {"lora_name": "x", "lora_int_id": 1, "lora_path": str(save_adapter(tmp_path, 1))}
    for turn in prompt[: 2 * BLOCK_TOKENS + 1], prompt:  # so that one event continues another
        engine.generate(turn, 1, cache_salt=SALT)
    engine.generate(prompt, 1, lora=lora)
    engine.forget_and_warm_up()

    def believed():
        requests = {}, {"cache_salt": "s"}, {"lora_name": "x"}
        return [indexer.tokens(prompt, **request) for request in requests]

    eventually(lambda: believed() == [(0, 0), (0, TOKENS), (0, TOKENS)])
    clear = "clear", f"--salt={SALT}", f"--target={store.address}"
    subprocess.run([Path(sys.executable).with_name("kvstore"), *clear], check=True)
    eventually(lambda: believed() == [(0, 0), (0, 0), (0, TOKENS)], 5)
    store.restart()
    eventually(lambda: believed() == [(0, 0)] * 3, 5)
