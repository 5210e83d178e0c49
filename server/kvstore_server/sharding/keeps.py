"""The relayed calls on keeps. Each shard keeps its own blocks, under the keep's name."""

from collections.abc import Awaitable, Callable

from kvstore import protocol
from kvstore.protocol import CHECKSUM, MAX_KEYS, SIZE
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import checks
from kvstore_server.sharding import merges
from kvstore_server.sharding.merges import changed, part_of
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import ShardAwayError, ShardStores, replies_of


class RelayedKeeps:
    def __init__(self, stores: ShardStores, refresh: Callable[[], Awaitable[None]]) -> None:
        self._stores, self._refresh = stores, refresh

    async def keep(self, request: pb.KeepRequest) -> pb.KeepReply:
        checks.keep(request)
        stores, label = self._stores, (request.keep.name, request.keep.version)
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
            undo = stores.tenant, *label, checks.timeout_s(request)
            await replies_of({shard: shard.call(Shard.release, *undo) for shard in stores.serving})
        await self._refresh()
        if refusals:
            refusal: pb.KeepReply = refusals[0]
            return refusal
        return pb.KeepReply(keep=await self._keep_info(*label), sizes=sizes.astype(SIZE).tobytes())

    async def _keep_info(self, name: str, version: int) -> pb.KeepInfo | None:
        infos = (await self.list_keeps(pb.ListKeepsRequest())).keeps
        return next((info for info in infos if (info.name, info.version) == (name, version)), None)

    async def release(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        replies = await self._stores.ask_all(protocol.RELEASE, request)
        released, saved = any(r.released for r in replies), all(r.saved for r in replies)
        return pb.ReleaseReply(released=released, saved=saved)

    async def list_keeps(self, request: pb.ListKeepsRequest) -> pb.ListKeepsReply:
        replies = await self._stores.ask_all(protocol.LIST_KEEPS, request)
        return pb.ListKeepsReply(keeps=merges.keeps(k for reply in replies for k in reply.keeps))

    async def list_kept(self, request: pb.ListKeptRequest) -> pb.ListKeptReply:
        """The shards' parts follow one another."""
        stores, label = self._stores, (request.name, request.version)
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
