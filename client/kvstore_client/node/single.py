"""Reads of a single block, without the arrays that would take most of their time.

They know only hits and misses. Anything else, such as a wrong checksum, is left to `reads.py`.
"""

from kvstore import Keys, ProtocolError, checksums, protocol
from kvstore.moves import move_large
from kvstore.protocol import CHECKSUM, SIZE, SMALL_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views, copy_into
from kvstore_client.buffers.transfer import copy_from, with_progress
from kvstore_client.deadline import Deadline
from kvstore_client.node.lanes import Connection
from kvstore_client.node.remote import RemoteNode, timeout_ms
from kvstore_client.node.session import Session

UNDECIDED = b""  # no block is empty


def get(node: RemoteNode, keys: Keys, size: int, deadline: Deadline) -> bytes | None:
    """A small block's bytes, None for a miss, or UNDECIDED. A `size` of 0 allows any."""
    request = pb.GetSmallRequest(key=(key := bytes(keys)), size=size, model=keys.model)
    reply = node.call(protocol.GET_SMALL, request, deadline)
    if reply is None or reply.absent:
        return None
    block: bytes = reply.data
    right = size in (0, len(block)) and checksums.checksum_one(key, block) == reply.checksum
    return block if right else UNDECIDED


def get_into(
    node: RemoteNode, keys: Keys, out: Views, size: int, deadline: Deadline
) -> bool | None:
    """Whether it is a hit, or None if that is undecided."""
    if size > SMALL_BYTES:
        return _stream_into(node, keys, out, size, deadline)
    if block := get(node, keys, size, deadline):
        copy_into(block, out)
    return None if block == UNDECIDED else bool(block)


def _stream_into(
    node: RemoteNode, keys: Keys, out: Views, size: int, deadline: Deadline
) -> bool | None:
    key, sizes = bytes(keys), size.to_bytes(SIZE.itemsize, "little")
    hit: bool | None = False

    def work(_: Session, connection: Connection) -> None:
        nonlocal hit
        request = pb.GetRequest(
            keys=key, sizes=sizes, model=keys.model, timeout_ms=timeout_ms(deadline), verifies=True
        )
        for reply, source in connection.get(request, deadline, lambda: None):
            node.note_misses(reply)
            if not reply.positions:
                continue
            if reply.sizes != sizes or hit is not False:
                raise ProtocolError("the node sent blocks that were not asked for")
            if reply.offsets and (arena := connection.arena):
                start = int.from_bytes(reply.offsets, "little")
                source = copy_from([arena[start : start + size]], deadline)
            checksum = checksums.bind_one(
                move_large(out, with_progress(source, connection.report_progress)), key
            )
            hit = checksum.to_bytes(CHECKSUM.itemsize, "little") == reply.checksums or None

    node.run(work, deadline)
    return hit
