"""Which blocks leave. A policy ranks blocks, and each tier evicts its lowest ranks."""

from typing import Protocol

from kvstore.arrays import Array


class Policy(Protocol):
    """Keeps `Index.rank`, with each block above its descendants. Batches are in prefix order."""

    def used(self, slots: Array) -> None:
        """These blocks were matched, offered or read."""

    def added(self, slots: Array) -> None:
        """These blocks are new."""

    def recovered(self) -> None:
        """The index has been read from flash, and each rank is the time of that block's write."""
