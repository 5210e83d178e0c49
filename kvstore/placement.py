"""Which nodes hold a block: rendezvous hashing of its route, weighted by capacity.

Each node draws a number u in (0, 1] for each route, and nodes rank by log(u) / weight, highest
first. A node comes first in proportion to its weight, and its coming or going leaves the order of
the others as it was. So a block's previous owner is simply the next in rank.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstore.arrays import run_starts

Routes = NDArray[np.uint32]  # the `route` field of a lineage
Rankings = NDArray[np.intp]  # a row for each route: its nodes, best first, as indexes into `ids`

_SCORES_AT_ONCE = 1 << 17  # so that they stay in the CPU's cache


class Placement:
    def __init__(self, weights: Mapping[str, float]) -> None:
        """Takes each node's id and weight, in any order."""
        self.ids = sorted(weights)
        seeds = np.array([xxh3_64_intdigest(name.encode()) for name in self.ids], np.uint64)
        self._factors = seeds.astype(np.uint32) | np.uint32(1)
        self._offsets = (seeds >> np.uint64(32)).astype(np.uint32)
        self._scales = np.array([1 / weights[name] for name in self.ids], np.float32)

    def rank(self, routes: Routes, count: int) -> Rankings:
        """For each route, its first `count` nodes (or all there are), as indexes into `ids`."""
        count = min(count, len(self.ids))
        if not (count and len(routes)):
            return np.empty((len(routes), count), np.intp)
        # Consecutive blocks mostly share a route, so rank each run of them once.
        starts = run_starts(routes[1:] == routes[:-1])
        distinct, step = routes.take(starts), max(_SCORES_AT_ONCE // len(self.ids), 1)
        ranks = [self._rank(distinct[at : at + step], count) for at in range(0, len(starts), step)]
        return np.concatenate(ranks).repeat(np.diff(starts, append=len(routes)), axis=0)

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
        ranks, rows = np.empty((len(routes), count), np.intp), np.arange(len(routes))
        for column in range(count):
            ranks[:, column] = best = scores.argmax(axis=1)
            scores[rows, best] = -np.inf
        return ranks
