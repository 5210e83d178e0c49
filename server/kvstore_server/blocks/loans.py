"""Loans: fixed holds on blocks that a client views in the arena, for as long as it likes.

Nothing can move a lent block, so a few scattered ones could leave no hole for a large block. The
arena is therefore cut into *zones*, and one of them, whichever it is, is always free of loans.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Mask, Offsets, Sizes, total
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.blocks.states import BlockStates, Hold
from kvstore_server.index import Slots
from kvstore_server.space import PAGE


@dataclass(eq=False, slots=True)
class Loan:
    _loans: "Loans"
    hold: Hold
    bytes: int
    zones: Mask
    in_view: bool = False  # its get has ended, so it no longer ends if that get stalls

    def release(self) -> None:
        self._loans._end(self)


class Loans:
    def __init__(self, states: BlockStates, arena_bytes: int) -> None:
        self.bytes = 0
        self._states = states
        self._limit_bytes = arena_bytes // 4
        self._zone_bytes = min(max(self._limit_bytes // PAGE, 1) * PAGE, MAX_BLOCK_BYTES)
        self._loans_by_zone = np.zeros(arena_bytes // self._zone_bytes, np.intp)
        self._loans: set[Loan] = set()

    def lendable(self, offsets: Offsets, sizes: Sizes) -> Mask:
        """All these blocks but those in one zone, if it takes that to keep a zone free."""
        free = self._loans_by_zone == 0
        if np.count_nonzero(free) > 2 * len(offsets):  # a block that fits a zone touches two
            return sizes <= self._zone_bytes
        zones = self._zones(offsets, sizes)
        blocks = np.bincount(zones.ravel(), minlength=len(free))
        spared = free.nonzero()[0][blocks[free].argmin()]
        lendable: Mask = (zones != spared).all(axis=0) & (sizes <= self._zone_bytes)
        return lendable

    def lend(self, slots: Slots, offsets: Offsets, sizes: Sizes) -> Loan | None:
        """None if loans would then take more than a quarter of the arena, or touch every zone."""
        count_bytes = total(sizes)
        if self.bytes + count_bytes > self._limit_bytes or not self.lendable(offsets, sizes).all():
            return None
        zones = np.zeros(len(self._loans_by_zone), bool)
        zones[self._zones(offsets, sizes)] = True
        self._loans.add(loan := Loan(self, self._states.hold(slots), count_bytes, zones))
        self._loans_by_zone += zones
        self.bytes += count_bytes
        return loan

    def in_view(self) -> Slots:
        viewed = (loan.hold.slots for loan in self._loans if loan.in_view)
        return np.concatenate([np.empty(0, np.intp), *viewed])

    def _end(self, loan: Loan) -> None:
        self._loans.remove(loan)
        self._loans_by_zone -= loan.zones
        self.bytes -= loan.bytes
        loan.hold.release()

    def _zones(self, offsets: Offsets, sizes: Sizes) -> NDArray[np.int64]:
        """Two rows: the zone of each block's first byte, and of its last."""
        zones = np.array((offsets, offsets + sizes - 1)) // self._zone_bytes
        return np.minimum(zones, len(self._loans_by_zone) - 1)
