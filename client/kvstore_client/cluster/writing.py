"""Stores each block on as many nodes as it should be on, counting those that hold it already."""

from functools import partial

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore_client.cluster.lookup import Lookup, best
from kvstore_client.cluster.peer import Peer, finish
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient
from kvstore_client.staging import Batch, Subset


def homes(lookup: Lookup, ranks: Array, held: Array) -> Array:
    """The cells to put to. Holders come first: the put only tells them that the block is in use."""
    ranks = np.where(held, ranks - len(lookup.view.peers), ranks)
    return best(held | lookup.writable, ranks, lookup.replicas)


def write(
    shares: list[tuple[Peer, Array]],
    keys: Keys,
    source: Batch,
    deadline: Deadline,
    *,
    origins: Array | None = None,
    continuing: bool = False,
) -> Array:
    """Puts to all these nodes at once. Returns on how many each block now is."""

    def put(rows: Array, node: NodeClient, deadline: Deadline) -> Array:
        blocks, theirs = Subset(source, rows), None if origins is None else origins[rows]
        return node.put(keys[rows], blocks, deadline, origins=theirs, continuing=continuing)

    jobs = []
    try:
        for peer, rows in shares:
            jobs.append(peer.start(partial(put, rows), deadline))
    finally:
        finish(jobs, deadline)
    copies = np.zeros(len(keys), int)
    for (_, rows), job in zip(shares, jobs, strict=True):
        if (stored := job.result) is not None:
            copies[rows] += stored
    return copies
