"""Keeps blocks that are read from flash only once from turning RAM over.

A policy ranks a block high just after its read. So by itself it would let a long run of cold reads
push out of RAM everything else, though none of them may ever be read again.

Hence each load of large blocks joins a queue. Once that has its share of RAM, a new load takes the
room of the oldest, and the reads stream through that share. A block that has been read twice, or
was prefetched since its last read, leaves the queue with its RAM, and the policy decides on it.

So do loads that puts follow. Those are likely conversations that go on, which the policy judges
better: streaming them too made real chat traffic read 8% more from the drives.
"""

from collections import deque

import numpy as np

from kvstore_server.flash.stripe import Stripe
from kvstore_server.index import Slots, sparse_column
from kvstore_server.space import Space

SHARE_OF_RAM = 1 / 8
_LOADED_A_STORED_BYTE = 16  # each byte that is stored lets this many leave the queue
_MAX_LOADS = 1 << 15  # in each list; a load takes about 250 B there, however few blocks it has
_MOST_PASSED = 16  # loads that are still held, in one search for room


class _Loads:
    """The slots and bytes of some loads, oldest first."""

    def __init__(self) -> None:
        self.bytes = 0
        self._loads: deque[tuple[Slots, int]] = deque()

    def __len__(self) -> int:
        return len(self._loads)

    def exceed(self, count_bytes: int) -> bool:
        return self.bytes > count_bytes or len(self._loads) > _MAX_LOADS

    def push(self, slots: Slots, count_bytes: int) -> None:
        self._loads.append((slots, count_bytes))
        self.bytes += count_bytes

    def pop(self) -> tuple[Slots, int]:
        slots, count_bytes = self._loads.popleft()
        self.bytes -= count_bytes
        return slots, count_bytes


class Probation:
    """It is not told when a block goes. Taking a new one for it costs at most one read."""

    def __init__(self, stripe: Stripe, arena_space: Space) -> None:
        self._states, self._index, self._space = stripe.states, stripe.index, arena_space
        self._has_drives = bool(stripe.drives)
        self._reads = sparse_column(self._index.max_blocks + 1, np.uint8)  # 0, 1, or 2 for more
        self._queue = _Loads()
        # Loads that have left the queue. Their reads count until RAM would have turned over.
        self._remembered = _Loads()
        self._credit_bytes = 0  # from puts; it is negative after a large load has left on credit

    def note_read(self, slots: Slots) -> None:
        """A get has asked for these blocks, whether or not they are in RAM."""
        if self._has_drives:
            self._reads[slots] = np.minimum(self._reads.take(slots), 1) + 1

    def note_prefetched(self, slots: Slots) -> None:
        """A get is expected. For a block that has been read before, that will be the second."""
        if self._has_drives:
            self._reads[slots[self._reads.take(slots) == 1]] = 2

    def note_loaded(self, slots: Slots, count_bytes: int) -> None:
        self._queue.push(slots, count_bytes)
        while self._queue.exceed(self._space.size):  # as when deletes have been making the room
            self._remember(*self._queue.pop())

    def note_stored(self, count_bytes: int) -> None:
        self._credit_bytes += _LOADED_A_STORED_BYTE * count_bytes
        while self._credit_bytes > 0 and self._queue.bytes:
            slots, load_bytes = self._queue.pop()
            self._remember(slots, load_bytes)
            self._credit_bytes -= load_bytes
        self._credit_bytes = min(self._credit_bytes, 0)

    def make_room(self, count_bytes: int) -> None:
        """Takes blocks out of RAM until this much is free, or the queue is down to its share."""
        states, queue, passed = self._states, self._queue, 0
        while self._space.free < count_bytes and queue.bytes > SHARE_OF_RAM * self._space.size:
            slots, load_bytes = queue.pop()
            once = slots[self._reads.take(slots) == 1]
            once = once[self._index.alive(once) & states.on_flash(once)]
            once = once[states.may_leave_ram(once)]
            if self._index.held(once).any():  # its reader is still at it, so look again later
                queue.push(slots, load_bytes)
                if (passed := passed + 1) >= min(len(queue), _MOST_PASSED):
                    return
                continue
            states.leave_ram(once)
            self._remember(slots, load_bytes)

    def _remember(self, slots: Slots, count_bytes: int) -> None:
        self._remembered.push(slots, count_bytes)
        while self._remembered.exceed(self._space.size):
            self._reads[self._remembered.pop()[0]] = 0
