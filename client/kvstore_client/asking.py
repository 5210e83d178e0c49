"""What several kinds of call to a node share."""

from typing import Any

from kvstore import Keys, protocol
from kvstore.arrays import Array
from kvstore.protocol import MASK, MAX_KEYS, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node
from kvstore_client.session import Session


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
