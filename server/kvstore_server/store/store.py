"""The Store's calls. The API parses requests into them, and the lanes only move the bytes.

The short rules are here. A get is in `read.py`, a put in `write.py`, and a clear in `erasure/`.
The calls of `Store.lookups` and `Store.listings` are in files of those names.
A `model` is a tag (see `tag`), or 0 if the call names none.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kvstore.arrays import Digests, Lineage, Mask, Sizes
from kvstore.keys import DIGEST, prompts_in
from kvstore.modes import Mode
from kvstore.names import Names
from kvstore.namespace import ROUTE_RUN
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL, Admission, Caller
from kvstore_server.blocks.loans import Loans
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.selection import Selection
from kvstore_server.blocks.states import BlockStates
from kvstore_server.cluster.holdings import StoreHoldings
from kvstore_server.cluster.participant import Participant, StoreIdentity
from kvstore_server.cluster.sample import Sampler
from kvstore_server.erasure.descriptions import Description, Descriptions
from kvstore_server.erasure.eraser import ClearReport, Eraser
from kvstore_server.erasure.modes import Modes, ModeSetting
from kvstore_server.erasure.state_file import open_state_file
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction import Policy
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.flash import Flash
from kvstore_server.index import Slots
from kvstore_server.keeping.keeps import Keeps
from kvstore_server.ram import Allocator
from kvstore_server.ram.arena_file import ArenaFile
from kvstore_server.ram.obstruction import Held, obstructors
from kvstore_server.ram.relocation import Relocator
from kvstore_server.store.counters import Counters
from kvstore_server.store.figures import Figures
from kvstore_server.store.group import SmallPut, commits_before_each_call, needs_no_commit
from kvstore_server.store.listings import Listings
from kvstore_server.store.lookups import Lookups
from kvstore_server.store.read import Get, GetHandler, SingleGet
from kvstore_server.store.readmission import Readmission
from kvstore_server.store.recorder import Recorder
from kvstore_server.store.write import Put, PutHandler, PutResult, Receiver
from kvstore_server.waiting import Clock

_FEW_BLOCKS = 16 * ROUTE_RUN
_NO_KEYS = np.empty(0, DIGEST)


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
        self._counters, self._recorder = Counters(), Recorder(clock, wall_clock)
        self._policy = deferred = DeferredPolicy(policy)
        # Pins may take half of the arena and loans a quarter, which leaves a quarter for all else.
        pin_bytes = arena.size // 2 if pin_bytes is None else min(pin_bytes, arena.size // 2)
        self._pins = pins = Pins(states, pin_bytes)
        self._loans = loans = Loans(states, arena.size)
        self._names, self._modes = Names(), Modes(wall_clock)
        self._descriptions = descriptions = Descriptions(states.index, clock)
        self._state_file = open_state_file(flash.drives, self._modes, self._names, descriptions)
        visibility = Visibility(states, self._modes, max_age_s or 0.0, clock, wall_clock)
        self._visibility = visibility
        self._eraser = Eraser(states, visibility, pins, allocator, flash, clock)
        sampler, key = Sampler(states.index, visibility), identity.encryption_key
        self.holdings = StoreHoldings(sampler, visibility, self._eraser, flash, key, clock)
        # A shard is in no cluster by itself. Its supervisor keeps the ledger, and calls `holdings`.
        ledger_drives = [] if flash.siblings.shards else flash.drives
        self._cluster = Participant(identity, self.holdings, self._modes, ledger_drives, clock)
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
        self.lookups = Lookups(
            states.index,
            visibility,
            self._modes,
            deferred,
            flash,
            admission,
            self._counters,
            self._recorder,
            clock,
            self._commit,
        )
        self.listings = Listings(states.index, visibility, self._eraser, self._names, self._commit)
        self._figures = Figures(
            node=identity.node,
            states=states,
            arena=arena,
            flash=flash,
            pins=pins,
            loans=loans,
            keeps=self._keeps,
            admission=admission,
            puts=self._puts,
            eraser=self._eraser,
            visibility=visibility,
            cluster=self._cluster,
            counters=self._counters,
            modes=self._modes,
            names=self._names,
            descriptions=descriptions,
            clock=clock,
            started=clock(),
        )

    async def start(self) -> None:
        if not self._flash.siblings.shards:
            await self._cluster.start()
        self._flash.follow_failures(
            Readmission(
                self.holdings,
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
        self._descriptions.tick()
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

    def describe(self, caches: Iterable[Description]) -> str:
        """Returns why some of these were refused, or else nothing."""
        return self._descriptions.learn(caches)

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
        tentative: bool = False,
        verify: bool = False,
    ) -> Get:
        """Begins a get. Use it in a `with`.

        With `sizes`, a block of another size is a miss. `earlier` are keys that the caller reads
        first, over another connection. With `borrow`, it means to ask for loans. With `verify`, the
        node checks each block's checksum, for a caller that does not. If `tentative`, absent blocks
        are not counted as misses.
        """
        deadline, traffic = self._clock() + timeout_s, self._counters.of(model)
        request = digests, sizes, earlier, caller, deadline
        return Get(self._gets, *request, traffic, borrow=borrow, tentative=tentative, verify=verify)

    def get_single(self, key: bytes, size: int, model: int = 0) -> SingleGet | None:
        """Like `get` for one block in RAM, and a caller on no slow link. None if it takes that."""
        return self._gets.get_single(key, size, self._counters.of(model))

    @needs_no_commit
    def get_small(self, key: bytes, size: int = 0, model: int = 0) -> tuple[bytes, int] | None:
        """The block and its checksum, None for a miss, or no bytes if it takes a full `get`."""
        traffic = self._counters.of(model)
        if found := self._puts.read_from_group(key, size):
            traffic.ram_hits += 1
            traffic.read_bytes += len(found[0])
            return found
        self._commit()
        return self._gets.get_small(key, size, traffic)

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
        if not self.holdings.is_new(erasure_id):
            return np.zeros(len(digests), bool)
        stored = self.lookups.contains(digests)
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
        self.holdings.is_new(erasure_id)  # so that a hint of this clear is passed over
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

    def merge_modes(self, settings: Iterable[ModeSetting]) -> list[ModeSetting]:
        """Takes in those of the node's other shards. Returns all that it has."""
        self._modes.merge(settings)
        return list(self._modes.settings.values())

    # Keeping in step with a cluster.

    def sync(self, request: pb.SyncRequest) -> pb.SyncReply:
        return self._cluster.sync(request)

    def hints(self, request: pb.HintsRequest) -> pb.HintsReply:
        return self._cluster.hints(request)

    async def apply(self, hints: Sequence[pb.Hint], *, timeout_s: float) -> list[bytes]:
        return await self._cluster.apply(hints, self._clock() + timeout_s)

    async def sample(self) -> pb.SampleReply:
        return await self._cluster.sample()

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
        shards = self._flash.siblings.shards + 1
        return full > 0 and max(full, self._index.count) * shards < _FEW_BLOCKS

    @needs_no_commit
    def clock(self) -> float:
        """The clock by which a put says when it set out."""
        return self._clock()

    def record_digest(self) -> bytes:
        return self._cluster.record_digest()

    def standing(self) -> pb.HelloReply:
        reply = self._cluster.standing()
        reply.has_keeps, reply.small = bool(self._keeps), self.is_small
        return reply

    def failed_drives(self) -> list[str]:
        return [str(drive.files.folder) for drive in self._flash.drives if drive.fault]

    def absent_drives(self) -> list[str]:
        return self._flash.absent_drives()

    def drive_states(self) -> list[tuple[str, int]]:
        """Each one's fault, and its count of transitions."""
        return [(drive.fault, drive.transitions) for drive in self._flash.drives]

    def stats(self) -> pb.StatsReply:
        return self._figures.read(small=self.is_small)

    def _note_released(self, slots: Slots) -> None:
        for evictor in self._allocator, self._flash, self._puts:
            evictor.note_released(slots)
