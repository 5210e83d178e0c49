"""Throughput and latency from RAM, beside Mooncake Store, Valkey and bare loops."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from typing import Any

from benchmarks import bare, batches, systems
from benchmarks.batches import OUT, ROUNDS, SOURCE, both, compare, salts, throughput, timed
from benchmarks.report import print_table, verdict
from benchmarks.systems import PEERS
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

SHAPES = [(32 << 20, 4), (2 << 20, 64), (64 << 10, 512), (512, 1024)]


def main() -> None:
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(LocalNode())
        lanes = [
            systems.Kvstore(stack.enter_context(Client(node.address, lane=lane)), lane)
            for lane in ("tcp", "shm", "grpc")
        ]
        peers = stack.enter_context(systems.peers())
        bare_tcp, bare_shm, bare_grpc = stack.enter_context(bare.bare_server())

        rates = {}
        for size, count in SHAPES:
            ceilings = [bare_grpc] if size > 1 << 20 else [bare_tcp, bare_shm] * (size > 512)
            rates[size] = throughput([*peers, *lanes, *ceilings], batches.rows(size, count))
        times = _latency([*peers, *lanes])
    _report(rates, times)


def _latency(everyone: list[Any]) -> dict[tuple[str, str], float]:
    """Median microseconds of one 512 B get, and of a 1,024-key match."""
    blocks, out = SOURCE[: 1024 * 512].reshape(1024, 512), OUT[:512].reshape(1, 512)
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _, system in itertools.product(range(ROUNDS), everyone):
        keys = system.keys(next(salts), len(blocks))
        system.put(keys, blocks)
        for n in range(len(blocks)):
            found = timed(seconds[system.name, "get"], system.get_one, keys[n : n + 1], out)
            compare(system, found, blocks[n : n + 1])
        for _ in range(100):
            assert timed(seconds[system.name, "match"], system.match, keys) == len(blocks)
        system.delete(keys)
    return {name: statistics.median(taken) * 1e6 for name, taken in seconds.items()}


def _report(
    rates: dict[int, dict[tuple[str, str], float]], times: dict[tuple[str, str], float]
) -> None:
    names = [*PEERS, "tcp", "shm", "grpc", "bare tcp", "bare shm", "bare gRPC"]
    print_table(
        ["GB/s, get / put", *names],
        [
            [f"{show_size(size)} x {count}", *(both(rate, name) for name in names)]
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
        ratio = rate[lane, call] / max(rate[peer, call] for peer in PEERS)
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
        ratio = min(times[peer, "match"] for peer in PEERS) / times[lane, "match"]
        what = f"`{lane}`, 1,024-key match"
        rows.append([what, "3x the better peer", f"{ratio:.1f}x", verdict(ratio >= 3)])
    print_table(["what", "target", "measured", "met"], rows)
    print("Mooncake ran over TCP. With RDMA it is far faster, which this run cannot show.\n")


if __name__ == "__main__":
    main()
