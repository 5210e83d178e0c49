"""The gRPC lane: slower, but it needs nothing besides the node's one port."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from kvstore import AccessError, ProtocolError, protocol, tokens
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor, Views
from kvstore.wire import chunks, framing
from kvstore_client.buffers.transfer import Move
from kvstore_client.deadline import Deadline
from kvstore_client.node import tls_failures
from kvstore_client.node.dialer import Endpoint

_OPTIONS = [
    *chunks.KEEPALIVE,
    ("grpc.use_local_subchannel_pool", 1),  # a shared one would remember to back off
    ("grpc.enable_http_proxy", 0),
]


def say_hello(endpoint: Endpoint, request: pb.HelloRequest, deadline: Deadline) -> pb.HelloReply:
    """Leaves no channel open, so that a client on a faster lane can fork."""
    with _channel(endpoint) as channel:
        connection = GrpcConnection(channel, _metadata(endpoint.token))
        try:
            reply: pb.HelloReply = connection.call(protocol.HELLO, request, deadline)
        except ConnectionError as error:
            raise ConnectionError(tls_failures.explain(str(error), endpoint)) from None
        return reply


class GrpcLane:
    name = "grpc"

    def __init__(self, endpoint: Endpoint, hello: pb.HelloRequest) -> None:
        self._channel = _channel(endpoint)
        # The channel connects again by itself, and could reach the node's next run.
        self._metadata = [*_metadata(endpoint.token), (protocol.RUN_KEY, hello.run_id.hex())]
        attach: Any = self._channel.unary_stream(protocol.ATTACH.path)
        self._anchor = attach(hello.SerializeToString(), None, self._metadata)

    def connect(self, deadline: Deadline) -> "GrpcConnection":
        return GrpcConnection(self._channel, self._metadata)

    def wait_until_closed(self, on_closed: Callable[[], None]) -> None:
        with self._channel:
            with contextlib.suppress(grpc.RpcError):
                for _ in self._anchor:
                    pass
            on_closed()

    def close(self) -> None:
        self._anchor.cancel()

    def abandon(self) -> None:
        """gRPC looks after its own sockets in a fork."""


class GrpcConnection:
    lane_id = 0
    arena: memoryview | None = None

    def __init__(self, channel: grpc.Channel, metadata: list[tuple[str, str]]) -> None:
        self.replies = 0
        self._metadata = metadata
        self._channel: Any = channel

    def call(self, method: Method, request: Any, deadline: Deadline) -> Any:
        def start(timeout: float) -> Any:
            stub = self._channel.unary_unary(method.path)
            return stub.future(request.SerializeToString(), timeout, self._metadata)

        with _running(start, deadline) as call:
            return self._parse(method, call.result())

    def put(
        self, request: pb.PutRequest, count: int, send: Callable[[Move], bytes], deadline: Deadline
    ) -> pb.PutReply:
        # gRPC sends from its own thread, which gets copies and never sees the caller's buffers.
        outbox: queue.Queue[bytes | None] = queue.Queue(2)

        def start(timeout: float) -> Any:
            stub = self._channel.stream_unary(protocol.PUT.path)
            return stub.future(iter(outbox.get, None), timeout, self._metadata)

        def post(message: bytes | None) -> None:
            deadline.check()  # or the rest of a put that has ended would still be hashed
            while not call.done():
                with contextlib.suppress(queue.Full):
                    return outbox.put(message, timeout=deadline.next_wait_s())
            return None

        with _running(start, deadline) as call:
            try:
                post(request.SerializeToString())
                checksums = send(lambda views: post(chunks.encode(views)))
                post(pb.PutRequest(checksums=checksums).SerializeToString())
                post(None)
                reply: pb.PutReply = self._parse(protocol.PUT, call.result())
                return reply
            finally:
                call.cancel()
                with contextlib.suppress(queue.Full):
                    outbox.put_nowait(None)  # in case gRPC's thread is waiting for more

    def get(
        self, request: pb.GetRequest, deadline: Deadline, on_sent: Callable[[], None]
    ) -> Iterator[tuple[pb.GetReply, Move]]:
        def start(timeout: float) -> Any:
            return self._channel.unary_stream(protocol.GET.path)(
                request.SerializeToString(), timeout, self._metadata
            )

        data = Cursor([])

        def move(views: Views) -> None:
            nonlocal data
            while views := data.read_into(views):
                with _translated():
                    if (raw := next(call, None)) is None:
                        raise ProtocolError("the reply ended in the middle of a block")
                data = Cursor([chunks.decode(pb.GetReply, raw)[1]])

        with _running(start, deadline) as call:
            on_sent()
            for raw in call:
                reply = self._parse(protocol.GET, raw)
                data = Cursor([memoryview(reply.data)])
                yield reply, move

    def report_progress(self) -> None:
        """The node sees each chunk go."""

    def close(self) -> None:
        """The channel belongs to the lane."""

    def _parse(self, method: Method, raw: bytes) -> Any:
        self.replies += 1
        return framing.parse_message(method.reply, raw)


def _channel(endpoint: Endpoint) -> grpc.Channel:
    target = f"dns:///{endpoint.address}"
    if endpoint.tls is None:
        return grpc.insecure_channel(target, _OPTIONS)
    name = ("grpc.ssl_target_name_override", endpoint.node_name)
    return grpc.secure_channel(target, endpoint.tls.for_grpc(), [*_OPTIONS, name])


def _metadata(token: str) -> list[tuple[str, str]]:
    return [(tokens.METADATA_KEY, f"{tokens.SCHEME} {token}")] if token else []


@contextlib.contextmanager
def _running(start: Callable[[float], Any], deadline: Deadline) -> Iterator[Any]:
    try:
        call = start(deadline.check())
    except ValueError as error:  # the channel has just been closed
        raise ConnectionError(str(error)) from None
    deadline.on_cancel(call.cancel)
    try:
        with _translated():
            yield call
    finally:
        call.cancel()


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except grpc.FutureCancelledError:
        raise TimeoutError("cancelled") from None
    except grpc.RpcError as error:
        kind = {
            grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
            grpc.StatusCode.INVALID_ARGUMENT: ProtocolError,
            grpc.StatusCode.UNAUTHENTICATED: AccessError,
        }.get(error.code(), ConnectionError)
        raise kind(error.details()) from None
