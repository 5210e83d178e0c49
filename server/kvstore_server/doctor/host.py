"""Memory, and the kernel's limits."""

import os
import re
import resource
from pathlib import Path

from kvstore import memory as shared_memory
from kvstore.units import show_size
from kvstore_server.doctor.finding import Finding
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.drive_queue import THREADS
from kvstore_server.host import numa, room
from kvstore_server.index import BYTES_PER_BLOCK
from kvstore_server.settings import Settings
from kvstore_server.sharding import sizing

PROC = Path("/proc")

_PROCESS_BYTES = 200 << 20
_ENOUGH_FILES = 16_384
_EVENTS_PER_DRIVE = (THREADS - 1) * 128  # the thread for side files takes none
_SAMPLE_BYTES = 4 << 20


def memory(settings: Settings, shards: int, tenants: int, running: bool) -> Finding:
    space = room.tightest(settings.numa_node if settings.numa_node in numa.nodes() else None)
    least = settings.ram + _PROCESS_BYTES + sizing.further_bytes(shards, tenants)
    most = least + settings.block_limit * BYTES_PER_BLOCK
    figures = {"free_bytes": space.free_bytes, "least_bytes": least, "most_bytes": most}
    ram = show_size(settings.ram) + f" in {shards} shards" * (shards > 1)
    found = (
        f"--ram {ram} needs {show_size(least)}, and {show_size(most)} with a "
        f"full index; {show_size(space.free_bytes)} is free {space.place}"
    )
    if most <= space.free_bytes:
        return Finding("memory", "ok", found, figures=figures)
    if running:
        change = "run this again with the node stopped, since it holds its own memory now"
        return Finding("memory", "warn", found, change, figures)
    if least > space.free_bytes:
        return Finding("memory", "fail", found, space.cure, figures)
    blocks = max((space.free_bytes - least) // BYTES_PER_BLOCK, 1)
    return Finding("memory", "warn", found, f"{space.cure}, or set --max-blocks {blocks}", figures)


def huge_pages() -> Finding:
    """Makes a small arena as the node does, since no one setting says whether that works."""
    fd = shared_memory.create("doctor", _SAMPLE_BYTES)
    try:
        with shared_memory.attach_for_writing(fd):
            mapped = _proc_figure("self/smaps_rollup", "ShmemPmdMapped")
    finally:
        os.close(fd)
    if not mapped:
        change = "echo within_size > /sys/kernel/mm/transparent_hugepage/shmem_enabled"
        found = "a trial arena got none, which slows copies and drive transfers"
        return Finding("huge pages", "warn", found, change)
    if (
        idle := _proc_figure("meminfo", "HugePages_Free") * _proc_figure("meminfo", "Hugepagesize")
        << 10
    ):
        found = f"{show_size(idle)} is reserved and unused, and the node cannot use that pool"
        change = "lower vm.nr_hugepages, unless another program needs them"
        return Finding("huge pages", "warn", found, change)
    return Finding("huge pages", "ok", "a trial arena got them")


def open_files() -> Finding:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # the node raises the soft one itself
    found, figures = f"the hard limit is {limit:,}", {"limit": limit}
    if limit >= _ENOUGH_FILES:
        return Finding("open files", "ok", found, figures=figures)
    change = f"raise it to {_ENOUGH_FILES}: LimitNOFILE in systemd, --ulimit nofile in Docker"
    return Finding("open files", "warn", f"{found}, and each connection takes one", change, figures)


def kernel_aio(drives_by_shard: list[int]) -> Finding:
    """Each tenant's part of a drive counts as a drive."""
    need = sum(min(drives * _EVENTS_PER_DRIVE, aio.MAX_EVENTS) for drives in drives_by_shard)
    try:
        used, most = (int((PROC / "sys/fs" / n).read_text()) for n in ("aio-nr", "aio-max-nr"))
        found = f"the drives may need {need:,} events, and {most - used:,} are left"
        if used + need > most:
            return Finding("kernel AIO", "fail", found, f"sysctl fs.aio-max-nr={used + 2 * need}")
        with aio.queue():
            return Finding("kernel AIO", "ok", found)
    except OSError as error:
        change = "use a kernel with AIO, and allow io_setup, io_submit and io_getevents"
        return Finding("kernel AIO", "fail", str(error), change)


def _proc_figure(file: str, name: str) -> int:
    match = re.search(rf"^{name}: +(\d+)", (PROC / file).read_text(), re.MULTILINE)
    return int(match[1]) if match else 0
