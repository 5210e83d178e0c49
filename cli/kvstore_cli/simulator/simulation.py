"""Hit rates without bytes: a node's own index and policy, and the best that any policy could do.

A request is an array of block numbers in prefix order, as in a trace. Capacities are in blocks.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvstore import Keys, Namespace
from kvstore.arrays import Array, leading
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction import Policy
from kvstore_server.eviction.tree import orphaned_share
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import Index


class Outcome(NamedTuple):
    hits: Array  # of each request: its unbroken leading run
    orphaned_share: float  # at the end


class SimulatedNode:
    """One tier. Its methods call the policy as the node's do."""

    def __init__(self, make_policy: Callable[[Index], Policy], capacity: int) -> None:
        self.index = Index(capacity)
        self.policy = make_policy(self.index)
        self._victims = Victims(self.index, self.index.alive)

    def serve(self, keys: Keys) -> int:
        """What an engine does with a prompt. Returns how many blocks it could read."""
        hits = 0
        for start in range(0, len(keys), MAX_KEYS):
            part = keys[start : start + MAX_KEYS]
            held = self.match(part) if hits == start else 0
            self.read(part[:held])
            self.put(part[held : max(self.index.max_blocks - start, 0)])
            hits += held
        return hits

    def match(self, keys: Keys) -> int:
        slots = self.index.find(keys.digests)
        self.policy.matched(keys.digests, slots)
        return leading(slots)

    def read(self, keys: Keys) -> None:
        slots = self.index.find(keys.digests)
        self.policy.read(slots[slots != 0])

    def put(self, keys: Keys) -> None:
        slots = self.index.find(keys.digests)
        self.policy.offered(keys.digests, slots)
        self.store(keys[slots == 0])

    def store(self, new: Keys) -> None:
        index = self.index
        self.policy.settle()
        if len(new) > index.room:
            index.evict(self._victims.take(len(new) - index.room, np.ones_like))
        ones = np.ones(len(new), np.uint64)
        slots = index.add(new.digests, ones, ones, new.lineage)
        self.policy.added(slots)
        self._victims.entered(slots)


def keys_of(requests: Sequence[Array]) -> list[Keys]:
    """A block's number stands in for its tokens."""
    space = Namespace("kvstore-simulation", "uint8", 1)
    return [space.keys(request) for request in requests]


def simulate(
    make_policy: Callable[[Index], Policy], requests: Sequence[Keys], capacity: int
) -> Outcome:
    node = SimulatedNode(make_policy, capacity)
    hits = np.array([node.serve(keys) for keys in requests])
    return Outcome(hits, orphaned_share(node.index, samples=4096, reach=MAX_KEYS, alone=True))


def belady(requests: Sequence[Array], capacity: int) -> Array:
    """Each request's hits when the blocks that are needed latest, tails first, are the ones to go.

    It may also decline to store a block, so no policy gets more hits in all.
    """
    blocks = np.concatenate(requests)
    order = blocks.argsort(kind="stable")
    again = blocks[order[1:]] == blocks[order[:-1]]
    next_use = np.zeros(len(blocks), np.int64)  # a place in `blocks`, or 0 for never
    next_use[order[:-1][again]] = order[1:][again]

    awaited: set[int] = set()  # the next use of each block that is held
    latest: list[int] = []  # those and past ones, negated: a heap
    hits, start = [], 0
    for request in requests:
        places = range(start, start := start + len(request))
        hits.append(len(awaited.intersection(places)))
        awaited.difference_update(places)
        for use in filter(None, next_use[places.start : places.stop].tolist()):
            awaited.add(use)
            heapq.heappush(latest, -use)
        while len(awaited) > capacity:
            awaited.remove(-heapq.heappop(latest))
    return np.array(hits)
