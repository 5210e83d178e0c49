"""Batches of odd shapes, and stores that are full or large, beside Mooncake Store and Valkey."""

import contextlib

import numpy as np

from benchmarks import systems
from benchmarks.batches import SOURCE, Rates, Shape, both, rows, salts, throughput
from benchmarks.report import print_table
from benchmarks.systems import PEERS
from kvstore_client import Client
from kvstore_client.local import LocalNode

LANES = "tcp", "shm"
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
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(LocalNode())
        peers = stack.enter_context(systems.peers())
        clients = [stack.enter_context(Client(node.address, lane=n, timeout=60)) for n in LANES]
        everyone = [*peers, *map(systems.Kvstore, clients, LANES)]
        table = {shape.name: throughput(everyone, shape) for shape in SHAPES}
        table[_MANY.name] = throughput(everyone, _MANY, rounds=1)

        # Mooncake is left out from here: it takes minutes to fill, and refuses puts when full.
        everyone = everyone[1:]
        for held, more in (_USUAL_BLOCKS, _USUAL_BLOCKS), (10 * _USUAL_BLOCKS, 9 * _USUAL_BLOCKS):
            _fill(everyone[:2], rows(100, 20_000), more)
            table[f"{_SMALL_BATCH.name}, {held:,} held"] = throughput(everyone, _SMALL_BATCH)
        _fill(everyone[:2], ODD, (3 << 30) // 23_040)
        table[f"{ODD.name}, evicting"] = throughput(everyone, ODD, delete=False)
    print_table(
        ["GB/s, get / put", *PEERS, *LANES, *(f"{lane} to the better peer" for lane in LANES)],
        [
            [name, *(both(rates, n) for n in (*PEERS, *LANES)), *(_gain(rates, n) for n in LANES)]
            for name, rates in table.items()
        ],
    )


def _fill(everyone: list[systems.System], shape: Shape, count: int) -> None:
    for system in everyone:
        for _ in range(count // shape.count):
            system.put(system.keys(next(salts), shape.count), shape.cut(SOURCE[: shape.bytes]))


def _gain(rates: Rates, lane: str) -> str:
    return " / ".join(
        f"{rates[lane, call] / max(rates.get((peer, call), 0) for peer in PEERS):.1f}x"
        for call in ("get", "put")
    )


if __name__ == "__main__":
    main()
