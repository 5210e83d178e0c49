"""Keeps a drive's wipes (see wiper.py) apart from the new blocks that are written meanwhile."""

import asyncio
import contextlib
from collections.abc import Iterator

import numpy as np

from kvstore.arrays import Offsets, Sizes, run_starts
from kvstore_server.space import Extents
from kvstore_server.waiting import Signal


class WipeFence:
    """Keeps a wipe from zeroing a new block, without taking any free space out of use.

    A wipe lists the holes, and some time later zeroes them. A hole may be allocated in between:

    - Before the wipe's job starts: the job skips the pages in `taken()`. That loses nothing, since
      the new block's write replaces whole pages.
    - While the job runs: the job holds `wiping`, and the write waits for that lock.
    """

    def __init__(self) -> None:
        self.wiping = asyncio.Lock()
        self.failed_writes = 0
        self._unwritten: set[int] = set()  # the first offset of each allocation
        self._resizing = False
        self._taken: list[Extents] | None = None
        self._changed = Signal()

    def allocated(self, offsets: Offsets, lengths: Sizes) -> None:
        self._unwritten.add(offsets.item(0))
        if self._taken is not None:
            first = run_starts(offsets[1:] == (offsets + lengths)[:-1])
            starts = offsets[first]
            self._taken.append(np.array((starts, starts + np.add.reduceat(lengths, first))))

    def written(self, offsets: Offsets, *, succeeded: bool) -> None:
        self._unwritten.remove(offsets.item(0))
        self.failed_writes += not succeeded
        self._changed.notify()

    async def watch(self) -> None:
        """Notes allocations from now on, and waits for the writes of the earlier ones."""
        self._taken = [np.empty((2, 0), np.int64)]
        await self._earlier_writes()

    def taken(self) -> Extents:
        """The starts and ends of what has been allocated since `watch`."""
        self._taken = [np.hstack(self._taken or [])]
        return self._taken[0]

    async def unwatch(self) -> None:
        """Stops noting allocations, and waits for the writes whose pages the wipes skipped."""
        self._taken = None
        await self._earlier_writes()

    @contextlib.contextmanager
    def resizing(self) -> Iterator[None]:
        """While the data file's end is no hole any more, and has yet to be wiped and cut off."""
        self._resizing = True
        try:
            yield
        finally:
            self._resizing = False
            self._changed.notify()

    async def until_resized(self) -> None:
        await self._changed.until(lambda: not self._resizing)

    async def _earlier_writes(self) -> None:
        earlier = set(self._unwritten)
        await self._changed.until(lambda: earlier.isdisjoint(self._unwritten))
