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

All this is done in steps (see `turns.py`). Nearly every request is placed within one turn. One that
needs more, such as a large block among millions of small ones, takes them while it waits: it is the
*long job*. Meanwhile others evict for themselves, or they could use up all that it frees.
"""

import asyncio
import contextlib
from itertools import count, takewhile

import numpy as np

from kvstore.arrays import Positions, Sizes, round_up, starts_of, total
from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction import Policy
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import Slots
from kvstore_server.ram.arena import Arena
from kvstore_server.ram.defragmenter import Defragmenter, large_then_small, place, take
from kvstore_server.ram.reservations import UNPLACED, Reservation, Reservations
from kvstore_server.space import LARGE_BYTES, PAGE, footprints
from kvstore_server.turns import STEP_BLOCKS, Steps, in_one_turn, in_steps, in_turns

_WAIT_S = 0.05  # how long one waiter waits for room before the next one may try
_MOST_VICTIMS = 2 * STEP_BLOCKS  # that one step chooses
_MOST_SLACK_BLOCKS = 1 << 17  # that are evicted only so that holes join up
_MOST_SPARE_BYTES = 16 << 20  # by which a window is longer than it need be


class Allocator:
    def __init__(self, arena: Arena, states: BlockStates, policy: Policy) -> None:
        self.arena = arena
        self.paused = False  # while it is, no room is given out
        self._space, self._states, self._index = arena.space, states, states.index
        self._victims = Victims(states.index, states.may_leave_ram, policy.ram_priority)
        self._victim_bytes = arena.size  # the mean size of the latest victims
        self.reservations = Reservations(arena, states, self._victims.entered)
        self._defragmenter = Defragmenter(arena, states, self.reservations)
        self._cut_short = False  # the last try ran out of time, and so may succeed with more
        self._long_job: Reservation | None = None  # only it may use the defragmenter
        self._claimed_bytes = 0  # of the free ones, by the long job
        self._queue = asyncio.Lock()  # of those who wait for room
        self._wanted: dict[object, Sizes] = {}  # by each of them

    @property
    def starved(self) -> bool:
        """Whether someone is waiting for room, which holds are keeping from them."""
        return bool(self._wanted)

    def wanted(self) -> list[Sizes]:
        """The lengths that each waiter needs, without repeats."""
        return [
            footprints(sizes) for sizes in {s.tobytes(): s for s in self._wanted.values()}.values()
        ]

    def note_released(self, slots: Slots) -> None:
        """These blocks are no longer kept."""
        self._victims.entered(slots)

    def evict_until_free(self, count_bytes: int) -> None:
        """As far as holds and one turn allow."""
        if self._space.free < count_bytes:
            in_one_turn(self._evict(count_bytes - self._space.free))

    def try_reserve(self, sizes: Sizes) -> Reservation | None:
        """Room for all of these blocks, or None if that would mean waiting."""
        self._cut_short = False
        if self.paused:
            return None
        reservation = self.reservations.open(np.full(len(sizes), UNPLACED), footprints(sizes))
        if not in_one_turn(steps := self._find_room(reservation, sizes)):
            steps.close()
            self._cut_short = True
        return _if_placed(reservation)

    def try_reserve_alike(self, size: int, most: int) -> Reservation | None:
        """Room for one block of this size, and for up to `most` if holes are free for the rest."""
        reservation = self.try_reserve(np.array([size]))
        more = min(most - 1, (self._space.free - self._claimed_bytes) // size)
        if reservation and size < LARGE_BYTES and more > 0:
            offsets = self._space.take(lengths := np.full(more, size))
            if self.arena.unmoved(offsets, lengths := lengths[: len(offsets)]):
                self._space.give(offsets, lengths)
                return reservation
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
                            reservation = await self._wait_in_line(sizes)
            finally:
                del self._wanted[waiter]
        return reservation

    def begin_move(self) -> None:
        """Of the arena to a new file; see `relocation.py`."""
        self.arena.begin_move()
        for reservation in self.reservations:
            reservation.disturbed = True

    @property
    def _slack_bytes(self) -> int:
        """How much more than is needed may be evicted, so that holes join up."""
        return min(self._space.size // 16, _MOST_SLACK_BLOCKS * self._victim_bytes)

    async def _wait_in_line(self, sizes: Sizes) -> Reservation | None:
        """One waiter tries at a time, or each hold that ends would set them all to work.

        It waits only briefly, since there may be room for the next one and never any for this one.
        """
        async with self._queue:
            await asyncio.sleep(0)  # its last try may have been in this very turn
            outcome: Reservation | bool = await self._states.room_changed.until(
                lambda: self.try_reserve(sizes) or self._cut_short, timeout_s=_WAIT_S
            )
            if outcome is not True:
                return outcome or None
            if reservation := await self._reserve_in_turns(sizes):
                return reservation
        await asyncio.sleep(_WAIT_S)  # or a hopeless request would keep the loop busy
        return None

    async def _reserve_in_turns(self, sizes: Sizes) -> Reservation | None:
        reservation = self.reservations.open(np.full(len(sizes), UNPLACED), footprints(sizes))
        self._long_job, steps = reservation, self._find_room(reservation, sizes)
        needed = total(reservation.lengths)
        unpaused = takewhile(lambda _: not self.paused, count())  # asked before each step
        try:
            async for _ in in_turns(zip(unpaused, steps, strict=False)):
                self._claimed_bytes = min(self._space.free, needed + self._slack_bytes)
        finally:
            steps.close()
            self._long_job, self._claimed_bytes, placed = None, 0, _if_placed(reservation)
            self._states.room_changed.notify()
        return placed

    def _find_room(self, reservation: Reservation, sizes: Sizes) -> Steps[None]:
        """Places all of a reservation's extents. If it fails or is closed, none is placed."""
        lengths, needed, done = reservation.lengths, total(reservation.lengths), False
        try:
            if self._claimed_bytes:  # never for the long job, which has claimed none at its start
                yield from self._evict(needed + self._claimed_bytes - self._space.free)
            while (short := needed - self._space.free) > 0:
                if not (yield from self._evict(short)):
                    return
            # In the batch's own order, neighbours tend to lie side by side and move as one. But the
            # first blocks may then be scattered over every window that a larger one could use.
            if not (
                (len(lengths) == 1 and self._fit_in_a_hole(reservation))
                or (yield from self._fit(reservation, np.arange(len(lengths))))
                or (yield from self._fit(reservation, (-lengths).argsort(kind="stable")))
                or (yield from self._fit_as_one(reservation))
            ):
                return
            if unmoved := self.arena.unmoved(reservation.offsets, lengths):
                yield from self.arena.prepare(unmoved)
            if needed != total(sizes):
                # The padding after a block counts as in use, so a clear would not zero it. Whatever
                # an earlier block left there must go now.
                padding = lengths - sizes
                self.arena.zero((reservation.offsets + sizes)[padding > 0], padding[padding > 0])
            done = True
        finally:
            if not done:
                reservation.unplace()

    def _fit_in_a_hole(self, reservation: Reservation) -> bool:
        """The first thing that `_fit` would try for one extent, in half the time."""
        found = take(self._space, reservation.lengths)
        reservation.offsets[: len(found)] = found
        return len(found) > 0

    def _fit(self, reservation: Reservation, order: Positions) -> Steps[bool]:
        """Places all of a reservation's extents in this order, making holes as needed, or none."""
        offsets, lengths = reservation.offsets, reservation.lengths
        for which in large_then_small(lengths, order):
            while len(which := place(self._space, offsets, lengths, which)):
                missing, largest = total(lengths[which]), int(lengths[which].max())
                if not (yield from self._defragment(reservation, missing, largest)):
                    reservation.unplace()
                    return False
        return True

    def _fit_as_one(self, reservation: Reservation) -> Steps[bool]:
        """Back to back, since where room is tight the first extents may break up what is left."""
        lengths = reservation.lengths
        if len(lengths) == 1:
            return False
        whole = np.array([total(lengths)])
        while not len(start := self._space.take(whole, PAGE)):
            if not (yield from self._defragment(reservation, whole.item(), whole.item())):
                return False
        order = (-lengths).argsort(kind="stable")  # large ones first, so each starts on a page
        reservation.offsets[order] = start + starts_of(lengths[order])
        return True

    def _defragment(self, job: Reservation, missing: int, largest: int) -> Steps[bool]:
        """One measure towards holes for `missing` bytes. False if holds leave no way to them."""
        space, defragmenter, slack = self._space, self._defragmenter, self._slack_bytes
        if space.free < missing + slack and (yield from self._evict(min(missing, slack))):
            return True
        if self._long_job not in (None, job):
            return False
        # Finding a window is slow, so try first for one with room to spare.
        spare = min(space.size // 256, _MOST_SPARE_BYTES)
        roomy, stuck = max(largest, min(missing + spare, slack)), None
        for length in round_up(roomy, PAGE), round_up(largest, PAGE):
            yield
            if window := defragmenter.emptiest_window(length):
                yield
                stuck = yield from defragmenter.move_out(window)
                if self._index.held(stuck).any():
                    if (beside := (yield from defragmenter.slide(length))) is None:
                        continue
                    stuck = beside
                return bool(self._index.held(stuck).all()) or (yield from self._evict(slack // 4))
        # More room elsewhere may yet let the held blocks out of their window.
        return stuck is not None and (yield from self._evict(slack))

    def _evict(self, count_bytes: int) -> Steps[bool]:
        """Frees this many bytes, lowest priority first, if it can. False if every block is held."""
        ahead = min(self._space.size // 1024, 8 << 20)  # enough for the next few puts
        freed = 0
        while freed < count_bytes:
            yield
            freed += (more := (yield from self._evict_some(max(count_bytes - freed, ahead))))
            if not (more or self._victims.may_have_more):
                break
        return freed > 0

    def _evict_some(self, count_bytes: int) -> Steps[int]:
        """Returns the bytes that it has freed."""
        index, least = self._index, count_bytes // _MOST_VICTIMS
        victims = self._victims.take(count_bytes, lambda s: footprints(index.size[s]).clip(least))
        if len(victims) <= STEP_BLOCKS:
            return self._drop(victims)
        freed = 0
        for slots, ranks in zip(in_steps(victims), in_steps(index.rank[victims]), strict=True):
            yield
            unused = (index.rank[slots] == ranks) & ~index.held(slots)
            freed += self._drop(slots[unused & self._states.may_leave_ram(slots)])
        return freed

    def _drop(self, slots: Slots) -> int:
        """Takes blocks out of RAM, and returns their bytes. Those not on flash leave the node."""
        if freed := total(footprints(self._index.size[slots])):
            self._victim_bytes = freed // len(slots)
            on_flash = self._states.on_flash(slots)
            self._states.leave_ram(slots[on_flash])
            self._states.evict(slots[~on_flash])
        return freed


def _if_placed(reservation: Reservation) -> Reservation | None:
    if len(reservation.offsets) and reservation.offsets.item(0) == UNPLACED:
        reservation.abandon()
        return None
    return reservation
