"""Folders that are private to the node's user, and that outlast a power cut."""

import contextlib
import logging
import os
import stat
from pathlib import Path

log = logging.getLogger(__name__)

_OUR_PREFIX = "kvstore."
_USUAL_NEIGHBOURS = {"tenants", "lost+found"}


def make_folder(folder: Path) -> None:
    """Makes a private folder. `Path.mkdir` would leave the parents that it makes to the umask."""
    for path in reversed((folder, *folder.parents)):
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                path.mkdir(0o700)
                path.chmod(0o700)
                sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder outlast a power cut. Syncing a new file need not do that."""
    fd = os.open(folder, os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_private(folder: Path) -> None:
    """Keeps a drive's folder and files to the node's user.

    A folder that others use too stays open, since closing one such as /tmp breaks them.
    """
    shared = bool(folder.stat().st_mode & stat.S_ISVTX)
    for path in folder.iterdir():
        if not path.name.startswith(_OUR_PREFIX):
            shared |= path.name not in _USUAL_NEIGHBOURS
        elif stat.S_ISREG(path.lstat().st_mode):
            _restrict(path, 0o600)
    if not shared:
        _restrict(folder, 0o700)
    elif folder.stat().st_mode & 0o077:
        log.warning(
            "%r is shared, so only the files in it are private; give the drive its own folder",
            str(folder),
        )


def _restrict(path: Path, mode: int) -> None:
    if (before := stat.S_IMODE(path.stat().st_mode)) != mode:
        try:
            path.chmod(mode)
        except PermissionError:
            if before & 0o077:
                log.warning(
                    "%r is open to other users, and is not ours to close; chown it to user %d",
                    str(path),
                    os.geteuid(),
                )


def nearest_existing(folder: Path) -> Path:
    """The folder, or the one in which it would be made."""
    real = Path(os.path.realpath(folder))
    return next(path for path in (real, *real.parents) if os.path.exists(path))
