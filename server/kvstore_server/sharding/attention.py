"""An Attend that passes through the supervisor. Only queries and results do; no block does."""

from kvstore import protocol
from kvstore.attention import Attention
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.sharding.merges import part_of
from kvstore_server.sharding.stores import ShardStores


async def attend(stores: ShardStores, request: pb.AttendRequest, caller: Caller) -> pb.AttendReply:
    digests, (shape, queries) = checks.digests(request), checks.attention(request)
    places = await stores.find(digests)
    if refused := checks.unreadable(places.sizes, shape):
        return refused
    by_shard = stores.rows_by_shard(places.shards)
    requests = {shard: part_of(request, rows) for shard, rows in by_shard.items()}
    replies = await stores.ask(protocol.ATTEND, requests, caller)
    parts = [Attention.from_reply(reply, queries) for reply in replies.values() if reply.output]
    if len(parts) == len(requests):
        return Attention.merge([Attention.over_nothing(queries), *parts]).to_reply()
    places = await stores.find(digests)
    return checks.unreadable(places.sizes, shape) or pb.AttendReply(late=True)
