"""What a client may take of a node's attention, and the watchdog that drops one that stalls.

docs/protocol.md states these limits.
"""

import logging
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.ram.obstruction import Held
from kvstore_server.transport.service import Blocks
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

CONNECTIONS = 4096  # on the framed lanes, and again on gRPC; see `Authenticator.share_of`
GRPC_CALLS = 4096
UNGREETED_CONNECTIONS = 1024  # that have sent no Hello; and again, on the metrics port
GREETING_BYTES = 4096
GREETING_S = 5.0
AWAITED_BYTES = 32 << 20  # of a tenant's messages that are announced, but have not yet arrived

_STALL_S = 30.0
_SILENCE_S = 0.75  # enough, for a client whose holds are in another call's way
_LONGEST_TICK_S = 0.2


class Holder(Protocol):
    """A get or a put."""

    def ram_extents(self) -> Held: ...


# Anyone can open these connections, so together they get at most 3/8 of the node's descriptors.


def grpc_connections() -> int:
    return min(CONNECTIONS, _descriptors() // 4)


def ungreeted_connections() -> int:
    return min(UNGREETED_CONNECTIONS, _descriptors() // 16)


def lane_connections() -> int:
    """Of all tenants. Each may keep a socket, a ring and an eventfd, so half the descriptors."""
    return _descriptors() // 6


def _descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@dataclass(eq=False, slots=True)
class StallTimer:
    """Runs while the node waits for a client in the middle of a call."""

    abort: Callable[[], object]  # ends the client's connection, or its gRPC call
    stats: LaneStats
    clock: Clock
    traffic: Callable[[], object] = lambda: None  # changes with any byte that the client moves
    holder: Holder | None = None
    since: float | None = None
    silent_s: float = 0.0  # how long the watchdog has seen no sign of the client
    _last_seen: object = None

    def restart(self) -> None:
        """The next move is the client's, or it has just moved a few megabytes."""
        self.since = self.clock()

    def stop(self) -> None:
        self.since = None

    def observe(self, elapsed_s: float) -> None:
        seen = self.since, self.traffic()
        self.silent_s = self.silent_s + elapsed_s if seen == self._last_seen else 0.0
        self._last_seen = seen


class Watchdog:
    """Drops clients that stall in the middle of a call, since they may hold part of the arena."""

    def __init__(self) -> None:
        self.timers: set[StallTimer] = set()
        self._checked_at = 0.0

    def check(self, now: float, store: Blocks) -> None:
        """Call it a few times a second."""
        # While the node itself was paused, it could not have heard from anyone.
        elapsed_s, self._checked_at = min(now - self._checked_at, _LONGEST_TICK_S), now
        silent = {}
        for timer in list(self.timers):
            if (since := timer.since) is None:
                continue
            timer.observe(elapsed_s)
            if now - since > _STALL_S:
                _drop(timer, f"for {now - since:.1f} s")
            elif timer.silent_s > _SILENCE_S and timer.holder and store.starved:
                silent[timer] = timer.holder.ram_extents()
        if suspects := list(silent):
            for position in store.obstructors(list(silent.values())):
                _drop(suspects[position], "while holding RAM that another call needs")


def _drop(timer: StallTimer, how: str) -> None:
    log.warning("dropping a client that stalled %s", how)
    timer.stop()
    timer.stats.turned_away["stalled"] += 1
    timer.abort()
