"""How the keeps lie on each drive, as `kvstore.keeps`.

A later copy replaces an earlier one, unless that is on a drive of another shard. So the copies that
count have all the keeps between them, however the drives are grouped now.
"""

import logging
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from kvstore.keys import KEY_BYTES
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.format.envelope import Envelope
from kvstore_server.flash.side_file import SideDrive, SideFile
from kvstore_server.siblings import Siblings
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

FILE = "kvstore.keeps"
# With this few keys, the file and its replacement fit in the room that a drive leaves free.
DRIVE_BYTES_A_KEY = 1 << 20


class SavedKeep(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    name: str
    version: int
    model: str
    tokens: int
    blocks: int
    until: float  # in seconds since 1970
    keys: bytes

    @field_validator("keys")
    @classmethod
    def _whole_keys(cls, keys: bytes) -> bytes:
        if len(keys) % KEY_BYTES:
            raise ValueError("a key is cut short")
        return keys


class _Saved(BaseModel):
    changed_ns: int
    keeps: list[SavedKeep]
    other_drives: list[str] = []  # as in `Siblings.drives`


def has_outdated_copy(drives: list[Drive], key: bytes | None) -> bool:
    copies = _read(drives, Envelope(key, b"keeps"))
    return len(_current(copies)) < len(copies)


class KeepFile:
    def __init__(
        self,
        drives: list[Drive],
        siblings: Siblings,
        key: bytes | None,
        keeps: Callable[[], list[SavedKeep]],
        found_late: Callable[[list[SavedKeep]], None],
        wall_clock: Clock,
    ) -> None:
        """Reads the drives into `found`. From then on it saves what `keeps` gives.

        If no working drive has a copy, `found_late` is given the first that a failed one brings.
        """
        self._envelope, self._keeps, self._wall_clock = Envelope(key, b"keeps"), keeps, wall_clock
        self._other_drives = sorted(siblings.drives)
        copies = {copy.changed_ns: copy for copy in _current(_read(drives, self._envelope))}
        self.found = [keep for copy in copies.values() for keep in copy.keeps]
        self._changed_ns = max(copies, default=0)
        self._found_late, self._has_read = found_late, bool(self._changed_ns)
        self._encoded = b""  # it is slow to make, and each drive asks for it
        # A node that has never had a keep has no file. Any other saves it at once, and whenever a
        # drive returns, since that drive may be new or have been away.
        self._file = SideFile(
            drives,
            FILE,
            lambda: self._changed_ns and (self._changed_ns, sum(d.transitions for d in drives)),
            self._encode,
            saved=0,
            merge=self._merge,
        )

    def note_change(self) -> None:
        self._changed_ns = max(self._changed_ns + 1, int(self._wall_clock() * 1e9))
        self._encoded = b""

    @property
    def unsaved(self) -> bool:
        return self._file.unsaved

    async def save(self) -> bool:
        return await self._file.save()

    async def read_returned(self) -> None:
        await self._file.read_returned()

    async def stop(self) -> None:
        await self._file.stop()

    def _merge(self, raw: bytes) -> None:
        if not self._has_read and (saved := _decode(raw, self._envelope)):
            self._has_read, self._changed_ns = True, max(self._changed_ns, saved.changed_ns)
            self._found_late(saved.keeps)

    def _encode(self, _: SideDrive) -> bytes:
        if not self._encoded:
            keeps = self._keeps()  # first, since it may note a change
            saved = _Saved(
                changed_ns=self._changed_ns, keeps=keeps, other_drives=self._other_drives
            )
            self._encoded = self._envelope.seal(saved.model_dump_json().encode())
        return self._encoded


def _read(drives: list[Drive], envelope: Envelope) -> dict[Drive, _Saved]:
    raws = ((drive, raw) for drive in drives for raw in SideFile.read([drive], FILE))
    return {drive: copy for drive, raw in raws if (copy := _decode(raw, envelope))}


def _current(copies: dict[Drive, _Saved]) -> list[_Saved]:
    def is_replaced(drive: Drive) -> bool:
        later = (each for each in copies.values() if each.changed_ns > copies[drive].changed_ns)
        names = {drive.files.id.hex(), str(drive.folder)}
        return any(names.isdisjoint(each.other_drives) for each in later)

    return [copy for drive, copy in copies.items() if not is_replaced(drive)]


def _decode(raw: bytes, envelope: Envelope) -> _Saved | None:
    try:
        return _Saved.model_validate_json(envelope.open(raw))
    except (InvalidTag, ValidationError):
        log.warning("a drive's %s is damaged; check with `kvstore warm --list`", FILE)
        return None
