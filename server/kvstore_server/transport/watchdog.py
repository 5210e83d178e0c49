"""Drops clients that stall in the middle of a call, since they may be holding part of the arena."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from kvstore_server.monitoring.lane_stats import LaneStats

log = logging.getLogger(__name__)

_PATIENCE_S = 30.0
_PATIENCE_WHEN_STARVED_S = 0.75


@dataclass(eq=False, slots=True)
class Watch:
    abort: Callable[[], object]
    stats: LaneStats
    since: float | None = None  # when the client last made progress, if the next move is its own

    def expect_client(self) -> None:
        self.since = monotonic()

    def pause(self) -> None:
        self.since = None


class Watchdog:
    def __init__(self) -> None:
        self.watches: set[Watch] = set()

    def check(self, *, starved: bool) -> None:
        cutoff = monotonic() - (_PATIENCE_WHEN_STARVED_S if starved else _PATIENCE_S)
        for watch in list(self.watches):
            if (since := watch.since) is not None and since < cutoff:
                log.warning("dropping a client that stalled for %.1f s", monotonic() - since)
                watch.pause()
                watch.stats.turned_away["stalled"] += 1
                watch.abort()
