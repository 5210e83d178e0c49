"""Costly things that the threads of all drives, of all tenants, take turns with."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from threading import Semaphore
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Pool(Generic[Item]):
    """Makes items as they are needed, up to `most`. After that a thread waits for one."""

    def __init__(self, make: Callable[[], Item], most: int) -> None:
        self._make, self._left = make, Semaphore(most)
        self._idle: deque[Item] = deque()

    @contextlib.contextmanager
    def lease(self) -> Iterator[Item]:
        with self._left:
            try:
                item = self._idle.pop()
            except IndexError:
                item = self._make()
            try:
                yield item
            finally:
                self._idle.append(item)
