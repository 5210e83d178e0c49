"""What an inference engine does with the store for each prompt, and the figures that come of it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from kvstore import Keys
from kvstore.arrays import Bytes
from kvstore_cli.output import Report, percentiles, ratio
from kvstore_cli.store import client_problems, connect, live_stats, summed
from kvstore_cli.traffic.content import Content

T = TypeVar("T")

_WINDOW_BYTES = 256 << 20  # bounds the buffers: a long prompt of real blocks is many GiB


@dataclass
class PromptOutcome:
    """Of one prompt. The counts are of blocks."""

    blocks: int
    hits: int = 0  # the unbroken leading run that was read
    wrong: int = 0
    refused: int = 0
    times_s: dict[str, float] = field(default_factory=dict)  # by operation

    def timed(self, operation: str, call: Callable[..., T], *arguments: Any) -> T:
        start = perf_counter()
        result = call(*arguments)
        self.times_s[operation] = self.times_s.get(operation, 0) + perf_counter() - start
        return result


class StandInEngine:
    """Reads and checks the prefix that the store holds, then makes and stores the rest.

    Threads may share one.
    """

    def __init__(
        self, target: str, block_bytes: int, lane: str = "auto", replicas: int = 1
    ) -> None:
        self.client = connect(target, lane, replicas=replicas)
        self._content = Content(block_bytes)
        self.window_blocks = max(_WINDOW_BYTES // block_bytes, 1)
        self._thread = threading.local()
        live_stats(self.client)  # so that no prompt is charged for connecting

    def serve(self, keys: Keys) -> PromptOutcome:
        outcome = PromptOutcome(len(keys))
        self.read(keys, outcome)
        self.write(keys[outcome.hits :], outcome)
        return outcome

    def read(self, keys: Keys, outcome: PromptOutcome, skipped: int = 0) -> int:
        """Reads the stored prefix but its first `skipped` blocks. Returns the match's length."""
        matched = outcome.timed("match", self.client.match, keys)
        for part in self._windows(keys[skipped:matched]):
            out = self._buffers()[: len(part)]
            out.fill(0)  # or the last prompt's copy of a shared block could pass for this one's
            hit = outcome.timed("get", self.client.get_into, part, out)
            outcome.wrong += self._content.count_wrong(part, out, hit)
            outcome.hits += int(hit.cumprod().sum())
            if not hit.all():
                break
        return matched

    def write(self, keys: Keys, outcome: PromptOutcome) -> None:
        for part in self._windows(keys):
            stored = outcome.timed("put", self.client.put, part, self._content.make(part))
            outcome.refused += int(np.count_nonzero(~stored))

    def problems(self) -> Counter[str]:
        return client_problems(self.client.stats())

    def _buffers(self) -> Bytes:
        if not hasattr(self._thread, "buffers"):
            self._thread.buffers = np.empty(
                (self.window_blocks, self._content.block_bytes), np.uint8
            )
        buffers: Bytes = self._thread.buffers
        return buffers

    def _windows(self, keys: Keys) -> Iterator[Keys]:
        step = self.window_blocks
        return (keys[start : start + step] for start in range(0, len(keys), step))


def summarize(outcomes: list[PromptOutcome], block_bytes: int) -> Report:
    blocks, hits = sum(o.blocks for o in outcomes), sum(o.hits for o in outcomes)
    refused = sum(o.refused for o in outcomes)
    operations = {}
    for name, count in ("match", 0), ("get", hits), ("put", blocks - hits - refused):
        times_s = [o.times_s[name] for o in outcomes if name in o.times_s]
        moved = count * block_bytes
        operations[name] = {
            "bytes": moved,
            "bytes_per_s": ratio(moved, sum(times_s)),
            **percentiles(times_s),
        }
    return {
        "requests": len(outcomes),
        "block_bytes": block_bytes,
        "blocks": blocks,
        "hit_blocks": hits,
        "prefix_hit_rate": ratio(hits, blocks),
        "wrong_blocks": sum(o.wrong for o in outcomes),
        "refused_blocks": refused,
        "operations": operations,
    }


def tier_hits(before: dict[str, Report], after: dict[str, Report], blocks: int) -> Report:
    """From the nodes' counters, so other clients' reads in between are included."""
    tiers = {}
    for tier in "ram", "flash":
        hits = max(summed(after, f"{tier}_hits") - summed(before, f"{tier}_hits"), 0)
        tiers[tier] = {"hit_blocks": hits, "hit_rate": ratio(hits, blocks)}
    return tiers
