"""Which nodes hold a block: rendezvous hashing of its route, weighted by capacity.

Each node draws a number u in (0, 1] for each route, and nodes rank by log(u) / weight, highest
first. A node comes first in proportion to its weight, and its coming or going leaves the order of
the others as it was. So a block's previous owner is simply the next in rank.

Copies go to different hosts: a node is passed over while its host has one already.

Runs of blocks fill small nodes unevenly, and the fullest then cuts prompts short. So there the
blocks of a run are *striped*: its first few nodes take turns to come first.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstore.arrays import run_starts

Routes = NDArray[np.uint32]  # the `route` field of a lineage
Rankings = NDArray[np.intp]  # a row for each route: its nodes, best first, as indexes into `ids`
Hosts = NDArray[np.intp]  # numbers that are equal for nodes on one host

_SCORES_AT_ONCE = 1 << 17  # so that they stay in the CPU's cache
_MOST_TURNS = 60  # of one shard in a round; the usual counts of drives divide it


class Placement:
    def __init__(self, weights: Mapping[str, float], hosts: Mapping[str, str] = {}) -> None:
        """Takes each node's weight and host by its id. A node with no host shares none."""
        self.ids = sorted(weights)
        seeds = np.array([xxh3_64_intdigest(name.encode()) for name in self.ids], np.uint64)
        self._factors = seeds.astype(np.uint32) | np.uint32(1)
        self._offsets = (seeds >> np.uint64(32)).astype(np.uint32)
        self._scales = np.array([1 / weights[name] for name in self.ids], np.float32)
        names = [hosts.get(name) or f"node {name}" for name in self.ids]
        _, numbers, sizes = np.unique(names, return_inverse=True, return_counts=True)
        self._host_sizes = sorted(sizes.tolist(), reverse=True)
        # With one host, or one node on each, the ranking is already as good as any.
        self.hosts: Hosts | None = numbers if 1 < len(sizes) < len(self.ids) else None

    def rank(self, routes: Routes, count: int, replicas: int = 1) -> Rankings:
        """For each route, its first `count` nodes (or all there are), as indexes into `ids`.

        The first `replicas` are on different hosts, if there are enough. Where one of those may
        come from further down the ranking, the rows are longer, so that it pushes no node out.
        """
        count = depth = min(count, len(self.ids))
        if replicas > 1 and self.hosts is not None:
            enough = sum(self._host_sizes[: replicas - 1]) + 1  # nodes, to meet so many hosts
            depth = min(max(count, enough), len(self.ids))
            count = min(count + replicas - 1, depth)
        if not (count and len(routes)):
            return np.empty((len(routes), count), np.intp)
        # Consecutive blocks mostly share a route, so rank each run of them once.
        starts = run_starts(routes[1:] == routes[:-1])
        distinct, step = routes.take(starts), max(_SCORES_AT_ONCE // len(self.ids), 1)
        ranks = np.concatenate(
            [self._rank(distinct[at : at + step], depth) for at in range(0, len(starts), step)]
        )
        if replicas > 1 and self.hosts is not None:
            ranks = hosts_apart(ranks, self.hosts[ranks], replicas)[:, :count]
        if len(starts) == len(routes):
            return ranks
        return ranks.repeat(np.concatenate((starts[1:], [len(routes)])) - starts, axis=0)

    def stripe(
        self, ranks: Rankings, turns: NDArray[np.integer[Any]], replicas: int = 1
    ) -> Rankings:
        """Rotates each row by so many turns. It keeps its nodes, and its owners' hosts differ."""
        width = ranks.shape[1]
        ranks = np.take_along_axis(ranks, (turns[:, None] + np.arange(width)) % width, axis=1)
        if replicas > 1 and self.hosts is not None:
            return hosts_apart(ranks, self.hosts[ranks], replicas)
        return ranks

    def _rank(self, routes: Routes, count: int) -> Rankings:
        # A route is already a hash, so a multiply and an add give each node a draw of its own.
        draws = routes[:, None] * self._factors
        draws += self._offsets
        draws >>= np.uint32(1)
        scores = draws.view(np.int32).astype(np.float32)
        scores += 1
        scores *= 2.0**-31
        np.log(scores, out=scores)
        scores *= self._scales
        ranks, row_starts = (
            np.empty((len(routes), count), np.intp),
            np.arange(0, scores.size, len(self.ids)),
        )
        for column in range(count):
            ranks[:, column] = best = scores.argmax(axis=1)
            scores.ravel()[row_starts + best] = -np.inf
        return ranks


def shards_for(
    routes: Routes, places: NDArray[Any] | int, weights: Sequence[int]
) -> NDArray[np.intp]:
    """The shard of a node that gets each block, given its place in its run.

    The shards take turns along a run. So one prompt loads from all of a node's drives, and the
    shards fill evenly.
    """
    turns = _turns(tuple(weights))
    return turns.take((routes.astype(np.intp) + places) % len(turns))


@lru_cache(maxsize=256)
def _turns(weights: tuple[int, ...]) -> NDArray[np.intp]:
    """A round in which each shard comes as often as its weight says, at even intervals."""
    counts = [round(_MOST_TURNS * weight / max(weights)) for weight in weights]
    counts = [count // math.gcd(*counts) for count in counts]
    times = [((turn + 0.5) / count, n) for n, count in enumerate(counts) for turn in range(count)]
    return np.array([shard for _, shard in sorted(times)], np.intp)


def hosts_apart(choices: Rankings, hosts: Hosts, count: int) -> Rankings:
    """Moves to the front of each row its first choice on each host, for up to `count` hosts.

    `hosts` has the host of each choice. The other choices keep their order.
    """
    leading = np.sort(hosts[:, :count])
    if (leading[:, 1:] != leading[:, :-1]).all():
        return choices
    rows = np.arange(len(choices))
    behind, on_new_host = np.ones((2, *choices.shape), bool)
    for _ in range(min(count, choices.shape[1])):
        first = on_new_host.argmax(axis=1)  # 0, which is in front already, if no host is left
        behind[rows, first] = False
        on_new_host &= hosts != hosts[rows, first, None]
    return np.take_along_axis(choices, behind.argsort(axis=1, kind="stable"), axis=1)
