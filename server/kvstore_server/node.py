"""Puts a node together, runs it, and takes it down in order."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from pathlib import Path

from kvstore import protocol, system
from kvstore.protocol import join_address, split_address
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server import membership, tenancy
from kvstore_server.admission.control import LOCAL
from kvstore_server.admission.link import Link, find_link, follow_link
from kvstore_server.errors import SetupError
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.keyfile import read_key
from kvstore_server.host import room
from kvstore_server.host.listeners import abstract_name, address_of, listen, listen_locally
from kvstore_server.monitoring import lane_stats
from kvstore_server.monitoring.health import Health, NodeState
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.security import exposure, tenants
from kvstore_server.security.credentials import Credentials
from kvstore_server.settings import Settings
from kvstore_server.sharding import layout, sizing
from kvstore_server.sharding.shard import Access
from kvstore_server.sharding.supervisor import Supervisor
from kvstore_server.stores import OpenFolder, open_stores
from kvstore_server.transport import limits
from kvstore_server.transport.access import Authenticator, Tenant
from kvstore_server.transport.framed_server import FramedServer
from kvstore_server.transport.grpc_server import GrpcServer
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)


async def run(settings: Settings, open_folder: OpenFolder = Files) -> None:
    """Serves until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    credentials = Credentials(settings)
    await credentials.read()
    async with contextlib.AsyncExitStack() as stack:
        node = Node(settings, credentials, stack, time.monotonic, time.time)
        # Programs that start a node wait for this line.
        print(f"kvstore-server listening on {await node.start(open_folder)}", flush=True)
        await stopping.wait()


class Node:
    """Making one checks the settings and takes the ports, before any drive is touched."""

    def __init__(
        self,
        settings: Settings,
        credentials: Credentials,
        stack: contextlib.AsyncExitStack,
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        self._settings, self._stack = settings, stack
        self._clock, self._wall_clock = clock, wall_clock
        exposure.check(settings)
        self._etcd = membership.open_etcd(settings)
        self._credentials = credentials
        self._authenticator = Authenticator(
            credentials.tenants, owner_only=exposure.is_owner_only(settings)
        )
        self._shares = tenants.divide(settings, credentials.tenants)
        ram: int = sum(share.settings.ram for share in self._shares.values())
        self._slices = layout.divide(settings, self._shares)
        ram += sizing.further_bytes(len(self._slices), len(self._shares))
        room.require(ram, settings.numa_node)

        host, port = split_address(settings.listen)
        # Try gRPC's port ourselves, since gRPC would not say what is wrong with it. Keeping it
        # meanwhile also stops the system from picking that very port for the tcp lane.
        with listen(host, port, "--listen") as listeners:
            self._addresses = [address_of(listener) for listener in listeners]
            self._tcp = stack.enter_context(listen(host, settings.tcp_port, "--tcp-port"))
        bound = ipaddress.ip_address(self._addresses[0])
        data_host = split_address(settings.advertise)[0] if settings.advertise else ""
        if self._etcd and bound.is_unspecified and not data_host:
            raise SetupError(f"clients cannot reach {host}; give an address with --advertise")
        shm_name = str(settings.socket.absolute()) if settings.socket else abstract_name()
        self._shm = stack.enter_context(listen_locally(shm_name))
        self._hello = pb.HelloReply(
            protocol=protocol.VERSION,
            run_id=secrets.token_bytes(16),
            tcp_port=self._tcp[0].getsockname()[1],
            shm_socket=shm_name,
            shm_place=framing.place_of(shm_name),
            reads_in_place=True,
            data_host=data_host,
            host_id=settings.host_id or system.boot_id(),
        )
        self._tenants: dict[str, Tenant] = {}  # while their Stores are open
        self._supervisor: Supervisor | None = None
        self.health, self._lanes = Health(), lane_stats.for_each_lane()
        self._framed_server = FramedServer(
            self._authenticator, credentials.certificate, self._lanes, clock
        )

    async def start(self, open_folder: OpenFolder) -> str:
        """Returns the address. Health checks are answered while the drives are recovered."""
        settings, stack, hello = self._settings, self._stack, self._hello
        if settings.metrics:
            from kvstore_server.monitoring import monitor  # aiohttp is slow to import

            http = stack.enter_context(listen(*split_address(settings.metrics), "--metrics"))
            serving = monitor.serving(
                http,
                self,
                limits.ungreeted_connections(),
                public_names=settings.metrics_names or not settings.tenants,
            )
            await stack.enter_async_context(serving)
        grpc_server = GrpcServer(
            self._authenticator, hello, self.health, self._lanes["grpc"], self._clock
        )
        host, asked_port = split_address(settings.listen)
        port = await grpc_server.start(self._addresses, asked_port, self._credentials.certificate)
        stack.push_async_callback(grpc_server.stop)

        await self._open_stores(open_folder)
        stack.push_async_callback(grpc_server.stop)  # again, so that no call outlasts the Stores
        self._follow_credentials()

        working = {number for number, fault in self._faults() if not fault}
        address = membership.public_address(settings, port)
        # A node with no other id is known by its address, unless the system picked the port: the
        # next node to get that port would be taken for this one.
        place = address if asked_port else secrets.token_hex()
        folders = [settings.drive[number].folder for number in sorted(working)]
        hello.node_id = membership.identify(settings.node_id, folders, place)
        for listener in *self._tcp, self._shm:
            self._framed_server.serve(listener)
        stack.push_async_callback(self._framed_server.stop)
        if self._etcd:
            await stack.enter_async_context(
                membership.registered(self._etcd, address, hello.node_id)
            )
        self._update_health()
        stack.push_async_callback((tasks := Tasks()).cancel)
        server, clock = self._framed_server, self._clock
        tasks.start(tenancy.keep_house(self._authenticator, server, clock, self._update_health))
        stack.callback(self.health.set, NodeState.STOPPING)
        return join_address(host, port)

    # What the metrics show.

    def pids(self) -> list[int]:
        shards = self._supervisor.shards if self._supervisor else ()
        return [os.getpid(), *(shard.pid for shard in shards if shard.pid)]

    async def lanes(self) -> Mapping[str, LaneStats]:
        if not self._supervisor:
            return self._lanes
        return lane_stats.added_up([self._lanes, *await self._supervisor.lanes()])

    async def tenants(self) -> AsyncIterator[pb.StatsReply]:
        for name in list(self._tenants):
            if tenant := self._tenants.get(name):  # the node may have begun to stop meanwhile
                yield await tenant.api.awaited[protocol.STATS](pb.StatsRequest(), LOCAL)

    def _faults(self) -> list[tuple[int, str]]:
        """Of each tenant's part of each drive, with the drive's number."""
        states = (enumerate(tenant.store.drive_states()) for tenant in self._tenants.values())
        return [(number, fault) for each in states for number, (fault, _) in each]

    def _update_health(self) -> None:
        faults = [fault for _, fault in self._faults()]
        shards = self._supervisor.shards if self._supervisor else ()
        if self._hello.draining:
            self.health.set(NodeState.DRAINING)
        elif (faults and all(faults)) or any(s.overdue or not s.serving for s in shards):
            self.health.set(NodeState.DEGRADED)
        else:
            self.health.set(NodeState.SERVING)

    async def _open_stores(self, open_folder: OpenFolder) -> None:
        leftovers = tenants.leftovers(self._settings, self._shares)
        for folder, owner in leftovers.items():
            log.warning(
                "%r holds blocks of tenant %r, which now has no flash. They take room beyond "
                "--drive's size, and cannot be cleared, until you remove its kvstore.* files",
                *(str(folder), owner),
            )
        speed, host = self._settings.link_speed, self._addresses[0]
        link = Link(speed, includes_loopback=True) if speed else find_link(host)
        if not speed:
            self._stack.push_async_callback((tasks := Tasks()).cancel)
            tasks.start(follow_link(link, host))
        opening = self._open_shards if len(self._slices) > 1 else self._open_here
        self._tenants = await opening(open_folder, link, leftovers)
        self._authenticator.open(dict(self._tenants))
        self._stack.callback(self._tenants.clear)

    async def _open_here(
        self, open_folder: OpenFolder, link: Link, leftovers: Mapping[Path, str]
    ) -> dict[str, Tenant]:
        mode_keys, clocks = self._authenticator.mode_keys, (self._clock, self._wall_clock)
        opening = open_stores(self._shares, self._hello, mode_keys, open_folder, link, *clocks)
        stores = await self._stack.enter_async_context(opening)
        return tenancy.tenants_of(stores, self._hello, leftovers)

    async def _open_shards(
        self, open_folder: OpenFolder, link: Link, leftovers: Mapping[Path, str]
    ) -> dict[str, Tenant]:
        self._supervisor = supervisor = Supervisor(
            settings=self._settings,
            shares=self._shares,
            slices=self._slices,
            node=self._hello,
            link=link,
            access=self._access,
            mode_keys=self._authenticator.mode_keys,
            on_new_run=self._end_sessions,
            clock=self._clock,
            wall_clock=self._wall_clock,
        )
        key = await asyncio.to_thread(read_key, self._settings.encryption_key)
        await self._stack.enter_async_context(supervisor.running(key, leftovers, open_folder))
        self._framed_server.hand_over = supervisor.hand_over
        return {name: Tenant(relay, relay) for name, relay in supervisor.relays.items()}

    def _end_sessions(self) -> None:
        """Each client must hear of a shard's crash before that is back, and can answer a flush."""
        self._framed_server.end_sessions()
        for tenant in self._tenants.values():
            tenant.new_run.notify()

    def _access(self) -> Access:
        authenticator, certificate = self._authenticator, self._credentials.certificate
        pem = certificate.pem if certificate else None
        return Access(authenticator.owner_only, authenticator.file, pem)

    def _follow_credentials(self) -> None:
        def then_tell_shards(take: Callable[..., None], *contents: object) -> None:
            take(*contents)
            if self._supervisor:
                self._supervisor.follow_access()

        credentials, tasks = self._credentials, Tasks()
        works = [credentials.follow_tenants(partial(then_tell_shards, self._authenticator.update))]
        if certificate := credentials.certificate:
            works.append(
                credentials.follow_certificate(partial(then_tell_shards, certificate.replace))
            )
        for work in works:
            # A stop does not wait for them to end, since closing a file that hangs may hang too.
            self._stack.callback(tasks.start(work).cancel)
