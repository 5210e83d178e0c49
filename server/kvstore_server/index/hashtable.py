"""Finds slots by fingerprint, a batch at a time, with linear probing.

An entry is only a slot number, and counts only while that slot holds the key. So nothing is ever
deleted here: the index replaces a table once too many of its entries are taken.
"""

import secrets

import numpy as np

from kvstore.arrays import Array

_FEW = 12  # a Python loop beats NumPy up to about here
_UINT64 = (1 << 64) - 1


class HashTable:
    def __init__(self, blocks: int, prints: Array, highs: Array) -> None:
        """`prints` and `highs` are the index's key columns."""
        # Probes are quickest in a sparse table, so spend a few megabytes on that. From 4 MiB,
        # NumPy also asks for huge pages.
        spare = min(6 * blocks, 2 << 20) + (1 << 20)
        self.size = int(2.5 * blocks + spare) | 1
        self.taken = 0
        self.crowded = 1.4 * blocks + spare / 10  # time to start on the next table
        self.full = self.crowded + self.size / 10  # time to have finished it
        self._entries = np.zeros(self.size, np.int32)
        self._touched = 0
        self._prints, self._highs = prints, highs
        self._scalars = self._entries.data, prints.data, highs.data
        # Another client's keys may be mere counters, which would otherwise form one long run.
        self._scatter = secrets.randbits(64) | 1

    def touch(self, share: float) -> bool:
        """Gets a share of an empty table's pages, or its first add would fault them all in."""
        start = self._touched
        self._touched += int(share * self.size) + (1 << 19)
        self._entries[start : self._touched : 1024] = 0
        return self._touched >= self.size

    def find(self, prints: Array, highs: Array | None) -> Array:
        """Each key's slot, or 0. Without `highs`, the fingerprint alone decides."""
        if len(prints) <= _FEW:
            halves = [None] * len(prints) if highs is None else highs.tolist()
            return np.array(list(map(self.find_one, prints.tolist(), halves)), np.intp)
        slots = self._find_prints(prints)
        if highs is not None:
            for twin in np.logical_and(self._highs.take(slots) != highs, slots).nonzero()[0]:
                slots[twin] = self.find_one(prints.item(twin), highs.item(twin))
        return slots

    def find_one(self, fingerprint: int, high: int | None = None) -> int:
        entries, prints, highs = self._scalars
        place = (fingerprint * self._scatter & _UINT64) % self.size
        while slot := entries[place]:
            if prints[slot] == fingerprint and (high is None or highs[slot] == high):
                break
            place = (place + 1) % self.size
        return slot

    def add(self, slots: Array) -> None:
        self.taken += len(slots)
        places = self._homes(self._prints[slots])
        while len(slots) > _FEW:
            empty = self._entries[places] == 0
            self._entries[places[empty]] = slots[empty]
            lost = self._entries[places] != slots
            slots, places = slots[lost], (places[lost] + 1) % self.size
        entries = self._scalars[0]
        for slot, place in zip(slots.tolist(), places.tolist(), strict=True):
            while entries[place]:
                place = (place + 1) % self.size
            entries[place] = slot

    def _homes(self, prints: Array) -> Array:
        homes: Array = prints * np.uint64(self._scatter) % np.uint64(self.size)
        return homes.view(np.int64)

    def _find_prints(self, prints: Array) -> Array:
        homes = self._homes(prints)
        slots = self._entries.take(homes).astype(np.intp)
        todo = np.logical_and(self._prints.take(slots) != prints, slots).nonzero()[0]
        probed = 1
        while len(todo) > _FEW:  # look further ahead each time, for the fewer keys that are left
            steps = np.arange(probed, probed := min(4 * probed, probed + 64))[:, None]
            window = self._entries.take(homes[todo] + steps, mode="wrap").astype(np.intp)
            found = (window * (self._prints.take(window) == prints[todo])).max(axis=0)
            slots[todo] = found
            todo = todo[(found == 0) & window.all(axis=0)]
        slots[todo] = list(map(self.find_one, prints[todo].tolist()))
        return slots
