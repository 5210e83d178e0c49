"""The main job, arranged as users arrange it: a real model, on three nodes with tokens and TLS.

`vllm-router` sends each request to a prefilling `vllm serve`, and then to a decoding one.
"""

import contextlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from examples import demo_llm
from kvstore_client import Client
from tests.blocks import eventually
from tests.chance import dice
from tests.engines.programs import Program, free_ports
from tests.engines.vllm_engine import SMOL, SMOL_TOKEN_BYTES
from tests.engines.vllm_servers import DocumentedServer, documented

BLOCK_TOKENS = 32
TIMEOUT_S = 2  # the default
# In the prefiller's processes, each put first sleeps for as many seconds as a file says.
SLOW_SAVES = """
import pathlib, time
from kvstore_client import Client

def slow_put(client, keys, blocks, put=Client.put, **_):
    time.sleep(float(pathlib.Path(__file__).with_name("delay").read_text()))
    return put(client, keys, blocks)

Client.put = slow_put
"""


def new_prompt(length):
    return dice.choices(range(100, 40_000), k=length)


def test_the_demo_answers_from_another_processs_prefill():
    command = [sys.executable, demo_llm.__file__, "--crates=40"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    (tokens, _, saved), (_, restored, _) = (
        map(int, counts)
        for counts in re.findall(r"of (\d+) tokens, (\d+) restored and (\d+) saved", output)
    )
    assert restored == saved > tokens - 64
    assert "gave the same answer" in output


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    slow, plain = map(tmp_path_factory.mktemp, ("prefiller", "decoder"))
    (slow / "sitecustomize.py").write_text(SLOW_SAVES)
    (slow / "delay").write_text("0")
    flag = f"--block-size={BLOCK_TOKENS}"
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(demo_llm.secure_cluster("512MiB"))
        prefiller, decoder = (
            stack.enter_context(DocumentedServer(target, folder, flag, lane="tcp"))
            for folder in (slow, plain)
        )
        urls = {"http://prefiller:8000": prefiller, "http://decoder:8000": decoder}
        command = [
            urls[w].wait("health").url if w in urls else w for w in documented("vllm-router")
        ]
        port, metrics_port = free_ports(2)
        command += f"--port={port}", f"--prometheus-port={metrics_port}"
        router = stack.enter_context(Program(command, port, plain / "router.log"))
        yield SimpleNamespace(
            router=router.wait("health"),
            prefiller=prefiller,
            decoder=decoder,
            store=stack.enter_context(Client(target)),
            delay_saves=lambda seconds: (slow / "delay").write_text(str(seconds)),
        )


def complete(server, prompt, max_tokens=2, **options):
    body = {"model": SMOL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, **options}
    reply = json.loads(server.call("v1/completions", body))
    return SimpleNamespace(
        tokens=reply["choices"][0]["token_ids"],
        parameters=reply["kv_transfer_params"],
    )


def computed_tokens(server):
    return server.metric("vllm:prompt_tokens_by_source_total", source="local_compute")


def test_each_of_100_handovers_recomputes_at_most_a_block(fleet):
    fleet.delay_saves(0.1)
    prompts = [new_prompt(dice.randrange(BLOCK_TOKENS + 1, 4 * BLOCK_TOKENS)) for _ in range(100)]
    before = demo_llm.read_bytes(fleet.store)
    with ThreadPoolExecutor(3) as users:
        list(users.map(lambda prompt: complete(fleet.router, prompt), prompts))

    # This is the most that each could load, so none has loaded less.
    loaded = sum((len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS for prompt in prompts)
    assert computed_tokens(fleet.decoder) == sum(map(len, prompts)) - loaded
    assert demo_llm.read_bytes(fleet.store) - before == loaded * SMOL_TOKEN_BYTES
    assert all(node["read_bytes"] for node in fleet.store.stats().values())
    assert fleet.decoder.metric("vllm:kvstore_handovers_total") == 100
    assert fleet.decoder.metric("vllm:kvstore_failed_handovers_total") == 0


def test_a_slow_save_is_waited_for_and_gives_the_same_text(fleet):
    fleet.delay_saves(TIMEOUT_S / 2)
    prompt = new_prompt(1921)
    waited = fleet.decoder.metric("vllm:kvstore_handover_seconds_total")
    before = computed_tokens(fleet.decoder)
    answer = complete(fleet.router, prompt, 16)
    assert computed_tokens(fleet.decoder) == before + 1
    assert fleet.decoder.metric("vllm:kvstore_handover_seconds_total") > waited + TIMEOUT_S / 4
    # The prefiller computed these blocks itself, and still has them.
    assert answer.tokens == complete(fleet.prefiller, prompt, 16).tokens


def test_a_prefiller_loads_the_decoders_part_of_an_earlier_turn(fleet):
    fleet.delay_saves(0)
    prompt = new_prompt(BLOCK_TOKENS + 1)
    turn = prompt + complete(fleet.router, prompt, BLOCK_TOKENS + 8).tokens + new_prompt(10)
    fleet.decoder.forget()  # which also waits for its saves
    before = computed_tokens(fleet.prefiller)
    complete(fleet.router, turn)
    assert computed_tokens(fleet.prefiller) == before + len(turn) - 2 * BLOCK_TOKENS


def test_a_killed_prefiller_costs_at_most_the_timeout(fleet):
    fleet.delay_saves(600)
    prompt = new_prompt(2 * BLOCK_TOKENS + 1)
    prefill = complete(fleet.prefiller, prompt, 1, kv_transfer_params={"do_remote_decode": True})
    fleet.prefiller.kill()
    queued = fleet.decoder.metric("vllm:request_queue_time_seconds_sum")
    answer = complete(fleet.decoder, prompt, 1, kv_transfer_params=prefill.parameters)
    assert answer.tokens == prefill.tokens
    eventually(lambda: fleet.decoder.metric("vllm:kvstore_failed_handovers_total") == 1)
    waited = fleet.decoder.metric("vllm:request_queue_time_seconds_sum") - queued
    assert TIMEOUT_S / 2 < waited < TIMEOUT_S
