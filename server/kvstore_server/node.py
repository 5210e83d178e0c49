"""Puts a node together, runs it, and takes it down in order."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import secrets
import signal

from kvstore import protocol
from kvstore.protocol import join_address, split_address
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_server import membership
from kvstore_server.admission.link import Link, find_link
from kvstore_server.api.dispatch import Api
from kvstore_server.errors import SetupError
from kvstore_server.flash.device.files import Files
from kvstore_server.host import heap, room
from kvstore_server.host.listeners import abstract_name, listen, listen_locally
from kvstore_server.monitoring import lane_stats
from kvstore_server.monitoring.health import Health, State
from kvstore_server.security import exposure, tenants
from kvstore_server.security.credentials import Credentials
from kvstore_server.settings import Settings
from kvstore_server.stores import OpenFolder, open_stores
from kvstore_server.transport.access import Access
from kvstore_server.transport.framed_server import FramedServer
from kvstore_server.transport.grpc_server import GrpcServer
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

_TENANT_BYTES = 12 << 20  # mostly the history of its eviction policy
_TICK_S = 0.1
_TICKS_A_SWEEP = 5


async def run(settings: Settings, open_folder: OpenFolder = Files) -> None:
    """Serves until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    credentials = Credentials(settings)
    await credentials.read()
    async with contextlib.AsyncExitStack() as stack:
        node = Node(settings, credentials, stack)
        # Programs that start a node wait for this line.
        print(f"kvstore-server listening on {await node.start(open_folder)}", flush=True)
        for tick in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count()):
            node.tick(sweep=not tick % _TICKS_A_SWEEP)
            await asyncio.sleep(_TICK_S)


class Node:
    """Making one checks the settings and takes the ports, before any drive is touched."""

    def __init__(
        self, settings: Settings, credentials: Credentials, stack: contextlib.AsyncExitStack
    ) -> None:
        self._settings, self._stack = settings, stack
        exposure.check(settings)
        self._etcd = membership.open_etcd(settings)
        self._credentials = credentials
        self._access = Access(credentials.tenants)
        self._shares = tenants.divide(settings, credentials.tenants)
        ram = sum(share.settings.ram for share in self._shares.values())
        room.require(ram + _TENANT_BYTES * (len(self._shares) - 1), settings.numa_node)

        host, port = split_address(settings.listen)
        with listen(host, port, "--listen"):  # gRPC would not say what is wrong with the port
            self._tcp = stack.enter_context(listen(host, settings.tcp_port, "--tcp-port"))
        bound = ipaddress.ip_address(self._tcp.getsockname()[0])
        data_host = split_address(settings.advertise)[0] if settings.advertise else ""
        if self._etcd and bound.is_unspecified and not data_host:
            raise SetupError(f"clients cannot reach {host}; give an address with --advertise")
        shm_name = str(settings.socket.absolute()) if settings.socket else abstract_name()
        self._shm = stack.enter_context(listen_locally(shm_name))
        self._hello = pb.HelloReply(
            protocol=protocol.VERSION,
            run_id=secrets.token_bytes(16),
            tcp_port=self._tcp.getsockname()[1],
            shm_socket=shm_name,
            shm_place=framing.place_of(shm_name),
            data_host=data_host,
        )
        self._health, self._lanes = Health(), lane_stats.for_each_lane()
        self._framed_server = FramedServer(self._access, credentials.certificate, self._lanes)

    async def start(self, open_folder: OpenFolder) -> str:
        """Returns the address. Health checks are answered while the drives are recovered."""
        settings, stack, hello = self._settings, self._stack, self._hello
        apis: dict[str, Api] = {}
        if settings.metrics:
            from kvstore_server.monitoring import monitor  # aiohttp is slow to import

            http = stack.enter_context(listen(*split_address(settings.metrics), "--metrics"))
            await stack.enter_async_context(monitor.serving(http, self._health, self._lanes, apis))
        grpc_server = GrpcServer(self._access, self._health, self._lanes["grpc"])
        host, asked_port = split_address(settings.listen)
        port = await grpc_server.start(
            join_address(host, asked_port), self._credentials.certificate
        )
        stack.push_async_callback(grpc_server.stop)

        leftovers = tenants.leftovers(settings, self._shares)
        for folder, owner in leftovers.items():
            log.warning(
                "%r holds blocks of tenant %r, which now has no flash. They take room beyond "
                "--drive's size, and cannot be cleared, until you remove its kvstore.* files",
                *(str(folder), owner),
            )
        speed = settings.link_speed
        link = (
            Link(speed, includes_loopback=True) if speed else find_link(self._tcp.getsockname()[0])
        )
        stores = await stack.enter_async_context(open_stores(self._shares, open_folder, link))
        stack.push_async_callback(grpc_server.stop)  # no call may outlast the stores
        stack.callback(apis.clear)
        for name, store in stores.items():
            unused = [f for f, owner in leftovers.items() if owner == name or owner not in stores]
            apis[name] = Api(store, hello, name, unused)
        self._access.open(apis)
        self._follow_credentials()

        working = {d.number for s in stores.values() for d in s.flash.drives if not d.fault}
        address = membership.public_address(settings, port)
        # A port that the system picked would not be the same next time.
        place = address if asked_port else secrets.token_hex()
        folders = [settings.drive[number].folder for number in sorted(working)]
        hello.node_id = membership.identify(settings.node_id, folders, place)
        self._framed_server.serve(self._tcp)
        self._framed_server.serve(self._shm)
        stack.push_async_callback(self._framed_server.stop)
        if self._etcd:
            await stack.enter_async_context(
                membership.registered(self._etcd, address, hello.node_id)
            )
        self._health.set(State.SERVING)
        stack.callback(self._health.set, State.STOPPING)
        return join_address(host, port)

    def tick(self, *, sweep: bool) -> None:
        self._health.set(State.DRAINING if self._hello.draining else State.SERVING)
        for tenant in self._access.tenants.values():
            tenant.api.store.tick()
            tenant.watchdog.check(starved=tenant.api.store.ram.starved)
        if sweep:
            self._framed_server.sweep()
            heap.trim()

    def _follow_credentials(self) -> None:
        credentials, tasks = self._credentials, Tasks()
        for work in (
            credentials.follow_certificate(),
            credentials.follow_tenants(self._access.update),
        ):
            # A stop does not wait for them to end, since closing a file that hangs may hang too.
            self._stack.callback(tasks.start(work).cancel)
