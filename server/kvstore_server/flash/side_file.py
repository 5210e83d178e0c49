"""A small file beside the blocks on every drive, which is replaced whole at each change."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from kvstore_server.host.folders import sync_folder
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

_SAVE_EVERY_S = 1.0
_TIMEOUT_S = 5.0


class SideDrive(Protocol):
    """A `Drive`, or what a supervisor knows of one."""

    size: int
    fault: str
    transitions: int

    @property
    def folder(self) -> Path: ...

    async def run_aside(self, function: Callable[..., Any], *arguments: object) -> Any: ...

    async def next_transition(self, seen: int) -> int: ...


class SideFile:
    def __init__(
        self,
        drives: Sequence[SideDrive],
        name: str,
        version: Callable[[], object],
        content: Callable[[SideDrive], bytes],
        saved: object = None,
        merge: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        """`version` changes whenever `content` does. `saved` is a version that needs no saving.

        `merge` is given the copy of a drive that has failed by now, once that drive returns.
        """
        self._drives, self._name, self._version, self._content = drives, name, version, content
        self._saved, self._merge = saved, merge
        self._unread = {drive for drive in drives if drive.fault}
        self._writes: dict[SideDrive, asyncio.Task[bool]] = {}
        self._saving = asyncio.Lock()
        self._tasks, self._writers = Tasks(), Tasks()
        if drives:
            self._tasks.start(self._save_regularly())

    @staticmethod
    def read(drives: Sequence[SideDrive], name: str) -> Iterator[bytes]:
        """The copy on each working drive that has one."""
        for drive in drives:
            if not drive.fault:
                yield from SideFile.read_one(drive, name)

    @staticmethod
    def read_one(drive: SideDrive, name: str) -> list[bytes]:
        """The drive's copy, if it has one. One that cannot be read is empty."""
        path = drive.folder / name
        try:
            return [path.read_bytes()]
        except FileNotFoundError:
            return []
        except OSError as error:
            log.warning("cannot read %r: %s", str(path), error.strerror)
            return [b""]

    @property
    def unsaved(self) -> bool:
        return bool(self._drives) and self._saved != self._version()

    async def read_returned(self) -> None:
        """Returns once the copy of each working drive has been merged."""
        if any(not drive.fault for drive in self._unread):
            await self.save()

    async def save(self) -> bool:
        """Writes the file to every drive, if it has changed. Returns whether any of them has it."""
        async with self._saving:
            for drive in [drive for drive in self._unread if not drive.fault]:
                for raw in await drive.run_aside(self.read_one, drive, self._name):
                    self._merge(raw)
                self._unread.remove(drive)
            if not self.unsaved:
                return bool(self._drives)
            version, working = self._version(), (d for d in self._drives if not d.fault)
            contents = {drive: content for drive in working if (content := self._content(drive))}
            writes = {
                drive: self._writers.start(
                    drive.run_aside(replace_file, drive.folder / self._name, content)
                )
                for drive, content in contents.items()
                if drive not in self._writes or self._writes[drive].done()  # no second if one hangs
            }
            self._writes |= writes
            if writes:
                await asyncio.wait(writes.values(), timeout=_TIMEOUT_S)
            saved = any(write.done() and write.result() for write in writes.values())
            if saved or not contents:
                self._saved = version
            return saved

    async def stop(self) -> None:
        await self._tasks.cancel()
        if self._writes:
            await asyncio.wait(self._writes.values(), timeout=_TIMEOUT_S)
        await self.save()

    async def _save_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY_S)
            await self.save()


def replace_file(path: Path, content: bytes) -> bool:
    """Returns whether the new content is synced. An error is only logged."""
    new = path.with_name(f"{path.name}.new")
    try:
        with open(new, "wb", opener=_open_private) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        log.warning("cannot write %r: %s", str(path), error.strerror)
        return False
    return True


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
