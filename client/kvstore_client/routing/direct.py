"""A small read's short cut: it asks each block's first owner for the bytes, with no lookup.

Fixed costs are most of a small request. So the caller's thread sends every node its get, takes the
replies as bytes of its own, and verifies those of many nodes at once. The replies also fill in the
lookup. In the same packet, each node is asked whether it has the blocks of which it is a further
owner, so that read repair sees what it lacks.

It knows only hits and misses. A block that it does not deliver is left to `reading.py`, and so is a
get that is late, which goes on in a thread meanwhile.
"""

from collections import deque
from functools import partial
from time import monotonic

import numpy as np

from kvstore import checksums, protocol
from kvstore.arrays import Positions, total
from kvstore.keys import KEY_BYTES
from kvstore.moves import PIECE_BYTES
from kvstore.protocol import CHECKSUM, POSITION, SIZE
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import reads
from kvstore_client.node.lanes.framed import FramedConnection, Part
from kvstore_client.node.remote import Checkout, timeout_ms
from kvstore_client.routing.jobs import BRIEF_S, go_on_in_a_thread, order_for_waiting
from kvstore_client.routing.lookup import PATIENCE, Cells, Lookup
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.reading import PrivateRead, ReadTimes
from kvstore_client.routing.sinks import Sink

# The most for each node, on average. More is worth a lookup and the nodes' threads.
_SHARE_BYTES = 512 << 10
_WAIT_S = BRIEF_S / 2  # a node that is silent for this long gets the other half in the lookup
_HELD, _UNKNOWN = 1, 2  # as in a mask, 0 says that a block is absent


class _Shares:
    """Some cells of a lookup, node by node, and what the nodes have said of them."""

    def __init__(self, lookup: Lookup, cells: Cells) -> None:
        self.cells, self.of = lookup.in_node_order(cells)
        self.rows = self.cells // lookup.width
        self.digests = lookup.keys.digests.take(self.rows, axis=0)
        self.said = bytearray([_UNKNOWN]) * len(cells)
        self._keys = self.digests.tobytes()

    def keys_of(self, share: slice) -> bytes:
        return self._keys[share.start * KEY_BYTES : share.stop * KEY_BYTES]

    def enter_into(self, lookup: Lookup) -> None:
        said = np.frombuffer(self.said, np.uint8)
        known = said < _UNKNOWN
        lookup.note(self.cells[known], said[known] == _HELD)


class DirectRead:
    def __init__(self, lookup: Lookup, sink: Sink, times: ReadTimes, deadline: Deadline) -> None:
        self._lookup, self._sink, self._times, self._deadline = lookup, sink, times, deadline
        self._sent: deque[tuple[ProbedNode, Checkout]] = deque()
        self._late: dict[ProbedNode, PrivateRead] = {}
        self._parts: list[tuple[Part, int]] = []  # to be verified, with where their shares start
        self._parts_bytes = self._verified_bytes = 0
        self._further: _Shares | None = None

    def run(self, rows: Positions) -> dict[ProbedNode, PrivateRead]:
        """Does nothing if these rows are too large. Returns the gets that are still under way."""
        lookup, times, began = self._lookup, self._times, monotonic()
        self._first = first = _Shares(lookup, rows * lookup.width)
        sizes = self._sink.sizes_wanted(first.rows)
        if (total(sizes) or len(rows) * times.block_bytes) > _SHARE_BYTES * len(first.of):
            return {}
        if lookup.first_columns > 1:
            self._further = _Shares(lookup, lookup.cells(rows, np.arange(1, lookup.first_columns)))
        try:
            self._send(sizes.tobytes())
            self._receive()
        finally:
            for _, checkout in self._sent:  # left only by an interrupt
                checkout.connection.close()
        first.enter_into(lookup)
        if self._further:
            self._further.enter_into(lookup)
        if self._late:
            lookup.begin(BRIEF_S - _WAIT_S)
        elif blocks := first.said.count(_HELD):
            times.note(monotonic() - began, self._verified_bytes, blocks, len(first.of))
        return self._late

    def _send(self, sizes: bytes) -> None:
        first, further, width = self._first, self._further, SIZE.itemsize
        model, time_ms = self._lookup.keys.model, timeout_ms(self._deadline)
        for node, share in first.of.items():
            if node.whole.down or not (checkout := node.check_out()):
                continue
            self._sent.append((node, checkout))
            get = pb.GetRequest(
                keys=first.keys_of(share),
                sizes=sizes[share.start * width : share.stop * width],
                model=model,
                timeout_ms=time_ms,
                verifies=True,
                tentative=True,
            )
            if further and (its := further.of.get(node)):
                contains = pb.KeysRequest(keys=further.keys_of(its))
                checkout.connection.send_ahead((protocol.CONTAINS, contains), (protocol.GET, get))
            else:
                checkout.connection.send_ahead((protocol.GET, get))

    def _receive(self) -> None:
        wait_s = min(_WAIT_S, self._deadline.remaining_s * PATIENCE / 2)
        patience = self._deadline.branch(wait_s)
        order_for_waiting(self._sent)
        while self._sent:
            whole = self._take_replies(self._sent[0][0], self._sent[0][1].connection, patience)
            node, checkout = self._sent.popleft()
            if whole:
                checkout.session.give(checkout.connection)
            else:
                self._leave_to_a_thread(node, checkout)
            if self._parts_bytes >= PIECE_BYTES:  # while they are still in the CPU's cache
                self._verify()
                patience = patience if self._late else self._deadline.branch(wait_s)
        self._verify()

    def _take_replies(
        self, node: ProbedNode, connection: FramedConnection, patience: Deadline
    ) -> bool:
        """Whether all of them have come."""
        if (further := self._further) and (its := further.of.get(node)):
            if not (reply := connection.take_reply(patience)):
                return False
            if len(mask := reply.mask) == its.stop - its.start:
                further.said[its] = mask
        share = self._first.of[node]
        while self._deadline.remaining_s > 0 and (part := connection.take_part(patience)):
            self._parts.append((part, share.start))
            self._parts_bytes += part.bytes
            if part.reply.last:
                node.note_misses(part.reply)
                # All count as absent, until `_verify` notes those that have come.
                self._first.said[share] = bytes(share.stop - share.start)
                return True
        return False

    def _leave_to_a_thread(self, node: ProbedNode, checkout: Checkout) -> None:
        rows = self._first.rows[self._first.of[node]]
        read = partial(reads.get, node, self._lookup.keys[rows], sent=checkout)
        self._late[node] = PrivateRead(
            rows, go_on_in_a_thread(node, read, self._deadline, checkout)
        )

    def _verify(self) -> None:
        """Notes which blocks have come, and gives the sink those that have their checksums."""
        parts, self._parts, first = self._parts, [], self._first
        self._verified_bytes, self._parts_bytes = self._verified_bytes + self._parts_bytes, 0
        blocks: list[bytes] = []
        for part, _ in parts:
            blocks += part.blocks
        if not blocks:
            return
        starts = np.repeat([start for _, start in parts], [len(part.blocks) for part, _ in parts])
        positions = np.frombuffer(b"".join([part.reply.positions for part, _ in parts]), POSITION)
        expected = np.frombuffer(b"".join([part.reply.checksums for part, _ in parts]), CHECKSUM)
        # A checksum is bound to its key, so a block at a wrong position fails it.
        places = (starts + positions) % len(first.rows)
        np.frombuffer(first.said, np.uint8)[places] = _HELD
        actual = checksums.bind(checksums.hash_each(blocks), first.digests.take(places, axis=0))
        good = (actual == expected).nonzero()[0]
        by_row = np.zeros(len(self._sink.hit), np.intp)  # 1 more than the number of its block
        by_row[first.rows.take(places.take(good))] = good + 1
        rows = by_row.nonzero()[0]
        numbers = (by_row.take(rows) - 1).tolist()
        self._sink.adopt(rows, list(map(blocks.__getitem__, numbers)), self._deadline)
