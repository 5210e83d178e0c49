"""Which blocks a call may see, and which a put may add.

A block in the index is hidden if its model is off, if it has expired, or if a clear is under way
and has yet to reach it. A new block is barred if its model's mode forbids it, or if it set out
before a clear or delete that was meant for it.
"""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np

from kvstore.arrays import Checksums, Digests, Fingerprints, Mask, Origins, Positions, among
from kvstore.keys import Keys, fingerprints
from kvstore.names import UNKNOWN
from kvstore.protocol import COPY_S
from kvstore_server.blocks.states import BlockStates
from kvstore_server.erasure.modes import Modes
from kvstore_server.index import Births, Index, Rows, Slots, Tags
from kvstore_server.waiting import Clock

# For this long after a delete or a clear, a copy from another node may predate it. That covers the
# copy's own journey, and the time until the delete reaches the node that the copy was read from.
TOMBSTONE_S = 3 * COPY_S
_TOMBSTONES = 1 << 18
_ANY = 0  # in place of a fingerprint, where several keys share an entry
_MAX_CLEARS = 4096  # that puts are checked against


@dataclass(frozen=True, eq=False)
class Selection:
    """The blocks that a clear is for. Each array has sorted tags, and an empty one allows any."""

    models: Tags
    salts: Tags
    writers: Tags

    @classmethod
    def of(cls, models: list[int], salts: list[int], writers: list[int]) -> Self:
        # A block whose source the index had no number for might be from any model or writer.
        models, writers = ([*tags, UNKNOWN] if tags else [] for tags in (models, writers))
        return cls(*(np.unique(np.array(tags, np.uint32)) for tags in (models, salts, writers)))

    def covers(self, models: Tags, salts: Tags, writers: Tags) -> Mask:
        covered = np.ones(len(models), bool)
        for tags, wanted in (models, self.models), (salts, self.salts), (writers, self.writers):
            if len(wanted):
                covered &= among(tags, wanted)
        return covered

    def covers_slots(self, index: Index, slots: Rows) -> Mask:
        return self.covers(index.models(slots), index.salt[slots], index.writers(slots))


@dataclass(slots=True)
class Provenance:
    """Where a put's blocks come from."""

    writer: int
    began: float  # when the put, or the offer before it, reached this node
    origins: Origins | None  # set if they are copies from another node


class Tombstones:
    """Recent deletes, so that a copy that was on its way from another node cannot undo one.

    The table has a fixed size. When crowded it also covers keys that were not deleted, which only
    delays a copy. It never misses a key that was.
    """

    def __init__(self) -> None:
        self._prints = np.zeros(_TOMBSTONES, np.uint64)
        self._ends = np.zeros(_TOMBSTONES, np.float64)

    def add(self, digests: Digests, now: float) -> None:
        prints, entries = _entries(digests)
        taken = (self._ends[entries] > now) & (self._prints[entries] != prints)
        self._prints[entries] = prints
        overwritten = self._prints[entries] != prints  # by a later key of this batch
        self._prints[entries[taken | overwritten]] = _ANY
        self._ends[entries] = now + TOMBSTONE_S

    def cover(self, digests: Digests, now: float) -> Mask:
        prints, entries = _entries(digests)
        found = self._prints[entries]
        covered: Mask = (self._ends[entries] > now) & ((found == prints) | (found == _ANY))
        return covered


def _entries(digests: Digests) -> tuple[Fingerprints, Positions]:
    prints = fingerprints(digests)
    return prints, (prints % np.uint64(_TOMBSTONES)).astype(np.intp)


class Visibility:
    def __init__(
        self, states: BlockStates, modes: Modes, max_age_s: float, clock: Clock, wall_clock: Clock
    ) -> None:
        self.max_age_s = max_age_s  # 0 if blocks never expire
        self.expired_blocks = 0
        self._states, self._index, self._modes = states, states.index, modes
        self._clock, self._wall_clock = clock, wall_clock
        self._tombstones = Tombstones()
        self._running_clears: list[Selection] = []
        self._ended_clears: deque[tuple[float, Selection]] = deque(maxlen=_MAX_CLEARS)  # and when

    def find(self, digests: Digests) -> Slots:
        """Each key's slot, or 0 if it is to be a miss."""
        return self._hide(self._index.find(digests))

    def find_one(self, key: bytes) -> int:
        slot = self._index.find_one(key)
        if slot and (self.max_age_s or self._running_clears or len(self._modes.unreadable)):
            return int(self._hide(np.array([slot])).item())
        return slot

    def find_even_hidden(self, digests: Digests) -> Slots:
        """For a put, which must not add a key that the index has, even if no call can see it."""
        return self._drop_expired(self._index.find(digests))

    def writers_and_births(
        self, provenance: Provenance, which: Positions | slice = slice(None)
    ) -> tuple[Tags | int, Births | int]:
        """Of these blocks of a put. New blocks share theirs, and each copy keeps its original's."""
        now = int(self._wall_clock())
        if (origins := provenance.origins) is None:
            return provenance.writer, now
        born = origins["born"][which]
        return origins["writer"][which], np.where(born > 0, np.minimum(born, now), now)

    def may_bar(self, provenance: Provenance) -> bool:
        """False for most puts, which then need not ask `barred`."""
        is_copy = provenance.origins is not None
        return bool(is_copy or len(self._modes.unwritable) or self.clears_since(provenance))

    def barred(self, keys: Keys, checksums: Checksums, provenance: Provenance) -> Mask:
        """Which blocks of a put may not be added."""
        origins, models = provenance.origins, keys.lineage["model"]
        # A read-only model takes copies, since they are not new to the cluster.
        barred = among(
            models, self._modes.unwritable if origins is None else self._modes.unreadable
        )
        writers, born = self.writers_and_births(provenance)
        for selection in self.clears_since(provenance):
            each_writer = np.broadcast_to(writers, len(keys))
            barred |= selection.covers(models, keys.lineage["salt"], each_writer)
        if origins is not None:
            barred |= self._tombstones.cover(keys.digests, self._clock())
            # The origin may describe another write of the same key. These bytes would then get the
            # wrong writer, and escape a clear of their own.
            barred |= (origins["born"] > 0) & (origins["checksum"] != checksums)
            if self.max_age_s:
                barred |= self._too_old(np.asarray(born))
        return barred

    def clears_since(self, provenance: Provenance) -> list[Selection]:
        """The clears that have run at any time since a put's blocks set out."""
        set_out = provenance.began - (0 if provenance.origins is None else TOMBSTONE_S)
        ended = takewhile(lambda clear: clear[0] >= set_out, reversed(self._ended_clears))
        return self._running_clears + [selection for _, selection in ended]

    def begin_clear(self, selection: Selection) -> None:
        self._running_clears.append(selection)

    def end_clear(self, selection: Selection) -> None:
        """Its last block has left the index."""
        self._running_clears.remove(selection)
        self._ended_clears.append((self._clock(), selection))

    def note_deletes(self, digests: Digests) -> None:
        self._tombstones.add(digests, self._clock())

    def expire(self, rows: slice) -> None:
        """Removes the expired blocks in a slice of the index."""
        expired = self._index.alive(rows) & self._too_old(self._index.born[rows])
        self._remove_expired(expired.nonzero()[0] + rows.start)

    def _hide(self, slots: Slots) -> Slots:
        slots = self._drop_expired(slots)
        if len(self._modes.unreadable):
            slots[among(self._index.models(slots), self._modes.unreadable)] = 0
        for selection in self._running_clears:
            slots[selection.covers_slots(self._index, slots)] = 0
        return slots

    def _drop_expired(self, slots: Slots) -> Slots:
        """Removes expired blocks when a call meets them, so that a put can store them anew."""
        if self.max_age_s and (expired := self._too_old(self._index.born.take(slots))).any():
            self._remove_expired(np.unique(slots[expired]))
            slots[expired] = 0
        return slots

    def _too_old(self, born: Births) -> Mask:
        return born <= max(int(self._wall_clock() - self.max_age_s), 0)

    def _remove_expired(self, slots: Slots) -> None:
        self.expired_blocks += len(slots)
        self._states.remove(slots)
