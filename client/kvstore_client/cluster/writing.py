"""A put to several nodes at once."""

from functools import partial

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array, total
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.cluster.jobs import on_each
from kvstore_client.cluster.peer import Peer, Work
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient


def write(
    shares: dict[Peer, Array],
    keys: Keys,
    source: Batch,
    deadline: Deadline,
    *,
    origins: Array | None = None,
    continuing: bool = False,
) -> Array:
    """Takes each node's rows. Returns on how many nodes each block now is."""

    def put(rows: Array, node: NodeClient, deadline: Deadline) -> Array:
        blocks, theirs = Subset(source, rows), None if origins is None else origins[rows]
        return node.put(keys[rows], blocks, deadline, origins=theirs, continuing=continuing)

    work: dict[Peer, Work] = {peer: partial(put, rows) for peer, rows in shares.items()}
    copies = np.zeros(len(keys), int)
    for peer, stored in on_each(work, deadline, total(source.sizes)).items():
        if stored is not None:
            copies[shares[peer]] += stored
    return copies
