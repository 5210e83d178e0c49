"""Removes blocks on request or by age: deletes, clears and expiry.

A delete only removes its blocks. A clear also *erases* them, in three steps:

1. `Visibility` hides them at once, and bars puts that were under way.
2. A scan removes them from the index, a little at a time, so that other calls go on.
3. All free space is *wiped* with zeros, in RAM and on the drives. Nothing tracks which holes had
   which blocks, so this also covers those that were evicted, moved or deleted earlier.

Expiry is a regular scan like that of step 2, after which free space is wiped too.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace

import numpy as np

from kvstore.arrays import Digests, Mask, distinct
from kvstore.names import UNKNOWN
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.selection import EVERY_BLOCK, Selection
from kvstore_server.blocks.states import BlockStates
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.flash import Flash
from kvstore_server.index import Rows, Slots
from kvstore_server.ram import Allocator
from kvstore_server.turns import in_turns
from kvstore_server.waiting import Clock, Signal, Tasks

EXPIRE_EVERY_S = 60.0  # or a quarter of the maximum age, if that is less

_WATCH_CLOCK_S = 0.5
_DESCENDANTS_S = 600.0  # the most that a client is taken to need from its scans to their clear
_RELEASE_S = 1.0  # gets and writes end their holds within this time; only a view may not


@dataclass
class ClearReport:
    blocks: Counter[tuple[int, int]] = field(default_factory=Counter)  # by model and writer
    bytes: Counter[tuple[int, int]] = field(default_factory=Counter)
    opaque_models: set[int] = field(default_factory=set)  # with blocks whose salt is not known
    erased: bool = False  # the bytes have left RAM and every drive,
    held_blocks: int = 0  # but for these, which leave RAM when their holds end
    on_absent_drives: Selection = EVERY_BLOCK  # what those drop when they return


class Eraser:
    def __init__(
        self,
        states: BlockStates,
        visibility: Visibility,
        pins: Pins,
        allocator: Allocator,
        flash: Flash,
        clock: Clock,
    ) -> None:
        self.cleared_blocks = self.corrupt_blocks = 0
        self._states, self._index, self._visibility = states, states.index, visibility
        self._pins, self._allocator, self._flash, self._clock = pins, allocator, flash, clock
        self._tasks = Tasks()
        self._erasures: set[asyncio.Task[None]] = set()  # under way
        self._erasure_failed = False  # the last one, which covered all before it
        self._removals, self._removal_ended = 0, Signal()  # of clears, under way
        self._scanned_at = self._outdated_scan_at = -math.inf
        self._wiping_ram = asyncio.Lock()
        self._unwiped: Slots = np.empty(0, np.intp)  # removed, but held when RAM was last wiped
        self._tasks.start(self._wipe_ram_after_holds())
        if visibility.max_age_s:
            self._tasks.start(self._expire_regularly())
            self._tasks.start(self._save_corrected_births())

    async def stop(self) -> None:
        await self._tasks.cancel()

    def delete(self, digests: Digests) -> None:
        self._delete(digests)
        self._visibility.note_deletes(digests)

    def drop_corrupt(self, digests: Digests) -> None:
        """Unlike a delete it leaves no tombstone, so a good copy may take the block's place."""
        self.corrupt_blocks += self._delete(digests)

    async def preview(self, selection: Selection) -> ClearReport:
        """What a clear would remove."""
        return await self._scan(selection, remove=False)

    async def clear(self, selection: Selection, deadline: float) -> ClearReport:
        """Returns once the blocks are out of the index, and their bytes are gone or time is up.

        The work goes on past the deadline, and also if the caller goes.
        """
        removal, erasure = self.start_clear(selection)
        report = await asyncio.shield(removal)
        await asyncio.wait([erasure], timeout=deadline - self._clock())
        return report

    def start_clear(
        self, selection: Selection
    ) -> tuple[asyncio.Task[ClearReport], asyncio.Task[None]]:
        """Hides the blocks. Returns the task that removes them, and the one that erases them."""
        if selection.absent_followers and self._clock() < self._outdated_scan_at + _DESCENDANTS_S:
            selection = replace(selection, followers=True)
        self._visibility.begin_clear(selection)
        removal = self._tasks.start(self._remove(selection))
        return removal, self._start_erasure(removal)

    async def clear_unconfirmed(self) -> None:
        """Returns once those blocks are out of the index. Their bytes are erased after that."""
        self._start_erasure(removal := self._tasks.start(self._remove_unconfirmed()))
        await asyncio.shield(removal)

    async def expire(self, deadline: float) -> None:
        """One round. The drives' wipe goes on past the deadline."""
        async for slots in self._find(self._visibility.expired):
            self._visibility.expire(slots)
        self._pins.unpin_removed()
        # Wipe even if nothing expired, since the bytes of evicted blocks grow old too.
        async with self._wiping_ram:
            await self._allocator.reservations.wipe_free_space()
        await self._flash.erase(deadline, on_absent=None)

    async def until_no_removal(self) -> None:
        """A block that is added during a clear's scan could get a slot that the scan has passed."""
        await self._removal_ended.until(lambda: not self._removals)

    def note_scan(self) -> None:
        """A client is looking for the descendants of a writer's blocks."""
        self._scanned_at = self._clock()

    def note_returned(self) -> None:
        """A drive has brought blocks back, which an earlier scan for descendants has not seen."""
        self._outdated_scan_at = self._scanned_at

    async def wait_until_erased(self, deadline: float) -> bool:
        """Whether the bytes of every clear so far were gone in time."""
        if erasures := set(self._erasures):
            _, unfinished = await asyncio.wait(erasures, timeout=deadline - self._clock())
            if unfinished:
                return False
        left_on_flash = self._erasure_failed and self._flash.erasure_unfinished
        return not (left_on_flash or len(self._unwiped))

    def _delete(self, digests: Digests) -> int:
        slots = self._index.find(digests)  # hidden blocks too
        found = slots[slots != 0]
        self._states.remove(found := distinct(found))
        self._pins.unpin_removed()
        self._flash.note_deletes(digests)
        return len(found)

    async def _remove(self, selection: Selection) -> ClearReport:
        report = await self._scan(selection, remove=True)
        self._pins.unpin_removed()
        self._visibility.end_clear(selection)
        # Blocks that hide their salt make the clear fail if it sees any. If not, none may remain.
        report.on_absent_drives = selection.for_absent_drives(with_opaque=not report.opaque_models)
        return report

    async def _remove_unconfirmed(self) -> ClearReport:
        states, index = self._states, self._index
        async for slots in self._find(lambda rows: states.unconfirmed(rows) & index.alive(rows)):
            states.remove(slots)
        return ClearReport()

    def _start_erasure(self, removal: asyncio.Task[ClearReport]) -> asyncio.Task[None]:
        self._removals += 1
        self._erasures.add(erasure := self._tasks.start(self._erase(removal)))
        erasure.add_done_callback(self._erasures.discard)
        return erasure

    async def _erase(self, removal: asyncio.Task[ClearReport]) -> None:
        report = await removal
        self._flash.note_clear(report.on_absent_drives)
        self._removals -= 1
        self._removal_ended.notify()
        report.erased, report.held_blocks = await asyncio.gather(
            self._flash.erase(math.inf, on_absent=None), self._wipe_ram()
        )
        self._erasure_failed = not report.erased

    async def _wipe_ram(self) -> int:
        """Returns how many removed blocks are still held, and so are left for later."""
        states = self._states
        await states.room_changed.until(lambda: not states.removed_blocks, timeout_s=_RELEASE_S)
        async with self._wiping_ram:
            held = (
                [slots async for slots in self._find(states.removed)]
                if states.removed_blocks
                else []
            )
            await self._allocator.reservations.wipe_free_space()
            self._unwiped = unwiped = np.concatenate([np.empty(0, np.intp), *held])
        await self._allocator.reservations.until_wiped()
        return len(unwiped)

    async def _wipe_ram_after_holds(self) -> None:
        while True:
            await asyncio.sleep(_RELEASE_S)
            if not self._states.removed(self._unwiped).all():
                await self._wipe_ram()

    async def _scan(self, selection: Selection, *, remove: bool) -> ClearReport:
        index, report = self._index, ClearReport()
        # A clear by salt cannot find blocks whose salt is not known, so it names their models.
        opaque = replace(selection, salts=np.array([UNKNOWN], np.uint32))
        wide = selection.with_opaque()
        async for slots in self._find(
            lambda rows: index.alive(rows) & wide.covers_slots(index, rows)
        ):
            if len(selection.salts):
                unsure = slots[opaque.covers_slots(index, slots)]
                report.opaque_models.update(distinct(index.models(unsure)).tolist())
                slots = slots[selection.covers_slots(index, slots)]
            sources = index.source[slots]
            blocks, sizes = np.bincount(sources), np.bincount(sources, index.size[slots])
            for number in blocks.nonzero()[0].tolist():
                source = index.sources.model.item(number), index.sources.writer.item(number)
                report.blocks[source] += int(blocks[number])
                report.bytes[source] += int(sizes[number])
            if remove:
                self.cleared_blocks += len(slots)
                self._states.remove(slots)
        return report

    async def _expire_regularly(self) -> None:
        every_s = min(self._visibility.max_age_s / 4, EXPIRE_EVERY_S)
        while True:
            next_time = self._clock() + every_s
            await self.expire(next_time)
            await asyncio.sleep(next_time - self._clock())

    async def _save_corrected_births(self) -> None:
        """Or a restart would bring back the births from before the clock was set back."""
        ages, saved = self._visibility.ages, 0
        while True:
            ages.now()
            if saved == ages.corrections:
                await asyncio.sleep(_WATCH_CLOCK_S)
                continue
            saved = ages.corrections
            async for slots in self._find(self._index.alive):
                self._flash.record_again(slots)

    async def _find(self, test: Callable[[Rows], Mask]) -> AsyncIterator[Slots]:
        """A scan of the index that goes no faster than the drives can record what it changes."""
        async for slots in in_turns(self._index.scan(test)):
            if len(slots):
                yield slots
            await self._flash.commit_if_due()
