"""A drive's one queue, its threads and its measured speed, which all tenants share.

Each operation has a few *places*, and a job runs once its turn has come (see `jobs.py`) and a place
is free. Writes may take only half of the places that they share with reads. Syncs have their own,
since free space comes back only after one.

A call that hangs may be the fault of one tenant's files. So once it is *overdue*, it takes up a
place only for its own tenant, and the others get a further thread.

The queue belongs to the event loop. Only a job's `work` runs in a thread.
"""

import asyncio
import contextlib
import errno
import os
from collections import Counter, defaultdict
from functools import partial
from time import monotonic
from typing import Any

from kvstore_server.flash.device.jobs import TRANSFERS, Job, Operation, Tenant, WaitingJobs
from kvstore_server.flash.device.meter import BandwidthMeter, RecentRate
from kvstore_server.flash.device.threads import Threads
from kvstore_server.waiting import Clock

_TRANSFER_PLACES = 4
_PLACES = {
    Operation.READ: _TRANSFER_PLACES,
    Operation.WRITE: _TRANSFER_PLACES // 2,
    Operation.SYNC: 2,  # for a commit, and a write of the roster
    Operation.ASIDE: 1,
}
THREADS = _TRANSFER_PLACES + _PLACES[Operation.SYNC] + _PLACES[Operation.ASIDE]
# This counts the overdue ones too. Without such a cap, one hung drive could tie up every
# buffer and AIO queue.
MAX_TRANSFERS = 2 * _TRANSFER_PLACES
_OVERDUE_S = 0.25
_TIMER_SLACK_S = 0.005  # a timer may fire a little early


class DriveQueue:
    def __init__(self, bytes_per_s: int | None, clock: Clock) -> None:
        """`bytes_per_s` is the most that all tenants together are allowed."""
        self.meter = BandwidthMeter(bytes_per_s)  # of the present mix of reads and writes
        self.read_meter = BandwidthMeter(bytes_per_s)
        self.last_transfer_at = 0.0  # when one was last handed to a thread
        self._clock = clock
        self._threads = Threads(THREADS)
        self._waiting = WaitingJobs()
        self._running: list[Job] = []  # but for the overdue; oldest first
        self._overdue: list[Job] = []
        self._next_look: asyncio.TimerHandle | None = None
        self._reads: Counter[Tenant] = Counter()  # waiting or running, of the tenants with any
        self._read_rate = RecentRate()
        self._read_rates: dict[Tenant, RecentRate] = defaultdict(RecentRate)

    def read_bytes_per_s(self, tenant: Tenant) -> float:
        """What a tenant can expect: what other readers leave, and an equal share at least."""
        whole = self.read_meter.bytes_per_s
        if not (rivals := len(self._reads) - (tenant in self._reads)):
            return whole
        now = self._clock()
        theirs = self._read_rate.at(now) - self._read_rates[tenant].at(now)
        return max(whole - theirs, whole / (rivals + 1))

    def submit(self, job: Job) -> None:
        """Its tenant is told once it has ended, or has been dropped."""
        job.queued = self._clock()
        if job.operation is Operation.READ:
            self._reads[job.tenant] += 1
        self._waiting.add(job)
        self._dispatch()

    def withdraw(self, tenant: Tenant) -> None:
        """Drops a tenant's waiting jobs, but for those on side files."""
        for job in self._waiting.withdraw(tenant):
            self._finish(job, None)

    def measured(self, operation: Operation, count: int, start: float, end: float) -> None:
        others = [job.operation for job in (*self._running, *self._overdue) if job.metered]
        self.meter.record(count, start, end, alone=not others)
        if operation is Operation.READ:
            self.read_meter.record(count, start, end, alone=Operation.READ not in others)

    def close(self) -> None:
        """Stops the threads without waiting for them."""
        if self._next_look:
            self._next_look.cancel()
        self._threads.close()

    def _dispatch(self) -> None:
        """Starts each waiting job whose turn has come."""
        now, running = self._clock(), self._running
        while running and now - running[0].started > _OVERDUE_S:
            self._overdue.append(running.pop(0))
        while self._waiting and (job := self._waiting.take(self._is_open, self._may_start)):
            if job.needless:
                self._finish(job, None)
            else:
                self._start(job, now)
        self._threads.fit(len(running) + len(self._overdue))
        if self._waiting and running and not self._next_look:
            wait_s = running[0].started + _OVERDUE_S - now + _TIMER_SLACK_S
            self._next_look = asyncio.get_running_loop().call_later(wait_s, self._look)

    def _look(self) -> None:
        self._next_look = None
        self._dispatch()

    def _is_open(self, operation: Operation) -> bool:
        if self._overdue and operation in TRANSFERS:
            jobs = *self._running, *self._overdue
            if sum(job.operation in TRANSFERS for job in jobs) >= MAX_TRANSFERS:
                return False
        return _has_place(operation, self._running)

    def _may_start(self, job: Job) -> bool:
        own = [other for other in self._overdue if other.tenant is job.tenant]
        if own and not _has_place(job.operation, self._running + own):
            return False
        # A tenant queues only its next few jobs, so it may have none waiting just when a place is
        # free. If the place then went to one that has had more, the one with the larger jobs would
        # get most of the drive. A large transfer keeps the drive busy meanwhile.
        return not any(
            other.metered
            and other.operation is job.operation
            and self._waiting.is_ahead(job, other)
            for other in self._running
        )

    def _start(self, job: Job, now: float) -> None:
        job.started = now
        self._running.append(job)
        self._threads.submit(partial(self._work, job))
        if job.operation in TRANSFERS:
            self.last_transfer_at = now
        if job.operation is Operation.READ:
            self._read_rate.add(job.bytes, now)
            self._read_rates[job.tenant].add(job.bytes, now)

    def _work(self, job: Job) -> None:
        """Runs in a thread. It is timed here, so that a busy loop is not taken for a slow drive."""
        start = monotonic()
        try:
            outcome = job.work()
        except MemoryError:
            outcome = OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        except Exception as error:  # noqa: BLE001 (it is raised again on the loop)
            outcome = error
        with contextlib.suppress(RuntimeError):  # the job has outlasted the loop
            job.result.get_loop().call_soon_threadsafe(self._end, job, outcome, start, monotonic())

    def _end(self, job: Job, outcome: Any, start: float, end: float) -> None:
        (self._overdue if job in self._overdue else self._running).remove(job)
        if job.metered and not isinstance(outcome, Exception):
            self.measured(job.operation, job.bytes, start, end)
        self._finish(job, outcome)
        self._dispatch()

    def _finish(self, job: Job, outcome: Any) -> None:
        if job.operation is Operation.READ:
            self._reads[job.tenant] -= 1
            if not self._reads[job.tenant]:
                del self._reads[job.tenant]
        job.finish(outcome)
        job.tenant.ended(job)


def _has_place(operation: Operation, jobs: list[Job]) -> bool:
    taken = [job.operation for job in jobs]
    if operation in TRANSFERS and sum(map(taken.count, TRANSFERS)) >= _TRANSFER_PLACES:
        return False
    return taken.count(operation) < _PLACES[operation]
