"""Work on several nodes at once.

Handing work to a thread costs more than a small call does. So the caller's thread does what it can
by itself, and the peers' threads take only what is large, or has turned out to be slow.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from functools import partial
from time import monotonic
from typing import Any

from kvstore_client.asking import Question
from kvstore_client.cluster.peer import Peer, Work
from kvstore_client.deadline import Deadline
from kvstore_client.node import Taken
from kvstore_client.node_client import NodeClient

_TURNS_S = 0.002  # for which jobs may wait for their turn on the caller's thread
_TURNS_BYTES = 1 << 20  # more than this moves sooner in parallel


class Job:
    """Its result is None if it never ran."""

    __slots__ = ("_ended", "_result", "_work", "deadline", "future", "peer")

    def __init__(self, peer: Peer, work: Work, deadline: Deadline) -> None:
        self.peer, self._work, self.deadline = peer, work, deadline.branch()
        self.future: futures.Future[Any] | None = None
        self._ended, self._result = False, None

    @property
    def done(self) -> bool:
        return self.future.done() if self.future else self._ended

    @property
    def result(self) -> Any:
        if (future := self.future) and future.done() and not future.cancelled():
            return future.result()
        return self._result

    def run(self, attend: Callable[[], float] | None = None) -> None:
        """On this thread. `attend` is as in `Deadline.meanwhile`."""
        try:
            self.deadline.meanwhile(attend)
            self._result = self.peer.run(self._work, self.deadline)
        finally:
            self._ended = True
            self.deadline.meanwhile(None)  # a cycle, which would keep the caller's buffers alive

    def start(self) -> "futures.Future[Any]":
        """On one of the peer's."""
        self.future = self.peer.submit(self._work, self.deadline)
        return self.future

    def withdraw(self) -> None:
        self.deadline.withdraw()
        if self.future:
            self.future.cancel()


def take_turns(
    jobs: list[Job], size_bytes: int = 0, attend: Callable[[], float] = lambda: math.inf
) -> None:
    """Runs or starts each job, the last first. Once all have begun, waits are used to `attend`."""
    turns_end = monotonic() + (_TURNS_S if size_bytes <= _TURNS_BYTES else 0)
    waiting: deque[Job] = deque()
    for job in jobs:
        if job.peer.node.waits_in_ticks:
            waiting.append(job)
        else:
            job.start()

    def hand_over() -> float:
        if waiting and monotonic() < turns_end:
            return turns_end
        while waiting:
            waiting.popleft().start()
        return attend()

    while waiting:
        waiting.pop().run(hand_over)


def on_each(work: dict[Peer, Work], deadline: Deadline, size_bytes: int = 0) -> dict[Peer, Any]:
    """Each one's result. No thread is still at any on return."""
    jobs = [Job(peer, one, deadline) for peer, one in work.items()]
    try:
        take_turns(jobs, size_bytes)
    except BaseException:
        stop(jobs)
        raise
    finish(jobs, deadline)
    return {job.peer: job.result for job in jobs}


def ask_each(
    questions: Iterable[tuple[Peer, Question[Any]]],
    deadline: Deadline,
    patience_s: float,
    silent: Collection[Peer] = (),
) -> list[Job]:
    """Sends them all, and then takes the answers that come in time. Threads wait for the rest.

    No time is spent on the `silent` peers.
    """
    jobs, patience = [], deadline.branch(patience_s)
    sent: list[tuple[Job, Taken]] = []
    try:
        for peer, question in questions:
            taken = None if peer.down or peer in silent else question.send_ahead(peer.node)
            jobs.append(job := Job(peer, partial(_ask, question, taken), deadline))
            if taken:
                sent.append((job, taken))
            else:
                job.start()
        for job, taken in sent:
            if taken.connection.has_reply(patience):
                job.run()
    finally:
        for job, taken in sent:
            if not job.done or job.result is None:
                _pass_on(job, taken)
    wait_for_all((job for job in jobs if job.peer not in silent), patience)
    return jobs


def wait_for_one(jobs: Iterable[Job], deadline: Deadline, until: float = math.inf) -> bool:
    """Returns when one of these has ended, or sooner. False once there is no time left."""
    try:
        wait_s = min(deadline.next_wait_s(), until - monotonic())
    except TimeoutError:
        return False
    started = [job.future for job in jobs if job.future]
    futures.wait(started, max(wait_s, 0), futures.FIRST_COMPLETED)
    return wait_s > 0


def wait_for_all(jobs: Iterable[Job], deadline: Deadline) -> None:
    for job in jobs:
        while not job.done and wait_for_one([job], deadline):
            pass


def stop(jobs: Iterable[Job]) -> None:
    """Once this returns, no thread is still at these jobs."""
    running = []
    for job in jobs:
        if job.future and not job.future.done() and not job.future.cancel():
            job.deadline.cancel()
            running.append(job.future)
    if running:
        futures.wait(running)


def finish(jobs: list[Job], deadline: Deadline) -> None:
    try:
        wait_for_all(jobs, deadline)
    finally:
        stop(jobs)


def _ask(question: Question[Any], taken: Taken | None, node: NodeClient, deadline: Deadline) -> Any:
    return question.ask(node.node, deadline, taken)


def _pass_on(job: Job, taken: Taken) -> None:
    """A job whose peer goes down never runs, which would leave its connection open."""

    def close_if_unused(_: object = None) -> None:
        if job.result is None:
            taken.connection.close()

    if job.done:
        close_if_unused()
    else:
        job.start().add_done_callback(close_if_unused)
