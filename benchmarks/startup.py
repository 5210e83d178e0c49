"""What is paid before the first block moves: hashing keys, importing, and starting up."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.batches import timed
from benchmarks.report import print_table
from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.local import LocalNode

_REPEATS = 5
_MODEL = """{"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32,
"num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}"""


def main() -> None:
    tokens = np.random.default_rng(0).integers(0, 128_000, 1_000_000)
    keys = Namespace("benchmark", "uint8", 1).keys([1])
    work: dict[str, Callable[[], object]] = {
        f"keys for a million tokens in {kind}, {size} a block": partial(
            Namespace("benchmark", "uint8", size).keys, given
        )
        for kind, given in (("an array", tokens), ("a list", tokens.tolist()))
        for size in (256, 16)
    }
    for module in "numpy", "kvstore", "kvstore_client":
        work[f"`python -c 'import {module}'`"] = partial(
            _run, sys.executable, "-c", f"import {module}"
        )
    work["a node's start, with 64 MiB"] = lambda: LocalNode("--ram=64MiB").kill()

    with LocalNode("--ram=64MiB") as node, tempfile.TemporaryDirectory() as folder:

        def first_call() -> None:
            with Client(node.address) as client:
                client.match(keys)

        work["a new client's first call"] = first_call
        Path(folder, "config.json").write_text(_MODEL)
        kvstore, target = Path(sys.executable).with_name("kvstore"), f"--target={node.address}"
        load = "--users=240", "--context=24000", "--interval=20", "--drive-bandwidth=14GB/s"
        for command, *arguments in (
            ["--help"],
            ["status", target],
            ["mode", target],
            ["clear", target, "--model=none"],
            ["plan", f"--model={folder}", *load],
        ):
            work[f"`kvstore {command}`"] = partial(_run, kvstore, command, *arguments)
        work["`kvstore secrets`"] = lambda: _run(kvstore, "secrets", tempfile.mkdtemp(dir=folder))
        print_table(["what", "ms"], [[what, _median_ms(call)] for what, call in work.items()])


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _median_ms(call: Callable[[], object]) -> str:
    seconds: list[float] = []
    for _ in range(_REPEATS):
        timed(seconds, call)
    return f"{statistics.median(seconds) * 1e3:.0f}"


if __name__ == "__main__":
    main()
