"""CUDA tensors to and from a node on this host, beside a plain pinned copy. See docs/gpu.md.

`python -m benchmarks.gpu` needs torch with CUDA. `--device cpu` only checks that it runs.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch

from benchmarks.report import print_table, verdict
from kvstore import Keys, Namespace
from kvstore.units import parse_size, show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

TARGET = 0.8  # of the plain copy's rate, for get_into
TURNS = 7  # the store and the plain copy take turns, and each side's median counts
LAYERS, TOKEN_BYTES = 32, 128 << 10  # Llama 3.1 8B in bfloat16


def whole(memory: Any, count: int) -> Any:
    return memory.view(count, -1)


def paged(memory: Any, count: int) -> Any:
    """As an engine has them: a view for each block and layer, the blocks in no order."""
    layers = memory.view(LAYERS, count, -1).unbind()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    return [[layer[block] for layer in layers] for block in order]


def seconds(work: Callable[[], object], device: Any) -> float:
    finish = torch.get_device_module(device).synchronize
    finish()
    started = perf_counter()
    work()
    finish()
    return perf_counter() - started


def move_all(move: Callable[[Keys, Any], Any], keys: Keys, blocks: Any) -> None:
    if not move(keys, blocks).all():
        raise RuntimeError("some blocks were not moved, so the timing means nothing")


def measure(store: Client, source: Any, form: Any, block_tokens: int) -> list[float]:
    """Bytes a second of: get_into, a copy to the device, put, a copy from the device."""
    count = len(source) // (block_tokens * TOKEN_BYTES)
    keys = Namespace("benchmark", "uint8", 1).keys(range(count))
    target, pinned = torch.empty_like(source), torch.zeros(len(source), dtype=torch.uint8)
    if source.is_cuda:
        pinned = pinned.pin_memory()
    put = partial(move_all, store.put, keys, form(source, count))
    get = partial(move_all, store.get_into, keys, form(target, count))
    turns = []
    for _ in range(1 + TURNS):  # the first makes the stages
        store.delete(keys)
        down = seconds(partial(pinned.copy_, source, non_blocking=True), source.device)
        stored = seconds(put, source.device)
        up = seconds(partial(target.copy_, pinned, non_blocking=True), source.device)
        target.zero_()
        turns.append((seconds(get, source.device), up, stored, down))
        if not torch.equal(target, source):
            raise RuntimeError("the bytes that came back differ")
    store.delete(keys)
    return [len(source) / statistics.median(times) for times in zip(*turns[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=parse_size, default="2GiB", help="a multiple of 32MiB")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if options.size % (256 * TOKEN_BYTES):
        parser.error("--size must be a multiple of 32MiB")

    source = torch.randint(256, (options.size,), dtype=torch.uint8, device=options.device)
    rows = []
    with (
        LocalNode("--ram", str(4 * options.size)) as node,
        Client(node.address, timeout=60) as store,
    ):
        for form, block_tokens in (whole, 256), (paged, 256), (paged, 16):
            get, up, put, down = measure(store, source, form, block_tokens)
            rows.append(
                [
                    f"{form.__name__}, {show_size(block_tokens * TOKEN_BYTES)}",
                    *(f"{rate / 1e9:.1f}" for rate in (up, get)),
                    f"{get / up:.2f}",
                    verdict(get / up >= TARGET) if source.is_cuda else "not a GPU",
                    f"{put / down:.2f}",
                ]
            )
    print(torch.cuda.get_device_name(source.device) if source.is_cuda else "No GPU", "\n")
    header = (
        "blocks",
        "pinned copy GB/s",
        "get_into GB/s",
        "ratio",
        f"at least {TARGET}",
        "put ratio",
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
