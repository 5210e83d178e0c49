"""The network link: how fast it is, and which clients' bytes cross it."""

import asyncio
import contextlib
import ipaddress
import math
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvstore_server.host import numa

FOLLOW_EVERY_S = 10.0


@dataclass
class Link:
    bytes_per_s: float = math.inf
    # A speed that the operator gave holds for loopback too, as a proxy may be in between.
    includes_loopback: bool = False

    def carries(self, host: str) -> bool:
        if self.bytes_per_s == math.inf:
            return False
        peer = ipaddress.ip_address(host.removeprefix("::ffff:"))
        return self.includes_loopback or not peer.is_loopback


def find_link(host: str) -> Link:
    """The interface that has this address; for a wildcard, all of them. Many report no speed."""
    stats = psutil.net_if_stats()
    everywhere = ipaddress.ip_address(host).is_unspecified
    megabits = sum(
        stats[name].speed
        for name, addresses in psutil.net_if_addrs().items()
        if name in stats
        and stats[name].isup
        and _has_hardware(numa.SYS / "class/net" / name)
        and any(
            entry.address == host or (everywhere and entry.family != psutil.AF_LINK)
            for entry in addresses
        )
    )
    return Link(megabits * 1e6 / 8 or math.inf)


async def follow_link(link: Link, host: str) -> None:
    """A link may be slow for a while, such as a bond with one of its ports down."""
    while True:
        await asyncio.sleep(FOLLOW_EVERY_S)
        with contextlib.suppress(OSError):  # an interface went meanwhile, or the host lacks files
            link.bytes_per_s = (await asyncio.to_thread(find_link, host)).bytes_per_s


def _has_hardware(interface: Path) -> bool:
    """Only then is its speed true. A container's interface says 10 Gbit/s whatever is behind it."""
    return (interface / "device").exists() or any(map(_has_hardware, interface.glob("lower_*")))
