"""What each lane sees, for all tenants together. Plain counters, which only the loop touches."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, get_args

from kvstore.latency import Latency
from kvstore.protocol import Method

Reason = Literal["token", "tls", "limit", "malformed", "stalled"]


class LaneStats:
    def __init__(self) -> None:
        self.calls: defaultdict[Method, Latency] = defaultdict(Latency)
        self.connections = 0
        # Each starts at 0, since Prometheus sees no increase in a series that first appears at 1.
        self.turned_away: dict[Reason, int] = dict.fromkeys(get_args(Reason), 0)

    @contextlib.contextmanager
    def connection(self) -> Iterator[None]:
        self.connections += 1
        try:
            yield
        finally:
            self.connections -= 1


def for_each_lane() -> dict[str, LaneStats]:
    return {lane: LaneStats() for lane in ("shm", "tcp", "grpc")}
