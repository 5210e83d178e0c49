"""The RAM tier: one shared-memory arena, in which each block is one extent."""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from time import monotonic

import numpy as np

from kvstore import memory
from kvstore.arrays import Array, joined, round_up, spans, total
from kvstore.views import Cursor
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import NOWHERE, Index
from kvstore_server.space import LARGE_BYTES, PAGE, Space, footprints
from kvstore_server.waiting import Signal


@dataclass(eq=False)
class Reservation:
    """Room for blocks that are on their way in. An offset is NOWHERE until it has been found."""

    offsets: Array
    lengths: Array


class Ram:
    def __init__(self, size: int, index: Index) -> None:
        size -= size % PAGE
        self.fd = memory.create("kvstore-arena", size)
        self.memory = memory.attach_for_writing(self.fd)
        memory.forbid_new_writers(self.fd)
        self.space = Space(size)
        self.changed = Signal()
        self._index = index
        self._victims = Victims(index, lambda slots: index.ram[slots] >= 0, index.ram_rank)
        self._reservations: set[Reservation] = set()
        self._line = asyncio.Lock()
        index.on_free.append(self._drop)
        index.on_release.append(self.changed.notify)

    @property
    def starved(self) -> bool:
        """Whether someone is waiting for room that holds are keeping from them."""
        return self._line.locked()

    async def reserve(self, sizes: Array, deadline: float) -> Reservation | None:
        """Room for all of these blocks, or None at the deadline. Follow it with `settle`."""
        lengths = footprints(sizes)
        reservation = self._try_reserve(lengths)
        if reservation is None:
            # Only the first in line tries again, or each release would set off a stampede.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline - monotonic()), self._line:
                    reservation = await self.changed.until(lambda: self._try_reserve(lengths))
        if reservation and total(lengths) != total(sizes):
            # An earlier block's bytes would outlast its erasure there.
            padding = lengths - sizes
            self.zero((reservation.offsets + sizes)[padding > 0], padding[padding > 0])
        return reservation

    def settle(self, reservation: Reservation, which: Array, slots: Array) -> None:
        """Gives some of the reserved extents to blocks, and frees the others."""
        self._reservations.remove(reservation)
        self._index.ram[slots] = reservation.offsets[which]
        self._victims.entered(slots)
        if len(which) < len(reservation.offsets):
            reservation.offsets[which] = NOWHERE
            self._give_back(reservation)
        self.changed.notify()

    def cancel(self, reservation: Reservation) -> None:
        """Frees a reservation, unless it has been settled."""
        if reservation in self._reservations:
            self.settle(reservation, np.empty(0, np.intp), np.empty(0, np.intp))

    def reserve_holes(self, start: int, end: int) -> Reservation:
        """All the free space in a window. Follow it with `cancel`."""
        self._reservations.add(reservation := Reservation(*self.space.seize(start, end)))
        return reservation

    def zero(self, offsets: Array, lengths: Array) -> None:
        arena = np.asarray(self.memory)
        for start, end in joined(offsets, lengths):
            arena[start:end] = 0

    def close(self) -> None:
        os.close(self.fd)

    def _try_reserve(self, lengths: Array) -> Reservation | None:
        space, needed = self.space, total(lengths)
        if space.free < needed:
            self._evict(needed - space.free)
            if space.free < needed:
                return None
        reservation = Reservation(np.full(len(lengths), NOWHERE), lengths)
        self._reservations.add(reservation)
        while missing := self._place(reservation):
            if not self._defragment(missing, int(lengths[reservation.offsets < 0].max())):
                self._reservations.remove(reservation)
                self._give_back(reservation)
                return None
        return reservation

    def _defragment(self, missing: int, largest: int) -> bool:
        """One step towards holes for `missing` bytes. False if holds leave no way to them."""
        space = self.space
        spare = space.size // 16
        if space.free < missing + spare and self._evict(min(missing, spare)):
            return True  # a little more eviction is cheaper than moving blocks
        for length in max(largest, min(missing + space.size // 256, spare)), largest:
            if window := self._emptiest_window(round_up(length, PAGE)):
                if len(stuck := self._move_out(*window)) and not self._evict(spare // 4):
                    self._expel(stuck)
                return True
        return False

    def _place(self, reservation: Reservation) -> int:
        """Finds holes for the extents that have none. Returns how many bytes are still without."""
        offsets, lengths = reservation.offsets, reservation.lengths
        unplaced, missing = (offsets < 0).nonzero()[0], 0
        large = lengths.take(unplaced) >= LARGE_BYTES
        for kind, align in (True, PAGE), (False, 1):
            if kind in large.tobytes():
                wanted = lengths.take(todo := unplaced[large == kind])
                found = self.space.take(wanted, align)
                offsets[todo[: len(found)]] = found
                missing += total(wanted[len(found) :])
        return missing

    def _give_back(self, reservation: Reservation) -> None:
        placed = reservation.offsets >= 0
        self.space.give(reservation.offsets[placed], reservation.lengths[placed])

    def _evict(self, count_bytes: int) -> bool:
        count_bytes = max(count_bytes, self.space.size // 1024)
        victims = self._victims.take(count_bytes, lambda slots: footprints(self._index.size[slots]))
        self._index.leave_ram(victims)
        self._expel(victims)
        return len(victims) > 0

    def _expel(self, slots: Array) -> None:
        on_flash = self._index.flash[slots] >= 0
        self._drop(slots[on_flash])
        self._index.evict(slots[~on_flash])

    def _drop(self, slots: Array) -> None:
        slots = slots[self._index.ram[slots] >= 0]
        self.space.give(*self._extents(slots))
        self._index.ram[slots] = NOWHERE
        self.changed.notify()

    def _extents(self, slots: Array) -> tuple[Array, Array]:
        return self._index.ram[slots], footprints(self._index.size[slots])

    def _emptiest_window(self, length: int) -> tuple[int, int] | None:
        index = self._index
        fixed = [self._extents(index.where(lambda s: (index.holds[s] > 0) & (index.ram[s] >= 0)))]
        fixed += [
            (r.offsets[r.offsets >= 0], r.lengths[r.offsets >= 0]) for r in self._reservations
        ]
        offsets, lengths = np.hstack(fixed)
        start = self.space.emptiest_window(length, offsets, offsets + lengths)
        return None if start is None else (start, start + length)

    def _move_out(self, start: int, end: int) -> Array:
        """Moves a window's blocks to holes elsewhere. Returns those for which there is none."""
        ram, size = self._index.ram, self._index.size
        slots = self._index.where(
            lambda s: (ram[s] >= 0) & (ram[s] < end) & (ram[s] + size[s] > start)
        )
        slots = slots[size[slots].argsort(kind="stable")]
        old, lengths = self._extents(slots)
        seized = self.space.seize(start, end)
        self._place(new := Reservation(np.full(len(slots), NOWHERE), lengths))
        moved = new.offsets >= 0
        source = Cursor(spans(self.memory, old[moved], lengths[moved]))
        source.read_into(spans(self.memory, new.offsets[moved], lengths[moved]))
        ram[slots[moved]] = new.offsets[moved]
        self.space.give(old[moved], lengths[moved])
        self.space.give(*seized)
        stuck: Array = slots[~moved]
        return stuck
