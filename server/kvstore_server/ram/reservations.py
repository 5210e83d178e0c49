"""The room in the arena that is neither free nor a block's, and the wipe that must not miss it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from kvstore.arrays import Offsets, Positions, Sizes, batches
from kvstore_server.blocks.states import BlockStates
from kvstore_server.index import Slots
from kvstore_server.ram.arena import Arena
from kvstore_server.turns import in_turns, pace

UNPLACED = -1  # in place of an offset

_WIPE_CHUNKS = 128  # that a wipe keeps from puts at a time, which is at most 1/32 of the arena
_WIPE_STEP_BYTES = 8 << 20
_MIN_WIPE_BYTES = 2 << 10  # a smaller hole takes as long to zero as one of this size


@dataclass(eq=False)
class Reservation:
    """Extents that no block has yet. Use it in a `with`, whose end frees those not assigned."""

    _owner: "Reservations"
    offsets: Offsets
    lengths: Sizes
    assigned: Positions | None = None  # which of the extents blocks have been given
    disturbed: bool = False  # the arena began to move under it, so bytes written may be lost

    def assign(self, which: Positions, slots: Slots) -> None:
        """Gives some of the extents to the blocks whose bytes they now have. Call it once."""
        self.assigned = which
        self._owner._assign(slots, self.offsets[which])

    def unassigned(self) -> tuple[Offsets, Sizes]:
        if self.assigned is None:
            return self.offsets, self.lengths
        return np.delete(self.offsets, self.assigned), np.delete(self.lengths, self.assigned)

    def placed(self) -> tuple[Offsets, Sizes]:
        """While room is being found for it, some extents are UNPLACED."""
        placed = self.offsets != UNPLACED
        return self.offsets[placed], self.lengths[placed]

    def unplace(self) -> None:
        """Frees its extents, but leaves it open for another try."""
        self._owner._give_back(self, *self.placed())
        self.offsets[:] = UNPLACED

    def abandon(self) -> None:
        """Ends one that was never handed out. Unlike `release`, it wakes nobody."""
        self.unplace()
        self._owner._end(self)

    def release(self) -> None:
        self._owner._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Reservations:
    def __init__(self, arena: Arena, states: BlockStates, entered: Callable[[Slots], None]) -> None:
        """`entered` is told of the blocks that are assigned room."""
        self._arena, self._space, self._states, self._entered = arena, arena.space, states, entered
        self._open: set[Reservation] = set()
        # A wipe cannot reach reserved space. So what a reservation gives back is zeroed, if that
        # happens during a wipe, or if it was open when one ended.
        self._wiping = False
        self._missed_by_wipe: set[Reservation] = set()

    def __bool__(self) -> bool:
        return bool(self._open)

    def __iter__(self) -> Iterator[Reservation]:
        return iter(self._open)

    def open(self, offsets: Offsets, lengths: Sizes) -> Reservation:
        self._open.add(reservation := Reservation(self, offsets, lengths))
        return reservation

    async def wipe_free_space(self) -> None:
        """Zeroes what removed, evicted and moved blocks have left. Calls must not overlap."""
        self._wiping, chunk = True, 0
        while True:
            await pace()
            (starts, ends), chunk = self._space.take_stale(chunk, _WIPE_CHUNKS)
            if not chunk:
                break
            # The holes stay reserved, or a put could land in one between two steps and be zeroed.
            holes = self.open(starts, ends - starts)
            async for offsets, lengths in in_turns(_wipe_steps(holes.offsets, holes.lengths)):
                self._arena.zero(offsets, lengths)
            self._end(holes)
            self._space.give_wiped(holes.offsets, holes.lengths)
            self._states.room_changed.notify()
        self._wiping, self._missed_by_wipe = False, set(self._open)

    async def until_wiped(self) -> None:
        """Waits for the puts and loads whose space the last wipe could not reach."""
        missed = set(self._missed_by_wipe)
        await self._states.room_changed.until(lambda: missed.isdisjoint(self._open))

    def _assign(self, slots: Slots, offsets: Offsets) -> None:
        self._states.enter_ram(slots, offsets)
        self._entered(slots)

    def _release(self, reservation: Reservation) -> None:
        if reservation.assigned is None or len(reservation.assigned) < len(reservation.offsets):
            self._give_back(reservation, *reservation.unassigned())
        self._end(reservation)
        self._states.room_changed.notify()

    def _give_back(self, reservation: Reservation, offsets: Offsets, lengths: Sizes) -> None:
        if self._wiping or reservation in self._missed_by_wipe:
            self._arena.zero(offsets, lengths)
        self._space.give(offsets, lengths)

    def _end(self, reservation: Reservation) -> None:
        self._open.remove(reservation)
        self._missed_by_wipe.discard(reservation)


def _wipe_steps(offsets: Offsets, lengths: Sizes) -> Iterator[tuple[Offsets, Sizes]]:
    """Gathers small holes, and cuts up large ones, into steps of about equal work."""
    for run in batches(lengths.clip(min=_MIN_WIPE_BYTES), _WIPE_STEP_BYTES):
        for done in range(0, int(lengths[run].max()), _WIPE_STEP_BYTES):
            yield offsets[run] + done, np.minimum(lengths[run] - done, _WIPE_STEP_BYTES)
