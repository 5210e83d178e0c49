"""Finds slots by fingerprint, a batch at a time, with linear probing.

An entry is only a slot number. A lookup compares its key with the one in that slot, so the entry
of a removed block simply stops matching, and nothing is ever deleted here. Such entries pile up,
and the index replaces a table once too many are taken.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Fingerprints, Positions
from kvstore_server.index.arrays import Slots

_Halves = NDArray[np.uint64]  # the second half of each key, which tells equal fingerprints apart

_FEW = 12  # keys; up to about this many, a Python loop is quicker than NumPy
_MANY = 1 << 22  # blocks; beside so many, spare entries do little for the probes
_FREED_A_STEP = 2 << 20  # entries
_UINT64 = (1 << 64) - 1


class HashTable:
    def __init__(self, blocks: int, prints: Fingerprints, highs: _Halves) -> None:
        """A table for about this many blocks. `prints` and `highs` are the index's key columns."""
        # Probes are quickest in a sparse table, so spend a few megabytes on that. The least size
        # is 4 MiB, from which NumPy asks the kernel for huge pages.
        spare = min(6 * blocks, 2 << 20) + (1 << 20)
        self.size = int(2.5 * blocks + (spare if blocks < _MANY else spare / 2)) | 1
        self.taken = 0
        self.crowded = 1.4 * blocks + spare / 10  # with this many taken, start the next table
        self.full = self.crowded + self.size / 10  # and with this many, have it finished
        self._entries = np.zeros(self.size, np.int32)
        self._touched = 0
        self._prints, self._highs = prints, highs
        self._scalars = self._entries.data, prints.data, highs.data
        # A program may use 1, 2, 3... as keys. Unless scattered, they would form one long run.
        self._scatter = secrets.randbits(64) | 1

    def touch(self, share: float) -> bool:
        """Faults in a share of a new table's pages, and says whether all are now in.

        Entries land all over the table, so the first `add` would otherwise pause for every page.
        """
        start = self._touched
        self._touched += int(share * self.size) + (1 << 19)
        self._entries[start : self._touched : 1024] = 0
        return self._touched >= self.size

    def shrink(self) -> bool:
        """Frees some memory of a table that is no longer used, and says whether all is free now."""
        self._scalars[0].release()
        self._entries.resize(max(len(self._entries) - _FREED_A_STEP, 0), refcheck=False)
        return not len(self._entries)

    def find(self, prints: Fingerprints, highs: _Halves | None) -> Slots:
        """Each key's slot, or 0. Without `highs`, the fingerprint alone decides."""
        if len(prints) <= _FEW:
            halves = [None] * len(prints) if highs is None else highs.tolist()
            return np.array(list(map(self.find_one, prints.tolist(), halves)), np.intp)
        slots = self._find_prints(prints)
        if highs is not None:
            # Rarely, the slot found has another key with the same fingerprint. Look further.
            for place in np.logical_and(self._highs.take(slots) != highs, slots).nonzero()[0]:
                slots[place] = self.find_one(prints.item(place), highs.item(place))
        return slots

    def find_one(self, fingerprint: int, high: int | None = None) -> int:
        entries, prints, highs = self._scalars
        place = (fingerprint * self._scatter & _UINT64) % self.size
        while slot := entries[place]:
            if prints[slot] == fingerprint and (high is None or highs[slot] == high):
                break
            place = (place + 1) % self.size
        return slot

    def add(self, slots: Slots) -> None:
        self.taken += len(slots)
        places = self._homes(self._prints[slots])
        while len(slots) > _FEW:
            empty = self._entries[places] == 0
            self._entries[places[empty]] = slots[empty]
            unplaced = self._entries[places] != slots  # it was taken, or another of these won it
            slots, places = slots[unplaced], (places[unplaced] + 1) % self.size
        entries = self._scalars[0]
        for slot, place in zip(slots.tolist(), places.tolist(), strict=True):
            while entries[place]:
                place = (place + 1) % self.size
            entries[place] = slot

    def _homes(self, prints: Fingerprints) -> Positions:
        """The entry at which the search for each key starts."""
        homes = prints * np.uint64(self._scatter) % np.uint64(self.size)
        return homes.view(np.int64)

    def _find_prints(self, prints: Fingerprints) -> Slots:
        homes = self._homes(prints)
        slots = self._entries.take(homes).astype(np.intp)
        todo = np.logical_and(self._prints.take(slots) != prints, slots).nonzero()[0]
        probed = 1
        while len(todo) > _FEW:  # each round has fewer keys left, so it can probe more entries
            steps = np.arange(probed, probed := min(4 * probed, probed + 64))[:, None]
            window = self._entries.take(homes[todo] + steps, mode="wrap").astype(np.intp)
            found = (window * (self._prints.take(window) == prints[todo])).max(axis=0)
            slots[todo] = found
            todo = todo[(found == 0) & window.all(axis=0)]
        slots[todo] = list(map(self.find_one, prints[todo].tolist()))
        return slots
