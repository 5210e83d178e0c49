"""A target says at which addresses there are nodes. The nodes themselves say who they are."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import fields
from typing import Protocol

from kvstore.etcd import Etcd, EtcdAccess
from kvstore.protocol import address_list, join_address, split_address

log = logging.getLogger(__name__)

RETRY_S = 1.0
_RESOLVE_S = 2.0
_WATCH_S = 10.0  # a watch cannot tell silence from a lost etcd, so it is renewed this often


class Discovery(Protocol):
    def updates(self, closed: threading.Event) -> Iterator[set[str]]:
        """The addresses now, and again whenever they may have changed. May raise OSError."""


class AddressList:
    def __init__(self, text: str) -> None:
        self.addresses = {node_address(entry) for entry in address_list(text)}

    def updates(self, closed: threading.Event) -> Iterator[set[str]]:
        yield self.addresses
        closed.wait()


class DnsName:
    def __init__(self, text: str) -> None:
        self.name, self._port = split_address(node_address(text))

    def updates(self, closed: threading.Event) -> Iterator[set[str]]:
        while not closed.is_set():
            found = socket.getaddrinfo(self.name, self._port, type=socket.SOCK_STREAM)
            yield {join_address(str(place[0]), self._port) for *_, place in found}
            closed.wait(_RESOLVE_S)


class EtcdCluster:
    def __init__(self, text: str) -> None:
        endpoints, slash, cluster = text.partition("/")
        if "@" in endpoints:
            raise ValueError("give etcd's login in KVSTORE_ETCD_USER and KVSTORE_ETCD_PASSWORD")
        if not slash:
            raise ValueError(f"etcd://{text} lacks the cluster's name: etcd://HOST:PORT/CLUSTER")
        access = (
            os.environ.get(f"KVSTORE_ETCD_{field.name.upper()}") for field in fields(EtcdAccess)
        )
        self._etcd = Etcd(endpoints, cluster, EtcdAccess(*(value or None for value in access)))

    def updates(self, closed: threading.Event) -> Iterator[set[str]]:
        while not closed.is_set():
            entries, revision = self._etcd.members()
            addresses = set()
            for entry in entries:
                with contextlib.suppress(ValueError):  # no node wrote that
                    addresses.add(node_address(entry))
            yield addresses
            self._etcd.wait_for_change(revision, _WATCH_S)


def parse(target: str) -> Discovery:
    if not isinstance(target, str):
        raise TypeError(f"a target is text, with commas between its addresses, not {target!r}")
    scheme, separator, rest = target.partition("://")
    if not separator:
        return AddressList(target)
    rest = rest.strip().rstrip(",/")
    match scheme.strip().lower():
        case "dns":
            return DnsName(rest)
        case "etcd":
            return EtcdCluster(rest)
    raise ValueError(
        "a target is HOST:PORT, several joined by commas, dns://NAME:PORT or "
        f"etcd://HOST:PORT/CLUSTER, not {target!r}"
    )


def node_address(text: str) -> str:
    host, port = split_address(text)
    if not port:
        raise ValueError(f"{text!r} needs the port that the node listens on, not 0")
    return join_address(host, port)


def follow(discovery: Discovery, closed: threading.Event) -> Iterator[set[str] | str]:
    """Each update of the addresses, or why there is none, until `closed` is set."""
    failing = False
    while not closed.is_set():
        try:
            for addresses in discovery.updates(closed):
                failing = False
                yield addresses
        except (OSError, UnicodeError) as error:
            level = logging.DEBUG if failing else logging.WARNING
            log.log(level, "kvstore keeps to the nodes that it knows: %r", str(error))
            failing = True
            yield str(error)
            closed.wait(RETRY_S)
