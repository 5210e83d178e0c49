"""Clears and expiry: blocks leave the index a little at a time, and then their bytes go."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from time import monotonic, time
from typing import Self

import numpy as np

from kvstore.arrays import Array, among, batches
from kvstore.names import UNKNOWN
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.flash import Flash
from kvstore_server.holds.pins import Pins
from kvstore_server.index import Index
from kvstore_server.ram import Ram
from kvstore_server.waiting import Tasks

EXPIRE_EVERY_S = 60.0  # or a quarter of the maximum age, if that is less

_STEP_SLOTS = 1 << 14  # between two turns of the loop
_MOST_CLEARS = 4096  # that puts under way are checked against
_RELEASE_S = 1.0  # reads and writes have let go of removed blocks by then, and views may not have

_WIPE_WINDOWS = 32  # one at a time is kept from puts
_WIPE_STEP_BYTES = 8 << 20  # between two turns of the loop
_LEAST_WIPE_BYTES = 2 << 10  # a smaller extent takes as long as this


@dataclass(frozen=True, eq=False)
class Selection:
    """The blocks that a clear is for. Each array has sorted tags, and an empty one allows any."""

    models: Array
    salts: Array
    writers: Array

    @classmethod
    def of(cls, request: pb.ClearRequest) -> Self:
        # A block whose source the index had no room for might be from any model or writer.
        models, writers = (
            [*tags, UNKNOWN] * bool(tags) for tags in (request.models, request.writers)
        )
        return cls(*(np.unique(np.array(t, np.uint32)) for t in (models, request.salts, writers)))

    def covers(self, models: Array, salts: Array, writers: Array) -> Array:
        covered = np.ones(len(models), bool)
        for tags, wanted in (models, self.models), (salts, self.salts), (writers, self.writers):
            if len(wanted):
                covered &= among(tags, wanted)
        return covered

    def covers_slots(self, index: Index, slots: Array | slice) -> Array:
        return self.covers(index.models(slots), index.salt[slots], index.writers(slots))


@dataclass(eq=False)
class Clear:
    selection: Selection
    ended: float = math.inf  # when its last block left the index


@dataclass
class Outcome:
    blocks: Counter[tuple[int, int]] = field(default_factory=Counter)  # by model and writer
    bytes: Counter[tuple[int, int]] = field(default_factory=Counter)
    opaque_models: set[int] = field(default_factory=set)  # with blocks whose salt is not known
    erased: bool = False
    held_blocks: int = 0


class Eraser:
    def __init__(self, index: Index, ram: Ram, flash: Flash, pins: Pins, max_age_s: float) -> None:
        self.max_age_s = max_age_s
        self.cleared_blocks = self.expired_blocks = 0
        self.running: list[Clear] = []
        self._clears: deque[Clear] = deque(maxlen=_MOST_CLEARS)
        self._last_ended = -math.inf
        self._index, self._ram, self._flash, self._pins = index, ram, flash, pins
        self._tasks = Tasks()
        self._wiping = asyncio.Lock()
        self._lingering = np.empty(0, np.intp)  # held when RAM was last wiped
        self._tasks.start(self._wipe_after_views())
        if max_age_s:
            self._tasks.start(self._expire_regularly())

    async def stop(self) -> None:
        await self._tasks.cancel()

    def since(self, moment: float) -> list[Selection]:
        """What has been cleared since then, or is being cleared."""
        if moment > self._last_ended and not self.running:
            return []
        return [clear.selection for clear in self._clears if clear.ended >= moment]

    def expired_until(self) -> int:
        """Blocks that were born in this second, or earlier, have expired."""
        return max(int(time() - self.max_age_s), 0)

    def expire(self, slots: Array) -> None:
        self.expired_blocks += len(slots)
        self._index.remove(slots)

    async def survey(self, selection: Selection) -> Outcome:
        """What a clear would remove."""
        return await self._sweep(selection, lambda _: None)

    async def clear(self, selection: Selection, deadline: float) -> Outcome:
        """Returns once the blocks are out of the index, and their bytes are gone or time is up.

        The work goes on past the deadline, and also if the caller goes.
        """
        self.running.append(clear := Clear(selection))
        self._clears.append(clear)
        removal = self._tasks.start(self._remove(clear))
        erasure = self._tasks.start(self._erase(removal, deadline))
        outcome: Outcome = await asyncio.shield(removal)
        await asyncio.wait([erasure], timeout=deadline - monotonic())
        return outcome

    async def _remove(self, clear: Clear) -> Outcome:
        def remove(slots: Array) -> None:
            self.cleared_blocks += len(slots)
            self._index.remove(slots)

        outcome = await self._sweep(clear.selection, remove)
        self._pins.drop_removed()
        self.running.remove(clear)
        clear.ended = self._last_ended = monotonic()
        return outcome

    async def _erase(self, removal: asyncio.Task[Outcome], deadline: float) -> None:
        outcome = await removal
        outcome.erased, outcome.held_blocks = await asyncio.gather(
            self._flash.erase(deadline), self._wipe()
        )

    async def _wipe(self) -> int:
        """Returns how many removed blocks are still held, and so are left for later."""
        await self._ram.changed.until(lambda: not self._index.lingering, monotonic() + _RELEASE_S)
        async with self._wiping:
            self._lingering = await self._held()
            await _wipe_free_space(self._ram)
            return len(self._lingering)

    async def _wipe_after_views(self) -> None:
        while True:
            await asyncio.sleep(_RELEASE_S)
            if not self._is_lingering(self._lingering).all():
                await self._wipe()

    async def _sweep(self, selection: Selection, act: Callable[[Array], None]) -> Outcome:
        index, outcome = self._index, Outcome()
        opaque = replace(selection, salts=np.array([UNKNOWN], np.uint32))
        async for part in self._steps():
            alive = index.alive(part)
            if len(selection.salts):
                unsure = alive & opaque.covers_slots(index, part)
                outcome.opaque_models.update(np.unique(index.models(part)[unsure]).tolist())
            slots = (alive & selection.covers_slots(index, part)).nonzero()[0] + part.start
            sources = index.source[slots]
            blocks, sizes = np.bincount(sources), np.bincount(sources, index.size[slots])
            for number in blocks.nonzero()[0].tolist():
                source = index.sources.model.item(number), index.sources.writer.item(number)
                outcome.blocks[source] += int(blocks[number])
                outcome.bytes[source] += int(sizes[number])
            act(slots)
        return outcome

    async def _expire_regularly(self) -> None:
        index, every_s = self._index, min(self.max_age_s / 4, EXPIRE_EVERY_S)
        while True:
            due = monotonic() + every_s
            async for part in self._steps():
                old = index.alive(part) & (index.born[part] <= self.expired_until())
                self.expire(old.nonzero()[0] + part.start)
            self._pins.drop_removed()
            # Even if none expired: the bytes of evicted blocks grow old too.
            await self._flash.erase(due, keep_absent=True)
            await asyncio.sleep(due - monotonic())

    async def _held(self) -> Array:
        found = [self._is_lingering(part).nonzero()[0] + part.start async for part in self._steps()]
        return np.concatenate([np.empty(0, np.intp), *found])

    def _is_lingering(self, slots: Array | slice) -> Array:
        lingering: Array = (self._index.holds[slots] > 0) & ~self._index.alive(slots)
        return lingering

    async def _steps(self) -> AsyncIterator[slice]:
        for part in self._index.stretches(_STEP_SLOTS):
            yield part
            # Or the records of millions of removed blocks would pile up for one long commit.
            if due := [drive.commit() for drive in self._flash.drives if drive.commit_is_due]:
                await asyncio.shield(asyncio.gather(*due))
            await asyncio.sleep(0)


async def _wipe_free_space(ram: Ram) -> None:
    """Zeroes each byte of the arena that is no block's: evicted and moved blocks leave theirs."""
    step = -(-ram.space.size // _WIPE_WINDOWS)
    for start in range(0, ram.space.size, step):
        holes = ram.reserve_holes(start, start + step)
        try:
            for offsets, lengths in _wipe_steps(holes.offsets, holes.lengths):
                ram.zero(offsets, lengths)
                await asyncio.sleep(0)
        finally:
            ram.cancel(holes)
        await asyncio.sleep(0)


def _wipe_steps(offsets: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    for run in batches(lengths.clip(min=_LEAST_WIPE_BYTES), _WIPE_STEP_BYTES):
        for done in range(0, int(lengths[run].max()), _WIPE_STEP_BYTES):  # cuts a long hole
            yield offsets[run] + done, np.minimum(lengths[run] - done, _WIPE_STEP_BYTES)
