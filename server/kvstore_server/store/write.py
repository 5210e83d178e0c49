"""Puts. A client may first *offer* its keys, and then put only the blocks that the node lacks.

    admit -> wait for the drives -> reserve RAM -> receive -> add the keys -> queue for flash

The keys enter the index only once their bytes are whole. So a stalled writer is never seen, and
keeps nobody else from storing the same blocks. The first to finish wins.

Puts of one small block take the last two steps together, after their answers; see `group.py`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from kvstore import ProtocolError
from kvstore.arrays import (
    Births,
    Checksums,
    Digests,
    Lineage,
    Mask,
    Offsets,
    Origins,
    Positions,
    Sizes,
    total,
)
from kvstore.checksums import checksum_one
from kvstore.keys import Keys, first_of_each, prompts_in
from kvstore.modes import Mode
from kvstore.views import Views
from kvstore.wire.framing import INLINE_BYTES
from kvstore_server.admission.control import Admission, Caller
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.states import BlockStates
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.visibility import Provenance, Visibility
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.eviction.victims import Victims
from kvstore_server.flash import Flash
from kvstore_server.index import Slots
from kvstore_server.ram import Allocator, Reservation
from kvstore_server.space import footprints
from kvstore_server.store.counters import Counters
from kvstore_server.store.group import Group, SmallPut, chains
from kvstore_server.waiting import Clock

_MODE_RETRY_S = 1.0
_GROUP_S = 0.02  # the longest that a group stays open
_LONE_S = 0.001  # and a group of one, in case its block is read at once
_MAX_GROUP = 64  # puts

# Fills these views with a put's blocks, and returns the checksums that came with them. Those may
# be left out, as an empty array, if the put is to be verified.
Receiver = Callable[[Views], Awaitable[Checksums]]


@dataclass(slots=True)
class Put:
    keys: Keys
    sizes: Sizes
    timeout_s: float
    model: int = 0
    writer: int = 0
    admitted: bool = False  # an offer has let it in; otherwise it is its own offer
    offered_at: float = 0.0  # no later than it was sent, by this node's clock; 0 if not known
    continuing: bool = False  # it grows a conversation whose end is on another node
    origins: Origins | None = None  # set if the blocks are copies from another node
    born: Births | None = None  # not 0 for a block that another node holds, whose age it keeps
    verify: bool = False  # the node is to compute the checksums, and check any that are sent
    cache: int = 0  # the blocks' cache tag
    reservation: Reservation | None = None  # set by the Store, before the blocks are received

    def ram_extents(self) -> tuple[Offsets, Sizes]:
        """The RAM that it holds while it receives its blocks."""
        if self.reservation:
            return self.reservation.offsets, self.reservation.lengths
        return np.empty(0, np.int64), np.empty(0, np.int64)


@dataclass(slots=True)
class PutResult:
    """Of an offer, or of a put."""

    stored: Mask  # which blocks the node has
    retry_s: float = 0.0  # if set, the others are not admitted; ask again after this time
    mode: Mode | None = None  # set if their model's mode is the reason
    before_parent: bool = False  # the block that the first one follows is not here (yet)
    overtaken: bool = False  # some were refused, and there was an erasure after `offered_at`


class PutHandler:
    def __init__(
        self,
        states: BlockStates,
        visibility: Visibility,
        modes: Modes,
        policy: DeferredPolicy,
        pins: Pins,
        allocator: Allocator,
        flash: Flash,
        admission: Admission,
        counters: Counters,
        clock: Clock,
    ) -> None:
        self.refused_blocks = 0
        self._states, self._index = states, states.index
        self._visibility, self._modes, self._policy, self._pins = visibility, modes, policy, pins
        self._allocator, self._arena, self._flash = allocator, allocator.arena, flash
        self._admission, self._counters, self._clock = admission, counters, clock
        # For when the index is full:
        self._victims = Victims(self._index, states.may_leave_node, states.policy.priority)
        self._incoming_bytes = 0  # of the puts that are reserving or receiving
        self._loop = asyncio.get_running_loop()
        self._group: Group | None = None
        self._commit_timer: asyncio.Handle | None = None
        self._next_group = 1  # how many puts it is to have room for
        self._committed_at = 0.0
        self._serves_cluster = False

    def offer(
        self,
        digests: Digests,
        lineage: Lineage,
        model: int,
        *,
        continuing: bool,
        copy: bool,
        mixed: bool,
    ) -> PutResult:
        slots = self._visibility.find(digests)
        if mixed:  # only the put will show where each prompt begins
            self._copy_to_flash(slots)
        else:
            self._count_as_put(digests, slots, model, lineage)
        return self._admit(digests, slots, lineage, continuing=continuing, copy=copy)

    def offer_if_open(self, digests: Digests, model: int) -> bool:
        """An offer that is taken only while no put would be refused. The put is admitted later."""
        self._serves_cluster = True
        if self._modes.of(model) is not Mode.ON or not self._admission.admits_every_put:
            return False
        # Of a single new block the policy hears enough when it is added.
        if len(digests) > 1 or (len(digests) and self._visibility.find_one(digests.tobytes())):
            self._count_as_put(digests, self._visibility.find(digests), model)
        return True

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> PutResult:
        now = self._clock()
        if not put.admitted and (result := self._offer_itself(put)):
            return result
        began = when_sent(put.offered_at, now)
        provenance = Provenance(put.writer, began, put.origins, put.born, put.cache)
        stored = await self._store(put, provenance, now + put.timeout_s, receive, caller)
        first = self._index.find_one(put.keys[0]) if len(stored) else 0
        overtaken = (
            put.origins is None and self._visibility.erased_since(began) and not stored.all()
        )
        return PutResult(stored, before_parent=self._index.lacks_parent(first), overtaken=overtaken)

    def join_group(self, put: SmallPut) -> bool:
        """Stores a new block that nothing could refuse or delay. Any other takes a full `put`."""
        size, group = len(put.block), self._group
        if group and (group.size != size or group.is_full or group.reads or put.key in group.puts):
            self.commit()
            group = None
        began = min(put.began, group.began) if group else put.began
        if self._index.find_one(put.key) or self._visibility.may_bar(Provenance(0, began, None)):
            return False
        if not (group := group or self._open_group(size, began)):
            return False
        group.began = began
        group.take(put, self._arena.memory)
        if group.is_full:
            # A cluster's clients look a key up before they read it, and that takes a commit.
            may_be_read = len(group.puts) == 1 and not self._serves_cluster
            self._commit_in(_LONE_S if may_be_read else 0)
        return True

    def read_from_group(self, key: bytes, size: int) -> tuple[bytes, int] | None:
        """The block and its checksum, if it is in the open group. A `size` of 0 allows any."""
        if not ((group := self._group) and (put := group.puts.get(key))):
            return None
        block, checksum = bytes(put.block), int.from_bytes(put.checksum, "little")
        right = size in (0, group.size) and checksum_one(key, block) == checksum
        if not right or self._visibility.may_bar(Provenance(0, group.began, None)):
            return None
        group.reads.append(key)
        return block, checksum

    def commit(self) -> None:
        """Adds the blocks of the open group, if there is one."""
        if not (group := self._group):
            return
        self._group, puts, keys = None, list(group.puts.values()), group.keys()
        writers = [put.writer for put in puts]
        writer = writers[0] if len(set(writers)) == 1 else np.array(writers, np.uint32)
        provenance = Provenance(writer, group.began, None, cache=group.caches())

        def announce(new: Positions, slots: Slots) -> None:
            added = keys if len(new) == len(keys) else keys[new]
            models, parents = added.lineage["model"], added.lineage["parent"]
            for run in chains(added):
                put, model = puts[new.item(first := run[0])], models.item(first)
                # The gate is open, but it counts new conversations.
                key, parent = (
                    added.digests[first],
                    self._index.find_fingerprint(parents.item(first)),
                )
                self._admission.admit_put(key, parent, model, continuing=put.continuing)
                self._announce(slots.take(run), model, group.size * len(run), put.caller)

        with group.reservation as reservation:
            self._make_index_room(keys)
            sizes = np.full(len(keys), group.size)
            self._add(keys, sizes, group.checksums(), provenance, reservation, announce)
            self._zero_if_cleared(reservation, provenance)
        for slot in filter(None, map(self._index.find_one, group.reads)):
            self._policy.read(np.array([slot]))
            self._index.count_hit(slot)
        self._incoming_bytes -= total(reservation.lengths)
        self._next_group = min(2 * self._next_group, _MAX_GROUP) if group.is_full else len(puts)
        self._committed_at = self._clock()

    def note_released(self, slots: Slots) -> None:
        """These blocks are no longer kept, or have come back with their drive."""
        self._victims.entered(slots)

    def _open_group(self, size: int, began: float) -> Group | None:
        # The gate changes only in a call on the Store, so it stays open for as long as the group.
        if not self._admission.admits_every_put or self._admission.quota.limited:
            return None
        if self._clock() > self._committed_at + _GROUP_S:
            self._next_group = 1  # or the next call would often wait for the commit
        count = min(self._next_group, self._index.room)
        if not (count and self._drives_keep_up(count * size)):
            return None
        self._policy.settle()  # reserving may evict
        if not (reservation := self._allocator.try_reserve_alike(size, count)):
            return None
        self._incoming_bytes += total(reservation.lengths)
        self._group = Group(size, reservation, began)
        if len(reservation.offsets) > 1:
            self._commit_in(_GROUP_S)
        return self._group

    def _commit_in(self, seconds: float) -> None:
        if self._commit_timer:
            self._commit_timer.cancel()
        self._commit_timer = self._loop.call_later(seconds, self.commit)

    def _offer_itself(self, put: Put) -> PutResult | None:
        """The answer to a put that came with no offer, if it can be given without the bytes."""
        digests, copy = put.keys.digests, put.origins is not None
        slots = self._visibility.find(digests)
        if found := np.count_nonzero(slots):  # the policy hears of new blocks when they are added
            for run in prompts_in(lineage := put.keys.lineage):
                self._count_as_put(digests[run], slots[run], put.model, lineage[run])
        result = self._admit(digests, slots, put.keys.lineage, continuing=put.continuing, copy=copy)
        # A lane skips a large payload only by closing its connection, so receive it all the same.
        needless = found == len(slots) and total(put.sizes) <= INLINE_BYTES
        return result if result.retry_s or needless else None

    def _count_as_put(
        self, digests: Digests, slots: Slots, model: int, lineage: Lineage | None = None
    ) -> None:
        """Blocks that are stored already are ranked as if new, and get a copy on flash again."""
        # A model that is off misses on purpose, which must not teach the policy anything.
        if self._modes.of(model) is not Mode.OFF:
            parent = lineage["parent"].item(0) if lineage is not None and len(lineage) else 0
            self._policy.offered(digests, slots, parent)
        self._copy_to_flash(slots)

    def _copy_to_flash(self, slots: Slots) -> None:
        if self._flash.drives:
            only_in_ram = slots[(slots != 0) & ~self._states.on_flash(slots)]
            self._flash.write_behind(np.unique(only_in_ram))

    def _admit(
        self, digests: Digests, slots: Slots, lineage: Lineage, *, continuing: bool, copy: bool
    ) -> PutResult:
        """Whether the blocks that are missing may be put. Only the first key's lineage is used."""
        stored = slots.astype(bool)
        if not (missing := len(slots) - int(np.count_nonzero(slots))):
            return PutResult(stored)
        model = lineage["model"].item(0)
        # A read-only model takes copies, or it would keep another node from draining.
        if (mode := self._modes.of(model)) is Mode.OFF or (mode is Mode.READ_ONLY and not copy):
            self._refuse("mode", missing)
            return PutResult(stored, _MODE_RETRY_S, mode)
        if first_missing := int(stored.argmin()):
            parent = slots.item(first_missing - 1)
        else:
            parent = self._index.find_fingerprint(lineage["parent"].item(0))
        key = digests[first_missing]
        if retry_s := self._admission.admit_put(key, parent, model, continuing=continuing):
            self._refuse("no_headroom", missing)
        return PutResult(stored, retry_s)

    async def _store(
        self, put: Put, provenance: Provenance, deadline: float, receive: Receiver, caller: Caller
    ) -> Mask:
        def announce(new: Positions, slots: Slots) -> None:
            lineage, sizes = put.keys.lineage, put.sizes.take(new)
            added = lineage if len(new) == len(lineage) else lineage.take(new)
            for run in prompts_in(added) if put.origins is None else [slice(None)]:
                self._announce(slots[run], lineage["model"].item(0), total(sizes[run]), caller)

        needed = total(footprints(put.sizes))
        if not (
            needed <= self._arena.size - self._pins.bytes
            and await self._admission.quota.take(total(put.sizes), deadline)
            and await self._until(lambda: self._drives_keep_up(needed), deadline)
        ):
            return self._refuse_missing(put.keys, "no_room")
        self._incoming_bytes += needed
        try:
            self._policy.settle()  # reserving may evict
            reservation = await self._allocator.reserve(put.sizes, deadline - self._clock())
            if not reservation:
                return self._refuse_missing(put.keys, "no_room")
            with reservation:
                try:
                    checksums = await self._receive(put, reservation, receive)
                    if reservation.disturbed:  # a checksum made here would not show the damage
                        return self._refuse_missing(put.keys, "no_room")
                    await self._until(lambda: self._make_index_room(put.keys), deadline)
                    keys, sizes = put.keys, put.sizes
                    return self._add(keys, sizes, checksums, provenance, reservation, announce)
                finally:
                    self._zero_if_cleared(reservation, provenance)
        finally:
            self._incoming_bytes -= needed
            self._states.room_changed.notify()

    async def _until(self, condition: Callable[[], bool], deadline: float) -> bool:
        timeout_s = deadline - self._clock()
        return bool(await self._states.room_changed.until(condition, timeout_s=timeout_s))

    def _drives_keep_up(self, needed: int) -> bool:
        """Queued blocks are held in RAM. They may take half of it, so that gets have the rest."""
        queued = self._states.queued_bytes
        return not queued or queued + self._incoming_bytes + needed <= self._arena.size // 2

    async def _receive(self, put: Put, reservation: Reservation, receive: Receiver) -> Checksums:
        put.reservation = reservation
        sent = await receive(self._arena.views(reservation.offsets, put.sizes))
        if not put.verify:
            return sent
        actual = await self._arena.checksums(put.keys.digests, reservation.offsets, put.sizes)
        if len(sent) and (sent != actual).any():
            raise ProtocolError("a block does not match its checksum")
        return actual

    def _make_index_room(self, keys: Keys) -> bool:
        """Evicts from a full index. False if it is worth waiting for queued blocks to go."""
        self.commit()  # those puts have been answered, so they come first
        index = self._index
        if index.room >= len(keys) or index.room >= (needed := len(self._new(keys))):
            return True
        count = max(needed - index.room, min(index.max_blocks // 1024, 4096))
        self._states.evict(self._victims.take(count, np.ones_like))
        return index.room >= needed or not self._states.queued_bytes

    def _add(
        self,
        keys: Keys,
        sizes: Sizes,
        checksums: Checksums,
        provenance: Provenance,
        reservation: Reservation,
        announce: Callable[[Positions, Slots], None],
    ) -> Mask:
        """Adds the received blocks that are new and allowed. Returns which are now stored.

        `announce` is given those, and calls `_announce` for each put that they came in.
        """
        visibility = self._visibility
        self.commit()
        self._policy.settle()
        new, reason = self._new(keys)[: self._index.room], "no_room"
        if visibility.may_bar(provenance):
            barred = visibility.barred(keys, checksums, provenance)
            new, reason = new[~barred[new]], "erased" if barred.any() else reason
        if len(new):
            which = new if len(new) < len(keys) else slice(None)  # a slice copies nothing
            origin = *visibility.writers_and_births(provenance, which), provenance.caches(which)
            slots = self._states.add(keys[which], sizes[which], checksums[which], *origin)
            announce(new, slots)
            self._victims.entered(slots)
            reservation.assign(new, slots)
            self._flash.write_behind(slots)
        if len(new) == len(keys):
            return np.ones(len(keys), bool)
        return self._refuse_missing(keys, reason)

    def _announce(self, slots: Slots, model: int, count_bytes: int, caller: Caller) -> None:
        """Tells the policy, the counters and admission of the new blocks of one put."""
        self._policy.added(slots)
        traffic = self._counters.of(model)
        traffic.stored_blocks += len(slots)
        traffic.stored_bytes += count_bytes
        self._admission.stored(slots, count_bytes, caller)

    def _new(self, keys: Keys) -> Positions:
        """The keys that the index lacks, each once."""
        missing: Positions = (self._visibility.find_even_hidden(keys.digests) == 0).nonzero()[0]
        if len(missing) < 2:
            return missing
        new: Positions = missing[first_of_each(keys.digests.take(missing, axis=0))]
        return new

    def _zero_if_cleared(self, reservation: Reservation, provenance: Provenance) -> None:
        # A put that set out before a clear may arrive after its wipe, with cleared bytes.
        if self._visibility.clears_since(provenance):
            self._arena.zero(*reservation.unassigned())

    def _refuse_missing(self, keys: Keys, reason: str) -> Mask:
        stored = self._visibility.find(keys.digests).astype(bool)
        if missing := len(stored) - int(np.count_nonzero(stored)):
            self._refuse(reason, missing)
        return stored

    def _refuse(self, reason: str, blocks: int) -> None:
        self.refused_blocks += blocks
        self._admission.refusals[reason] += blocks


def when_sent(offered_at: float, now: float) -> float:
    """For a put that arrives now."""
    return offered_at if 0 < offered_at < now else now
