"""How much more memory this process can take before the kernel kills it."""

from collections.abc import Iterator
from typing import NamedTuple

import psutil

from kvstore import cgroups
from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.host import numa


class FreeMemory(NamedTuple):
    free_bytes: int
    place: str  # for messages, such as "on this host"
    cure: str = "lower --ram"


def tightest(numa_node: int | None = None) -> FreeMemory:
    rooms = [FreeMemory(psutil.virtual_memory().available, "on this host"), *_cgroup_rooms()]
    if numa_node is not None:
        rooms.append(FreeMemory(numa.available_bytes(numa_node), f"on NUMA node {numa_node}"))
    return min(rooms)


def require(ram_bytes: int, numa_node: int | None = None) -> None:
    room = tightest(numa_node)
    if ram_bytes > room.free_bytes:
        raise SetupError(
            f"--ram is {show_size(ram_bytes)}, but only {show_size(room.free_bytes)} is free "
            f"{room.place}; {room.cure}"
        )


def _cgroup_rooms() -> Iterator[FreeMemory]:
    for free_bytes, limit_bytes in cgroups.memory_limits():
        place = f"under the container's or service's limit of {show_size(limit_bytes)}"
        yield FreeMemory(free_bytes, place, "raise that limit, or lower --ram")
