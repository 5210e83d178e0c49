"""Finds room in the arena for blocks that are on their way in, from a put or from flash.

The gentlest cure that works is used:

1. Take free holes.
2. Evict the lowest priorities until enough bytes are free.
3. If the holes are too small, evict up to a sixteenth of the arena more, so that they join up.
4. Move blocks out of one window, to make one large hole.
5. If held blocks, such as pinned ones, have nowhere to go, slide them together.
6. If holds are in the way of all that, wait for some to end.

Only fixed holds and other reservations keep their offsets. So a batch is placed whenever one run
between those has enough bytes that nobody holds, give or take the padding to pages, and those
bytes are not spread too thinly to gather.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from kvstore.arrays import Offsets, Positions, Sizes, batches, round_up, starts_of, total
from kvstore.views import Cursor
from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction import Policy
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import Slots
from kvstore_server.ram.arena import Arena
from kvstore_server.space import LARGE_BYTES, PAGE, footprints, packed, shortest_stretch

_UNPLACED = -1  # in place of an offset

# A slide pauses the loop, so its stretch may be only this many times as long as the hole it makes.
# That is plenty for pins, which take at most half of the arena. Other holds soon end.
_MOST_SLIDE_RATIO = 8
_SHORT_SLIDE_BYTES = 64 << 20  # a stretch up to this long is always allowed

_TURN_S = 0.05  # how long one waiter tries for room before the next one may

_WIPE_CHUNKS = 128  # that a wipe keeps from puts at a time, which is 1/32 of the arena
_WIPE_STEP_BYTES = 8 << 20  # zeroed between two turns of the loop
_MIN_WIPE_BYTES = 2 << 10  # a smaller hole takes as long to zero as one of this size


@dataclass(eq=False)
class Reservation:
    """Extents that no block has yet. Use it in a `with`, whose end frees those not assigned."""

    allocator: "Allocator"
    offsets: Offsets
    lengths: Sizes
    assigned: Positions | None = None  # which of the extents blocks have been given
    disturbed: bool = False  # the arena began to move under it, so bytes written may be lost

    def assign(self, which: Positions, slots: Slots) -> None:
        """Gives some of the extents to the blocks whose bytes they now have. Call it once."""
        self.assigned = which
        self.allocator._assign(slots, self.offsets[which])

    def unassigned(self) -> tuple[Offsets, Sizes]:
        if self.assigned is None:
            return self.offsets, self.lengths
        return np.delete(self.offsets, self.assigned), np.delete(self.lengths, self.assigned)

    def release(self) -> None:
        self.allocator._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Allocator:
    def __init__(self, arena: Arena, states: BlockStates, policy: Policy) -> None:
        self.arena = arena
        self.paused = False  # while it is, no room is given out
        self._space, self._states, self._index = arena.space, states, states.index
        self._victims = Victims(states.index, states.may_leave_ram, policy.ram_priority)
        self._reservations: set[Reservation] = set()
        # A wipe cannot reach reserved space. So what a reservation gives back is zeroed, if that
        # happens during a wipe, or if it was open when one ended.
        self._wiping = False
        self._missed_by_wipe: set[Reservation] = set()
        self._turn = asyncio.Lock()  # those who wait for room queue on this
        self._wanted: dict[object, Sizes] = {}  # by each of them

    @property
    def starved(self) -> bool:
        """Whether someone is waiting for room, which holds are keeping from them."""
        return bool(self._wanted)

    @property
    def has_reservations(self) -> bool:
        return bool(self._reservations)

    def wanted(self) -> list[Sizes]:
        """The lengths that each waiter needs, without repeats."""
        return [
            footprints(sizes) for sizes in {s.tobytes(): s for s in self._wanted.values()}.values()
        ]

    def note_released(self, slots: Slots) -> None:
        """These blocks are no longer kept."""
        self._victims.entered(slots)

    def evict_until_free(self, count_bytes: int) -> bool:
        """False if holds keep that many bytes from being free."""
        if self._space.free < count_bytes:
            self._evict(count_bytes - self._space.free)
        return self._space.free >= count_bytes

    def try_reserve(self, sizes: Sizes) -> Reservation | None:
        """Room for all of these blocks, or None if that would mean waiting."""
        if self.paused:
            return None
        lengths = footprints(sizes)
        if not self.evict_until_free(needed := total(lengths)):
            return None
        reservation = Reservation(self, np.full(len(lengths), _UNPLACED), lengths)
        self._reservations.add(reservation)
        # In the batch's own order, neighbours tend to lie side by side and move as one. But the
        # first blocks may then be scattered over every window that a larger one could have used.
        if not (
            (len(lengths) == 1 and self._fit_in_a_hole(reservation))
            or self._fit(reservation, np.arange(len(lengths)))
            or self._fit(reservation, (-lengths).argsort(kind="stable"))
            or self._fit_as_one(reservation)
        ):
            self._reservations.remove(reservation)
            return None
        self.arena.prepare(reservation.offsets, lengths)
        if needed != total(sizes):
            # The padding after a block counts as in use, so a clear would not zero it. Whatever an
            # earlier block left there must go now.
            padding = lengths - sizes
            self.arena.zero((reservation.offsets + sizes)[padding > 0], padding[padding > 0])
        return reservation

    def try_reserve_alike(self, size: int, most: int) -> Reservation | None:
        """Room for one block of this size, and for up to `most` if holes are free for the rest."""
        reservation = self.try_reserve(np.array([size]))
        if reservation and size < LARGE_BYTES and (more := min(most - 1, self._space.free // size)):
            offsets = self._space.take(np.full(more, size))
            self.arena.prepare(offsets, np.full(len(offsets), size))
            reservation.offsets = np.concatenate((reservation.offsets, offsets))
            reservation.lengths = np.full(len(reservation.offsets), size)
        return reservation

    async def reserve(self, sizes: Sizes, timeout_s: float) -> Reservation | None:
        """Room for all of these blocks, or None if there is none in time.

        Queued blocks are held until the flusher has written them, so this may wait for the flusher.
        Nothing that the flusher waits for may call it.
        """
        if not (reservation := self.try_reserve(sizes)):
            self._wanted[waiter := object()] = sizes
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(timeout_s):
                        while not reservation:
                            reservation = await self._take_turn(sizes)
            finally:
                del self._wanted[waiter]
        return reservation

    def begin_move(self) -> None:
        """Of the arena to a new file; see `relocation.py`."""
        self.arena.begin_move()
        for reservation in self._reservations:
            reservation.disturbed = True

    async def wipe_free_space(self) -> None:
        """Zeroes what removed, evicted and moved blocks have left. Calls must not overlap."""
        self._wiping, chunk = True, 0
        while True:
            (starts, ends), chunk = self._space.take_stale(chunk, _WIPE_CHUNKS)
            if not chunk:
                break
            # The holes stay reserved, or a put could land in one between two steps and be zeroed.
            self._reservations.add(holes := Reservation(self, starts, ends - starts))
            for offsets, lengths in _wipe_steps(holes.offsets, holes.lengths):
                self.arena.zero(offsets, lengths)
                await asyncio.sleep(0)
            self._reservations.remove(holes)
            self._space.give_wiped(holes.offsets, holes.lengths)
            self._states.room_changed.notify()
            await asyncio.sleep(0)
        self._wiping, self._missed_by_wipe = False, set(self._reservations)

    async def until_reservations_wiped(self) -> None:
        """Waits for the puts and loads whose space the last wipe could not reach."""
        missed = set(self._missed_by_wipe)
        await self._states.room_changed.until(lambda: missed.isdisjoint(self._reservations))

    async def _take_turn(self, sizes: Sizes) -> Reservation | None:
        """One waiter tries at a time, or each hold that ends would set them all to work.

        Its turn is short, since there may be room for the next one and never any for this one.
        """
        async with self._turn:
            reservation: Reservation | None = await self._states.room_changed.until(
                lambda: self.try_reserve(sizes), timeout_s=_TURN_S
            )
        return reservation

    def _assign(self, slots: Slots, offsets: Offsets) -> None:
        self._states.enter_ram(slots, offsets)
        self._victims.entered(slots)

    def _release(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        if reservation.assigned is None or len(reservation.assigned) < len(reservation.offsets):
            if self._wiping or reservation in self._missed_by_wipe:
                self.arena.zero(*reservation.unassigned())
            self._space.give(*reservation.unassigned())
        self._missed_by_wipe.discard(reservation)
        self._states.room_changed.notify()

    def _fit_in_a_hole(self, reservation: Reservation) -> bool:
        """The first thing that `_fit` would try for one extent, in half the time."""
        found = self._take(reservation.lengths)
        reservation.offsets[: len(found)] = found
        return len(found) > 0

    def _fit(self, reservation: Reservation, order: Positions) -> bool:
        """Places all of a reservation's extents in this order, making holes as needed, or none."""
        offsets, lengths = reservation.offsets, reservation.lengths
        for which in _large_then_small(lengths, order):
            while len(which := self._place(offsets, lengths, which)):
                if not self._defragment(total(lengths[which]), int(lengths[which].max())):
                    self._space.give(*_placed(reservation))
                    offsets[:] = _UNPLACED
                    return False
        return True

    def _fit_as_one(self, reservation: Reservation) -> bool:
        """Back to back, since where room is tight the first extents may break up what is left."""
        lengths = reservation.lengths
        if len(lengths) == 1:
            return False
        whole = np.array([total(lengths)])
        while not len(start := self._space.take(whole, PAGE)):
            if not self._defragment(whole.item(), whole.item()):
                return False
        order = (-lengths).argsort(kind="stable")  # large ones first, so each starts on a page
        reservation.offsets[order] = start + starts_of(lengths[order])
        return True

    def _place(self, offsets: Offsets, lengths: Sizes, which: Positions) -> Positions:
        """Fills in the offsets of extents that are all large or all small. Returns those left."""
        found = self._take(lengths.take(which))
        offsets[which[: len(found)]] = found
        return which[len(found) :]

    def _take(self, lengths: Sizes) -> Offsets:
        return self._space.take(lengths, PAGE if lengths.item(0) >= LARGE_BYTES else 1)

    def _defragment(self, missing: int, largest: int) -> bool:
        """One step towards holes for `missing` bytes. False if holds leave no way to them."""
        space = self._space
        slack = space.size // 16
        if space.free < missing + slack and self._evict(min(missing, slack)):
            return True
        # Finding a window takes a scan of the index, so try first for one with room to spare.
        roomy, stuck = max(largest, min(missing + space.size // 256, slack)), None
        for length in round_up(roomy, PAGE), round_up(largest, PAGE):
            if window := self._emptiest_window(length):
                stuck = self._move_out(*window)
                if self._index.held(stuck).any():
                    if not (stretch := self._stretch_with_room(length)):
                        continue
                    self._slide(stuck := self._move_out(*stretch), stretch[0])
                return bool(self._index.held(stuck).all()) or self._evict(slack // 4)
        # More room elsewhere may yet let the held blocks out of their window.
        return stuck is not None and self._evict(slack)

    def _evict(self, count_bytes: int) -> bool:
        """Frees this many bytes, lowest priority first, if it can. False if every block is held."""
        # Enough for the next few puts, but never so many small blocks that the loop would pause.
        count_bytes = max(count_bytes, min(self._space.size // 1024, 8 << 20))
        victims = self._victims.take(count_bytes, lambda slots: footprints(self._index.size[slots]))
        if len(victims):
            self._drop(victims)
        return len(victims) > 0

    def _drop(self, slots: Slots) -> None:
        """Takes blocks out of RAM. Those that have no copy on flash leave the node."""
        on_flash = self._states.on_flash(slots)
        self._states.leave_ram(slots[on_flash])
        self._states.evict(slots[~on_flash])

    def _fixed_extents(self) -> tuple[Offsets, Sizes]:
        fixed = self._states.ram_extents(self._states.fixed())
        offsets, lengths = np.hstack([fixed, *map(_placed, self._reservations)])
        return offsets, lengths

    def _emptiest_window(self, length: int) -> tuple[int, int] | None:
        """The start and end of the window with the fewest bytes to move, and none that may not."""
        offsets, lengths = self._fixed_extents()
        start = self._space.emptiest_window(length, offsets, offsets + lengths)
        return None if start is None else (start, start + length)

    def _stretch_with_room(self, length: int) -> tuple[int, int] | None:
        """The shortest that has this much room once its held blocks are slid to its start."""
        index, states = self._index, self._states
        held = index.where(lambda rows: index.held(rows) & states.in_ram(rows))
        movable = states.ram_extents(np.setdiff1d(held, states.fixed()))
        stretch = shortest_stretch(self._space.size, length, movable, self._fixed_extents())
        longest = max(_MOST_SLIDE_RATIO * length, _SHORT_SLIDE_BYTES)
        return stretch if stretch and stretch[1] - stretch[0] <= longest else None

    def _move_out(self, start: int, end: int) -> Slots:
        """Moves a window's blocks to holes elsewhere. Returns those for which there is none."""
        states, ram, size = self._states, self._index.ram, self._index.size
        slots = self._index.where(
            lambda rows: states.in_ram(rows) & (ram[rows] < end) & (ram[rows] + size[rows] > start)
        )
        slots = slots[size[slots].argsort(kind="stable")]
        old, lengths = self._states.ram_extents(slots)
        holes_inside = self._space.take_window(start, end)  # or the blocks could move into them
        new = np.full(len(slots), _UNPLACED)
        for which in _large_then_small(lengths, np.arange(len(slots))):
            self._place(new, lengths, which)
        moved, held = new != _UNPLACED, self._index.held(slots)
        if (held & ~moved).any():  # or the others would take up room elsewhere for nothing
            self._space.give(new[held & moved], lengths[held & moved])
            moved &= ~held
        self._move(slots[moved], new[moved])
        self._space.give(old[moved], lengths[moved])
        self._space.give(*holes_inside)
        stuck: Slots = slots[~moved]
        return stuck

    def _slide(self, slots: Slots, start: int) -> None:
        """Packs all the blocks of a stretch against its start."""
        if len(slots):
            slots = slots[self._index.ram[slots].argsort()]
            old, lengths = self._states.ram_extents(slots)
            self._space.take_window(start, end := old.item(-1) + lengths.item(-1))
            self._move(slots, new := packed(start, lengths))
            gaps = np.append(start, new + lengths)
            widths = np.append(new, end) - gaps
            self._space.give(gaps[widths > 0], widths[widths > 0])

    def _move(self, slots: Slots, offsets: Offsets) -> None:
        """Copies in the order given. A block's new extent may overlap its old one."""
        old, lengths = self._states.ram_extents(slots)
        self.arena.prepare(offsets, lengths)
        Cursor(self.arena.views(old, lengths)).read_into(self.arena.views(offsets, lengths))
        self._states.enter_ram(slots, offsets)


def _large_then_small(lengths: Sizes, order: Positions) -> list[Positions]:
    """Large extents start on a page and small ones are packed, so they are placed apart."""
    large = lengths.take(order) >= LARGE_BYTES
    return [which for which in (order[large], order[~large]) if len(which)]


def _placed(reservation: Reservation) -> tuple[Offsets, Sizes]:
    placed = reservation.offsets != _UNPLACED
    return reservation.offsets[placed], reservation.lengths[placed]


def _wipe_steps(offsets: Offsets, lengths: Sizes) -> Iterator[tuple[Offsets, Sizes]]:
    """Gathers small holes, and cuts up large ones, into steps of about equal work."""
    for run in batches(lengths.clip(min=_MIN_WIPE_BYTES), _WIPE_STEP_BYTES):
        for done in range(0, int(lengths[run].max()), _WIPE_STEP_BYTES):
            yield offsets[run] + done, np.minimum(lengths[run] - done, _WIPE_STEP_BYTES)
