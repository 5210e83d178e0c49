"""A file's SHA-256, without reading a large file whose hash is already known.

It is known if the hub's client downloaded the file and nothing has touched it since, or if some
process has left a record of it. Both rest on the file's ctime, which every write changes and which,
unlike its mtime, no program can set back.
"""

import hashlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR, S_IWGRP, S_IWOTH
from typing import NamedTuple

import psutil
from filelock import FileLock

log = logging.getLogger(__name__)

# A file up to this size is always read. The hub may name it by a Git hash, not by its SHA-256.
SMALL_BYTES = 10 << 20
_SHA256 = re.compile("[0-9a-f]{64}")
_SECOND_NS = 10**9
_NOTED_WITHIN_S = 2  # the hub's client writes its note as soon as the file is in place
_SAMPLES, _SAMPLE_BYTES = 32, 4096
_SLOWEST_BYTES_PER_S = 5e6  # a process that hashes more slowly is taken to be stuck
# Whoever builds such an image chooses its times, so two images may differ in content alone.
_IMAGE_FILE_SYSTEMS = ("squashfs", "erofs", "iso9660", "fuse.squashfuse")


class _Version(NamedTuple):
    """What any write changes. It lacks the device, whose number differs at each NFS mount."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def sha256(file: Path) -> str:
    stat = _stat(file)
    return _sha256(file.absolute(), stat.st_dev, _version(stat))


@lru_cache(maxsize=4096)
def _sha256(file: Path, device: int, version: _Version) -> str:
    if version.size <= SMALL_BYTES:
        return _read(file, version)
    if known := _name_in_hub_cache(file, version) or _hash_of_download(file, version):
        return known
    return _read(file, version) if _is_image(device) else _recall_or_read(file, version)


def _read(file: Path, version: _Version) -> str:
    # A second write within one tick of the file system's clock would leave the version as it is.
    tick_s = 0.02 if version.ctime_ns % _SECOND_NS else 2
    age_s = time.time() - version.ctime_ns / _SECOND_NS
    if abs(age_s) < tick_s:
        time.sleep(tick_s - age_s)
    if version.size > SMALL_BYTES:
        log.info("kvstore: reading %r to identify it (%.1f GB)", str(file), version.size / 1e9)
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    if _version(_stat(file)) != version:
        raise OSError(f"{str(file)!r} changed while it was being read")
    return found


def _name_in_hub_cache(file: Path, version: _Version) -> str | None:
    """The hub's client writes `blobs/SHA256`, and then links to it from `snapshots/COMMIT/NAME`."""
    if not file.is_symlink():
        return None
    blob = _link_target(file)
    snapshots = blob.parent.with_name("snapshots") if blob.parent.name == "blobs" else None
    if not (snapshots and snapshots in file.parents and _SHA256.fullmatch(blob.name)):
        return None
    # A blob that is newer than a link to it was edited, though a later commit may link to it again.
    name = Path(*file.relative_to(snapshots).parts[1:])
    for link in (commit / name for commit in snapshots.iterdir()):
        if link.is_symlink() and _link_target(link) == blob:
            linked = link.lstat()
            if version.mtime_ns > linked.st_mtime_ns or version.ctime_ns > linked.st_ctime_ns:
                return None
    return blob.name


def _hash_of_download(file: Path, version: _Version) -> str | None:
    """`hf download --local-dir` notes each file's commit, hash and time of download."""
    # Run again, it renews the note of a file that was replaced by one with an old mtime.
    if file.is_symlink() or version.ctime_ns - version.mtime_ns > 10 * _SECOND_NS:
        return None
    for folder in file.parents[:2]:
        note = folder / f".cache/huggingface/download/{file.relative_to(folder)}.metadata"
        with suppress(OSError, ValueError):
            _commit, found, downloaded_s = note.read_text().split()
            noted = note.stat()  # by the file server's clock, which may lag the downloader's
            untouched = version.ctime_ns <= min(float(downloaded_s) * _SECOND_NS, noted.st_mtime_ns)
            # An older file is not the download: it was mounted there, or the note was copied to it.
            is_its_note = noted.st_ctime_ns - version.ctime_ns < _NOTED_WITHIN_S * _SECOND_NS
            is_trusted = noted.st_uid in _trusted_users(file)
            if untouched and is_its_note and is_trusted and _SHA256.fullmatch(found):
                return found
    return None


def _recall_or_read(file: Path, version: _Version) -> str:
    """Of the processes that come here at once, one reads the file and the others its record."""
    # The sample tells files apart where a mount makes up their inodes and times.
    name = _text_hash(f"{file.name} {version} {_sample(file, version.size)}")
    for user in _trusted_users(file):
        for folder in _record_folders(file, user):
            if _only_writable_by(user, folder) and (known := _recall(folder / name)):
                return known
    for folder in _record_folders(file, os.geteuid()):
        with ExitStack() as held:
            try:
                folder.mkdir(0o755, parents=True, exist_ok=True)
                if not _only_writable_by(os.geteuid(), folder):
                    continue
                with suppress(TimeoutError):
                    lock = FileLock(folder / f"{name}.lock", mode=0o600)
                    held.enter_context(lock.acquire(version.size / _SLOWEST_BYTES_PER_S + 10))
            except (OSError, NotImplementedError):  # it is read-only, or has no locks
                continue
            return _recall(folder / name) or _record(folder / name, _read(file, version))
    log.warning("kvstore: no folder can keep the hash of %r, so each process reads it", str(file))
    return _read(file, version)


def _record_folders(file: Path, user: int) -> Iterator[Path]:
    """Where a user's records may be. The first serves every host that mounts the model."""
    name = f".kvstore-hashes-{user}"
    if not file.is_symlink():  # the hub's client would take a record in a snapshot for a download
        yield file.parent / name
    # These serve many models, whose files may be alike in name and version.
    place = _text_hash(str(file.parent.resolve()))
    if os.path.isabs(cache := os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")):
        yield Path(cache, "kvstore", f"{name[1:]}-{place}")
    with suppress(FileNotFoundError):  # there is no temporary folder
        yield Path(tempfile.gettempdir(), f"{name}-{place}")


def _record(record: Path, found: str) -> str:
    """The record ends in a check, so that one which is torn, damaged or misplaced is not used."""
    try:
        record.unlink(missing_ok=True)
        record.touch(0o644)
        record.write_text(f"{found} {_text_hash(record.name + found)}\n")
    except OSError as error:
        log.warning("kvstore: cannot keep a hash in %r: %s", str(record.parent), error)
    return found


def _recall(record: Path) -> str | None:
    with suppress(OSError, ValueError):
        found, check = record.read_text().split()
        if check == _text_hash(record.name + found):
            return found
    return None


def _trusted_users(file: Path) -> set[int]:
    """A false hash would give these weights the cache of others. These users could swap them."""
    return {0, os.geteuid(), file.stat().st_uid}


def _only_writable_by(user: int, folder: Path) -> bool:
    try:
        stat = folder.lstat()
    except OSError:
        return False
    return S_ISDIR(stat.st_mode) and stat.st_uid == user and not stat.st_mode & (S_IWGRP | S_IWOTH)


def _is_image(device: int) -> bool:
    for mount in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if mount.fstype in _IMAGE_FILE_SYSTEMS and os.stat(mount.mountpoint).st_dev == device:
                return True
    return False


def _sample(file: Path, size: int) -> str:
    with file.open("rb", buffering=0) as stream:
        offsets = range(0, size, size // _SAMPLES + 1)
        pieces = (os.pread(stream.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def _stat(file: Path) -> os.stat_result:
    with file.open("rb", buffering=0) as stream:  # opening makes NFS ask its server
        return os.fstat(stream.fileno())


def _version(stat: os.stat_result) -> _Version:
    return _Version(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _link_target(link: Path) -> Path:
    """It follows one link only, since a blob may itself link to a store with other names."""
    return Path(os.path.normpath(link.parent / link.readlink()))


def _text_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
