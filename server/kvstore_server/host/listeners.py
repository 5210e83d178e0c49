"""The node's listening sockets. Every port, gRPC's too, takes its addresses from `listen`."""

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

_ABSENT = errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT  # this host lacks the address, or all of IPv6
_PORT_TRIES = 8


def addresses_of(host: str, flag: str = "--listen") -> list[IPv4Address | IPv6Address]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(
            f"cannot listen on {host}: unknown host; choose another with {flag}"
        ) from None
    texts = [socket.getnameinfo(address, socket.NI_NUMERICHOST)[0] for *_, address in found]
    if host.lower() == "localhost":  # gRPC's clients take it so, whatever /etc/hosts says
        texts += "127.0.0.1", "::1"
    return list(dict.fromkeys(map(ip_address, texts)))


@contextlib.contextmanager
def listen(host: str, port: int, flag: str) -> Iterator[list[socket.socket]]:
    """Listens on one port at each of the host's addresses. A wildcard covers IPv4 and IPv6."""
    addresses = [str(address) for address in addresses_of(host, flag)]
    if {"0.0.0.0", "::"} & set(addresses):
        addresses = ["::" if socket.has_dualstack_ipv6() else "0.0.0.0"]
    with contextlib.ExitStack() as stack:
        for tries_left in reversed(range(1 if port else _PORT_TRIES)):
            try:
                listeners = _listen_at_each(addresses, port, stack)
                break
            except OSError as error:
                stack.close()
                # A port that the system picked at the first address may be taken at another.
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise SetupError(
                        f"cannot listen on {join_address(host, port)}: "
                        f"{os.strerror(error.errno or 0)}; choose another with {flag}"
                    ) from None
        yield listeners


def address_of(listener: socket.socket) -> str:
    return socket.getnameinfo(listener.getsockname(), socket.NI_NUMERICHOST)[0]


def _listen_at_each(
    addresses: list[str], port: int, stack: contextlib.ExitStack
) -> list[socket.socket]:
    listeners = []
    for address in addresses:
        family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        try:
            listener = socket.create_server(
                place, family=family, backlog=1024, dualstack_ipv6=address == "::"
            )
        except OSError as error:
            if error.errno in _ABSENT:
                continue
            raise
        listeners.append(stack.enter_context(listener))
        framing.tune_tcp(listener, address)
        port = listener.getsockname()[1]
    if not listeners:
        raise OSError(errno.EADDRNOTAVAIL, "no address is this host's")
    return listeners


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
