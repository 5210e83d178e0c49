"""Times each adapter's own save and load, with no model computing, beside the plain client.

Every path holds a prompt's cache in its engine's layout, with the shapes of Llama-3.1-8B or of
SmolLM2-135M. See docs/adapters.md.
"""

import contextlib
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
import xxhash

from benchmarks import adapter_paths as paths
from benchmarks.adapter_paths import Cache, Shape
from benchmarks.report import print_table
from kvstore.units import show_size
from kvstore_cli.erasure import erase
from kvstore_client import Client
from kvstore_client.local import LocalNode
from tests.engines.programs import valkey

ROUNDS = 5  # after one to warm up
LLAMA = Shape("Llama-3.1-8B", layers=32, heads=8, width=128)
LLAMA_RANK = Shape("one of its 8 ranks", layers=32, heads=1, width=128)
SMOL = Shape("SmolLM2-135M", layers=30, heads=3, width=64)
PROMPTS = [(LLAMA, 512), (LLAMA_RANK, 4096), (SMOL, 256)]

Make = Callable[[Shape, int], Cache]


def main(only: list[str]) -> None:
    torch.set_num_threads(1)  # its spinning threads would take the cores from the node
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        node = stack.enter_context(LocalNode("--ram", "512MiB"))
        client = stack.enter_context(Client(node.address, timeout=60))
        valkey_port = stack.enter_context(valkey(folder / "valkey.log"))
        adapters: dict[str, tuple[Make, Make | None]] = {
            "vLLM, layers first": (lambda *p: paths.Vllm(*p, client, "LBHNC"), None),
            "vLLM, blocks first": (lambda *p: paths.Vllm(*p, client, "BLHNC"), None),
            "Transformers": (lambda *p: paths.Transformers(*p, client), None),
            "LMCache": (
                lambda *p: paths.LMCache(*p, target=node.address),
                lambda *p: paths.LMCache(*p, valkey_port=valkey_port),
            ),
            **{
                f"SGLang, {layout}": (
                    lambda *p, layout=layout: paths.SGLang(*p, layout, folder, node.address),
                    lambda *p, layout=layout: paths.SGLang(*p, layout, folder),
                )
                for layout in ("layer_first", "page_first")
            },
        }
        rows = [
            row(name, ours, stock, node.address, client, shape, tokens)
            for name, (ours, stock) in adapters.items()
            for shape, tokens in PROMPTS
            if not only or name.split(",")[0].lower() in only
        ]
    header = "GB/s, load / save", "cache", "blocks", "adapter", "`Client`", "stock back end"
    print_table(header, rows)


def row(
    name: str,
    ours: Make,
    stock: Make | None,
    target: str,
    client: Client,
    shape: Shape,
    tokens: int,
) -> list[str]:
    cache = ours(shape, tokens)
    caches = [cache, paths.Plain(shape, tokens, cache.block_tokens, client)]
    caches += [stock(shape, tokens)] if stock else []
    count_bytes = tokens * shape.token_bytes
    cells = [
        " / ".join(
            f"{count_bytes / median(taken[call][1:]) / 1e9:.1f}" for call in ("load", "save")
        )
        for taken in take_turns(caches, target)
    ]
    blocks = f"{tokens // cache.block_tokens} x {show_size(cache.block_tokens * shape.token_bytes)}"
    return [name, shape.name, blocks, *cells, *[""] * (not stock)]


def take_turns(
    caches: Sequence[Cache], target: str, rounds: int = ROUNDS
) -> list[dict[str, list[float]]]:
    """Each round has new keys. Its bytes are wiped and compared outside the timing."""
    seconds: list[dict[str, list[float]]] = [defaultdict(list) for _ in caches]
    noise = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)
    for cache in caches:
        for array in cache.memory():
            array[:] = np.resize(noise := np.roll(noise, 1), len(array))
    for _ in range(1 + rounds):
        for cache, taken in zip(caches, seconds, strict=True):
            expected = digests(cache)
            cache.next_prompt()
            taken["save"].append(timed(cache.save))
            cache.wipe()
            taken["load"].append(timed(cache.load))
            assert digests(cache) == expected, f"{type(cache).__name__} loaded wrong bytes"
            cache.delete()
            erase(target, everything=True)
    for cache in caches:
        cache.close()
    return seconds


def digests(cache: Cache) -> list[int]:
    return list(map(xxhash.xxh3_64_intdigest, cache.memory()))


def timed(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


if __name__ == "__main__":
    main(sys.argv[1:])
