"""Starts a node's shards, starts each again if it dies, and stops them.

Whenever a shard goes or returns, the node begins a new run. So clients take the shard's crash as
they would the node's: they make their unsynced deletes again, and `flush` reports the lost puts.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.link import Link
from kvstore_server.cluster.participant import Participant, StoreIdentity
from kvstore_server.errors import SetupError
from kvstore_server.monitoring.lane_stats import LaneStats, added_up
from kvstore_server.security.tenants import Share
from kvstore_server.settings import Settings
from kvstore_server.sharding import settling
from kvstore_server.sharding.channel import Descriptor
from kvstore_server.sharding.figures import PATIENCE_S
from kvstore_server.sharding.layout import Slice
from kvstore_server.sharding.process import ShardProcess
from kvstore_server.sharding.relay import Relay
from kvstore_server.sharding.shard import Access, Plan, Shard
from kvstore_server.sharding.stores import ShardStores
from kvstore_server.stores import OpenFolder, key_of, unopened_drives
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.25
_OVERDUE_S = 1.0  # after which clients are led to other nodes
_SILENT_S = 10.0  # a shard that has not answered for this long is killed
_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0  # of a start that has failed


@dataclass(eq=False, kw_only=True)
class Supervisor:
    settings: Settings
    shares: Mapping[str, Share]  # by tenant
    slices: list[Slice]
    node: pb.HelloReply
    link: Link
    access: Callable[[], Access]
    mode_keys: Callable[[str], Sequence[bytes]]
    on_new_run: Callable[[], None]
    clock: Clock
    wall_clock: Clock
    relays: dict[str, Relay] = field(default_factory=dict)  # by tenant

    def __post_init__(self) -> None:
        self.shards = [ShardProcess(n, self.settings.log_level) for n in range(len(self.slices))]
        self._lanes: dict[object, Mapping[str, LaneStats]] = {}  # as last seen, by process
        self._tasks = Tasks()

    @contextlib.asynccontextmanager
    async def running(
        self, key: bytes | None, leftovers: Mapping[Path, str], open_folder: OpenFolder
    ) -> AsyncIterator[None]:
        whole = Plan(self.shares, leftovers, key, open_folder)
        async with contextlib.AsyncExitStack() as stack:
            for shard in self.shards:
                stack.callback(shard.kill)
            plans = await self._plans(whole)
            await asyncio.gather(*map(ShardProcess.open, self.shards, plans))
            try:
                await self._begin(key)
            except OSError as error:
                raise SetupError(f"cannot start: {error}") from None
            stack.push_async_callback(self._close)
            for shard, plan in zip(self.shards, plans, strict=True):
                self._tasks.start(self._keep_running(shard, plan))
            yield

    async def hand_over(self, number: int, connection: socket.socket) -> None:
        """A client's connection goes to the shard that it has named, if that serves."""
        for shard in self.shards[number : number + 1]:
            if shard.serving:
                await shard.call(Shard.take_connection, Descriptor(connection.fileno()))

    def follow_access(self) -> None:
        """Call when the tokens or the certificate have changed."""
        for shard in self.shards:
            if shard.serving:
                shard.call(Shard.follow, self.access())

    async def lanes(self) -> list[Mapping[str, LaneStats]]:
        """Those of the shards, and of their earlier processes."""

        async def update(shard: ShardProcess) -> None:
            with contextlib.suppress(OSError):
                self._lanes[shard] = await asyncio.wait_for(shard.call(Shard.lanes), PATIENCE_S)

        await asyncio.gather(*(update(shard) for shard in self.shards if shard.serving))
        return list(self._lanes.values())

    async def _plans(self, whole: Plan) -> list[Plan]:
        found = await self._inspect(whole)
        if not all(each.settled for each in found.values()):
            log.info("some drives are new or have been away, so all are first opened together")
            settler = self.shards[0]
            await settler.open(whole._replace(shares=settling.shares_to_settle(self.shares)))
            await settler.close()
            await settler.end()
            found = await self._inspect(whole)

        def share_of(each: Slice, tenant: str) -> Share:
            names = enumerate(found[tenant].names)
            others = frozenset(name for number, name in names if number not in each.drives)
            return each.of(self.shares[tenant], len(self.slices), others)

        return [
            whole._replace(
                shares={tenant: share_of(each, tenant) for tenant in self.shares},
                numa_node=each.numa_node,
            )
            for each in self.slices
        ]

    async def _inspect(self, whole: Plan) -> dict[str, settling.Findings]:
        key, clocks = whole.encryption_key, (self.clock, self.wall_clock)
        with unopened_drives(self.shares, key, whole.open_folder, *clocks) as drives:
            return {
                tenant: await asyncio.to_thread(
                    settling.inspect,
                    *(tenant, share, drives[tenant], self.slices),
                    key_of(tenant, key),
                )
                for tenant, share in self.shares.items()
            }

    async def _begin(self, key: bytes | None) -> None:
        threads = [ThreadPoolExecutor(1, "ledger") for _ in self.settings.drive]
        clocks = self.clock, self.wall_clock
        for shard in self.shards:
            await self._report(shard)
            self._serve(shard)
        for tenant, share in self.shares.items():
            stores = ShardStores(tenant, share, self.shards, self.slices, threads, *clocks)
            for shard in self.shards:
                stores.note_status(shard)
            identity = StoreIdentity(
                self.node, partial(self.mode_keys, tenant), key_of(tenant, key)
            )
            cluster = Participant(identity, stores, stores.modes, stores.drives, self.clock)
            await cluster.start()
            self.relays[tenant] = Relay(
                stores, cluster, self.node, self.link, self._refresh, *clocks
            )
        await self._refresh()

    def _serve(self, shard: ShardProcess) -> None:
        shard.call(Shard.serve, self.access())
        shard.call(Shard.enter_run, self.node.run_id)
        shard.serving = True

    async def _keep_running(self, shard: ShardProcess, plan: Plan) -> None:
        while True:
            await self._watch(shard)
            self._note_gone(shard)
            log.error("shard %d %s, and is started again", shard.number, await shard.end())
            retry_s = _FIRST_RETRY_S
            while not await self._restart(shard, plan):
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LAST_RETRY_S)

    async def _watch(self, shard: ShardProcess) -> None:
        """Returns once it has gone, or is silent."""
        while not shard.gone.done():
            report = Tasks().start(self._refresh_one(shard))
            # Counting turns, rather than time, allows for a host that was suspended.
            for turn in range(int(_SILENT_S / _REPORT_EVERY_S)):
                shard.overdue = report if turn * _REPORT_EVERY_S >= _OVERDUE_S else None
                await asyncio.wait([shard.gone], timeout=_REPORT_EVERY_S)
                if report.done() or shard.gone.done():
                    break
            else:
                log.error("shard %d has not answered for %.0f s", shard.number, _SILENT_S)
                return

    def _note_gone(self, shard: ShardProcess) -> None:
        shard.serving, shard.overdue = False, None
        for relay in self.relays.values():
            relay.figures.note_gone(shard)
            relay.tracing.start_afresh()
        ended = filter(None, (self._lanes.pop(shard, None), self._lanes.get(None)))
        self._lanes[None] = added_up(ended, connections=False)
        self._begin_run(shard)

    async def _restart(self, shard: ShardProcess, plan: Plan) -> bool:
        try:
            await shard.open(plan)
            await self._report(shard)
            for relay in self.relays.values():
                await relay.stores.begin_on(shard, relay.cluster.mark())
                await relay.stores.agree_on_modes(shard)
        except (OSError, RuntimeError, SetupError) as error:
            log.error("shard %d cannot start: %s", shard.number, error)
            await shard.end()
            return False
        self._serve(shard)
        self._begin_run(shard)
        log.info("shard %d is back", shard.number)
        return True

    def _begin_run(self, changed: ShardProcess) -> None:
        self.node.run_id = secrets.token_bytes(16)
        for shard in self.shards:
            if shard.serving:  # this reaches it before any connection of the new run
                shard.call(Shard.enter_run, self.node.run_id)
        for relay in self.relays.values():
            relay.stores.note_status(changed)
        self.on_new_run()

    async def _report(self, shard: ShardProcess) -> None:
        speed = self.link.bytes_per_s * self.slices[shard.number].share
        shard.status = await shard.call(Shard.report, replace(self.link, bytes_per_s=speed))

    async def _refresh_one(self, shard: ShardProcess) -> None:
        with contextlib.suppress(OSError):
            await self._report(shard)
            for relay in self.relays.values():
                relay.stores.note_status(shard)
                await relay.stores.agree_on_modes(shard)

    async def _refresh(self) -> None:
        for _ in range(2):  # the second brings each shard the modes that the others had
            await asyncio.gather(*(self._refresh_one(s) for s in self.shards if s.serving))

    async def _close(self) -> None:
        await self._tasks.cancel()
        for relay in self.relays.values():
            await relay.cluster.stop()
        serving = [shard for shard in self.shards if shard.serving]
        synced = await asyncio.gather(*(shard.close() for shard in serving))
        for tenant, relay in self.relays.items():
            if sum(tenant in tenants for tenants in synced) == len(self.shards):
                await relay.cluster.note_clean_stop()
        with contextlib.suppress(TimeoutError):  # one may be stuck on a drive
            await asyncio.wait_for(asyncio.gather(*(shard.end() for shard in self.shards)), 3)
