"""A worker process that is handed requests ahead of time, and starts each when it is due."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from time import monotonic
from typing import Any

from kvstore_cli.load.records import Log
from kvstore_cli.load.users import Request
from kvstore_cli.traffic.workers import Worker, call_all


class RequestSender:
    """The command's calls come on the main thread, and all else runs on a loop beside it."""

    def __init__(self) -> None:
        self.log = Log()
        self.loop = asyncio.new_event_loop()
        self._tasks: set[Future[None]] = set()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def serve(self, request: Request) -> None:
        raise NotImplementedError

    def submit(self, requests: list[Request]) -> None:
        for request in requests:
            self.loop.call_soon_threadsafe(self._start_when_due, request)

    def collect(self) -> Log:
        """All that has happened since the last call."""
        return asyncio.run_coroutine_threadsafe(self._swap_log(), self.loop).result()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.run_coroutine_threadsafe(work, self.loop))

    def _start_when_due(self, request: Request) -> None:
        self.loop.call_later(request.due - monotonic(), lambda: self.spawn(self.serve(request)))

    async def _swap_log(self) -> Log:
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()  # raises a task's error, or the command would wait for ever for a sample
        log, self.log = self.log, Log()
        return log


def send_requests(workers: list[Worker], requests: list[Request]) -> None:
    """Each engine has one worker."""
    for number, worker in enumerate(workers):
        worker.send(RequestSender.submit, [each for each in requests if each.engine == number])
    for worker in workers:
        worker.receive()


def gather(workers: list[Worker], log: Log) -> None:
    for latest in call_all(workers, RequestSender.collect):
        log.add(latest)
