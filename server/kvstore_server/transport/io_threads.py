"""Threads that move bytes for the loop, like an executor that is quicker to hand work to.

An executor wakes a thread, or the loop, while it holds the GIL. On a busy host the woken side then
takes the waker's CPU, only to wait for that GIL. Here each side is woken through an eventfd, which
is written with the GIL released.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore_server.host import shortage


@dataclass(eq=False)
class _IoThread:
    wakeup: int = field(default_factory=lambda: os.eventfd(0))
    work: Callable[[], None] | None = None
    done: asyncio.Future[None] = field(init=False)


class IoThreads:
    """Starts a thread whenever all are busy, so a stalled client keeps nobody waiting."""

    def __init__(self) -> None:
        self.busy = 0  # how many have work
        self._idle: list[_IoThread] = []
        self._finished: deque[tuple[_IoThread, Exception | None]] = deque()
        self._wakeup = os.eventfd(0)
        asyncio.get_running_loop().add_reader(self._wakeup, self._collect)

    def run(self, work: Callable[[], None]) -> asyncio.Future[None]:
        thread = self._idle.pop() if self._idle else self._new_thread()
        thread.work, thread.done = work, asyncio.Future()
        self.busy += 1
        os.eventfd_write(thread.wakeup, 1)
        return thread.done

    def _new_thread(self) -> _IoThread:
        """If the host allows none, an OSError ends the one connection that needed it."""
        thread = _IoThread()
        try:
            threading.Thread(target=self._serve, args=(thread,), name="io", daemon=True).start()
        except RuntimeError:
            os.close(thread.wakeup)
            shortage.warn(shortage.NO_THREADS)
            raise OSError(shortage.NO_THREADS) from None
        return thread

    def _serve(self, thread: _IoThread) -> None:
        while os.eventfd_read(thread.wakeup) and thread.work:
            try:
                thread.work()
            except Exception as error:  # noqa: BLE001 (it is raised again on the loop)
                self._finished.append((thread, error))
            else:
                self._finished.append((thread, None))
            os.eventfd_write(self._wakeup, 1)

    def _collect(self) -> None:
        for _ in range(os.eventfd_read(self._wakeup)):
            thread, error = self._finished.popleft()
            thread.work = None
            self.busy -= 1
            self._idle.append(thread)
            if error:
                thread.done.set_exception(error)
            else:
                thread.done.set_result(None)
