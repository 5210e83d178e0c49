"""Prefix hit rates through real nodes, over those of an ideal LRU with the same room.

`python -m benchmarks.hit_rate [TRAFFIC...]`, where each is a trace file, or shapes from
benchmarks/traffic.py. docs/eviction.md has the method.
"""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import print_table
from benchmarks.traffic import SHAPES, generate
from kvstore import Keys, Namespace
from kvstore.arrays import Array, Mask
from kvstore_cli.simulator.simulation import ideal_lru, keys_of, simulate, whole_under_lru
from kvstore_cli.traffic.engine import PromptOutcome, StandInEngine
from kvstore_cli.traffic.trace import read_trace
from kvstore_client.local import LocalNode
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru

SHIFTS = "agents+documents", "documents+turns", "turns+agents", "documents+recent"
POLICIES = {"lru": Lru, "adaptive": Adaptive}
LEAST_RAM_BYTES = 4 << 20
LATER = 3  # requests, after which a prompt should still be whole, if it is under LRU


@dataclass
class Setup:
    policy: str
    nodes: int
    shards: int
    flash: bool
    put_blocks: int

    def run(self, prompts: list[Keys], blocks: int) -> tuple[Array, Mask]:
        """Each prompt's hits, and whether it was whole a little later."""
        each = blocks // self.nodes
        ram_blocks = each // 10 if self.flash else each
        block_bytes = -(-LEAST_RAM_BYTES * self.shards // ram_blocks // 4096) * 4096
        with contextlib.ExitStack() as stack:
            addresses = []
            for _ in range(self.nodes):
                flags = [f"--ram={ram_blocks * block_bytes}", f"--eviction={self.policy}"]
                flags.append(f"--shards={self.shards}")
                for _ in range(self.shards if self.flash else 0):
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    flags.append(f"--drive={folder}:{each * block_bytes // self.shards}")
                addresses.append(
                    stack.enter_context(LocalNode(*flags, "--log-level=error")).address
                )
            engine = StandInEngine(",".join(addresses), block_bytes)
            client, hits, whole = stack.enter_context(engine.client), [], []
            for number, keys in enumerate(prompts):
                hits.append(self._serve(engine, keys))
                if number >= LATER:
                    whole.append(client.contains(prompts[number - LATER]).all())
        return np.array(hits), np.array(whole, bool)

    def _serve(self, engine: StandInEngine, keys: Keys) -> int:
        engine.read(keys, outcome := PromptOutcome(len(keys)))
        for start in range(outcome.hits, len(keys), self.put_blocks):
            engine.write(keys[start : start + self.put_blocks], outcome)
        assert not outcome.wrong
        return outcome.hits


def named_keys_of(requests: list[Array]) -> list[Keys]:
    space = Namespace("kvstore-simulation", "uint8", 1)
    return [space.named(map(str, request.tolist())) for request in requests]


def main(
    traffic: Annotated[list[str] | None, typer.Argument()] = None,
    percents: str = "1,2,5,10,20",
    policy: str = "adaptive",
    nodes: Annotated[int, typer.Option(help="They share the room.")] = 1,
    shards: Annotated[int, typer.Option(help="Of each node.")] = 1,
    flash: Annotated[bool, typer.Option(help="A drive has the room, and RAM a tenth.")] = False,
    named: Annotated[bool, typer.Option(help="Use keys that name no parent.")] = False,
    put_blocks: Annotated[int, typer.Option(help="The most blocks in one put.")] = 16,
    simulated: Annotated[bool, typer.Option(help="Simulate one node on RAM.")] = False,
    seed: int = 0,
) -> None:
    setup = Setup(policy, nodes, shards, flash, put_blocks)
    for name in traffic or [*SHAPES, *SHIFTS]:
        if Path(name).is_file():
            requests = [request.blocks for request in read_trace(Path(name)).requests]
        else:
            requests = generate(name, seed=seed)
        prompts = named_keys_of(requests) if named else keys_of(requests)
        distinct, half = len(np.unique(np.concatenate(requests))), len(requests) // 2
        asked = sum(map(len, requests))
        rows = []
        for percent in percents.split(","):
            blocks = int(distinct * float(percent) / 100)
            lru = ideal_lru(requests, blocks)
            if simulated:
                hits, lost = simulate(POLICIES[policy], prompts, blocks).hits, "-"
            else:
                hits, whole = setup.run(prompts, blocks)
                lost = str(np.count_nonzero(whole_under_lru(requests, blocks, LATER) & ~whole))
            parts = slice(None), slice(half), slice(half, None)
            rates = (f"{each.sum() / asked:.3f}" for each in (lru, hits))
            gains = (f"{hits[part].sum() / max(lru[part].sum(), 1):.3f}" for part in parts)
            rows.append([f"{percent}%", *rates, *gains, lost])
        headers = "ideal LRU", policy, "over LRU", "first half", "second half", "lost too soon"
        print_table([Path(name).name, *headers], rows)


if __name__ == "__main__":
    typer.run(main)
