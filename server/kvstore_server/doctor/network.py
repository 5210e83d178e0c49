"""Whether the network link keeps up with the drives."""

import ipaddress
import math
import socket

import psutil

from kvstore.protocol import split_address
from kvstore_server.admission.link import find_link
from kvstore_server.doctor.finding import Finding
from kvstore_server.settings import Settings


def interfaces(listen: str) -> list[str]:
    """The network interfaces through which other hosts could reach the node."""
    host = _resolve(listen)
    everywhere = host is not None and host.is_unspecified
    return [
        name
        for name, entries in psutil.net_if_addrs().items()
        for addresses in [{_ip(e.address) for e in entries if e.family != psutil.AF_LINK}]
        if any(not address.is_loopback and (everywhere or address == host) for address in addresses)
    ]


def link(settings: Settings, names: list[str], flash_bytes_per_s: float) -> Finding:
    host = _resolve(settings.listen)
    if host is None or not (names or host.is_loopback or host.is_unspecified):
        found = f"{settings.listen} is not an address of this host"
        return Finding("link", "fail", found, "change --listen")
    if not names and not settings.link_speed:
        return Finding("link", "ok", "the node is reached from this host alone, over no link")
    rate = settings.link_speed or find_link(str(host)).bytes_per_s
    if rate == math.inf:
        found = f"the true speed of {', '.join(names)} is not reported, and admission depends on it"
        return Finding("link", "warn", found, "give its speed with --link-speed")
    found = f"it carries {_gigabits(rate)}"
    if flash_bytes_per_s:
        found += f", and the drives read {_gigabits(flash_bytes_per_s)}"
    elif settings.drive:
        found += "; the drives were not timed, so it is not compared with them"
    figures = {"link_bytes_per_s": rate, "flash_bytes_per_s": flash_bytes_per_s}
    if rate < flash_bytes_per_s:
        change = "the link is the limit: add a faster one, or run the node on the GPU host"
        return Finding("link", "warn", found, change, figures)
    return Finding("link", "ok", found, figures=figures)


def _resolve(listen: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        *_, address = socket.getaddrinfo(*split_address(listen), type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        return None
    return _ip(str(address[0]))


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(text.partition("%")[0])


def _gigabits(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8 / 1e9:,.1f} Gbit/s"
