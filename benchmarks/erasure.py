"""How long a clear takes, and how long it keeps other calls waiting. See docs/erasure.md."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.flash import GIB, MIB, PROMPT_BLOCKS, Node, new_keys, noise, probing, require
from benchmarks.report import print_table
from kvstore.names import tag
from kvstore.units import show_size
from kvstore_cli.erasure import erase

CUSTOMERS = 100


def clears(count: int, size: int, ram: int, drive: int) -> Iterator[list[str]]:
    """The customers' prompts take turns, so that each one's blocks lie all over the node."""
    keys, names = new_keys(count), [f"customer-{n}" for n in range(CUSTOMERS)]
    salts = np.array(list(map(tag, names)), np.uint32)
    keys.lineage["salt"] = salts[np.arange(count) // PROMPT_BLOCKS % CUSTOMERS]
    with (
        tempfile.TemporaryDirectory(prefix="kvstore-bench-") as folder,
        Node(Path(folder), ram, [drive] * bool(drive), f"--max-blocks={count}") as node,
    ):
        node.fill(keys, noise(min(4096, 16 * MIB // size), size))
        require(node.stat("blocks") == count)
        for what, chosen in ("1%", names[:1]), ("half", names[1::2]), ("the rest", names):
            pauses_s: list[float] = []
            with probing(node, pauses_s):
                report = erase(node.address, salts=chosen)
            require(report["erased"])
            yield [
                f"{count:,} of {show_size(size)}, {'on a drive' if drive else 'in RAM'}",
                what,
                f"{report['elapsed_s']:.1f}",
                f"{max(pauses_s) * 1e3:.0f}",
            ]
        require(node.stat("blocks") == 0)


if __name__ == "__main__":
    print_table(
        ["blocks held", "cleared", "seconds until erased", "longest pause, ms"],
        [
            *clears(16_384, 128 << 10, 256 * MIB, 3 * GIB),
            *clears(1_000_000, 64, 64 * MIB, 2 * GIB),
            *clears(10_000_000, 64, 64 * MIB, 2 * GIB),
            *clears(10_000_000, 64, 768 * MIB, 0),
        ],
    )
