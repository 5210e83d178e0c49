"""Where a read's blocks go: into the caller's buffers, or into a list."""

import contextlib
from itertools import compress
from typing import Any, Protocol

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, Positions, Sizes
from kvstore.protocol import SIZE
from kvstore_client.buffers.checks import as_scattered
from kvstore_client.buffers.staging import Batch, Subset, as_source
from kvstore_client.buffers.transfer import copy_blocks
from kvstore_client.deadline import Deadline
from kvstore_client.node import reads
from kvstore_client.node.remote import RemoteNode


class Sink(Protocol):
    """`rows` are in increasing order. Only one thread at a time works on a row."""

    hit: Mask
    copies: bool  # it borrows none of a node's memory, so bytes read elsewhere serve as well

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None: ...

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        """Takes whole, verified blocks that were read elsewhere. A miss is None."""

    def sizes_wanted(self, rows: Positions) -> Sizes:
        """Empty if any will do. These rows may be in any order."""

    def bytes_of(self, rows: Positions) -> int:
        """As far as is known."""

    def sizes_of(self, rows: Positions) -> Sizes:
        """Of hits."""

    def source(self, rows: Positions) -> Batch | None:
        """These hits as the blocks of a put, unless they are on a GPU."""


class BufferSink:
    def __init__(self, keys: Keys, out: Batch) -> None:
        self.hit = np.zeros(len(keys), bool)
        self.copies = True
        self._keys, self._out = keys, out

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None:
        self.hit[rows] = reads.get_into(node, self._keys[rows], Subset(self._out, rows), deadline)

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        rows, blocks = _hits(rows, blocks)
        sizes = np.fromiter(map(len, blocks), SIZE, len(blocks))
        if 0 in (wanted := (self._out.sizes.take(rows) == sizes) & ~self.hit.take(rows)).tobytes():
            rows, blocks = rows[wanted], list(compress(blocks, wanted.tolist()))
        with contextlib.suppress(TimeoutError):
            for run in copy_blocks(blocks, self._out, rows, deadline):
                self.hit[rows[run]] = True

    def sizes_wanted(self, rows: Positions) -> Sizes:
        return self._out.sizes.take(rows)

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
        self.copies = loans is None
        self._keys, self._loans = keys, loans

    def read(self, node: RemoteNode, rows: Positions, deadline: Deadline) -> None:
        keys, loans = self._keys[rows], self._loans
        blocks = (
            reads.borrow(node, keys, loans, deadline) if loans else reads.get(node, keys, deadline)
        )
        self.adopt(rows, blocks, deadline)

    def adopt(self, rows: Positions, blocks: list[Any], deadline: Deadline) -> None:
        (rows, blocks), found = _hits(rows, blocks), self.found
        for row, block in zip(rows.tolist(), blocks, strict=True):
            found[row] = block
        self.hit[rows] = True

    def sizes_wanted(self, rows: Positions) -> Sizes:
        return np.empty(0, SIZE)

    def bytes_of(self, rows: Positions) -> int:
        return sum(len(self.found[row] or b"") for row in rows.tolist())

    def sizes_of(self, rows: Positions) -> Sizes:
        return np.array([len(self.found[row]) for row in rows.tolist()])

    def source(self, rows: Positions) -> Batch | None:
        return as_scattered([self.found[row] for row in rows.tolist()])


def _hits(rows: Positions, blocks: list[Any]) -> tuple[Positions, list[Any]]:
    if all(blocks):  # no block is empty
        return rows, blocks
    return rows.compress(list(map(bool, blocks))), list(filter(None, blocks))
