"""Puts a node together, runs it, and takes it down in order."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import secrets
import signal
import time
from functools import partial

from kvstore import protocol, system
from kvstore.protocol import join_address, split_address
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server import membership
from kvstore_server.admission.link import Link, find_link, follow_link
from kvstore_server.api import Api
from kvstore_server.errors import SetupError
from kvstore_server.flash.device.files import Files
from kvstore_server.host import heap, room
from kvstore_server.host.listeners import abstract_name, address_of, listen, listen_locally
from kvstore_server.monitoring import lane_stats
from kvstore_server.monitoring.health import Health, NodeState
from kvstore_server.security import exposure, tenants
from kvstore_server.security.credentials import Credentials
from kvstore_server.settings import Settings
from kvstore_server.store import Store
from kvstore_server.stores import OpenFolder, open_stores
from kvstore_server.transport import limits
from kvstore_server.transport.access import Authenticator, Tenant
from kvstore_server.transport.framed_server import FramedServer
from kvstore_server.transport.grpc_server import GrpcServer
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

_TENANT_BYTES = 20 << 20  # the memory that each further Store takes, mostly for its eviction policy
_TICK_S = 0.1
_TICKS_A_SWEEP = 5  # of the connections and the heap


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
        for tick in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count()):
            node.tick(sweep=not tick % _TICKS_A_SWEEP)
            await asyncio.sleep(_TICK_S)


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
        ram = sum(share.settings.ram for share in self._shares.values())
        room.require(ram + _TENANT_BYTES * (len(self._shares) - 1), settings.numa_node)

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
        self._stores: dict[str, Store] = {}  # by tenant, while they are open
        self._health, self._lanes = Health(), lane_stats.for_each_lane()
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
                self._health,
                self._lanes,
                self._stores,
                limits.ungreeted_connections(),
                public_names=settings.metrics_names or not settings.tenants,
            )
            await stack.enter_async_context(serving)
        grpc_server = GrpcServer(
            self._authenticator, hello.run_id, self._health, self._lanes["grpc"], self._clock
        )
        host, asked_port = split_address(settings.listen)
        port = await grpc_server.start(self._addresses, asked_port, self._credentials.certificate)
        stack.push_async_callback(grpc_server.stop)

        await self._open_stores(open_folder)
        stack.push_async_callback(grpc_server.stop)  # again, so that no call outlasts the Stores
        self._follow_credentials()

        working = {number for store in self._stores.values() for number in store.working_drives()}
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
        self._health.set(self._state())
        stack.callback(self._health.set, NodeState.STOPPING)
        return join_address(host, port)

    def tick(self, *, sweep: bool) -> None:
        self._health.set(self._state())
        for tenant in self._authenticator.tenants.values():
            tenant.store.tick()
            tenant.watchdog.check(self._clock(), tenant.store)
        if sweep:
            self._framed_server.close_overstayers()
            heap.trim()

    def _state(self) -> NodeState:
        if self._hello.draining:
            return NodeState.DRAINING
        stores = self._stores.values()
        if any(s.working_drives() for s in stores) or not any(s.failed_drives() for s in stores):
            return NodeState.SERVING
        return NodeState.DEGRADED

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
        opening = open_stores(
            self._shares,
            self._hello,
            self._authenticator.mode_keys,
            open_folder,
            link,
            self._clock,
            self._wall_clock,
        )
        stores = await self._stack.enter_async_context(opening)
        self._stores.update(stores)
        self._stack.callback(self._stores.clear)
        served = {}
        for name, store in stores.items():
            unused = [f for f, owner in leftovers.items() if owner == name or owner not in stores]
            folder_on = partial(tenants.folder_of, name or tenants.DEFAULT)
            served[name] = Tenant(store, Api(store, self._hello, name, unused, folder_on))
        self._authenticator.open(served)

    def _follow_credentials(self) -> None:
        credentials, tasks = self._credentials, Tasks()
        for work in (
            credentials.follow_certificate(),
            credentials.follow_tenants(self._authenticator.update),
        ):
            # A stop does not wait for them to end, since closing a file that hangs may hang too.
            self._stack.callback(tasks.start(work).cancel)
