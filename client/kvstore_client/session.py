"""The client's tie to one run of a node: the chosen lane, and a pool of its connections."""

import contextlib
import logging
import secrets
import socket
import threading

from kvstore import ProtocolError, framing, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection, Lane
from kvstore_client.lanes.framed import FramedLane
from kvstore_client.lanes.grpc_lane import GrpcLane, say_hello

log = logging.getLogger(__name__)

LANES = ("shm", "tcp", "grpc")  # fastest first

_HELLO_S = 10.0
_ATTACH_S = 1.5
_RETURN_S = 0.05


class Session:
    """A thread of its own connects, so no name lookup can hold up a call.

    That thread then waits for the node to go, and drops the map of its arena. An idle client would
    otherwise keep a dead node's RAM from the one that replaces it.
    """

    def __init__(self, address: str, lane: str) -> None:
        self.client_id = secrets.token_bytes(16)
        self.hello = pb.HelloReply()
        self.lane: Lane | None = None
        self.ended = False
        self._failure = "the connection to the node was lost"
        self._idle: list[Connection] = []
        self._settled = threading.Event()
        threading.Thread(
            target=self._run, args=(address, lane), name="kvstore", daemon=True
        ).start()

    def ready(self, deadline: Deadline) -> Lane:
        while not self._settled.is_set():
            self._settled.wait(deadline.next_wait_s())
        if (lane := self.lane) is None:
            raise ConnectionError(self._failure)
        return lane

    def take(self, deadline: Deadline) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            lane = self.ready(deadline)
        try:
            return lane.connect(deadline)
        except (ConnectionError, FileNotFoundError, ProtocolError):
            self.end()
            raise

    def give(self, connection: Connection) -> None:
        self._idle.append(connection)
        if self.ended:
            self.close_idle()

    def give_after_loans(self, connection: Connection) -> None:
        """Any request ends a connection's loans. So does closing it, if the node is slow."""
        try:
            if self.lane and self.lane.arena:
                connection.call(protocol.CONTAINS, pb.KeysRequest(), Deadline(_RETURN_S))
        except (OSError, ProtocolError):
            connection.close()
        else:
            self.give(connection)

    def close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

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

    def _run(self, address: str, wanted: str) -> None:
        try:
            self.lane = lane = self._attach(address, wanted)
            self._settled.set()
            if self.ended:
                lane.close()
            lane.wait_until_closed()
        except (OSError, ProtocolError, UnicodeError) as error:
            self._failure = str(error)
        finally:
            self.end()
            self._settled.set()

    def _attach(self, address: str, wanted: str) -> Lane:
        request = pb.HelloRequest(protocol=protocol.VERSION, client_id=self.client_id)
        self.hello = say_hello(address, request, Deadline(_HELLO_S))
        request.run_id = self.hello.run_id
        for name in ("shm", "tcp") if wanted == "auto" else {wanted} - {"grpc"}:
            try:
                return self._attach_framed(name, address, request)
            except (OSError, ProtocolError) as error:
                if wanted != "auto":
                    raise ConnectionError(f"cannot enter the {name} lane: {error}") from None
                level = logging.DEBUG if name == "shm" else logging.WARNING  # shm: another host
                log.log(level, "%s: cannot enter the %s lane: %s", address, name, error)
        return GrpcLane(address, request)

    def _attach_framed(self, name: str, address: str, request: pb.HelloRequest) -> Lane:
        if name == "shm":
            path = framing.unix_address(self.hello.shm_socket)
            return FramedLane(name, socket.AF_UNIX, path, request, Deadline(_ATTACH_S))
        host = protocol.split_address(address)[0]
        if (data_host := self.hello.data_host) not in ("", host):
            try:
                return self._attach_tcp(data_host, request)
            except (OSError, ProtocolError, UnicodeError) as error:
                log.warning("%s: cannot reach its advertised %r: %s", address, data_host, error)
        return self._attach_tcp(host, request)

    def _attach_tcp(self, host: str, request: pb.HelloRequest) -> Lane:
        *others, last = socket.getaddrinfo(host, self.hello.tcp_port, type=socket.SOCK_STREAM)
        for family, *_, place in others:
            with contextlib.suppress(OSError, ProtocolError):
                return FramedLane("tcp", family, place, request, Deadline(_ATTACH_S))
        return FramedLane("tcp", last[0], last[4], request, Deadline(_ATTACH_S))
