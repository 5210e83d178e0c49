"""Where a read's blocks go: into the caller's buffers, or into a list."""

import contextlib
from typing import Any, Protocol

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore_client.buffers.host import as_blocks
from kvstore_client.buffers.staging import Batch, Subset, as_source
from kvstore_client.buffers.transfer import copy_from, move_and_hash
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient


class Sink(Protocol):
    """`rows` is an increasing array of positions. Only one thread at a time works on a row."""

    hit: Array

    def read(self, rows: Array, node: NodeClient, deadline: Deadline) -> None: ...

    def adopt(self, rows: Array, blocks: list[Any], deadline: Deadline) -> None:
        """Takes whole, verified blocks that were read elsewhere."""

    def bytes_of(self, rows: Array) -> int:
        """As far as is known."""

    def source(self, rows: Array) -> Batch | None:
        """These hits as the blocks of a put, unless they are on a GPU."""


class Into:
    def __init__(self, keys: Keys, target: Batch) -> None:
        self.hit = np.zeros(len(keys), bool)
        self._keys, self._target = keys, target

    def read(self, rows: Array, node: NodeClient, deadline: Deadline) -> None:
        self.hit[rows] = node.get_into(self._keys[rows], Subset(self._target, rows), deadline)

    def adopt(self, rows: Array, blocks: list[Any], deadline: Deadline) -> None:
        wanted = (self._target.sizes[rows] == list(map(len, blocks))) & ~self.hit[rows]
        views = [memoryview(blocks[place]) for place in wanted.nonzero()[0]]
        rows = rows[wanted]
        with contextlib.suppress(TimeoutError):
            for run, _ in move_and_hash(self._target, rows, copy_from(views, deadline)):
                self.hit[rows[run]] = True

    def bytes_of(self, rows: Array) -> int:
        return int(self._target.sizes[rows].sum())

    def source(self, rows: Array) -> Batch | None:
        whole = as_source(self._target)
        return None if whole is None else Subset(whole, rows)


class Listing:
    """With `loans`, blocks are borrowed until that closes."""

    def __init__(self, keys: Keys, loans: contextlib.ExitStack | None = None) -> None:
        self.hit = np.zeros(len(keys), bool)
        self.found: list[Any] = [None] * len(keys)
        self._keys, self._loans = keys, loans

    def read(self, rows: Array, node: NodeClient, deadline: Deadline) -> None:
        keys, loans = self._keys[rows], self._loans
        blocks = node.borrow(keys, loans, deadline) if loans else node.get(keys, deadline)
        self.adopt(rows, blocks, deadline)

    def adopt(self, rows: Array, blocks: list[Any], deadline: Deadline) -> None:
        for row, block in zip(rows.tolist(), blocks, strict=True):
            if block is not None:
                self.found[row], self.hit[row] = block, True

    def bytes_of(self, rows: Array) -> int:
        return sum(len(self.found[row] or b"") for row in rows.tolist())

    def source(self, rows: Array) -> Batch | None:
        return as_blocks([self.found[row] for row in rows.tolist()], len(rows), writable=False)
