"""gRPC's connections: who made each, and whether it has authenticated.

gRPC accepts connections in threads of its own. It tells Python nothing of them but the peer's
address in each call, and at its limit it refuses newcomers. So the node finds them among its own
descriptors, whenever the kernel signals a new one, and shuts down those that must make way. Their
bytes never pass through here.
"""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from kvstore.protocol import split_address
from kvstore_server.host import arrivals, peers
from kvstore_server.host.lobby import Lobby
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport.access import Grant
from kvstore_server.waiting import Signal

log = logging.getLogger(__name__)

Address = tuple[str, int]

_RESCANS, _RESCAN_S = 5, 1.0
_STEP_DESCRIPTORS = 64  # looked at between two turns of the loop
_PAUSE_S_A_DESCRIPTOR = 10e-6  # a few times what it takes to look at one


@dataclass(eq=False)
class GrpcConnection:
    fd: int  # gRPC may close it at any time, and the number may then be reused
    inode: int
    address: Address
    peer: peers.Peer
    grant: Grant | None = None  # of its last call that was let in

    @property
    def is_open(self) -> bool:
        """While it is, no other connection to its address on the node can come from its port."""
        return not peers.has_ended(self.fd) and _socket_inode(self.fd) == self.inode

    @property
    def authenticated(self) -> bool:
        return self.grant is not None and not self.grant.revoked


class GrpcConnections:
    def __init__(self, limit: int, stats: LaneStats) -> None:
        """`limit` is the number at which gRPC refuses connections."""
        self.ambiguous = (
            False  # if set, each call waits for a scan, so that no connection is missed
        )
        self._limit, self._stats = limit, stats
        self._sockets: dict[int, GrpcConnection | None] = {}  # all of the process's, by inode
        self._by_address: dict[Address | None, list[GrpcConnection]] = {}
        self._lobby = Lobby[GrpcConnection]()
        self._scan_wanted, self._scanned = asyncio.Event(), Signal()
        self._scans_begun = self._scans_ended = 0

    async def follow(self, port: int) -> None:
        """Run it in a task, once gRPC listens."""
        rescans = 0
        with arrivals.reported(self._scan_wanted.set):
            while True:
                rescans = _RESCANS if self._scan_wanted.is_set() else max(rescans - 1, 0)
                self._scan_wanted.clear()
                self._scans_begun += 1
                looked_at = await self._scan(port)
                self._scans_ended += 1
                self._scanned.notify()
                # The calls that waited for this scan authenticate their connections meanwhile.
                await asyncio.sleep(looked_at * _PAUSE_S_A_DESCRIPTOR)
                await self._make_way()
                # gRPC may accept a connection well after its signal, as when no descriptor is free.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RESCAN_S if rescans else None):
                        await self._scan_wanted.wait()

    def has_admitted(self, peer: str, grant: Grant) -> bool:
        """A short cut past `of` and `admit`, for each later call on a connection."""
        found = self._by_address.get(_parse(peer))
        return bool(found and found[-1].grant is grant and not self.ambiguous and found[-1].is_open)

    async def of(self, peer: str) -> list[GrpcConnection]:
        """The connection of a call, given its `context.peer()`, unless that has ended.

        There are several if one port has connected to several of the node's addresses.
        """
        if not (address := _parse(peer)):
            return []
        if self.ambiguous or not (found := self._open_from(address)):
            begun = self._scans_begun
            self._scan_wanted.set()
            await self._scanned.until(lambda: self._scans_ended > begun)
            found = self._open_from(address)
        return found

    def admit(self, connections: list[GrpcConnection], grant: Grant) -> None:
        for connection in connections:
            connection.grant = grant
            self._lobby.discard(connection)

    def push_out(self, connection: GrpcConnection, what: str) -> bool:
        """gRPC then closes it, and cancels its calls. False if it was not shut down."""
        with contextlib.suppress(OSError), _copy_of(connection.fd, connection.inode) as sock:
            sock.shutdown(socket.SHUT_RDWR)
            self._stats.turned_away["limit"] += 1
            host = connection.address[0]
            log.warning("closing a connection from %s: too many %s have no token", host, what)
            return True
        return False

    def _open_from(self, address: Address) -> list[GrpcConnection]:
        return [each for each in self._by_address.get(address, ()) if each.is_open]

    async def _scan(self, port: int) -> int:
        """Returns how many descriptors there are."""
        gone, count = set(self._sockets), 0
        # With no descriptor left to list the others, the next scan must do it.
        with contextlib.suppress(OSError), os.scandir("/proc/self/fd") as entries:
            for count, entry in enumerate(entries, 1):
                if (inode := _socket_inode(fd := int(entry.name))) in self._sockets:
                    gone.discard(inode)
                elif inode:
                    with contextlib.suppress(OSError), _copy_of(fd, inode) as sock:
                        self._sockets[inode] = self._meet(sock, fd, inode, port)
                if not count % _STEP_DESCRIPTORS:
                    await asyncio.sleep(0)
            for inode in gone:
                self._forget(inode)
        return count

    def _meet(self, sock: socket.socket, fd: int, inode: int, port: int) -> GrpcConnection | None:
        """Takes note of a new socket. Returns None unless it is a connection to gRPC."""
        if sock.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        if sock.getsockname()[1] != port:
            return None
        # A burst may still be in the listener's queue, and its signals have come already.
        self._scan_wanted.set()
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            arrivals.watch(sock)
            return None
        address = _address(*sock.getpeername()[:2])
        connection = GrpcConnection(fd, inode, address, peers.identify(sock))
        self._by_address.setdefault(address, []).append(connection)
        self._lobby.add(connection, connection.peer)
        return connection

    def _forget(self, inode: int) -> None:
        if connection := self._sockets.pop(inode):
            self._lobby.discard(connection)
            self._by_address[connection.address].remove(connection)
            if not self._by_address[connection.address]:
                del self._by_address[connection.address]

    async def _make_way(self) -> None:
        """Those that have not authenticated may take half of the room that the others leave."""
        room = self._limit
        for connection in filter(None, self._sockets.values()):
            if connection.authenticated:
                room -= 1
            elif connection.grant:  # its token has been withdrawn
                connection.grant = None
                self._lobby.add(connection, connection.peer)
        for count, connection in enumerate([*self._lobby.trim(max(room // 2, 1))], 1):
            if connection.authenticated:  # while this loop waited
                continue
            if not self.push_out(connection, "connections") and connection.is_open:
                self._lobby.add(connection, connection.peer)  # no descriptor was free to do it
                self._scan_wanted.set()
            if not count % _STEP_DESCRIPTORS:
                await asyncio.sleep(0)


@functools.lru_cache(4096)
def _parse(peer: str) -> Address | None:
    """Takes gRPC's form, such as ipv6:%5B::1%5D:50000. A call that was cancelled has none."""
    text = unquote(peer).partition(":")[2]
    return _address(*split_address(text)) if text else None


def _address(host: str, port: int) -> Address:
    """In one form, whether it comes from gRPC or from a socket."""
    return str(peers.host_of(host.partition("%")[0])), port


def _socket_inode(fd: int) -> int:
    """0 if the descriptor is closed, or is no socket."""
    try:
        status = os.fstat(fd)
    except OSError:
        return 0
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else 0


@contextlib.contextmanager
def _copy_of(fd: int, inode: int) -> Iterator[socket.socket]:
    """A descriptor of our own for this socket, which gRPC cannot close under us."""
    if _socket_inode(copy := os.dup(fd)) != inode:
        os.close(copy)
        raise ConnectionError("the socket has been closed")
    with socket.socket(fileno=copy) as sock:
        yield sock
