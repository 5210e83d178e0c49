"""A lane is a way to reach a node. It fails only with OSError, ProtocolError or AccessError."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.buffers.transfer import Move
from kvstore_client.deadline import Deadline


class Connection(Protocol):
    """Carries one call at a time. After any error it must be closed."""

    replies: int  # how many it has had
    lane_id: int  # by which its session knows the lane that it came from
    arena: memoryview | None  # the node's RAM, on the `shm` lane

    def call(self, method: Method, request: Any, deadline: Deadline) -> Any: ...

    def put(
        self, request: pb.PutRequest, count: int, send: Callable[[Move], bytes], deadline: Deadline
    ) -> pb.PutReply:
        """`send` passes the `count` bytes of payload to its argument, and returns the checksums."""

    def get(
        self, request: pb.GetRequest, deadline: Deadline, on_sent: Callable[[], None]
    ) -> Iterator[tuple[pb.GetReply, Move]]:
        """Each part, and what receives its payload if it has one. Take all of that first.

        `on_sent` is called once the request is on its way.
        """

    def report_progress(self) -> None:
        """Call often while working on a part, from any thread, so as not to pass for stalled."""

    def close(self) -> None: ...


class Lane(Protocol):
    """Making one attaches the client to a node, until `close` or until that node goes."""

    name: str

    def connect(self, deadline: Deadline) -> Connection: ...

    def wait_until_closed(self, on_closed: Callable[[], None]) -> None:
        """Calls `on_closed` before it frees anything, so that no new call finds it half gone."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """In a forked child: lets go without ending the parent's attachment."""
