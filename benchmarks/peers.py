"""Throughput and latency from RAM, beside Mooncake Store, Valkey and bare loops."""

import itertools
import statistics
from collections import defaultdict
from typing import Any

from benchmarks import bare, setups
from benchmarks.batches import OUT, ROUNDS, SOURCE, compare, rows, salts, throughput, timed
from benchmarks.report import print_table
from benchmarks.setups import print_comparison

LARGE = [rows(32 << 20, 4), rows(2 << 20, 64), rows(256 << 10, 256), rows(64 << 10, 512)]
TINY = rows(512, 1024)


def main() -> None:
    with setups.across_hosts() as far, bare.bare_server() as ceilings:
        table = {shape.name: throughput([*far.values(), *ceilings], shape) for shape in LARGE}
        table[TINY.name] = throughput(list(far.values()), TINY)
        times = _latency(list(far.values()))
    print_comparison("with TLS", table, ["TLS"], ["Valkey TLS", "Mooncake"])
    print_comparison("unencrypted", table, ["tcp"], ["Valkey", "Mooncake", "bare tcp"])
    print_comparison("gRPC", table, ["grpc"], ["bare gRPC"])
    print("Mooncake ran over TCP. With RDMA it is far faster, which this run cannot show.\n")

    with setups.one_host() as near:
        table = {shape.name: throughput(list(near.values()), shape) for shape in (*LARGE, TINY)}
        times |= _latency([near["shm"]])
    print_comparison("on one host", table, ["shm", "in place"], ["Mooncake"])

    names = [*far, "shm"]
    print_table(
        ["µs", *names],
        [
            [title, *(f"{times[name, call]:.0f}" for name in names)]
            for title, call in (("one 512 B get", "get"), ("1,024-key match", "match"))
        ],
    )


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


if __name__ == "__main__":
    main()
