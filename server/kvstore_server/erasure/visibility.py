"""Which blocks a call may see, and which may enter: modes, clears, expiry and recent deletes."""

from dataclasses import dataclass, field
from time import monotonic, time

import numpy as np

from kvstore.arrays import Array, among
from kvstore.keys import Keys, fingerprints
from kvstore.protocol import COPY_S
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.modes import Modes
from kvstore_server.index import Index

# The copy's own time, and that of a delete that reaches the copy's source last.
TOMBSTONE_S = 3 * COPY_S
_TOMBSTONES = 1 << 18
_ANY = 0  # stands for several keys that share an entry


class Tombstones:
    """Recent deletes, so that a copy that was on its way from another node cannot undo one.

    Its size is fixed. When crowded it also covers keys that were not deleted, and never fewer.
    """

    def __init__(self) -> None:
        self._prints = np.zeros(_TOMBSTONES, np.uint64)
        self._ends = np.zeros(_TOMBSTONES, np.float64)

    def add(self, digests: Array, now: float) -> None:
        prints, entries = _entries(digests)
        taken = (self._ends[entries] > now) & (self._prints[entries] != prints)
        self._prints[entries] = prints
        self._prints[entries[taken | (self._prints[entries] != prints)]] = _ANY
        self._ends[entries] = now + TOMBSTONE_S

    def cover(self, digests: Array, now: float) -> Array:
        prints, entries = _entries(digests)
        found = self._prints[entries]
        covered: Array = (self._ends[entries] > now) & ((found == prints) | (found == _ANY))
        return covered


def _entries(digests: Array) -> tuple[Array, Array]:
    prints = fingerprints(digests)
    return prints, (prints % np.uint64(_TOMBSTONES)).astype(np.intp)


@dataclass(slots=True)
class Sender:
    """Where a put's blocks come from."""

    writer: int = 0
    began: float = field(default_factory=monotonic)
    origins: Array | None = None  # a copy's: the ORIGIN of each block


class Visibility:
    def __init__(self, index: Index, modes: Modes, eraser: Eraser) -> None:
        self.tombstones = Tombstones()
        self._index, self._modes, self._eraser = index, modes, eraser

    def find(self, digests: Array) -> Array:
        """Each key's slot, or 0 if it is to be a miss."""
        slots = self._index.find(digests)
        return self._visible(slots) if self._active() else slots

    def find_held(self, digests: Array) -> Array:
        """Also finds hidden blocks, whose keys cannot be added again."""
        return self._unexpired(self._index.find(digests))

    def find_one(self, key: bytes) -> int:
        slot = self._index.find_one(key)
        return self._visible(np.array([slot])).item() if slot and self._active() else slot

    def stamps(self, sender: Sender, rows: Array | slice) -> tuple[Array | int, Array | int]:
        """The writers and birth times of these blocks of a put."""
        now = int(time())
        if sender.origins is None:
            return sender.writer, now
        writers, born = sender.origins["writer"][rows], sender.origins["born"][rows]
        return writers, np.where(born > 0, np.minimum(born, now), now)

    def barred(self, keys: Keys, checksums: Array, sender: Sender) -> Array | None:
        """A mask of the blocks that may not enter, or None if all may."""
        origins, eraser = sender.origins, self._eraser
        closed = self._modes.unwritable if origins is None else self._modes.unreadable
        if origins is None and not len(closed) and not self.overtaken(sender):
            return None
        models, salts = keys.lineage["model"], keys.lineage["salt"]
        writers, born = self.stamps(sender, slice(None))
        barred = among(models, closed)
        for selection in eraser.since(_began(sender)):
            barred |= selection.covers(models, salts, np.broadcast_to(writers, len(keys)))
        if origins is not None:
            barred |= self.tombstones.cover(keys.digests, monotonic())
            # The origin of another write of the key would hide this one from its writer's clear.
            barred |= (origins["born"] > 0) & (origins["checksum"] != checksums)
            if eraser.max_age_s:
                barred |= born <= eraser.expired_until()
        return barred

    def overtaken(self, sender: Sender) -> bool:
        """Whether there has been a clear since this put began."""
        return bool(self._eraser.since(_began(sender)))

    def _active(self) -> bool:
        return bool(self._eraser.max_age_s or self._eraser.running or len(self._modes.unreadable))

    def _unexpired(self, slots: Array) -> Array:
        index, eraser = self._index, self._eraser
        if eraser.max_age_s and np.count_nonzero(
            old := index.born.take(slots) <= eraser.expired_until()
        ):
            eraser.expire(np.unique(slots[old]))  # now, so that a new put is accepted
            slots[old] = 0
        return slots

    def _visible(self, slots: Array) -> Array:
        index, eraser = self._index, self._eraser
        slots = self._unexpired(slots)
        if len(self._modes.unreadable):
            slots[among(index.models(slots), self._modes.unreadable)] = 0
        for clear in eraser.running:
            slots[clear.selection.covers_slots(index, slots)] = 0
        return slots


def _began(sender: Sender) -> float:
    """A copy was read earlier, from a node that a clear may have reached later than this one."""
    return sender.began - (0 if sender.origins is None else TOMBSTONE_S)
