"""A put to several nodes at once."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys
from kvstore.arrays import Births, Mask, Origins, Positions, total
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.deadline import Deadline
from kvstore_client.node import writes
from kvstore_client.routing.jobs import run_all
from kvstore_client.routing.probed import ProbedNode


class Replicated(NamedTuple):
    copies: NDArray[np.intp]  # on how many of the nodes each block now is
    sent: Mask  # the blocks whose bytes this call moved to any of them


def write(
    rows_by_node: Mapping[ProbedNode, Positions],
    keys: Keys,
    source: Batch,
    deadline: Deadline,
    *,
    origins: Origins | None = None,
    born: Births | None = None,
    continuing: bool = False,
    offers: Mapping[ProbedNode, writes.Offered] = {},
) -> Replicated:
    """Takes the options of `writes.put`. `offers` are the answers of nodes that need no other."""
    # Shards that each admitted their own part would store prompts with holes in them.
    unsure = {node.whole for node in rows_by_node if node is not node.whole and node not in offers}
    refusals = {
        node: writes.refusal(node, keys, source, deadline)
        for node in (() if continuing or origins is not None else unsure)
    }

    def put(node: ProbedNode, deadline: Deadline) -> writes.Written:
        rows = rows_by_node[node]
        if (held := refusals.get(node.whole)) is not None:
            return writes.Written(held[rows], np.zeros(len(rows), bool))
        whole = len(rows) == len(keys)
        return writes.put(
            node,
            keys if whole else keys[rows],
            source if whole else Subset(source, rows),
            deadline,
            origins=None if origins is None else origins[rows],
            born=None if born is None else born[rows],
            continuing=continuing or node.whole in refusals,
            offered=offers.get(node),
        )

    copies, sent = np.zeros(len(keys), np.intp), np.zeros(len(keys), bool)
    work = {node: partial(put, node) for node in rows_by_node}
    for node, written in run_all(work, total(source.sizes), deadline).items():
        copies[rows_by_node[node]] += written.stored
        sent[rows_by_node[node]] |= written.sent
    return Replicated(copies, sent)
