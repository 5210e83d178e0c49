"""NUMA nodes: what each has, which one a device is on, and keeping this process to one."""

import contextlib
import ctypes
import logging
import os
import platform
import re
from pathlib import Path

from kvstore_server.errors import SetupError

log = logging.getLogger(__name__)

SYS = Path("/sys")

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2
_WORD_BITS = 64


def nodes() -> list[int]:
    """The NUMA nodes that have cores, so not a GPU's memory. A kernel without NUMA has none."""
    listing = SYS / "devices/system/node/has_cpu"
    return sorted(_numbers(listing)) if listing.exists() else []


def usable_cores(node: int) -> set[int]:
    if node not in (known := nodes()):
        raise SetupError(
            f"this host has no NUMA node {node} with cores, only {known}; change --numa-node"
        )
    if cores := _numbers(_folder(node) / "cpulist") & os.sched_getaffinity(0):
        return cores
    raise SetupError(
        f"this process may use no core of NUMA node {node}; widen its cpuset, or change --numa-node"
    )


def available_bytes(node: int) -> int:
    """What is free, or only caches files."""
    text = (_folder(node) / "meminfo").read_text()
    amounts = re.findall(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+)", text)
    return sum(map(int, amounts)) << 10


def block_device(number: int) -> Path:
    """Its folder in /sys, given a file's `st_dev`."""
    return SYS / f"dev/block/{os.major(number)}:{os.minor(number)}"


def nodes_of(device: Path) -> set[int]:
    """The NUMA nodes of a device in /sys. A RAID array, a bond or the like may have several."""
    device = device.resolve()
    if (device / "partition").exists():
        device = device.parent
    parts = [*device.glob("slaves/*"), *device.glob("multipath/*"), *device.glob("lower_*")]
    if parts:
        return set().union(*map(nodes_of, parts))
    for folder in device, *device.parents:
        if (folder / "numa_node").exists():
            return {int((folder / "numa_node").read_text())} - {-1}
    return set()


def bind(node: int) -> None:
    """Keeps this process's threads and memory on one NUMA node. Call it before making the arena."""
    cores = usable_cores(node)
    for thread in os.listdir("/proc/self/task"):  # NumPy has started some already
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)

    mask = (ctypes.c_ulong * (node // _WORD_BITS + 1))()
    mask[-1] = 1 << node % _WORD_BITS
    bits = len(mask) * _WORD_BITS + 1  # set_mempolicy ignores the last bit that it is told of
    arguments = _SET_MEMPOLICY[platform.machine()], _MPOL_BIND, ctypes.addressof(mask), bits
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)):
        # A page comes from the node of the core that first touches it, so little is lost.
        log.warning(
            "only threads are bound to NUMA node %d (set_mempolicy: %s), so memory is local only "
            "while that node has some free; a container needs CAP_SYS_NICE",
            node,
            os.strerror(ctypes.get_errno()),
        )


def _folder(node: int) -> Path:
    return SYS / f"devices/system/node/node{node}"


def _numbers(listing: Path) -> set[int]:
    """Reads a list such as `0-3,8`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", listing.read_text())
    return {number for first, last in runs for number in range(int(first), int(last or first) + 1)}
