"""A block's *source* is its model and its writer.

There are few distinct pairs, so each gets a number, and the index spends two bytes on both.
"""

import numpy as np
from numpy.typing import NDArray

from kvstore.names import UNKNOWN
from kvstore_server.index.arrays import Tags

MAX_SOURCES = 1 << 16
# Taking back unused numbers goes through them all, so it waits for this many new pairs.
_PAIRS_A_SCAN = MAX_SOURCES // 4


class Sources:
    def __init__(self) -> None:
        self.model = np.zeros(MAX_SOURCES, np.uint32)  # by number, as is the next
        self.writer = np.zeros(MAX_SOURCES, np.uint32)
        self.model[0] = self.writer[0] = UNKNOWN  # number 0 is given when no other is left
        self._blocks = np.zeros(MAX_SOURCES, np.int64)  # how many live ones have each number
        self._numbers = {(UNKNOWN, UNKNOWN): 0}
        self._free = np.arange(1, MAX_SOURCES, dtype=np.uint16)
        self._new_pairs = 0

    def take(self, models: Tags, writers: Tags | int) -> NDArray[np.uint16] | int:
        """Each new block's number, or the one that they share."""
        if not len(self._free) and self._new_pairs >= _PAIRS_A_SCAN:
            self._take_back_unused()
        if isinstance(writers, int) and len(models) and not np.count_nonzero(models != models[0]):
            number = self._number(models.item(0), writers)  # the usual put, which needs no sort
            self._blocks[number] = self._blocks.item(number) + len(models)
            return number
        pairs = models.astype(np.uint64) << np.uint64(32) | np.asarray(writers, np.uint64)
        distinct, which = np.unique(pairs, return_inverse=True)
        numbers = [self._number(*divmod(pair, 1 << 32)) for pair in distinct.tolist()]
        np.add.at(self._blocks, taken := np.array(numbers, np.uint16)[which], 1)
        return taken

    def give(self, numbers: NDArray[np.uint16]) -> None:
        """Those of blocks that have been removed."""
        np.subtract.at(self._blocks, numbers, 1)

    def _number(self, model: int, writer: int) -> int:
        if (number := self._numbers.get((model, writer))) is None:
            self._new_pairs += 1
            if not len(self._free):
                return 0
            number, self._free = int(self._free[0]), self._free[1:]
            self._numbers[model, writer] = number
            self.model[number], self.writer[number] = model, writer
        return number

    def _take_back_unused(self) -> None:
        used = self._blocks > 0
        used[0] = True
        self._numbers = {pair: number for pair, number in self._numbers.items() if used[number]}
        self._free = (~used).nonzero()[0].astype(np.uint16)
        self._new_pairs = 0
