"""Hands out the unused records of one index file."""

import numpy as np

from kvstore.arrays import Mask, run_starts
from kvstore_server.flash.format.layout import RECORD
from kvstore_server.index import RecordNumbers
from kvstore_server.space import PAGE, Space

_MANY = 512  # records; so many are taken from the gaps in one part of the file, whatever their size


class RecordAllocator:
    """Prefers records that lie side by side, since changing one record rewrites a whole page."""

    def __init__(self, unused: Mask) -> None:
        """`unused` has a flag for each record in the file."""
        self._space = Space(len(unused))
        edges = np.diff(unused, prepend=False, append=False).nonzero()[0]
        self._space.set_holes(edges.reshape(-1, 2).T)

    @property
    def limit(self) -> int:
        return self._space.size

    @property
    def free(self) -> int:
        return self._space.free

    def take(self, count: int) -> RecordNumbers:
        space, ones = self._space, np.ones(min(count, self.free), np.int64)
        numbers = space.take(ones, least=PAGE // RECORD.itemsize)
        while left := len(ones) - len(numbers):
            more = space.take_alike(1, left) if left >= _MANY else space.take(ones[:left], least=1)
            numbers = np.append(numbers, more)
        return numbers

    def give(self, numbers: RecordNumbers) -> None:
        if len(numbers := np.sort(numbers[numbers < self.limit]).astype(np.int64)):
            first = run_starts(np.diff(numbers) == 1)
            self._space.give(numbers[first], np.diff(first, append=len(numbers)))

    def resize(self, limit: int) -> None:
        if limit > self.limit:
            self._space.grow(limit)
        else:
            self._space.take_window(limit, self.limit)
            self._space.size = limit
