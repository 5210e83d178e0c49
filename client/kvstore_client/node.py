"""One node as the client sees it. This is the one place that turns its failures into misses."""

import logging
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from kvstore import AccessError, ProtocolError, system
from kvstore.arrays import Array, batches, total
from kvstore.protocol import Method
from kvstore_client import metrics
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer
from kvstore_client.lanes import Connection
from kvstore_client.lanes.framed import FramedConnection, FramedLane
from kvstore_client.session import Session
from kvstore_client.threads import submit

log = logging.getLogger(__name__)

T = TypeVar("T")

STREAMS = min(system.usable_cores(), 8)  # threads that a large batch is spread over
_LEAST_SHARE_BYTES = 2 << 20  # a smaller share is not worth another thread
_QUIET_S = 10.0  # between two warnings of one kind

_nodes: "weakref.WeakSet[Node]" = weakref.WeakSet()


class Taken(NamedTuple):
    session: Session
    connection: FramedConnection


class Node:
    def __init__(self, address: str, dialer: Dialer) -> None:
        self.address = address
        self.problems: Counter[str] = Counter()
        self.last_problem = ""
        self.denial = ""  # why the node refused the token, until it accepts one
        self.dialer = dialer
        self._closed = False
        self._warned: dict[str, float] = {}
        self._session: Session | None = None
        self._start_afresh()
        _nodes.add(self)

    @property
    def shares_memory(self) -> bool:
        return bool((session := self._session) and (lane := session.lane) and lane.arena)

    @property
    def waits_in_ticks(self) -> bool:
        """Whether `Deadline.meanwhile` would work during a call. A gRPC call has one long wait."""
        return bool((session := self._session) and isinstance(session.lane, FramedLane))

    @property
    def lost(self) -> bool:
        """Whether the node has gone, or could not be reached, since it was last called."""
        return bool((session := self._session) and session.ended)

    def take_idle(self) -> Taken | None:
        """A connection to send a request ahead on. Pass it to `run`, or close it."""
        if (session := self._session) and (connection := session.take_idle()):
            if isinstance(connection, FramedConnection):
                return Taken(session, connection)
            session.give(connection)
        return None

    def run(
        self,
        work: Callable[[Session, Connection], T],
        deadline: Deadline,
        taken: Taken | None = None,
    ) -> T | None:
        """The work's result, or None."""
        if (outcome := self.run_and_keep(work, deadline, taken)) is None:
            return None
        result, session, connection = outcome
        session.give(connection)
        return result

    def run_and_keep(
        self,
        work: Callable[[Session, Connection], T],
        deadline: Deadline,
        taken: Taken | None = None,
    ) -> tuple[T, Session, Connection] | None:
        """Like `run`, but the caller gives the connection back to the session, or closes it."""
        # A connection that lay idle may be to an earlier run of the node, so try a second one.
        for second_try in False, True:
            connection: Connection | None
            session, connection = taken or (self._live_session(), None)
            taken, replies = None, 0
            try:
                connection = connection or session.take(deadline)
                replies = connection.replies
                outcome = work(session, connection), session, connection
                connection, self.denial = None, ""
                return outcome
            except AccessError as error:
                session.end()
                if second_try or not self._has_newer_token(session):
                    self.denial = f"{self.address} refused the token: {error}"
                    self.note("denied", self.denial)
                    break
            except (OSError, ProtocolError) as error:
                if deadline.withdrawn:
                    break
                self.denial, timed_out = "", isinstance(error, TimeoutError)
                if second_try or timed_out or (connection and connection.replies > replies):
                    self.note("timeouts" if timed_out else "failures", str(error))
                    break
                session.close_idle()
            finally:
                if connection:
                    connection.close()
        return None

    def call(self, method: Method, request: Any, deadline: Deadline) -> Any:
        return self.run(lambda _, connection: connection.call(method, request, deadline), deadline)

    def in_parallel(
        self, work: Callable[[T], object], items: Sequence[T], deadline: Deadline
    ) -> None:
        """Works through the items, leading ones first. No thread is still at it on return."""
        if len(items) == 1:
            work(items[0])
            return
        todo = deque(items)

        def take_turns() -> None:
            while True:
                try:
                    item = todo.popleft()
                except IndexError:
                    return
                work(item)

        helpers: list[Future[None]] = []
        try:
            helpers += (submit(self._helpers, take_turns) for _ in items[1:STREAMS])
            take_turns()
            for helper in helpers:
                if not helper.cancel():
                    while wait([helper], deadline.tick_s()).not_done:
                        pass
                    helper.result()
        except BaseException:
            deadline.cancel()
            wait([helper for helper in helpers if not helper.cancel()])
            raise

    def stats(self, figures: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
        """Adds what this client has seen to the node's own figures, if it gave any."""
        figures = figures or {"up": False, "error": self.last_problem or "it has not answered yet"}
        return {self.address: figures | {"client": dict(self.problems)}}

    def note(self, kind: str, message: str, count: int = 1) -> None:
        """Counts and logs a cause of misses."""
        self.problems[kind] += count
        metrics.note(kind, count)
        self.last_problem = message
        loud = monotonic() >= self._warned.get(kind, -_QUIET_S) + _QUIET_S
        if loud:
            self._warned[kind] = monotonic()
        log.log(logging.WARNING if loud else logging.DEBUG, "kvstore %s: %r", self.address, message)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._session:
                self._session.end()
        self._helpers.shutdown(wait=False)

    def _has_newer_token(self, session: Session) -> bool:
        try:
            return session.token != self.dialer.read_token()
        except OSError:
            return False

    def _live_session(self) -> Session:
        if (session := self._session) is None or session.ended:
            with self._lock:
                if self._closed:
                    raise ValueError("the client is closed")
                if (session := self._session) is None or session.ended:
                    session = self._session = Session(self.address, self.dialer)
        return session

    def _start_afresh(self) -> None:
        """Also runs in a forked child, which has its parent's sockets but not its threads."""
        if self._session:
            self._session.abandon()
        self._session = None
        self._lock = threading.Lock()
        self._helpers = ThreadPoolExecutor(4 * STREAMS, "kvstore")


def shares(sizes: Array, most_bytes: int = 1 << 62) -> list[slice]:
    """Cuts a batch into about one share for each stream."""
    if (count := total(sizes)) <= min(_LEAST_SHARE_BYTES, most_bytes):
        return [slice(0, len(sizes))] if count else []
    even = count // STREAMS + int(sizes.max()) - 1
    return list(batches(sizes, min(max(even, _LEAST_SHARE_BYTES), most_bytes)))


def _after_fork() -> None:
    for node in _nodes:
        node._start_afresh()


system.register_at_fork(after_in_child=_after_fork)
