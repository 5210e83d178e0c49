"""Throughput and latency from RAM, beside Mooncake Store, Valkey and bare loops."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import bare, systems
from benchmarks.report import print_table, verdict
from kvstore.arrays import Array
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

SHAPES = [(32 << 20, 4), (2 << 20, 64), (64 << 10, 512), (512, 1024)]
ROUNDS = 7  # after one to warm up
_BATCH_BYTES = 128 << 20
_PEERS = "Mooncake", "Valkey"

_salts = map(str, itertools.count())


def main() -> None:
    source = np.random.default_rng(0).integers(0, 256, _BATCH_BYTES + 4096 * 256, np.uint8)
    out = np.ones(_BATCH_BYTES, np.uint8)
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(LocalNode())
        lanes = [
            systems.Kvstore(stack.enter_context(Client(node.address, lane=lane)), lane)
            for lane in ("tcp", "shm", "grpc")
        ]
        peers = [
            stack.enter_context(systems.mooncake(1 << 30, [source, out])),
            stack.enter_context(systems.valkey()),
        ]
        bare_tcp, bare_shm, bare_grpc = stack.enter_context(bare.bare_server())

        rates = {}
        for size, count in SHAPES:
            ceilings = [bare_grpc] if size > 1 << 20 else [bare_tcp, bare_shm] * (size > 512)
            rates[size] = _throughput([*peers, *lanes, *ceilings], size, count, source, out)
        times = _latency([*peers, *lanes], source, out)
    _report(rates, times)


def _throughput(
    everyone: list[Any], size: int, count: int, source: Array, out: Array
) -> dict[tuple[str, str], float]:
    """Median GB/s. Systems take turns; every batch has new keys and bytes, and is compared."""
    out = out[: size * count].reshape(count, size)
    batches = 16 if size * count < 1 << 20 else 2
    seconds = defaultdict(list)
    shifts = itertools.cycle(range(0, 4096 * 256, 4096))
    for round_, system in itertools.product(range(ROUNDS + 1), everyone):
        for _ in range(batches):
            blocks = source[next(shifts) :][: out.size].reshape(out.shape)
            keys = system.keys(next(_salts), count)
            start = perf_counter()
            system.put(keys, blocks)
            middle = perf_counter()
            found = system.get(keys, out)
            end = perf_counter()
            _compare(system, found, blocks)
            del found
            system.delete(keys)
            if round_:
                seconds[system.name, "put"].append(middle - start)
                seconds[system.name, "get"].append(end - middle)
    return {name: out.size / statistics.median(taken) / 1e9 for name, taken in seconds.items()}


def _latency(everyone: list[Any], source: Array, out: Array) -> dict[tuple[str, str], float]:
    """Median microseconds of one 512 B get, and of a 1,024-key match."""
    blocks, out = source[: 1024 * 512].reshape(1024, 512), out[:512].reshape(1, 512)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _, system in itertools.product(range(ROUNDS), everyone):
        keys = system.keys(next(_salts), len(blocks))
        system.put(keys, blocks)
        for n in range(len(blocks)):
            found = _timed(seconds[system.name, "get"], system.get_one, keys[n : n + 1], out)
            _compare(system, found, blocks[n : n + 1])
        for _ in range(100):
            assert _timed(seconds[system.name, "match"], system.match, keys) == len(blocks)
        system.delete(keys)
    return {name: statistics.median(taken) * 1e6 for name, taken in seconds.items()}


def _timed(seconds: list[float], call: Callable[..., Any], *args: Any) -> Any:
    start = perf_counter()
    result = call(*args)
    seconds.append(perf_counter() - start)
    return result


def _compare(system: Any, found: Any, blocks: Array) -> None:
    if isinstance(found, list):
        right = all(map(np.array_equal, (np.frombuffer(b, np.uint8) for b in found), blocks))
    else:
        right = np.array_equal(found.view(np.uint64), blocks.view(np.uint64))
    assert right, f"{system.name} returned wrong bytes"


def _report(
    rates: dict[int, dict[tuple[str, str], float]], times: dict[tuple[str, str], float]
) -> None:
    names = [*_PEERS, "tcp", "shm", "grpc", "bare tcp", "bare shm", "bare gRPC"]
    print_table(
        ["GB/s, get / put", *names],
        [
            [f"{show_size(size)} x {count}"]
            + [
                f"{rate[name, 'get']:.2f} / {rate[name, 'put']:.2f}"
                if (name, "get") in rate
                else ""
                for name in names
            ]
            for (size, count), rate in zip(SHAPES, rates.values(), strict=True)
        ],
    )
    print_table(
        ["µs", *names[:5]],
        [
            [title, *(f"{times[name, call]:.0f}" for name in names[:5])]
            for title, call in (("one 512 B get", "get"), ("1,024-key match", "match"))
        ],
    )

    rows = []
    targets = [("tcp", "get", 2), ("tcp", "put", 2), ("shm", "get", 6), ("shm", "put", 4)]
    for (lane, call, target), (size, rate) in itertools.product(targets, rates.items()):
        if lane == "shm" and size < 64 << 10:
            continue
        ratio = rate[lane, call] / max(rate[peer, call] for peer in _PEERS)
        wanted, measured, met = f"{target}x the better peer", f"{ratio:.1f}x", ratio >= target
        if ceiling := rate.get((f"bare {lane}", call)):
            wanted += ", or 0.85 of bare"
            measured += f"; {rate[lane, call] / ceiling:.2f} of bare"
            met |= rate[lane, call] >= 0.85 * ceiling
        rows.append([f"`{lane}` {call}, {show_size(size)}", wanted, measured, verdict(met)])
    for (size, rate), call in itertools.product(rates.items(), ("get", "put")):
        if ceiling := rate.get(("bare gRPC", call)):
            ratio = rate["grpc", call] / ceiling
            what = f"gRPC {call}, {show_size(size)}"
            rows.append([what, "0.7 of bare gRPC", f"{ratio:.2f}", verdict(ratio >= 0.7)])
    for lane in "tcp", "shm":
        ratio = times[lane, "get"] / times["Valkey", "get"]
        what = f"`{lane}`, one small get"
        rows.append([what, "1.2x Valkey's time", f"{ratio:.2f}x", verdict(ratio <= 1.2)])
        ratio = min(times[peer, "match"] for peer in _PEERS) / times[lane, "match"]
        what = f"`{lane}`, 1,024-key match"
        rows.append([what, "3x the better peer", f"{ratio:.1f}x", verdict(ratio >= 3)])
    print_table(["what", "target", "measured", "met"], rows)
    print("Mooncake ran over TCP. With RDMA it is far faster, which this run cannot show.\n")


if __name__ == "__main__":
    main()
