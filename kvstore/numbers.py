"""Hands out small integers and takes them back."""

from array import array

import numpy as np

from kvstore.arrays import Array


class Numbers:
    """The numbers from `start` up to `limit`. Those given back are handed out again first."""

    def __init__(self, start: int, limit: int) -> None:
        self.end = start  # none from here on has been handed out
        self.limit = limit
        self._spare = array("i")

    @property
    def free(self) -> int:
        return self.limit - self.end + len(self._spare)

    def take(self, count: int) -> Array:
        assert count <= self.free
        if not self._spare:
            self.end += count
            return np.arange(self.end - count, self.end)
        keep = max(len(self._spare) - count, 0)
        reused = np.sort(np.frombuffer(self._spare[keep:], np.intc))
        del self._spare[keep:]
        start, self.end = self.end, self.end + count - len(reused)
        return np.concatenate((reused, np.arange(start, self.end)))

    def give(self, numbers: Array) -> None:
        self._spare.frombytes(numbers.astype(np.intc).tobytes())
