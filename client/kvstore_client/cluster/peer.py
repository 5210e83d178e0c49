"""A node of a cluster: whether it is up, and the threads that carry calls to it."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from time import monotonic
from typing import Any

from kvstore import Keys, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.cluster.missed import MissedDeletes
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer
from kvstore_client.node import Node
from kvstore_client.node_client import NodeClient

PROBE_EVERY_S = 0.5
PROBE_S = 1.0  # a node that takes longer to say hello is down
_FIRST_PROBE_S = 4.0  # it may have to try several lanes
_CATCH_UP_S = 10.0
_THREADS = 32  # each node has its own, so that a frozen one cannot use up another's

Work = Callable[[NodeClient, Deadline], Any]


class Job:
    """Work on a peer's thread. Its result is None if it never ran."""

    def __init__(self, future: futures.Future[Any], deadline: Deadline) -> None:
        self.future, self.deadline = future, deadline

    @property
    def done(self) -> bool:
        return self.future.done()

    @property
    def result(self) -> Any:
        return self.future.result() if self.done and not self.future.cancelled() else None


def wait_for_one(jobs: Iterable[Job], deadline: Deadline, until: float = math.inf) -> bool:
    """Returns when one of these has ended, or sooner. False once there is no time left."""
    try:
        wait_s = min(deadline.next_wait_s(), until - monotonic())
    except TimeoutError:
        return False
    futures.wait([job.future for job in jobs], max(wait_s, 0), futures.FIRST_COMPLETED)
    return wait_s > 0


def wait_for_all(jobs: Iterable[Job], deadline: Deadline, until: float = math.inf) -> None:
    for job in jobs:
        while not job.done and wait_for_one([job], deadline, until):
            pass


def stop(jobs: Iterable[Job]) -> None:
    """Once this returns, no thread is still at these jobs."""
    running = [job for job in jobs if not job.done and not job.future.cancel()]
    for job in running:
        job.deadline.cancel()
    futures.wait([job.future for job in running])


def finish(jobs: list[Job], deadline: Deadline) -> None:
    try:
        wait_for_all(jobs, deadline)
    finally:
        stop(jobs)


class Peer:
    """A thread of its own probes the node. Calls never wait for one that it has found down."""

    def __init__(
        self, address: str, dialer: Dialer, missed: MissedDeletes, changed: Callable[[], None]
    ) -> None:
        self.address = address
        self.node = Node(address, dialer)
        self.hello = pb.HelloReply()
        self.down = False
        self.retired = False
        self.listed_until = math.inf
        self._client = NodeClient(self.node)
        self._missed, self._changed = missed, changed
        self._threads = futures.ThreadPoolExecutor(_THREADS, "kvstore")
        self._running: set[Deadline] = set()
        self._wake = threading.Event()
        threading.Thread(target=self._watch, name="kvstore", daemon=True).start()

    @property
    def up(self) -> bool:
        """Until the first probe ends, a node is neither up nor down."""
        return bool(self.hello.node_id) and not self.down

    def start(self, work: Work, deadline: Deadline) -> Job:
        own = deadline.branch()
        try:
            return Job(self._threads.submit(self._run, work, own), own)
        except RuntimeError:  # this peer has retired, or the interpreter is exiting
            never: futures.Future[None] = futures.Future()
            never.set_result(None)
            return Job(never, own)

    def distrust(self) -> None:
        """Keeps calls away until the next probe, which is now."""
        with self._missed.lock:
            news, self.down = not self.down, True
        if news:
            self._changed()
            self._wake.set()

    def close(self) -> None:
        self.retired = True
        self._wake.set()
        self._interrupt()
        self.node.close()

    def _run(self, work: Work, deadline: Deadline) -> Any:
        self._running.add(deadline)
        try:
            if self.down:
                return None
            result = work(self._client, deadline)
            if self.node.lost:
                self.distrust()
            return result
        finally:
            self._running.discard(deadline)

    def _watch(self) -> None:
        try:
            while not self.retired:
                self._probe()
                overdue = monotonic() > self.listed_until and not self.hello.draining
                if overdue or (self.down and self.listed_until < math.inf):
                    break
                self._wake.wait(PROBE_EVERY_S)
                self._wake.clear()
        except ValueError:  # the client was closed during a probe
            if not self.retired:
                raise
        finally:
            self.retired = self.down = True
            self._changed()
            self._interrupt()
            self._threads.shutdown()
            self.node.close()

    def _probe(self) -> None:
        before = self.down, self.hello
        request = pb.HelloRequest(protocol=protocol.VERSION)
        deadline = Deadline(PROBE_S if self.up or self.down else _FIRST_PROBE_S)
        hello = self.node.call(protocol.HELLO, request, deadline)
        if hello and self.up and hello.run_id == self.hello.run_id:
            self.hello = hello
        elif not (hello and self._admit(hello)):
            self.down = True
            self._interrupt()
        if before != (self.down, self.hello):
            self._changed()

    def _admit(self, hello: pb.HelloReply) -> bool:
        """Marks the node up, once it has had the deletes that it missed."""
        while True:
            with self._missed.lock:
                if not (deletes := self._missed.of(hello.node_id)):
                    self.hello, self.down = hello, False
                    return True
            keys = Keys.join(delete.keys for delete in deletes)
            if not self._client.try_to_ask(protocol.DELETE, keys, Deadline(_CATCH_UP_S))[1]:
                return False
            for delete in deletes:
                delete.done_by.add(hello.node_id)

    def _interrupt(self) -> None:
        for deadline in self._running.copy():
            deadline.cancel()
