"""Keeps the modes, the names of models and writers, and caches' descriptions, on every drive."""

import logging

from pydantic import BaseModel, ValidationError

from kvstore.names import Names
from kvstore_server.erasure.descriptions import Description, Descriptions
from kvstore_server.erasure.modes import Modes, ModeSetting
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.side_file import SideFile
from kvstore_server.space import PAGE

log = logging.getLogger(__name__)

FILE = "kvstore.state"
# The file may take a page for each 256 MiB of its drive. With its replacement beside it, that is a
# quarter of the room that `Drive.data_bytes` leaves to the file system.
_DRIVE_BYTES_A_PAGE = 256 << 20


class _SavedState(BaseModel):
    modes: list[ModeSetting]
    names: list[str]
    caches: list[Description] = []


def open_state_file(
    drives: list[Drive], modes: Modes, names: Names, descriptions: Descriptions
) -> SideFile:
    """Reads what the drives have into the other three, and saves their changes from now on."""

    def merge(raw: bytes) -> None:
        try:
            saved = _SavedState.model_validate_json(raw)
        except ValidationError:
            log.warning("cannot read a drive's %s; check the modes with `kvstore mode`", FILE)
            return
        modes.merge(saved.modes)
        for name in saved.names:
            names.learn(name)
        descriptions.restore(saved.caches)

    for raw in SideFile.read(drives, FILE):
        merge(raw)
    return SideFile(
        drives,
        FILE,
        lambda: (
            names.changes + descriptions.changes,
            modes.packed,
            sum(drive.transitions for drive in drives),
        ),
        lambda drive: _encode(modes, names, descriptions, drive.size // _DRIVE_BYTES_A_PAGE * PAGE),
        saved=(0, b"", 0),  # as if nothing were saved, since a drive may be new or have been away
        merge=merge,
    )


def _encode(modes: Modes, names: Names, descriptions: Descriptions, room_bytes: int) -> bytes:
    """All the modes, then the newest names that fit, and then the newest descriptions."""
    state = _SavedState(
        modes=list(modes.settings.values()), names=list(names), caches=list(descriptions)
    )
    while state.modes or state.names or state.caches:
        raw = state.model_dump_json().encode() + b"\n"
        if not (kept := state.caches or state.names) or len(raw) <= room_bytes:
            return raw
        del kept[: len(kept) // 4 + 1]
    return b""
