"""Hit rates without bytes: a node's own index and policy, and the best that any policy could do.

A request is an array of block numbers in prefix order, as in a trace. Capacities are in blocks.
"""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys, Namespace
from kvstore.arrays import Mask, leading
from kvstore.protocol import MAX_KEYS
from kvstore_server.eviction import Policy
from kvstore_server.eviction.tree import orphaned_share
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import Index

BlockNumbers = NDArray[np.integer[Any]]  # one request of a trace
Hits = NDArray[np.integer[Any]]  # for each request, how many of its leading blocks were stored

SPACE = Namespace("kvstore-simulation", "uint8", 1)


class Simulated(NamedTuple):
    hits: Hits
    orphaned_share: float  # at the end


class SimulatedNode:
    """A node with one tier, in which blocks have no bytes. It calls the policy as a Store does."""

    def __init__(self, make_policy: Callable[[Index], Policy], capacity: int) -> None:
        self.index = Index(capacity)
        self.policy = make_policy(self.index)
        self.evicted_blocks = 0
        self._victims = Victims(self.index, self.index.alive, self.policy.priority)

    def serve(self, keys: Keys) -> int:
        """What an engine does with a prompt. Returns how many blocks it could read."""
        self.save(keys, hits := self.load(keys))
        return hits

    def load(self, keys: Keys) -> int:
        hits = 0
        for start in range(0, len(keys), MAX_KEYS):
            if hits == start:
                hits += self.match(keys[start : start + MAX_KEYS])
                self.read(keys[start:hits])
        return hits

    def save(self, keys: Keys, hits: int) -> None:
        keys_that_fit = keys[: self.index.max_blocks]
        for start in range(0, len(keys_that_fit), MAX_KEYS):
            self.put(keys_that_fit[max(start, hits) : start + MAX_KEYS], len(keys))

    def match(self, keys: Keys) -> int:
        slots = self.index.find(keys.digests)
        self.policy.matched(keys.digests, slots)
        return leading(slots)

    def read(self, keys: Keys) -> None:
        slots = self.index.find(keys.digests)
        self.policy.read(slots[slots != 0])

    def put(self, keys: Keys, prompt_blocks: int = 0) -> None:
        """A client sends an eighth of a node at a time. That matters if the prompt cannot fit."""
        if len(keys):
            slots = self.index.find(keys.digests)
            self.policy.offered(keys.digests, slots, keys.lineage["parent"].item(0))
            missing, room = keys[slots == 0], self.index.max_blocks
            step = max(room // 8, 1) if prompt_blocks > room else len(keys)
            for start in range(0, len(missing), step):
                self.store(missing[start : start + step])

    def store(self, new: Keys) -> None:
        index = self.index
        self.policy.settle()
        if len(new) > index.room:
            victims = self._victims.take(len(new) - index.room, np.ones_like)
            self.evicted_blocks += len(victims)
            index.remove(victims)
            index.free(victims)
        sizes, checksums = np.ones(len(new), np.int32), np.zeros(len(new), np.uint64)
        slots = index.add(new.digests, sizes, checksums, new.lineage)
        self.policy.added(slots)
        self._victims.entered(slots)


def keys_of(requests: Sequence[BlockNumbers]) -> list[Keys]:
    """A block's number stands in for its tokens."""
    return [SPACE.keys(request) for request in requests]


def simulate(
    make_policy: Callable[[Index], Policy],
    requests: Sequence[Keys],
    capacity: int,
    delays: Sequence[int] = (),
) -> Simulated:
    """A request's delay is how many later ones come before it stores its blocks."""
    node, hits = SimulatedNode(make_policy, capacity), np.zeros(len(requests), int)
    saves = defaultdict(list)  # by the request that they follow
    for number, keys in enumerate(requests):
        hits[number] = found = node.load(keys)
        saves[number + (delays[number] if delays else 0)].append((keys, found))
        for save in saves.pop(number, ()):
            node.save(*save)
    return Simulated(hits, orphaned_share(node.index, samples=4096, reach=MAX_KEYS, alone=True))


def ideal_lru(requests: Sequence[BlockNumbers], capacity: int) -> Hits:
    """The hits of LRU, if it sees each prompt whole and evicts it from its end."""
    pairs = zip(requests, _lru_contents(requests, capacity), strict=False)
    return np.array([len([*takewhile(held.__contains__, each.tolist())]) for each, held in pairs])


def whole_under_lru(requests: Sequence[BlockNumbers], capacity: int, later: int) -> Mask:
    """Which prompts the ideal LRU has whole so many requests later. The last few are left out."""
    contents = islice(_lru_contents(requests, capacity), later + 1, None)
    pairs = zip(requests, contents, strict=False)
    return np.array([all(map(held.__contains__, each.tolist())) for each, held in pairs], bool)


def _lru_contents(requests: Sequence[BlockNumbers], capacity: int) -> Iterator[Container[int]]:
    """What the ideal LRU holds at the start, and then after each request."""
    stored: OrderedDict[int, None] = OrderedDict()
    yield stored
    for request in requests:
        for block in reversed(request.tolist()):
            stored[block] = None
            stored.move_to_end(block)
        while len(stored) > capacity:
            stored.popitem(last=False)
        yield stored


def belady(requests: Sequence[BlockNumbers], capacity: int) -> Hits:
    """The hits of Belady's policy, which knows the future and evicts the block needed latest.

    It may also decline to store a block, so no policy gets more hits in all.
    """
    blocks = np.concatenate(requests)
    order = blocks.argsort(kind="stable")
    again = blocks[order[1:]] == blocks[order[:-1]]
    next_use = np.zeros(len(blocks), np.int64)  # a place in `blocks`, or 0 for never
    next_use[order[:-1][again]] = order[1:][again]

    awaited: set[int] = set()  # the next use of each block that is stored
    latest: list[int] = []  # a heap of those uses, negated; past ones stay in it and never surface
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
