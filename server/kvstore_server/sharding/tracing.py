"""Gathers the shards' logs for `kvstore trace` into one."""

from collections import defaultdict
from collections.abc import Iterable

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.sharding.merges import changed
from kvstore_server.sharding.process import ShardProcess
from kvstore_server.sharding.stores import ShardStores
from kvstore_server.store.recorder import Recorder
from kvstore_server.waiting import Clock


class Tracing:
    def __init__(self, stores: ShardStores, clock: Clock, wall_clock: Clock) -> None:
        self._stores, self._clocks = stores, (clock, wall_clock)
        self.start_afresh()

    def start_afresh(self) -> None:
        """The reader then sees another log, and so knows that some of the last is lost."""
        self._recorder = Recorder(*self._clocks)
        self._log_id, self._relayed_shares = b"", 0

    def tick(self) -> None:
        self._recorder.tick()

    def note_shares(self, replies: Iterable[pb.LocateReply], *, kept: bool) -> None:
        """These shards had shares of one relayed match. If `kept`, a client will report one."""
        if shares := sum(reply.traced_at > 0 for reply in replies):
            self._relayed_shares += shares - kept

    async def read(self, request: pb.TraceRequest) -> pb.TraceReply:
        if (own := self._recorder.read(request)).busy:
            return own
        if own.log_id != self._log_id:
            self._log_id, self._relayed_shares = own.log_id, 0
            self._received = defaultdict[ShardProcess, int](int)
            self._last: dict[ShardProcess, pb.TraceReply] = defaultdict(pb.TraceReply)
            await self._stores.ask_serving(protocol.TRACE, changed(request, close=True))
        if request.close:
            return own
        received, last = self._received, self._last
        requests = {
            shard: changed(request, log_id=last[shard].log_id, received=received[shard])
            for shard in self._stores.serving
        }
        for shard, reply in (await self._stores.ask(protocol.TRACE, requests)).items():
            if received[shard] == requests[shard].received:  # or another call has taken these
                last[shard] = reply
                received[shard] += len(reply.pages)
                for page in reply.pages:
                    self._recorder.take_report(page)
        own = self._recorder.read(request)
        own.shares = max(sum(each.shares for each in last.values()) - self._relayed_shares, 0)
        own.dropped_events += sum(each.dropped_events for each in last.values())
        own.more |= any(each.more for each in last.values())
        return own
