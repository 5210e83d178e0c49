"""Which block lies where on which drive: the index's `flash` column, and the drives' books."""

import time
from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Array
from kvstore.protocol import MAX_BLOCK_BYTES, MAX_KEYS
from kvstore_server.eviction.victims import Victims
from kvstore_server.flash.device.drive import OFFSET_BITS, Drive
from kvstore_server.index import NOWHERE, Index
from kvstore_server.space import footprints

# States of a block that has no location, besides NOWHERE (evicted from flash, or no drives).
QUEUED = -2  # on its way
SKIPPED = -3  # no drive could take it; a flush tries again

SECOND_NS = 10**9

_MOST_VICTIMS = 2 * MAX_KEYS  # at a time, so that the loop never pauses for long


class Stripe:
    def __init__(self, index: Index, drives: list[Drive]) -> None:
        self.index, self.drives = index, drives
        seal_shape = drives[0].files.coding.record["seal"].shape if drives else (0,)
        self.seals = np.zeros((index.max_blocks + 1, *seal_shape), np.uint8)  # by slot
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

    def on(self, drive: Drive, slots: Array) -> Array:
        here: Array = slots[self.index.flash[slots] >> OFFSET_BITS == drive.number]
        return here

    def each_on(self, drive: Drive) -> Iterator[Array]:
        """A drive's blocks, some at a time, so that little memory is needed."""
        for part in self.index.stretches():
            yield (self.index.flash[part] >> OFFSET_BITS == drive.number).nonzero()[0] + part.start

    def starting(self, drive: Drive, start: int, end: int) -> Array:
        """The blocks that start in a stretch of a drive."""
        flash, low, high = self.index.flash, drive.base + start, drive.base + end
        return self.index.where(lambda slots: (flash[slots] >= low) & (flash[slots] < high))

    def within(self, drive: Drive, start: int, end: int, among: Array | None = None) -> Array:
        """The blocks that overlap a stretch of a drive, with those that are removed but held."""
        if among is None:
            among = self.starting(drive, max(start - MAX_BLOCK_BYTES, 0), end)
        offsets, lengths = self.extents(drive, among)
        slots: Array = among[(offsets >= 0) & (offsets < end) & (offsets + lengths > start)]
        return slots

    def records(self, drive: Drive, slots: Array, now_ns: int | Array) -> Array:
        """What describes these blocks in a drive's index file, but for the checks."""
        index = self.index
        records = np.zeros(len(slots), drive.files.coding.record)
        # The index has only the second. The rest orders blocks for eviction after a restart.
        born_ns = index.born[slots].astype(np.int64) * SECOND_NS
        records["born_ns"] = born_ns + np.clip(now_ns - born_ns, 0, SECOND_NS - 1)
        records["writer"] = index.writers(slots)
        records["key"] = index.digests(slots)
        records["checksum"] = index.checksum[slots]
        records["lineage"] = index.lineage(slots)
        records["size"] = index.size[slots]
        records["offset"] = index.flash[slots] - drive.base
        records["seal"] = self.seals[slots]
        return records

    def written(
        self, drive: Drive, slots: Array, offsets: Array, seals: Array, numbers: Array
    ) -> None:
        self.index.record[slots], self.seals[slots] = numbers, seals
        self._point(drive, slots, offsets)
        self._erase(slots[~self.index.alive(slots)])  # deleted while they were being written
        self._victims.entered(slots)

    def moved(self, drive: Drive, slots: Array, offsets: Array, seals: Array) -> None:
        drive.free(*self.extents(drive, slots))
        self.seals[slots] = seals
        self._point(drive, slots, offsets)

    def renumber(self, drive: Drive) -> None:
        """Gives new records to the blocks whose records lie beyond the drive's limit."""
        index = self.index
        slots = self.on(
            drive, index.where(lambda slots: index.record[slots] >= drive.records.limit)
        )
        if len(slots := slots[index.alive(slots)]):
            drive.supersede(index.record[slots])
            index.record[slots] = drive.records.take(len(slots))
            self._point(drive, slots, index.flash[slots] - drive.base)

    def next_victims(self) -> Array:
        return self._victims.take(1024, np.ones_like)

    def evict(self, count_bytes: int) -> bool:
        """Takes the policy's victims off flash. Those that are in RAM stay there."""
        index, least = self.index, count_bytes // _MOST_VICTIMS
        victims = self._victims.take(count_bytes, lambda s: footprints(index.size[s]).clip(least))
        in_ram = index.ram[victims] >= 0
        index.evict(victims[~in_ram])
        self._erase(victims[in_ram])
        self._free(victims[in_ram])
        return len(victims) > 0

    def dead(self, slots: Array) -> Array:
        """Those of these blocks that have been removed, but keep their space for a reader."""
        dead: Array = slots[(self.index.flash[slots] >= 0) & ~self.index.alive(slots)]
        return dead

    def free_dead(self, slots: Array) -> Array:
        """Frees the space of dead blocks whose readers have them in RAM. Returns the others."""
        slots = self.dead(slots)
        for drive, which in list(self.by_drive(slots)):
            if not drive.compacting:  # or it may be moving them
                self._free(slots[which][self.index.ram[slots[which]] >= 0])
        return self.dead(slots)

    def lose(self, drive: Drive) -> Array:
        """Forgets a failed drive's blocks. Returns those that live on in RAM."""
        index, survivors = self.index, [np.empty(0, np.intp)]
        for slots in self.each_on(drive):
            index.flash[slots] = NOWHERE
            slots = slots[index.alive(slots)]
            in_ram = index.ram[slots] >= 0
            index.remove(slots[~in_ram])
            survivors.append(slots[in_ram])
        return np.concatenate(survivors)

    def _point(self, drive: Drive, slots: Array, offsets: Array) -> None:
        self.index.flash[slots] = drive.base + offsets
        alive = slots[self.index.alive(slots)]
        if len(alive):
            drive.record(self.index.record[alive], self.records(drive, alive, time.time_ns()))

    def _erase(self, slots: Array) -> None:
        for drive, which in self.by_drive(slots):
            drive.erase(self.index.record[slots[which]])

    def _free(self, slots: Array) -> None:
        for drive, which in self.by_drive(slots):
            drive.free(*self.extents(drive, slots[which]))
        self.index.flash[slots] = NOWHERE
