"""Which blocks leave. A policy gives each block a priority, and each tier evicts its lowest.

lru.py        ranks blocks by their last use, and is the base of both policies
requests.py   finds which calls belong to one request
adaptive.py   the default policy. **Read it first.**
victims.py    finds a tier's lowest priorities without sorting the tier
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Digests, Mask
from kvstore_server.index import Index, Ranks, Slots


class Policy(Protocol):
    """Hears what happens to blocks, and says which should leave first.

    Each batch is in its prompt's order. A slot is 0 where a key is not stored.
    """

    def matched(self, digests: Digests, slots: Slots, ours: Mask | None = None) -> None:
        """A request's keys were looked up. In a cluster, only `ours` belong on this node."""

    def offered(self, digests: Digests, slots: Slots, parent: int = 0) -> None:
        """These keys are being put. `parent` is the fingerprint of the key before, if known."""

    def read(self, slots: Slots) -> None:
        """These blocks were read. The policy may put off ranking them until `settle`."""

    def prefetched(self, slots: Slots) -> None:
        """These blocks are about to be read."""

    def added(self, slots: Slots) -> None:
        """These blocks are new."""

    def returned(self, slots: Slots) -> None:
        """A failed drive has brought these blocks back, in no order."""

    def settle(self) -> None:
        """Blocks are about to be evicted, so every rank must be up to date."""

    def recovered(self) -> None:
        """The index has been read from flash, and ranked by `rank_by_write_time`."""

    def priority(self, slots: Slots) -> Ranks:
        """The lowest should leave the node first. It may change as blocks age."""

    def ram_priority(self, slots: Slots) -> Ranks:
        """The lowest should leave RAM first."""


def rank_by_write_time(index: Index, slots: Slots, written_ns: NDArray[np.int64]) -> None:
    """Gives blocks from flash their first ranks, which `Policy.recovered` turns into its own."""
    index.rank[slots], index.kind[slots] = written_ns, 0
