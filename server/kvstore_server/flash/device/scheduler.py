"""One tenant's way to a drive's queue: it keeps the tenant's rate limit, and sees it stall."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from kvstore_server.flash.device.drive_queue import DriveQueue
from kvstore_server.flash.device.jobs import TRANSFERS, Job, Operation, WaitingJobs
from kvstore_server.waiting import Clock, Signal

MIN_METERED_BYTES = 1 << 20  # a smaller transfer shows the drive's latency, not its bandwidth
_TIMER_SLACK_S = 0.005


class DriveFailedError(Exception):
    """The drive has been taken out of the stripe."""


class Scheduler:
    def __init__(self, queue: DriveQueue, bytes_per_s: int | None, clock: Clock) -> None:
        self.queue, self._limit, self._clock = queue, bytes_per_s or math.inf, clock
        self._unpaced = WaitingJobs()  # transfers, before the rate limit
        self._paced: Job | None = None  # its turn has come, and it waits for the rate limit
        self._paced_until = 0.0
        self._submitted: list[Job] = []  # to the queue, but for those on side files
        self._failed = False
        self._busy_or_idle = Signal()

    @property
    def bytes_per_s(self) -> float:
        return min(self.queue.meter.bytes_per_s, self._limit)

    @property
    def read_bytes_per_s(self) -> float:
        return min(self.queue.read_bytes_per_s(self), self._limit)

    @property
    def idle(self) -> bool:
        return not self._submitted

    @property
    def stuck_s(self) -> float:
        """How long the oldest call has run, or a transfer has waited while no other could begin."""
        since = now = self._clock()
        for job in self._submitted:
            if job.started < math.inf:
                since = min(since, job.started)
            elif job.operation in TRANSFERS:
                since = min(since, max(job.queued, self.queue.last_transfer_at))
        return now - since

    async def run(
        self,
        operation: Operation,
        count: int,
        work: Callable[[], Any],
        wanted: Callable[[], bool] = lambda: True,
        *,
        metered: bool = False,
    ) -> Any:
        """The work's result, or None if it was no longer wanted when its turn came."""
        if self._failed:
            raise DriveFailedError
        job = Job(self, operation, count, work, wanted, metered)
        if self._limit < math.inf and operation in TRANSFERS:
            self._unpaced.add(job)
            self._pace()
        else:
            self._submit(job)
        return await job.result

    async def run_now(self, function: Callable[..., Any], *arguments: object) -> Any:
        """For a drive that is not in use: at the start, or when it has failed."""
        self._submit(job := Job(self, Operation.SYNC, 0, partial(function, *arguments)))
        return await job.result

    async def run_aside(self, function: Callable[..., Any], *arguments: object) -> Any:
        """For a side file. If the drive hangs, it ties up no thread that other work needs."""
        self.queue.submit(job := Job(self, Operation.ASIDE, 0, partial(function, *arguments)))
        return await job.result

    def ended(self, job: Job) -> None:
        if job.operation is not Operation.ASIDE:
            self._submitted.remove(job)
            if self.idle:
                self._busy_or_idle.notify()

    def fail(self) -> None:
        """Makes every job raise DriveFailedError, except reads that are running.

        Those may yet write into the arena, so their callers must keep the room until they end.
        """
        self._failed = True
        for job in *self._unpaced.withdraw(self), *filter(None, [self._paced]), *self._submitted:
            if job.operation is not Operation.READ or job.started == math.inf:
                job.finish(DriveFailedError())
        self.queue.withdraw(self)

    def resume(self) -> None:
        self._failed = False

    async def until_busy(self) -> None:
        await self._busy_or_idle.until(lambda: not self.idle)

    async def until_idle(self, timeout_s: float) -> None:
        await self._busy_or_idle.until(lambda: self.idle, timeout_s=timeout_s)

    def _pace(self) -> None:
        while not self._paced and (job := self._unpaced.take()):
            if job.needless:
                job.finish(None)
                continue
            self._paced_until = max(self._paced_until, self._clock() - _TIMER_SLACK_S)
            self._paced_until += job.bytes / self._limit
            self._paced = job
            job.result.get_loop().call_later(
                self._paced_until - self._clock(), self._end_pause, job
            )

    def _end_pause(self, job: Job) -> None:
        self._paced = None
        if not job.result.done():  # the drive may have failed, or the node may be stopping
            self._submit(job)
        self._pace()

    def _submit(self, job: Job) -> None:
        if self.idle:
            self._busy_or_idle.notify()
        self._submitted.append(job)
        self.queue.submit(job)
