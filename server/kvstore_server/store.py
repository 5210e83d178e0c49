"""The Store: every rule of the node, once. Lanes call it, and only move the bytes."""

from collections.abc import Awaitable, Callable
from time import monotonic

import numpy as np

from kvstore.arrays import Array, leading, total
from kvstore.checksums import checksum_one
from kvstore.keys import DIGEST, Keys, first_of_each
from kvstore.modes import Mode
from kvstore.names import Names
from kvstore.protocol import MAX_BLOCK_BYTES, SMALL_BYTES
from kvstore_server.admission.control import LOCAL, Admission, Caller
from kvstore_server.counters import Counters
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.state_file import StateFile
from kvstore_server.erasure.visibility import Sender, Visibility
from kvstore_server.eviction import Policy
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.eviction.victims import Victims
from kvstore_server.flash import Flash
from kvstore_server.holds.pins import Pins
from kvstore_server.holds.reading import Part, Reading
from kvstore_server.index import Index
from kvstore_server.ram import Ram
from kvstore_server.space import footprints

_PREFETCH_PATIENCE_S = 30.0
_MATCH_PATIENCE_S = 5.0
_MODE_RETRY_S = 1.0
_NO_KEYS, _NO_SLOTS = np.empty(0, DIGEST), np.empty(0, np.intp)

# Fills the arena at these offsets with a put's blocks. Returns their checksums.
Receiver = Callable[[Array], Awaitable[Array]]


class Store:
    def __init__(
        self,
        index: Index,
        policy: Policy,
        ram: Ram,
        flash: Flash,
        admission: Admission,
        *,
        pin_bytes: int | None = None,
        max_age_s: float | None = None,
    ) -> None:
        """Make it on the loop, once the drives are recovered. Follow it with `stop`."""
        self.index, self.ram, self.flash, self.admission = index, ram, flash, admission
        self.counters = Counters()
        self._policy = DeferredPolicy(policy)
        self._victims = Victims(index, index.alive)

        # Shares of the arena. Pins and views together leave a quarter for other work.
        size, step_bytes = ram.space.size, admission.quota.step_bytes
        self.max_block_bytes = min(size, MAX_BLOCK_BYTES)
        self.put_bytes = min(size // 8, 64 << 20, step_bytes)
        self.pins = Pins(index, size // 2 if pin_bytes is None else min(pin_bytes, size // 2))
        self.lent_bytes = 0
        self._max_lent_bytes = size // 4
        self._max_unwritten_bytes = size // 2
        self._window_bytes = min(size // 2, 512 << 20, step_bytes)
        self._incoming_bytes = 0

        self.names, self.modes = Names(), Modes()
        self.state_file = StateFile(flash.drives, self.modes, self.names)
        self.eraser = Eraser(index, ram, flash, self.pins, max_age_s or 0.0)
        self.visibility = Visibility(index, self.modes, self.eraser)

    async def stop(self) -> None:
        await self.eraser.stop()
        await self.state_file.stop()

    def match(self, digests: Array, spare: Array | None = None, model: int = 0) -> int:
        """`spare` masks the blocks that will be read from another node."""
        slots = self.visibility.find(digests)
        count = leading(slots)
        if self.modes.of(model) is not Mode.OFF:  # or it would learn that it had evicted them
            self._policy.matched(digests, slots)
        if self.flash.drives:  # a read usually follows, and the drives can work in between
            wanted = slots[:count] if spare is None else slots[:count][~spare[:count]]
            self.flash.loader.prefetch(wanted, monotonic() + _MATCH_PATIENCE_S)
        traffic = self.counters.of(model)
        traffic.matched_blocks += count
        traffic.unmatched_blocks += len(slots) - count
        return count

    def estimate(self, digests: Array, caller: Caller) -> tuple[int, int, float]:
        """The leading blocks that are held: their count, bytes, and seconds to read."""
        slots = self.visibility.find(digests)
        slots = slots[: leading(slots)]
        seconds, _ = self.admission.arrivals(caller, slots, np.inf)
        return len(slots), total(self.index.size[slots]), seconds.max(initial=0)

    def contains(self, digests: Array) -> Array:
        return self.visibility.find(digests).astype(bool)

    def offer(self, digests: Array, model: int = 0) -> Array:
        """The first half of a put: blocks that are held count as written again."""
        slots = self.visibility.find(digests)
        if self.modes.of(model) is not Mode.OFF:
            self._policy.offered(digests, slots)
        if self.flash.drives:
            self.flash.write_behind(np.unique(slots[(slots != 0) & (self.index.flash[slots] < 0)]))
        return slots.astype(bool)

    def admit(
        self, digests: Array, held: Array, lineage: Array, *, continuing: bool, copy: bool
    ) -> tuple[float, Mode | None]:
        """0 if the blocks that are not held may be put, or else when to ask again; and the mode,
        if that is the reason.

        `lineage` starts with that of the first key.
        """
        if not (missing := len(held) - int(np.count_nonzero(held))):
            return 0.0, None
        fingerprint, _, _, model, _ = lineage.item(0)
        # A copy is no new block, and a read-only model must not hold up a drain.
        if (mode := self.modes.of(model)) is Mode.OFF or (mode is Mode.READ_ONLY and not copy):
            self._refuse("mode", missing)
            return _MODE_RETRY_S, mode
        if first := int(held.argmin()):
            parent = self.index.find_one(digests[first - 1].tobytes())
        else:
            parent = self.index.find_fingerprint(fingerprint)
        retry_s = self.admission.admit(parent, model, continuing=continuing)
        if retry_s:
            self._refuse("no_headroom", missing)
        return retry_s, None

    async def put(
        self,
        keys: Keys,
        sizes: Array,
        deadline: float,
        receive: Receiver,
        caller: Caller = LOCAL,
        sender: Sender | None = None,
    ) -> Array:
        """Which blocks are now held. If there is no room in time, `receive` is never called.

        The keys enter the index only when their bytes are whole, so a stalled writer keeps
        nobody from storing the same blocks.
        """
        sender, needed = sender or Sender(), total(footprints(sizes))
        if not (
            needed <= self.ram.space.size - self.pins.bytes
            and await self.admission.quota.take(total(sizes), deadline)
            and await self.ram.changed.until(lambda: self._drives_keep_up(needed), deadline)
        ):
            return self._outcome(keys, "no_room")
        self._incoming_bytes += needed
        self._policy.settle()
        reservation, reason = None, "no_room"
        new = slots = _NO_SLOTS
        try:
            if reservation := await self.ram.reserve(sizes, deadline):
                checksums = await receive(reservation.offsets)
                await self.ram.changed.until(lambda: self._make_index_room(keys), deadline)
                self._policy.settle()
                new = self._new(keys)[: self.index.room]
                barred = self.visibility.barred(keys, checksums, sender)
                if barred is not None and barred.any():
                    new, reason = new[~barred[new]], "erased"
                slots = self._add(keys, sizes, checksums, sender, new)
        finally:
            self._incoming_bytes -= needed
            if reservation:
                if len(new) < len(keys) and self.visibility.overtaken(
                    sender
                ):  # its wipe missed these
                    self.ram.zero(np.delete(reservation.offsets, new), np.delete(sizes, new))
                self.ram.settle(reservation, new, slots)
        if len(new):
            self.flash.write_behind(slots)
            traffic = self.counters.of(keys.lineage.item(0)[3])
            traffic.stored_blocks += len(new)
            traffic.stored_bytes += (new_bytes := total(sizes[new]))
            self.admission.stored(slots, new_bytes, caller)
        return np.ones(len(keys), bool) if len(new) == len(keys) else self._outcome(keys, reason)

    def read(
        self,
        digests: Array,
        sizes: Array | None,
        deadline: float,
        borrow: bool,
        caller: Caller = LOCAL,
        earlier: Array = _NO_KEYS,
        model: int = 0,
    ) -> Reading:
        """`earlier` are keys that another connection reads for the same call."""
        # Small parts let a view that is over the cap be lent in part.
        window = self._window_bytes // 4 if borrow else self._window_bytes
        reading = Reading(
            self.index,
            self.visibility.find,
            self.flash.loader,
            self.admission.quota,
            self.counters.of(model),
            digests,
            sizes,
            window,
            deadline,
        )
        self._policy.read(reading.slots)
        self.admission.begin_read(reading, earlier, caller, deadline)
        return reading

    def read_small(self, key: bytes, size: int, model: int = 0) -> tuple[bytes, int] | None:
        """The block and its checksum, None for a miss, or no bytes if it takes a full `read`."""
        index, traffic = self.index, self.counters.of(model)
        if not (slot := self.visibility.find_one(key)):
            traffic.misses += 1
            return None
        offset, held_size = index.ram.item(slot), index.size.item(slot)
        if (
            offset < 0
            or held_size > SMALL_BYTES
            or size not in (0, held_size)
            or self.admission.quota.limited
        ):
            return b"", 0
        block = bytes(self.ram.memory[offset : offset + held_size])
        if (checksum := checksum_one(key, block)) != index.checksum.item(slot):
            return b"", 0
        self._policy.read(np.array([slot]))
        traffic.ram_hits += 1
        traffic.read_bytes += held_size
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
        seen = self.contains(digests)
        slots = self.index.find(digests)  # also those of a model that is off
        held = np.unique(slots[slots != 0])
        self.index.remove(held)
        self.pins.drop_removed()
        self.flash.deleted(digests)
        if corrupt:
            self.counters.corrupt_blocks += len(held)
        else:
            self.visibility.tombstones.add(digests, monotonic())
        return seen

    def prefetch(self, digests: Array) -> Array:
        slots = self.visibility.find(digests)
        self._policy.prefetched(held := slots[slots != 0])
        self.flash.loader.prefetch(held, monotonic() + _PREFETCH_PATIENCE_S)
        return slots.astype(bool)

    def pin(self, client: bytes, digests: Array, seconds: float) -> Array:
        now = monotonic()
        self.pins.expire(now)
        seen = self.visibility.find(digests)
        # The pins of a model that is off can still be ended.
        pinned = self.pins.pin(client, seen if seconds else self.index.find(digests), now + seconds)
        self.pins.expire(now)
        return np.logical_and(pinned, seen)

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

    def _add(self, keys: Keys, sizes: Array, checksums: Array, sender: Sender, new: Array) -> Array:
        which = new if len(new) < len(keys) else slice(None)  # a slice copies nothing
        stamps = self.visibility.stamps(sender, which)
        slots = self.index.add(
            keys.digests[which], sizes[which], checksums[which], keys.lineage[which], *stamps
        )
        self._policy.added(slots)
        self._victims.entered(slots)
        return slots

    def _new(self, keys: Keys) -> Array:
        missing = (self.visibility.find_held(keys.digests) == 0).nonzero()[0]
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

    def _outcome(self, keys: Keys, reason: str) -> Array:
        held = self.contains(keys.digests)
        if refused := len(held) - int(np.count_nonzero(held)):
            self._refuse(reason, refused)
        return held

    def _refuse(self, reason: str, blocks: int) -> None:
        self.counters.refused_blocks += blocks
        self.admission.refusals[reason] += blocks
