"""Threads that move bytes for the loop.

An executor wakes threads, and the loop, while it holds the GIL. On a busy host the woken side then
takes the waker's CPU, only to wait for that GIL. An eventfd is written with the GIL released.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Mover:
    bell: int = field(default_factory=lambda: os.eventfd(0))
    work: Callable[[], None] | None = None
    done: asyncio.Future[None] = field(init=False)


class Movers:
    """Starts a thread whenever all are busy, so a stalled client keeps nobody waiting."""

    def __init__(self) -> None:
        self._idle: list[_Mover] = []
        self._finished: deque[tuple[_Mover, Exception | None]] = deque()
        self._bell = os.eventfd(0)
        asyncio.get_running_loop().add_reader(self._bell, self._collect)

    def run(self, work: Callable[[], None]) -> asyncio.Future[None]:
        if self._idle:
            mover = self._idle.pop()
        else:
            mover = _Mover()
            threading.Thread(target=self._serve, args=(mover,), name="mover", daemon=True).start()
        mover.work, mover.done = work, asyncio.Future()
        os.eventfd_write(mover.bell, 1)
        return mover.done

    def _serve(self, mover: _Mover) -> None:
        while os.eventfd_read(mover.bell) and mover.work:
            try:
                mover.work()
            except Exception as error:  # noqa: BLE001 (it is raised again on the loop)
                self._finished.append((mover, error))
            else:
                self._finished.append((mover, None))
            os.eventfd_write(self._bell, 1)

    def _collect(self) -> None:
        for _ in range(os.eventfd_read(self._bell)):
            mover, error = self._finished.popleft()
            mover.work = None
            self._idle.append(mover)
            if error:
                mover.done.set_exception(error)
            else:
                mover.done.set_result(None)
