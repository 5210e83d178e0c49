"""One drive's I/O queue: reads ahead of writes, within a rate limit, on the drive's own threads.

An engine waits for each read, but not for a write, whose blocks are already in RAM. So reads go
first, and writes may take only half of the threads. To keep writes from starving, each read that
passes one earns the writes some credit, and the first write goes once that covers its size. A sync
skips the queue and the limits, since free space comes back only after one.

The queue belongs to the event loop. Only a job's `work` runs in a thread.
"""

import asyncio
import errno
import os
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from threading import Semaphore
from time import monotonic
from typing import Any

from kvstore_server.host.shortage import started_threads
from kvstore_server.waiting import Signal

THREADS = 4
_MAX_RUNNING_WRITES = 2
_WRITE_SHARE = 0.25  # bytes written for each one read while both wait, so that writes never starve
_TIMER_SLACK_S = 0.005

MIN_METERED_BYTES = 1 << 20  # a smaller transfer shows the drive's latency, not its bandwidth
_SAMPLES = 5
_SAMPLE_TRANSFERS = 8
_SAMPLE_S = 1.5


class BandwidthMeter:
    """What a drive delivers, learnt from the transfers that it does anyway.

    A sample is bytes over the time in which any transfer ran. The estimate is the second best of
    the last few, so a hiccup does not move it.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or float("inf")
        self.bytes_per_s = min(self._limit, 1e9)  # until the first sample
        self.transfers = 0  # ever recorded
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._spans: list[tuple[float, float, int]] = []  # each transfer's start, end and bytes
        self._cut_short = self._spans[:]  # those of the last sample, if others were still running

    @property
    def at_limit(self) -> bool:
        return self.bytes_per_s >= self._limit

    def raise_to(self, bytes_per_s: float) -> None:
        """The drive has just shown this rate, so lower samples are out of date."""
        if bytes_per_s > self.bytes_per_s:
            self._samples, self._cut_short = deque([bytes_per_s], _SAMPLES), []
            self.bytes_per_s = min(bytes_per_s, self._limit)

    def record(self, count: int, start: float, end: float, *, alone: bool) -> None:
        """Adds a transfer that has ended. `alone` says that no other is still running.

        That is the best moment to end a sample, since no transfer's bytes are then left out of it.
        """
        self._spans.append((start, end, count))
        self.transfers += 1
        first_end = self._spans[0][1]
        if len(self._spans) >= _SAMPLE_TRANSFERS or end - first_end > _SAMPLE_S:
            self._cut_short = [] if alone else self._spans
        elif not alone:
            return
        elif self._cut_short:  # by themselves, these last few would seem to have had all its time
            self._samples.pop()
            self._spans, self._cut_short = self._cut_short + self._spans, []
        busy_s, covered = 1e-9, 0.0
        for start, end, _ in sorted(self._spans):
            busy_s += max(end - max(start, covered), 0)
            covered = max(covered, end)
        self._samples.append(sum(count for _, _, count in self._spans) / busy_s)
        self._spans = []
        second_best = min(sorted(self._samples)[-2:])
        self.bytes_per_s = min(second_best, self._limit)


class Operation(Enum):
    READ = 0
    WRITE = 1
    SYNC = 2


class DriveFailedError(Exception):
    """The drive has been taken out of the stripe."""


@dataclass(eq=False)
class _DriveJob:
    operation: Operation
    bytes: int
    work: Callable[[], Any]
    wanted: Callable[[], bool]  # asked when its turn comes
    metered: bool  # whether its time counts towards the drive's bandwidth
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    started: float = 0.0  # when it was handed to a thread


class Scheduler:
    def __init__(
        self, bytes_per_s: int | None, transfers: Semaphore, clock: Callable[[], float]
    ) -> None:
        self._bytes_per_s, self._clock = bytes_per_s, clock
        self.meter = BandwidthMeter(bytes_per_s)  # of the present mix of reads and writes
        self.read_meter = BandwidthMeter(bytes_per_s)
        # Held during each read and write. Tenants on one drive share it, to bound their total.
        self._transfers = transfers
        # The two extra threads are for syncs: a commit, and a write of the roster.
        self._threads = started_threads(THREADS + 2, "drive")
        self._side_thread = started_threads(1, "side file")
        self._reads: deque[_DriveJob] = deque()
        self._writes: deque[_DriveJob] = deque()
        self._running: list[_DriveJob] = []  # oldest first
        self._write_credit = 0.0
        self._paced_until = 0.0
        self._paced: _DriveJob | None = None  # its turn has come, and it waits for the rate limit
        self._failed = False
        self._job_ended = Signal()

    @property
    def idle(self) -> bool:
        return not self._running

    @property
    def stuck_s(self) -> float:
        """How long the oldest call into the kernel has been running."""
        return self._clock() - self._running[0].started if self._running else 0.0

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
        job = _DriveJob(operation, count, work, wanted, metered)
        if operation is Operation.SYNC:
            self._start(job)
        else:
            (self._reads if operation is Operation.READ else self._writes).append(job)
            self._dispatch()
        return await job.result

    async def run_now(self, function: Callable[..., Any], *arguments: object) -> Any:
        """For a drive that is not in use: at the start, or when it has failed."""
        work = partial(function, *arguments)
        self._start(job := _DriveJob(Operation.SYNC, 0, work, lambda: True, metered=False))
        return await job.result

    async def run_aside(self, function: Callable[..., Any], *arguments: object) -> Any:
        """For a side file. If the drive hangs, it ties up no thread that other work needs."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._side_thread, function, *arguments)

    def measured(self, operation: Operation, count: int, start: float, end: float) -> None:
        others = [job.operation for job in self._running if job.metered]
        self.meter.record(count, start, end, alone=not others)
        if operation is Operation.READ:
            self.read_meter.record(count, start, end, alone=Operation.READ not in others)

    def fail(self) -> None:
        """Makes every job raise DriveFailedError, except reads that are running.

        Those may yet write into the arena, so their callers must keep the room until they end.
        """
        self._failed = True
        running = (job for job in self._running if job.operation is not Operation.READ)
        for job in *self._reads, *self._writes, *running, *filter(None, [self._paced]):
            _finish(job, DriveFailedError())
        self._reads.clear()
        self._writes.clear()

    def resume(self) -> None:
        self._failed = False

    async def until_idle(self, timeout_s: float) -> None:
        await self._job_ended.until(lambda: self.idle, timeout_s=timeout_s)

    def close(self) -> bool:
        """Stops the threads without waiting for them. Returns False if a job is still running."""
        for threads in self._threads, self._side_thread:
            threads.shutdown(wait=False)
        return self.idle

    def _dispatch(self) -> None:
        """Starts each queued job whose turn has come."""
        while not self._paced and (job := self._next()):
            if job.result.cancelled() or not job.wanted():
                _finish(job, None)
            elif self._bytes_per_s:
                self._paced_until = max(self._paced_until, self._clock() - _TIMER_SLACK_S)
                self._paced_until += job.bytes / self._bytes_per_s
                self._paced = job
                job.result.get_loop().call_later(
                    self._paced_until - self._clock(), self._start_paced, job
                )
            else:
                self._start(job)

    def _start_paced(self, job: _DriveJob) -> None:
        self._paced = None
        if not job.result.done():  # the drive may have failed, or the node may be stopping
            self._start(job)
        self._dispatch()

    def _next(self) -> _DriveJob | None:
        operations = [job.operation for job in self._running]
        if len(operations) - operations.count(Operation.SYNC) >= THREADS:
            return None
        may_write = self._writes and operations.count(Operation.WRITE) < _MAX_RUNNING_WRITES
        if may_write and (not self._reads or self._write_credit >= self._writes[0].bytes):
            self._write_credit = 0.0
            return self._writes.popleft()
        if not self._reads:
            return None
        self._write_credit += _WRITE_SHARE * self._reads[0].bytes * bool(self._writes)
        return self._reads.popleft()

    def _start(self, job: _DriveJob) -> None:
        job.started = self._clock()
        self._running.append(job)
        self._threads.submit(self._work, job)

    def _work(self, job: _DriveJob) -> None:
        """Runs in a thread. It is timed here, so that a busy loop is not taken for a slow drive."""
        start = monotonic()
        try:
            with nullcontext() if job.operation is Operation.SYNC else self._transfers:
                outcome = job.work()
        except MemoryError:
            outcome = OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        except Exception as error:  # noqa: BLE001 (it is raised again on the loop)
            outcome = error
        # If the job has outlasted the loop, this raises, and the executor drops the error.
        job.result.get_loop().call_soon_threadsafe(self._end, job, outcome, start, monotonic())

    def _end(self, job: _DriveJob, outcome: Any, start: float, end: float) -> None:
        self._running.remove(job)
        if job.metered and not isinstance(outcome, Exception):
            self.measured(job.operation, job.bytes, start, end)
        _finish(job, outcome)
        self._dispatch()
        self._job_ended.notify()


def _finish(job: _DriveJob, outcome: Any) -> None:
    if job.result.done():
        return
    if isinstance(outcome, BaseException):
        job.result.set_exception(outcome)
    else:
        job.result.set_result(outcome)
