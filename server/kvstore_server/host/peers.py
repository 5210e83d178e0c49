"""Who is at the other end of a connection: its host, and on this host its user.

A Unix socket knows its peer's user. For TCP the kernel's sock_diag finds the peer's socket by its
two addresses, in one hash lookup. A kernel that lacks it still has /proc/net/tcp, which is slower
since it lists every socket.
"""

import contextlib
import functools
import os
import select
import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

from kvstore.wire import framing

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
# nlmsghdr and inet_diag_req_v2: length, type, flags; family, protocol, states; the socket's own
# port, the other port, its own host, the other host, and a cookie.
_REQUEST = struct.Struct("=IHH8x BB2xI HH16s16s4xQ")
_ALL_STATES, _NO_COOKIE = 2**32 - 1, 2**64 - 1
_REPLY = struct.Struct("=4xH10x xB62xII")  # nlmsghdr and inet_diag_msg: type; state, user, inode
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2 = 1, 4, 5
_ALL_USERS = 2**32 - 1


class Peer(NamedTuple):
    host: str = ""  # empty for this host
    user: int | None = None  # None if the kernel cannot tell

    @property
    def is_owner(self) -> bool:
        """Whether it is the node's own user, or root."""
        return self.user in (0, os.geteuid())


class _Socket(NamedTuple):
    state: int
    user: int
    inode: int

    @property
    def is_connected(self) -> bool:
        # With no such connection, sock_diag answers with any socket that listens on that port. And
        # a socket that has been closed has no inode, and may be reported as root's.
        return self.state in (_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2) and self.inode != 0


def identify(sock: socket.socket) -> Peer:
    """Takes an accepted socket. Raises OSError if the peer has gone."""
    if sock.family == socket.AF_UNIX:
        return Peer(user=_if_mapped(framing.peer_user(sock)))
    ours, theirs = sock.getsockname(), sock.getpeername()
    if not ((host := host_of(theirs[0])).is_loopback or host == host_of(ours[0])):
        return Peer(str(host))
    found = _ask_sock_diag(theirs, ours)
    if not found and not has_ended(sock.fileno(), select.POLLRDHUP):
        found = _search_proc(theirs, ours)
    user = found.user if found and found.is_connected else None
    # Check this last. Once the connection has ended, another user may connect from the same port,
    # and the lookup would have found that user's socket.
    if has_ended(sock.fileno(), select.POLLRDHUP if user is None else 0):
        raise ConnectionError("the peer has closed its socket")
    return Peer(user=_if_mapped(user))


def has_ended(fd: int, events: int = 0) -> bool:
    """Whether a socket has been reset, shut down or closed, or has any of these events."""
    poll = select.poll()
    poll.register(fd, events)
    return bool(poll.poll(0))


def host_of(text: str) -> IPv4Address | IPv6Address:
    """An IPv6 socket gives an IPv4 host as ::ffff:a.b.c.d, which this undoes."""
    host = ip_address(text)
    return getattr(host, "ipv4_mapped", None) or host


def _ask_sock_diag(own: Any, other: Any) -> _Socket | None:
    host, other_host = host_of(own[0]), host_of(other[0])
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
        *(socket.AF_INET if host.version == 4 else socket.AF_INET6, socket.IPPROTO_TCP),
        *(_ALL_STATES, socket.htons(own[1]), socket.htons(other[1])),
        *(host.packed, other_host.packed, _NO_COOKIE),
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(request)
            reply = kernel.recv(_REPLY.size, socket.MSG_DONTWAIT)  # `send` has done the lookup
    except OSError:
        return None
    kind, *found = _REPLY.unpack(reply.ljust(_REPLY.size, b"\0"))
    return _Socket(*found) if kind == _SOCK_DIAG_BY_FAMILY else None


def _search_proc(own: Any, other: Any) -> _Socket | None:
    for table in "tcp", "tcp6":
        with contextlib.suppress(OSError):
            wanted = [_as_in_proc(address, table) for address in (own, other)]
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                if row[1:3] == wanted:
                    return _Socket(int(row[3], 16), int(row[7]), int(row[9]))
    return None


def _as_in_proc(address: Any, table: str) -> str:
    host = host_of(address[0]).packed
    if table == "tcp6" and len(host) == 4:
        host = bytes(10) + b"\xff\xff" + host
    return "".join(f"{word:08X}" for word in memoryview(host).cast("I")) + f":{address[1]:04X}"


def _if_mapped(user: int | None) -> int | None:
    return None if user == _stand_in_user() else user


@functools.cache
def _stand_in_user() -> int | None:
    """In a user namespace, the one id under which all the users outside it appear."""
    uid_map = Path("/proc/self/uid_map")  # a kernel without user namespaces has none
    if not uid_map.exists() or sum(map(int, uid_map.read_text().split()[2::3])) == _ALL_USERS:
        return None
    return int(Path("/proc/sys/kernel/overflowuid").read_text())
