"""Which blocks leave. A policy ranks blocks, and each tier evicts its lowest ranks."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Digests
from kvstore_server.index import Index, Slots


class Policy(Protocol):
    """Hears what happens to blocks, and writes their ranks into the index.

    A block is useless without those before it in its prompt, so it must rank below them. Each batch
    is in the prompt's order.
    """

    def matched(self, digests: Digests, slots: Slots) -> None:
        """A request's keys were looked up. A slot is 0 where the key is not stored."""

    def offered(self, digests: Digests, slots: Slots) -> None:
        """These keys are being put. A slot is 0 where the key is not stored."""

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

    def left_ram(self, slots: Slots) -> None:
        """These blocks are leaving RAM for lack of room. Some may stay on flash."""

    def evicted(self, slots: Slots) -> None:
        """These blocks are leaving the node for lack of room."""

    def recovered(self) -> None:
        """The index has been read from flash, and ranked by `rank_by_write_time`."""


def rank_by_write_time(index: Index, slots: Slots, written_ns: NDArray[np.int64]) -> None:
    """Gives blocks from flash their first ranks, which `Policy.recovered` turns into its own."""
    index.rank[slots] = written_ns
