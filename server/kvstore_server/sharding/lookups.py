"""The relayed calls that look for blocks. A block may be on any shard, so most ask them all."""

from typing import Any

import numpy as np

from kvstore import events, protocol
from kvstore.arrays import leading, total
from kvstore.protocol import MASK, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import checks
from kvstore_server.admission.control import LOCAL, Caller
from kvstore_server.sharding import merges
from kvstore_server.sharding.merges import changed, part_of
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import ShardAwayError, ShardStores
from kvstore_server.sharding.tracing import Tracing


class RelayedLookups:
    def __init__(self, stores: ShardStores, tracing: Tracing) -> None:
        self._stores, self._tracing = stores, tracing

    async def on_any(self, method: Method, request: Any) -> pb.MaskReply:
        """True for each key where any shard says so."""
        count = len(checks.digests(request))
        held = merges.mask(await self._stores.ask_serving(method, request), count)
        return pb.MaskReply(mask=held.tobytes())

    async def match(self, request: pb.KeysRequest) -> pb.MatchReply:
        owned = b"\1" * len(checks.digests(request))
        located = await self.locate(
            pb.LocateRequest(keys=request.keys, owned=owned, model=request.model)
        )
        count = leading(np.frombuffer(located.mask, MASK))
        return pb.MatchReply(count=count, tip=count > 0 and located.tips[count - 1] > 0)

    async def locate(self, request: pb.LocateRequest) -> pb.LocateReply:
        """Each shard has a share of a match or an offer, as each node of a cluster does."""
        stores, count = self._stores, len(digests := checks.digests(request))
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
        self._tracing.note_shares(replies, kept=request.share)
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
        self.count_matches(report)
        if reply.short_of_headroom and 0 < count < len(rows) and reply.tips[rows[count - 1]]:
            keys = digests[count - 1 : count + protocol.MAX_CONTINUING_KEYS].tobytes()
            continuing = pb.LocateRequest(keys=keys, continuing=True)
            await self._stores.ask_serving(protocol.LOCATE, continuing)

    async def estimate(self, request: pb.KeysRequest, caller: Caller) -> pb.EstimateReply:
        shards, sizes = await self._stores.find(checks.digests(request))
        by_shard = self._stores.rows_by_shard(shards[: (count := leading(sizes))])
        requests = {shard: part_of(request, rows) for shard, rows in by_shard.items()}
        replies = await self._stores.ask(protocol.ESTIMATE, requests, caller)
        seconds = max((reply.seconds for reply in replies.values()), default=0.0)
        return pb.EstimateReply(count=count, bytes=total(sizes[:count]), seconds=seconds)

    async def get_small(self, request: pb.GetSmallRequest) -> pb.GetSmallReply:
        checks.key(request)
        places = await self._stores.find(checks.digests(pb.KeysRequest(keys=request.key)))
        shard = self._stores.shards[places.shards.item()]
        replies = await self._stores.ask(protocol.GET_SMALL, {shard: request})
        reply: pb.GetSmallReply = replies.get(shard, pb.GetSmallReply(absent=True))
        return reply

    async def scan(self, request: pb.ScanRequest) -> pb.ScanReply:
        """The shards come one after another, each with an equal range of the cursors."""
        shards = self._stores.shards
        number, cursor = divmod(request.cursor, span := 2**32 // len(shards))
        reply = pb.ScanReply()
        for shard in shards[number : number + 1]:
            asked = {shard: changed(request, cursor=cursor)} if shard.serving else {}
            replies = await self._stores.ask(protocol.SCAN, asked)
            if not replies and self._stores.drives:
                raise ShardAwayError
            reply = replies.get(shard, reply)
        if reply.cursor or number + 1 < len(shards):
            reply.cursor = number * span + (reply.cursor or span)
        return reply

    def count_matches(self, matches: pb.HelloRequest) -> None:
        """Any one shard can count them."""
        for shard in self._stores.serving[:1]:
            shard.call(Shard.answer, self._stores.tenant, protocol.HELLO.code, matches, LOCAL)
