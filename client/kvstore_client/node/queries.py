"""The calls to a node that move no blocks."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message

from kvstore import Keys, ProtocolError, protocol
from kvstore.arrays import Array, Births, Checksums, Digests, Mask, Origins, Sizes, leading
from kvstore.keys import DIGEST, LINEAGE
from kvstore.names import SEEN
from kvstore.protocol import BIRTH, CHECKSUM, MASK, MAX_KEYS, ORIGIN, SIZE, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node.lanes import Connection
from kvstore_client.node.remote import Checkout, RemoteNode, timeout_ms
from kvstore_client.node.session import Session

T = TypeVar("T")

_NO_CHECKSUMS, _NO_ORIGINS = np.empty(0, CHECKSUM), np.empty(0, ORIGIN)


@dataclass(slots=True)
class Query(Generic[T]):
    """Some requests, and how to read their replies.

    To ask many nodes from one thread, `send` to each of them first, and only then `ask` each.
    """

    method: Method
    requests: list[Any]
    parse: Callable[[list[Any]], T]

    def send(self, node: RemoteNode) -> Checkout | None:
        """Sends the request if that needs no waiting. Pass what it returns to `ask`."""
        if len(self.requests) == 1 and (checkout := node.check_out()):
            self._sign(checkout.session)
            checkout.connection.send_ahead((self.method, self.requests[0]))
            return checkout
        return None

    def ask(self, node: RemoteNode, deadline: Deadline, sent: Checkout | None = None) -> T | None:
        def work(session: Session, connection: Connection) -> T:
            self._sign(session)
            return self.parse([connection.call(self.method, r, deadline) for r in self.requests])

        return node.run(work, deadline, sent) if self.requests else self.parse([])

    def _sign(self, session: Session) -> None:
        if self.method is protocol.PIN:  # a pin ends with the session that made it
            for request in self.requests:
                request.client_id = session.client_id


class Located(NamedTuple):
    """A LocateReply."""

    held: Mask
    checksums: Checksums
    ends: Mask  # the blocks that end a stored conversation
    origins: Origins
    clock: float  # set if the node took the request as an offer
    short_of_headroom: bool
    born: Births | None  # set for an offer of which the node holds some
    traced_at: float  # set for a share of a match, while the node is traced
    small: bool


class Estimated(NamedTuple):
    bytes: int
    seconds: float  # of the node's drives and link


class ClearPage(NamedTuple):
    keys: Keys
    sizes: Sizes
    cursor: int
    selected: Mask  # the blocks that the clear would remove
    writers: Array  # their tags


class Page(NamedTuple):
    """Some of the blocks that a node holds."""

    keys: Keys
    sizes: Sizes
    next_cursor: int  # 0 after the last page


def mask(method: Method, digests: Digests, **fields: Any) -> Query[Mask]:
    """For a method that takes keys, and answers with a mask."""
    asked = [method.request(keys=digests[part].tobytes(), **fields) for part in parts_of(digests)]
    return Query(method, asked, lambda replies: _joined(replies, "mask", MASK, len(digests)))


def delete(digests: Digests) -> Query[Mask]:
    query = mask(protocol.DELETE, digests)
    for request in query.requests:
        request.erasure_id = os.urandom(protocol.ERASURE_ID_BYTES)
    return query


def locate(
    digests: Digests, model: str = "", *, origins: bool = False, share: bool = False, **masks: Mask
) -> Query[Located]:
    """`masks` are those of a LocateRequest, which make it count as a match or as an offer.

    Neither of those needs the checksums, so it then gets none.
    """
    count, brief = len(digests), bool(masks)

    def request(part: slice) -> pb.LocateRequest:
        fields: dict[str, Any] = {name: mask[part].tobytes() for name, mask in masks.items()}
        keys = digests[part].tobytes()
        return pb.LocateRequest(
            keys=keys, model=model, origins=origins, share=share, no_checksums=brief, **fields
        )

    def parse(replies: list[pb.LocateReply]) -> Located:
        first = replies[0] if replies else pb.LocateReply()
        clock, short_of_headroom, has_births = first.clock, False, False
        for reply in replies:
            clock = min(clock, reply.clock)
            short_of_headroom |= reply.short_of_headroom
            has_births |= bool(reply.born)
            for name in reply.names if origins else ():
                SEEN.learn(name)
        return Located(
            _joined(replies, "mask", MASK, count),
            _NO_CHECKSUMS if brief else _joined(replies, "checksums", CHECKSUM, count),
            _joined(replies, "tips", MASK, count),
            _origins(replies) if origins else _NO_ORIGINS,
            clock,
            short_of_headroom,
            _births(replies) if has_births else None,
            first.traced_at if share else 0.0,
            first.small,
        )

    return Query(protocol.LOCATE, list(map(request, parts_of(digests))), parse)


def continuing(digests: Digests) -> Query[pb.LocateReply]:
    """Says that the first key ends a conversation, so that the node admits a put of the others."""
    keys = digests[: 1 + protocol.MAX_CONTINUING_KEYS].tobytes()
    return single(protocol.LOCATE, pb.LocateRequest(keys=keys, continuing=True))


def _births(replies: list[pb.LocateReply]) -> Births:
    """A reply leaves them out if the node holds none of its keys."""
    raw = [
        (each.born or bytes(len(each.mask) * BIRTH.itemsize), len(each.mask)) for each in replies
    ]
    return np.concatenate([unpack("born", born, BIRTH, count) for born, count in raw])


def _origins(replies: list[pb.LocateReply]) -> Origins:
    parts = [protocol.unpack_origins(each.origins, each.caches, len(each.mask)) for each in replies]
    return parts[0] if len(parts) == 1 else np.concatenate([_NO_ORIGINS, *parts])


def estimate(digests: Digests) -> Query[Estimated]:
    parts = parts_of(digests)

    def parse(replies: list[pb.EstimateReply]) -> Estimated:
        count_bytes, seconds = 0, 0.0
        for part, reply in zip(parts, replies, strict=True):
            if not reply.seconds >= 0:
                raise ProtocolError(f"the node estimated {reply.seconds} seconds")
            count_bytes, seconds = count_bytes + reply.bytes, seconds + reply.seconds
            if part.start + reply.count < part.stop:
                break
        return Estimated(count_bytes, seconds)

    asked = [pb.KeysRequest(keys=digests[part].tobytes()) for part in parts]
    return Query(protocol.ESTIMATE, asked, parse)


def flush(deadline: Deadline, *, deletes_only: bool = False) -> Query[pb.FlushReply]:
    request = pb.FlushRequest(timeout_ms=timeout_ms(deadline), deletes_only=deletes_only)
    return single(protocol.FLUSH, request)


def stats() -> Query[dict[str, Any]]:
    return Query(protocol.STATS, [pb.StatsRequest()], lambda replies: _plain(replies[0]))


def single(method: Method, request: Any) -> Query[Any]:
    return Query(method, [request], lambda replies: replies[0])


def sync(request: pb.SyncRequest) -> Query[pb.SyncReply]:
    return single(protocol.SYNC, request)


def hints(request: pb.HintsRequest) -> Query[pb.HintsReply]:
    return single(protocol.HINTS, request)


def scan(cursor: int) -> Query[Page]:
    return Query(protocol.SCAN, [pb.ScanRequest(cursor=cursor)], lambda replies: _page(*replies))


def scan_for(clear: pb.ClearRequest, cursor: int) -> Query[ClearPage]:
    """A page of the blocks of a clear's models and salts, whoever wrote them."""

    def parse(replies: list[pb.ScanReply]) -> ClearPage:
        (reply,) = replies
        for name in reply.names:
            SEEN.learn(name)
        count = len((page := _page(reply)).keys)
        selected = unpack("selected", reply.selected, MASK, count)
        return ClearPage(*page, selected, unpack("writers", reply.writers, protocol.TAG, count))

    return Query(protocol.SCAN, [pb.ScanRequest(cursor=cursor, clear=clear)], parse)


def _page(reply: pb.ScanReply) -> Page:
    digests = unpack("keys", reply.keys, DIGEST)
    keys = Keys(digests, unpack("lineage", reply.lineage, LINEAGE, len(digests)))
    return Page(keys, unpack("sizes", reply.sizes, SIZE, len(keys)), reply.cursor)


def match(node: RemoteNode, keys: Keys, cached: int, held: Mask | None, deadline: Deadline) -> int:
    """This is no `Query`, since what follows a miss must not be sent: it would count as a use.

    A caller that gives `held` to be filled does want to know of those keys too.
    """
    if held is not None:
        held[:] = _match_each(node, keys.digests, keys.model, cached, deadline)
        return leading(held)
    blocks = 0
    for part in parts_of(keys):
        digests = keys.digests[part]
        if cached > part.start:
            blocks += leading(_match_each(node, digests, keys.model, cached - part.start, deadline))
        else:
            request = pb.KeysRequest(keys=digests.tobytes(), model=keys.model)
            if reply := node.call(protocol.MATCH, request, deadline):
                blocks += min(reply.count, len(digests))
        if blocks < part.stop:
            break
    return blocks


def _match_each(
    node: RemoteNode, digests: Digests, model: str, cached: int, deadline: Deadline
) -> Mask:
    """Only a Locate answers for each key, and can tell the node which blocks to leave on flash."""
    owned, spare = np.ones(len(digests), bool), np.arange(len(digests)) < cached
    located = locate(digests, model, owned=owned, spare=spare).ask(node, deadline)
    return ~owned if located is None else located.held


def parts_of(keys: Keys | Digests) -> list[slice]:
    """Cuts a batch into parts that each fit in one request."""
    if 0 < (count := len(keys)) <= MAX_KEYS:
        return [slice(0, count)]
    return [slice(start, min(start + MAX_KEYS, count)) for start in range(0, count, MAX_KEYS)]


def _joined(replies: list[Any], field: str, dtype: np.dtype[Any], count: int) -> Array:
    if len(replies) == 1:
        return unpack(field, getattr(replies[0], field), dtype, count)
    parts = [
        unpack(field, getattr(reply, field), dtype, min(count - number * MAX_KEYS, MAX_KEYS))
        for number, reply in enumerate(replies)
    ]
    return np.concatenate([np.empty(0, dtype), *parts])


def _plain(value: Any) -> Any:
    """Nested messages and repeated fields, as JSON's types."""
    match value:
        case Message():
            return {
                f.name: _plain(getattr(value, f.name))
                if f.containing_oneof is None or value.HasField(f.name)
                else None  # an `optional` figure that this node does not give
                for f in value.DESCRIPTOR.fields
            }
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case bytes():
            return value.hex()
        case Sequence() if not isinstance(value, str):
            return list(map(_plain, value))
    return value
