"""The Store's calls. The API parses requests into them, and the lanes only move the bytes.

The short rules are here. A get is in `read.py`, a put in `write.py`, and a clear in `erasure/`.
A `model` is a tag (see `tag`), or 0 if the call names none.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Births, Checksums, Digests, Lineage, Mask, Origins, Sizes, leading, total
from kvstore.keys import DIGEST, Keys, prompts_in
from kvstore.modes import Mode
from kvstore.names import OTHER, Names, is_name
from kvstore.namespace import ROUTE_RUN
from kvstore.protocol import MAX_BLOCK_BYTES, MAX_COPIED_NAMES, MAX_KEYS
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL, Admission, Caller
from kvstore_server.blocks.loans import Loans
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.selection import Selection
from kvstore_server.blocks.states import BlockStates
from kvstore_server.cluster.participant import Participant, StoreIdentity
from kvstore_server.cluster.sample import Sampler
from kvstore_server.erasure.eraser import ClearReport, Eraser
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.state_file import open_state_file
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction import Policy
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.eviction.tree import orphaned_share
from kvstore_server.flash import Flash
from kvstore_server.index import Slots, Tags
from kvstore_server.keeping.keeps import Keeps
from kvstore_server.ram import Allocator
from kvstore_server.ram.arena_file import ArenaFile
from kvstore_server.ram.obstruction import Held, obstructors
from kvstore_server.ram.relocation import Relocator
from kvstore_server.store.counters import Counters, Traffic
from kvstore_server.store.group import SmallPut, commits_before_each_call, needs_no_commit
from kvstore_server.store.read import Get, GetHandler, SingleGet
from kvstore_server.store.readmission import Readmission
from kvstore_server.store.recorder import Recorder
from kvstore_server.store.write import Put, PutHandler, PutResult, Receiver
from kvstore_server.waiting import Clock

# How long a load that nobody waits for may stay in a drive's queue.
_PREFETCH_TIMEOUT_S = 30.0
_FEW_BLOCKS = 64 * ROUTE_RUN
_MATCH_TIMEOUT_S = 5.0
_NO_KEYS = np.empty(0, DIGEST)


class Whereabouts(NamedTuple):
    """What `locate` says of each key. Where a block is not stored, the rest means nothing."""

    stored: Mask
    checksums: Checksums
    ends_conversation: Mask
    born: Births


class SelectedPage(NamedTuple):
    keys: Keys
    sizes: Sizes
    cursor: int
    selected: Mask  # the blocks that the clear would remove
    writers: Tags
    labels: list[str]


@commits_before_each_call
class Store:
    def __init__(
        self,
        states: BlockStates,
        policy: Policy,
        allocator: Allocator,
        flash: Flash,
        admission: Admission,
        identity: StoreIdentity,
        clock: Clock,
        wall_clock: Clock,
        *,
        pin_bytes: int | None = None,
        keep_bytes: int = 0,
        max_age_s: float | None = None,
    ) -> None:
        """Make it on the loop, once the drives are recovered. Then call `start`, and `stop`."""
        self._arena = arena = allocator.arena
        self._relocator = Relocator(allocator, states)
        self.max_block_bytes = min(arena.size, MAX_BLOCK_BYTES)
        self.put_bytes = min(arena.size // 8, 64 << 20, admission.quota.step_bytes)  # the best size

        self._states, self._index, self._allocator = states, states.index, allocator
        self._flash, self._admission, self._clock = flash, admission, clock
        self._node, self._started = identity.node, clock()
        self._counters, self._recorder = Counters(), Recorder(clock, wall_clock)
        self._policy = deferred = DeferredPolicy(policy)
        # Pins may take half of the arena and loans a quarter, which leaves a quarter for all else.
        pin_bytes = arena.size // 2 if pin_bytes is None else min(pin_bytes, arena.size // 2)
        self._pins = pins = Pins(states, pin_bytes)
        self._loans = loans = Loans(states, arena.size)
        self._names, self._modes = Names(), Modes(wall_clock)
        self._state_file = open_state_file(flash.drives, self._modes, self._names)
        visibility = Visibility(states, self._modes, max_age_s or 0.0, clock, wall_clock)
        self._visibility = visibility
        self._eraser = Eraser(states, visibility, pins, allocator, flash, clock)
        self._sampler = Sampler(states.index, visibility, clock)
        self._cluster = Participant(
            identity, visibility, self._modes, self._eraser, self._sampler, flash, clock
        )
        self._gets = GetHandler(
            states, visibility, deferred, arena, flash.loader, admission, self._eraser, clock, loans
        )
        self._puts = PutHandler(
            states,
            visibility,
            self._modes,
            deferred,
            pins,
            allocator,
            flash,
            admission,
            self._counters,
            clock,
        )
        self._commit = self._puts.commit
        self._keeps = Keeps(
            states,
            visibility,
            pins,
            flash,
            self._note_released,
            keep_bytes,
            identity.encryption_key,
            clock,
            wall_clock,
        )

    async def start(self) -> None:
        await self._cluster.start()
        self._flash.follow_failures(
            Readmission(
                self._cluster,
                self._state_file,
                self._eraser,
                self._visibility,
                self._policy,
                self._puts,
                self._keeps,
            )
        )

    def tick(self) -> None:
        """Housekeeping. Call it a few times a second."""
        self._pins.expire(self._clock())
        self._pins.unpin_removed()
        self._keeps.settle()
        self._policy.settle()
        self._admission.tick()
        self._recorder.tick()
        self._index.rehash_for(4096)  # finishes a new hash table even if no more puts come

    async def stop(self, *, timeout_s: float) -> bool:
        """Returns whether everything was synced in time."""
        await self._relocator.stop()
        await self._cluster.stop()
        await self._eraser.stop()
        await self._state_file.stop()
        await self._keeps.stop()
        if synced := await self._flash.flush(self._clock() + timeout_s):
            await self._cluster.note_clean_stop()
        return synced

    # The file behind the arena.

    @property
    def arena_file(self) -> ArenaFile:
        return self._arena.file

    def retire(self, file: ArenaFile) -> None:
        """Those who have mapped this file will find no later block in it."""
        if file is self._arena.file:
            self._relocator.start()

    # Who calls, and for which model.

    def caller(self, client_id: bytes, host: str | None) -> Caller:
        """`host` is None on the shm lane."""
        return self._admission.caller(client_id[:32], host)

    @needs_no_commit
    def tag(self, label: str) -> int:
        """The tag of a model or a writer, whose name is remembered for `label`. 0 for no name."""
        return self._names.learn(label) if label else 0

    def label(self, tag: int) -> str:
        return self._names.label(tag)

    # Lookups.

    def contains(self, digests: Digests) -> Mask:
        return self._visibility.find(digests).astype(bool)

    def match(self, digests: Digests, model: int = 0) -> tuple[int, bool]:
        """How many leading blocks are stored, and whether the last of them ends a conversation."""
        self._tell_policy(digests, slots := self._visibility.find(digests), model)
        return self._match(digests, slots, model)

    def count_match(self, model: int, matched: int, unmatched: int) -> None:
        traffic = self._counters.of(model)
        traffic.matched_blocks += matched
        traffic.unmatched_blocks += unmatched

    def expect(self, digests: Digests) -> None:
        """A match over several nodes found that the first key ends a conversation."""
        self._admission.expect(total(self._visibility.find(digests[:1])), digests[1:])

    def locate(
        self,
        digests: Digests,
        owned: Mask | None,
        spare: Mask,
        model: int = 0,
        *,
        share: bool = False,
    ) -> Whereabouts:
        """A lookup of each key. With `owned`, it is also a match, or this node's `share` of one.

        `owned` are the keys that belong on this node, and `spare` those to be read from another.
        """
        slots = self._visibility.find(digests)
        stored = slots.astype(bool)
        if owned is not None:
            # The policy hears of the other nodes' keys too, so that all judge a prompt alike.
            ours = stored | owned
            self._tell_policy(digests, slots, model, None if ours.all() else ours)
            if share:
                self._load_leading(slots[ours], spare[ours])
            elif ours.any():
                self._match(digests[ours], slots[ours], model, spare[ours])
        ends = self._admission.conversation_ends.are_ends(slots)
        return Whereabouts(
            stored, self._index.checksum.take(slots), ends, self._index.born.take(slots)
        )

    def origins(self, digests: Digests) -> tuple[Origins, list[str]]:
        """What a copy of each block must keep, and the labels of their models and writers."""
        slots = self._visibility.find(digests)
        return self._index.origins(slots), self._labels(slots[slots != 0])

    def estimate(self, digests: Digests, caller: Caller) -> tuple[int, int, float]:
        """Of the leading blocks that are stored: their count, bytes, and seconds to read."""
        slots = self._visibility.find(digests)
        slots = slots[: leading(slots)]
        seconds, _ = self._admission.arrivals(caller, slots, np.inf)
        return len(slots), total(self._index.size[slots]), float(seconds.max(initial=0))

    def scan(self, cursor: int) -> tuple[Keys, Sizes, int]:
        """A page of all the blocks, and the cursor for the next page, or 0 after the last."""
        slots, cursor = self._page(cursor)
        return self._keys(slots), self._index.size[slots], cursor

    def scan_for(self, selection: Selection, cursor: int) -> SelectedPage:
        """Like `scan`, for the blocks of a clear's models and salts, whoever wrote them."""
        self._eraser.note_scan()
        index, (slots, cursor) = self._index, self._page(cursor)
        slots = slots[selection.of_any_writer().covers_slots(index, slots)]
        page = self._keys(slots), index.size[slots], cursor
        selected = selection.covers_slots(index, slots)
        return SelectedPage(*page, selected, index.writers(slots), self._labels(slots))

    # Reading.

    def get(
        self,
        digests: Digests,
        *,
        timeout_s: float,
        sizes: Sizes | None = None,
        earlier: Digests = _NO_KEYS,
        caller: Caller = LOCAL,
        model: int = 0,
        borrow: bool = False,
        verify: bool = False,
    ) -> Get:
        """Begins a get. Use it in a `with`.

        With `sizes`, a block of another size is a miss. `earlier` are keys that the caller reads
        first, over another connection. With `borrow`, it means to ask for loans. With `verify`, the
        node checks each block's checksum, for a caller that does not.
        """
        deadline, traffic = self._clock() + timeout_s, self._counters.of(model)
        request = digests, sizes, earlier, caller, deadline
        return Get(self._gets, *request, traffic, borrow=borrow, verify=verify)

    def get_single(self, key: bytes, size: int, model: int = 0) -> SingleGet | None:
        """Like `get` for one block in RAM, and a caller on no slow link. None if it takes that."""
        return self._gets.get_single(key, size, self._counters.of(model))

    def get_small(self, key: bytes, size: int = 0, model: int = 0) -> tuple[bytes, int] | None:
        """The block and its checksum, None for a miss, or no bytes if it takes a full `get`."""
        return self._gets.get_small(key, size, self._counters.of(model))

    def prefetch(self, digests: Digests) -> Mask:
        slots = self._visibility.find(digests)
        self._policy.prefetched(found := slots[slots != 0])
        self._flash.loader.prefetch(found, self._clock() + _PREFETCH_TIMEOUT_S)
        return slots.astype(bool)

    def pin(self, client: bytes, digests: Digests, seconds: float) -> Mask:
        """Returns which blocks are pinned. A time of 0 unpins."""
        self._pins.expire(now := self._clock())
        visible = self._visibility.find(digests)
        slots = visible if seconds else self._index.find(digests)  # a hidden block may be unpinned
        pinned = self._pins.pin(client, slots, now + seconds)
        self._pins.expire(now)
        return np.logical_and(pinned, visible)

    def unpin_all(self, client: bytes) -> None:
        self._pins.unpin_all(client)

    # Keeping.

    async def keep(self, info: pb.KeepInfo, digests: Digests, *, timeout_s: float) -> pb.KeepReply:
        return await self._keeps.keep(info, digests, self._clock() + timeout_s)

    async def release(self, name: str, versions: range, *, timeout_s: float) -> pb.ReleaseReply:
        return await self._keeps.release(name, versions, self._clock() + timeout_s)

    def list_keeps(self) -> pb.ListKeepsReply:
        return self._keeps.listing()

    def list_kept(self, name: str, version: int, start: int) -> pb.ListKeptReply:
        return self._keeps.page(name, version, start)

    # Writing.

    def offer(
        self,
        digests: Digests,
        first_lineage: Lineage,
        model: int = 0,
        *,
        continuing: bool = False,
        copy: bool = False,
        mixed: bool = False,
    ) -> tuple[PutResult, float]:
        """Which blocks are stored, and whether the rest may be put. Also `Put.offered_at`."""
        result = self._puts.offer(
            digests, first_lineage, model, continuing=continuing, copy=copy, mixed=mixed
        )
        return result, self._clock()

    def offer_if_open(self, digests: Digests, model: int = 0) -> float:
        """Takes a cluster's lookup as an offer. Returns `Put.offered_at`, or 0 if it cannot."""
        return self._clock() if self._puts.offer_if_open(digests, model) else 0.0

    async def put(self, put: Put, receive: Receiver, caller: Caller = LOCAL) -> PutResult:
        """If the put is refused, or its bytes are not needed, `receive` is never called."""
        result = await self._puts.put(put, receive, caller)
        if self._recorder.on and put.origins is None:  # a copy is no request's doing
            for run in prompts_in(put.keys.lineage):
                self._recorder.note_put(put.keys[run], put.sizes[run], result.stored[run])
        return result

    @needs_no_commit
    def put_small(self, put: SmallPut) -> bool:
        """Whether the block is stored. If not, nothing is decided, and it takes a full `put`."""
        stored = self._puts.join_group(put)
        if stored and self._recorder.on:
            self._recorder.note_put(put.keys(), np.array([len(put.block)]), np.ones(1, bool))
        return stored

    async def flush(self, *, timeout_s: float) -> bool:
        """Whether all earlier puts and deletes were synced to flash in time."""
        return await self._cluster.flush(self._clock() + timeout_s)

    async def flush_deletes(self, *, timeout_s: float) -> bool:
        return await self._flash.flush_deletes(self._clock() + timeout_s)

    # Removing and hiding.

    def delete(self, digests: Digests, *, corrupt: bool = False, erasure_id: bytes = b"") -> Mask:
        """Returns which blocks were stored. `corrupt` says that a reader found them damaged."""
        if not self._cluster.is_new(erasure_id):
            return np.zeros(len(digests), bool)
        stored = self.contains(digests)
        if corrupt:
            self._eraser.drop_corrupt(digests)
        else:
            self._eraser.delete(digests)
            self._cluster.note_delete(erasure_id)
        return stored

    async def preview(self, selection: Selection) -> ClearReport:
        """What a clear would remove."""
        return await self._eraser.preview(selection)

    async def clear(
        self, selection: Selection, *, timeout_s: float, erasure_id: bytes = b""
    ) -> ClearReport:
        """Removes blocks and erases their bytes. The erasure goes on if it takes longer."""
        self._cluster.is_new(erasure_id)  # so that a hint of this clear is passed over
        report = await self._eraser.clear(selection, deadline := self._clock() + timeout_s)
        # The file of keeps must not go on naming the cleared blocks.
        return report if await self._keeps.save(deadline) else replace(report, erased=False)

    async def forget_drives(self, names: set[str]) -> tuple[list[str], bool]:
        """Returns the absent drives of these names, and whether a drive has saved the change."""
        return await asyncio.shield(self._flash.forget_drives(names))

    async def set_mode(self, label: str, mode: Mode) -> tuple[bool, bool]:
        """Returns whether a drive has saved the mode, and whether any call has named the model."""
        model = self.tag(label)
        self._modes.set(self.label(model), mode)
        return await asyncio.shield(self._state_file.save()), model in self._counters.by_model

    # Keeping in step with a cluster.

    def sync(self, request: pb.SyncRequest) -> pb.SyncReply:
        return self._cluster.sync(request)

    def hints(self, request: pb.HintsRequest) -> pb.HintsReply:
        return self._cluster.hints(request)

    async def apply(self, hints: Sequence[pb.Hint], *, timeout_s: float) -> list[bytes]:
        return await self._cluster.apply(hints, self._clock() + timeout_s)

    async def sample(self) -> pb.SampleReply:
        return await self._sampler.sample()

    # Recording a trace.

    def trace(self, request: pb.TraceRequest) -> pb.TraceReply:
        return self._recorder.read(request)

    def trace_share(self) -> float:
        """The time of this node's share of a match, or 0 if it is not being traced."""
        return self._recorder.note_share() if self._recorder.on else 0.0

    def trace_matches(self, page: bytes) -> None:
        self._recorder.take_report(page)

    # What the Store says of itself.

    @property
    def capacity_bytes(self) -> int:
        """Its weight in a cluster: the drives that work, or the RAM if that is more."""
        flash_bytes = sum(drive.size for drive in self._flash.drives if not drive.fault)
        return max(self._allocator.arena.size, flash_bytes)

    @property
    def starved(self) -> bool:
        """Whether someone is waiting for RAM that is held."""
        return self._allocator.starved

    def obstructors(self, stalled: Sequence[Held]) -> set[int]:
        """Which of these stalled calls, given by the RAM that each holds, keep a waiter out."""
        states, pinned, size = self._states, self._pins.slots, self._allocator.arena.size
        views = states.ram_extents(self._loans.in_view())
        pins = states.ram_extents(pinned[states.in_ram(pinned)])
        found = (obstructors(size, w, views, pins, stalled) for w in self._allocator.wanted())
        return set().union(*found)

    @property
    def short_of_headroom(self) -> bool:
        return not self._admission.admits_every_put

    @property
    def is_small(self) -> bool:
        """Whether it is full with so few runs of blocks that a cluster would fill unevenly."""
        full = self._states.blocks_when_full
        return full > 0 and max(full, self._index.count) < _FEW_BLOCKS

    @needs_no_commit
    def clock(self) -> float:
        """The clock by which a put says when it set out."""
        return self._clock()

    def record_digest(self) -> bytes:
        return self._cluster.record_digest()

    def standing(self) -> pb.HelloReply:
        reply = self._cluster.standing()
        reply.has_keeps = bool(self._keeps)
        return reply

    def failed_drives(self) -> list[str]:
        return [str(drive.files.folder) for drive in self._flash.drives if drive.fault]

    def absent_drives(self) -> list[str]:
        return self._flash.absent_drives()

    def working_drives(self) -> list[int]:
        """Their numbers, in the order of --drive."""
        return [drive.number for drive in self._flash.drives if not drive.fault]

    def stats(self) -> pb.StatsReply:
        """A copy of all its figures."""
        index, arena = self._index, self._allocator.arena
        drives = [drive.stats() for drive in self._flash.drives]
        cluster = self._cluster.stats()
        striped = self.is_small and len(cluster.members) > 1  # so any parent may be elsewhere
        return pb.StatsReply(
            node_id=self._node.node_id,
            host_id=self._node.host_id,
            draining=self._node.draining,
            uptime_s=self._clock() - self._started,
            blocks=index.count,
            max_blocks=index.max_blocks,
            evicted_blocks=self._states.evicted_blocks,
            ram_bytes=arena.size,
            ram_used_bytes=arena.space.used,
            flash_bytes=sum(drive.size_bytes for drive in drives if not drive.fault),
            flash_used_bytes=sum(drive.used_bytes for drive in drives),
            unwritten_bytes=self._states.queued_bytes,
            pinned_bytes=self._pins.bytes,
            lent_bytes=self._loans.bytes,
            kept_bytes=self._keeps.kept_bytes,
            keep_quota_bytes=self._keeps.quota_bytes,
            drives=drives,
            admission=self._admission.stats(),
            orphaned_share=0 if striped else orphaned_share(index),
            refused_blocks=self._puts.refused_blocks,
            corrupt_blocks=self._eraser.corrupt_blocks,
            cleared_blocks=self._eraser.cleared_blocks,
            expired_blocks=self._visibility.expired_blocks,
            max_age_s=self._visibility.max_age_s,
            models=self._model_stats(),
            cluster=cluster,
            **asdict(self._counters.total()),
        )

    def _note_released(self, slots: Slots) -> None:
        for evictor in self._allocator, self._flash, self._puts:
            evictor.note_released(slots)

    def _page(self, cursor: int) -> tuple[Slots, int]:
        stop = min(cursor + MAX_KEYS, end := self._index.end)
        slots = self._index.alive(slice(cursor, stop)).nonzero()[0] + cursor
        return slots, stop if stop < end else 0

    def _keys(self, slots: Slots) -> Keys:
        return Keys(self._index.digests(slots), self._index.lineage(slots))

    def _labels(self, slots: Slots) -> list[str]:
        """Of some of these blocks' models and writers."""
        tags = np.union1d(self._index.writers(slots), self._index.models(slots))[:MAX_COPIED_NAMES]
        return [self.label(tag) for tag in tags.tolist()]

    def _model_stats(self) -> Iterator[pb.ModelStats]:
        counters, modes = self._counters, self._modes
        for model in counters.by_model | modes.settings:
            name = self.label(model)
            if not is_name(name) and model in modes.settings:  # a setting never forgets its name
                name = modes.settings[model].label
            traffic = counters.by_model.get(model, Traffic())
            yield pb.ModelStats(name=name, mode=modes.of(model), **asdict(traffic))
        if counters.other != Traffic():
            yield pb.ModelStats(name=OTHER, mode=Mode.ON, **asdict(counters.other))

    def _match(
        self, digests: Digests, slots: Slots, model: int, spare: Mask | None = None
    ) -> tuple[int, bool]:
        count = self._load_leading(slots, spare)
        self.count_match(model, count, len(slots) - count)
        if self._recorder.on:
            self._recorder.note_match(digests, count)
        last = slots.item(count - 1) if count else 0
        if at_end := self._admission.conversation_ends.is_end(last):
            self._admission.expect(last, digests[count:])
        return count, at_end

    def _tell_policy(
        self, digests: Digests, slots: Slots, model: int, ours: Mask | None = None
    ) -> None:
        # A model that is off misses on purpose. Counting that would teach the policy that it
        # evicts too early.
        if self._modes.of(model) is not Mode.OFF:
            self._policy.matched(digests, slots, ours)

    def _load_leading(self, slots: Slots, spare: Mask | None) -> int:
        """Starts to load the blocks that a match has found. Returns how many there are."""
        count = leading(slots)
        if self._flash.drives:  # a get usually follows, and the drives can work in between
            wanted = slots[:count] if spare is None else slots[:count][~spare[:count]]
            self._flash.loader.prefetch(wanted, self._clock() + _MATCH_TIMEOUT_S)
        return count
