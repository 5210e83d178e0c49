"""One drive's folder: its lock, label and sizes, and the system calls on its three files."""

import contextlib
import errno
import fcntl
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from threading import Lock
from typing import Self

import numpy as np

from kvstore.arrays import Mask, Offsets, Sizes, round_up, run_starts, starts_of, total
from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.flash.device import aio
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.layout import (
    DATA,
    HEADER_BYTES,
    INDEX,
    ROSTER,
    Coding,
    Label,
    Limits,
    Records,
)
from kvstore_server.host import shortage
from kvstore_server.host.folders import make_private
from kvstore_server.index import RecordNumbers
from kvstore_server.space import PAGE

RECORDS_PER_READ = 16_384
_EXTENTS_PER_CALL = 32
_WIPE_BYTES = 4 << 20  # in one write
_WRONG_ENCRYPTION = {
    layout.VERSION: "it is not encrypted; leave out --encryption-key, or use an empty folder",
    layout.ENCRYPTED_VERSION: "it is encrypted; give its key with --encryption-key",
}
_CURES = {
    errno.ENOSPC: "free some space, or give the drive a smaller size",
    errno.EDQUOT: "raise the quota, or give the drive a smaller size",
    errno.EFBIG: "give the drive a smaller size",
    errno.EINVAL: "it needs a file system with O_DIRECT, such as ext4 or XFS",
    errno.ENOSYS: "it needs a kernel with AIO",
    errno.EIO: "replace the device",
    errno.ELOOP: "its files must not be symbolic links",
}


class Files:
    """Call `claim`, which changes nothing, and then `open`."""

    # Beyond so many pieces, `write_pieces` makes one system call for all. With a call for each, its
    # thread would keep taking the GIL from the loop.
    most_single_writes: float = 256

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = b""  # stays empty until `open` if no label is intact
        self.sector_bytes = PAGE
        self.coding = Coding()
        self.long_read_bytes = math.inf  # reads of this much take turns
        self._fds: dict[str, int] = {}
        self._long_reads = Lock()
        self._roster_bytes = math.inf  # of the last one written, which a start does not know

    @property
    def data_bytes(self) -> int:
        return self._body_bytes(DATA)

    @property
    def record_limit(self) -> int:
        return self._body_bytes(INDEX) // self.coding.record_bytes

    def use_key(self, key: bytes | None) -> None:
        self.coding = Coding()
        if key is not None:
            # `cryptography` takes 8 MiB, so only a node that encrypts imports it.
            from kvstore_server.flash.format.cipher import Cipher

            self.coding = Cipher(key)

    def refusal(self, reason: str) -> SetupError:
        return SetupError(f"cannot use drive {str(self.folder)!r}: {reason}")

    def explain(self, error: OSError) -> SetupError:
        if error.errno in shortage.BY_ERRNO:
            return SetupError(shortage.BY_ERRNO[error.errno])
        cure = _CURES.get(error.errno or 0, "name a folder that this user can write to")
        return self.refusal(f"{error.strerror}; {cure}")

    @contextlib.contextmanager
    def inspected(self) -> Iterator[Self]:
        """Claims the files and opens them for reading, until the context exits."""
        with contextlib.closing(self):
            self.claim()
            self.open(writable=False)
            yield self

    def claim(self) -> None:
        """Locks the folder, and checks that it is empty or in our format and under our key."""
        self._fds["."] = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fds["."], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self.refusal(
                "it is in use by another node, or listed twice; stop that one, or choose another"
            ) from None
        self.id = self._identify({name: self._read_label(name) for name in layout.FILES})
        if self.id and not self.coding.adopt(self.id):
            raise self.refusal(
                "it was encrypted with another key, or for another tenant; "
                "give that key with --encryption-key, or use another folder"
            )

    def open(self, *, writable: bool = True) -> None:
        """Opens the files. If writable, it also makes them, private and with good labels."""
        for name in layout.FILES:
            if writable or (self.folder / name).exists():
                flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
                self._fds[name] = self._open(name, flags | (os.O_DIRECT if name == DATA else 0))
        if writable:
            make_private(self.folder)
            self._write_labels()
        # Find the sector size by trying: a drive with 4 KiB sectors refuses a direct read of 512.
        with contextlib.suppress(OSError), mmap.mmap(-1, 512) as sector:
            if DATA in self._fds and os.preadv(self._fds[DATA], [sector], 512):
                self.sector_bytes = 512

    def reopen(self) -> None:
        """Never makes a drive: an empty folder may be a mount point whose device has gone."""
        self.close()
        known, self._roster_bytes = self.id, math.inf
        try:
            self.claim()
            if not self.id or known not in (b"", self.id):
                raise self.refusal("its folder is empty, or holds another drive; restart the node")
        except SetupError:
            self.close()  # or the lock would keep that other drive from its own node
            raise
        finally:
            self.id = known or self.id
        self.open()
        # After a failed sync, the page cache may show a record as erased that the drive still has.
        for name in INDEX, ROSTER:
            os.posix_fadvise(self._fds[name], 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def read(self, name: str, length: int, offset: int) -> bytes:
        return os.pread(self._fds[name], length, offset)

    def write(self, name: str, data: bytes | mmap.mmap | memoryview, offset: int) -> None:
        if os.pwrite(self._fds[name], data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_pieces(self, name: str, data: bytes, lengths: Sizes, offsets: Offsets) -> None:
        """Writes pieces that lie back to back in `data`, each at its own offset."""
        starts = starts_of(lengths)
        if len(lengths) <= self.most_single_writes:
            for start, length, offset in np.stack((starts, lengths, offsets), 1).tolist():
                self.write(name, data[start : start + length], offset)
            return
        addresses = np.frombuffer(data, np.uint8).ctypes.data + starts
        results = aio.transfer(aio.WRITE, self._fds[name], addresses, lengths, offsets)
        if (results != lengths).any():
            code = -int(results.min()) if results.min() < 0 else errno.ENOSPC
            raise OSError(code, os.strerror(code))

    def transfer(
        self, operation: int, addresses: aio.Addresses, lengths: Sizes, offsets: Offsets
    ) -> aio.Results:
        requests = self._fds[DATA], addresses, lengths, offsets + HEADER_BYTES
        if operation == aio.READ and total(lengths) >= self.long_read_bytes:
            return aio.read_in_turn(self._long_reads, *requests)
        return aio.transfer(operation, *requests)

    def sync(self, name: str) -> None:
        os.fdatasync(self._fds[name])

    def written_extents(self, start: int, name: str = DATA) -> list[tuple[int, int]]:
        """The starts and ends of the next few parts of a file's body that were ever written."""
        fd, end, extents = self._fds[name], HEADER_BYTES + start, []
        try:
            for _ in range(_EXTENTS_PER_CALL):
                start = os.lseek(fd, end, os.SEEK_DATA)
                end = os.lseek(fd, start, os.SEEK_HOLE)
                extents.append((start - HEADER_BYTES, end - HEADER_BYTES))
        except OSError as error:
            if error.errno != errno.ENXIO:  # there are no more
                raise
        return extents

    def check_present(self) -> None:
        """I/O on a deleted file still succeeds, but nothing would be there after a restart."""
        for name in layout.FILES:
            if not os.fstat(self._fds[name]).st_nlink:
                raise OSError(errno.ENOENT, f"{name} has been removed")

    def resize(self, data_bytes: int, record_limit: int) -> int:
        """Returns the bytes that it wrote, to wipe the ends that it cut off."""
        return self._resize({INDEX: record_limit * self.coding.record_bytes, DATA: data_bytes})

    def read_records(self, *, mend: bool = False) -> Iterator[tuple[RecordNumbers, Records, Mask]]:
        """The records in use, in batches: their numbers, themselves, and which are intact."""
        for first in range(0, self.record_limit, RECORDS_PER_READ):
            yield self.read_records_from(first, mend=mend)

    def read_records_from(
        self, first: int, *, mend: bool = False
    ) -> tuple[RecordNumbers, Records, Mask]:
        """One such batch."""
        size = self.coding.record_bytes
        length = min(RECORDS_PER_READ, max(self.record_limit - first, 0)) * size
        raw = self._salvage(INDEX, length, layout.record_position(first, size), mend)
        used, records, intact = self.coding.decode_records(raw)
        return used + first, records, intact

    def write_records(self, numbers: RecordNumbers, records: Records) -> None:
        """Of several records with one number, the last is written."""
        if not len(numbers):
            return
        numbers, last = np.unique(numbers[::-1].astype(np.int64), return_index=True)
        raw = self.coding.encode_records(records.take(len(records) - 1 - last))
        size = self.coding.record_bytes
        first = run_starts(numbers[1:] == numbers[:-1] + 1)
        lengths = np.diff(first, append=len(numbers)) * size
        self.write_pieces(INDEX, raw, lengths, layout.record_position(numbers[first], size))

    def erase_records(self, numbers: RecordNumbers) -> None:
        self.write_records(numbers, np.zeros(len(numbers), self.coding.record))

    def cut_index(self, record_limit: int) -> None:
        """Cuts off what follows this many records, such as part of one in a truncated file."""
        if self._body_bytes(INDEX) > (length := record_limit * self.coding.record_bytes):
            self._wipe_end(INDEX, length)
            os.ftruncate(self._fds[INDEX], HEADER_BYTES + length)

    def read_wear(self) -> tuple[int, int]:
        header = self._salvage(INDEX, HEADER_BYTES, 0, mend=False)
        wear = layout.unpack_verified(layout.WEAR, header[layout.WEAR_OFFSET :])
        day, written_bytes = wear or (0, 0)
        return day, written_bytes

    def write_wear(self, day: int, written_bytes: int) -> None:
        self.write(
            INDEX, layout.with_check(layout.WEAR.pack(day, written_bytes)), layout.WEAR_OFFSET
        )

    def read_limits(self) -> Limits | None:
        header = self._salvage(INDEX, HEADER_BYTES, 0, mend=False) if INDEX in self._fds else b""
        fields = layout.unpack_verified(layout.LIMITS, header[layout.LIMITS_OFFSET :])
        return Limits(*fields) if fields else None

    def note_limits(self, limits: Limits) -> None:
        if limits != self.read_limits():
            self.write(INDEX, layout.with_check(layout.LIMITS.pack(*limits)), layout.LIMITS_OFFSET)
            self.sync(INDEX)

    def erasure_is_due(self) -> bool:
        return any(self._salvage(INDEX, HEADER_BYTES, 0, mend=False)[layout.ERASURE_OFFSET :][:1])

    def note_erasure(self, due: bool) -> None:
        self.write(INDEX, bytes([due]), layout.ERASURE_OFFSET)
        self.sync(INDEX)

    def read_rosters(self, *, mend: bool = True) -> list[bytes]:
        """The two halves of the roster file, each of which starts with a copy."""
        body = self._salvage(ROSTER, self._body_bytes(ROSTER), HEADER_BYTES, mend=mend)
        return [self.coding.decode_roster(half) for half in (body, body[len(body) // 2 :])]

    def write_roster(self, roster: bytes, room_bytes: int) -> None:
        """One copy at a time, so that a crash leaves the other whole."""
        roster = self.coding.encode_roster(roster)
        self.write(ROSTER, roster, HEADER_BYTES)
        self.sync(ROSTER)
        if self._body_bytes(ROSTER) != room_bytes:
            self._resize({ROSTER: room_bytes})
        self.write(ROSTER, roster, HEADER_BYTES + (half := room_bytes // 2))
        # An earlier roster may have been longer. Zero its end, which lists keys of erased blocks.
        if len(roster) < self._roster_bytes:
            for start in HEADER_BYTES, HEADER_BYTES + half:
                rest = self._salvage(ROSTER, half, start, mend=False)[len(roster) :]
                if rest != bytes(len(rest)):
                    self.write(ROSTER, bytes(len(rest.rstrip(b"\0"))), start + len(roster))
        self._roster_bytes = len(roster)
        self.sync(ROSTER)

    def _open(self, name: str, flags: int) -> int:
        # Without O_NONBLOCK, a pipe under one of our names would hang the start.
        fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._fds["."])
        os.set_blocking(fd, True)
        return fd

    def _body_bytes(self, name: str) -> int:
        length = os.fstat(self._fds[name]).st_size if name in self._fds else 0
        return max(length - HEADER_BYTES, 0)

    def _read_label(self, name: str) -> bytes:
        try:
            fd = self._open(name, os.O_RDONLY)
        except FileNotFoundError:
            return b""
        try:
            return os.pread(fd, layout.LABEL.size + layout.CHECK_BYTES, 0)
        finally:
            os.close(fd)

    def _identify(self, raw_labels: dict[str, bytes]) -> bytes:
        """The drive's id, or b"" if no label is intact. Refuses files in any other format."""
        unpacked = (layout.unpack_verified(layout.LABEL, raw) for raw in raw_labels.values())
        labels = [Label(*fields) for fields in unpacked if fields]
        versions = [
            int.from_bytes(raw[8:12], "little")
            for raw in raw_labels.values()
            if raw.startswith(layout.MAGIC) and len(raw) >= 12
        ]
        ours = {self.coding.version}
        for version in set(versions) - ours:
            # One odd version, beside intact labels of ours, is a flipped bit and no other format.
            if {label.version for label in labels} != ours or versions.count(version) > 1:
                raise self.refusal(
                    _WRONG_ENCRYPTION.get(version)
                    or f"it has format {version}, and this kvstore reads {self.coding.version}; "
                    "upgrade kvstore, or use another folder"
                )
        if labels:
            return labels[0].drive_id
        for name, raw in raw_labels.items():
            if not raw.startswith(layout.MAGIC[: len(raw)]):
                raise self.refusal(
                    f"{name} is not in a format we know; move it, or use another folder"
                )
        return b""

    def _write_labels(self) -> None:
        used = False
        if not self.id:
            # Without its id, the roster cannot say which deletes the drive missed. So empty it.
            used = self.data_bytes > 0
            self._wipe_end(INDEX, 0)
            os.ftruncate(self._fds[INDEX], 0)
            self.id = self.coding.new_id()
            self.coding.adopt(self.id)
        label = layout.with_check(layout.LABEL.pack(layout.MAGIC, self.coding.version, self.id))
        with mmap.mmap(-1, HEADER_BYTES) as header:  # aligned, for O_DIRECT
            header.write(label)
            for name in layout.FILES:
                if self._read_label(name) != label:
                    self.write(name, header, 0)
                # Even if unchanged: a node that was killed may have left writes in the page cache.
                self.sync(name)
        if used:
            self.note_erasure(True)
        os.fsync(self._fds["."])

    def _salvage(self, name: str, length: int, offset: int, mend: bool) -> bytes:
        """Reads, and gives 0xFF bytes for each page that the drive cannot read.

        With `mend` it also writes over such a page, which makes the drive replace the bad sector.
        """
        try:
            return self.read(name, length, offset)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            if length <= PAGE:
                if mend:
                    self.write(name, b"\xff" * PAGE, offset)
                return b"\xff" * length
        starts = range(offset, offset + length, PAGE)
        return b"".join(self._salvage(name, min(PAGE, starts.stop - s), s, mend) for s in starts)

    def _resize(self, bodies: dict[str, int]) -> int:
        """Takes all the space now, so that a file system that fills up later is harmless."""
        lengths = {self._fds[name]: HEADER_BYTES + body for name, body in bodies.items()}
        before = {fd: os.fstat(fd) for fd in lengths}
        growth = sum(lengths[fd] - 512 * stat.st_blocks for fd, stat in before.items())
        system = os.fstatvfs(self._fds["."])
        if growth > (free := system.f_bavail * system.f_frsize) + PAGE:
            message = f"it needs {show_size(growth)} more, and only {show_size(free)} is free"
            raise OSError(errno.ENOSPC, message)

        wiped_bytes = sum(self._wipe_end(name, body) for name, body in bodies.items())
        # Shrinking comes first, so that the files never exceed the drive's size.
        kept = {fd: min(stat.st_size, lengths[fd]) for fd, stat in before.items()}
        for fd, length in kept.items():
            os.ftruncate(fd, length)
        try:
            for fd, length in lengths.items():
                sparse = 512 * before[fd].st_blocks < before[fd].st_size
                if (start := 0 if sparse else kept[fd]) < length:
                    os.posix_fallocate(fd, start, length - start)
                os.fsync(fd)
        except OSError:
            for fd, length in kept.items():
                os.ftruncate(fd, length)
            raise
        return wiped_bytes

    def _wipe_end(self, name: str, start: int) -> int:
        """Zeroes a file's body from here on, or the file system would get it back as it is."""
        wiped_bytes, zeros = 0, memoryview(mmap.mmap(-1, _WIPE_BYTES))
        unit = PAGE if name == DATA else 1  # for O_DIRECT, if the file was cut in a page
        while extents := self.written_extents(start, name):
            for first, last in extents:
                start = round_up(last, unit)
                for offset in range(first, start, _WIPE_BYTES):
                    self.write(name, zeros[: start - offset], HEADER_BYTES + offset)
                wiped_bytes += start - first
        if wiped_bytes:
            self.sync(name)
        return wiped_bytes
