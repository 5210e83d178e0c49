"""The drives as one whole: which block lies where, and the record that says so on its drive.

A block's *location* is its drive's number above its offset in that drive's data file. Its *record*
is its entry in the drive's index file, from which a restart learns of it.
"""

from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Births, Offsets, Positions, Sizes
from kvstore.protocol import MAX_KEYS
from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction.victims import Victims
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.format.layout import Records, Seals
from kvstore_server.index import RecordNumbers, Slots
from kvstore_server.space import footprints
from kvstore_server.waiting import Clock

SECOND_NS = 10**9

_MAX_VICTIMS = MAX_KEYS  # at a time, so that the loop never pauses for long


class Stripe:
    def __init__(self, states: BlockStates, drives: list[Drive], wall_clock: Clock) -> None:
        self.states, self.index, self.drives = states, states.index, drives
        self._wall_clock = wall_clock
        # One more column, which takes no room unless the drives are encrypted.
        seal_shape = drives[0].files.coding.record["seal"].shape if drives else (0,)
        self.seals = np.zeros((self.index.max_blocks + 1, *seal_shape), np.uint8)
        self._victims = Victims(self.index, states.may_leave_flash, states.policy.priority)

    @property
    def healthy(self) -> list[Drive]:
        return [drive for drive in self.drives if not drive.fault]

    def by_drive(self, slots: Slots) -> Iterator[tuple[Drive, Positions]]:
        """Each drive that has any of these blocks, and which of them it has."""
        for number, which in self.states.by_drive(slots):
            yield self.drives[number], which

    def extents(self, drive: Drive, slots: Slots) -> tuple[Offsets, Sizes]:
        return self.index.flash[slots] - drive.base, footprints(self.index.size[slots])

    def on(self, drive: Drive, slots: Slots) -> Slots:
        """Those of these blocks that are on the drive."""
        return slots[self.states.on_drive(drive.number, slots)]

    def records(self, slots: Slots, offsets: Offsets, now_ns: int | Births) -> Records:
        """The records of blocks that lie at these offsets. Their checks are added on writing."""
        index = self.index
        records = np.zeros(len(slots), self.drives[0].files.coding.record)
        # The index knows only the second of a block's birth. The fraction is taken from `now_ns`,
        # so that after a restart the blocks of one second are still evicted in order.
        born_ns = index.births(slots).astype(np.int64) * SECOND_NS
        records["born_ns"] = born_ns + np.clip(now_ns - born_ns, 0, SECOND_NS - 1)
        records["writer"] = index.writers(slots)
        records["key"] = index.digests(slots)
        records["checksum"] = index.checksum[slots]
        records["lineage"] = index.lineage(slots).view(records.dtype["lineage"])
        records["lineage"]["cache"] = index.caches(slots)
        records["size"] = index.size[slots]
        records["offset"] = offsets
        records["seal"] = self.seals[slots]
        return records

    def recovered(
        self, drive: Drive, slots: Slots, records: Records, numbers: RecordNumbers
    ) -> None:
        """These blocks have just been added from the drive's records."""
        self.index.record[slots], self.seals[slots] = numbers, records["seal"]
        self.states.set_location(slots, drive.base + records["offset"])

    def written(
        self, drive: Drive, slots: Slots, offsets: Offsets, seals: Seals, numbers: RecordNumbers
    ) -> None:
        """The flusher has written these queued blocks. The next commit writes their records."""
        self.index.record[slots], self.seals[slots] = numbers, seals
        alive = self.index.alive(slots)
        self._record(drive, slots[alive], offsets[alive])
        if not alive.all():  # they were removed during the write
            drive.erase(numbers[~alive])
        self.states.written(slots, drive.base + offsets)
        self._victims.entered(slots)

    def moved(self, drive: Drive, slots: Slots, offsets: Offsets, seals: Seals) -> None:
        """The reclaimer has written these blocks to new places on the same drive."""
        drive.free(*self.extents(drive, slots))
        self.seals[slots] = seals
        alive = self.index.alive(slots)
        self._record(drive, slots[alive], offsets[alive])
        self.states.set_location(slots, drive.base + offsets)

    def renumber(self, drive: Drive, slots: Slots) -> None:
        """Gives new records to these live blocks, whose records lie beyond the drive's limit."""
        index = self.index
        if len(slots):
            drive.supersede(index.record[slots])
            index.record[slots] = drive.records.take(len(slots))
            self._record(drive, slots, index.flash[slots] - drive.base)

    def record_again(self, slots: Slots) -> None:
        for drive, which in self.by_drive(slots):
            if not drive.fault:
                self._record(drive, slots[which], self.index.flash[slots[which]] - drive.base)

    def note_released(self, slots: Slots) -> None:
        self._victims.entered(slots)

    def next_victims(self) -> Slots:
        return self._victims.take(1024, np.ones_like)

    def evict(self, count_bytes: int) -> bool:
        """Takes the lowest priorities off flash. Those in RAM stay there. False if all are held."""
        size, least = self.index.size, count_bytes // _MAX_VICTIMS
        victims = self._victims.take(count_bytes, lambda slots: footprints(size[slots]).clip(least))
        in_ram = self.states.in_ram(victims)
        self.states.evict(victims[~in_ram])
        self.states.leave_flash(victims[in_ram])
        return len(victims) > 0

    def free_removed(self, slots: Slots) -> Slots:
        """Frees the flash space of removed blocks without waiting for their holds to end.

        Returns those whose space is still needed: by a load, or by the reclaimer as it moves them.
        """
        states = self.states
        slots = slots[states.removed(slots) & states.on_flash(slots)]
        for drive, which in list(self.by_drive(slots)):
            if not drive.compacting:
                states.leave_flash(slots[which][states.in_ram(slots[which])])
        return slots[states.on_flash(slots)]

    def _record(self, drive: Drive, slots: Slots, offsets: Offsets) -> None:
        if len(slots):
            now_ns = int(self._wall_clock() * SECOND_NS)
            drive.record(self.index.record[slots], self.records(slots, offsets, now_ns))
