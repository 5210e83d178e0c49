"""Which of the nodes that are in use may hold a key."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys
from kvstore.namespace import places_in_runs
from kvstore.placement import Placement, shards_for
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.shards import shards_of

NodeNumbers = NDArray[np.intp]  # indices into `Topology.nodes`

# Nodes after a key's owners that are asked for it too. They were its owners before others joined,
# or while those were down, and they take the overflow of a popular prefix.
FALLBACKS = 3

_ALIKE = 1.25  # the most that the largest weight may be over the smallest, for stripes


class Topology:
    """The nodes that are in use at one moment. Those that drain come last."""

    def __init__(self, nodes: Iterable[ProbedNode] = (), near: ProbedNode | None = None) -> None:
        probes = {node: node.last_probe for node in nodes}
        writable = {probe.node_id: node for node, probe in probes.items() if not probe.draining}
        weights = {node: max(probe.weight, 1) for node, probe in probes.items()}
        self._placement = Placement(
            {name: weights[node] for name, node in writable.items()},
            {name: probes[node].host_id for name, node in writable.items()},
        )
        self.writable = len(writable)
        self.nodes = [writable[name] for name in self._placement.ids]
        self.nodes += (node for node, probe in probes.items() if probe.draining)
        self.near = near
        self.hosts = self._placement.hosts  # by node; None if hosts make no difference
        if self.hosts is not None:  # each node that drains counts as a host of its own
            self.hosts = np.append(self.hosts, np.arange(self.writable, len(self.nodes)))
        self.weights = np.array([weights[node] for node in self.nodes], float)
        self._alike = self.writable > 1 and self.weights.max() <= _ALIKE * self.weights.min()
        # What calls on blocks go to: each node's shards, or else the node.
        parts = [shards_of(node) or [node] for node in self.nodes]
        self.endpoints = [part for its in parts for part in its]
        self.first_endpoints = [0, *accumulate(map(len, parts))]  # of each node, and then their end
        self.endpoint_numbers = {part: number for number, part in enumerate(self.endpoints)}
        self.has_shards = len(self.endpoints) > len(self.nodes)
        # With one node there is nothing to choose, so calls go to it without a lookup.
        alone = len(self.endpoints) == self.writable == 1 and not near
        self.only = self.nodes[0] if alone else None

    @property
    def has_small_nodes(self) -> bool:
        """If so, blocks may lie in stripes, whether or not new ones do."""
        return any(node.small for node in self.nodes)

    @property
    def striped(self) -> bool:
        """Whether most nodes are small. Stripes fill nodes equally, so they must be alike."""
        return self._alike and 2 * sum(node.small for node in self.nodes) > len(self.nodes)

    def candidates(self, keys: Keys, replicas: int) -> NodeNumbers:
        """A row for each key: its owners, its fallbacks, and then all the nodes that drain."""
        if len(self.nodes) == 1:
            return np.zeros((len(keys), 1), np.intp)
        width = replicas + FALLBACKS
        # A stripe reaches the last fallback, which a joining node displaces. So look further.
        further = FALLBACKS * self.has_small_nodes
        ranked = self._placement.rank(keys.lineage["route"], width + further, replicas)
        if further and self.striped:
            turns = places_in_runs(keys)
            ranked[:, :width] = self._placement.stripe(ranked[:, :width], turns, replicas)
        if self.writable == len(self.nodes):
            return ranked
        draining = np.arange(self.writable, len(self.nodes))
        return np.hstack((ranked, np.tile(draining, (len(keys), 1))))

    def places(self, keys: Keys, candidates: NodeNumbers) -> NodeNumbers:
        """For each of those, the endpoint that would be given the block."""
        if not self.has_shards:
            return candidates
        routes, depths = keys.lineage["route"], places_in_runs(keys)
        by_weights: dict[tuple[int, ...], NodeNumbers] = {}  # most nodes are alike
        places = np.take(self.first_endpoints, candidates)
        for number, first in enumerate(self.first_endpoints[:-1]):
            endpoint = self.endpoints[first]
            weights = tuple(endpoint.hello.shard_weights)
            if endpoint is not endpoint.whole and any(weights):
                if weights not in by_weights:
                    by_weights[weights] = shards_for(routes, depths, weights)[:, None]
                places += by_weights[weights] * (candidates == number)
        return places

    def serving(self, node: int) -> list[int]:
        """The node's endpoints, but for shards that are restarting."""
        first, end = self.first_endpoints[node : node + 2]
        weights = self.endpoints[first].hello.shard_weights if end - first > 1 else [1]
        return [first + number for number, weight in enumerate(weights) if weight]
