"""A block's *source* is its model and its writer.

There are few distinct pairs, so each gets a number, and the index spends two bytes on both.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Mask
from kvstore.names import UNKNOWN
from kvstore_server.index.arrays import Tags

MAX_SOURCES = 1 << 16
# Taking back unused numbers needs a scan of the index, so it waits for this many new pairs.
_PAIRS_A_SCAN = MAX_SOURCES // 4


class Sources:
    def __init__(self, in_use: Callable[[], Mask]) -> None:
        """`in_use` scans the index for the numbers that blocks still have."""
        self.model = np.zeros(MAX_SOURCES, np.uint32)  # by number, as is the next
        self.writer = np.zeros(MAX_SOURCES, np.uint32)
        self.model[0] = self.writer[0] = UNKNOWN  # number 0 is given when no other is left
        self._in_use = in_use
        self._numbers = {(UNKNOWN, UNKNOWN): 0}
        self._free = np.arange(1, MAX_SOURCES, dtype=np.uint16)
        self._new_pairs = 0

    def number(self, models: Tags, writers: Tags | int) -> NDArray[np.uint16] | int:
        """Each block's number, or the one that they share.

        Write it to the index before the next call, which may take back any that is not there.
        """
        if not len(self._free) and self._new_pairs >= _PAIRS_A_SCAN:
            self._take_back_unused()
        if isinstance(writers, int) and len(models) and not np.count_nonzero(models != models[0]):
            return self._number(models.item(0), writers)  # the usual put, which needs no sort
        pairs = models.astype(np.uint64) << np.uint64(32) | np.asarray(writers, np.uint64)
        distinct, which = np.unique(pairs, return_inverse=True)
        numbers = [self._number(*divmod(pair, 1 << 32)) for pair in distinct.tolist()]
        return np.array(numbers, np.uint16)[which]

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
        used = self._in_use()
        used[0] = True
        self._numbers = {pair: number for pair, number in self._numbers.items() if used[number]}
        self._free = (~used).nonzero()[0].astype(np.uint16)
        self._new_pairs = 0
