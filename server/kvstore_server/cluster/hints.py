"""The deletes and clears that this node keeps for members that missed them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_digest

from kvstore.protocol import MAX_HINTED_CLEARS
from kvstore.v1 import kvstore_pb2 as pb

MAX_BYTES = 4 << 20  # about 250,000 keys
_ENTRY_BYTES = 64  # counted for each hint and node, besides the hint's own size
_PAGE_BYTES = 256 << 10


class _Entry(NamedTuple):
    number: int  # in the order of arrival
    hint: pb.Hint


class HintLog:
    """When it is full, the node that is furthest behind gets one hint instead: clear everything."""

    def __init__(self) -> None:
        self.changes = 0
        self._by_node: dict[str, dict[bytes, _Entry]] = {}  # and then by id, oldest first
        self._numbers = itertools.count(1)
        self._most_bytes = 0  # an upper bound, since counting exactly takes a scan

    def keep(self, hint: pb.Hint, node_ids: Iterable[str]) -> None:
        shared = pb.Hint()
        shared.CopyFrom(hint)
        shared.ClearField("node_ids")
        self._most_bytes += shared.ByteSize()
        for node_id in node_ids:
            entries = self._by_node.setdefault(node_id, {})
            entries.setdefault(hint.erasure_id, _Entry(next(self._numbers), shared))
            self._most_bytes += _ENTRY_BYTES
            self.changes += 1
        if self._most_bytes > MAX_BYTES:
            self.shrink_to(MAX_BYTES * 7 // 8)

    def page(self, node_id: str, cursor: int) -> pb.HintsReply:
        """Each hint names the other nodes that it is kept for."""
        reply, size, clears = pb.HintsReply(), 0, 0
        others = [(name, entries) for name, entries in self._by_node.items() if name != node_id]
        for number, hint in self._by_node.get(node_id, {}).values():
            if size >= _PAGE_BYTES or clears == MAX_HINTED_CLEARS:
                reply.cursor = number
                break
            if number >= cursor:
                (listed := reply.hints.add()).CopyFrom(hint)
                listed.node_ids.extend(n for n, its in others if hint.erasure_id in its)
                size += listed.ByteSize() + _ENTRY_BYTES
                clears += hint.HasField("clear")
        return reply

    def remove(self, node_id: str, ids: Iterable[bytes]) -> None:
        entries = self._by_node.get(node_id, {})
        for erasure_id in ids:
            self.changes += entries.pop(erasure_id, None) is not None
        if not entries:
            self._by_node.pop(node_id, None)

    def drop(self, node_ids: Iterable[str]) -> None:
        for node_id in self._by_node.keys() & node_ids:
            del self._by_node[node_id]
            self.changes += 1

    def newest(self) -> dict[str, bytes]:
        return {node_id: next(reversed(entries)) for node_id, entries in self._by_node.items()}

    def count(self, node_id: str) -> int:
        return len(self._by_node.get(node_id, ()))

    def shrink_to(self, size_bytes: int) -> None:
        hints = [hint for entries in self._by_node.values() for _, hint in entries.values()]
        sharers = Counter(map(id, hints))  # a hint's own size counts once, for all of its nodes
        sizes = {id(hint): hint.ByteSize() for hint in hints}
        self._most_bytes = sum(sizes.values()) + len(hints) * _ENTRY_BYTES
        for node_id in sorted(self._by_node, key=self._bytes_of, reverse=True):
            if self._most_bytes <= size_bytes:
                break
            for _, hint in self._by_node[node_id].values():
                sharers[id(hint)] -= 1
                self._most_bytes -= _ENTRY_BYTES + (0 if sharers[id(hint)] else sizes[id(hint)])
            # Nodes that keep the same hints choose the same id, so the clear is made only once.
            erasure_id = xxh3_64_digest(node_id.encode() + next(reversed(self._by_node[node_id])))
            hint = pb.Hint(erasure_id=erasure_id, clear=pb.ClearRequest(everything=True))
            self._by_node[node_id] = {erasure_id: _Entry(next(self._numbers), hint)}
            self._most_bytes += _ENTRY_BYTES + hint.ByteSize()
            self.changes += 1

    def within(self, size_bytes: int) -> "HintLog":
        """A copy that is shrunk to this size."""
        copy = HintLog()
        copy._by_node = {node_id: dict(entries) for node_id, entries in self._by_node.items()}
        copy.shrink_to(size_bytes)
        return copy

    def __iter__(self) -> Iterator[pb.Hint]:
        """Each hint once, with the nodes that it is for."""
        hints: dict[bytes, pb.Hint] = {}
        for node_id, entries in self._by_node.items():
            for erasure_id, (_, hint) in entries.items():
                if erasure_id not in hints:
                    hints[erasure_id] = pb.Hint()
                    hints[erasure_id].CopyFrom(hint)
                hints[erasure_id].node_ids.append(node_id)
        return iter(hints.values())

    def _bytes_of(self, node_id: str) -> int:
        return sum(hint.ByteSize() + _ENTRY_BYTES for _, hint in self._by_node[node_id].values())
