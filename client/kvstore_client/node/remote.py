"""One node as the client sees it. This is the one place that turns its failures into misses."""

import contextlib
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from kvstore import AccessError, ProtocolError, protocol, system
from kvstore.arrays import Sizes, batches, total
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import metrics
from kvstore_client.deadline import Deadline
from kvstore_client.node.changes import Changes, NodeRun
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.lanes import Connection
from kvstore_client.node.lanes.framed import FramedConnection
from kvstore_client.node.session import Session, ShardOf
from kvstore_client.threads import ThreadPool, submit

log = logging.getLogger(__name__)

T = TypeVar("T")

STREAMS = min(system.usable_cores(), 8)  # threads that a large batch is spread over
_LEAST_STREAM_BYTES = 2 << 20  # less than this is not worth another thread
_THREADS = 32 + 4 * STREAMS  # for each node, so that a frozen one cannot use up another's
_QUIET_S = 10.0  # between two warnings of one kind
_OUTAGES = ("denied", "failures", "timeouts")  # the kinds of problem that end with an answer


class Checkout(NamedTuple):
    """A connection that is out of its session's pool. Give it back, or close it."""

    session: Session
    connection: FramedConnection


class RemoteNode:
    """Connects when it is first called, and again whenever the connection has been lost."""

    denial = ""  # why the node refused the token, until it accepts one

    def __init__(self, address: str, dialer: Dialer, changes: Changes | None = None) -> None:
        self.address, self.dialer = address, dialer
        self.id = ""  # known once it has answered, as is the next
        self.hello = pb.HelloReply()
        self.threads = ThreadPool(_THREADS)
        self.read_rate = ReadRate()
        self.retry_at = 0.0  # when it will admit new conversations, if it has refused one
        self.problems: Counter[str] = Counter()
        self.last_problem = ""
        self.closed = False
        self.changes = changes or Changes()
        self._warned: dict[str, float] = {}
        self._warned_of_outage = False
        self._session: Session | None = None
        self._lock, self._replaying = threading.Lock(), threading.Lock()

    @property
    def lane(self) -> str:
        """The name of the lane in use, or none while there is no connection."""
        return lane.name if (session := self._session) and (lane := session.lane) else ""

    @property
    def attachment(self) -> object:
        """It changes whenever the session or its lane does, and is None while there is none."""
        return session.attachment if (session := self._session) else None

    @property
    def streams(self) -> int:
        return STREAMS

    @property
    def lost(self) -> bool:
        """Whether the node has gone, or could not be reached, since it was last called."""
        return bool((session := self._session) and session.ended)

    @property
    def has_missed_deletes(self) -> bool:
        return self.changes.is_behind(self.id)

    def connect(self, deadline: Deadline) -> None:
        """Learns the node's `hello` ahead of a call. If it cannot, that call will find why."""
        with contextlib.suppress(OSError, AccessError):
            if (session := self._live_session()) and session.ready(deadline):
                self._note_session(session)

    def shard_places(self) -> list[ShardOf]:
        session, hello = self._session, self.hello
        if not session or session.hello is not hello or self.lane in ("", "grpc"):
            return []
        numbers = range(len(hello.shard_weights))
        return [ShardOf(hello, session.clock, session.route, number) for number in numbers]

    def call(self, method: Method, request: Any, deadline: Deadline) -> Any:
        """The reply, or None."""
        return self.run(lambda _, connection: connection.call(method, request, deadline), deadline)

    def run(
        self,
        work: Callable[[Session, Connection], T],
        deadline: Deadline,
        checkout: Checkout | None = None,
        *,
        keep: bool = False,
    ) -> T | None:
        """Does the work on a connection. Returns its result, or None if anything failed.

        With `keep`, work that succeeds has to give the connection back to the session itself.
        """
        # A connection that lay idle may be to an earlier run of the node, so try a second one.
        for second_try in False, True:
            session: Session | None
            connection: Connection | None
            session, connection = checkout or (self._live_session(), None)
            if session is None:
                break
            checkout, replies = None, 0
            try:
                if fresh := connection is None:
                    connection = session.take(deadline)
                    if session.hello is not self.hello:
                        self._note_session(session)
                replies = connection.replies
                if fresh and self.changes.is_behind(session.node_id):
                    self._replay_deletes(session, connection, deadline)
                result = work(session, connection)
                if not keep:
                    session.give(connection)
                connection, self.denial = None, ""
                if self._warned_of_outage:
                    self._warned_of_outage = False
                    log.info("kvstore %s: the node is back", self.address)
                return result
            except AccessError as error:
                session.end()
                if second_try or not self._has_newer_token(session):
                    self.denial = f"{self.address} refused the token: {error}"
                    self.note("denied", self.denial)
                    break
            except (OSError, ProtocolError) as error:
                if deadline.cancelled:  # nobody wants the answer, so nothing is lost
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

    def check_out(self) -> Checkout | None:
        """An idle connection on which a request can be sent without waiting, for a later `run`."""
        session = self._session
        if not session or session.hello is not self.hello or self.has_missed_deletes:
            return None
        if isinstance(connection := session.take_idle(), FramedConnection):
            return Checkout(session, connection)
        if connection:
            session.give(connection)
        return None

    def split_for_streams(
        self, sizes: Sizes, most_bytes: int = 1 << 62, cost: int = 1
    ) -> list[slice]:
        """Cuts a batch into about one run of blocks for each stream.

        `cost` is how many times the usual bytes it takes to pay for another stream.
        """
        least_bytes = cost * _LEAST_STREAM_BYTES
        if (count := total(sizes)) <= min(least_bytes, most_bytes):
            return [slice(0, len(sizes))] if count else []
        even = count // self.streams + int(sizes.max()) - 1
        return list(batches(sizes, min(max(even, least_bytes), most_bytes)))

    def in_parallel(
        self, work: Callable[[T], object], items: Sequence[T], deadline: Deadline
    ) -> None:
        """Works through the items, leading ones first. No thread is still at it on return."""
        if len(items) == 1:
            work(items[0])
            return
        todo = deque(items)

        def work_through() -> None:
            while True:
                try:
                    item = todo.popleft()
                except IndexError:
                    return
                work(item)

        helpers: list[Future[None]] = []
        try:
            helpers += (submit(self.threads, work_through) for _ in items[1 : self.streams])
            work_through()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        except BaseException:
            deadline.cancel()
            wait([helper for helper in helpers if not helper.cancel()])
            raise

    def note(self, kind: str, message: str, count: int = 1) -> None:
        """Counts and logs a cause of misses."""
        self.problems[kind] += count
        metrics.note(kind, count)
        self.last_problem = message
        loud = monotonic() >= self._warned.get(kind, -_QUIET_S) + _QUIET_S
        if loud:
            self._warned[kind] = monotonic()
            self._warned_of_outage |= kind in _OUTAGES
        log.log(logging.WARNING if loud else logging.DEBUG, "kvstore %s: %r", self.address, message)

    def note_refusal(self, retry_s: float) -> None:
        self.retry_at = monotonic() + retry_s

    def note_misses(self, reply: pb.GetReply) -> None:
        """For the first reply to a get."""
        self.note_wrong_sizes(reply.wrong_sizes)
        if count := reply.cut:
            self.note("cut", f"{count} blocks would have been late", count)

    def note_wrong_sizes(self, count: int) -> None:
        if count:
            self.note("wrong_sizes", f"{count} blocks differ in size from their buffers", count)

    def close(self) -> None:
        """Any later call misses."""
        with self._lock:
            self.closed = True
            if self._session:
                self._session.end()
        self.threads.shutdown()

    def abandon(self) -> None:
        """In a forked child: lets go of the sockets, without ending them for the parent."""
        if self._session:
            self._session.abandon()

    def _note_session(self, session: Session) -> None:
        with self._lock:
            if session is not self._session:
                raise ConnectionError("the connection to the node was lost")
            self.changes.note_run(session.hello)
            self.id, self.hello = session.node_id, session.hello

    def _replay_deletes(self, session: Session, connection: Connection, deadline: Deadline) -> None:
        # One thread replays, and the others wait. If two did, the slower one's delete could arrive
        # after a put that the quicker one went on to make.
        while not self._replaying.acquire(timeout=deadline.next_wait_s()):
            pass
        try:
            for request in self.changes.replay(NodeRun(session.node_id, session.hello.run_id)):
                connection.call(protocol.DELETE, request, deadline)
        finally:
            self._replaying.release()

    def _has_newer_token(self, session: Session) -> bool:
        try:
            return session.token != self.dialer.read_token()
        except OSError:
            return False

    def _live_session(self) -> Session | None:
        if (session := self._session) is None or session.ended:
            with self._lock:
                if self.closed:
                    return None
                if (session := self._session) is None or session.ended:
                    session = self._session = self._new_session()
        return session

    def _new_session(self) -> Session:
        return Session(self.address, self.dialer)


class ReadRate:
    """How fast this client reads from a node, for `estimate`."""

    _FIRST_GUESS_BYTES_PER_S = 2e9
    _STALE_S = 30.0

    def __init__(self) -> None:
        self._bytes_per_s, self._measured_at = self._FIRST_GUESS_BYTES_PER_S, 0.0

    @property
    def bytes_per_s(self) -> float:
        """A low figure lapses. It may keep the caller from reading, and so from correcting it."""
        if monotonic() - self._measured_at < self._STALE_S:
            return self._bytes_per_s
        return max(self._bytes_per_s, self._FIRST_GUESS_BYTES_PER_S)

    def measured(self, bytes_per_s: float) -> None:
        """A slow read counts for little: it may have waited for flash, which the node estimates."""
        self._bytes_per_s = max(bytes_per_s, 0.9 * self.bytes_per_s + 0.1 * bytes_per_s)
        self._measured_at = monotonic()


def timeout_ms(deadline: Deadline) -> int:
    """What to tell the node, so that it gives up just before the client would."""
    return max(int(deadline.remaining_s * 970), 1)
