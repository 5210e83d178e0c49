"""A bounded pool of things that are costly to make. The threads of all drives share each pool."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from threading import Semaphore
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Pool(Generic[Item]):
    """Makes items as they are needed, up to `limit`. After that a thread waits for one."""

    def __init__(self, make: Callable[[], Item], limit: int) -> None:
        self._make, self._available = make, Semaphore(limit)
        self._idle: deque[Item] = deque()

    @contextlib.contextmanager
    def lease(self) -> Iterator[Item]:
        with self._available:
            idle = self._idle
            try:
                item = idle.pop()
            except IndexError:
                item = self._make()
            try:
                yield item
            finally:
                idle.append(item)

    def discard_all(self) -> None:
        """Lets go of the idle items now, and of the others when their leases end."""
        idle, self._idle = self._idle, deque()
        idle.clear()
