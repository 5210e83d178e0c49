"""Copies of blocks from one node to another, which pass through this client's own memory."""

from collections.abc import Callable
from functools import partial
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore.protocol import COPY_S
from kvstore_client.buffers.host import as_blocks
from kvstore_client.buffers.staging import Batch
from kvstore_client.cluster.peer import Peer
from kvstore_client.cluster.writing import write
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient

_BLOCKS_AT_ONCE = 4  # their sizes are not known, and may be 256 MiB
_LONGEST_S = 30.0
_PAUSE_S = 1.0

Store = Callable[[Keys, Batch, Array, Deadline], Array]  # the first array has the origins


def copy(keys: Keys, node: NodeClient, store: Store) -> tuple[Array, Array]:
    """Which blocks were read from the node, and which of those `store` then took.

    Each is verified as it is read, so it arrives with the checksum that its writer gave it. It
    keeps its writer and its age too.
    """
    deadline = Deadline(COPY_S)
    reading, stored = deadline.branch(COPY_S / 2), np.zeros(len(keys), bool)
    if not (located := node.locate(keys.digests, reading, origins=True)):
        return stored, stored
    blocks = [
        b if held else None for b, held in zip(node.get(keys, reading), located.mask, strict=True)
    ]
    read = np.array([block is not None for block in blocks])
    if present := list(filter(None, blocks)):
        source = as_blocks(present, len(present), writable=False)
        stored[read] = store(keys[read], source, located.origins[read], deadline)
    return read, stored


class Copier:
    """Makes one copy at a time, behind the calls. It drops what is asked for meanwhile."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    @property
    def idle(self) -> bool:
        return monotonic() >= self._busy_until

    def start(self, keys: Keys, source: Peer, target: Peer) -> None:
        if self.idle:
            self._busy_until = monotonic() + _LONGEST_S
            future = source.submit(partial(self._run, keys, target), Deadline(_LONGEST_S))
            future.add_done_callback(lambda done: self._end(not done.exception() and done.result()))

    def _run(self, keys: Keys, target: Peer, node: NodeClient, deadline: Deadline) -> bool:
        def store(some: Keys, blocks: Batch, origins: Array, deadline: Deadline) -> Array:
            return write({target: np.arange(len(some))}, some, blocks, deadline, origins=origins)

        return all(
            deadline.remaining_s > 0 and copy(keys[at : at + _BLOCKS_AT_ONCE], node, store)[1].all()
            for at in range(0, len(keys), _BLOCKS_AT_ONCE)
        )

    def _end(self, copied: bool) -> None:
        self._busy_until = monotonic() + (0 if copied else _PAUSE_S)
