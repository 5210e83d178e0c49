"""Prefix hit rates through real nodes: the default policy beside LRU, in the same bytes.

`python -m benchmarks.hit_rate [TRAFFIC...]`, where each is a trace file, or shapes from
benchmarks/traffic.py. docs/eviction.md has the method.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import print_table
from benchmarks.traffic import SHAPES, generate
from kvstore.arrays import Array
from kvstore_cli.simulator.simulation import keys_of, simulate
from kvstore_cli.traffic.engine import StandInEngine
from kvstore_cli.traffic.trace import read_trace
from kvstore_client.local import LocalNode
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru

SHIFTS = "agents+documents", "documents+turns", "turns+agents", "documents+recent"
POLICIES = {"lru": Lru, "adaptive": Adaptive}
LEAST_RAM_BYTES = 4 << 20


def through_a_node(policy: str, requests: list[Array], blocks: int, flash: bool) -> Array:
    """With `flash`, a drive has the capacity, and RAM a tenth of that."""
    block_bytes = -(-LEAST_RAM_BYTES * (10 if flash else 1) // blocks // 512) * 512
    size = blocks * block_bytes
    with tempfile.TemporaryDirectory() as folder:
        tiers = [f"--ram={size // 10}", f"--drive={folder}:{size}"] if flash else [f"--ram={size}"]
        with LocalNode(*tiers, f"--eviction={policy}", "--log-level=warning") as node:
            engine = StandInEngine(node.address, block_bytes)
            with engine.client:
                outcomes = [engine.serve(keys) for keys in keys_of(requests)]
    assert not any(outcome.wrong for outcome in outcomes)
    return np.array([outcome.hits for outcome in outcomes])


def main(
    traffic: Annotated[list[str] | None, typer.Argument()] = None,
    percents: str = "1,2,5,10,20,50",
    flash: bool = False,
    simulated: bool = False,
    seed: int = 0,
) -> None:
    for name in traffic or [*SHAPES, *SHIFTS]:
        if Path(name).is_file():
            requests = [request.blocks for request in read_trace(Path(name)).requests]
        else:
            requests = generate(name, seed=seed)
        distinct, half = len(np.unique(np.concatenate(requests))), len(requests) // 2
        asked = sum(map(len, requests))
        rows = []
        for percent in percents.split(","):
            blocks = int(distinct * float(percent) / 100)
            lru, default = (
                simulate(POLICIES[policy], keys_of(requests), blocks).hits
                if simulated
                else through_a_node(policy, requests, blocks, flash)
                for policy in POLICIES
            )
            parts = slice(None), slice(half), slice(half, None)
            rates = (f"{hits.sum() / asked:.3f}" for hits in (lru, default))
            gains = (f"{default[part].sum() / max(lru[part].sum(), 1):.3f}" for part in parts)
            rows.append([f"{percent}%", *rates, *gains])
        title = Path(name).name
        print_table([title, "LRU", "default", "over LRU", "first half", "second half"], rows)


if __name__ == "__main__":
    typer.run(main)
