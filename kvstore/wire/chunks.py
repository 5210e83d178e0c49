"""Payload over gRPC: a stream of messages that hold only `data`.

protobuf would copy such a message's bytes twice on each side, which costs a third of the lane's
speed. So its one field is framed and unframed here. Any other message takes the usual path.
"""

from typing import Any

from kvstore.views import Views
from kvstore.wire.framing import parse_message

CHUNK_BYTES = 1 << 20
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]

_DATA_TAG = 15 << 3 | 2  # protobuf's tag for field 15, `data`, which is a length and then bytes


def encode(views: Views) -> bytes:
    """A PutRequest or GetReply that holds these bytes, and nothing else."""
    return b"".join([_prefix(sum(map(len, views))), *views])


def decode(kind: Any, raw: bytes) -> tuple[Any, memoryview]:
    """The parsed message and its data. If it holds nothing but data, the message is None."""
    for length in range(2, 6):
        if len(raw) > length and raw[:length] == _prefix(len(raw) - length):
            return None, memoryview(raw)[length:]
    message = parse_message(kind, raw)
    return message, memoryview(message.data)


def _prefix(length: int) -> bytes:
    """The field's tag, and then its length as a protobuf varint."""
    prefix = [_DATA_TAG]
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])
