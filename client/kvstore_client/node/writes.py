"""A put to one node: first an offer of the keys, and then the blocks that the node lacks."""

import contextlib
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from kvstore import Keys, checksums, protocol
from kvstore.arrays import Births, Mask, Origins, Positions, Sizes, total
from kvstore.keys import is_mixed
from kvstore.names import SEEN
from kvstore.protocol import CHECKSUM, MASK, MAX_COPIED_NAMES, pack_origins, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.framing import INLINE_BYTES
from kvstore_client.buffers.coded import encode_blocks
from kvstore_client.buffers.host import Single
from kvstore_client.buffers.staging import Batch
from kvstore_client.buffers.transfer import Move, hash_all, shared_extents
from kvstore_client.deadline import Deadline
from kvstore_client.node.clock import NodeClock
from kvstore_client.node.lanes import Connection
from kvstore_client.node.lanes.framed import FramedConnection
from kvstore_client.node.queries import parts_of
from kvstore_client.node.remote import RemoteNode, timeout_ms
from kvstore_client.node.session import Session
from kvstore_client.node.writer import default_writer

_NONE, _FIRST = np.arange(0), np.arange(1)
_CODED_PUT_BYTES = 8 << 20  # short, so that one thread's put travels while another's is encoded


class Written(NamedTuple):
    stored: Mask  # now, or already
    sent: Mask  # those of them whose bytes this call moved


class Offered(NamedTuple):
    """What a node said to a lookup that it took as an offer."""

    held: Mask
    clock: float


def put(
    node: RemoteNode,
    keys: Keys,
    source: Batch,
    deadline: Deadline,
    *,
    continuing: bool = False,
    origins: Origins | None = None,
    born: Births | None = None,
    offered: Offered | None = None,
) -> Written:
    """`continuing` says that the blocks grow a stored conversation, which a busy node still admits.

    With `origins`, they are copies that have just been read from another node. `born` has the
    time of each block that another node holds already, whose age this one is to keep, or else 0.
    """
    write = _Write(node, keys, source, deadline, continuing, origins, born)
    if isinstance(source, Single) and len(source.memory) <= INLINE_BYTES and not keys.codec:
        rows = write.send_single(source.memory, offered)
        while len(rows):
            rows = write.offer_and_send(rows)
        return Written(write.stored, write.sent)
    for part in parts_of(keys):
        rows = np.arange(part.start, part.stop)
        if offered:
            rows = write.after_lookup(rows, offered)
        while len(rows):
            rows = write.offer_and_send(rows)
    return Written(write.stored, write.sent)


def refusal(node: RemoteNode, keys: Keys, source: Batch, deadline: Deadline) -> Mask | None:
    """Only offers the keys. If the node has no headroom for them, returns those that it holds."""
    write, rows = _Write(node, keys, source, deadline, False, None, None), np.arange(len(keys))
    if (reply := write.offer(rows)) is None or reply.mode or not reply.retry_ms:
        return None
    write.note_refusals(reply, rows)
    return write.stored


class _Write:
    """A method that returns rows returns those that have to be offered once more."""

    def __init__(
        self,
        node: RemoteNode,
        keys: Keys,
        source: Batch,
        deadline: Deadline,
        continuing: bool,
        origins: Origins | None,
        born: Births | None,
    ) -> None:
        self.stored, self.sent = np.zeros(len(keys), bool), np.zeros(len(keys), bool)
        self._node, self._keys, self._source, self._deadline = node, keys, source, deadline
        self._continuing, self._origins, self._born = continuing, origins, born
        self._began = 0.0  # when the first request was sent, by our clock
        self._answered_at = 0.0  # when the node first answered, by its own

    def offer_and_send(self, rows: Positions) -> Positions:
        if total(self._source.sizes.take(rows)) <= INLINE_BYTES:  # quicker to send than to offer
            first = not self._answered_at
            return self._after_unoffered(self._put(rows, admitted=False), rows, first=first)
        reply = self.offer(rows)
        if reply is None or reply.retry_ms:
            return self.note_refusals(reply, rows)
        return self._send_missing(rows, admitted=True)

    def after_lookup(self, rows: Positions, offered: Offered) -> Positions:
        self.stored[rows], self._answered_at = offered.held.take(rows), offered.clock
        self._note_stored(offered.held.tobytes(), self._node.hello)
        return self._send_missing(rows, admitted=False)

    def send_single(self, block: memoryview, offered: Offered | None) -> Positions:
        """Like the two methods above, for a call's only block, if that is small."""
        if offered and offered.held.item():
            return self.after_lookup(_FIRST, offered)
        self._answered_at = offered.clock if offered else 0.0

        def send(move: Move) -> bytes:
            move([block])
            checksum = checksums.checksum_one(bytes(self._keys), block)
            return checksum.to_bytes(CHECKSUM.itemsize, "little")

        def put(connection: Connection, request: pb.PutRequest) -> pb.PutReply:
            return connection.put(request, len(block), send, self._deadline)

        reply = self._exchange(self._keys, _FIRST, self._source.sizes, put, admitted=False)
        return self._after_unoffered(reply, _FIRST, first=not offered)

    def _after_unoffered(
        self, reply: pb.PutReply | None, rows: Positions, *, first: bool
    ) -> Positions:
        # A first request gives the earliest time at which it may have begun, so an erasure from
        # just before the put can bar it. Send those rows again, now that the node's time is known.
        if first and self._answered_at and reply and reply.overtaken:
            return rows.compress(~self.stored.take(rows))
        return self.note_refusals(reply, rows)

    def _send_missing(self, rows: Positions, *, admitted: bool) -> Positions:
        """Sends them in several puts at once. Unless `admitted`, the first asks for admission."""
        node, sizes, limits = self._node, self._source.sizes, self._node.hello
        missing = rows[~self.stored.take(rows)]
        if too_large := np.count_nonzero(oversized := sizes[missing] > limits.max_block_bytes):
            message = f"the node's RAM is too small for blocks over {limits.max_block_bytes} bytes"
            node.note("too_large", message, int(too_large))
            missing = missing[~oversized]
        again, out_of_order = [rows[:0]], []

        def send(run: slice) -> None:
            reply = self._put(missing[run], admitted=admitted or run.start > 0)
            again.append(self.note_refusals(reply, missing[run]))
            if reply and reply.before_parent and run.start > 0:
                out_of_order.append(run)

        if self._keys.codec:
            runs = node.split_for_streams(sizes[missing], min(limits.put_bytes, _CODED_PUT_BYTES))
        else:  # a put takes the node's loop as long as copying a few megabytes takes on its host
            cost = 4 if node.lane == "shm" else 1
            runs = node.split_for_streams(sizes[missing], limits.put_bytes, cost)
        node.in_parallel(send, runs, self._deadline)
        if out_of_order and not is_mixed(self._keys.lineage):
            # The node evicts a chain from its tail, so it has to hear the order that it missed.
            request = pb.OfferRequest(keys=self._keys.digests[rows].tobytes(), continuing=True)
            node.call(protocol.OFFER, request, self._deadline)
        return np.sort(np.concatenate(again))

    def note_refusals(
        self, reply: pb.OfferReply | pb.PutReply | None, rows: Positions
    ) -> Positions:
        """Notes why any of these rows were refused.

        A node refuses a whole request for the mode of its first key's model. The rows of other
        models are then offered again.
        """
        if reply is None or 0 not in reply.mask:
            return _NONE
        node, refused = self._node, ~self.stored.take(rows)
        if reply.mode:
            models = self._keys.lineage["model"].take(rows)
            others = models != models[0]
            message = f"{SEEN.label(models.item(0))} is {reply.mode}"
            node.note("mode", message, int((refused & ~others).sum()))
            return rows.compress(others)
        if reply.retry_ms:
            node.note_refusal(reply.retry_ms / 1000)
            message = f"no headroom for a new conversation; retry in {reply.retry_ms} ms"
        else:
            message = "no room in time, or the blocks were erased on their way"
        node.note("refused", message, int(refused.sum()))
        return _NONE

    def offer(self, rows: Positions) -> pb.OfferReply | None:
        keys = self._keys if len(rows) == len(self._keys) else self._keys[rows]
        request = pb.OfferRequest(
            keys=bytes(keys),
            first_lineage=keys.lineage[:1].tobytes(),
            continuing=self._continuing,
            copy=self._origins is not None,
            mixed=self._origins is None and is_mixed(keys.lineage),
            model=keys.model,
        )

        def work(session: Session, connection: Connection) -> pb.OfferReply:
            sent_at = self._note_request()
            reply: pb.OfferReply = connection.call(protocol.OFFER, request, self._deadline)
            self._note_answer(session.clock, reply.clock, sent_at)
            self.stored[rows] = unpack("mask", reply.mask, MASK, len(rows))
            self._note_stored(reply.mask, session.hello)
            return reply

        return self._node.run(work, self._deadline)

    def _put(self, rows: Positions, *, admitted: bool) -> pb.PutReply | None:
        keys = self._keys if len(rows) == len(self._keys) else self._keys[rows]
        source, which = self._source, rows
        if keys.codec:
            try:
                source, which = encode_blocks(source, rows, self._deadline), np.arange(len(rows))
            except TimeoutError:
                if not self._deadline.cancelled:
                    self._node.note("timeouts", f"no time to encode {len(rows)} blocks")
                return None
        count = total(sizes := source.sizes.take(which))

        def send(move: Move) -> bytes:
            return checksums.bind(hash_all(source, which, move), keys.digests).tobytes()

        def put(connection: Connection, request: pb.PutRequest) -> pb.PutReply:
            if (
                count > INLINE_BYTES
                and isinstance(connection, FramedConnection)
                and connection.reads_in_place
                and (extents := shared_extents(source, which))
            ):
                with contextlib.closing(extents):
                    return connection.put_in_place(request, extents, self._deadline)
            return connection.put(request, count, send, self._deadline)

        return self._exchange(keys, rows, sizes, put, admitted=admitted)

    def _exchange(
        self,
        keys: Keys,
        rows: Positions,
        sizes: Sizes,
        put: Callable[[Connection, pb.PutRequest], pb.PutReply],
        *,
        admitted: bool,
    ) -> pb.PutReply | None:
        """`keys` and `sizes` are those of the rows. `put` sends the request and the blocks."""

        def work(session: Session, connection: Connection) -> pb.PutReply:
            sent_at = self._note_request()
            request = pb.PutRequest(
                keys=bytes(keys),
                sizes=sizes.tobytes(),
                lineage=keys.lineage.tobytes(),
                timeout_ms=timeout_ms(self._deadline),
                offered_at=self._began_on_node(session.clock),
                admitted=admitted,
                continuing=self._continuing,
                model=keys.model,
                **self._provenance(keys, rows),
            )
            reply = put(connection, request)
            self._note_answer(session.clock, reply.clock, sent_at)
            if (mask := reply.mask) == b"\1" and len(rows) == 1:
                self.stored[rows.item()] = self.sent[rows.item()] = True
            else:
                self.stored[rows] = self.sent[rows] = unpack("mask", mask, MASK, len(rows))
            self._note_stored(mask, session.hello)
            return reply

        return self._node.run(work, self._deadline)

    def _began_on_node(self, clock: NodeClock) -> float:
        """When this put began, by the node's clock. The node refuses what was erased since.

        That is known only within bounds. It must not be later than the request is sent, or the
        network could hold the request back past an erasure. So the first request gives the lower
        bound. Once the node has answered, the time of that answer is safe, and so is the upper
        bound if it is earlier. Neither lets an erasure from before the put bar it.
        """
        if self._answered_at:
            return min(self._answered_at, clock.latest(self._began))
        return clock.earliest(self._began)

    def _note_request(self) -> float:
        now = monotonic()
        self._began = self._began or now
        return now

    def _note_answer(self, clock: NodeClock, reading: float, sent_at: float) -> None:
        clock.observe(reading, sent_at)
        self._answered_at = self._answered_at or reading

    def _note_stored(self, mask: bytes, hello: pb.HelloReply) -> None:
        """A block that was there already counts too, as it may not be synced yet."""
        if 1 in mask:
            self._node.changes.note_put(hello)

    def _provenance(self, keys: Keys, rows: Positions) -> dict[str, Any]:
        """The fields of a put that say who computed its blocks, when, and for which cache."""
        if self._origins is None:
            born = b"" if self._born is None else self._born[rows].tobytes()
            writer = self._node.dialer.writer or default_writer()
            return {"writer": writer, "born": born, "cache": keys.cache_tag or None}
        origins = self._origins[rows]
        tags = np.union1d(origins["writer"], keys.lineage["model"])[:MAX_COPIED_NAMES]
        (packed, caches), names = pack_origins(origins), map(SEEN.label, tags.tolist())
        return {"copy": True, "origins": packed, "caches": caches, "names": names}
