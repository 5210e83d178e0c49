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

from kvstore import Keys
from kvstore.arrays import Array, total
from kvstore.latency import Latency

OTHER_MODELS = -1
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
    """Of one method and model."""

    __slots__ = ("asked", "bytes", "hits")

    def __init__(self) -> None:
        super().__init__()
        self.asked = self.hits = self.bytes = 0


tallies: dict[str, dict[int, Tally]] = {"match": {}, "get": {}, "put": {}}  # by the model's tag
# Zeros from the start, or Prometheus would not see the first one as an increase.
problems = defaultdict(int, dict.fromkeys(_PROBLEMS, 0))
_due = 0.0


def count(method: str, keys: Keys, began: float, hits: int, count_bytes: int = 0) -> None:
    """A call counts for the model of its first key."""
    if asked := len(lineage := keys.lineage):
        model = lineage.item(0)[3]
        tally = tallies[method].get(model) or _new_tally(method, model)
        tally.asked += asked
        tally.hits += hits
        tally.bytes += count_bytes
        tally.add((now := monotonic()) - began)
        if now >= _due:
            _hand_over()


def count_moved(method: str, keys: Keys, began: float, moved: Array, sizes: Array) -> None:
    mask = moved.tobytes()  # quicker to ask than NumPy is
    if mask == b"\1":
        count(method, keys, began, 1, sizes.item())
    else:
        count(method, keys, began, mask.count(1), total(sizes[moved] if 0 in mask else sizes))


def count_found(keys: Keys, began: float, found: list[Any]) -> None:
    if len(found) == 1 and (block := found[0]):
        count("get", keys, began, 1, len(block))
    else:
        blocks = list(filter(None, found))
        count("get", keys, began, len(blocks), sum(map(len, blocks)))


def note(kind: str, amount: int) -> None:
    problems[kind] += amount
    if monotonic() >= _due:
        _hand_over()


def _new_tally(method: str, model: int) -> Tally:
    known = tallies[method]
    return known.setdefault(model if len(known) < _MOST_MODELS else OTHER_MODELS, Tally())


def _hand_over() -> None:
    global _due
    _due = monotonic() + _HAND_OVER_EVERY_S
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
    problems.update(dict.fromkeys(problems, 0))
    for known in tallies.values():
        known.clear()


os.register_at_fork(after_in_child=_start_afresh)
