"""Keeps deletes and clears true for a drive that was away when they happened.

Each drive has a file that names all the drives the node has known. For each one that is missing or
failed, every run of the node keeps a *list* of what it has missed. A drive that returns drops those
blocks. If they became too many to list, it is emptied.

A list's version grows with each addition. A list that has been applied is kept for a while, empty,
so that it wins over the old copy on a drive that was itself away.

A drive that is gone for good is *forgotten*: it gets a list of a special run, with every block.

Two drives that do not name each other have never run together, so neither has noted what the other
missed. If one of them has had any delete or clear, the other is emptied when they meet.
"""

import io
import itertools
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from kvstore.arrays import Fingerprints
from kvstore.keys import DIGEST, KEY_BYTES, fingerprints
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.layout import ROSTER_ENTRY, ROSTER_LENGTH, ROSTER_LIST

_STRANGERS = bytes(16)  # in place of a drive's id: every drive that is not named
# The lists follow this entry. To 0.2.0 it is one more drive, whose keys run past the end. So that
# version reads no further, and goes by the entries, which tell it to empty each drive with a list.
_LISTS_ID, _LISTS_COUNT = b"\xff" * 16, 2**62
_FORGOTTEN = bytes(8)  # in place of a run's id
_FOLDERS = TypeAdapter(dict[str, str])
_PRINT_BYTES = 8
_APPLIED_LISTS = 32  # that are kept

ListId = tuple[bytes, bytes]  # the drive's id, and the run's


@dataclass(frozen=True)
class Missed:
    """The blocks that a drive has to drop. It is false if there are none."""

    deletes: bytes = b""  # the keys' fingerprints, which `|` sorts
    clears: tuple[bytes, ...] = ()  # each a ClearRequest; an empty one selects every block

    @classmethod
    def of_keys(cls, keys: bytes) -> Self:
        return cls(fingerprints(np.frombuffer(keys, DIGEST)).tobytes())

    @property
    def prints(self) -> Fingerprints:
        return np.frombuffer(self.deletes, np.uint64)

    @property
    def size_bytes(self) -> int:
        return len(self.deletes) + sum(map(len, self.clears))

    def __bool__(self) -> bool:
        return bool(self.deletes or self.clears)

    def __or__(self, other: "Missed") -> "Missed":
        if b"" in (clears := tuple(dict.fromkeys(self.clears + other.clears))):
            return EVERYTHING
        prints = np.sort(np.concatenate((self.prints, other.prints)))
        repeats = (prints[1:] == prints[:-1]).nonzero()[0]  # np.union1d is far slower
        return Missed(np.delete(prints, repeats).tobytes(), clears)


EVERYTHING = Missed(clears=(b"",))


@dataclass(frozen=True)
class _List:
    version: int = 0
    missed: Missed = Missed()

    @property
    def precedence(self) -> tuple[int, bool]:
        return self.version, not self.missed


class Roster:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._run = limit_bytes, secrets.token_bytes(8)
        self._versions = itertools.count(1)
        self._drives: dict[bytes, None] = {}  # their ids, with the longest absent first
        self._lists: dict[ListId, _List] = {}
        self._named_by: dict[bytes, set[bytes]] = {}  # the ids in each drive's own copies
        self._folders: dict[str, str] = {}  # where each drive was last, by its id in hex
        self._met: set[bytes] = set()  # those that have worked in this run

    def merge(self, raw: bytes, holder: bytes = b"") -> None:
        """Adds what one copy on the drive `holder` says, if it is intact."""
        entries, lists = _decode(raw)
        self._folders = _decode_folders(raw) | self._folders
        for drive_id, missed in entries.items():
            self._drives.setdefault(drive_id)
            self._named_by.setdefault(holder, set()).add(drive_id)
            if lists is None:
                self._add(drive_id, missed)
        for list_id, theirs in (lists or {}).items():
            is_a_drives = list_id[0] in entries and list_id[0] != _STRANGERS
            if is_a_drives and theirs.precedence > self._list(list_id).precedence:
                self._lists[list_id] = theirs

    def merge_late(self, raw: bytes, holder: bytes) -> None:
        """For a drive that had failed at the start. Nothing was listed for those that it names."""
        known = set(self._drives)
        self.merge(raw, holder)
        self._drives.setdefault(holder)
        if _STRANGERS in known:
            for drive_id in self._drives.keys() - known:
                self._add(drive_id, EVERYTHING)

    def owed(self, drive_id: bytes) -> Missed:
        """What a returning drive must drop."""
        if drive_id in self._met:
            if drive_id not in self._drives:  # there was no room to name it
                return EVERYTHING
        elif known := self._named_by.get(drive_id):  # a new drive has no roster
            for other, named in self._named_by.items():
                if _STRANGERS in named and drive_id not in named and other not in known:
                    return EVERYTHING
        owed = Missed()
        for each in self._lists_for(drive_id).values():
            owed |= each.missed
        return owed

    def list_ids(self, *, applied_too: bool = False) -> set[ListId]:
        return {at for at, each in self._lists.items() if each.missed or applied_too}

    def note_stale(self, drive_id: bytes) -> None:
        """The drive has missed erasures that no copy lists. Its own lists may be cut short too."""
        for behind in {drive_id, *(list_id[0] for list_id in self.list_ids())}:
            self._drives.setdefault(behind)
            self._add(behind, EVERYTHING)

    def names(self) -> dict[bytes, str]:
        """By each drive's id: its last folder, or if that is not known, the id in hex."""
        drives = self._drives.keys() - {_STRANGERS}
        return {each: self._folders.get(each.hex(), each.hex()) for each in drives}

    def forget(self, drive_id: bytes) -> None:
        self._add(drive_id, EVERYTHING)
        list_id = drive_id, _FORGOTTEN
        self._lists[list_id] = _List(self._list(list_id).version + 1, EVERYTHING)

    def is_forgotten(self, drive_id: bytes) -> bool:
        return bool(self._list((drive_id, _FORGOTTEN)).missed)

    def caught_up(self, drive_id: bytes, folder: str = "") -> None:
        """The drive has dropped what it missed."""
        if folder:
            self._folders[drive_id.hex()] = folder
        self._drives.pop(drive_id, None)
        self._drives[drive_id] = None
        self._met.add(drive_id)
        for list_id, each in self._lists_for(drive_id).items():
            del self._lists[list_id]  # so that it comes last
            self._lists[list_id] = _List(each.version)

    def note(self, missed: Missed, present: Iterable[bytes]) -> bool:
        """Lists this for each known drive that is not present.

        Returns whether the roster changed, and so has to be saved.
        """
        before = len(self._drives), dict(self._lists)
        if missed:
            self._drives.setdefault(_STRANGERS)
        for drive_id in self._drives.keys() - set(present):
            self._add(drive_id, missed)
        return (len(self._drives), self._lists) != before

    def encode(self) -> bytes:
        """The bytes to save. To fit, the longest lists become "everything"; then old drives go."""
        lists = self._lists
        applied = [list_id for list_id, each in lists.items() if not each.missed]
        while len(applied) > _APPLIED_LISTS:
            del lists[applied.pop(0)]
        while len(raw := self._encode()) > self._limit_bytes:
            if sizes := {at: size for at in lists if (size := lists[at].missed.size_bytes)}:
                self._add(max(sizes, key=sizes.__getitem__)[0], EVERYTHING)
            elif applied:
                del lists[applied.pop(0)]
            else:
                del self._drives[oldest := next(iter(self._drives))]
                for list_id in self._lists_for(oldest):
                    del lists[list_id]
            applied = [list_id for list_id in applied if not self._list(list_id).missed]
        known = {drive_id.hex() for drive_id in self._drives}
        folders = json.dumps({each: at for each, at in self._folders.items() if each in known})
        with_folders = raw + _framed(folders.encode())
        return with_folders if len(with_folders) <= self._limit_bytes else raw

    def _list(self, list_id: ListId) -> _List:
        return self._lists.get(list_id, _List())

    def _lists_for(self, drive_id: bytes) -> dict[ListId, _List]:
        """Those that it has yet to apply."""
        return {at: each for at, each in self._lists.items() if at[0] == drive_id and each.missed}

    def _add(self, drive_id: bytes, missed: Missed) -> None:
        """Only this run's list grows: an earlier one may have been applied, unknown to this run."""
        if not missed or drive_id == _STRANGERS:
            return
        ours, pending = self._list((drive_id, self._run)), self._lists_for(drive_id)
        if any(b"" in each.clears for each in (missed, *(old.missed for old in pending.values()))):
            missed = EVERYTHING
            for list_id in pending.keys() - {(drive_id, self._run), (drive_id, _FORGOTTEN)}:
                del self._lists[list_id]
        if ours.missed != EVERYTHING:
            self._lists[drive_id, self._run] = _List(next(self._versions), ours.missed | missed)

    def _encode(self) -> bytes:
        behind = {_STRANGERS, *(at[0] for at, each in self._lists.items() if each.missed)}
        parts = [ROSTER_ENTRY.pack(drive_id, -(drive_id in behind)) for drive_id in self._drives]
        if self._lists:
            parts.append(ROSTER_ENTRY.pack(_LISTS_ID, _LISTS_COUNT))
        for list_id, each in self._lists.items():
            prints, clears = each.missed.prints, each.missed.clears
            parts += (
                ROSTER_LIST.pack(*list_id, each.version, len(prints), len(clears)),
                prints.tobytes(),
            )
            parts += (ROSTER_LENGTH.pack(len(clear)) + clear for clear in clears)
        return _framed(b"".join(parts))


def _framed(body: bytes) -> bytes:
    return layout.with_check(ROSTER_LENGTH.pack(len(body)) + body)


def _unframed(raw: bytes) -> tuple[bytes, bytes]:
    """The body, and what follows its check. Both are empty if it is damaged."""
    length = ROSTER_LENGTH.size + int.from_bytes(raw[: ROSTER_LENGTH.size], "little")
    if not (whole := layout.verified(raw, length)):
        return b"", b""
    return whole[ROSTER_LENGTH.size :], raw[length + layout.CHECK_BYTES :]


def _decode_folders(raw: bytes) -> dict[str, str]:
    _, rest = _unframed(raw)
    try:
        return _FOLDERS.validate_json(_unframed(rest)[0])
    except ValidationError:  # 0.2.0 wrote none
        return {}


def _decode(raw: bytes) -> tuple[dict[bytes, Missed], dict[ListId, _List] | None]:
    """The entries, and the lists. Where there are none, the entries say what each drive missed."""
    (body, _), start = _unframed(raw), 0
    entries: dict[bytes, Missed] = {}
    while start + ROSTER_ENTRY.size <= len(body):
        drive_id, count = ROSTER_ENTRY.unpack_from(body, start)
        keys_at = start + ROSTER_ENTRY.size
        start = keys_at + max(count, 0) * KEY_BYTES
        if (drive_id, count) == (_LISTS_ID, _LISTS_COUNT):
            return entries, _decode_lists(body[keys_at:])
        if drive_id != _LISTS_ID:
            listed = count >= 0 and start <= len(body)
            entries[drive_id] = Missed.of_keys(body[keys_at:start]) if listed else EVERYTHING
    return entries, None


def _decode_lists(raw: bytes) -> dict[ListId, _List] | None:
    """None if they are malformed."""
    stream, lists = io.BytesIO(raw), {}

    def take(count: int) -> bytes:
        if count > len(raw) - stream.tell():
            raise EOFError
        return stream.read(count)

    try:
        while stream.tell() < len(raw):
            drive_id, run, version, deletes, count = ROSTER_LIST.unpack(take(ROSTER_LIST.size))
            prints = take(deletes * _PRINT_BYTES)
            clears = [take(*ROSTER_LENGTH.unpack(take(ROSTER_LENGTH.size))) for _ in range(count)]
            for clear in clears:
                pb.ClearRequest.FromString(clear)
            lists[drive_id, run] = _List(version, Missed(prints, tuple(clears)))
    except (EOFError, DecodeError):
        return None
    return lists
