"""The node's listening sockets."""

import contextlib
import errno
import os
import secrets
import socket
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from kvstore.protocol import join_address
from kvstore.wire import framing
from kvstore_server.errors import SetupError


def addresses_of(host: str) -> list[IPv4Address | IPv6Address]:
    try:
        return [ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        raise SetupError(
            f"cannot listen on {host}: unknown host; choose another with --listen"
        ) from None


def listen(host: str, port: int, flag: str) -> socket.socket:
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


def abstract_name() -> str:
    """A new name for a Unix socket that has no file."""
    return f"@kvstore-{secrets.token_hex(16)}"


@contextlib.contextmanager
def listen_locally(name: str) -> Iterator[socket.socket]:
    """Listens on a Unix socket: a path, or `@` and an abstract name."""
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
