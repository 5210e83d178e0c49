"""Gets. A get is served in *parts*: what is in RAM at once, and the rest as the drives deliver it.

    look up -> cut what would be late -> hold, and load from flash -> hand out a part -> release it

A part's blocks are fixed, and so stay where they are, until the lane asks for the next part.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from kvstore.arrays import Checksums, Digests, Offsets, Positions, Sizes, batches, total
from kvstore.checksums import checksum_one
from kvstore.protocol import SMALL_BYTES
from kvstore.views import Views
from kvstore_server.admission.control import Admission, Caller
from kvstore_server.blocks.loans import Loan, Loans
from kvstore_server.blocks.states import BlockStates, Hold
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.read_ahead import Reader, window_bytes
from kvstore_server.index import Slots
from kvstore_server.ram import Arena
from kvstore_server.store.counters import Traffic
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

_NONE, _FIRST = np.arange(0), np.arange(1)


@dataclass(slots=True)
class GetPart:
    """Some blocks of a get, ready to be sent."""

    positions: Positions  # in the request
    slots: Slots
    offsets: Offsets  # in the arena
    sizes: Sizes
    checksums: Checksums
    bytes: int
    last: bool


@dataclass(slots=True)
class _HeldBlocks:
    """Some blocks of a get, from when it holds them until it releases them."""

    positions: Positions
    hold: Hold
    bytes: int
    from_flash: bool


@dataclass(eq=False)
class GetHandler:
    """What all of a Store's gets share."""

    states: BlockStates
    visibility: Visibility
    policy: DeferredPolicy
    arena: Arena
    loader: Loader
    admission: Admission
    eraser: Eraser
    clock: Clock
    loans: Loans

    def get_small(self, key: bytes, size: int, traffic: Traffic) -> tuple[bytes, int] | None:
        """One small block in RAM, read without arrays, whose overhead would be most of the time.

        Returns the block and its checksum, None for a miss, or no bytes if it takes a full get.
        """
        index = self.states.index
        if not (slot := self.visibility.find_one(key)):
            traffic.misses += 1
            return None
        stored_size = index.size.item(slot)
        if (
            not self.states.one_in_ram(slot)
            or stored_size > SMALL_BYTES
            or size not in (0, stored_size)
            or self.admission.quota.limited
        ):
            return b"", 0
        offset = index.ram.item(slot)
        block = bytes(self.arena.memory[offset : offset + stored_size])
        if (checksum := checksum_one(key, block)) != index.checksum.item(slot):
            return b"", 0  # the full get will find it damaged, and have it dropped
        self.policy.read(np.array([slot]))
        index.count_hit(slot)
        traffic.ram_hits += 1
        traffic.read_bytes += stored_size
        return block, checksum

    def get_single(self, key: bytes, size: int, traffic: Traffic) -> "SingleGet | None":
        """None unless the block is in RAM at this size, and no quota could delay it."""
        slot = self.visibility.find_one(key)
        found = self.states.one_in_ram(slot) and self.states.index.size.item(slot) == size
        return (
            SingleGet(self, slot, traffic) if found and not self.admission.quota.limited else None
        )


class SingleGet:
    """A `Get` of one block in RAM, which needs no plan, window or load."""

    wrong_sizes = cut = 0

    def __init__(self, handler: GetHandler, slot: int, traffic: Traffic) -> None:
        self._handler, self._traffic = handler, traffic
        self._hold = handler.states.hold(np.array((slot,)))
        self.bytes: int = handler.states.index.size.item(slot)
        handler.policy.read(self._hold.slots)
        handler.loader.probation.note_read(self._hold.slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hold.release()

    async def next_part(self) -> GetPart:
        index, slots = self._handler.states.index, self._hold.slots
        offsets, sizes, checksums = index.ram[slots], index.size[slots], index.checksum[slots]
        index.count_hit(slots.item())
        self._traffic.ram_hits += 1
        self._traffic.read_bytes += self.bytes
        return GetPart(_FIRST, slots, offsets, sizes, checksums, self.bytes, last=True)

    def views(self, part: GetPart) -> Views:
        start = part.offsets.item()
        return [self._handler.arena.memory[start : start + part.bytes]]

    def lend(self, part: GetPart) -> None:
        """It serves no get that borrows."""

    def ram_extents(self) -> tuple[Offsets, Sizes]:
        return self._handler.states.ram_extents(self._hold.slots)


class Get:
    """Call `next_part` until a part is the last, inside a `with` that ends the holds.

    It holds only a window of blocks at a time, so a get may be larger than the arena.
    """

    def __init__(
        self,
        handler: GetHandler,
        digests: Digests,
        sizes: Sizes | None,
        earlier: Digests,
        caller: Caller,
        deadline: float,
        traffic: Traffic,
        *,
        borrow: bool,
        tentative: bool,
        verify: bool,
    ) -> None:
        self._handler, self._states, self._index = handler, handler.states, handler.states.index
        self._digests, self._client, self._deadline = digests, caller.id, deadline
        self._traffic, self._borrow, self._verify = traffic, borrow, verify
        self._window_bytes = min(
            window_bytes(handler.arena.size), handler.admission.quota.step_bytes
        )
        if borrow:  # with smaller parts, a view that is too large to lend can still be lent in part
            self._window_bytes //= 4
        self._held_bytes = 0
        # Blocks go from `_todo` through `_loading`, if they are only on flash, and `_ready`.
        self._loading: dict[asyncio.Task[None], list[_HeldBlocks]] = {}
        self._ready: deque[_HeldBlocks] = deque()
        self._being_sent: _HeldBlocks | None = None
        self._loans: list[Loan] = []
        self._reader: Reader | None = None  # from its first load on

        slots = handler.visibility.find(digests)
        self._sizes = self._index.size.take(slots)  # 0 for a miss
        todo = found = self._sizes.nonzero()[0]
        if sizes is not None and sizes.tobytes() != self._sizes.tobytes():
            todo = found[(sizes == self._sizes)[found]]
        handler.policy.read(slots := slots.take(todo))
        handler.loader.probation.note_read(slots)
        count, self._due = handler.admission.admit_get(slots, earlier, caller, deadline)
        self._unserved = len(found if tentative else digests)
        self.wrong_sizes = len(found) - len(todo)  # blocks that are stored at another size
        self.cut = len(todo) - count  # blocks that could not have arrived in time
        self._todo, slots = todo[:count], slots[:count]
        self.bytes = self._todo_bytes = total(self._sizes.take(self._todo))
        self._sending_bytes = handler.admission.start_sending(slots, caller)
        if count:
            positions = self._next_window()
            self._hold_and_load(positions, slots[: len(positions)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release_sent()
        self._give_up()
        if self._reader:
            self._reader.leave()
        for loan in self._loans:
            loan.in_view = True
        self._traffic.misses += self._unserved
        self._handler.admission.stop_sending(self._sending_bytes)

    async def next_part(self) -> GetPart:
        """Releases the part before. Only the last part, or a verified one, may be empty."""
        self._release_sent()
        self._fill_window()
        while self._loading and not self._ready:
            await self._collect_loads()
            self._fill_window()
        if self._borrow and self._ready:
            self._split_off_unlendable()
        quota = self._handler.admission.quota
        if self._ready and not await quota.take(self._ready[0].bytes, self._deadline):
            self._give_up()
        if not self._ready:
            return self._part(_NONE, _NONE, 0)
        blocks = self._being_sent = self._ready.popleft()
        blocks.hold.fix()
        part = self._part(blocks.positions, blocks.hold.slots, blocks.bytes)
        if self._verify:
            part = await self._without_damaged(part)
        self._unserved -= len(part.slots)
        self._index.count_hits(part.slots)
        self._traffic.read_bytes += part.bytes
        if blocks.from_flash:
            self._traffic.flash_hits += len(part.slots)
        else:
            self._traffic.ram_hits += len(part.slots)
        return part

    def views(self, part: GetPart) -> Views:
        """A part's bytes, in the arena."""
        return self._handler.arena.views(part.offsets, part.sizes)

    def lend(self, part: GetPart) -> Loan | None:
        """Keeps the part that has just been handed out, if the limits on loans allow."""
        if loan := self._handler.loans.lend(part.slots, part.offsets, part.sizes):
            self._loans.append(loan)
        return loan

    def ram_extents(self) -> tuple[Offsets, Sizes]:
        """The RAM that it holds."""
        held = chain(self._ready, *self._loading.values(), filter(None, [self._being_sent]))
        holds = [blocks.hold for blocks in held] + [loan.hold for loan in self._loans]
        slots = np.concatenate([_NONE, *(hold.slots for hold in holds)])
        return self._states.ram_extents(slots[self._states.in_ram(slots)])

    def _split_off_unlendable(self) -> None:
        """A part is lent whole or not at all, so blocks that cannot be lent go in their own."""
        slots = (blocks := self._ready[0]).hold.slots
        sizes = self._sizes.take(blocks.positions)
        lendable = self._handler.loans.lendable(self._index.ram.take(slots), sizes)
        if 0 < np.count_nonzero(lendable) < len(slots):
            self._ready.popleft()
            self._ready.extendleft(
                self._hold(blocks.positions[which], slots[which], from_flash=blocks.from_flash)
                for which in (~lendable, lendable)
            )
            self._release(blocks)

    def _part(self, positions: Positions, slots: Slots, count_bytes: int) -> GetPart:
        offsets, checksums = self._index.ram.take(slots), self._index.checksum.take(slots)
        sizes = self._sizes.take(positions)
        last = not (self._ready or self._loading or len(self._todo))
        return GetPart(positions, slots, offsets, sizes, checksums, count_bytes, last)

    async def _without_damaged(self, part: GetPart) -> GetPart:
        digests = self._digests[part.positions]
        actual = await self._handler.arena.checksums(digests, part.offsets, part.sizes)
        # A block that has been removed meanwhile may have a new, good copy under the same key.
        alive, intact = self._index.alive(part.slots), actual == part.checksums
        if (damaged := alive & ~intact).any():
            log.warning("dropping %d blocks that fail their checksums", damaged.sum())
            self._handler.eraser.drop_corrupt(digests[damaged])
        good = alive & intact
        return self._part(part.positions[good], part.slots[good], total(part.sizes[good]))

    def _fill_window(self) -> None:
        while len(self._todo) and len(positions := self._next_window()):
            # These have not been held since the get began, so they may have gone or been replaced.
            slots = self._handler.visibility.find(self._digests[positions])
            same = self._index.size[slots] == self._sizes[positions]
            self._hold_and_load(positions[same], slots[same])

    def _next_window(self) -> Positions:
        """Takes from `_todo` the blocks that fit the window now. An empty one fits any block.

        It waits until half the window is free. The room that one load leaves would be shared out
        between all the drives, and so the loads would get smaller and smaller.
        """
        if (room := self._window_bytes - self._held_bytes) >= self._todo_bytes:
            positions, self._todo = self._todo, _NONE
            return positions
        if room < self._window_bytes // 2:
            return _NONE
        sizes = self._sizes.take(self._todo)
        if self._held_bytes and sizes[0] > room:
            return _NONE
        count = next(batches(sizes, room)).stop
        positions, self._todo = self._todo[:count], self._todo[count:]
        self._todo_bytes -= total(sizes[:count])
        return positions

    def _hold_and_load(self, positions: Positions, slots: Slots) -> None:
        in_ram = self._states.in_ram(slots)
        if np.count_nonzero(in_ram) < len(slots):
            cold = (~in_ram).nonzero()[0]
            loader, cold_positions, cold_slots = self._handler.loader, positions[cold], slots[cold]
            self._reader = self._reader or Reader(loader.read_ahead)
            loads = loader.load(cold_slots, self._deadline, self._due, self._client, self._reader)
            for task, which in loads.items():
                blocks = self._hold(cold_positions[which], cold_slots[which], from_flash=True)
                self._loading.setdefault(task, []).append(blocks)
            positions, slots = positions[in_ram], slots[in_ram]
        if len(slots):
            self._ready.append(self._hold(positions, slots, from_flash=False))

    async def _collect_loads(self) -> None:
        """Waits for any load to end, and readies what has come. Gives up at the deadline."""
        assert self._reader
        self._reader.has_sent_all_but(self._loading)
        if not any(task.done() for task in self._loading):
            timeout = self._deadline - self._handler.clock()
            await asyncio.wait(self._loading, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not (ended := [task for task in self._loading if task.done()]):
            self._give_up()
            return
        awaited = [blocks for task in ended for blocks in self._loading.pop(task)]
        if len(awaited) == 1 and self._states.in_ram(awaited[0].hold.slots).all():
            self._ready += awaited
            return
        positions = np.concatenate([blocks.positions for blocks in awaited])
        slots = np.concatenate([blocks.hold.slots for blocks in awaited])
        loaded = self._states.in_ram(slots).nonzero()[0]
        loaded = loaded[positions[loaded].argsort()]
        if len(loaded):
            self._ready.append(self._hold(positions[loaded], slots[loaded], from_flash=True))
        for blocks in awaited:
            self._release(blocks)

    def _give_up(self) -> None:
        """Lets all the blocks that have not been handed out miss."""
        self._todo = _NONE
        while self._loading:
            self._ready += self._loading.popitem()[1]
        while self._ready:
            self._release(self._ready.pop())

    def _hold(self, positions: Positions, slots: Slots, *, from_flash: bool) -> _HeldBlocks:
        count_bytes = total(self._sizes.take(positions))
        self._held_bytes += count_bytes
        return _HeldBlocks(
            positions, self._states.hold(slots, fixed=False), count_bytes, from_flash
        )

    def _release(self, blocks: _HeldBlocks) -> None:
        self._held_bytes -= blocks.bytes
        blocks.hold.release()

    def _release_sent(self) -> None:
        if self._being_sent:
            self._release(self._being_sent)
            self._being_sent = None


AnyGet = Get | SingleGet
