"""One prompt's blocks between a node and a paged cache, in turns with a plain pinned copy."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

from benchmarks.gpu.workload import Workload
from kvstore import Namespace
from kvstore_client import Client, Paged
from kvstore_client.local import LocalNode

TURNS = 7
BLOCK_TOKENS = 16  # vLLM's default on a GPU


class Copies(NamedTuple):
    device_name: str
    same_bytes: bool
    # The median rates, in bytes a second.
    get_into: float
    plain_to_device: float
    put: float
    plain_from_device: float


def measure(workload: Workload) -> Copies:
    device, count = torch.device(workload.device), workload.prompt_tokens // BLOCK_TOKENS
    on_gpu = device.type == "cuda"
    keys = Namespace("benchmark", "uint8", 1).keys(range(count))
    layers = _default_cache(workload, pages=2 * count)
    # An engine's free pages are in no order.
    order = torch.randperm(2 * count, generator=torch.Generator().manual_seed(0))
    source, target = order[:count].tolist(), order[count:].tolist()
    cache = Paged(layers, range(2 * count))
    flat = torch.zeros(workload.prompt_bytes, dtype=torch.uint8, device=device)
    pinned = torch.zeros(workload.prompt_bytes, dtype=torch.uint8, pin_memory=on_gpu)
    timed = partial(_seconds, device=device)

    turns, same_bytes = [], True
    with (
        LocalNode("--ram", str(workload.room_bytes)) as node,
        Client(node.address, timeout=60) as store,
    ):
        for _ in range(1 + TURNS):  # the first makes the client's buffers
            store.delete(keys)
            for layer in layers:
                layer.normal_()
            plain_from_device = timed(partial(pinned.copy_, flat, non_blocking=True))
            put = timed(lambda: store.put(keys, cache[source]))
            plain_to_device = timed(partial(flat.copy_, pinned, non_blocking=True))
            get_into = timed(lambda: store.get_into(keys, cache[target]))
            turns.append((get_into, plain_to_device, put, plain_from_device))
            same_bytes &= all(torch.equal(layer[source], layer[target]) for layer in layers)
    rates = (workload.prompt_bytes / median(times) for times in zip(*turns[1:], strict=True))
    return Copies(torch.cuda.get_device_name(device) if on_gpu else "the CPU", same_bytes, *rates)


def _default_cache(workload: Workload, pages: int) -> list[torch.Tensor]:
    """As vLLM 0.36 lays it out: each layer has a storage of its own, and a page is in one piece."""
    cache, dtype = workload.cache, getattr(torch, workload.dtype)
    shapes = [
        (pages, BLOCK_TOKENS, layer.heads, int(layer.head_bytes) // dtype.itemsize)
        for layer, count in cache.layers.items()
        for _ in range(count)
    ]
    return [torch.empty(shape, dtype=dtype, device=workload.device) for shape in shapes]


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    finish = torch.get_device_module(device).synchronize
    finish()
    started = perf_counter()
    work()
    finish()
    return perf_counter() - started
