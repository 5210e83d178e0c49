"""A shard: some of each tenant's blocks. Its methods are the calls that its supervisor makes."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvstore import protocol
from kvstore.arrays import Checksums, Digests, Sizes
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views, skip
from kvstore.wire.framing import MAX_VIEWS
from kvstore_server import process, tenancy
from kvstore_server.admission.control import Caller
from kvstore_server.admission.link import Link
from kvstore_server.cluster.holdings import LedgerMark
from kvstore_server.erasure.modes import ModeSetting
from kvstore_server.host import numa
from kvstore_server.monitoring import lane_stats, logs
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security.certificate import Certificate
from kvstore_server.security.tenants import Share, TenantsFile
from kvstore_server.sharding.channel import Descriptor, answer_calls
from kvstore_server.store import Store
from kvstore_server.stores import OpenFolder, open_stores
from kvstore_server.transport.access import Authenticator
from kvstore_server.transport.framed_server import FramedServer
from kvstore_server.transport.service import describe
from kvstore_server.waiting import Tasks


class Plan(NamedTuple):
    """What a shard is to open."""

    shares: Mapping[str, Share]  # by tenant
    leftovers: Mapping[Path, str]  # as from `tenants.leftovers`
    encryption_key: bytes | None
    open_folder: OpenFolder
    numa_node: int | None = None


class Access(NamedTuple):
    """Whom it is to serve."""

    owner_only: bool
    tenants: TenantsFile | None
    pem: tuple[bytes, bytes, bytes | None] | None  # of the `Certificate`


class Status(NamedTuple):
    """What the supervisor has to know of one tenant's Store."""

    drives: list[tuple[str, int]]  # as from `Store.drive_states`
    standing: pb.HelloReply


def main(channel_fd: int, number: int, log_level: str) -> None:
    """It ends as soon as its supervisor has gone, so that the node crashes as one."""
    logs.configure(log_level, shard=number)
    process.run(lambda: answer_calls(socket.socket(fileno=channel_fd), Shard()))


class Shard:
    def __init__(self) -> None:
        self._hello = pb.HelloReply(
            protocol=protocol.VERSION, run_id=os.urandom(16), reads_in_place=True
        )
        self._link, self._lanes = Link(), lane_stats.for_each_lane()
        self._stack = contextlib.AsyncExitStack()
        self._stores: dict[str, Store] = {}

    # Its life.

    async def open(self, plan: Plan) -> None:
        if plan.numa_node is not None:
            numa.bind(plan.numa_node)
        opening = open_stores(
            plan.shares,
            self._hello,
            lambda _: [],
            plan.open_folder,
            self._link,
            key=plan.encryption_key,
        )
        self._stores = await self._stack.enter_async_context(opening)
        self._tenants = tenancy.tenants_of(self._stores, self._hello, plan.leftovers)

    async def serve(self, access: Access) -> None:
        self._authenticator = Authenticator(access.tenants, owner_only=access.owner_only)
        self._authenticator.open(self._tenants)
        self._certificate = Certificate(*access.pem) if access.pem else None
        self._server = FramedServer(
            self._authenticator, self._certificate, self._lanes, time.monotonic
        )
        self._stack.push_async_callback(self._server.stop)
        self._stack.push_async_callback((tasks := Tasks()).cancel)
        tasks.start(tenancy.keep_house(self._authenticator, self._server, time.monotonic))

    async def close(self) -> set[str]:
        """Returns the tenants whose blocks were all synced."""
        await self._stack.aclose()
        return {name for name, store in self._stores.items() if store.standing().synced_runs}

    async def enter_run(self, run_id: bytes) -> None:
        self._hello.run_id = run_id

    async def follow(self, access: Access) -> None:
        if access.tenants:
            self._authenticator.adopt(access.tenants)
        if self._certificate and access.pem:
            self._certificate.replace(*access.pem)

    async def report(self, link: Link) -> dict[str, Status]:
        """Takes its share of the link. This is also the sign that it is alive."""
        vars(self._link).update(vars(link))
        hello = pb.HelloRequest(protocol=protocol.VERSION)
        return {
            name: Status(store.drive_states(), self._tenants[name].api.hello(hello))
            for name, store in self._stores.items()
        }

    async def lanes(self) -> dict[str, LaneStats]:
        return self._lanes

    async def take_connection(self, connection: Descriptor) -> None:
        self._server.take(socket.socket(fileno=os.dup(connection.fd)))

    # Calls on one tenant's Store.

    async def answer(self, tenant: str, code: int, request: Any, caller: Caller) -> Any:
        """A method of the contract that moves no blocks."""
        api, method = self._tenants[tenant].api, protocol.METHODS[code]
        if instant := api.instant.get(method):
            return instant(request)
        return await api.awaited[method](request, caller)

    async def sizes(self, tenant: str, digests: Digests) -> Sizes:
        return self._stores[tenant].lookups.sizes(digests)

    async def get(
        self,
        buffer: Descriptor,
        offset: int,
        tenant: str,
        request: pb.GetRequest,
        caller: Caller,
        verify: bool,
    ) -> list[pb.GetReply]:
        """Writes the parts back to back, from that offset of the buffer."""
        api, replies = self._tenants[tenant].api, list[pb.GetReply]()
        with api.get(request, caller, verify=verify) as get:
            while not (replies and replies[-1].last):
                part = await get.next_part()
                await asyncio.to_thread(_move, os.pwritev, buffer.fd, get.views(part), offset)
                replies.append(describe(get, part))
                offset += part.bytes
        return replies

    async def put(
        self,
        buffer: Descriptor,
        offset: int,
        tenant: str,
        request: pb.PutRequest,
        caller: Caller,
        verify: bool,
    ) -> pb.PutReply:
        """The blocks lie back to back, from that offset of the buffer."""

        async def receive(views: Views) -> Checksums:
            await asyncio.to_thread(_move, os.preadv, buffer.fd, views, offset)
            return np.frombuffer(request.checksums, protocol.CHECKSUM)

        api = self._tenants[tenant].api
        return await api.put(api.parse_put(request, verify=verify), receive, caller)

    async def unpin_all(self, tenant: str, client: bytes) -> None:
        self._stores[tenant].unpin_all(client)

    async def release(self, tenant: str, name: str, version: int, timeout_s: float) -> None:
        """Only that version. A `ReleaseRequest` cannot say so of version 0."""
        await self._stores[tenant].release(name, range(version, version + 1), timeout_s=timeout_s)

    async def merge_modes(self, tenant: str, settings: Iterable[ModeSetting]) -> list[ModeSetting]:
        return self._stores[tenant].merge_modes(settings)

    # Those of `Holdings`. The clock is the host's, so a deadline holds in every process.

    async def begin(self, tenant: str, mark: LedgerMark) -> bool:
        """Returns whether it hides blocks."""
        await (holdings := self._stores[tenant].holdings).begin(mark)
        return holdings.awaits_confirmation

    async def confirm(self, tenant: str) -> None:
        self._stores[tenant].holdings.confirm()

    async def drop(self, tenant: str, only_hidden: bool) -> None:
        await self._stores[tenant].holdings.drop(only_hidden=only_hidden)

    async def apply(self, tenant: str, hints: Sequence[pb.Hint], deadline: float) -> bool:
        return await self._stores[tenant].holdings.apply(hints, deadline)

    async def flush(self, tenant: str, deadline: float) -> bool:
        return await self._stores[tenant].holdings.flush(deadline)

    async def flush_deletes(self, tenant: str, deadline: float) -> bool:
        store = self._stores[tenant]
        return await store.flush_deletes(timeout_s=deadline - store.clock())


def _move(transfer: Callable[[int, Views, int], int], fd: int, views: Views, offset: int) -> None:
    while views:
        offset += (count := transfer(fd, views[:MAX_VIEWS], offset))
        views = skip(views, count)
