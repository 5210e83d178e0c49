"""One drive's I/O queue: reads ahead of writes, within a rate limit, on the drive's own threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from time import monotonic
from typing import Any

from kvstore_server.waiting import Signal

THREADS = 4
_WRITERS = 2
_WRITE_SHARE = 0.25  # bytes written for each one read while both wait, so that writes never starve
_TIMER_SLACK_S = 0.005

LEAST_METERED_BYTES = 1 << 20  # a smaller transfer shows the drive's latency, not its bandwidth
_SAMPLES = 5
_SAMPLE_TRANSFERS = 8
_SAMPLE_S = 1.5


class Meter:
    """What a drive delivers, learnt from the transfers that it does anyway.

    A sample is bytes over the time in which any transfer ran. The estimate is the second best of
    the last few, so a hiccup does not move it.
    """

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or float("inf")
        self.bytes_per_s = min(self._limit, 1e9)  # until the first sample
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._spans: list[tuple[float, float]] = []
        self._bytes = 0

    def record(self, count: int, start: float, end: float, *, alone: bool) -> None:
        """`alone` says that no other transfer is running, so that none is half counted."""
        self._spans.append((start, end))
        self._bytes += count
        if alone or len(self._spans) >= _SAMPLE_TRANSFERS or end - self._spans[0][1] > _SAMPLE_S:
            busy_s, covered = 1e-9, 0.0
            for start, end in sorted(self._spans):
                busy_s += max(end - max(start, covered), 0)
                covered = max(covered, end)
            self._samples.append(self._bytes / busy_s)
            self._spans, self._bytes = [], 0
            self.bytes_per_s = min(sorted(self._samples)[-2:][0], self._limit)


class Kind(Enum):
    READ = 0
    WRITE = 1
    SYNC = 2


class DriveFailedError(Exception):
    """The drive has been taken out of the stripe."""


@dataclass(eq=False)
class _Job:
    kind: Kind
    bytes: int
    work: Callable[[], Any]
    wanted: Callable[[], bool]
    metered: bool
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    started: float = 0.0
    span: tuple[float, float] = (0.0, 0.0)

    def run(self, turn: AbstractContextManager[object]) -> Any:
        """Timed in its thread, so that a busy loop is not taken for a slow drive."""
        start = monotonic()
        with nullcontext() if self.kind is Kind.SYNC else turn:
            outcome = self.work()
        self.span = start, monotonic()
        return outcome


class Scheduler:
    def __init__(self, bytes_per_s: int | None) -> None:
        self._bytes_per_s = bytes_per_s
        self.meter = Meter(bytes_per_s)  # of the present mix of reads and writes
        self.read_meter = Meter(bytes_per_s)
        self.turns: AbstractContextManager[object] = nullcontext()  # shared with other tenants
        self._threads = ThreadPoolExecutor(THREADS + 2, "drive")  # for a commit and a roster too
        self._reads: deque[_Job] = deque()
        self._writes: deque[_Job] = deque()
        self._running: list[_Job] = []  # oldest first
        self._write_credit = 0.0
        self._paced_until = 0.0
        self._failed = False
        self._changed = Signal()

    @property
    def stuck_s(self) -> float:
        """How long the oldest call into the kernel has been running."""
        return monotonic() - self._running[0].started if self._running else 0.0

    async def run(
        self,
        kind: Kind,
        count: int,
        work: Callable[[], Any],
        wanted: Callable[[], bool] = lambda: True,
        *,
        metered: bool = False,
    ) -> Any:
        """The work's result, or None if it was no longer wanted when its turn came."""
        if self._failed:
            raise DriveFailedError
        job = _Job(kind, count, work, wanted, metered)
        if kind is Kind.SYNC:
            self._start(job)
        else:
            (self._reads if kind is Kind.READ else self._writes).append(job)
            self._changed.notify()
        return await job.result

    async def dispatch(self) -> None:
        while True:
            job = await self._changed.until(self._next)
            if not job.wanted():
                _settle(job, None)
                continue
            if self._bytes_per_s:
                self._paced_until = max(self._paced_until, monotonic() - _TIMER_SLACK_S)
                self._paced_until += job.bytes / self._bytes_per_s
                await asyncio.sleep(self._paced_until - monotonic())
            self._start(job)

    def measured(self, kind: Kind, count: int, start: float, end: float) -> None:
        others = [job.kind for job in self._running if job.metered]
        self.meter.record(count, start, end, alone=not others)
        if kind is Kind.READ:
            self.read_meter.record(count, start, end, alone=Kind.READ not in others)

    def fail(self) -> None:
        """Ends all waits but those for running reads, which may yet write into the arena."""
        self._failed = True
        running = (job for job in self._running if job.kind is not Kind.READ)
        for job in *self._reads, *self._writes, *running:
            _settle(job, DriveFailedError())
        self._reads.clear()
        self._writes.clear()

    async def until_idle(self, deadline: float) -> None:
        await self._changed.until(lambda: not self._running, deadline)

    def close(self) -> bool:
        """False if a call is still running."""
        self._threads.shutdown(wait=False)
        return not self._running

    def _next(self) -> _Job | None:
        kinds = [job.kind for job in self._running]
        if len(kinds) - kinds.count(Kind.SYNC) >= THREADS:
            return None
        may_write = self._writes and kinds.count(Kind.WRITE) < _WRITERS
        if may_write and (not self._reads or self._write_credit >= self._writes[0].bytes):
            self._write_credit = 0.0
            return self._writes.popleft()
        if not self._reads:
            return None
        self._write_credit += _WRITE_SHARE * self._reads[0].bytes * bool(self._writes)
        return self._reads.popleft()

    def _start(self, job: _Job) -> None:
        if self._failed:
            _settle(job, DriveFailedError())
            return

        def ended(future: asyncio.Future[Any]) -> None:
            self._running.remove(job)
            if job.metered and not future.exception():
                self.measured(job.kind, job.bytes, *job.span)
            _settle(job, future.exception() or future.result())
            self._changed.notify()

        job.started = monotonic()
        self._running.append(job)
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._threads, job.run, self.turns).add_done_callback(ended)


def _settle(job: _Job, outcome: Any) -> None:
    if job.result.done():
        return
    if isinstance(outcome, BaseException):
        job.result.set_exception(outcome)
    else:
        job.result.set_result(outcome)
