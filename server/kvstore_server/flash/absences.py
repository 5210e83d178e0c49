"""Notes on the host which drives have missed an erasure.

The roster says what such a drive must drop, but it lies on the other drives. If the drive returns
without any of those, only this note shows that it is stale. It is an empty file, whose name is the
id of one of the roster's lists. So a node that never misses a drive writes none.

While every drive has failed, none can take the roster. Then the host has a copy of it for each.
"""

import contextlib
import logging
import os
from pathlib import Path

from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.roster import ListId
from kvstore_server.flash.side_file import replace_file
from kvstore_server.host.folders import make_folder, sync_folder

log = logging.getLogger(__name__)


class Absences:
    """Its methods block. An error is only logged: the host may have no folder to write to."""

    def __init__(self) -> None:
        self._folder = _state_folder() / "kvstore.absences"
        self._tried: set[ListId] = set()

    def has_news(self, lists: set[ListId]) -> bool:
        return not lists <= self._tried

    def note(self, lists: set[ListId]) -> None:
        new, self._tried = lists - self._tried, lists
        try:
            make_folder(self._folder)
            for list_id in new:
                (self._folder / _name(list_id)).touch(0o600)
            sync_folder(self._folder)
        except OSError as error:
            log.warning(
                "cannot note in %r that a drive has missed an erasure (%s). Start that drive only "
                "beside one that works now, or set XDG_STATE_HOME to a folder that lasts",
                *(str(self._folder), error.strerror),
            )

    def write_roster(self, files: Files, roster: bytes) -> None:
        with contextlib.suppress(OSError):  # the write then fails, and says why
            make_folder(self._folder)
        replace_file(self._roster_path(files.id), files.coding.encode_roster(roster))

    def read_roster(self, files: Files) -> bytes:
        """Empty if there is none."""
        try:
            return files.coding.decode_roster(self._roster_path(files.id).read_bytes())
        except OSError:
            return b""

    def all_among(self, drive_id: bytes, lists: set[ListId]) -> bool:
        """Whether these include each list that has been noted for the drive."""
        notes = set(self._notes(drive_id)) - {self._roster_path(drive_id)}
        return {path.name for path in notes} <= set(map(_name, lists))

    def forget(self, drive_id: bytes) -> None:
        """Call once the drive has dropped what it missed."""
        self._tried = {list_id for list_id in self._tried if list_id[0] != drive_id}
        try:
            for path in self._notes(drive_id):
                path.unlink()
                sync_folder(self._folder)
        except OSError as error:
            log.warning("cannot remove a note in %r: %s", str(self._folder), error.strerror)

    def _roster_path(self, drive_id: bytes) -> Path:
        return self._folder / f"{drive_id.hex()}.roster"

    def _notes(self, drive_id: bytes) -> list[Path]:
        try:
            return [path for path in self._folder.iterdir() if path.stem == drive_id.hex()]
        except OSError:  # most hosts have no such folder
            return []


def _name(list_id: ListId) -> str:
    return ".".join(part.hex() for part in list_id)


def _state_folder() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.partition(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
