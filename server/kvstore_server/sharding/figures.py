"""One tenant's figures on a node with shards."""

import asyncio
import contextlib

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL
from kvstore_server.cluster.participant import Participant
from kvstore_server.sharding import merges
from kvstore_server.sharding.process import ShardProcess
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import ShardStores
from kvstore_server.waiting import Clock

PATIENCE_S = 1.0  # for a shard's figures, after which its last ones stand in


class Figures:
    def __init__(
        self, stores: ShardStores, cluster: Participant, node: pb.HelloReply, clock: Clock
    ) -> None:
        self._stores, self._cluster, self._node, self._clock = stores, cluster, node, clock
        self._started, self._restarts = clock(), 0
        self._last: dict[ShardProcess, pb.StatsReply] = {}
        self._gone = pb.StatsReply()  # the counters of processes that have ended

    def note_gone(self, shard: ShardProcess) -> None:
        self._restarts += 1
        if last := self._last.pop(shard, None):
            self._gone = merges.counters_of(merges.stats([last, self._gone]))

    async def read(self) -> pb.StatsReply:
        stores, node = self._stores, self._node
        await asyncio.gather(*map(self._update, stores.serving))
        replies = [*self._last.values(), self._gone]
        reported = {drive.path: drive for drive in merges.stats(replies).drives}
        drives = [reported.get(str(drive.folder), pb.DriveStats()) for drive in stores.drives]
        for drive, figures in zip(stores.drives, drives, strict=True):
            if not figures.state:
                figures.path, figures.size_bytes = str(drive.folder), drive.size
                figures.state, figures.fault = "failed", protocol.SHARD_AWAY
        cluster = self._cluster.stats()
        cluster.unconfirmed_blocks = sum(reply.cluster.unconfirmed_blocks for reply in replies)
        return merges.stats(
            replies,
            tenant=stores.tenant,
            node_id=node.node_id,
            host_id=node.host_id,
            draining=node.draining,
            uptime_s=self._clock() - self._started,
            drives=drives,
            cluster=cluster,
            shards=len(stores.shards),
            shards_away=len(stores.shards) - len(stores.serving),
            shard_restarts=self._restarts,
        )

    async def _update(self, shard: ShardProcess) -> None:
        arguments = self._stores.tenant, protocol.STATS.code, pb.StatsRequest(), LOCAL
        with contextlib.suppress(OSError):  # which a timeout is too
            reply = await asyncio.wait_for(shard.call(Shard.answer, *arguments), PATIENCE_S)
            if shard.serving:
                self._last[shard] = reply
