"""A node of a cluster: whether it is up, and the threads that carry calls to it."""

import math
import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
from time import monotonic, sleep
from typing import Any

from kvstore import Keys, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.asking import masking
from kvstore_client.cluster.missed import MissedDeletes
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer
from kvstore_client.node import Node
from kvstore_client.node_client import NodeClient
from kvstore_client.threads import submit

PROBE_EVERY_S = 0.5
PROBE_S = 1.0  # a node that takes longer to say hello is down
_FIRST_PROBE_S = 4.0  # it may have to try several lanes
_CATCH_UP_S = 10.0
_THREADS = 32  # each node has its own, so that a frozen one cannot use up another's

Work = Callable[[NodeClient, Deadline], Any]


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

    def run(self, work: Work, deadline: Deadline) -> Any:
        """None if the node is down. Cancels the deadline if it is found down meanwhile."""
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

    def submit(self, work: Work, deadline: Deadline) -> futures.Future[Any]:
        return submit(self._threads, partial(self.run, work, deadline))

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
            while self._running:  # on callers' threads, where a closed node would raise
                sleep(0.01)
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
            if masking(protocol.DELETE, keys.digests).ask(self.node, Deadline(_CATCH_UP_S)) is None:
                return False
            for delete in deletes:
                delete.done_by.add(hello.node_id)

    def _interrupt(self) -> None:
        for deadline in self._running.copy():
            deadline.cancel()
