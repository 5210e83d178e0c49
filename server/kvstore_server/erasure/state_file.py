"""Keeps the modes and the names on every drive, so that they outlive a restart."""

import asyncio
import logging
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kvstore.names import Names
from kvstore_server.erasure.modes import Modes, Setting
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import sync_folder
from kvstore_server.space import PAGE
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

FILE = "kvstore.state"
# The file and its replacement take a quarter of what a drive's size leaves to the file system.
_DRIVE_BYTES_A_PAGE = 256 << 20
_SAVE_EVERY_S = 1.0
_PATIENCE_S = 5.0


class _Content(BaseModel):
    modes: list[Setting]
    names: list[str]


class StateFile:
    def __init__(self, drives: list[Drive], modes: Modes, names: Names) -> None:
        self._drives, self._modes, self._names = drives, modes, names
        self._writes: dict[Drive, asyncio.Task[bool]] = {}
        self._saving = asyncio.Lock()
        for drive in self._healthy():
            if content := _read(_path(drive)):
                modes.merge(content.modes)
                for name in content.names:
                    names.learn(name)
        self._saved = 0, b""  # so a drive that is new, or was away, gets its copy
        self._tasks = Tasks()
        if drives:
            self._tasks.start(self._save_regularly())

    async def save(self) -> bool:
        """Whether some drive has all that is known now."""
        async with self._saving:
            self._saved = self._version()
            writes = {
                drive: asyncio.create_task(asyncio.to_thread(_write, _path(drive), text))
                for drive in self._healthy()
                if drive not in self._writes or self._writes[drive].done()  # or it hangs
                if (text := self._text(drive.size // _DRIVE_BYTES_A_PAGE * PAGE))
            }
            self._writes |= writes
            if writes:
                await asyncio.wait(writes.values(), timeout=_PATIENCE_S)
            return any(write.done() and write.result() for write in writes.values())

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self._save_news()

    async def _save_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY_S)
            await self._save_news()

    async def _save_news(self) -> None:
        if self._saved != self._version():
            await self.save()

    def _version(self) -> tuple[int, bytes]:
        return self._names.changes, self._modes.packed

    def _text(self, room_bytes: int) -> str:
        """All the modes, and the newest names that fit."""
        modes, names = list(self._modes.settings.values()), list(self._names)
        while modes or names:
            text = _Content(modes=modes, names=names).model_dump_json()
            if not names or len(text.encode()) < room_bytes:
                return text
            del names[: len(names) // 4 + 1]
        return ""

    def _healthy(self) -> list[Drive]:
        return [drive for drive in self._drives if not drive.fault]


def _path(drive: Drive) -> Path:
    return drive.files.folder / FILE


def _read(path: Path) -> _Content | None:
    try:
        return _Content.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        log.warning("cannot read %r; check the modes with `kvstore mode`", str(path))
        return None


def _write(path: Path, text: str) -> bool:
    new = path.with_name(f"{path.name}.new")
    try:
        with open(new, "w", encoding="utf-8", opener=_open_private) as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        new.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        log.warning("cannot keep modes and names in %r: %s", str(path), error.strerror)
        return False
    return True


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
