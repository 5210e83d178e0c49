"""One drive's threads."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from kvstore_server.errors import SetupError
from kvstore_server.host import shortage


class Threads:
    """Some run from the start, so that no job fails for want of one. More come and go as needed."""

    def __init__(self, least: int) -> None:
        self._least, self._count = least, 0
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if not self._grow_to(least):
            self.close()
            raise SetupError(shortage.NO_THREADS)

    def submit(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def fit(self, calls: int) -> None:
        """Keeps a thread for each of so many calls. If the host has none, a call waits for one."""
        if not self._grow_to(calls):
            shortage.warn(shortage.NO_THREADS)
        self._shrink_to(max(calls, self._least))

    def close(self) -> None:
        """It does not wait for them."""
        self._least = 0
        self._shrink_to(0)

    def _grow_to(self, count: int) -> bool:
        while self._count < count:
            try:
                threading.Thread(target=self._serve, name="drive", daemon=True).start()
            except RuntimeError:
                return False
            self._count += 1
        return True

    def _shrink_to(self, count: int) -> None:
        while self._count > count:
            self._calls.put(None)
            self._count -= 1

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # it may hold a view of the arena, which could then not be closed
