"""Counts what this process's clients do. A call pays only for a few plain additions.

They need no lock: Python switches threads at calls and loops, and never inside `x.y += n`.
"""

import os
import sys
import threading
import time
from collections import Counter, defaultdict
from time import monotonic
from typing import Any

from kvstore import Keys
from kvstore.arrays import Array, total
from kvstore.latency import Latency

_PUBLISH_EVERY_S = 1.0
_MOST_MODELS = 256
OTHER_MODELS = -1


class Tally(Latency):
    """Of one method and model."""

    __slots__ = ("asked", "bytes", "hits")

    def __init__(self) -> None:
        super().__init__()
        self.asked = self.hits = self.bytes = 0


tallies: defaultdict[str, dict[int, Tally]] = defaultdict(dict)  # by method, then model's tag
problems: Counter[str] = Counter()
_publishing = threading.Lock()  # a fork waits for it, or would copy prometheus_client's locks held
_started = threading.Lock()


def count(method: str, keys: Keys, began: float, hits: int, count_bytes: int = 0) -> None:
    """A call counts for the model of its first key."""
    if asked := len(lineage := keys.lineage):
        model = lineage.item(0)[3]
        tally = tallies[method].get(model) or _new_tally(method, model)
        tally.add(monotonic() - began)
        tally.asked += asked
        tally.hits += hits
        tally.bytes += count_bytes


def count_moved(method: str, keys: Keys, began: float, moved: Array, sizes: Array) -> None:
    if len(moved) == 1:  # NumPy's sums would be a twentieth of a small call
        hits = moved.item()
        count(method, keys, began, hits, sizes.item() * hits)
    else:
        count(method, keys, began, moved.tobytes().count(1), total(sizes[moved]))


def count_found(keys: Keys, began: float, found: list[Any]) -> None:
    sizes = [len(block) for block in found if block is not None]
    count("get", keys, began, len(sizes), sum(sizes))


def note(kind: str, amount: int) -> None:
    problems[kind] += amount
    _start()


def _new_tally(method: str, model: int) -> Tally:
    _start()
    known = tallies[method]
    return known.setdefault(model if len(known) < _MOST_MODELS else OTHER_MODELS, Tally())


def _start() -> None:
    pass
