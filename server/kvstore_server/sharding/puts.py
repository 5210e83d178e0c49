"""Offers and puts that pass through the supervisor."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import numpy as np

from kvstore import protocol
from kvstore.arrays import Offsets, Positions, Sizes, spans, starts_of, total
from kvstore.keys import KEY_BYTES, is_mixed
from kvstore.names import tag_of
from kvstore.protocol import MASK
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.framing import INLINE_BYTES
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.sharding.buffers import Buffers
from kvstore_server.sharding.lookups import RelayedLookups
from kvstore_server.sharding.merges import changed, part_of
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import Places, ShardStores, replies_of
from kvstore_server.store import Put, Receiver, when_sent
from kvstore_server.waiting import Clock


@dataclass(slots=True)
class RelayedPut(Put):
    request: pb.PutRequest = field(default_factory=pb.PutRequest)


class RelayedPuts:
    def __init__(
        self, stores: ShardStores, lookups: RelayedLookups, buffers: Buffers, clock: Clock
    ) -> None:
        self._stores, self._lookups, self._buffers, self._clock = stores, lookups, buffers, clock

    def parse(self, request: pb.PutRequest, *, verify: bool = False) -> RelayedPut:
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

    async def offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        return await self._offer_to(await self._stores.find(checks.digests(request)), request)

    async def _offer_to(self, places: Places, request: pb.OfferRequest) -> pb.OfferReply:
        """One shard admits it for all, since a conversation that lacks any shard's part is useless.

        That is the shard of the first missing block.
        """
        stores, held = self._stores, places.sizes > 0
        deciding = None if held.all() else stores.shards[places.shards.item(first := held.argmin())]
        continuing = request.continuing
        if deciding and first and not continuing:
            last = pb.LocateRequest(keys=request.keys[(first - 1) * KEY_BYTES : first * KEY_BYTES])
            continuing = (await self._lookups.locate(last)).tips == b"\1"
        requests = {
            shard: part_of(request, rows, continuing=continuing or shard is not deciding)
            for shard, rows in stores.rows_by_shard(places.shards).items()
        }
        replies = await stores.ask(protocol.OFFER, requests)
        verdict = (deciding and replies.get(deciding)) or pb.OfferReply()
        return changed(verdict, mask=held.tobytes(), clock=self._clock())

    async def put(self, put: RelayedPut, receive: Receiver, caller: Caller) -> pb.PutReply:
        places, request = await self._stores.find(put.keys.digests), put.request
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
        reply = await self._pass_on(put, places, receive, caller)
        reply.clock = self._clock()
        return reply

    async def _pass_on(
        self, put: RelayedPut, places: Places, receive: Receiver, caller: Caller
    ) -> pb.PutReply:
        """For a put that has been admitted. Without room in time, `receive` is never called."""
        stores = self._stores
        stored, by_shard = places.sizes > 0, stores.rows_by_shard(places.shards)
        new_sizes = put.sizes * ~stored
        if any(
            total(new_sizes[r]) > stores.standing(s).max_block_bytes for s, r in by_shard.items()
        ):
            return pb.PutReply(mask=stored.tobytes())  # that shard's RAM could never take its part
        with contextlib.ExitStack() as stack:
            try:
                taking = self._buffers.take(total(put.sizes), stack)
                buffer, memory = await asyncio.wait_for(taking, put.timeout_s)
            except TimeoutError:
                return pb.PutReply(mask=stored.tobytes())
            offsets = _side_by_side(put.sizes, np.concatenate([np.arange(0), *by_shard.values()]))
            checksums = await receive(spans(memory, offsets, put.sizes) if len(stored) else [])
            whole = changed(
                put.request,
                checksums=checksums.tobytes(),
                data=b"",
                origins=put.request.origins
                if put.request.copy
                else b"",  # or nothing has checked them
                caches=put.request.caches if put.request.copy else b"",
                admitted=True,
                offered_at=put.offered_at,
            )
            calls = {
                shard: shard.call(
                    Shard.put,
                    *(buffer, offsets.item(rows[0]), stores.tenant),
                    *(part_of(whole, rows), caller, put.verify),
                )
                for shard, rows in by_shard.items()
            }
            replies = await replies_of(calls)
        stored[:] = False
        for shard, reply in replies.items():
            stored[by_shard[shard]] = np.frombuffer(reply.mask, MASK)
        overtaken = any(reply.overtaken for reply in replies.values())
        return pb.PutReply(mask=stored.tobytes(), overtaken=overtaken)


def _side_by_side(sizes: Sizes, order: Positions) -> Offsets:
    """Each block's offset, if they are laid out in that order."""
    offsets = np.empty(len(sizes), protocol.OFFSET)
    offsets[order] = starts_of(sizes[order])
    return offsets
