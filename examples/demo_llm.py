"""One process reads a long prompt. Another, started afterwards, answers from its prefill.

Run it with `make demo-llm`. It downloads a model of 270 MB, and starts a throwaway cluster of
three nodes with tokens and TLS. `--target` uses a store of yours instead.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.engines.transformers import StoredModel, Usage
from kvstore_client.local import LocalNode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"max_new_tokens": 16, "do_sample": False}
GOODS = ("lanterns", "apples", "blankets", "clocks", "violins", "maps", "kettles", "ropes")


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    first_token_s: float
    usage: Usage


class Stopwatch(transformers.generation.BaseStreamer):
    """`generate` gives a streamer the prompt, and then each new token."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.times_s: list[float] = []

    def put(self, _: Any) -> None:
        self.times_s.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass


def load(name: str) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    # Many processors are slow at bfloat16.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(name), model


def question(tokenizer: Any, crates: int) -> Any:
    choose = random.Random(0)
    records = [
        f"Crate {number} holds {choose.randint(2, 90)} {choose.choice(GOODS)}."
        for number in range(1, crates + 1)
    ]
    text = "\n".join([*records, f"\nWhat does crate {crates} hold?"])
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def answer(address: str, name: str, crates: int) -> Answer:
    tokenizer, model = load(name)
    inputs = question(tokenizer, crates)
    # On the nodes' own host the default is shared memory. Between hosts it is this lane, with TLS.
    with Client(address, lane="tcp", timeout=10) as store:
        stored = StoredModel(model, store)
        stored.generate(**question(tokenizer, 1), save=False, max_new_tokens=1)  # to warm up
        stopwatch = Stopwatch()
        output = stored.generate(**inputs, streamer=stopwatch, **GREEDY)
    length = inputs["input_ids"].shape[1]
    text = tokenizer.decode(output[0, length:], skip_special_tokens=True)
    return Answer(text, length, stopwatch.times_s[1], stored.last)


def in_a_new_process(address: str, name: str, crates: int) -> Answer:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(answer, address, name, crates).result()


@contextlib.contextmanager
def secure_cluster(ram: str) -> Iterator[str]:
    """Gives the target of three nodes. Meanwhile the environment has their token and CA."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        kvstore = Path(sys.executable).with_name("kvstore")
        subprocess.run([kvstore, "secrets", folder], check=True, stdout=subprocess.DEVNULL)
        flags = f"--ram={ram}", f"--tenants={folder}/tenants.toml"
        flags += f"--tls-cert={folder}/node.pem", f"--tls-key={folder}/node.key"
        nodes = [stack.enter_context(LocalNode(*flags)) for _ in range(3)]
        stack.enter_context(mock.patch.dict(os.environ))
        os.environ.pop("KVSTORE_TOKEN", None)
        os.environ.update(
            KVSTORE_CA=f"{folder}/ca.pem", KVSTORE_TOKEN_FILE=f"{folder}/default.token"
        )
        yield ",".join(node.address for node in nodes)


def read_bytes(store: Client) -> int:
    return sum(node.get("read_bytes", 0) for node in store.stats().values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--crates", type=int, default=290, help="lines in the prompt")
    parser.add_argument("--ram", default="256MiB", help="each throwaway node's RAM")
    parser.add_argument("--target", help="a store to use in place of the throwaway cluster")
    options = parser.parse_args()

    answers = []
    with contextlib.ExitStack() as stack:
        target = options.target or stack.enter_context(secure_cluster(options.ram))
        store = stack.enter_context(Client(target))
        for label in "AB":
            print(f"Process {label} loads {options.model} ...", flush=True)
            read_before = read_bytes(store)
            answers.append(got := in_a_new_process(target, options.model, options.crates))
            print(
                f"  first token after {got.first_token_s:.2f} s; of {got.prompt_tokens} tokens,"
                f" {got.usage.restored_tokens} restored and {got.usage.saved_tokens} saved\n"
                f"  answer: {got.text!r}"
            )
        read = read_bytes(store) - read_before
    first, second = answers
    print(
        f"B read {show_size(read)} from the store, had its first token"
        f" {first.first_token_s / second.first_token_s:.1f} times sooner, and gave"
        f" {'the same' if first.text == second.text else 'another'} answer."
    )


if __name__ == "__main__":
    main()
