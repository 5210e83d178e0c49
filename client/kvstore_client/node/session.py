"""A session lasts while one run of a node can be reached: a lane, and a pool of its connections."""

import contextlib
import logging
import secrets
import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from kvstore import AccessError, ProtocolError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_client.deadline import Deadline
from kvstore_client.node.clock import NodeClock
from kvstore_client.node.dialer import Dialer, Endpoint
from kvstore_client.node.lanes import Connection, Lane
from kvstore_client.node.lanes.framed import FramedLane
from kvstore_client.node.lanes.grpc_lane import GrpcLane, say_hello

log = logging.getLogger(__name__)

_HELLO_S = 10.0
_ATTACH_S = 1.5
_RETURN_S = 0.05
_KEPT_CONNECTIONS = 2
_SPARE_S = 10.0  # any further connection is closed once it has been idle for this long
_LOST = "the connection to the node was lost"


class Session:
    """A thread of its own connects, so no name lookup can hold up a call.

    That thread then waits for the node to go, and drops the map of its arena. An idle client would
    otherwise keep a dead node's RAM from the one that replaces it.
    """

    def __init__(self, address: str, dialer: Dialer) -> None:
        self.client_id = secrets.token_bytes(16)
        self.hello = pb.HelloReply()
        self.node_id = ""
        self.clock = NodeClock()
        self.lane: Lane | None = None
        self.ended = False
        self.token = ""
        self._failure: Callable[[], Exception] = partial(ConnectionError, _LOST)
        self._idle: list[tuple[Connection, float]] = []  # each with when it was given back
        self._settled = threading.Event()
        threading.Thread(
            target=self._run, args=(address, dialer), name="kvstore", daemon=True
        ).start()

    def _ready(self, deadline: Deadline) -> Lane:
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
        lane = self._ready(deadline)
        try:
            return lane.connect(deadline)
        except (ConnectionError, FileNotFoundError, ssl.SSLError):
            # The next session reads the certificates anew. Any other error, such as a node that
            # has too many connections, leaves this session and its pins as they are.
            self.end()
            raise

    def give(self, connection: Connection) -> None:
        self._idle.append((connection, now := monotonic()))
        if self.ended:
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
            if self.lane and self.lane.arena:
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
        lane, self.lane = self.lane, None
        if lane:
            lane.close()
        self.close_idle()

    def abandon(self) -> None:
        """After a fork: lets go of the sockets without ending them for the parent."""
        self.ended = True
        if self.lane:
            self.lane.abandon()
        self.close_idle()

    def _run(self, address: str, dialer: Dialer) -> None:
        try:
            endpoint = dialer.endpoint(address)
            self.token = endpoint.token
            self.lane = lane = self._attach(endpoint, dialer.lane)
            self.node_id = self.hello.node_id
            self._settled.set()
            if self.ended:
                lane.close()
            lane.wait_until_closed(self.end)
        except AccessError as error:
            self._failure = partial(AccessError, str(error))
        except (OSError, ProtocolError, UnicodeError) as error:
            self._failure = partial(ConnectionError, str(error))
        finally:
            self.end()
            self._settled.set()

    def _attach(self, endpoint: Endpoint, wanted: str) -> Lane:
        """Every lane shows the token, and all that leave the host have the same TLS."""
        request = pb.HelloRequest(protocol=protocol.VERSION, client_id=self.client_id)
        sent_at = monotonic()
        self.hello = say_hello(endpoint, request, Deadline(_HELLO_S))
        self.clock.observe(self.hello.clock, sent_at)
        request.run_id = self.hello.run_id
        framed = {"shm": self._attach_shm, "tcp": self._attach_tcp}
        for name in framed if wanted == "auto" else framed.keys() & {wanted}:
            try:
                return framed[name](endpoint, request)
            except (OSError, ProtocolError) as error:
                if wanted != "auto":
                    raise ConnectionError(f"cannot enter the {name} lane: {error}") from None
                # It is usual that `shm` fails: the node is on another host.
                level = logging.DEBUG if name == "shm" else logging.WARNING
                log.log(level, "%s: cannot enter the %s lane: %s", endpoint.address, name, error)
        return GrpcLane(endpoint, request)

    def _attach_shm(self, endpoint: Endpoint, request: pb.HelloRequest) -> Lane:
        name, place = self.hello.shm_socket, self.hello.shm_place
        # If the node is elsewhere, any program here could have taken its socket's name, and would
        # be sent the token.
        if place != framing.place_of(name):
            raise ConnectionError("the node is on another host, or in another network namespace")
        path = framing.unix_address(name)
        return FramedLane(socket.AF_UNIX, path, endpoint, request, Deadline(_ATTACH_S))

    def _attach_tcp(self, endpoint: Endpoint, request: pb.HelloRequest) -> Lane:
        host = protocol.split_address(endpoint.address)[0]
        if (data_host := self.hello.data_host) not in ("", host):
            try:
                return self._attach_at(data_host, endpoint, request)
            except (OSError, ProtocolError, UnicodeError) as error:
                log.warning(
                    "%s: cannot reach its advertised %r: %s", endpoint.address, data_host, error
                )
        return self._attach_at(host, endpoint, request)

    def _attach_at(self, host: str, endpoint: Endpoint, request: pb.HelloRequest) -> Lane:
        *others, last = socket.getaddrinfo(host, self.hello.tcp_port, type=socket.SOCK_STREAM)
        for family, *_, place in others:
            with contextlib.suppress(OSError, ProtocolError):
                return FramedLane(family, place, endpoint, request, Deadline(_ATTACH_S))
        return FramedLane(last[0], last[4], endpoint, request, Deadline(_ATTACH_S))
