"""A session lasts while one run of a node can be reached: a lane, and a pool of its connections."""

import contextlib
import logging
import random
import secrets
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

from kvstore import AccessError, ProtocolError, protocol, system
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_client.deadline import Deadline
from kvstore_client.node.clock import NodeClock
from kvstore_client.node.dialer import Dialer, Endpoint
from kvstore_client.node.lanes import Connection, Lane
from kvstore_client.node.lanes.frame_stream import LaneClosedError
from kvstore_client.node.lanes.framed import FramedLane
from kvstore_client.node.lanes.grpc_lane import GrpcLane, say_hello
from kvstore_client.threads import surviving

log = logging.getLogger(__name__)

_HELLO_S = 10.0
_ATTACH_S = 1.5
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 30.0  # of a better lane
_RETURN_S = 0.05
_KEPT_CONNECTIONS = 2
_SPARE_S = 10.0  # any further connection is closed once it has been idle for this long
_LOST = "the connection to the node was lost"


class _Route(NamedTuple):
    """A way to enter a lane."""

    name: str
    attach: Callable[[pb.HelloRequest], Lane]


class ShardOf(NamedTuple):
    """A shard is reached at its node's own ports, with what a session with that node has learnt."""

    hello: pb.HelloReply
    clock: NodeClock
    route: str  # its name
    number: int


class Session:
    """A thread of its own connects, so no name lookup can hold up a call.

    That thread then waits for the node to go, and drops the map of its arena. An idle client would
    otherwise keep a dead node's RAM from the one that replaces it.

    If a better lane could not be entered, another thread keeps trying it, and later calls go there.
    The lanes before it stay attached: calls and views may be using them, and the node ties the
    session's pins to the first.
    """

    def __init__(self, address: str, dialer: Dialer, shard: ShardOf | None = None) -> None:
        self._shard = shard
        self._attach_s = _HELLO_S if shard else _ATTACH_S  # a shard has no other route to turn to
        self.client_id = b""  # under which the first lane is attached
        self.hello = pb.HelloReply()
        self.node_id = ""
        self.clock = shard.clock if shard else NodeClock()
        self.lane: Lane | None = None  # the best of `_lanes`
        self.attachment: object = None  # new with each lane. Unlike that, it keeps no arena mapped.
        self.route = ""  # the name of the one by which `lane` came
        self.ended = False
        self.token = ""
        self._failure: Callable[[], Exception] = partial(ConnectionError, _LOST)
        self._idle: list[tuple[Connection, float]] = []  # each with when it was given back
        self._lanes: list[Lane] = []
        self._better: list[_Route] = []  # than the one that `lane` came by, best first
        self._settled, self._over = threading.Event(), threading.Event()
        try:
            _start_thread(self._run, address, dialer)
        except RuntimeError as error:  # the process has no thread to spare
            self._failure = partial(ConnectionError, str(error))
            self.end()
            self._settled.set()

    def ready(self, deadline: Deadline) -> Lane:
        while not self._settled.is_set():
            self._settled.wait(deadline.next_wait_s())
        if (lane := self.lane) is None:
            raise self._failure()
        return lane

    def take_idle(self) -> Connection | None:
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        if monotonic() - since < 0.9 * framing.IDLE_S:  # after which the node closes it
            return connection
        connection.close()
        self.close_idle()  # the rest are older
        return None

    def take(self, deadline: Deadline) -> Connection:
        if connection := self.take_idle():
            return connection
        lane = self.ready(deadline)
        try:
            connection = lane.connect(deadline)
        except (ConnectionError, FileNotFoundError, ssl.SSLError):
            # The next session reads the certificates anew. Any other error, such as a node that
            # has too many connections, leaves this session and its pins as they are.
            self.end()
            raise
        connection.lane_id = id(lane)
        return connection

    def give(self, connection: Connection) -> None:
        self._idle.append((connection, now := monotonic()))
        if self.ended or connection.lane_id != id(self.lane):
            self.close_idle()
        elif len(self._idle) > _KEPT_CONNECTIONS:
            # A burst of calls, or a frozen node, leaves more connections than are needed later.
            with contextlib.suppress(IndexError):
                while len(self._idle) > _KEPT_CONNECTIONS and now - self._idle[0][1] > _SPARE_S:
                    self._idle.pop(0)[0].close()

    def give_after_loans(self, connection: Connection) -> None:
        """Gives back a connection that borrowed blocks for a view, and ends those loans.

        Any request ends them. If the node is slow to answer one, closing the connection does.
        """
        try:
            if self.lane and connection.arena:
                connection.call(protocol.CONTAINS, pb.KeysRequest(), Deadline(_RETURN_S))
        except (OSError, ProtocolError, AccessError):
            connection.close()
        else:
            self.give(connection)

    def close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def end(self) -> None:
        self.ended = True
        self._over.set()
        lanes, self._lanes, self.lane, self.attachment = self._lanes, [], None, None
        for lane in lanes:
            lane.close()
        self.close_idle()

    def abandon(self) -> None:
        """After a fork: lets go of the sockets without ending them for the parent."""
        self.ended = True
        for lane in self._lanes:
            lane.abandon()
        self.close_idle()

    def _run(self, address: str, dialer: Dialer) -> None:
        try:
            endpoint = dialer.endpoint(address)
            self.token = endpoint.token
            lane = self._attach(endpoint, dialer.lane)
            self.node_id = self.hello.node_id
            self._use(lane, address)
        except AccessError as error:
            self._failure = partial(AccessError, str(error))
        except (OSError, ProtocolError, UnicodeError) as error:
            self._failure = partial(ConnectionError, str(error))
        finally:
            self.end()
            self._settled.set()

    def _use(self, lane: Lane, address: str) -> None:
        """Sends the calls to this lane from now on. Returns once the session has ended."""
        self._lanes.append(lane)
        self.lane, self.attachment = lane, object()
        self.close_idle()
        self._settled.set()
        if self.ended:
            lane.close()
        elif self._better:
            with surviving("trying a better lane"):
                _start_thread(self._upgrade, address)
        lane.wait_until_closed(self.end)

    def _upgrade(self, address: str) -> None:
        wait_s, lane = _FIRST_RETRY_S, None
        while self._better and not lane and not self._over.wait(wait_s * random.uniform(0.5, 1)):
            wait_s = min(2 * wait_s, _LAST_RETRY_S)
            # Whoever calls hears of a token that was withdrawn, and starts another session.
            with surviving("trying a better lane"), contextlib.suppress(AccessError):
                lane, _ = self._enter(self._better, lambda *_: None)
        if lane:
            log.info("%s: entered the %s lane", address, lane.name)
            self._use(lane, address)

    def _attach(self, endpoint: Endpoint, wanted: str) -> Lane:
        """Every lane shows the token, and all that leave the host have the same TLS."""
        if self._shard:
            self.hello, endpoint = self._shard.hello, replace(endpoint, shard=self._shard.number)
        else:
            sent_at = monotonic()
            self.hello = say_hello(endpoint, self._greeting(), Deadline(_HELLO_S))
            self.clock.observe(self.hello.clock, sent_at)
        failures = []

        def note(route: _Route, error: Exception) -> None:
            failures.append(failure := f"cannot enter the {route.name}: {error}")
            # It is usual that `shm` fails: the node is on another host.
            level = logging.DEBUG if route.name == "shm lane" else logging.WARNING
            log.log(level, "%s: %s", endpoint.address, failure)

        lane, self.client_id = self._enter(self._routes(endpoint, wanted), note)
        if not lane:
            raise ConnectionError(failures[-1])
        return lane

    def _routes(self, endpoint: Endpoint, wanted: str) -> list[_Route]:
        """Best first."""
        host = protocol.split_address(endpoint.address)[0]
        tcp = [_Route("tcp lane", partial(self._attach_at, host, endpoint))]
        if (data_host := self.hello.data_host) not in ("", host):
            name = f"tcp lane at its advertised {data_host!r}"
            tcp.insert(0, _Route(name, partial(self._attach_at, data_host, endpoint)))
        routes = {
            "shm": [_Route("shm lane", partial(self._attach_shm, endpoint))],
            "tcp": tcp,
            "grpc": [_Route("grpc lane", partial(GrpcLane, endpoint))],
        }
        chosen = [route for name in routes if wanted in ("auto", name) for route in routes[name]]
        return [route for route in chosen if not self._shard or route.name == self._shard.route]

    def _enter(
        self, routes: list[_Route], on_failure: Callable[[_Route, Exception], None]
    ) -> tuple[Lane | None, bytes]:
        """The first lane that admits us, and our id there. Notes which to try again."""
        lane, request, better = None, pb.HelloRequest(), []
        for route in routes:
            try:
                lane, self.route = route.attach(request := self._greeting()), route.name
                break
            except (OSError, ProtocolError, UnicodeError) as error:
                on_failure(route, error)
                if not isinstance(error, LaneClosedError):
                    better.append(route)
        self._better = better
        return lane, request.client_id

    def _greeting(self) -> pb.HelloRequest:
        """Each has a new id. When the node sees a failed attempt close, it ends that id's pins."""
        client_id, run_id = secrets.token_bytes(16), self.hello.run_id
        return pb.HelloRequest(protocol=protocol.VERSION, client_id=client_id, run_id=run_id)

    def _attach_shm(self, endpoint: Endpoint, request: pb.HelloRequest) -> Lane:
        name, place = self.hello.shm_socket, self.hello.shm_place
        # If the node is elsewhere, any program here could have taken its socket's name, and would
        # be sent the token.
        if not place.startswith(f"{system.boot_id()}:"):
            raise LaneClosedError("the node is on another host")
        if place != framing.place_of(name):
            raise LaneClosedError("the node is in another network namespace, or another container")
        path = framing.unix_address(name)
        return FramedLane(socket.AF_UNIX, path, endpoint, request, Deadline(self._attach_s))

    def _attach_at(self, host: str, endpoint: Endpoint, request: pb.HelloRequest) -> Lane:
        *others, last = socket.getaddrinfo(host, self.hello.tcp_port, type=socket.SOCK_STREAM)
        for family, *_, place in others:
            with contextlib.suppress(OSError, ProtocolError):
                return FramedLane(family, place, endpoint, request, Deadline(self._attach_s))
        return FramedLane(last[0], last[4], endpoint, request, Deadline(self._attach_s))


def _start_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="kvstore", daemon=True).start()
