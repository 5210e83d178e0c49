"""What each lane sees, for all tenants together. Plain counters, which only the loop touches."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, get_args

from kvstore.latency import Latency
from kvstore.protocol import METHODS, Method

Reason = Literal["token", "tls", "limit", "malformed", "stalled", "shard"]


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


def added_up(
    processes: Iterable[Mapping[str, LaneStats]], *, connections: bool = True
) -> dict[str, LaneStats]:
    sums = for_each_lane()
    for name, lane in (each for lanes in processes for each in lanes.items()):
        sums[name].connections += lane.connections * connections
        for reason, count in lane.turned_away.items():
            sums[name].turned_away[reason] += count
        for method, latency in lane.calls.items():
            sums[name].calls[METHODS[method.code]].merge(latency)  # a shard's `method` is a copy
    return sums
