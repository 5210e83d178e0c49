"""Waiting on the loop: for a condition, and for tasks that nobody else awaits."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any


class Signal:
    """Tells waiters that their condition is worth testing again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], Any], deadline: float | None = None) -> Any:
        """The condition's first true value, or its last false one at the deadline."""
        if not (value := condition()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if deadline is None else deadline - monotonic()):
                    while not value:
                        await self._event.wait()
                        value = condition()
        return value


class Tasks:
    """Keeps tasks alive until they end. The loop's exception handler hears of any that fail."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.finish()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.result()
