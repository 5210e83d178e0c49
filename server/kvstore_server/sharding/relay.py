"""The contract's calls on a node with shards, for one tenant. It stands in for `Api` and `Store`.

Most calls go to every shard, whose Stores have the rules. While a shard is away its blocks miss,
and calls that have to reach every block, such as a delete, fail.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kvstore import events, protocol
from kvstore.arrays import leading, total
from kvstore.keys import KEY_BYTES, is_mixed
from kvstore.names import tag_of
from kvstore.protocol import CHECKSUM, MASK, MAX_KEYS, SIZE, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.framing import INLINE_BYTES
from kvstore_server import checks
from kvstore_server.admission.control import LOCAL, Caller
from kvstore_server.admission.link import Link
from kvstore_server.cluster.participant import Participant
from kvstore_server.ram.obstruction import Held
from kvstore_server.sharding import merges, transfers
from kvstore_server.sharding.figures import Figures
from kvstore_server.sharding.merges import changed, part_of
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import Places, ShardAwayError, ShardStores
from kvstore_server.sharding.tracing import Tracing
from kvstore_server.sharding.transfers import Buffers, RelayedGet, RelayedPut
from kvstore_server.store import ArenaFile, Put, Receiver, when_sent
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
        self.figures, self.tracing = (
            Figures(stores, cluster, node, clock),
            Tracing(stores, clock, wall_clock),
        )
        self._link, self._refresh, self._clock, self._buffers = link, refresh, clock, Buffers()
        self.instant: dict[Method, Callable[[Any], Any]] = {
            protocol.DRAIN: self._drain,
            protocol.HINTS: self._hints,
        }
        calls: dict[Method, Callable[[Any], Awaitable[Any]]] = {
            protocol.HELLO: self._hello,
            protocol.MATCH: self._match,
            protocol.LOCATE: self._locate,
            protocol.CONTAINS: partial(self._any, protocol.CONTAINS),
            protocol.PREFETCH: partial(self._any, protocol.PREFETCH),
            protocol.PIN: partial(self._any, protocol.PIN),
            protocol.GET_SMALL: self._get_small,
            protocol.OFFER: self._offer,
            protocol.DELETE: self._delete,
            protocol.FLUSH: self._flush,
            protocol.CLEAR: self._clear,
            protocol.SET_MODE: self._set_mode,
            protocol.FORGET_DRIVE: self._forget_drive,
            protocol.SCAN: self._scan,
            protocol.SYNC: self._sync,
            protocol.APPLY: self._apply,
            protocol.SAMPLE: lambda _: cluster.sample(),
            protocol.STATS: lambda _: self.figures.read(),
            protocol.TRACE: self.tracing.read,
            protocol.KEEP: self._keep,
            protocol.RELEASE: self._release,
            protocol.LIST_KEEPS: self._list_keeps,
            protocol.LIST_KEPT: self._list_kept,
        }
        self.awaited: dict[Method, Callable[[Any, Caller], Awaitable[Any]]] = {
            **{method: partial(_for_any_caller, call) for method, call in calls.items()},
            protocol.ESTIMATE: self._estimate,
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
        )

    async def _hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        reply = self.hello(request)
        if request.matches or request.traced:
            self._report(changed(request, run_id=b""))
        return reply

    def _report(self, matches: pb.HelloRequest) -> None:
        """Any one shard can count them."""
        for shard in self.stores.serving[:1]:
            shard.call(Shard.answer, self.stores.tenant, protocol.HELLO.code, matches, LOCAL)

    def _drain(self, request: pb.DrainRequest) -> pb.HelloReply:
        self.node.draining = request.draining
        return self._greeting()

    # Looking up.

    async def _any(self, method: Method, request: Any) -> pb.MaskReply:
        count = len(checks.digests(request))
        held = merges.mask(await self.stores.ask_serving(method, request), count)
        return pb.MaskReply(mask=held.tobytes())

    async def _match(self, request: pb.KeysRequest) -> pb.MatchReply:
        owned = b"\1" * len(checks.digests(request))
        located = await self._locate(
            pb.LocateRequest(keys=request.keys, owned=owned, model=request.model)
        )
        count = leading(np.frombuffer(located.mask, MASK))
        return pb.MatchReply(count=count, tip=count > 0 and located.tips[count - 1] > 0)

    async def _locate(self, request: pb.LocateRequest) -> pb.LocateReply:
        """Each shard has a share of a match or an offer, as each node of a cluster does."""
        stores, count = self.stores, len(digests := checks.digests(request))
        owners = stores.owners(digests)
        masks = {
            name: unpack(name, raw, MASK, count)
            for name in ("owned", "offered")
            if (raw := getattr(request, name))
        }
        requests = {
            shard: changed(
                request,
                share=request.share or "owned" in masks,
                **{
                    name: (mask & (owners == shard.number)).tobytes()
                    for name, mask in masks.items()
                },
            )
            for shard in stores.serving
        }
        if not (replies := list((await stores.ask(protocol.LOCATE, requests)).values())):
            raise ShardAwayError
        reply = merges.located(replies, count)
        self.tracing.note_shares(replies, kept=request.share)
        if "owned" in masks and not request.share:
            await self._finish_match(request, reply, masks["owned"])
            reply.short_of_headroom, reply.traced_at = False, 0
        return reply

    async def _finish_match(
        self, request: pb.LocateRequest, reply: pb.LocateReply, owned: Any
    ) -> None:
        held = np.frombuffer(reply.mask, MASK)
        rows = (held | owned).nonzero()[0]
        digests, count = checks.digests(request)[rows], leading(held[rows])
        counts = pb.MatchCounts(
            model=request.model, matched_blocks=count, unmatched_blocks=len(rows) - count
        )
        report = pb.HelloRequest(protocol=protocol.VERSION, matches=[counts])
        if reply.traced_at:
            report.traced = events.pack(
                [(digests, events.Kind.MATCH, reply.traced_at, count, 0, 0, 0)]
            )
        self._report(report)
        if reply.short_of_headroom and 0 < count < len(rows) and reply.tips[rows[count - 1]]:
            keys = digests[count - 1 : count + protocol.MAX_CONTINUING_KEYS].tobytes()
            continuing = pb.LocateRequest(keys=keys, continuing=True)
            await self.stores.ask_serving(protocol.LOCATE, continuing)

    async def _estimate(self, request: pb.KeysRequest, caller: Caller) -> pb.EstimateReply:
        shards, sizes = await self.stores.find(checks.digests(request))
        by_shard = self.stores.rows_by_shard(shards[: (count := leading(sizes))])
        requests = {shard: part_of(request, rows) for shard, rows in by_shard.items()}
        replies = await self.stores.ask(protocol.ESTIMATE, requests, caller)
        seconds = max((reply.seconds for reply in replies.values()), default=0.0)
        return pb.EstimateReply(count=count, bytes=total(sizes[:count]), seconds=seconds)

    # Moving blocks.

    def get(self, request: pb.GetRequest, caller: Caller, *, verify: bool = False) -> RelayedGet:
        return RelayedGet(self.stores, self._buffers, request, caller, verify, self._clock)

    async def _get_small(self, request: pb.GetSmallRequest) -> pb.GetSmallReply:
        checks.key(request)
        places = await self.stores.find(checks.digests(pb.KeysRequest(keys=request.key)))
        shard = self.stores.shards[places.shards.item()]
        replies = await self.stores.ask(protocol.GET_SMALL, {shard: request})
        reply: pb.GetSmallReply = replies.get(shard, pb.GetSmallReply(absent=True))
        return reply

    async def _offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        return await self._offer_to(await self.stores.find(checks.digests(request)), request)

    async def _offer_to(self, places: Places, request: pb.OfferRequest) -> pb.OfferReply:
        """One shard admits it for all, since a conversation that lacks any shard's part is useless.

        That is the shard of the first missing block.
        """
        stores, held = self.stores, places.sizes > 0
        deciding = None if held.all() else stores.shards[places.shards.item(first := held.argmin())]
        continuing = request.continuing
        if deciding and first and not continuing:
            last = pb.LocateRequest(keys=request.keys[(first - 1) * KEY_BYTES : first * KEY_BYTES])
            continuing = (await self._locate(last)).tips == b"\1"
        requests = {
            shard: part_of(request, rows, continuing=continuing or shard is not deciding)
            for shard, rows in stores.rows_by_shard(places.shards).items()
        }
        replies = await stores.ask(protocol.OFFER, requests)
        verdict = (deciding and replies.get(deciding)) or pb.OfferReply()
        return changed(verdict, mask=held.tobytes(), clock=self._clock())

    def parse_put(self, request: pb.PutRequest, *, verify: bool = False) -> RelayedPut:
        put = checks.put(request, lambda label: tag_of(label) if label else 0, verify=verify)
        offered_at = when_sent(request.offered_at, self._clock())
        return RelayedPut(
            put.keys,
            put.sizes,
            put.timeout_s,
            offered_at=offered_at,
            verify=verify,
            request=request,
        )

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> pb.PutReply:
        assert isinstance(put, RelayedPut)
        places, request = await self.stores.find(put.keys.digests), put.request
        if not request.admitted:
            offer = pb.OfferRequest(
                keys=request.keys,
                first_lineage=put.keys.lineage[:1].tobytes(),
                continuing=request.continuing,
                copy=request.copy,
                mixed=is_mixed(put.keys.lineage),
                model=request.model,
            )
            said = await self._offer_to(places, offer)
            if said.retry_ms or (places.sizes.all() and total(put.sizes) <= INLINE_BYTES):
                return pb.PutReply(
                    mask=said.mask, retry_ms=said.retry_ms, mode=said.mode, clock=said.clock
                )
        reply = await transfers.put(self.stores, self._buffers, put, places, receive, caller)
        reply.clock = self._clock()
        return reply

    async def put_small(self, *_: object) -> None:
        """It has no short cut for those."""

    async def _flush(self, request: pb.FlushRequest) -> pb.FlushReply:
        if request.deletes_only:
            replies = await self.stores.ask_serving(protocol.FLUSH, request)
            synced = sum(reply.synced for reply in replies) == len(self.stores.shards)
            synced |= not self.stores.drives
        else:
            synced = await self.cluster.flush(self._clock() + checks.timeout_s(request, np.inf))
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

    async def _scan(self, request: pb.ScanRequest) -> pb.ScanReply:
        """The shards come one after another, each with an equal range of the cursors."""
        shards = self.stores.shards
        number, cursor = divmod(request.cursor, span := 2**32 // len(shards))
        reply = pb.ScanReply()
        for shard in shards[number : number + 1]:
            asked = {shard: changed(request, cursor=cursor)} if shard.serving else {}
            replies = await self.stores.ask(protocol.SCAN, asked)
            if not replies and self.stores.drives:
                raise ShardAwayError
            reply = replies.get(shard, reply)
        if reply.cursor or number + 1 < len(shards):
            reply.cursor = number * span + (reply.cursor or span)
        return reply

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

    # Keeping.

    async def _keep(self, request: pb.KeepRequest) -> pb.KeepReply:
        checks.keep(request)
        stores, label = self.stores, (request.keep.name, request.keep.version)
        was_there = await self._keep_info(*label)
        shards, sizes = await stores.find(checks.digests(request))
        if not (len(sizes) and sizes.all()):
            return pb.KeepReply(refusal="it lacks some of the blocks", lacks_blocks=True)
        info = was_there or request.keep  # a shard that has no part of it yet must get the same end
        requests = {
            shard: part_of(request, rows, keep=info)
            for shard, rows in stores.rows_by_shard(shards).items()
        }
        replies = await stores.ask(protocol.KEEP, requests)
        refusals = [reply for reply in replies.values() if reply.refusal]
        if len(replies) < len(requests):
            refusals.append(pb.KeepReply(refusal=str(ShardAwayError())))
        if refusals and not was_there:
            name, version = label
            undo = pb.ReleaseRequest(name=name, oldest_version=version, newest_version=version)
            await stores.ask_serving(protocol.RELEASE, undo)
        await self._refresh()
        if refusals:
            refusal: pb.KeepReply = refusals[0]
            return refusal
        return pb.KeepReply(keep=await self._keep_info(*label), sizes=sizes.astype(SIZE).tobytes())

    async def _keep_info(self, name: str, version: int) -> pb.KeepInfo | None:
        infos = (await self._list_keeps(pb.ListKeepsRequest())).keeps
        return next((info for info in infos if (info.name, info.version) == (name, version)), None)

    async def _release(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        replies = await self.stores.ask_all(protocol.RELEASE, request)
        released, saved = any(r.released for r in replies), all(r.saved for r in replies)
        return pb.ReleaseReply(released=released, saved=saved)

    async def _list_keeps(self, request: pb.ListKeepsRequest) -> pb.ListKeepsReply:
        replies = await self.stores.ask_all(protocol.LIST_KEEPS, request)
        return pb.ListKeepsReply(keeps=merges.keeps(k for reply in replies for k in reply.keeps))

    async def _list_kept(self, request: pb.ListKeptRequest) -> pb.ListKeptReply:
        """The shards' parts follow one another."""
        stores, label = self.stores, (request.name, request.version)
        listings = await stores.ask_all(protocol.LIST_KEEPS, pb.ListKeepsRequest())
        prints, sizes, start, room = b"", b"", request.start, MAX_KEYS
        for shard, listing in zip(stores.serving, listings, strict=False):
            count = sum(k.blocks_here for k in listing.keeps if (k.name, k.version) == label)
            if taken := min(max(count - start, 0), room):
                asked = {shard: changed(request, start=start)}
                for page in (await stores.ask(protocol.LIST_KEPT, asked)).values():
                    prints += page.fingerprints[: taken * CHECKSUM.itemsize]
                    sizes += page.sizes[: taken * SIZE.itemsize]
            start, room = max(start - count, 0), room - taken
        return pb.ListKeptReply(fingerprints=prints, sizes=sizes)


async def _for_any_caller(call: Callable[[Any], Awaitable[Any]], request: Any, _: Caller) -> Any:
    return await call(request)
