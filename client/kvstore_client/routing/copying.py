"""Copies of blocks from one node to another, which pass through this client's own memory."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, Origins
from kvstore.protocol import COPY_S
from kvstore_client.buffers.checks import as_scattered
from kvstore_client.buffers.staging import Batch
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries, reads
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing.jobs import Job
from kvstore_client.routing.lookup import Lookup, Purpose, count_each
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.topology import Topology
from kvstore_client.routing.writing import write

BATCH_BYTES = 8 << 20  # for one `restore`
_BLOCKS_AT_ONCE = 4  # their sizes are not known, and may be 256 MiB
_LONGEST_S = 30.0
_PAUSE_S = 1.0  # after a copy has failed

PutCopies = Callable[[Keys, Batch, Origins, Deadline], Mask]


def copy(keys: Keys, holder: RemoteNode, put: PutCopies) -> Mask:
    """Reads the blocks from the holder, and returns which of them `put` then stored.

    Each is verified as it is read, so it arrives with the checksum that its writer gave it. It
    keeps its writer and its age too.
    """
    keys = keys.without_codec()
    deadline = Deadline(COPY_S)
    reading, stored = deadline.branch(COPY_S / 2), np.zeros(len(keys), bool)
    if not (located := queries.locate(keys.digests, origins=True).ask(holder, reading)):
        return stored
    blocks = reads.get(holder, keys, reading)
    read = located.held & np.array([block is not None for block in blocks])
    if present := [blocks[row] for row in read.nonzero()[0]]:
        source = as_scattered(present)
        stored[read] = put(keys[read], source, located.origins[read], deadline)
    return stored


class Census:
    """The copies of some blocks on all their candidates. One on a node that drains does not count.

    A candidate that has not answered may have a copy. Such a block is not `known`, and gets no
    receivers.
    """

    def __init__(self, topology: Topology, keys: Keys, replicas: int, deadline: Deadline) -> None:
        self.lookup = lookup = Lookup(topology, keys, replicas, deadline, Purpose.EVERY_COPY)
        lookup.wait(lookup.width)
        self._copies = copies = lookup.held & lookup.writable
        self.known: Mask = count_each(lookup.replied) == lookup.width
        self.receivers: Mask = np.zeros_like(copies)  # the cells that should get a copy
        self.receivers.put(lookup.cells_to_put(copies), True)
        self.receivers &= ~copies & self.known[:, None]

    @property
    def restorable(self) -> Mask:
        """The blocks that some node should get a copy of."""
        return count_each(self.receivers) > 0

    @property
    def short(self) -> Mask:
        """The blocks that are not known to have enough copies, on enough hosts."""
        return self.restorable | (count_each(self._copies) < self.lookup.replicas)


def restore(keys: Keys, holder: RemoteNode, topology: Topology, replicas: int) -> Mask:
    """Copies the holder's blocks to the nodes that should have them. True where all of those do."""

    def put(some: Keys, blocks: Batch, origins: Origins, deadline: Deadline) -> Mask:
        census = Census(topology, some, replicas, deadline)
        by_node = census.lookup.rows_by_node(np.flatnonzero(census.receivers))
        copies = write(by_node, some, blocks, deadline, origins=origins).copies
        restored: Mask = census.known & (copies == count_each(census.receivers))
        return restored

    return copy(keys, holder, put)


class BackgroundCopier:
    """Makes one copy at a time. It drops what it is asked for meanwhile."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    @property
    def idle(self) -> bool:
        return monotonic() >= self._busy_until

    def start(self, keys: Keys, holder: ProbedNode, receiver: ProbedNode) -> None:
        if self.idle:
            self._busy_until = monotonic() + _LONGEST_S
            job = Job(holder, partial(_copy_in_turn, keys, holder, receiver), Deadline(_LONGEST_S))
            job.future.add_done_callback(self._end)
            job.start()

    def _end(self, future: Future[bool | None]) -> None:
        copied = not (future.cancelled() or future.exception()) and future.result()
        self._busy_until = monotonic() + (0 if copied else _PAUSE_S)


def _copy_in_turn(keys: Keys, holder: ProbedNode, receiver: ProbedNode, deadline: Deadline) -> bool:
    def put(some: Keys, blocks: Batch, origins: Origins, deadline: Deadline) -> Mask:
        rows = {receiver: np.arange(len(some))}
        return write(rows, some, blocks, deadline, origins=origins).copies > 0

    return all(
        deadline.remaining_s > 0 and copy(keys[at : at + _BLOCKS_AT_ONCE], holder, put).all()
        for at in range(0, len(keys), _BLOCKS_AT_ONCE)
    )
