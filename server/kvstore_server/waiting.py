"""Time, and waiting on the loop: for a condition, and for tasks that nobody else awaits."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)

# Gives the time in seconds. Whatever decides by the time is passed one, so a test can set it.
# A `clock` is monotonic, and deadlines are its readings. A `wall_clock` counts from 1970.
Clock = Callable[[], float]


class Signal:
    """Tells waiters that their condition is worth testing again.

    Whoever changes something that a waiter's condition reads must call `notify`.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], Any], *, timeout_s: float | None = None) -> Any:
        """The condition's first true value, or its last false one if the time runs out."""
        if not (value := condition()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not value:
                        await self._event.wait()
                        value = condition()
        return value


async def until_readable(sock: socket.socket) -> None:
    loop, readable, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)


class Tasks:
    """Keeps tasks alive until they end. If one fails the node exits; see `failures.py`."""

    def __init__(self, *, vital: bool = True) -> None:
        """The failure of a task that is not `vital` is only logged."""
        self._vital = vital
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def cancel(self) -> None:
        """Cancels them all, and waits for them to end."""
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if self._vital:
                raise error
            log.error("a task has failed: %r", error, exc_info=error)
