"""Which blocks a call may see, and which a put may add.

A block in the index is hidden if its model is off, if it has expired, if a clear is under way and
has yet to reach it, if its only copy is on a drive that has just failed, or if it is *unconfirmed*:
its cluster may have erased it while this node was stopped. A new block is barred if its model's
mode forbids it, or if its put began before a clear or delete that was meant for it.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from kvstore.arrays import (
    Births,
    CacheTags,
    Checksums,
    Digests,
    Fingerprints,
    Mask,
    Origins,
    Positions,
    among,
    distinct,
)
from kvstore.keys import Keys, fingerprints
from kvstore.protocol import COPY_S
from kvstore_server.blocks.selection import Selection
from kvstore_server.blocks.states import BlockStates
from kvstore_server.erasure.ages import Ages
from kvstore_server.erasure.modes import Modes
from kvstore_server.index import Rows, Slots, Tags
from kvstore_server.waiting import Clock

# For this long after a delete or a clear, a copy from another node may predate it. That covers the
# copy's own journey, and the time until the delete reaches the node that the copy was read from.
TOMBSTONE_S = 3 * COPY_S
_TOMBSTONES = 1 << 18
_MAX_CLEARS = 4096  # that puts are checked against


@dataclass(slots=True)
class Provenance:
    """Where a put's blocks come from."""

    writer: Tags | int  # one for each block, or for all
    began: float  # when the put was sent, or else when it reached this node
    origins: Origins | None  # set if they are copies from another node
    born: Births | None = None  # not 0 for a block that another node holds too
    cache: CacheTags | int = 0  # one for each block, or for all

    def caches(self, which: Positions | slice) -> CacheTags | int:
        """Of these blocks. A copy keeps its original's."""
        caches = self.cache if self.origins is None else self.origins["cache"]
        return caches if isinstance(caches, int) else caches[which]

    @property
    def set_out(self) -> float:
        """An erasure after this time is meant for these blocks too."""
        return self.began - (0 if self.origins is None else TOMBSTONE_S)


class Tombstones:
    """When keys were deleted, so that a put or a copy that was on its way cannot undo that.

    The table has a fixed size, and never misses a key. Each entry has the last key that was deleted
    there. If another was too within the time asked about, it covers every key of that entry.
    """

    def __init__(self) -> None:
        self.latest = -math.inf  # when the last delete was
        self._prints = np.zeros(_TOMBSTONES, np.uint64)
        self._deleted_at = np.zeros(_TOMBSTONES, np.float64)
        self._other_deleted_at = np.zeros(_TOMBSTONES, np.float64)

    def add(self, digests: Digests, now: float) -> None:
        prints, entries = _entries(digests)
        taken = entries[self._prints[entries] != prints]
        self._other_deleted_at[taken] = self._deleted_at[taken]
        self._prints[entries] = prints
        overwritten = entries[self._prints[entries] != prints]  # by a later key of this batch
        self._other_deleted_at[overwritten] = self._deleted_at[entries] = self.latest = now

    def cover(self, digests: Digests, since: float) -> Mask:
        """Which keys may have been deleted after this time."""
        prints, entries = _entries(digests)
        own = self._prints[entries] == prints
        last = np.where(own, self._deleted_at[entries], self._other_deleted_at[entries])
        return last > max(since, 0)  # an unused entry has the time 0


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
        self.ages = Ages(self._index, clock, wall_clock)
        self._clock, self._wall_clock = clock, self.ages.now if max_age_s else wall_clock
        self._tombstones = Tombstones()
        self._running_clears: list[Selection] = []
        self._ended_clears: deque[tuple[float, Selection]] = deque(maxlen=_MAX_CLEARS)  # and when
        self._remembers_from = clock()  # an erasure from before this may be unknown

    def find(self, digests: Digests) -> Slots:
        """Each key's slot, or 0 if it is to be a miss."""
        return self._hide(self._index.find(digests))

    def find_one(self, key: bytes) -> int:
        slot = self._index.find_one(key)
        hiding = self.max_age_s or self._running_clears or len(self._modes.unreadable)
        if slot and (hiding or self._states.failed_drives or self._states.awaits_confirmation):
            return int(self._hide(np.array([slot])).item())
        return slot

    def find_even_hidden(self, digests: Digests) -> Slots:
        """For a put, which must not add a key that the index has, even if no call can see it.

        Expired, lost and unconfirmed blocks make way for it.
        """
        states, slots = self._states, self._drop_expired(self._index.find(digests))
        if states.failed_drives:
            states.lose_flash(distinct(slots[lost := states.lost(slots)]))
            slots[lost] = 0
        if states.unconfirmed_blocks:
            states.remove(distinct(slots[old := states.unconfirmed(slots)]))
            slots[old] = 0
        return slots

    def without_lost(self, slots: Slots) -> Slots:
        return slots[~self._states.lost(slots)] if self._states.failed_drives else slots

    def hide_until_confirmed(self, *, more_may_return: bool = False) -> int:
        """Hides all the blocks that the index has now. Returns their count."""
        if self._index.count or more_may_return:
            self._states.doubt_all()
        return self._index.count

    @property
    def awaits_confirmation(self) -> bool:
        return self._states.awaits_confirmation

    def count_unconfirmed(self) -> int:
        return self._states.unconfirmed_blocks

    def confirm(self) -> None:
        self._states.confirm_all()

    def note_returned(self, slots: Slots) -> None:
        """A failed drive has brought these blocks back. They may be from before the restart."""
        self._states.doubt(slots)
        if self.max_age_s:
            expired_until, born = self._expired_until(), self._index.births(slots)
            self.expire(slots[(born <= expired_until) | self.ages.in_doubt(born)])

    def writers_and_births(
        self, provenance: Provenance, which: Positions | slice = slice(None)
    ) -> tuple[Tags | int, Births | int]:
        """Of these blocks of a put. A copy keeps its original's, and no block gets younger."""
        now = int(self._wall_clock())
        origins = provenance.origins
        writers = provenance.writer if origins is None else origins["writer"]
        writers = writers if isinstance(writers, int) else writers[which]
        if (born := provenance.born if origins is None else origins["born"]) is None:
            return writers, now
        return writers, np.where(born[which] > 0, np.minimum(born[which], now), now)

    def may_bar(self, provenance: Provenance) -> bool:
        """False for most puts, which then need not ask `barred`."""
        if provenance.origins is not None or len(self._modes.unwritable) or self._running_clears:
            return True
        return self.erased_since(provenance.set_out)

    def barred(self, keys: Keys, checksums: Checksums, provenance: Provenance) -> Mask:
        """Which blocks of a put may not be added."""
        if provenance.began < self._remembers_from:
            return np.ones(len(keys), bool)
        origins, models = provenance.origins, keys.lineage["model"]
        # A read-only model takes copies, since they are not new to the cluster.
        barred = among(
            models, self._modes.unwritable if origins is None else self._modes.unreadable
        )
        writers, born = self.writers_and_births(provenance)
        for selection in self.clears_since(provenance):
            barred |= selection.covers(keys.lineage, writers)
        if self._tombstones.latest > provenance.set_out:
            barred |= self._tombstones.cover(keys.digests, provenance.set_out)
        if origins is not None:
            # The origin may describe another write of the same key. These bytes would then get the
            # wrong writer, and escape a clear of their own.
            barred |= (origins["born"] > 0) & (origins["checksum"] != checksums)
            if self.max_age_s:
                barred |= np.asarray(born) <= self._expired_until()
        return barred

    def clears_since(self, provenance: Provenance) -> list[Selection]:
        """The clears that have run at any time since a put's blocks set out."""
        set_out = provenance.set_out
        ended = takewhile(lambda clear: clear[0] >= set_out, reversed(self._ended_clears))
        return self._running_clears + [selection for _, selection in ended]

    def erased_since(self, time: float) -> bool:
        """Whether there may have been any delete or clear."""
        cleared_at = self._ended_clears[-1][0] if self._ended_clears else -math.inf
        return time <= max(self._tombstones.latest, cleared_at, self._remembers_from)

    def begin_clear(self, selection: Selection) -> None:
        self._running_clears.append(selection)

    def end_clear(self, selection: Selection) -> None:
        """Its last block has left the index."""
        self._running_clears.remove(selection)
        if len(self._ended_clears) == _MAX_CLEARS:
            self._remembers_from = self._ended_clears[0][0]
        self._ended_clears.append((self._clock(), selection))

    def note_deletes(self, digests: Digests) -> None:
        self._tombstones.add(digests, self._clock())

    def expired(self, slots: Rows) -> Mask:
        return self._index.alive(slots) & (self._expired_until() >= self._index.births(slots))

    def expire(self, slots: Slots) -> None:
        self.expired_blocks += len(slots)
        self._states.remove(slots)

    def _hide(self, slots: Slots) -> Slots:
        slots = self._drop_expired(slots)
        if len(self._modes.unreadable):
            slots[among(self._index.models(slots), self._modes.unreadable)] = 0
        if self._states.failed_drives:
            slots[self._states.lost(slots)] = 0
        if self._states.unconfirmed_blocks:
            slots[self._states.unconfirmed(slots)] = 0
        for selection in self._running_clears:
            slots[selection.covers_slots(self._index, slots)] = 0
        return slots

    def _drop_expired(self, slots: Slots) -> Slots:
        """Removes expired blocks when a call meets them, so that a put can store them anew."""
        if self.max_age_s and (expired := self._expired_until() >= self._index.births(slots)).any():
            self.expire(distinct(slots[expired]))
            slots[expired] = 0
        return slots

    def _expired_until(self) -> int:
        """The latest birth that is too old. Ask before reading births, since it may adjust them."""
        return max(int(self._wall_clock() - self.max_age_s), 0)
