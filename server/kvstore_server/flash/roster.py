"""Keeps a delete true for a drive that was away when it happened.

Each drive has a file that lists all the drives the node has known, and for each one that is
missing or failed, the keys deleted since. A drive that returns drops those keys. If they became
too many to list, it is emptied.
"""

import contextlib
import json
import os
from collections.abc import Iterable

import aiofiles
import aiofiles.os
import numpy as np

from kvstore.arrays import Array
from kvstore.keys import DIGEST, first_of_each
from kvstore_server.flash import format as disk
from kvstore_server.flash.files import Files

_fsync = aiofiles.os.wrap(os.fsync)


class Roster:
    def __init__(self, limit_bytes: int) -> None:
        """`limit_bytes` is for the file and the copy that replaces it, together."""
        self._limit_bytes = limit_bytes // 2
        self._missed: dict[bytes, bytes | None] = {}  # by drive id; None is "too many"
        self._saved: dict[bytes, bytes] = {}

    async def load(self, files: Files) -> None:
        self._missed.setdefault(files.id, b"")
        with contextlib.suppress(FileNotFoundError):
            async with aiofiles.open(files.folder / disk.ROSTER_FILE, "rb") as file:
                self._saved[files.id] = raw = await file.read()
            for name, keys in json.loads(disk.unsealed(raw) or b"{}").items():
                self._add(bytes.fromhex(name), None if keys is None else bytes.fromhex(keys))

    def missed(self, drive_id: bytes) -> Array | None:
        """The keys that a returning drive must drop, or None for all that it has."""
        keys = self._missed[drive_id]
        return None if keys is None else np.frombuffer(keys, DIGEST)

    def caught_up(self, drive_id: bytes) -> None:
        self._missed[drive_id] = b""

    def note(self, keys: bytes | None, present: Iterable[bytes]) -> None:
        """Notes deletes, or too many of them, against all drives but those that have them."""
        if keys == b"":
            return
        for drive_id in self._missed.keys() - set(present):
            self._add(drive_id, keys)
        while len(self._encode()) > self._limit_bytes and any(self._missed.values()):
            self._missed[max(self._missed, key=lambda id_: len(self._missed[id_] or b""))] = None

    async def save(self, files: Files) -> None:
        content = self._encode()
        if self._saved.get(files.id) == content:
            return
        path = files.folder / disk.ROSTER_FILE
        draft = path.with_name(path.name + ".new")
        async with aiofiles.open(draft, "wb", opener=_private) as file:
            await file.write(content)
            await file.flush()
            await _fsync(file.fileno())
        await aiofiles.os.replace(draft, path)
        await _fsync(files.folder_fd)
        self._saved[files.id] = content

    def _add(self, drive_id: bytes, keys: bytes | None) -> None:
        known = self._missed.setdefault(drive_id, b"")
        if known is None or keys is None:
            self._missed[drive_id] = None
        else:
            digests = np.frombuffer(known + keys, DIGEST)
            self._missed[drive_id] = digests[first_of_each(digests)].tobytes()

    def _encode(self) -> bytes:
        listing = {
            id_.hex(): keys if keys is None else keys.hex() for id_, keys in self._missed.items()
        }
        return disk.sealed(json.dumps(listing, sort_keys=True).encode())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
