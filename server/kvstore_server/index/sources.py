"""A block's *source* is its model, its writer and its cache.

There are few distinct sources, so each gets a number, and the index spends two bytes on all three.
Blocks, bytes and hits are counted by that number too, so a cache's figures need no scan.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import CacheTags, Sizes, total
from kvstore.names import UNKNOWN
from kvstore_server.index.arrays import Tags

MAX_SOURCES = 1 << 16
# Taking back unused numbers goes through them all, so it waits for this many new sources.
_SOURCES_A_SCAN = MAX_SOURCES // 4

Numbers = NDArray[np.uint16]
Counts = NDArray[np.int64]


class CacheTotals(NamedTuple):
    """An entry for each cache that has blocks or has had hits, in order of model and tag."""

    models: Tags
    tags: CacheTags
    blocks: Counts
    bytes: Counts
    hits: Counts

    def place_of(self, model: int, tag: int) -> slice:
        """Where a cache's entry is. It is empty if there is none."""
        start, stop = _range_of(self.models, model)
        first, last = _range_of(self.tags[start:stop], tag)
        return slice(start + first, start + last)


class Sources:
    def __init__(self) -> None:
        self.model = np.zeros(MAX_SOURCES, np.uint32)  # by number, as are the next five
        self.writer = np.zeros(MAX_SOURCES, np.uint32)
        self.cache = np.zeros(MAX_SOURCES, np.uint16)
        self._blocks = np.zeros(MAX_SOURCES, np.int64)  # the live ones
        self._bytes = np.zeros(MAX_SOURCES, np.int64)
        self._hits = np.zeros(MAX_SOURCES, np.int64)
        self._hits_view = self._hits.data  # for one entry, it is twice as quick as NumPy
        self.model[0] = self.writer[0] = UNKNOWN  # number 0 is given when no other is left
        self._numbers = {(UNKNOWN, UNKNOWN, 0): 0}
        self._free = np.arange(1, MAX_SOURCES, dtype=np.uint16)
        self._new_sources = 0

    def take(
        self, models: Tags, writers: Tags | int, caches: CacheTags | int, sizes: Sizes
    ) -> Numbers | int:
        """Each new block's number, or the one that they share."""
        if not len(self._free) and self._new_sources >= _SOURCES_A_SCAN:
            self._take_back_unused()
        if (
            isinstance(writers, int)
            and isinstance(caches, int)
            and len(models)
            and not np.count_nonzero(models != models[0])
        ):
            number = self._number(models.item(0), writers, caches)  # the usual put needs no sort
            self._blocks[number] = self._blocks.item(number) + len(models)
            self._bytes[number] = self._bytes.item(number) + total(sizes)
            return number
        taken = self._each_number(models, writers, caches)
        np.add.at(self._blocks, taken, 1)
        np.add.at(self._bytes, taken, sizes.astype(np.int64))  # `at` is slow if it has to cast
        return taken

    def give(self, numbers: Numbers, sizes: Sizes) -> None:
        """Those of blocks that have been removed."""
        np.subtract.at(self._blocks, rows := numbers.astype(np.intp), 1)
        np.subtract.at(self._bytes, rows, sizes.astype(np.int64))

    def count_hit(self, number: int) -> None:
        self._hits_view[number] += 1

    def count_hits(self, numbers: Numbers) -> None:
        np.add.at(self._hits, numbers, 1)

    def by_cache(self) -> CacheTotals:
        numbers = (self._blocks | self._hits).nonzero()[0]
        first, which = self._group_by_cache(numbers)
        sums = np.zeros((3, len(first)), np.int64)
        for row, counts in zip(sums, (self._blocks, self._bytes, self._hits), strict=True):
            np.add.at(row, which, counts[numbers])
        return CacheTotals(self.model[numbers[first]], self.cache[numbers[first]], *sums)

    def _each_number(self, models: Tags, writers: Tags | int, caches: CacheTags | int) -> Numbers:
        # The three tags do not fit in 64 bits, so models and writers are numbered first.
        joined = models.astype(np.uint64) << np.uint64(32) | np.asarray(writers, np.uint64)
        pairs, which = np.unique(joined, return_inverse=True)
        tags = np.atleast_1d(caches)
        if np.count_nonzero(tags != tags[:1]):
            triples, which = np.unique(which << 16 | tags, return_inverse=True)
            pairs, tags = pairs[triples >> 16], triples & 0xFFFF
        else:
            tags = tags[:1].repeat(len(pairs))
        sources = zip(pairs.tolist(), tags.tolist(), strict=True)
        numbers = [self._number(pair >> 32, pair & 0xFFFFFFFF, tag) for pair, tag in sources]
        return np.array(numbers, np.uint16)[which]

    def _number(self, model: int, writer: int, cache: int) -> int:
        if (number := self._numbers.get((model, writer, cache))) is None:
            self._new_sources += 1
            if not len(self._free):
                return 0
            number, self._free = int(self._free[0]), self._free[1:]
            self._numbers[model, writer, cache] = number
            self.model[number], self.writer[number], self.cache[number] = model, writer, cache
        return number

    def _take_back_unused(self) -> None:
        # Each cache's hits move to one of its numbers that stays in use, if it has any.
        first, which = self._group_by_cache(np.arange(MAX_SOURCES))
        hits = np.bincount(which, self._hits)
        used = self._blocks > 0
        used[0] = True
        first[which[used]] = used.nonzero()[0]
        self._hits[:] = 0
        self._hits[first] = hits * used[first]

        self._numbers = {source: number for source, number in self._numbers.items() if used[number]}
        self._free = (~used).nonzero()[0].astype(np.uint16)
        self._new_sources = 0

    def _group_by_cache(self, numbers: NDArray[np.intp]) -> tuple[NDArray[np.intp], ...]:
        """Where each distinct cache first comes among these numbers, and which each number has."""
        caches = self.model[numbers].astype(np.int64) << 16 | self.cache[numbers]
        return np.unique(caches, return_index=True, return_inverse=True)[1:]


def _range_of(ordered: Tags | CacheTags, value: int) -> tuple[int, int]:
    alike = ordered.dtype.type(value)  # for another type, NumPy would first cast the whole array
    return int(ordered.searchsorted(alike)), int(ordered.searchsorted(alike, "right"))
