"""The client's public methods. AsyncClient runs these same ones on threads."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from kvstore import Keys, checksums, protocol
from kvstore.arrays import Array, total
from kvstore.protocol import MASK, MAX_KEYS, SMALL_BYTES, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import drain
from kvstore_client.deadline import Deadline
from kvstore_client.lanes import Connection
from kvstore_client.node import Node, shares
from kvstore_client.reads import Read, read_small
from kvstore_client.session import LANES, Session
from kvstore_client.staging import Batch, DeviceBlocks, as_batch
from kvstore_client.transfer import Move, hash_all

Timeout = float | Deadline | None

_FIRST = np.zeros(1, np.intp)


class Client:
    """Reads give the exact bytes or a miss, before the deadline; only a caller's mistake raises.

    Once a call returns or raises, nothing touches its buffers again. Threads may share a client.
    """

    def __init__(
        self,
        target: str = protocol.DEFAULT_ADDRESS,
        *,
        lane: str = "auto",
        timeout: float = 2.0,
        replicas: int = 1,
        token: str | None = None,
        tls: object = None,
    ) -> None:
        if lane not in ("auto", *LANES):
            raise ValueError(f"lane must be auto, shm, tcp or grpc, not {lane!r}")
        if "," in target or "://" in target or replicas != 1:
            raise ValueError(
                "this version reaches a single node: give one HOST:PORT and replicas=1"
            )
        if token or tls:
            raise ValueError("this version has no tokens or TLS; leave them out")
        host, port = protocol.split_address(target)
        if not port:
            raise ValueError(f"{target!r} needs the port that the node listens on, not 0")
        self._timeout = timeout
        self.deadline(None)  # checks the timeout
        self._node = Node(protocol.join_address(host, port), lane)
        self._finalizer = weakref.finalize(self, self._node.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends this client's pins."""
        self._finalizer()

    def deadline(self, timeout: Timeout = None) -> Deadline:
        """Pass this as the `timeout` of several calls to give them one deadline between them."""
        if isinstance(timeout, Deadline):
            return timeout
        return Deadline(self._timeout if timeout is None else timeout)

    def match(self, keys: Keys, *, timeout: Timeout = None) -> int:
        """How many leading blocks are held. Like a read, it counts as a use."""
        deadline, count = self.deadline(timeout), 0
        for part in _requests(keys):
            request = pb.KeysRequest(keys=keys.digests[part].tobytes())
            if reply := self._node.call(protocol.MATCH, request, deadline):
                count = min(count + reply.count, part.stop)
            if count < part.stop:
                break
        return count

    def contains(self, keys: Keys, *, timeout: Timeout = None) -> Array:
        """Which blocks are held. It does not count as a use."""
        return self._ask(protocol.CONTAINS, keys, self.deadline(timeout))

    def put(self, keys: Keys, blocks: Any, *, timeout: Timeout = None) -> Array:
        """Which blocks are stored, or were there already. The first write of a key wins."""
        deadline, parts = self.deadline(timeout), _requests(keys)
        source = as_batch(blocks, len(keys), deadline, writable=False)
        stored = np.zeros(len(keys), bool)
        try:
            for part in parts:
                self._put(keys, source, part, stored, deadline)
        finally:
            source.finish()
        return stored

    def get_into(self, keys: Keys, out: Any, *, timeout: Timeout = None) -> Array:
        """Which buffers now hold their blocks. The others may hold anything."""
        deadline, parts = self.deadline(timeout), _requests(keys)
        target = as_batch(out, len(keys), deadline, writable=True)
        hit = np.zeros(len(keys), bool)

        def read(part: slice) -> None:
            Read(self._node, keys.digests[part], part.start, deadline).into(target, hit)

        if len(keys) == 1 and not isinstance(target, DeviceBlocks):
            size = target.sizes.item(0)
            small = size <= SMALL_BYTES and read_small(self._node, bytes(keys), size, deadline)
            if small:
                drain(small, target.views(_FIRST))
                hit[0] = True
            elif small is not None:
                read(parts[0])
            target.finish()
        else:
            if not self._node.shares_memory:  # a socket moves only so much
                parts = [
                    slice(part.start + share.start, part.start + share.stop)
                    for part in parts
                    for share in shares(target.sizes[part])
                ]
            try:
                self._node.in_parallel(read, parts, deadline)
            finally:
                target.finish()
        return hit

    def get(self, keys: Keys, *, timeout: Timeout = None) -> list[bytes | None]:
        deadline, parts = self.deadline(timeout), _requests(keys)
        if len(keys) == 1 and (small := read_small(self._node, bytes(keys), 0, deadline)) != b"":
            return [small]
        found: list[bytes | None] = [None] * len(keys)
        for part in parts:
            Read(self._node, keys.digests[part], part.start, deadline).copies(found)
        return found

    @contextlib.contextmanager
    def view(self, keys: Keys, *, timeout: Timeout = None) -> Iterator[list[memoryview | None]]:
        """Read-only buffers, valid until the context exits.

        On the node's own host they are the node's memory, up to a quarter of it, and else copies.
        """
        deadline, parts = self.deadline(timeout), _requests(keys)
        found: list[Any] = [None] * len(keys)
        with contextlib.ExitStack() as loans:
            for part in parts:
                read = Read(self._node, keys.digests[part], part.start, deadline)
                loans.enter_context(read.borrowed(found))
            views = [None if block is None else memoryview(block) for block in found]
            try:
                yield list(views)
            finally:
                for view in (view for view in views if view is not None):
                    with contextlib.suppress(BufferError):  # an array still wraps it
                        view.release()

    def delete(self, keys: Keys, *, timeout: Timeout = None) -> Array:
        """Which blocks were held."""
        return self._ask(protocol.DELETE, keys, self.deadline(timeout))

    def prefetch(self, keys: Keys, *, timeout: Timeout = None) -> Array:
        """Which blocks are held. The node starts to bring those on flash into RAM."""
        return self._ask(protocol.PREFETCH, keys, self.deadline(timeout))

    def pin(self, keys: Keys, seconds: float, *, timeout: Timeout = None) -> Array:
        """Which blocks will not be evicted for `seconds`, or until this client goes. 0 unpins."""
        if not seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, not {seconds}")
        return self._ask(protocol.PIN, keys, self.deadline(timeout), seconds=seconds)

    def flush(self, timeout: Timeout = 60) -> bool:
        """True once every earlier put and delete is synced to flash, or evicted."""
        deadline = self.deadline(timeout)

        def work(_: Session, connection: Connection) -> bool:
            request = pb.FlushRequest(timeout_ms=deadline.node_ms())
            return bool(connection.call(protocol.FLUSH, request, deadline).synced)

        return bool(self._node.run(work, deadline))

    def stats(self, *, timeout: Timeout = None) -> dict[str, dict[str, Any]]:
        """Figures for each node, by address. docs/client.md lists them."""
        deadline, node = self.deadline(timeout), self._node

        def work(session: Session, connection: Connection) -> dict[str, Any]:
            reply = connection.call(protocol.STATS, pb.StatsRequest(), deadline)
            drives = [_fields(drive) for drive in reply.drives]
            lane = session.ready(deadline).name
            return {"up": True, "lane": lane, **_fields(reply), "drives": drives}

        figures = node.run(work, deadline) or {"up": False, "error": node.last_problem}
        return {node.address: figures | {"client": dict(node.problems)}}

    def _ask(self, method: Method, keys: Keys, deadline: Deadline, **fields: Any) -> Array:
        parts = _requests(keys)
        answers = np.zeros(len(keys), bool)
        for part in parts:
            if outcome := self._mask(method, keys.digests[part], deadline, **fields):
                answers[part] = outcome[0]
        return answers

    def _mask(
        self, method: Method, digests: Array, deadline: Deadline, **fields: Any
    ) -> tuple[Array, pb.HelloReply] | None:
        def work(session: Session, connection: Connection) -> tuple[Array, pb.HelloReply]:
            request = method.request(keys=digests.tobytes(), **fields)
            if method is protocol.PIN:
                request.client_id = session.client_id
            reply = connection.call(method, request, deadline)
            return unpack("mask", reply.mask, MASK, len(digests)), session.hello

        return self._node.run(work, deadline)

    def _put(
        self, keys: Keys, source: Batch, part: slice, stored: Array, deadline: Deadline
    ) -> None:
        if not (offer := self._mask(protocol.OFFER, keys.digests[part], deadline)):
            return
        stored[part], limits = offer
        missing = (~stored[part]).nonzero()[0] + part.start
        fits = source.sizes[missing] <= limits.max_block_bytes
        if not fits.all():
            message = f"the node's RAM is too small for blocks over {limits.max_block_bytes} bytes"
            self._node.note("too_large", message, int((~fits).sum()))
            missing = missing[fits]

        overtaken = []

        def store(which: Array) -> None:
            digests, sizes = keys.digests[which], source.sizes[which]

            def send(move: Move) -> bytes:
                return checksums.bind(hash_all(source, which, move), digests).tobytes()

            def work(_: Session, connection: Connection) -> None:
                request = pb.PutRequest(
                    keys=digests.tobytes(),
                    sizes=sizes.tobytes(),
                    lineage=keys.lineage.take(which).tobytes(),
                    timeout_ms=deadline.node_ms(),
                )
                reply = connection.put(request, total(sizes), send, deadline)
                stored[which] = unpack("mask", reply.mask, MASK, len(which))
                if reply.before_parent and which[0] > missing[0]:
                    overtaken.append(which)

            self._node.run(work, deadline)

        puts = [missing[share] for share in shares(source.sizes[missing], limits.put_bytes)]
        self._node.in_parallel(store, puts, deadline)
        if overtaken:
            self._mask(protocol.OFFER, keys.digests[part], deadline)


def _requests(keys: Keys) -> list[slice]:
    if not isinstance(keys, Keys):
        raise TypeError(
            f"keys must come from Namespace.keys or .named, not be {type(keys).__name__}"
        )
    count = len(keys)
    return [slice(start, min(start + MAX_KEYS, count)) for start in range(0, count, MAX_KEYS)]


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
