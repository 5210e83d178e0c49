"""Keeps a delete true for a drive that was away when it happened.

Each drive has a file that lists all the drives the node has known, and for each one that is
missing or failed, the keys deleted since. A drive that returns drops those keys. If they became
too many to list, it is emptied.

Two drives that do not list each other have never run together, so neither has noted what the other
missed. If one of them has had any delete, the other is emptied when they meet.
"""

from collections.abc import Iterable

import numpy as np

from kvstore.arrays import Digests
from kvstore.keys import DIGEST, KEY_BYTES, first_of_each
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.layout import ROSTER_ENTRY, ROSTER_LENGTH

_STRANGERS = bytes(16)  # in place of a drive's id: every drive that is not listed


class Roster:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._missed: dict[bytes, bytes | None] = {}  # by drive id; None is "too many"
        self._listed_by: dict[bytes, set[bytes]] = {}  # the ids in each drive's own copies

    def merge(self, raw: bytes, holder: bytes = b"") -> None:
        """Adds what one copy on the drive `holder` says, if it is intact."""
        length = ROSTER_LENGTH.size + int.from_bytes(raw[: ROSTER_LENGTH.size], "little")
        body, start = layout.verified(raw, length) or b"", ROSTER_LENGTH.size
        while start + ROSTER_ENTRY.size <= len(body):
            drive_id, count = ROSTER_ENTRY.unpack_from(body, start)
            keys_at = start + ROSTER_ENTRY.size
            start = keys_at + max(count, 0) * KEY_BYTES
            listed = count >= 0 and start <= len(body)
            self._add(drive_id, body[keys_at:start] if listed else None)
            self._listed_by.setdefault(holder, set()).add(drive_id)

    def merge_late(self, raw: bytes, holder: bytes) -> None:
        """For a drive that had failed at the start. No deletes were listed for those it names."""
        known = set(self._missed)
        self.merge(raw, holder)
        if _STRANGERS in known:
            self._missed |= dict.fromkeys(self._missed.keys() - known)

    def missed(self, drive_id: bytes) -> Digests | None:
        """The keys that a returning drive must drop, or None for all that it has."""
        if known := self._listed_by.get(drive_id):  # a new drive has no roster
            for other, listed in self._listed_by.items():
                if _STRANGERS in listed and drive_id not in listed and other not in known:
                    return None
        keys = self._missed.get(drive_id, b"")
        return None if keys is None else np.frombuffer(keys, DIGEST)

    def caught_up(self, drive_id: bytes) -> None:
        """The drive has dropped the keys that it missed."""
        # Move it to the end, since `encode` forgets drives from the front.
        self._missed.pop(drive_id, None)
        self._missed[drive_id] = b""

    def note(self, keys: bytes | None, present: Iterable[bytes]) -> bool:
        """Lists deleted keys for each known drive that is not present. None means "too many".

        Returns whether the roster changed, and so has to be saved.
        """
        before = dict(self._missed)
        if keys != b"":
            self._missed[_STRANGERS] = None
        for drive_id in self._missed.keys() - set(present):
            self._add(drive_id, keys)
        return self._missed != before

    def encode(self) -> bytes:
        """The bytes to save. To fit, the longest lists become "too many"; then old drives go."""
        missed = self._missed
        while len(raw := self._encode()) > self._limit_bytes:
            if any(missed.values()):
                missed[max(missed, key=lambda drive_id: len(missed[drive_id] or b""))] = None
            else:
                del missed[next(iter(missed))]
        return raw

    def _add(self, drive_id: bytes, keys: bytes | None) -> None:
        known = self._missed.setdefault(drive_id, b"")
        if known is None or keys is None:
            self._missed[drive_id] = None
        elif keys:
            digests = np.frombuffer(known + keys, DIGEST)
            self._missed[drive_id] = digests[first_of_each(digests)].tobytes()

    def _encode(self) -> bytes:
        body = b"".join(
            ROSTER_ENTRY.pack(drive_id, -1 if keys is None else len(keys) // KEY_BYTES)
            + (keys or b"")
            for drive_id, keys in self._missed.items()
        )
        return layout.with_check(ROSTER_LENGTH.pack(len(body)) + body)
