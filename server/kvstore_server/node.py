"""Puts a node together, runs it, and takes it down in order."""

import asyncio
import contextlib
import errno
import ipaddress
import itertools
import logging
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from time import monotonic

import psutil

from kvstore import framing, protocol
from kvstore.eviction.adaptive import Adaptive
from kvstore.eviction.lru import Lru
from kvstore.index import Index
from kvstore.protocol import join_address, split_address
from kvstore.units import show_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import heap, membership
from kvstore_server.admission.control import Admission
from kvstore_server.admission.link import Link, find_link
from kvstore_server.api import Api
from kvstore_server.errors import SetupError
from kvstore_server.flash import Flash
from kvstore_server.flash.drive import Drive
from kvstore_server.flash.files import Files
from kvstore_server.lanes.framed import FramedLanes
from kvstore_server.lanes.grpc_lane import GrpcLane
from kvstore_server.lanes.watchdog import Watchdog
from kvstore_server.ram import Ram
from kvstore_server.settings import Settings
from kvstore_server.store import Store

log = logging.getLogger(__name__)

_NO_LINK = Link()
_TICK_S = 0.1
_TICKS_A_TRIM = 5
_LAST_FLUSH_S = 20.0  # within the 30 s that Kubernetes allows by default


async def run(settings: Settings, open_folder: Callable[[Path], Files] = Files) -> None:
    """Serves until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with contextlib.AsyncExitStack() as stack:
        host, port = split_address(settings.listen)
        etcd = membership.open_etcd(settings)
        # Try the port before any drive is touched, but open it only when we can answer.
        with _listen(host, port, "--listen"):
            tcp = stack.enter_context(_listen(host, settings.tcp_port, "--tcp-port"))
        bound = ipaddress.ip_address(tcp.getsockname()[0])
        if etcd and bound.is_unspecified and not settings.advertise:
            raise SetupError(f"clients cannot reach {host}; give an address with --advertise")
        shm_name = str(settings.socket.absolute()) if settings.socket else _abstract_name()
        shm = stack.enter_context(_listen_locally(shm_name))
        speed = settings.link_speed
        link = Link(speed, includes_loopback=True) if speed else find_link(tcp.getsockname()[0])
        store = await stack.enter_async_context(open_store(settings, open_folder, link))

        hello = pb.HelloReply(
            protocol=protocol.VERSION,
            run_id=secrets.token_bytes(16),
            tcp_port=tcp.getsockname()[1],
            shm_socket=shm_name,
            data_host=split_address(settings.advertise)[0] if settings.advertise else "",
        )
        api, watchdog = Api(store, hello), Watchdog()
        lanes = FramedLanes(api, watchdog)
        lanes.serve(tcp)
        lanes.serve(shm)
        stack.push_async_callback(lanes.stop)
        grpc_lane = GrpcLane(api, watchdog)
        folders = [drive.files.folder for drive in store.flash.drives if not drive.fault]
        # A port that the system picks is not known yet, and would not be the same next time.
        place = membership.public_address(settings, port) if port else secrets.token_hex()
        hello.node_id = membership.identify(settings.node_id, folders, place)
        port = await grpc_lane.start(join_address(host, port))
        stack.push_async_callback(grpc_lane.stop)
        if etcd:
            address = membership.public_address(settings, port)
            await stack.enter_async_context(membership.registered(etcd, address, hello.node_id))

        if not bound.is_loopback:
            log.warning("there is no authentication: whoever reaches %s can read and write", host)
        # Programs that start a node wait for this line.
        print(f"kvstore-server listening on {join_address(host, port)}", flush=True)
        for tick in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count()):
            store.tick()
            if not tick % _TICKS_A_TRIM:
                heap.trim()
            watchdog.check(starved=store.ram.starved)
            await asyncio.sleep(_TICK_S)


@contextlib.asynccontextmanager
async def open_store(
    settings: Settings, open_folder: Callable[[Path], Files] = Files, link: Link = _NO_LINK
) -> AsyncIterator[Store]:
    available = psutil.virtual_memory().available
    if settings.ram > available:
        raise SetupError(
            f"--ram is {show_size(settings.ram)}, but only {show_size(available)} is free; lower it"
        )
    with contextlib.ExitStack() as stack:
        drives = []
        for number, (folder, size) in enumerate(settings.drive):
            limits = settings.drive_limit, settings.drive_write_budget
            drive = Drive(number, open_folder(folder), size, *limits)
            drives.append(stack.enter_context(contextlib.closing(drive)))
        try:
            index = Index(settings.block_limit)
        except MemoryError:
            raise SetupError("this host has no memory for that index; lower --max-blocks") from None
        ram = stack.enter_context(contextlib.closing(Ram(settings.ram, index)))
        flash = Flash(index, ram, drives)
        await flash.start()
        above_flash = settings.ram if drives else 0
        policy = Lru(index) if settings.eviction == "lru" else Adaptive(index, above_flash)
        policy.recovered()
        log.info(
            "%s of RAM, %s on %d drives, %d blocks recovered",
            show_size(settings.ram),
            show_size(sum(drive.size for drive in drives)),
            len(drives),
            index.count,
        )
        try:
            yield Store(index, policy, ram, flash, Admission(index, flash, settings.headroom, link))
        finally:
            if not await flash.flush(monotonic() + _LAST_FLUSH_S):
                log.warning("stopping with blocks that are not on flash")
            await flash.stop()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        everywhere = address[0] == "::"  # gRPC takes this to include IPv4
        sock = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=everywhere)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "unknown host"
        raise SetupError(
            f"cannot listen on {join_address(host, port)}: {cause}; choose another with {flag}"
        ) from None
    framing.tune_tcp(sock, str(address[0]))
    return sock


def _abstract_name() -> str:
    return f"@kvstore-{secrets.token_hex(16)}"


@contextlib.contextmanager
def _listen_locally(name: str) -> Iterator[socket.socket]:
    path = None if name.startswith("@") else Path(name)
    with socket.socket(socket.AF_UNIX) as sock, socket.socket(socket.AF_UNIX) as probe:
        try:
            if path and path.is_socket() and probe.connect_ex(name) == errno.ECONNREFUSED:
                path.unlink()  # left by a node that was killed
            sock.bind(framing.unix_address(name))
        except OSError as error:
            raise SetupError(
                f"cannot listen on {name!r}: {error.strerror or error}; choose another --socket"
            ) from None
        try:
            if path:
                path.chmod(0o660)  # before listening: whoever connects can read the whole arena
            sock.listen(1024)
            yield sock
        finally:
            if path:
                path.unlink(missing_ok=True)
