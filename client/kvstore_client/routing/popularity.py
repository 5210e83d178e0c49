"""Finds the prefixes that would pile load on one node, from this client's own calls. No I/O.

Threads share these without a lock. A lost update only makes a count a little low.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys
from kvstore.arrays import Digests, Mask, Positions, run_starts
from kvstore.keys import fingerprints
from kvstore.namespace import ROUTE_RUN
from kvstore_client.routing.topology import NodeNumbers

Amounts = NDArray[np.number[Any]]

_ENTRIES = 1 << 14
_HALF_LIFE_S = 10.0
_HOT_READS = 8
_HOT_SHARE = 1 / 16  # of this client's reads
_OVERLOAD = 1.25  # times a node's share by weight
_CROWD = 4 * ROUTE_RUN  # new blocks on one route; a single chain brings at most ROUTE_RUN


class _Counts:
    """Counts by key in fixed memory. A key that takes over an entry starts again from zero."""

    def __init__(self) -> None:
        self._keys = np.zeros(_ENTRIES, np.uint64)
        self.counts = np.zeros(_ENTRIES, np.float32)

    def add(self, keys: NDArray[np.uint64], amounts: Amounts | int) -> Amounts:
        entries = (keys % np.uint64(_ENTRIES)).astype(np.intp)
        counts: Amounts = self.counts[entries] * (self._keys[entries] == keys) + amounts
        self._keys[entries], self.counts[entries] = keys, counts
        return counts


class Popularity:
    def __init__(self) -> None:
        self._reads, self._writes = _Counts(), _Counts()
        self._calls = 0.0
        self._load = np.zeros(0)
        self._cools_at = 0.0

    def note_read(
        self, digests: Digests, owners: NodeNumbers, weights: Amounts, now: float
    ) -> Mask:
        """Says which keys are hot: in many reads, and on a node that has too many."""
        if not len(digests):
            return np.zeros(0, bool)
        if now >= self._cools_at:
            share = 0.5 ** (1 + (now - self._cools_at) / _HALF_LIFE_S)
            self._cools_at = now + _HALF_LIFE_S
            self._reads.counts *= share
            self._load *= share
            self._calls *= share
        self._calls += 1
        load = self._load if len(self._load) == len(weights) else np.zeros(len(weights))
        self._load = load = load + np.bincount(owners, minlength=len(weights))
        overloaded = load > _OVERLOAD * load.sum() * weights / weights.sum()
        reads = self._reads.add(fingerprints(digests), 1)
        hot: Mask = (reads >= max(_HOT_READS, self._calls * _HOT_SHARE)) & overloaded[owners]
        return hot

    def note_put(self, keys: Keys, new: Mask) -> Positions:
        """Returns the rows on a crowded route: one that many chains fork from."""
        rows = (new & (keys.lineage["depth"] > 0)).nonzero()[0]
        if not len(rows):
            return rows
        # A route may have several keys for each block of tokens, so count it in runs of depths.
        routes = keys.lineage["route"][rows] + keys.lineage["depth"][rows] // ROUTE_RUN
        starts = run_starts(routes[1:] == routes[:-1])
        lengths = np.diff(starts, append=len(rows))
        distinct, places = np.unique(routes[starts], return_inverse=True)
        counts = self._writes.add(distinct.astype(np.uint64), np.bincount(places, lengths))
        return rows.compress((counts > _CROWD)[places].repeat(lengths))
