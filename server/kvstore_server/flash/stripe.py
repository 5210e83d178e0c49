"""Which block lies where on which drive: the index's `flash` column, and the drives' books."""

import time
from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Array
from kvstore.eviction.victims import Victims
from kvstore.index import NOWHERE, Index
from kvstore_server.flash.drive import OFFSET_BITS, Drive
from kvstore_server.flash.format import RECORD
from kvstore_server.space import footprints

# States of a block that has no location, besides NOWHERE (evicted from flash, or no drives).
QUEUED = -2  # on its way
SKIPPED = -3  # no drive could take it; a flush tries again


class Stripe:
    def __init__(self, index: Index, drives: list[Drive]) -> None:
        self.index, self.drives = index, drives
        self._victims = Victims(index, lambda slots: index.flash[slots] >= 0)
        # A removed block's record goes at once. Its space waits for any reader.
        index.on_remove.append(self._erase)
        index.on_free.append(self._free)

    @property
    def healthy(self) -> list[Drive]:
        return [drive for drive in self.drives if not drive.fault]

    def by_drive(self, slots: Array) -> Iterator[tuple[Drive, Array]]:
        """Each drive that holds any of these blocks, with their positions in `slots`."""
        numbers = self.index.flash[slots] >> OFFSET_BITS
        for number in np.bincount(numbers[numbers >= 0]).nonzero()[0].tolist():
            yield self.drives[number], (numbers == number).nonzero()[0]

    def extents(self, drive: Drive, slots: Array) -> tuple[Array, Array]:
        return self.index.flash[slots] - drive.base, footprints(self.index.size[slots])

    def within(self, drive: Drive, start: int, end: int) -> Array:
        """The blocks that overlap a stretch of a drive."""
        flash, size = self.index.flash, self.index.size
        low, high = drive.base + start, drive.base + end
        return self.index.where(
            lambda s: (flash[s] >= drive.base) & (flash[s] < high) & (flash[s] + size[s] > low)
        )

    def written(self, drive: Drive, slots: Array, offsets: Array, numbers: Array) -> None:
        index = self.index
        index.flash[slots] = drive.base + offsets
        index.record[slots] = numbers
        records = np.zeros(len(slots), RECORD)
        records["key"] = index.digests(slots)
        records["checksum"] = index.checksum[slots]
        records["lineage"] = index.lineage[slots]
        records["offset"] = offsets
        records["size"] = index.size[slots]
        records["written_ns"] = time.time_ns()
        drive.record(numbers, records)
        self._erase(slots[~index.alive(slots)])  # deleted while they were being written
        self._victims.entered(slots)

    def evict(self, count_bytes: int) -> bool:
        victims = self._victims.take(count_bytes, lambda slots: footprints(self.index.size[slots]))
        self.expel(victims)
        return len(victims) > 0

    def expel(self, slots: Array) -> None:
        """Takes blocks that nobody holds off flash. Those that are in RAM stay there."""
        in_ram = self.index.ram[slots] >= 0
        self.index.evict(slots[~in_ram])
        self._erase(kept := slots[in_ram])
        self._free(kept)

    def lose(self, drive: Drive) -> Array:
        """Forgets a failed drive's blocks. Returns those that live on in RAM."""
        index = self.index
        slots = self.within(drive, 0, drive.space.size)
        index.flash[slots] = NOWHERE
        slots = slots[index.alive(slots)]
        in_ram = index.ram[slots] >= 0
        index.remove(slots[~in_ram])
        survivors: Array = slots[in_ram]
        return survivors

    def _erase(self, slots: Array) -> None:
        for drive, which in self.by_drive(slots):
            drive.erase(self.index.record[slots[which]])

    def _free(self, slots: Array) -> None:
        for drive, which in self.by_drive(slots):
            drive.free(*self.extents(drive, slots[which]))
        self.index.flash[slots] = NOWHERE
