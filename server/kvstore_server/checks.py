"""Reads the contract's requests, and raises ProtocolError for one that breaks its rules."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvstore import Keys, ProtocolError, protocol
from kvstore.arrays import Array, Digests, Sizes, total
from kvstore.attention import FLOAT, BlockShape, Floats
from kvstore.caches import (
    ID_DIGITS,
    ID_PATTERN,
    MAX_CACHE_TAG,
    MAX_DESCRIPTION_BYTES,
    MAX_DESCRIPTIONS,
)
from kvstore.events import MAX_PAGE_BYTES
from kvstore.keys import DIGEST, KEY_BYTES, LINEAGE
from kvstore.names import MAX_NAME
from kvstore.protocol import (
    BIRTH,
    ERASURE_ID_BYTES,
    MAX_BLOCK_BYTES,
    MAX_KEYS,
    PACKED_ORIGIN,
    SIZE,
    unpack,
)
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.erasure.descriptions import Description
from kvstore_server.store import Put

_DEFAULT_WAIT_MS = 2000
_MAX_MEMBER_BYTES = 400
_MAX_NODE_ID_BYTES = 128
_MAX_PROOFS = 64
_MAX_HINT_BYTES = 512 << 10


def digests(request: Any) -> Digests:
    return unpack("keys", request.keys, DIGEST)


def key(request: pb.GetSmallRequest) -> bytes:
    if len(raw := request.key) != KEY_BYTES:
        raise ProtocolError(f"key has {len(raw)} bytes, not {KEY_BYTES}")
    return raw


def optional(field: str, raw: bytes, dtype: np.dtype[Any], count: int) -> Array:
    """A packed field that stands for zeros if it is left out."""
    return unpack(field, raw or bytes(count * dtype.itemsize), dtype, count)


def timeout_s(request: Any, longest_s: float = protocol.MAX_WAIT_S) -> float:
    seconds: float = (request.timeout_ms or _DEFAULT_WAIT_MS) / 1000
    return min(seconds, longest_s)


def erasure_id(request: pb.DeleteRequest | pb.ClearRequest | pb.Hint) -> bytes:
    if len(request.erasure_id) not in (0, ERASURE_ID_BYTES):
        raise ProtocolError(f"erasure_id must have {ERASURE_ID_BYTES} bytes, or none")
    return request.erasure_id


def hello(request: pb.HelloRequest, node: pb.HelloReply) -> None:
    if request.protocol != protocol.VERSION:
        raise ProtocolError(f"this node speaks protocol {protocol.VERSION}, not {request.protocol}")
    if request.run_id not in (b"", node.run_id):
        raise ProtocolError("this is another node, or it has restarted")
    if len(request.matches) > protocol.MAX_MATCH_COUNTS:
        raise ProtocolError(f"matches has more than {protocol.MAX_MATCH_COUNTS} entries")
    if len(request.traced) > MAX_PAGE_BYTES:
        raise ProtocolError(f"traced is longer than {MAX_PAGE_BYTES} bytes")


def put(request: pb.PutRequest, tag: Callable[[str], int], *, verify: bool) -> Put:
    """`tag` is given each label."""
    count = len(keys := digests(request))
    sizes = unpack("sizes", request.sizes, SIZE, count)
    if np.count_nonzero(sizes < 1) or total(sizes) > MAX_BLOCK_BYTES:
        raise ProtocolError(f"a put's blocks must be 1 B or more, and {MAX_BLOCK_BYTES} in all")
    lineage = optional("lineage", request.lineage, LINEAGE, count)
    origins = None
    if request.copy:
        packed = request.origins or bytes(count * PACKED_ORIGIN.itemsize)
        origins = protocol.unpack_origins(packed, request.caches, count)
        for name in request.names[: protocol.MAX_COPIED_NAMES]:
            tag(name)
    return Put(
        Keys(keys, lineage),
        sizes,
        timeout_s(request),
        model=tag(request.model),
        writer=tag(request.writer),
        admitted=request.admitted,
        offered_at=request.offered_at,
        continuing=request.continuing,
        origins=origins,
        born=unpack("born", request.born, BIRTH, count) if request.born else None,
        verify=verify,
        cache=cache_tag(request),
    )


def cache_tag(request: pb.PutRequest) -> int:
    if (tag := request.cache) > MAX_CACHE_TAG:
        raise ProtocolError(f"cache must be {MAX_CACHE_TAG} at most, not {tag}")
    return tag


def descriptions(request: pb.DescribeRequest) -> list[Description]:
    if len(request.caches) > MAX_DESCRIPTIONS:
        raise ProtocolError(f"caches has more than {MAX_DESCRIPTIONS} entries")
    for cache in request.caches:
        if cache.ByteSize() > MAX_DESCRIPTION_BYTES:
            raise ProtocolError(f"a description is longer than {MAX_DESCRIPTION_BYTES} bytes")
        if not 0 < len(cache.model) <= MAX_NAME:
            raise ProtocolError(f"a cache's model must have 1 to {MAX_NAME} characters")
        if not re.fullmatch(ID_PATTERN, cache.id):
            raise ProtocolError(f"a cache's id must be {ID_DIGITS} lower-case hex digits")
    return list(map(Description.of, request.caches))


def clear(request: pb.ClearRequest) -> None:
    named = len(request.models) + len(request.salts) + len(request.writers)
    if request.everything == bool(named):
        raise ProtocolError("a clear takes models, salts or writers, or else `everything`")
    if named > MAX_KEYS:
        raise ProtocolError(f"a clear has {named} tags; the limit is {MAX_KEYS}")


def sync(request: pb.SyncRequest) -> None:
    if any(member.ByteSize() > _MAX_MEMBER_BYTES for member in request.record.members):
        raise ProtocolError(f"a member's entry is longer than {_MAX_MEMBER_BYTES} bytes")
    if any(len(signed.proofs) > _MAX_PROOFS for signed in request.modes):
        raise ProtocolError(f"modes come with more than {_MAX_PROOFS} proofs")


def hints(given: Sequence[pb.Hint]) -> None:
    if sum(hint.HasField("clear") for hint in given) > protocol.MAX_HINTED_CLEARS:
        raise ProtocolError(f"a request has more than {protocol.MAX_HINTED_CLEARS} clears")
    for hint in given:
        if not erasure_id(hint) or hint.ByteSize() > _MAX_HINT_BYTES:
            raise ProtocolError(f"a hint needs an id, and may have {_MAX_HINT_BYTES} bytes")
        if any(len(node_id.encode()) > _MAX_NODE_ID_BYTES for node_id in hint.node_ids):
            raise ProtocolError(f"a node's id is longer than {_MAX_NODE_ID_BYTES} bytes")
        digests(hint)
        if hint.HasField("clear"):
            clear(hint.clear)


def attention(request: pb.AttendRequest) -> tuple[BlockShape, Floats]:
    """The shape of its blocks, and its queries."""
    try:
        shape = BlockShape(request.dtype, request.kv_heads, request.block_tokens, request.head_dim)
        if len(raw := request.queries) % FLOAT.itemsize:
            raise ValueError(f"queries has {len(raw)} bytes, not a multiple of {FLOAT.itemsize}")
        return shape, shape.grouped(np.frombuffer(raw, FLOAT))
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def unreadable(sizes: Sizes, shape: BlockShape) -> pb.AttendReply | None:
    """The reply to an Attend whose blocks are stored at these sizes, unless it can read them."""
    if len(others := sizes[(sizes != 0) & (sizes != shape.block_bytes)]):
        return pb.AttendReply(
            refusal=f"a block has {others[0]} bytes, but its shape calls for {shape.block_bytes}"
        )
    return None if sizes.all() else pb.AttendReply(missing=(sizes == 0).tobytes())


def keep(request: pb.KeepRequest) -> None:
    try:
        protocol.check_keep(request.keep.name, request.keep.seconds)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if len(request.keep.model) > MAX_NAME:
        raise ProtocolError(f"model may have {MAX_NAME} characters")
