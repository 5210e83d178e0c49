"""Which blocks a call may see, and which may enter: modes, clears, expiry and recent deletes."""

from dataclasses import dataclass, field
from time import monotonic, time

import numpy as np

from kvstore.arrays import Array, among
from kvstore.keys import Keys
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.tombstones import LIFE_S, Tombstones
from kvstore_server.index import Index


@dataclass(slots=True)
class Sender:
    """Where a put's blocks come from."""

    writer: int = 0
    began: float = field(default_factory=monotonic)
    origins: Array | None = None  # a copy's: the ORIGIN of each block


class Screen:
    def __init__(self, index: Index, modes: Modes, eraser: Eraser) -> None:
        self.tombstones = Tombstones()
        self._index, self._modes, self._eraser = index, modes, eraser

    def find(self, digests: Array) -> Array:
        """Each key's slot, or 0 if it is to be a miss."""
        slots = self._index.find(digests)
        return self._screened(slots) if self._active() else slots

    def find_held(self, digests: Array) -> Array:
        """Also finds hidden blocks, whose keys cannot be added again."""
        return self._unexpired(self._index.find(digests))

    def find_one(self, key: bytes) -> int:
        slot = self._index.find_one(key)
        return self._screened(np.array([slot])).item() if slot and self._active() else slot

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

    def _screened(self, slots: Array) -> Array:
        index, eraser = self._index, self._eraser
        slots = self._unexpired(slots)
        if len(self._modes.unreadable):
            slots[among(index.models(slots), self._modes.unreadable)] = 0
        for clear in eraser.running:
            slots[clear.selection.covers_slots(index, slots)] = 0
        return slots


def _began(sender: Sender) -> float:
    """A copy was read earlier, from a node that a clear may have reached later than this one."""
    return sender.began - (0 if sender.origins is None else LIFE_S)
