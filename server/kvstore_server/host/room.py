"""How much more memory this process can take before the kernel kills it.

A container shows the host's free memory, though its cgroup allows less.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.host import numa

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class FreeMemory(NamedTuple):
    free_bytes: int
    place: str  # for messages, such as "on this host"
    cure: str = "lower --ram"


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, str]  # counted in the usage, but given back on demand


# memory.high counts as a limit too: with no swap, the kernel throttles a process over it for good.
_V2 = _CgroupFiles(
    ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)
_V1 = _CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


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
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            path = PurePosixPath(name.lstrip("/"))
            # Every ancestor's limit holds too. A container may see its own group as the root.
            for group in path, *path.parents:
                yield from _rooms(CGROUPS / controllers / group, _V1 if controllers else _V2)


def _rooms(group: Path, files: _CgroupFiles) -> Iterator[FreeMemory]:
    for name in files.limits:
        try:
            limit = (group / name).read_text().strip()
            usage = int((group / files.usage).read_text())
            stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        except (FileNotFoundError, PermissionError):
            continue
        if limit != "max":
            held = usage - sum(int(stat[key]) for key in files.cache)
            yield FreeMemory(
                max(int(limit) - held, 0),
                f"under the container's or service's limit of {show_size(int(limit))}",
                "raise that limit, or lower --ram",
            )
