"""Each drive: whether the node could use it, and how fast it is. No file on it is changed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvstore.units import show_size
from kvstore_server.doctor import speed
from kvstore_server.doctor.finding import Finding
from kvstore_server.errors import SetupError
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.layout import FILES
from kvstore_server.host import numa
from kvstore_server.host.folders import nearest_existing
from kvstore_server.security import tenants

_SAMPLE_BYTES = 1 << 30
_SLOW_BYTES_PER_S = 1e9  # under any NVMe drive, and over any SATA one
_UNFIT = {
    **dict.fromkeys(("tmpfs", "ramfs"), "is memory, and empty after a reboot"),
    "overlay": "is the container's own layer, and goes with it",
    **dict.fromkeys(("nfs", "nfs4", "cifs"), "is across the network"),
    **dict.fromkeys(("btrfs", "zfs"), "copies on write, so it may fill up under the node"),
}


class Folder:
    """One `--drive`, and what was found there."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.name = f"drive {path}"
        self.real = Path(os.path.realpath(path))
        # The node makes a folder that is absent, but a check must not.
        self.existing = nearest_existing(path)
        self.device = self.existing.stat().st_dev
        self.read_bytes_per_s = 0.0
        self.allocated_bytes = 0
        self.in_use = False
        self.refusal: SetupError | None = None
        try:
            for folder in {self.real, *tenants.found_on(self.real)}:
                self._inspect(folder)
        except SetupError as error:
            self.refusal = error
        except OSError as error:
            self.refusal = Files(path).explain(error)

    @property
    def sysfs_path(self) -> Path:
        return numa.block_device(self.device)

    def _inspect(self, folder: Path) -> None:
        ours = [folder / name for name in FILES if (folder / name).exists()]
        self.allocated_bytes += sum(512 * path.stat().st_blocks for path in ours)
        with contextlib.closing(Files(folder)) as files:
            try:
                files.claim()
            except FileNotFoundError:
                pass
            except SetupError as error:
                if not isinstance(error.__context__, BlockingIOError):
                    raise
                self.in_use = True
            if not all(os.access(path, os.R_OK | os.W_OK) for path in (self.existing, *ours)):
                raise files.refusal("this user cannot write there; give it to the node's user")


def examine(folders: list[Folder], measure: bool) -> Iterator[Finding]:
    distinct: dict[Path, Folder] = {}
    for folder in folders:
        distinct.setdefault(folder.real, folder)
    for folder in folders:
        if folder is not distinct[folder.real]:
            yield Finding(folder.name, "fail", "it is listed twice", "give each its own folder")
        elif folder.refusal:
            yield Finding.refusal(folder.name, folder.refusal)
        else:
            yield from _space(folder, [f for f in distinct.values() if f.device == folder.device])
            yield from _hardware(folder)
            if folder.in_use:
                found = "a running node has it, so it was not timed"
                yield Finding(folder.name, "warn", found, "see its speed in `kvstore status`")
            elif measure:
                yield _time(folder)


def _space(folder: Folder, neighbours: list[Folder]) -> Iterator[Finding]:
    if folder is not neighbours[0]:
        found = f"it shares a device with {neighbours[0].path}, so it adds no speed"
        yield Finding(folder.name, "warn", found, "give one folder for each device")
        return
    need = sum(max(other.size - other.allocated_bytes, 0) for other in neighbours)
    if need > (free := shutil.disk_usage(folder.existing).free):
        found = f"its file system needs {show_size(need)} more, and {show_size(free)} is free"
        change = f"free some space, or give the drives on it {show_size(need - free)} less"
        yield Finding(folder.name, "fail", found, change)


def _hardware(folder: Folder) -> Iterator[Finding]:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[p] for p in (folder.existing, *folder.existing.parents) if p in kinds), "")
    if kind in _UNFIT:
        found = f"it is on {kind}, which {_UNFIT[kind]}"
        yield Finding(folder.name, "warn", found, "mount a local drive there, with XFS or ext4")
    # The nearest PCIe device above the drive is its controller.
    for port in folder.sysfs_path.resolve().parents:
        with contextlib.suppress(OSError):  # not PCIe
            now, best = (
                "{} x{}".format(
                    *((port / f"{when}_link_{n}").read_text().strip() for n in ("speed", "width"))
                )
                for when in ("current", "max")
            )
            if now != best:
                found = f"its link runs at {now}, and it can do {best}"
                yield Finding(folder.name, "warn", found, "move it to a faster or wider slot")
            return


def _time(folder: Folder) -> Finding:
    free = shutil.disk_usage(folder.existing).free
    try:
        result = speed.measure(folder.existing, min(_SAMPLE_BYTES, folder.size, free // 4))
    except OSError as error:
        return Finding.refusal(folder.name, Files(folder.path).explain(error))
    folder.read_bytes_per_s = result.read_bytes_per_s
    found = (
        f"O_DIRECT works: reads {result.read_bytes_per_s / 1e6:,.0f} MB/s, "
        f"writes {result.write_bytes_per_s / 1e6:,.0f} MB/s, "
        f"{result.small_reads_per_s:,.0f} reads of 4 KiB a second"
    )
    if result.read_bytes_per_s < _SLOW_BYTES_PER_S:
        change = "use NVMe, or more drives: at this speed a GPU may recompute sooner"
        return Finding(folder.name, "warn", found, change, result._asdict())
    return Finding(folder.name, "ok", found, figures=result._asdict())
