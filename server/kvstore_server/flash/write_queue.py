"""The blocks that are QUEUED for flash, in order, and how far their writing has come."""

from array import array
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kvstore.arrays import Mask, Positions, Sizes, batches, total
from kvstore.protocol import MAX_KEYS
from kvstore_server.blocks.states import BlockStates
from kvstore_server.index import Slots
from kvstore_server.space import footprints
from kvstore_server.waiting import Signal

_REWRITE = -1  # in place of a position in the queue, and ahead of them all


@dataclass(eq=False, slots=True)
class Batch:
    """Blocks that have been taken from the queue. Each must go to `finish`, `skip` or `retry`."""

    slots: Slots
    lengths: Sizes  # their footprints
    bytes: int
    position: int  # in the queue, of the first block that was taken with them
    refused_by: frozenset[int] = frozenset()  # the numbers of the drives that cannot take them

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, which: Mask | Positions | slice) -> Self:
        lengths = self.lengths[which]
        return replace(self, slots=self.slots[which], lengths=lengths, bytes=total(lengths))


class WriteQueue:
    def __init__(self, states: BlockStates) -> None:
        self.changed = Signal()  # notified whenever blocks come, or their write ends
        self._states, self._index = states, states.index
        self._new = array("i")  # of slots
        self._rewrites = array("i")  # these go first, as any flush may be waiting for them
        self._position = 0  # how many new blocks have ever been taken
        self._unfinished: Counter[int] = Counter()  # blocks, by their batch's position
        self._unfinished_bytes = 0

    def __len__(self) -> int:
        """Of the blocks that wait to be taken."""
        return len(self._new) + len(self._rewrites)

    @property
    def waiting_bytes(self) -> int:
        return self._states.queued_bytes - self._unfinished_bytes

    @property
    def next_length(self) -> int:
        return int(footprints(self._index.size[(self._rewrites or self._new)[:1]]).item())

    @property
    def end(self) -> int:
        """The position after the last block."""
        return self._position + len(self._new)

    def is_taken_to(self, end: int) -> bool:
        return self._position >= end and not self._rewrites

    def is_finished_to(self, end: int) -> bool:
        return self.is_taken_to(end) and min(self._unfinished, default=end) >= end

    def add(self, slots: Slots, *, rewrite: bool = False) -> None:
        self._states.queue(slots)
        self._append(self._rewrites if rewrite else self._new, slots)

    def take(self, most_bytes: int) -> Batch:
        """The leading blocks, one at least. Those that have been removed are left out."""
        position = _REWRITE if self._rewrites else self._position
        queue = self._rewrites or self._new
        slots = np.array(queue[:MAX_KEYS], np.intp)
        lengths = footprints(self._index.size.take(slots))
        part = next(batches(lengths, most_bytes))
        batch = Batch(slots[part], lengths[part], total(lengths[part]), position)
        del queue[: len(batch)]
        self._position += 0 if position == _REWRITE else len(batch)
        self._unfinished[position] += len(batch)
        self._unfinished_bytes += batch.bytes
        if (alive := self._index.alive(batch.slots)).all():
            return batch
        self.skip(batch[~alive])
        return batch[alive]

    def finish(self, batch: Batch) -> None:
        self._unfinished[batch.position] -= len(batch)
        if not self._unfinished[batch.position]:
            del self._unfinished[batch.position]
        self._unfinished_bytes -= batch.bytes
        self.changed.notify()

    def skip(self, batch: Batch) -> None:
        self._states.skip(batch.slots)
        self.finish(batch)

    def retry(self, batch: Batch) -> None:
        self._append(self._rewrites, batch.slots)
        self.finish(batch)

    def _append(self, queue: "array[int]", slots: Slots) -> None:
        queue.frombytes(slots.astype(np.intc).tobytes())
        self.changed.notify()
