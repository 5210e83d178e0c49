"""One drive's folder: its lock, label and sizes, and the system calls on its two files."""

import contextlib
import errno
import fcntl
import mmap
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvstore.arrays import Array, run_starts
from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.flash import aio
from kvstore_server.flash import format as disk
from kvstore_server.flash.format import HEADER_BYTES, RECORD
from kvstore_server.space import PAGE

_RECORDS_A_READ = 16_384


class Files:
    """Making one locks the folder and checks that it is ours. Only `open` changes anything."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sector_bytes = PAGE
        self._data = self._index = -1
        with self.explaining():
            self.folder_fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(self.folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.refusal(
                    "it is in use by another node, or listed twice; give each its own folder"
                ) from None
            self.id = self._read_id()
            self.data_bytes = max(self._length(disk.DATA_FILE) - HEADER_BYTES, 0)
            self.record_limit = (
                max(self._length(disk.INDEX_FILE) - HEADER_BYTES, 0) // RECORD.itemsize
            )

    def refusal(self, reason: str) -> SetupError:
        return SetupError(f"cannot use drive {str(self.folder)!r}: {reason}")

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = {
                errno.ENOSPC: "free some space, or give the drive a smaller size",
                errno.EFBIG: "give the drive a smaller size",
                errno.EINVAL: "it needs a file system with O_DIRECT, such as ext4 or XFS",
                errno.EAGAIN: "raise the system's fs.aio-max-nr",
            }.get(error.errno or 0, "name a folder that this user can write to")
            raise self.refusal(f"{error.strerror}; {cure}") from None

    def open(self, *, writable: bool = True) -> None:
        """Opens the files. If writable, it also makes them, and mends a damaged label."""
        flags = (os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY) | os.O_CLOEXEC
        self._data = os.open(disk.DATA_FILE, flags | os.O_DIRECT, 0o600, dir_fd=self.folder_fd)
        self._index = os.open(disk.INDEX_FILE, flags, 0o600, dir_fd=self.folder_fd)
        page = mmap.mmap(-1, PAGE)
        if writable:
            page.write(label := disk.sealed(disk.LABEL.pack(disk.MAGIC, disk.VERSION, self.id)))
            # One at a time, so that a crash leaves at least one of them whole.
            for fd, name, data in (
                (self._index, disk.INDEX_FILE, label),
                (self._data, disk.DATA_FILE, page),
            ):
                if not self._head(name).startswith(label):
                    os.pwrite(fd, data, 0)
                os.fsync(fd)  # also settles what a killed node left in the page cache
            os.fsync(self.folder_fd)
        with contextlib.suppress(OSError):  # a drive with larger sectors refuses this
            os.preadv(self._data, [memoryview(page)[:512]], 512)
            self.sector_bytes = 512

    def close(self) -> None:
        for fd in self._data, self._index, self.folder_fd:
            if fd >= 0:
                os.close(fd)

    def resize(self, data_bytes: int, record_limit: int) -> None:
        """Shrinks before it grows, so that the two files never exceed the drive's size."""
        data = (self._data, HEADER_BYTES + data_bytes)
        index = (self._index, HEADER_BYTES + record_limit * RECORD.itemsize)
        before = {fd: min(os.fstat(fd).st_size, length) for fd, length in (data, index)}
        for fd, length in before.items():
            os.ftruncate(fd, length)
        try:
            for fd, length in index, data:
                os.posix_fallocate(fd, 0, length)  # from now on a full file system is harmless
                os.fsync(fd)
        except OSError as error:
            for fd, length in before.items():
                os.ftruncate(fd, length)
            error.strerror = f"{error.strerror} for {show_size(data_bytes)}"
            raise
        self.data_bytes, self.record_limit = data_bytes, record_limit

    def transfer(self, operation: int, addresses: Array, lengths: Array, offsets: Array) -> Array:
        return aio.transfer(operation, self._data, addresses, lengths, offsets + HEADER_BYTES)

    def sync_data(self) -> None:
        os.fdatasync(self._data)

    def write_index(self, data: bytes, offset: int) -> None:
        if os.pwrite(self._index, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def sync_index(self) -> None:
        os.fdatasync(self._index)

    def write_records(self, numbers: Array, records: Array) -> None:
        """Of several records with one number, the last is written."""
        if not len(numbers):
            return
        numbers, last = np.unique(numbers[::-1], return_index=True)
        first = run_starts(numbers[1:] == numbers[:-1] + 1)
        runs = np.split(records[::-1][last], first[1:])
        for number, run in zip(numbers[first].tolist(), runs, strict=True):
            self.write_index(run.tobytes(), HEADER_BYTES + number * RECORD.itemsize)

    def read_records(self) -> Iterator[tuple[Array, Array, Array]]:
        """Numbers, records and whether each is intact, for all that are not blank."""
        for first in range(0, self.record_limit, _RECORDS_A_READ):
            length = min(_RECORDS_A_READ, self.record_limit - first) * RECORD.itemsize
            raw = os.pread(self._index, length, HEADER_BYTES + first * RECORD.itemsize)
            records = np.frombuffer(raw, RECORD, len(raw) // RECORD.itemsize)
            used = ((records["check"] != 0) | (records["size"] != 0)).nonzero()[0]
            records = records[used]
            yield used + first, records, disk.record_checks(records) == records["check"]

    def read_wear(self) -> tuple[int, int]:
        raw = os.pread(self._index, 512, disk.WEAR_OFFSET)
        day, written_bytes = disk.unpack_sealed(disk.WEAR, raw) or (0, 0)
        return day, written_bytes

    def check_present(self) -> None:
        """I/O on a deleted file still succeeds, but nothing would be there after a restart."""
        for fd, name in (self._data, disk.DATA_FILE), (self._index, disk.INDEX_FILE):
            if not os.fstat(fd).st_nlink:
                raise OSError(errno.ENOENT, f"{name} has been removed")

    def _length(self, name: str) -> int:
        path = self.folder / name
        return path.stat().st_size if path.exists() else 0

    def _head(self, name: str) -> bytes:
        if not self._length(name):
            return b""
        with open(self.folder / name, "rb", buffering=0) as file:
            return file.read(disk.LABEL.size + disk.CHECK_BYTES)

    def _read_id(self) -> bytes:
        names = disk.INDEX_FILE, disk.DATA_FILE
        heads = [self._head(name) for name in names]
        labels = [label for head in heads if (label := disk.unpack_sealed(disk.LABEL, head))]
        for head in heads:
            version = int.from_bytes(head[8:12], "little")
            # A label that is ours but for its version may be a later one, and is not mended.
            if head.startswith(disk.MAGIC) and len(head) >= 12 and version != disk.VERSION:
                raise self.refusal(
                    f"it has format {version}, and this kvstore reads {disk.VERSION}; "
                    "upgrade kvstore, or use another folder"
                )
        if labels:
            return bytes(labels[0][2])
        for name, head in zip(names, heads, strict=True):
            if head and not head.startswith(disk.MAGIC[: len(head)]):
                raise self.refusal(
                    f"{name} is not in a format we know; move it, or use another folder"
                )
        return secrets.token_bytes(16)
