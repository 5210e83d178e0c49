"""Batches of odd shapes, and stores that are full or large, beside Mooncake Store and Valkey."""

import numpy as np

from benchmarks import setups
from benchmarks.batches import SOURCE, Rates, Shape, rows, salts, throughput
from benchmarks.setups import print_comparison
from benchmarks.systems import System

_MIXED = (2 ** np.random.default_rng(0).uniform(8, 21, 256)).astype(int)
_PAGE, _SEGMENTS, _PAGED_BLOCKS = 8192, 64, 64

ODD = rows(23_040, 1024, "23,040 B x 1,024")
SHAPES = [
    ODD,
    rows((1 << 20) + 1, 64, "1 MiB + 1 x 64"),
    Shape("256 B to 2 MiB x 256", 256, _MIXED.sum(), lambda f: np.split(f, _MIXED.cumsum()[:-1])),
    Shape("512 separate 64 KiB", 512, 32 << 20, lambda f: list(f.reshape(512, -1)[::-1])),
    # As in a paged engine: a block has a page in each layer's tensor.
    Shape(
        "64 segments of 8 KiB x 64",
        _PAGED_BLOCKS,
        _PAGE * _SEGMENTS * _PAGED_BLOCKS,
        lambda flat: list(map(list, flat.reshape(_SEGMENTS, -1, _PAGE).swapaxes(0, 1))),
    ),
    rows(23_040, 1, "one key, 23,040 B"),
    rows((1 << 20) + 1, 1, "one key, 1 MiB + 1"),
]
_MANY = rows(300, 100_000)
_SMALL_BATCH = rows(300, 1024)
_USUAL_BLOCKS = 200_000


def main() -> None:
    with setups.across_hosts() as far:
        del far["grpc"]
        table = _shapes(list(far.values()))
        # Mooncake is left out from here: it takes minutes to fill, and refuses puts when full.
        table |= _full_stores([far["tcp"], far["Valkey"]])
    with_tls = {name: rates for name, rates in table.items() if ("TLS", "get") in rates}
    print_comparison("with TLS", with_tls, ["TLS"], ["Valkey TLS", "Mooncake"])
    print_comparison("unencrypted", table, ["tcp"], ["Valkey", "Mooncake"])
    with setups.one_host() as near:
        table = _shapes(list(near.values()))
    print_comparison("on one host", table, ["shm", "in place"], ["Mooncake"])


def _shapes(everyone: list[System]) -> dict[str, Rates]:
    table = {shape.name: throughput(everyone, shape) for shape in SHAPES}
    return table | {_MANY.name: throughput(everyone, _MANY, rounds=1)}


def _full_stores(everyone: list[System]) -> dict[str, Rates]:
    table = {}
    for held, more in (_USUAL_BLOCKS, _USUAL_BLOCKS), (10 * _USUAL_BLOCKS, 9 * _USUAL_BLOCKS):
        _fill(everyone, rows(100, 20_000), more)
        table[f"{_SMALL_BATCH.name}, {held:,} held"] = throughput(everyone, _SMALL_BATCH)
    _fill(everyone, ODD, (3 << 30) // 23_040)
    return table | {f"{ODD.name}, evicting": throughput(everyone, ODD, delete=False)}


def _fill(everyone: list[System], shape: Shape, count: int) -> None:
    for system in everyone:
        for _ in range(count // shape.count):
            system.put(system.keys(next(salts), shape.count), shape.cut(SOURCE[: shape.bytes]))


if __name__ == "__main__":
    main()
