"""Which blocks leave. A policy ranks blocks, and each tier evicts its lowest ranks."""

from typing import Protocol

from kvstore.arrays import Array


class Policy(Protocol):
    """Keeps `Index.rank`, with each block above its descendants. Batches are in prefix order."""

    def matched(self, digests: Array, slots: Array) -> None:
        """A request's keys were looked up. A slot is 0 where the key is not held."""

    def offered(self, digests: Array, slots: Array) -> None:
        """These keys are being put. A slot is 0 where the key is not held."""

    def read(self, slots: Array) -> None:
        """These blocks were read. Their ranks may wait for the next call."""

    def prefetched(self, slots: Array) -> None:
        """These blocks are about to be read."""

    def added(self, slots: Array) -> None:
        """These blocks are new."""

    def settle(self) -> None:
        """Room is about to be made, so no rank may wait any longer."""

    def recovered(self) -> None:
        """The index has been read from flash, and each rank is the time of that block's write."""
