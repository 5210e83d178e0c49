"""What several kinds of call to a node share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Array
from kvstore.names import SEEN
from kvstore.protocol import CHECKSUM, MASK, MAX_KEYS, ORIGIN, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, Taken
from kvstore_client.session import Session

T = TypeVar("T")


class Located(NamedTuple):
    """A LocateReply."""

    mask: Array
    checksums: Array
    tips: Array
    origins: Array


@dataclass(slots=True)
class Question(Generic[T]):
    """A call that moves no blocks. Asking it can be cut in two, to ask many nodes at once."""

    method: Method
    requests: list[Any]
    read: Callable[[list[Any]], T]  # from their replies

    def send_ahead(self, node: Node) -> Taken | None:
        if len(self.requests) == 1 and (taken := node.take_idle()):
            taken.connection.send_ahead(self.method, self.requests[0])
            return taken
        return None

    def ask(self, node: Node, deadline: Deadline, taken: Taken | None = None) -> T | None:
        def work(_: Session, connection: Connection) -> T:
            return self.read([connection.call(self.method, one, deadline) for one in self.requests])

        return node.run(work, deadline, taken)


def masking(method: Method, digests: Array) -> Question[Array]:
    """For a method that takes only keys, and answers with a mask."""
    asked = [method.request(keys=digests[part].tobytes()) for part in requests(digests)]
    return Question(method, asked, lambda replies: _joined(replies, "mask", MASK, len(digests)))


def locating(
    digests: Array, masks: Mapping[str, Array] = {}, *, model: str = "", origins: bool = False
) -> Question[Located]:
    """Takes the masks of a LocateRequest, which make it count as a match."""

    def request(part: slice) -> pb.LocateRequest:
        fields = {name: mask[part].tobytes() for name, mask in masks.items()}
        keys = digests[part].tobytes()
        return pb.LocateRequest(keys=keys, model=model, origins=origins, **fields)

    def read(replies: list[pb.LocateReply]) -> Located:
        count = len(digests)
        for reply in replies:
            for name in reply.names:
                SEEN.learn(name)
        return Located(
            _joined(replies, "mask", MASK, count),
            _joined(replies, "checksums", CHECKSUM, count),
            _joined(replies, "tips", MASK, count),
            _joined(replies, "origins", ORIGIN, count) if origins else np.empty(0, ORIGIN),
        )

    return Question(protocol.LOCATE, list(map(request, requests(digests))), read)


def requests(keys: Keys | Array) -> list[slice]:
    count = len(keys)
    return [slice(start, min(start + MAX_KEYS, count)) for start in range(0, count, MAX_KEYS)]


def ask_mask(
    node: Node, method: Method, digests: Array, deadline: Deadline, **fields: Any
) -> tuple[Array, Any, pb.HelloReply] | None:
    """The reply's mask, the reply, and what the node that gave it said in Hello."""

    def work(session: Session, connection: Connection) -> tuple[Array, Any, pb.HelloReply]:
        request = method.request(keys=digests.tobytes(), **fields)
        if method is protocol.PIN:
            request.client_id = session.client_id
        reply = connection.call(method, request, deadline)
        return unpack("mask", reply.mask, MASK, len(digests)), reply, session.hello

    return node.run(work, deadline)


def _joined(replies: list[Any], field: str, dtype: np.dtype[Any], count: int) -> Array:
    parts = [
        unpack(field, getattr(reply, field), dtype, min(count - number * MAX_KEYS, MAX_KEYS))
        for number, reply in enumerate(replies)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])
