"""Counts what this process's clients do. A call pays only for a few plain additions.

They need no lock: Python switches threads at calls and loops, and never inside `x.y += n`.
`prometheus.py` shows the counts. It is loaded only in a process that uses prometheus_client: that
is slow to import, and an engine must be the first to do so if it wants multiprocess mode.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections import defaultdict
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, system
from kvstore.arrays import Mask, Sizes, total
from kvstore.latency import Latency

_MOST_MODELS = 256
_HAND_OVER_EVERY_S = 1.0
_EXPORTER = "kvstore_client.prometheus"
_PROBLEMS = (
    "timeouts",
    "failures",
    "denied",
    "corrupt",
    "wrong_sizes",
    "cut",
    "refused",
    "too_large",
)


class Tally(Latency):
    """Of one method and model. Times wait in lists, and go into their buckets many at once."""

    __slots__ = ("asked", "bytes", "hits", "lone_hits_s", "others_s")

    def __init__(self) -> None:
        super().__init__()
        self.asked = self.hits = self.bytes = 0
        self.lone_hits_s: list[float] = []  # calls for one block that hit: the quickest kind
        self.others_s: list[float] = []

    def settle(self) -> None:
        lone, others, self.lone_hits_s, self.others_s = self.lone_hits_s, self.others_s, [], []
        count = len(lone)
        self.asked += count
        self.hits += count
        if lone or others:
            self.add_many(np.array(lone + others))


class _ByModel(dict[str, Tally]):
    def __missing__(self, model: str) -> Tally:
        return self.setdefault(model if len(self) < _MOST_MODELS else "#other", Tally())


tallies = {method: _ByModel() for method in ("match", "get", "put", "attend")}
# Zeros from the start, or Prometheus would not see the first one as an increase.
problems = defaultdict(int, dict.fromkeys(_PROBLEMS, 0))
short_blocks = {"repaired": 0, "left": 0}  # that reads found short of copies, by outcome
_due = 0.0


def count(method: str, keys: Keys, began: float, hits: int, count_bytes: int = 0) -> None:
    """A call counts for the model of its first key."""
    if asked := len(keys.digests):
        tally, now = tallies[method][keys.model], monotonic()
        tally.asked += asked
        tally.hits += hits
        tally.bytes += count_bytes
        tally.others_s.append(now - began)
        if now >= _due:
            _hand_over()


def count_moved(method: str, keys: Keys, began: float, moved: Mask, sizes: Sizes) -> None:
    if (mask := moved.tobytes()) == b"\1":
        tally, size, now = tallies[method][keys.model], sizes.item(), monotonic()
        tally.bytes += size
        tally.lone_hits_s.append(now - began)
        if now >= _due:
            _hand_over()
    elif mask:
        # Comparing bytes is several times quicker than a NumPy sum.
        hits, packed = mask.count(1) if 0 in mask else len(mask), sizes.tobytes()
        even = packed.startswith(packed[sizes.itemsize :])
        count(method, keys, began, hits, hits * sizes.item(0) if even else total(sizes[moved]))


def count_found(keys: Keys, began: float, found: list[Any]) -> None:
    if len(found) == 1 and (block := found[0]):  # as above, written out to spare a call
        tally, size, now = tallies["get"][keys.model], len(block), monotonic()
        tally.bytes += size
        tally.lone_hits_s.append(now - began)
        if now >= _due:
            _hand_over()
    else:
        blocks = list(filter(None, found))
        count("get", keys, began, len(blocks), sum(map(len, blocks)))


def settled() -> list[tuple[str, str, Tally]]:
    """Each method and model, with its tally up to date."""
    rows = [(method, *row) for method, known in tallies.items() for row in known.copy().items()]
    for *_, tally in rows:
        tally.settle()
    return rows


def note(kind: str, amount: int) -> None:
    problems[kind] += amount
    if monotonic() >= _due:
        _hand_over()


def count_short(repaired: Mask) -> None:
    count = int(repaired.sum())
    short_blocks["repaired"] += count
    short_blocks["left"] += len(repaired) - count
    if monotonic() >= _due:
        _hand_over()


def _hand_over() -> None:
    global _due
    _due = monotonic() + _HAND_OVER_EVERY_S
    settled()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        # Another process answers the scrape, from files. An exit waits for the last counts.
        timer = threading.Timer(_HAND_OVER_EVERY_S, _publish)
        timer.daemon = False
        with contextlib.suppress(RuntimeError):  # no new threads at exit
            timer.start()
    elif "prometheus_client" in sys.modules:
        importlib.import_module(_EXPORTER)


def _publish() -> None:
    importlib.import_module(_EXPORTER).exporter.publish()


def _start_afresh() -> None:
    """What a forked child inherits is its parent's to report."""
    global _due
    _due = 0.0
    for counts in problems, short_blocks:
        counts.update(dict.fromkeys(counts, 0))
    for known in tallies.values():
        known.clear()


system.register_at_fork(after_in_child=_start_afresh)
