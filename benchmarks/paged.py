"""What a paged cache costs beside one contiguous array. It needs torch. See docs/gpu.md.

`python -m benchmarks.paged` prints both tables; name `overhead` or `rates` for one.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter, process_time
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.report import print_table, verdict
from kvstore import Keys, Namespace, moves, views
from kvstore_client import Client, Paged
from kvstore_client.buffers import channel, staging, transfer
from kvstore_client.engines import common
from kvstore_client.local import LocalNode
from kvstore_client.node import remote

TURNS = 7  # after one to warm up; the median counts
MOST_OVERHEAD_S = 0.05

# vLLM's orders in memory of layers, blocks, heads, tokens and a token's content.
LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
SHRINK = 512
_SIZES_TO_SHRINK = [
    (common, "CALL_BYTES"),
    (remote, "_LEAST_STREAM_BYTES"),
    (channel, "STAGE_BYTES"),
    (staging, "HOST_STAGE_BYTES"),
    (staging, "IN_PLACE_BYTES"),
    (moves, "PIECE_BYTES"),
    (transfer, "PIECE_BYTES"),
    (views, "_UNLOCKED_COPY_BYTES"),
]
# Blocks, layers and the KiB of a page. The first is the one with a target.
RATE_SHAPES = [
    (200, 80, 8),
    (2000, 80, 8),
    (1, 80, 8),
    (1600, 80, 1),
    (64, 64, 32),
    (32, 64, 64),
    (16, 64, 128),
    (16, 4, 2048),
]


def noise(*shape: int) -> Any:
    return torch.from_numpy(np.random.default_rng(shape).integers(0, 256, shape, np.uint8))


def vllm_layers(layout: str) -> list[Any]:
    """2,048 blocks of 80 layers of 8 KiB, shrunk. A page's axes are in memory order."""
    lengths = {"L": 80, "B": 2048, "H": 2, "N": 1, "C": 4096 // SHRINK}
    order = [layout.index(axis) for axis in "LB" + layout.replace("L", "").replace("B", "")]
    layers = noise(*map(lengths.get, layout)).permute(order)
    return [layer.clone() if layout.startswith("LB") else layer for layer in layers]


def deepseek_layers() -> list[Any]:
    """512 blocks of 64 tokens, shrunk. Each of 61 layers has an indexer's cache and an MLA one."""
    return [noise(512, 64 * size // SHRINK) for _ in range(61) for size in (132, 1152)]


@contextlib.contextmanager
def shrunk() -> Iterator[None]:
    """So that shrunk blocks take the calls, runs and pieces that full ones would."""
    with contextlib.ExitStack() as stack:
        for module, name in _SIZES_TO_SHRINK:
            stack.enter_context(patch.object(module, name, getattr(module, name) // SHRINK))
        # With no bytes to move, several threads would only fight over the GIL.
        stack.enter_context(patch.object(remote, "STREAMS", 1))
        yield


def shuffled(count: int) -> Any:
    return np.random.default_rng(0).permutation(count)


def keys_for(count: int) -> Keys:
    return Namespace("benchmark", "uint8", 1).keys(range(count))


def timed(clock: Callable[[], float], move: Any, keys: Keys, blocks: Any, size: int) -> float:
    began = clock()
    moved = common.in_calls(move, keys, blocks, size)
    taken = clock() - began
    if not moved.all():
        raise RuntimeError("some blocks were not moved, so the timing means nothing")
    return taken


def round_trips(
    store: Client, clock: Callable[[], float], memory: list[Any], *forms: Any
) -> list[tuple[float, float]]:
    """The median time of a get and of a put for each form. They take turns."""
    keys, expected = keys_for(len(forms[0])), [tensor.clone() for tensor in memory]
    time = partial(timed, clock, keys=keys, size=sum(t.nbytes for t in memory) // len(keys))
    turns: list[list[tuple[float, float]]] = [[] for _ in forms]
    for _ in range(1 + TURNS):
        for blocks, taken in zip(forms, turns, strict=True):
            put_s = time(store.put, blocks=blocks)
            for tensor in memory:
                tensor.zero_()
            taken.append((time(store.get_into, blocks=blocks), put_s))
            if not all(np.array_equal(a, b) for a, b in zip(memory, expected, strict=True)):
                raise RuntimeError("the bytes that came back differ")
            store.delete(keys)
    return [(median(g for g, _ in each[1:]), median(p for _, p in each[1:])) for each in turns]


def overhead(address: str) -> None:
    """The client's CPU time for a 32k-token prompt, with pages so small that bytes cost little.

    The device's path runs on CPU tensors, so it includes their copies, and no kernel launches.
    It takes more runs than at full size, since the index in each stage does not shrink.
    """
    caches = {layout: partial(vllm_layers, layout) for layout in LAYOUTS}
    caches |= {"DeepSeek-V3.2": deepseek_layers}
    rows = []
    with Client(address, timeout=60) as store, shrunk():
        for name, make in caches.items():
            layers, seconds = make(), []
            blocks = Paged(layers, shuffled(len(layers[0])))
            for on_device in True, False:
                with patch.object(staging, "needs_staging", lambda _, answer=on_device: answer):
                    seconds += round_trips(store, process_time, layers, blocks)
            cells = [f"{get * 1e3:.0f} / {put * 1e3:.0f}" for get, put in seconds]
            rows.append([name, *cells, verdict(max(get for get, _ in seconds) < MOST_OVERHEAD_S)])
    header = "ms of CPU, load / save", "device's path", "host's path", "loads under 50 ms"
    print_table(header, rows)


def rates(address: str) -> None:
    rows = []
    for count, layer_count, page_kib in RATE_SHAPES:
        memory = noise(layer_count, count, page_kib << 10)
        forms = Paged(memory, shuffled(count)), memory.view(count, -1)
        cells = []
        for lane in "shm", "tcp":
            with Client(address, lane=lane, timeout=60) as store:
                paged, plain = round_trips(store, perf_counter, [memory], *forms)
            for ours, ceiling in zip(paged, plain, strict=True):
                cells.append(f"{memory.nbytes / ours / 1e9:.1f} ({ceiling / ours:.2f})")
        rows.append([f"{count:,} x {layer_count} x {page_kib:,} KiB", *cells])
    print("GB/s, and in brackets the share of a contiguous array's rate\n")
    print_table(
        ("blocks x layers x page", "`shm` get", "`shm` put", "`tcp` get", "`tcp` put"), rows
    )


def main(only: list[str]) -> None:
    torch.set_num_threads(1)  # its spinning threads would take the cores from the node
    with LocalNode("--ram", "2GiB") as local:
        for name in only or ("overhead", "rates"):
            {"overhead": overhead, "rates": rates}[name](local.address)


if __name__ == "__main__":
    main(sys.argv[1:])
