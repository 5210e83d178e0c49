"""Work on several nodes at once.

Handing work to a thread costs more than a small call does. So the caller's thread does what it can
by itself, and the nodes' threads take only what is large, or has turned out to be slow.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent import futures
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from kvstore_client.deadline import Deadline
from kvstore_client.node.queries import Query
from kvstore_client.node.remote import Checkout
from kvstore_client.routing import watchdog
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.threads import fulfil, submit

T = TypeVar("T")

BRIEF_S = 0.02  # how long the caller's own thread waits for an answer
_FEW_NODES = 4
_TURNS_S = 0.002  # how long jobs may wait for their turn on the caller's thread
_TURNS_BYTES = 1 << 20  # more than this moves sooner in parallel


class Job(Generic[T]):
    """Some work on one node. It has a deadline of its own, so that it can be cancelled alone."""

    __slots__ = ("_call", "deadline", "future", "node")

    def __init__(
        self, node: ProbedNode, work: Callable[[Deadline], T | None], deadline: Deadline
    ) -> None:
        self.node, self.deadline = node, deadline.branch()
        self.future: futures.Future[T | None] = futures.Future()
        self._call = partial(node.while_up, work, self.deadline)

    @property
    def done(self) -> bool:
        return self.future.done()

    def result(self) -> T | None:
        """None unless it has run to its end. Raises what it raised."""
        return self.future.result() if self.done and not self.future.cancelled() else None

    def run(self) -> None:
        """On this thread."""
        fulfil(self.future, self._call)
        self.result()

    def start(self) -> None:
        """On one of the node's threads."""
        submit(self.node.threads, self._call, self.future)

    def cancel(self) -> None:
        """If it has begun, it may run on for a moment."""
        self.deadline.cancel()
        self.future.cancel()


def ask_all(queries: Mapping[ProbedNode, Query[T]], deadline: Deadline) -> dict[ProbedNode, T]:
    """The answers that come before the deadline."""
    if len(queries) == 1:  # nothing else needs this thread
        ((node, query),) = queries.items()
        answer = node.while_up(partial(query.ask, node), deadline.branch())
        return {} if answer is None else {node: answer}
    answers, late = ask_briefly(queries.items(), deadline)
    try:
        wait_for_all(late, deadline)
    finally:
        stop(late)
    return answers | _results(late)


def ask_briefly(
    queries: Iterable[tuple[ProbedNode, Query[T]]],
    deadline: Deadline,
    patience_s: float = BRIEF_S,
    silent: Collection[ProbedNode] = (),
) -> tuple[dict[ProbedNode, T], list[Job[T]]]:
    """The answers that come within `patience_s`, and jobs that wait on for the others.

    No time is spent on the `silent` nodes.
    """
    patience = deadline.branch(patience_s)
    answers: dict[ProbedNode, T] = {}
    late: list[Job[T]] = []
    sent: deque[tuple[ProbedNode, Query[T], Checkout]] = deque()
    try:
        for node, query in queries:
            if not (node.whole.down or node in silent) and (checkout := query.send(node)):
                sent.append((node, query, checkout))
            else:
                late.append(_ask_on_a_thread(node, query, deadline))
        order_for_waiting(sent)
        while sent:
            has_reply = sent[0][2].connection.has_reply(patience)
            node, query, checkout = sent.popleft()
            if not has_reply:
                late.append(_ask_on_a_thread(node, query, deadline, checkout))
            elif (answer := query.ask(node, deadline, checkout)) is not None:
                answers[node] = answer
    finally:
        for *_, checkout in sent:  # left only by an interrupt
            checkout.connection.close()
    wait_for_all((job for job in late if job.node not in silent), patience)
    return answers, late


def order_for_waiting(sent: deque[Any]) -> None:
    """Takes tuples that end in a `Checkout`, in the order in which their requests were sent.

    The replies of many nodes take long together, and a wait for each would burn the CPU. So the
    last is awaited first, asleep. The others have usually come by then.
    """
    if len(sent) > _FEW_NODES:
        sent.rotate()
        for entry in sent:
            entry[-1].connection.stop_polling()


def run_all(
    work: Mapping[ProbedNode, Callable[[Deadline], T]], size_bytes: int, deadline: Deadline
) -> dict[ProbedNode, T]:
    """The result from each node that was up. No thread is still at any on return."""
    jobs = [Job(node, one, deadline) for node, one in work.items()]
    try:
        take_turns(jobs, size_bytes, partial(wait_for_all, jobs, deadline), deadline)
    finally:
        stop(jobs)
    return _results(jobs)


def take_turns(
    jobs: list[Job[T]], size_bytes: int, supervise: Callable[[], None], deadline: Deadline
) -> None:
    """Runs the jobs on this thread, the last first, and then `supervise`, which waits for them.

    Jobs that would wait long for their turn go to their nodes' threads. If this thread is held up
    in one, another starts the rest and runs `supervise` in its place. That runs only once.
    """
    turns_end = monotonic() + (_TURNS_S if size_bytes <= _TURNS_BYTES else 0)
    waiting = deque(jobs)

    def start_the_rest() -> None:
        for job in _take_each(waiting):
            job.start()

    def step_in() -> None:
        start_the_rest()
        supervise()

    deputy = watchdog.arm(step_in)
    try:
        for job in _take_each(waiting):
            if monotonic() >= turns_end:
                start_the_rest()
            job.run()
        if watchdog.disarm(deputy):
            supervise()
        else:
            deputy.result()
    except BaseException:  # such as Ctrl-C
        deadline.cancel()
        if not watchdog.disarm(deputy):
            futures.wait([deputy])
        raise


def wait_for_one(jobs: Iterable[Job[Any]], deadline: Deadline, until: float = math.inf) -> bool:
    """Returns when one of these has ended, or sooner. False once there is no time left."""
    try:
        wait_s = min(deadline.next_wait_s(), until - monotonic())
    except TimeoutError:
        return False
    futures.wait([job.future for job in jobs], max(wait_s, 0), futures.FIRST_COMPLETED)
    return wait_s > 0


def wait_for_all(jobs: Iterable[Job[Any]], deadline: Deadline) -> None:
    for job in jobs:
        while not job.done and wait_for_one([job], deadline):
            pass


def stop(jobs: Iterable[Job[Any]]) -> None:
    """Once this returns, no thread is still at these jobs."""
    unfinished = [job for job in jobs if not job.done]
    for job in unfinished:
        job.cancel()
    if running := [job.future for job in unfinished if not job.future.cancelled()]:
        futures.wait(running)


def _results(jobs: Iterable[Job[T]]) -> dict[ProbedNode, T]:
    return {job.node: result for job in jobs if (result := job.result()) is not None}


def _take_each(waiting: deque[Job[T]]) -> Iterator[Job[T]]:
    """Two threads may take from one queue, and each job goes to only one."""
    while True:
        try:
            yield waiting.pop()
        except IndexError:
            return


def _ask_on_a_thread(
    node: ProbedNode, query: Query[T], deadline: Deadline, sent: Checkout | None = None
) -> Job[T]:
    return go_on_in_a_thread(node, partial(query.ask, node, sent=sent), deadline, sent)


def go_on_in_a_thread(
    node: ProbedNode,
    work: Callable[[Deadline], T | None],
    deadline: Deadline,
    sent: Checkout | None,
) -> Job[T]:
    """Starts work that takes the reply to a request, if that was `sent` ahead."""
    job: Job[T] = Job(node, work, deadline)

    def close_if_unused(future: futures.Future[T | None]) -> None:
        """A job that is cancelled, or whose node is down, never gets to its connection."""
        if sent and (future.cancelled() or future.exception() or future.result() is None):
            sent.connection.close()

    job.future.add_done_callback(close_if_unused)
    job.start()
    return job
