"""The states of a block, and every change between them.

A block's state has three parts, which change apart from each other. Each arrow below is a method of
`BlockStates`, and no other code changes a state.

Its slot in the index:

                add                remove, evict                    last hold ends
      FREE -------------> ALIVE -------------------> REMOVED -----------------------> FREE
                     lookups find it               lookups miss it        its space is given back

Its copy in RAM:

                      enter_ram
      NOT IN RAM <-----------------> IN RAM
                      leave_ram

Its copy on flash:

                       queue                   written
      NOT ON FLASH -------------> QUEUED -----------------> ON FLASH
            ^                      |  ^                        |
            |                 skip v  | queue                  |
            |                     SKIPPED                      |
            '--------------------------------------------------'
                            leave_flash, lose_flash

QUEUED means that the flusher is to write it. SKIPPED means that no drive could take it; a flush, or
another put of its key, queues it again. A restart finds blocks ON FLASH at once, by `set_location`.

These rules tie the parts together:

1. An ALIVE block is IN RAM, ON FLASH or both. A tier that gives up the last copy evicts the block.
2. A *held* block keeps its slot and stays in RAM. It is never evicted. Gets, views, pins and loads
   each take a `Hold`, and a block is held for as long as it is QUEUED.
3. A hold is *fixed* while another thread or process may be reading the bytes, and then the block
   keeps its offset too. Any other block may be moved within RAM at any `await`.
4. Removing never waits for a hold. The block misses at once, and its record on flash is erased, so
   that a restart cannot bring it back. Only its slot and its space wait for the last hold to end.
   A block that nobody holds goes straight from ALIVE to FREE.
5. A *kept* block is never evicted from its last tier: flash, or RAM on a node without drives. It
   may be removed like any other, and is then no longer kept.
6. A copy on one of the `failed_drives` is ON FLASH only until a scan gets to it, with `lose_flash`.
   Meanwhile the block stays in RAM if it is there. If not, it is *lost*, and lookups hide it.

All this runs on the event loop, so each method is atomic.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import numpy as np

from kvstore.arrays import (
    Births,
    CacheTags,
    Checksums,
    Digests,
    Mask,
    Offsets,
    Positions,
    Sizes,
    distinct,
    total,
)
from kvstore.keys import Keys
from kvstore_server.blocks.directory import Directory
from kvstore_server.eviction import Policy
from kvstore_server.index import (
    OFFSET_BITS,
    Index,
    Locations,
    RecordNumbers,
    Rows,
    Slots,
    Tags,
    sparse_column,
)
from kvstore_server.space import Space, footprints
from kvstore_server.waiting import Signal

# The `ram` and `flash` columns have an offset or a location, or else one of these.
_ABSENT, _QUEUED, _SKIPPED = -1, -2, -3


class DriveSpace(Protocol):
    """What a block gives back to its `Drive`."""

    base: int  # the location of the drive's offset 0

    def erase(self, numbers: RecordNumbers) -> None: ...

    def free(self, offsets: Offsets, lengths: Sizes) -> None: ...


class BlockStates:
    def __init__(
        self, index: Index, policy: Policy, arena_space: Space, drives: Sequence[DriveSpace]
    ) -> None:
        self.index = index
        self.evicted_blocks = 0  # ever
        self.blocks_when_full = 0  # how many there were at the latest eviction
        self.removed_blocks = 0  # that are REMOVED now
        self.kept_removals = 0  # grows whenever kept blocks are removed
        # Kept blocks that went for want of a drive, which may bring them back. `Keeps` empties it.
        self.lost_kept: list[tuple[Slots, Digests]] = []
        self.queued_bytes = 0
        self.skipped_blocks = 0  # that are ALIVE and SKIPPED
        self.failed_drives: list[int] = []  # the numbers of those whose blocks are being forgotten
        self.unconfirmed_blocks = 0
        self._confirmed: Mask | None = None  # by slot, while any block may be unconfirmed
        # Notified when a hold ends or RAM is freed, since a wait for room may then be over.
        self.room_changed = Signal()
        self.policy, self._arena_space, self._drives = policy, arena_space, drives
        self.ram_directory = Directory(index, index.ram)
        self.drive_directories = [Directory(index, index.flash, drive.base) for drive in drives]
        self._fixed_holds: set[Hold] = set()
        index.ram[0] = index.flash[0] = _ABSENT  # a miss is in no tier

    # Which state each block is in. `Index.alive` and `Index.held` tell the rest.

    def removed(self, slots: Rows) -> Mask:
        return self.index.held(slots) & ~self.index.alive(slots)

    def in_ram(self, slots: Rows) -> Mask:
        return self.index.ram[slots] >= 0

    def one_in_ram(self, slot: int) -> bool:
        return bool(self.index.ram.item(slot) >= 0)

    def on_flash(self, slots: Rows) -> Mask:
        return self.index.flash[slots] >= 0

    def queued(self, slots: Rows) -> Mask:
        queued: Mask = self.index.flash[slots] == _QUEUED
        return queued

    def skipped(self, slots: Rows) -> Mask:
        skipped: Mask = self.index.flash[slots] == _SKIPPED
        return skipped

    def on_drive(self, number: int, slots: Rows) -> Mask:
        on_drive: Mask = self.index.flash[slots] >> OFFSET_BITS == number
        return on_drive

    def lost(self, slots: Rows) -> Mask:
        return self._on_failed_drive(slots) & ~self.in_ram(slots)

    def may_leave_node(self, slots: Rows) -> Mask:
        """Which blocks may be evicted once nobody holds them. The next two say so for a tier."""
        return self.index.alive(slots) & ~self.index.kept[slots]

    def may_leave_flash(self, slots: Rows) -> Mask:
        return self.on_flash(slots) & ~self.index.kept[slots]

    def may_leave_ram(self, slots: Rows) -> Mask:
        if self.failed_drives:
            return self.in_ram(slots) & ~self._on_failed_drive(slots)
        return self.in_ram(slots) if self._drives else self.in_ram(slots) & ~self.index.kept[slots]

    def fixed(self) -> Slots:
        """The blocks that may not be moved within RAM, some perhaps more than once."""
        slots = np.concatenate([np.empty(0, np.intp), *(hold.slots for hold in self._fixed_holds)])
        return slots[self.in_ram(slots)]

    def ram_extents(self, slots: Slots) -> tuple[Offsets, Sizes]:
        return self.index.ram[slots], footprints(self.index.size[slots])

    def by_drive(self, slots: Slots) -> Iterator[tuple[int, Positions]]:
        """The number of each drive that has any of these blocks, and which of them it has."""
        if not self._drives:
            return
        numbers = self.index.flash[slots] >> OFFSET_BITS
        for number in np.bincount(numbers[numbers >= 0]).nonzero()[0].tolist():
            yield number, (numbers == number).nonzero()[0]

    # The slot.

    def add(
        self,
        keys: Keys,
        sizes: Sizes,
        checksums: Checksums,
        writers: Tags | int,
        born: Births | int,
        caches: CacheTags | int = 0,
    ) -> Slots:
        """Adds distinct, new keys. The caller must put the blocks in a tier before it awaits."""
        slots = self.index.add(keys.digests, sizes, checksums, keys.lineage, writers, born, caches)
        self.index.ram[slots] = self.index.flash[slots] = _ABSENT
        self.index.holds[slots] = 0  # which faults its pages in one by one, not all in a first get
        if self._confirmed is not None:
            self._confirmed[slots] = True
        return slots

    def remove(self, slots: Slots) -> None:
        """Removes distinct, live blocks, whether or not they are held."""
        if len(slots):
            self._erase_records(slots)
            self.index.remove(slots)
            if self.skipped_blocks:
                self.skipped_blocks -= _count(self.skipped(slots))
            if self.unconfirmed_blocks:
                self.unconfirmed_blocks -= _count(self.unconfirmed(slots))
            if np.count_nonzero(self.index.kept.take(slots)):
                self.release(slots)
                self.kept_removals += 1
            self.removed_blocks += len(slots)
            self._free(slots[~self.index.held(slots)])

    def evict(self, slots: Slots) -> None:
        """Removes blocks for lack of room."""
        if len(slots):
            self.evicted_blocks += len(slots)
            self.blocks_when_full = self.index.count
            self._lose(slots)

    def hold(self, slots: Slots, *, fixed: bool = True) -> "Hold":
        self._count_hold(slots)
        hold = Hold(self, slots)
        if fixed:
            hold.fix()
        return hold

    def keep(self, slots: Slots) -> None:
        self.index.kept[slots] = True

    def release(self, slots: Slots) -> None:
        """The blocks are no longer kept."""
        self.index.kept[slots] = False

    # Whether a cluster may have erased the block while this node was stopped.

    @property
    def awaits_confirmation(self) -> bool:
        return self._confirmed is not None

    def unconfirmed(self, slots: Rows) -> Mask:
        if self._confirmed is None:
            return np.zeros_like(self.index.kept[slots])
        return ~self._confirmed[slots]

    def doubt_all(self) -> None:
        """All present blocks are unconfirmed until `confirm_all`. Those added later are not."""
        self._confirmed = sparse_column(self.index.max_blocks + 1, np.bool_)
        self._confirmed[0], self.unconfirmed_blocks = True, self.index.count

    def doubt(self, slots: Slots) -> None:
        """These blocks, which have just been added, are as old as any that are unconfirmed."""
        if self._confirmed is not None:
            self._confirmed[slots] = False
            self.unconfirmed_blocks += len(slots)

    def confirm_all(self) -> None:
        self._confirmed, self.unconfirmed_blocks = None, 0

    # The copy in RAM.

    def enter_ram(self, slots: Slots, offsets: Offsets) -> None:
        """The blocks' bytes now lie at these offsets. Also for blocks that have been moved."""
        self.index.ram[slots] = offsets
        self.ram_directory.entered(slots)

    def leave_ram(self, slots: Slots) -> None:
        """Frees the extents of blocks that are IN RAM and not held."""
        self._arena_space.give(*self.ram_extents(slots))
        self.index.ram[slots] = _ABSENT
        self.room_changed.notify()

    # The copy on flash.

    def queue(self, slots: Slots) -> None:
        """Takes distinct, live blocks that are IN RAM, and neither ON FLASH nor QUEUED."""
        if self.skipped_blocks:
            self.skipped_blocks -= _count(self.skipped(slots))
        self.index.flash[slots] = _QUEUED
        self.queued_bytes += total(footprints(self.index.size[slots]))
        self._count_hold(slots)

    def written(self, slots: Slots, locations: Locations) -> None:
        self.set_location(slots, locations)
        self._dequeue(slots)

    def skip(self, slots: Slots) -> None:
        self.index.flash[slots] = _SKIPPED
        self.skipped_blocks += _count(self.index.alive(slots))
        self._dequeue(slots)

    def set_location(self, slots: Slots, locations: Locations) -> None:
        """For blocks that a restart has found on a drive, or that have been moved on one."""
        self.index.flash[slots] = locations
        for directory in self.drive_directories:
            directory.entered(slots)

    def leave_flash(self, slots: Slots) -> None:
        """Gives up the blocks' records and extents. They must be IN RAM."""
        self._erase_records(slots[self.index.alive(slots)])  # a REMOVED block has no record left
        self._free_flash(slots)

    def lose_flash(self, slots: Slots) -> None:
        """Forgets copies whose drive has failed or shrunk, and so has nothing to take back.

        The blocks that are not IN RAM are removed.
        """
        self.index.flash[slots] = _ABSENT
        self._lose(slots[self.index.alive(slots) & ~self.in_ram(slots)])

    def _on_failed_drive(self, slots: Rows) -> Mask:
        numbers = self.index.flash[slots] >> OFFSET_BITS
        return np.isin(numbers, self.failed_drives, kind="sort")

    def _lose(self, slots: Slots) -> None:
        # RAM evicts a kept block too, if its drive has failed and no other could take it.
        if len(kept := slots[self.index.kept.take(slots)]):
            self.lost_kept.append((kept, self.index.digests(kept)))
        self.remove(slots)

    def _count_hold(self, slots: Slots) -> None:
        # A slot that appears twice is counted once, here and in `_end_hold` alike.
        self.index.holds[slots] = self.index.holds.take(slots) + 1

    def _end_hold(self, slots: Slots) -> None:
        index = self.index
        index.holds[slots] = left = index.holds.take(slots) - 1
        if self.removed_blocks:
            self._free(distinct(slots[(left == 0) & ~index.alive(slots)]))
        self.room_changed.notify()

    def _dequeue(self, slots: Slots) -> None:
        self.queued_bytes -= total(footprints(self.index.size[slots]))
        self._end_hold(slots)

    def _free(self, slots: Slots) -> None:
        if len(slots):
            self.leave_ram(slots[self.in_ram(slots)])
            self._free_flash(slots)
            self.index.free(slots)
            self.removed_blocks -= len(slots)

    def _erase_records(self, slots: Slots) -> None:
        for number, which in self.by_drive(slots):
            self._drives[number].erase(self.index.record[slots[which]])

    def _free_flash(self, slots: Slots) -> None:
        index = self.index
        for number, which in self.by_drive(slots):
            drive, there = self._drives[number], slots[which]
            drive.free(index.flash[there] - drive.base, footprints(index.size[there]))
        index.flash[slots] = _ABSENT


def _count(mask: Mask) -> int:
    return int(np.count_nonzero(mask))


class Hold:
    """Keeps blocks from being evicted until it is released, which must happen exactly once."""

    __slots__ = ("_states", "slots")

    def __init__(self, states: BlockStates, slots: Slots) -> None:
        """Get one from `BlockStates.hold`."""
        self.slots = slots
        self._states: BlockStates | None = states

    def fix(self) -> None:
        """From now on the blocks also keep their offsets in RAM."""
        assert self._states, "this hold has been released already"
        self._states._fixed_holds.add(self)

    def extend(self, slots: Slots) -> None:
        """Takes sorted blocks that it lacks. Its own must be sorted too, and they stay so."""
        assert self._states, "this hold has been released already"
        self._states._count_hold(slots)
        self.slots = np.insert(self.slots, self.slots.searchsorted(slots), slots)

    def shrink(self, staying: Mask) -> None:
        """Releases the other blocks."""
        assert self._states, "this hold has been released already"
        self.slots, ended = self.slots[staying], self.slots[~staying]
        self._states._end_hold(ended)

    def release(self) -> None:
        states, self._states = self._states, None
        assert states, "this hold has been released already"
        states._fixed_holds.discard(self)
        states._end_hold(self.slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
