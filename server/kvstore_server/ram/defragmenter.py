"""Makes one large hole in the arena, by moving blocks out of a window or sliding them together.

It works in steps (see `turns.py`), and meanwhile reserves what is free in the window, or other puts
would fill it. A block may be removed, held or fixed between two steps, so each step looks again.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Offsets, Positions, Sizes, among, batches, distinct, total
from kvstore.views import Cursor
from kvstore_server.blocks.states import BlockStates
from kvstore_server.index import Slots
from kvstore_server.ram.arena import Arena
from kvstore_server.ram.reservations import UNPLACED, Reservation, Reservations
from kvstore_server.space import LARGE_BYTES, PAGE, Extents, Space, join, packed, shortest_stretch
from kvstore_server.turns import Steps

Window = tuple[int, int]  # a start and an end

# A slide is slow, so its stretch may be only this many times as long as the hole it makes.
# That is plenty for pins, which take at most half of the arena. Other holds soon end.
_MOST_SLIDE_RATIO = 8
_SHORT_SLIDE_BYTES = 64 << 20  # a stretch up to this long is always allowed

_STEP_BYTES = 8 << 20  # that one step moves, unless a block is larger
_MIN_MOVE_BYTES = 4 << 10  # a smaller block takes as long to move as one of this size
_NONE: Slots = np.empty(0, np.intp)


class Defragmenter:
    """Only one caller may be between the steps of its methods at a time."""

    def __init__(self, arena: Arena, states: BlockStates, reservations: Reservations) -> None:
        self._arena, self._space, self._reservations = arena, arena.space, reservations
        self._states, self._index, self._directory = states, states.index, states.ram_directory

    def emptiest_window(self, length: int) -> Window | None:
        """One with few bytes to move, and none that may not be. It searches a bounded part."""
        low, middle, high = self._directory.where_to_look(self._space.size, length)
        start, end = self._space.span_around(middle)
        low, high = max(low, min(start, middle - length)), min(high, max(end, middle + length))
        offsets, lengths = self._fixed_extents()
        self._directory.note_window(length)
        found = self._space.emptiest_window(length, offsets, offsets + lengths, low, high)
        return None if found is None else (found, found + length)

    def move_out(self, window: Window) -> Steps[Slots]:
        """Moves a window's blocks to holes elsewhere. Returns those that have to stay."""
        with self._reserving(window) as holes:
            return (yield from self._move_out(window, holes))

    def slide(self, length: int) -> Steps[Slots | None]:
        """Gathers a hole from between held blocks. Returns the blocks that have stayed beside it.

        None if no stretch has that much room.
        """
        if not (stretch := (yield from self._stretch_with_room(length))):
            return None
        with self._reserving(stretch) as holes:
            stuck = yield from self._move_out(stretch, holes)
            whole = _offsets_and_lengths(np.array([stretch]).T)
            yield from self._arena.prepare(self._arena.unmoved(*whole))
            stuck, start = self._directory.still_in(distinct(stuck), *stretch), stretch[0]
            for slots in self._steps(stuck[self._index.ram[stuck].argsort()]):
                yield
                self._space.give(holes.offsets, holes.lengths)
                start = self._pack(self._directory.still_in(slots, start, stretch[1]), start)
                holes.offsets, holes.lengths = self._space.take_window(*stretch)
        return stuck

    @contextlib.contextmanager
    def _reserving(self, window: Window) -> Iterator[Reservation]:
        holes = self._reservations.open(*self._space.take_window(*window))
        try:
            yield holes
        finally:
            holes.abandon()
            self._space.join_up(*window)

    def _move_out(self, window: Window, holes: Reservation) -> Steps[Slots]:
        stuck = [_NONE]
        for found in self._directory.blocks(*window):
            for slots in self._steps(found):
                yield
                while True:
                    _add(holes, *self._space.take_window(*window))  # or blocks could move there
                    slots = self._directory.still_in(slots, *window)
                    moving, new = self._find_room(slots)
                    old, lengths = self._states.ram_extents(moving)
                    if not (unmoved := self._arena.unmoved(new, lengths)):
                        break
                    self._space.give(new, lengths)
                    yield from self._arena.prepare(unmoved)
                self._move(moving, new)
                self._vacate(old, lengths, window, holes)
                stuck.append(self._directory.still_in(slots, *window))
            yield
        return np.concatenate(stuck)

    def _vacate(self, offsets: Offsets, lengths: Sizes, window: Window, holes: Reservation) -> None:
        """What sticks out of the window is freed at once, so that a wipe cannot pass it by."""
        extents = np.array((offsets, offsets + lengths))
        outside = np.hstack((extents.clip(max=window[0]), extents.clip(min=window[1])))
        self._space.give(*_offsets_and_lengths(outside))
        _add(holes, *_offsets_and_lengths(extents.clip(*window)))

    def _find_room(self, slots: Slots) -> tuple[Slots, Offsets]:
        """Those of these blocks that can move now, and the extents that are taken for them."""
        slots = self._not_fixed(slots)
        slots = slots[self._index.size[slots].argsort(kind="stable")]
        _, lengths = self._states.ram_extents(slots)
        new = np.full(len(slots), UNPLACED)
        for which in large_then_small(lengths, np.arange(len(slots))):
            place(self._space, new, lengths, which)
        moved, held = new != UNPLACED, self._index.held(slots)
        if (held & ~moved).any():  # or the others would take up room elsewhere for nothing
            self._space.give(new[held & moved], lengths[held & moved])
            moved &= ~held
        return slots[moved], new[moved]

    def _stretch_with_room(self, length: int) -> Steps[Window | None]:
        """The shortest that has this much room once its held blocks are slid to its start."""
        states, held = self._states, [_NONE]
        low, high = self._directory.area(size := self._space.size)
        for slots in self._directory.blocks(low, high):
            held.append(slots[self._index.held(slots)])
            yield
        slots = self._not_fixed(distinct(np.concatenate(held)))
        movable = states.ram_extents(slots[states.in_ram(slots)])
        # Nothing is known of the blocks outside the area, so all there counts as fixed.
        outside = np.array(((0, high), (low, size - high)))
        offsets, lengths = np.hstack((self._fixed_extents(), outside[:, outside[1] > 0]))
        stretch = shortest_stretch(size, length, movable, (offsets, lengths))
        longest = max(_MOST_SLIDE_RATIO * length, _SHORT_SLIDE_BYTES)
        return stretch if stretch and stretch[1] - stretch[0] <= longest else None

    def _pack(self, slots: Slots, start: int) -> int:
        """Packs blocks against `start`, unless another is in their way. Returns where they end."""
        if not len(slots):
            return start
        slots = slots[self._index.ram[slots].argsort()]
        old, lengths = self._states.ram_extents(slots)
        holes = self._space.take_window(start, end := old.item(-1) + lengths.item(-1))
        alone = old.item(0) >= start and total(holes[1]) + total(lengths) == end - start
        if not alone or len(self._not_fixed(slots)) < len(slots):
            self._space.give(*holes)
            return end
        self._move(slots, new := packed(start, lengths))
        gaps = np.append(start, new + lengths)
        widths = np.append(new, end) - gaps
        self._space.give(gaps[widths > 0], widths[widths > 0])
        return int(gaps[-1])

    def _move(self, slots: Slots, offsets: Offsets) -> None:
        """Copies in the order given. A block's new extent may overlap its old one."""
        old, lengths = self._states.ram_extents(slots)
        Cursor(self._arena.views(old, lengths)).read_into(self._arena.views(offsets, lengths))
        self._states.enter_ram(slots, offsets)

    def _steps(self, slots: Slots) -> list[Slots]:
        costs = self._index.size[slots].clip(min=_MIN_MOVE_BYTES)
        return [slots[run] for run in batches(costs, _STEP_BYTES)]

    def _not_fixed(self, slots: Slots) -> Slots:
        return slots[~among(slots, np.sort(self._states.fixed()))]

    def _fixed_extents(self) -> tuple[Offsets, Sizes]:
        fixed = self._states.ram_extents(self._states.fixed())
        offsets, lengths = np.hstack([fixed, *(each.placed() for each in self._reservations)])
        return offsets, lengths


def large_then_small(lengths: Sizes, order: Positions) -> list[Positions]:
    """Large extents start on a page and small ones are packed, so they are placed apart."""
    large = lengths.take(order) >= LARGE_BYTES
    return [which for which in (order[large], order[~large]) if len(which)]


def place(space: Space, offsets: Offsets, lengths: Sizes, which: Positions) -> Positions:
    """Fills in the offsets of extents that are all large or all small. Returns those left."""
    found = take(space, lengths.take(which))
    offsets[which[: len(found)]] = found
    return which[len(found) :]


def take(space: Space, lengths: Sizes) -> Offsets:
    return space.take(lengths, PAGE if lengths.item(0) >= LARGE_BYTES else 1)


def _add(holes: Reservation, offsets: Offsets, lengths: Sizes) -> None:
    if len(offsets):
        offsets, lengths = np.hstack(((holes.offsets, holes.lengths), (offsets, lengths)))
        starts, ends = join(np.array((offsets, offsets + lengths)))
        holes.offsets, holes.lengths = starts, ends - starts


def _offsets_and_lengths(extents: Extents) -> tuple[Offsets, Sizes]:
    """Of those that are not empty."""
    starts, ends = extents[:, extents[1] > extents[0]]
    return starts, ends - starts
