"""Numbers each pair of a model and a writer, so that the index spends two bytes on both."""

from collections.abc import Callable

import numpy as np

from kvstore.arrays import Array
from kvstore.names import UNKNOWN

NUMBERS = 1 << 16
_PAIRS_A_SWEEP = NUMBERS // 4


class Sources:
    def __init__(self, in_use: Callable[[], Array]) -> None:
        """`in_use` scans the index for a mask of the numbers that blocks still have."""
        self.model = np.zeros(NUMBERS, np.uint32)
        self.writer = np.zeros(NUMBERS, np.uint32)
        self.model[0] = self.writer[0] = UNKNOWN  # given when no other number is left
        self._in_use = in_use
        self._numbers = {(UNKNOWN, UNKNOWN): 0}
        self._spare = np.arange(1, NUMBERS, dtype=np.uint16)
        self._new_pairs = 0

    def number(self, models: Array, writers: Array | int) -> Array | int:
        """Each block's number, or the one that they share. Store it before calling again."""
        if not len(self._spare) and self._new_pairs >= _PAIRS_A_SWEEP:
            self._sweep()
        if isinstance(writers, int) and (raw := models.tobytes()) == raw[:4] * len(models):
            return self._number(models.item(0), writers) if raw else 0
        pairs = models.astype(np.uint64) << np.uint64(32) | np.asarray(writers, np.uint64)
        distinct, which = np.unique(pairs, return_inverse=True)
        numbers = [self._number(*divmod(pair, 1 << 32)) for pair in distinct.tolist()]
        return np.array(numbers, np.uint16)[which]

    def _number(self, model: int, writer: int) -> int:
        if (number := self._numbers.get((model, writer))) is None:
            self._new_pairs += 1
            if not len(self._spare):
                return 0
            number, self._spare = int(self._spare[0]), self._spare[1:]
            self._numbers[model, writer] = number
            self.model[number], self.writer[number] = model, writer
        return number

    def _sweep(self) -> None:
        used = self._in_use()
        used[0] = True
        self._numbers = {pair: number for pair, number in self._numbers.items() if used[number]}
        self._spare = (~used).nonzero()[0].astype(np.uint16)
        self._new_pairs = 0
