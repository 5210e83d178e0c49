"""The jobs that wait for a drive, and their order. It does no I/O.

An engine waits for each read, but not for a write, whose blocks are already in RAM. So reads go
first. To keep writes from starving, each read that passes one earns the writes some credit, and the
next write goes once that covers its size.

Among the jobs of one operation, tenants take turns by bytes: the one that has had least goes next.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol

_WRITE_SHARE = 0.25  # bytes written for each one read while both wait
_LEAST_COST_BYTES = 64 << 10  # even a job that moves nothing takes the drive's time


class Operation(IntEnum):
    READ = 1
    WRITE = 2
    SYNC = 3  # or any other upkeep of a drive's own files
    ASIDE = 4  # on a side file


TRANSFERS = Operation.READ, Operation.WRITE


class Tenant(Protocol):
    def ended(self, job: "Job") -> None:
        """The job has left the drive's queue, and no thread has it any more."""


@dataclass(eq=False, slots=True)
class Job:
    tenant: Tenant
    operation: Operation
    bytes: int
    work: Callable[[], Any]
    wanted: Callable[[], bool] = lambda: True  # asked when its turn comes
    metered: bool = False  # whether its time counts towards the drive's bandwidth
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    queued: float = 0.0  # when it came to the drive's queue
    started: float = math.inf  # when it was handed to a thread

    @property
    def needless(self) -> bool:
        return self.result.done() or not self.wanted()

    def finish(self, outcome: Any) -> None:
        if self.result.done():
            return
        if isinstance(outcome, BaseException):
            self.result.set_exception(outcome)
        else:
            self.result.set_result(outcome)


class _Turns:
    """The jobs of one operation, in start-time fair queuing."""

    def __init__(self) -> None:
        self.jobs: dict[Tenant, deque[Job]] = {}  # of the tenants that have any
        self.served: dict[Tenant, int] = defaultdict(int)  # bytes, by tenant
        self._level = 0  # a tenant that has been idle is raised to this, and so saves nothing up

    def first(self, may_start: Callable[[Job], bool]) -> Job | None:
        for tenant in sorted(self.jobs, key=self.served.__getitem__):
            if may_start(job := self.jobs[tenant][0]):
                return job
        return None

    def take(self, job: Job) -> None:
        (jobs := self.jobs[job.tenant]).popleft()
        if not jobs:
            del self.jobs[job.tenant]
        self._level = max(self._level, self.served[job.tenant])
        self.served[job.tenant] = self._level + max(job.bytes, _LEAST_COST_BYTES)


class WaitingJobs:
    def __init__(self) -> None:
        self._turns = {operation: _Turns() for operation in Operation}
        self._count = 0
        self._write_credit = 0.0

    def __len__(self) -> int:
        return self._count

    def add(self, job: Job) -> None:
        self._turns[job.operation].jobs.setdefault(job.tenant, deque()).append(job)
        self._count += 1

    def is_ahead(self, job: Job, of: Job) -> bool:
        """Whether one job's tenant has had more of its operation than another's."""
        served = self._turns[job.operation].served
        return served[job.tenant] > served[of.tenant]

    def take(
        self,
        is_open: Callable[[Operation], bool] = lambda _: True,
        may_start: Callable[[Job], bool] = lambda _: True,
    ) -> Job | None:
        """The next job, of those whose operation `is_open` and that `may_start`."""
        read, write, sync, aside = (
            turns.first(may_start) if turns.jobs and is_open(operation) else None
            for operation, turns in self._turns.items()
        )
        write_is_due = write and self._write_credit >= write.bytes
        if not (job := sync or aside or (write if write_is_due else read or write)):
            return None
        if job is write:
            self._write_credit = 0.0
        elif job is read and self._turns[Operation.WRITE].jobs:
            self._write_credit += _WRITE_SHARE * job.bytes
        self._turns[job.operation].take(job)
        self._count -= 1
        return job

    def withdraw(self, tenant: Tenant) -> list[Job]:
        """Takes out all of a tenant's jobs, but for those on side files."""
        operations = *TRANSFERS, Operation.SYNC
        jobs = [job for each in operations for job in self._turns[each].jobs.pop(tenant, ())]
        self._count -= len(jobs)
        return jobs
