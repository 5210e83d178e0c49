"""The Store: every rule of the node, once. Lanes call it, and only move the bytes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic, time

import numpy as np

from kvstore.arrays import Array, leading, total
from kvstore.checksums import checksum_one
from kvstore.eviction import Policy
from kvstore.eviction.victims import Victims
from kvstore.index import Index
from kvstore.keys import DIGEST, Keys, first_of_each
from kvstore.protocol import MAX_BLOCK_BYTES, SMALL_BYTES
from kvstore_server.admission.control import LOCAL, Admission, Caller
from kvstore_server.flash import Flash
from kvstore_server.pins import Pins
from kvstore_server.ram import Ram
from kvstore_server.reading import Part, Reading, Traffic
from kvstore_server.space import footprints
from kvstore_server.tombstones import Tombstones

_PREFETCH_PATIENCE_S = 30.0
_MATCH_PATIENCE_S = 5.0
_NO_KEYS = np.empty(0, DIGEST)

# Fills the arena at these offsets with a put's blocks. Returns their checksums.
Receiver = Callable[[Array], Awaitable[Array]]


@dataclass(slots=True)
class Counters(Traffic):
    stored_blocks: int = 0
    stored_bytes: int = 0
    refused_blocks: int = 0
    corrupt_blocks: int = 0
    matched_blocks: int = 0
    unmatched_blocks: int = 0


class Store:
    def __init__(
        self, index: Index, policy: Policy, ram: Ram, flash: Flash, admission: Admission
    ) -> None:
        self.index, self.ram, self.flash, self.admission = index, ram, flash, admission
        self.counters = Counters()
        self._policy = policy
        self._tombstones = Tombstones()
        self._victims = Victims(index, index.alive)

        # Shares of the arena. Pins and views together leave a quarter for other work.
        size = ram.space.size
        self.max_block_bytes = min(size, MAX_BLOCK_BYTES)
        self.put_bytes = min(size // 8, 64 << 20)
        self.pins = Pins(index, size // 2)
        self.lent_bytes = 0
        self._max_lent_bytes = size // 4
        self._max_unwritten_bytes = size // 2
        self._window_bytes = min(size // 2, 512 << 20)
        self._incoming_bytes = 0

    def match(self, digests: Array, spare: Array | None = None) -> int:
        """`spare` masks the blocks that will be read from another node."""
        slots = self.index.find(digests)
        count = leading(slots)
        self._policy.matched(digests, slots)
        if self.flash.drives:  # a read usually follows, and the drives can work in between
            wanted = slots[:count] if spare is None else slots[:count][~spare[:count]]
            self.flash.loader.prefetch(wanted, monotonic() + _MATCH_PATIENCE_S)
        self.counters.matched_blocks += count
        self.counters.unmatched_blocks += len(slots) - count
        return count

    def estimate(self, digests: Array, caller: Caller) -> tuple[int, int, float]:
        """The leading blocks that are held: their count, bytes, and seconds to read."""
        slots = self.index.find(digests)
        slots = slots[: leading(slots)]
        seconds, _ = self.admission.arrivals(caller, slots, np.inf)
        return len(slots), total(self.index.size[slots]), seconds.max(initial=0)

    def contains(self, digests: Array) -> Array:
        return self.index.find(digests).astype(bool)

    def offer(self, digests: Array) -> Array:
        """The first half of a put: blocks that are held count as written again."""
        slots = self.index.find(digests)
        self._policy.offered(digests, slots)
        if self.flash.drives:
            self.flash.write_behind(np.unique(slots[(slots != 0) & (self.index.flash[slots] < 0)]))
        return slots.astype(bool)

    def admit(self, digests: Array, held: Array, lineage: Array, *, continuing: bool) -> float:
        """0 if the blocks that are not held may be put, or else when to ask again.

        `lineage` starts with that of the first key.
        """
        if not (missing := len(held) - int(np.count_nonzero(held))):
            return 0.0
        fingerprint, _, _, model, _ = lineage.item(0)
        if first := int(held.argmin()):
            parent = self.index.find_one(digests[first - 1].tobytes())
        else:
            parent = self.index.find_fingerprint(fingerprint)
        retry_s = self.admission.admit(parent, model, continuing=continuing)
        if retry_s:
            self._refuse("no_headroom", missing)
        return retry_s

    async def put(
        self,
        keys: Keys,
        sizes: Array,
        deadline: float,
        receive: Receiver,
        caller: Caller = LOCAL,
        *,
        copy: bool = False,
    ) -> Array:
        """Which blocks are now held. If there is no room in time, `receive` is never called.

        The keys enter the index only when their bytes are whole, so a stalled writer keeps
        nobody from storing the same blocks.
        """
        needed = total(footprints(sizes))
        if needed > self.ram.space.size - self.pins.bytes or not await self.ram.changed.until(
            lambda: self._drives_keep_up(needed), deadline
        ):
            return self._outcome(keys)
        self._incoming_bytes += needed
        self._policy.settle()
        reservation = None
        try:
            if reservation := await self.ram.reserve(sizes, deadline):
                checksums = await receive(reservation.offsets)
                await self.ram.changed.until(lambda: self._make_index_room(keys), deadline)
                self._policy.settle()
                new = self._new(keys)[: self.index.room]
                if copy:
                    new = new[~self._tombstones.cover(keys.digests[new], monotonic())]
                which = new if len(new) < len(keys) else slice(None)  # a slice copies nothing
                slots = self.index.add(
                    keys.digests[which],
                    sizes[which],
                    checksums[which],
                    keys.lineage[which],
                    born=int(time()),
                )
                self._policy.added(slots)
                self._victims.entered(slots)
                self.ram.settle(reservation, new, slots)
                self.flash.write_behind(slots)
                self.counters.stored_blocks += len(new)
                self.counters.stored_bytes += (new_bytes := total(sizes[new]))
                self.admission.stored(slots, new_bytes, caller)
                if len(new) == len(keys):
                    return np.ones(len(keys), bool)
        finally:
            self._incoming_bytes -= needed
            if reservation:
                self.ram.cancel(reservation)
        return self._outcome(keys)

    def read(
        self,
        digests: Array,
        sizes: Array | None,
        deadline: float,
        borrow: bool,
        caller: Caller = LOCAL,
        earlier: Array = _NO_KEYS,
    ) -> Reading:
        """`earlier` are keys that another connection reads for the same call."""
        # Small parts let a view that is over the cap be lent in part.
        window = self._window_bytes // 4 if borrow else self._window_bytes
        reading = Reading(
            self.index, self.flash.loader, self.counters, digests, sizes, window, deadline
        )
        self._policy.read(reading.slots)
        self.admission.begin_read(reading, earlier, caller, deadline)
        return reading

    def read_small(self, key: bytes, size: int) -> tuple[bytes, int] | None:
        """The block and its checksum, None for a miss, or no bytes if it takes a full `read`."""
        index = self.index
        if not (slot := index.find_one(key)):
            self.counters.misses += 1
            return None
        offset, held_size = index.ram.item(slot), index.size.item(slot)
        if offset < 0 or held_size > SMALL_BYTES or size not in (0, held_size):
            return b"", 0
        block = bytes(self.ram.memory[offset : offset + held_size])
        if (checksum := checksum_one(key, block)) != index.checksum.item(slot):
            return b"", 0
        self._policy.read(np.array([slot]))
        self.counters.ram_hits += 1
        self.counters.read_bytes += held_size
        return block, checksum

    def lend(self, part: Part) -> bool:
        """Holds a part for a client's view, if the cap allows. `take_back` ends that."""
        if self.lent_bytes + part.bytes > self._max_lent_bytes:
            return False
        self.lent_bytes += part.bytes
        self.index.hold(part.slots)
        return True

    def take_back(self, part: Part) -> None:
        self.lent_bytes -= part.bytes
        self.index.release(part.slots)

    def delete(self, digests: Array, *, corrupt: bool = False) -> Array:
        slots = self.index.find(digests)
        held = np.unique(slots[slots != 0])
        self.index.remove(held)
        self.pins.drop_removed()
        self.flash.deleted(digests)
        if corrupt:
            self.counters.corrupt_blocks += len(held)
        else:
            self._tombstones.add(digests, monotonic())
        return slots.astype(bool)

    def prefetch(self, digests: Array) -> Array:
        slots = self.index.find(digests)
        self._policy.prefetched(held := slots[slots != 0])
        self.flash.loader.prefetch(held, monotonic() + _PREFETCH_PATIENCE_S)
        return slots.astype(bool)

    def pin(self, client: bytes, digests: Array, seconds: float) -> Array:
        now = monotonic()
        self.pins.expire(now)
        pinned = self.pins.pin(client, self.index.find(digests), now + seconds)
        self.pins.expire(now)
        return pinned

    def tick(self) -> None:
        """Housekeeping, a few times a second."""
        self.pins.expire(monotonic())
        self.pins.drop_removed()
        self._policy.settle()
        self.admission.tick()
        self.index.expect(4096)  # finishes a rebuild that writers left, which frees the old table

    def _drives_keep_up(self, needed: int) -> bool:
        unwritten = self.flash.unwritten_bytes
        backlog = unwritten + self._incoming_bytes + needed
        return not unwritten or backlog <= self._max_unwritten_bytes

    def _new(self, keys: Keys) -> Array:
        missing = (self.index.find(keys.digests) == 0).nonzero()[0]
        new: Array = missing[first_of_each(keys.digests.take(missing, axis=0))]
        return new

    def _make_index_room(self, keys: Keys) -> bool:
        """Evicts from a full index. False if it is worth waiting for writes to release more."""
        index = self.index
        if index.room >= len(keys) or index.room >= (needed := len(self._new(keys))):
            return True
        count = max(needed - index.room, index.max_blocks // 1024)
        index.evict(self._victims.take(count, np.ones_like))
        return index.room >= needed or not self.flash.unwritten_bytes

    def _outcome(self, keys: Keys) -> Array:
        held = self.contains(keys.digests)
        if refused := len(held) - int(np.count_nonzero(held)):
            self._refuse("no_room", refused)
        return held

    def _refuse(self, reason: str, blocks: int) -> None:
        self.counters.refused_blocks += blocks
        self.admission.refusals[reason] += blocks
