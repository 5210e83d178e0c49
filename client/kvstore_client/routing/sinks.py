"""Where a read's blocks go: into the caller's buffers, or into a list."""

import contextlib
from typing import Any, Protocol

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, Positions, Sizes
from kvstore_client.buffers.checks import as_scattered
from kvstore_client.buffers.staging import Batch, Subset, as_source
from kvstore_client.buffers.transfer import copy_from, move_and_hash
from kvstore_client.deadline import Deadline
from kvstore_client.node import reads
from kvstore_client.node.remote import RemoteNode


class Sink(Protocol):
    """`rows` are in increasing order. Only one thread at a time works on a row."""

    hit: Mask

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None: ...

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        """Takes whole, verified blocks that were read elsewhere."""

    def bytes_of(self, rows: Positions) -> int:
        """As far as is known."""

    def sizes_of(self, rows: Positions) -> Sizes:
        """Of hits."""

    def source(self, rows: Positions) -> Batch | None:
        """These hits as the blocks of a put, unless they are on a GPU."""


class BufferSink:
    def __init__(self, keys: Keys, out: Batch) -> None:
        self.hit = np.zeros(len(keys), bool)
        self._keys, self._out = keys, out

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None:
        self.hit[rows] = reads.get_into(node, self._keys[rows], Subset(self._out, rows), deadline)

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        wanted = (self._out.sizes[rows] == list(map(len, blocks))) & ~self.hit[rows]
        views = [memoryview(blocks[place]) for place in wanted.nonzero()[0]]
        rows = rows[wanted]
        with contextlib.suppress(TimeoutError):
            for run, _ in move_and_hash(self._out, rows, copy_from(views, deadline)):
                self.hit[rows[run]] = True

    def bytes_of(self, rows: Positions) -> int:
        return int(self._out.sizes[rows].sum())

    def sizes_of(self, rows: Positions) -> Sizes:
        return self._out.sizes[rows]

    def source(self, rows: Positions) -> Batch | None:
        whole = as_source(self._out)
        return None if whole is None else Subset(whole, rows)


class ListSink:
    """With `loans`, blocks are borrowed until that closes."""

    def __init__(self, keys: Keys, loans: contextlib.ExitStack | None = None) -> None:
        self.hit = np.zeros(len(keys), bool)
        self.found: list[Any] = [None] * len(keys)
        self._keys, self._loans = keys, loans

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None:
        keys, loans = self._keys[rows], self._loans
        blocks = (
            reads.borrow(node, keys, loans, deadline) if loans else reads.get(node, keys, deadline)
        )
        self.adopt(rows, blocks, deadline)

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        for row, block in zip(rows.tolist(), blocks, strict=True):
            if block is not None:
                self.found[row], self.hit[row] = block, True

    def bytes_of(self, rows: Positions) -> int:
        return sum(len(self.found[row] or b"") for row in rows.tolist())

    def sizes_of(self, rows: Positions) -> Sizes:
        return np.array([len(self.found[row]) for row in rows.tolist()])

    def source(self, rows: Positions) -> Batch | None:
        return as_scattered([self.found[row] for row in rows.tolist()])
