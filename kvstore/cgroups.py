"""The memory limits of this process. A container shows the host's free memory, but allows less."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    free_bytes: int
    limit_bytes: int


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, str]  # counted in the usage, but given back on demand


# memory.high counts as a limit too: with no swap, the kernel throttles a process over it for good.
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = _Files(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def memory_limits() -> Iterator[Limit]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            path = PurePosixPath(name.lstrip("/"))
            # Every ancestor's limit holds too. A container may see its own group as the root.
            for group in path, *path.parents:
                yield from _limits(CGROUPS / controllers / group, _V1 if controllers else _V2)


def _limits(group: Path, files: _Files) -> Iterator[Limit]:
    for name in files.limits:
        try:
            limit = (group / name).read_text().strip()
            usage = int((group / files.usage).read_text())
            stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        except (FileNotFoundError, PermissionError):
            continue
        if limit != "max":
            held = usage - sum(int(stat[key]) for key in files.cache)
            yield Limit(max(int(limit) - held, 0), int(limit))
