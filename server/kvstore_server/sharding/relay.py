"""The contract's calls on a node with shards, for one tenant. It stands in for `Api` and `Store`.

Most calls go to every shard, whose Stores have the rules. While a shard is away its blocks miss,
and calls that have to reach every block, such as a delete, fail.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvstore import protocol
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.admission.link import Link
from kvstore_server.cluster.participant import Participant
from kvstore_server.ram.obstruction import Held
from kvstore_server.sharding import merges
from kvstore_server.sharding.attention import attend
from kvstore_server.sharding.buffers import Buffers
from kvstore_server.sharding.figures import Figures
from kvstore_server.sharding.gets import RelayedGet
from kvstore_server.sharding.keeps import RelayedKeeps
from kvstore_server.sharding.lookups import RelayedLookups
from kvstore_server.sharding.merges import changed
from kvstore_server.sharding.puts import RelayedPut, RelayedPuts
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import ShardStores
from kvstore_server.sharding.tracing import Tracing
from kvstore_server.store import ArenaFile, Put, Receiver
from kvstore_server.waiting import Clock


class Relay:
    arena_file = None  # so the shm lane sends it copies

    def __init__(
        self,
        stores: ShardStores,
        cluster: Participant,
        node: pb.HelloReply,
        link: Link,
        refresh: Callable[[], Awaitable[None]],
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        """`refresh` has the shards report now, and agree on the modes."""
        self.node, self.stores, self.cluster = node, stores, cluster
        self.figures = Figures(stores, cluster, node, clock)
        self.tracing = Tracing(stores, clock, wall_clock)
        self._link, self._refresh, self._clock, self._buffers = link, refresh, clock, Buffers()
        self._lookups = lookups = RelayedLookups(stores, self.tracing)
        self._puts = RelayedPuts(stores, lookups, self._buffers, clock)
        keeps = RelayedKeeps(stores, refresh)
        self.instant: dict[Method, Callable[[Any], Any]] = {
            protocol.DRAIN: self._drain,
            protocol.HINTS: self._hints,
        }
        calls: dict[Method, Callable[[Any], Awaitable[Any]]] = {
            protocol.HELLO: self._hello,
            protocol.MATCH: lookups.match,
            protocol.LOCATE: lookups.locate,
            protocol.CONTAINS: partial(lookups.on_any, protocol.CONTAINS),
            protocol.PREFETCH: partial(lookups.on_any, protocol.PREFETCH),
            protocol.PIN: partial(lookups.on_any, protocol.PIN),
            protocol.GET_SMALL: lookups.get_small,
            protocol.OFFER: self._puts.offer,
            protocol.DELETE: self._delete,
            protocol.FLUSH: self._flush,
            protocol.CLEAR: self._clear,
            protocol.SET_MODE: self._set_mode,
            protocol.FORGET_DRIVE: self._forget_drive,
            protocol.SCAN: lookups.scan,
            protocol.SYNC: self._sync,
            protocol.APPLY: self._apply,
            protocol.SAMPLE: lambda _: cluster.sample(),
            protocol.STATS: lambda _: self.figures.read(),
            protocol.DESCRIBE: self._describe,
            protocol.TRACE: self.tracing.read,
            protocol.KEEP: keeps.keep,
            protocol.RELEASE: keeps.release,
            protocol.LIST_KEEPS: keeps.list_keeps,
            protocol.LIST_KEPT: keeps.list_kept,
        }
        self.awaited: dict[Method, Callable[[Any, Caller], Awaitable[Any]]] = {
            **{method: partial(_for_any_caller, call) for method, call in calls.items()},
            protocol.ESTIMATE: lookups.estimate,
            protocol.ATTEND: partial(attend, stores),
        }

    # What the lanes and the node need of a Store.

    def caller(self, client_id: bytes, host: str | None) -> Caller:
        return Caller(client_id[:32], host is not None and self._link.carries(host))

    def unpin_all(self, client: bytes) -> None:
        for shard in self.stores.serving:
            shard.call(Shard.unpin_all, self.stores.tenant, client)

    def retire(self, file: ArenaFile) -> None:
        """It gives out no file."""

    @property
    def starved(self) -> bool:
        return self._buffers.starved

    def obstructors(self, stalled: Sequence[Held]) -> set[int]:
        return set(range(len(stalled)))

    def drive_states(self) -> list[tuple[str, int]]:
        return [(drive.fault, drive.transitions) for drive in self.stores.drives]

    def tick(self) -> None:
        self.tracing.tick()

    # Greeting.

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        checks.hello(request, self.node)
        reply = self._greeting()
        if request.client_id:
            reply.clock = self._clock()
        if not request.run_id:
            reply.MergeFrom(self.cluster.standing())
            standings = list(map(self.stores.standing, self.stores.shards))
            reply.has_keeps = any(each.has_keeps for each in standings)
            reply.small = all(each.small for each in standings)
        return reply

    def _greeting(self) -> pb.HelloReply:
        standings = list(map(self.stores.standing, self.stores.shards))
        return changed(
            self.node,
            put_bytes=min(each.put_bytes for each in standings),
            max_block_bytes=min(each.max_block_bytes for each in standings),
            weight=sum(each.weight for each in standings),
            shard_weights=self.stores.weights,
            reads_in_place=False,
            takes_descriptions=True,
        )

    async def _hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        # A frozen shard holds up nearly every call. So the node fails its probes, as a frozen node
        # would, and a cluster's clients turn to the others.
        if not request.client_id and (late := [s.overdue for s in self.stores.shards if s.overdue]):
            await asyncio.wait(late)
        reply = self.hello(request)
        if request.matches or request.traced:
            self._lookups.count_matches(changed(request, run_id=b""))
        return reply

    def _drain(self, request: pb.DrainRequest) -> pb.HelloReply:
        self.node.draining = request.draining
        return self._greeting()

    async def _describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        """A shard that returns begins a new run of the node, so clients then describe again."""
        checks.descriptions(request)
        replies = await self.stores.ask_serving(protocol.DESCRIBE, request)
        return pb.DescribeReply(refusal=max((reply.refusal for reply in replies), default=""))

    # Moving blocks.

    def get(self, request: pb.GetRequest, caller: Caller, *, verify: bool = False) -> RelayedGet:
        return RelayedGet(self.stores, self._buffers, request, caller, verify, self._clock)

    def parse_put(self, request: pb.PutRequest, *, verify: bool = False) -> RelayedPut:
        return self._puts.parse(request, verify=verify)

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> pb.PutReply:
        assert isinstance(put, RelayedPut)
        return await self._puts.put(put, receive, caller)

    async def put_small(self, *_: object) -> None:
        """It has no short cut for those."""

    async def _flush(self, request: pb.FlushRequest) -> pb.FlushReply:
        flush = self.stores.flush_deletes if request.deletes_only else self.cluster.flush
        synced = await flush(self._clock() + checks.timeout_s(request, np.inf))
        return pb.FlushReply(synced=synced, record_digest=self.cluster.record_digest())

    # Removing and hiding.

    async def _delete(self, request: pb.DeleteRequest) -> pb.MaskReply:
        count = len(checks.digests(request))
        held = merges.mask(await self.stores.ask_all(protocol.DELETE, request), count)
        if not request.corrupt:
            self.cluster.note_delete(request.erasure_id)
        return pb.MaskReply(mask=held.tobytes())

    async def _clear(self, request: pb.ClearRequest) -> pb.ClearReply:
        return merges.cleared(await self.stores.ask_all(protocol.CLEAR, request))

    async def _set_mode(self, request: pb.SetModeRequest) -> pb.SetModeReply:
        replies = await self.stores.ask_all(protocol.SET_MODE, request)
        await self._refresh()
        saved, in_use = any(r.saved for r in replies), any(r.in_use for r in replies)
        return pb.SetModeReply(saved=saved, in_use=in_use)

    async def _forget_drive(self, request: pb.ForgetDriveRequest) -> pb.ForgetDriveReply:
        return merges.forgotten(await self.stores.ask_all(protocol.FORGET_DRIVE, request))

    # Keeping in step with a cluster.

    async def _sync(self, request: pb.SyncRequest) -> pb.SyncReply:
        checks.sync(request)
        reply = self.cluster.sync(request)
        await self._refresh()  # so that the shards have heard of all that it changed
        reply.hello.CopyFrom(self.hello(pb.HelloRequest(protocol=protocol.VERSION)))
        return reply

    def _hints(self, request: pb.HintsRequest) -> pb.HintsReply:
        checks.hints(request.keep)
        return self.cluster.hints(request)

    async def _apply(self, request: pb.ApplyRequest) -> pb.ApplyReply:
        checks.hints(request.hints)
        deadline = self._clock() + checks.timeout_s(request)
        return pb.ApplyReply(done=await self.cluster.apply(request.hints, deadline))


async def _for_any_caller(call: Callable[[Any], Awaitable[Any]], request: Any, _: Caller) -> Any:
    return await call(request)
