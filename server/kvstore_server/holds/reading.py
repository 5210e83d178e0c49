"""One get, served in parts: what is in RAM at once, and the rest as the drives deliver it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import numpy as np

from kvstore.arrays import Array, batches, total
from kvstore_server.counters import Traffic
from kvstore_server.flash.loader import Loader
from kvstore_server.index import Index
from kvstore_server.quota import Quota

_NONE = np.empty(0, np.intp)


@dataclass(slots=True)
class Part:
    """Blocks that are in RAM and held there. `positions` are their places in the request."""

    positions: Array
    slots: Array
    sizes: Array
    bytes: int
    from_flash: bool = False


class Reading:
    """At most `window_bytes` are held at a time, so a get may be larger than the arena."""

    def __init__(
        self,
        index: Index,
        find: Callable[[Array], Array],
        loader: Loader,
        quota: Quota,
        traffic: Traffic,
        digests: Array,
        sizes: Array | None,
        window_bytes: int,
        deadline: float,
    ) -> None:
        self._index, self._loader, self._traffic = index, loader, traffic
        self._find, self._quota = find, quota
        self._digests, self._window_bytes, self._deadline = digests, window_bytes, deadline
        self._missed = len(digests)
        self._held_bytes = 0
        self._current: Part | None = None
        self._ready: deque[Part] = deque()
        self._loading: dict[asyncio.Task[None], list[Part]] = {}

        slots = find(digests)
        self._sizes = index.size.take(slots)  # 0 for a miss
        self._todo = self._sizes.nonzero()[0]
        self.wrong_sizes = self.cut = 0
        if sizes is not None and sizes.tobytes() != self._sizes.tobytes():
            held = len(self._todo)
            self._todo = self._todo[(sizes == self._sizes)[self._todo]]
            self.wrong_sizes = held - len(self._todo)
        self.slots = slots if len(self._todo) == len(slots) else slots[self._todo]
        self.on_close: Callable[[], object] | None = None
        self._due, self._client = 0.0, b""

    def begin(self, count: int, due: float, client: bytes) -> None:
        """Goes ahead with the first `count` of `slots`, and misses the rest."""
        self.cut = len(self.slots) - count
        self._todo, self.slots = self._todo[:count], self.slots[:count]
        self._due, self._client = due, client
        self._start(self.slots)

    @property
    def done(self) -> bool:
        return not (self._ready or self._loading or len(self._todo))

    async def next(self) -> Part:
        """The next part, which may be empty if it is the last. It releases the one before."""
        self._release_current()
        while len(self._todo) and self._start():
            pass
        while not self._ready and not self.done:
            await self._collect()
            self._start()
        if self._ready and not await self._quota.take(self._ready[0].bytes, self._deadline):
            self._give_up()
        if not self._ready:
            return Part(_NONE, _NONE, self._sizes[:0], 0)
        part = self._current = self._ready.popleft()
        self._missed -= len(part.slots)
        self._traffic.read_bytes += part.bytes
        if part.from_flash:
            self._traffic.flash_hits += len(part.slots)
        else:
            self._traffic.ram_hits += len(part.slots)
        return part

    def close(self) -> None:
        self._release_current()
        self._give_up()
        self._traffic.misses += self._missed
        if self.on_close:
            self.on_close()

    def _start(self, slots: Array | None = None) -> bool:
        """Holds the next blocks that fit the window, and starts to load those not in RAM."""
        if not len(self._todo):
            return False
        sizes, room = self._sizes.take(self._todo), self._window_bytes - self._held_bytes
        if self._held_bytes and sizes[0] > room:
            return False
        count = next(batches(sizes, room)).stop
        positions, self._todo = self._todo[:count], self._todo[count:]
        if slots is None:  # these were not held, so they may have gone since the call began
            slots = self._find(self._digests[positions])
            same = self._index.size[slots] == sizes[:count]
            positions, slots = positions[same], slots[same]
        slots = slots[:count]
        cold = (self._index.ram.take(slots) < 0).nonzero()[0]
        if len(cold):
            loads = self._loader.load(slots[cold], self._deadline, self._due, self._client)
            for task, which in loads.items():
                part = self._hold(positions[cold[which]], slots[cold[which]], from_flash=True)
                self._loading.setdefault(task, []).append(part)
            positions, slots = np.delete(positions, cold), np.delete(slots, cold)
        if len(slots):
            self._ready.append(self._hold(positions, slots))
        return True

    async def _collect(self) -> None:
        if not self._loading:
            return
        timeout = self._deadline - monotonic()
        await asyncio.wait(self._loading, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finished = [task for task in self._loading if task.done()]
        if not finished:
            self._abandon_loads()
            return
        parts = [part for task in finished for part in self._loading.pop(task)]
        positions = np.concatenate([part.positions for part in parts])
        slots = np.concatenate([part.slots for part in parts])
        loaded = (self._index.ram[slots] >= 0).nonzero()[0]
        loaded = loaded[positions[loaded].argsort()]
        if len(loaded):
            self._ready.append(self._hold(positions[loaded], slots[loaded], from_flash=True))
        for part in parts:
            self._release(part)

    def _give_up(self) -> None:
        self._abandon_loads()
        while self._ready:
            self._release(self._ready.pop())

    def _abandon_loads(self) -> None:
        self._todo = _NONE
        while self._loading:
            for part in self._loading.popitem()[1]:
                self._release(part)

    def _hold(self, positions: Array, slots: Array, *, from_flash: bool = False) -> Part:
        sizes = self._sizes.take(positions)
        part = Part(positions, slots, sizes, total(sizes), from_flash)
        self._index.hold(slots)
        self._held_bytes += part.bytes
        return part

    def _release(self, part: Part) -> None:
        self._held_bytes -= part.bytes
        self._index.release(part.slots)

    def _release_current(self) -> None:
        if self._current:
            self._release(self._current)
            self._current = None
