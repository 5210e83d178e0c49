"""What a client may take of a node's attention, and the watchdog that drops one that stalls.

docs/protocol.md states these limits.
"""

import logging
import resource
from collections.abc import Callable
from dataclasses import dataclass

from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

CONNECTIONS = 4096  # on the framed lanes, and again on gRPC; see `Authenticator.share_of`
GRPC_CALLS = 4096
UNGREETED_CONNECTIONS = 1024  # that have sent no Hello; and again, on the metrics port
GREETING_BYTES = 4096
GREETING_S = 5.0
AWAITED_BYTES = 32 << 20  # of a tenant's messages that are announced, but have not yet arrived

_STALL_S = 30.0
_STALL_WHEN_STARVED_S = 0.75


# Anyone can open these connections, so together they get at most 3/8 of the node's descriptors.


def grpc_connections() -> int:
    return min(CONNECTIONS, _descriptors() // 4)


def ungreeted_connections() -> int:
    return min(UNGREETED_CONNECTIONS, _descriptors() // 16)


def _descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@dataclass(eq=False, slots=True)
class StallTimer:
    """Runs while the node waits for a client in the middle of a call."""

    abort: Callable[[], object]  # ends the client's connection, or its gRPC call
    stats: LaneStats
    clock: Clock
    since: float | None = None

    def restart(self) -> None:
        """The next move is the client's, or it has just made progress."""
        self.since = self.clock()

    def stop(self) -> None:
        self.since = None


class Watchdog:
    """Drops clients that stall in the middle of a call, since they may hold part of the arena."""

    def __init__(self) -> None:
        self.timers: set[StallTimer] = set()

    def check(self, now: float, *, starved: bool) -> None:
        """`starved` says that someone is waiting for RAM, so that a shorter stall is too long."""
        limit_s = _STALL_WHEN_STARVED_S if starved else _STALL_S
        for timer in list(self.timers):
            if (since := timer.since) is not None and now - since > limit_s:
                log.warning("dropping a client that stalled for %.1f s", now - since)
                timer.stop()
                timer.stats.turned_away["stalled"] += 1
                timer.abort()
