"""Frames of the `tcp` and `shm` lanes.

    0       2        4          8
    | "KV"  | method | length   | protobuf message ... | raw payload, for Put and Get ...

A reply has its request's method. docs/protocol.md describes each exchange.
"""

import ipaddress
import os
import socket
import struct
from typing import Any

from google.protobuf.message import DecodeError, Message

from kvstore.errors import ProtocolError
from kvstore.system import boot_id

HEADER = struct.Struct("<2sHI")
MAGIC = b"KV"
REFUSAL = 0  # in place of a method: the reply says why the node will not serve the request
# A connection to shard n begins with the byte FIRST_SHARD + n, unlike any frame or TLS record.
FIRST_SHARD = 0x80
MAX_MESSAGE_BYTES = 1 << 20
IDLE_S = 300.0  # a node then closes a connection, unless it is attached or has a view open
MAX_VIEWS = 1024  # IOV_MAX: the most buffers that one system call takes

# `shm` lane. Payloads up to this size go through the socket, which saves a round trip.
INLINE_BYTES = 32 << 10
# A put's bytes pass through a ring of slots in the client's memory: small, so it stays in cache.
RING_SLOTS = 2
RING_SLOT_BYTES = 2 << 20
# The signal of the ring and of shared reads. Its meaning follows from whose turn it is: "this
# slot is full", "this slot is free again", or "I have copied that part".
DONE = b"."
WORKING = b"+"  # "I am still copying that part", if its reply has `report_progress`
# A put that is `in_place` gives its payload as extents: an offset and a length, in the file whose
# descriptor comes with them. If none does, the bytes follow.
EXTENT = struct.Struct("<qQ")


def frame(code: int, message: Message) -> bytes:
    body = message.SerializeToString()
    return HEADER.pack(MAGIC, code, len(body)) + body


def parse_header(data: bytes) -> tuple[int, int]:
    """The method's code and the message's length."""
    magic, code, length = HEADER.unpack_from(data)
    if magic != MAGIC:
        raise ProtocolError(f"not a kvstore frame: it starts with {magic!r}")
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {length} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return code, length


def parse_message(kind: Any, body: bytes) -> Any:
    try:
        return kind.FromString(body)
    except DecodeError as error:
        raise ProtocolError(f"not a valid {kind.__name__}") from error


def unix_address(name: str) -> str:
    return "\0" + name[1:] if name.startswith("@") else name


def peer_user(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def set_timeouts(sock: socket.socket, seconds: float) -> None:
    """Bounds each blocking call. Python's own timeouts would defeat MSG_WAITALL."""
    timeval = struct.pack("ll", *divmod(max(int(seconds * 1e6), 1), 1_000_000))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


def tune_tcp(sock: socket.socket, host: str) -> None:
    """Call before connecting or listening; accepted sockets inherit it all."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes sends no FIN. Notice within half a minute, so that its holds end.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    if ipaddress.ip_address(host).is_loopback:
        # There is no link to pace for, and BBR's pacing halves the rate. Reno is always allowed.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        # With no distance to cover, a short queue keeps the bytes in the CPU's cache.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 512 << 10)


def place_of(name: str) -> str:
    """Identifies a Unix socket, since one of the same name may exist in another container or host.

    A client uses the `shm` lane only if it gets the same answer as the node did.
    """
    stat = os.stat("/proc/self/ns/net" if name.startswith("@") else name)
    return f"{boot_id()}:{stat.st_dev}:{stat.st_ino}"
