"""Keeps the modes, and the names of models and writers, on every drive for the next start."""

import asyncio
import logging
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kvstore.names import Names
from kvstore_server.erasure.modes import Modes, ModeSetting
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import sync_folder
from kvstore_server.space import PAGE
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

FILE = "kvstore.state"
# The file may take a page for each 256 MiB of its drive. With its replacement beside it, that is a
# quarter of the room that `Drive.data_bytes` leaves to the file system.
_DRIVE_BYTES_A_PAGE = 256 << 20
_SAVE_EVERY_S = 1.0
_TIMEOUT_S = 5.0


class _SavedState(BaseModel):
    modes: list[ModeSetting]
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
        self._saved = 0, b""  # as if nothing were saved, since a drive may be new or have been away
        self._tasks = Tasks()
        if drives:
            self._tasks.start(self._save_regularly())

    async def save(self) -> bool:
        """Writes the file to every drive. Returns whether any of them took it."""
        async with self._saving:
            self._saved = self._version()
            writes = {
                drive: asyncio.create_task(asyncio.to_thread(_write, _path(drive), text))
                for drive in self._healthy()
                if drive not in self._writes or self._writes[drive].done()  # no second if one hangs
                if (text := self._text(drive.size // _DRIVE_BYTES_A_PAGE * PAGE))
            }
            self._writes |= writes
            if writes:
                await asyncio.wait(writes.values(), timeout=_TIMEOUT_S)
            return any(write.done() and write.result() for write in writes.values())

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self._save_if_changed()

    async def _save_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY_S)
            await self._save_if_changed()

    async def _save_if_changed(self) -> None:
        if self._saved != self._version():
            await self.save()

    def _version(self) -> tuple[int, bytes]:
        return self._names.changes, self._modes.packed

    def _text(self, room_bytes: int) -> str:
        """All the modes, and the newest names that fit."""
        modes, names = list(self._modes.settings.values()), list(self._names)
        while modes or names:
            text = _SavedState(modes=modes, names=names).model_dump_json()
            if not names or len(text.encode()) < room_bytes:
                return text
            del names[: len(names) // 4 + 1]
        return ""

    def _healthy(self) -> list[Drive]:
        return [drive for drive in self._drives if not drive.fault]


def _path(drive: Drive) -> Path:
    return drive.files.folder / FILE


def _read(path: Path) -> _SavedState | None:
    try:
        return _SavedState.model_validate_json(path.read_bytes())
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
