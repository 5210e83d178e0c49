"""Remembers past requests in fixed memory, whether or not their blocks are still stored.

A *stretch* is a run of a request's blocks that have the same past. Each request leaves up to four
in a ring, and a table leads from each key to the stretch that last used it. So when a key comes
again, the history knows which stretch is reused, and at what age, even if the block was evicted.

A node with too many blocks for the table enters only a sample of the keys, and the last key of each
stretch. That is enough to find the stretches, since a prompt reuses them from their start.
"""

from typing import NamedTuple

import numpy as np

from kvstore.arrays import Fingerprints, Positions
from kvstore_server.eviction.kinds import CONTINUED, FRESH, LAST, SHARED, Traits

RING = 1 << 18  # rows. Stretches are numbered as they come, and a *serial* % RING is a row.
_TABLE = 1 << 20  # entries
_REACH = 8  # the table has room for this many times the blocks stored
_NEAR_THE_END = np.array([2, 3, 5, 9, 17, 33, 65])  # of a prompt, where its next turn may fork off
_MAX_BRANCHES = 3  # a prefix with more continuations is shared, rather than one conversation's
_MAX_REUSES = 16  # that are followed in one request. With more it is a mixed batch, not a prompt.
_GAP_MEMORY = 0.6  # the weight of the earlier gaps in the usual gap, beside the latest


class Stretch(NamedTuple):
    """A part of the request at hand."""

    start: int
    stop: int
    serial: int  # its own; or, if it is a reuse, that of the past stretch


class History:
    def __init__(self) -> None:
        self.end = RING  # the next stretch's serial
        self._blocks_recorded = 0
        # The ring's columns.
        self.used_at = np.zeros(RING, np.int64)  # the clock at its request
        self.kind = np.zeros(RING, np.uint16)  # as the reuse model numbers them
        self.blocks = np.zeros(RING, np.uint16)
        self.waiting = np.zeros(RING, np.int32)  # its blocks that have not been reused yet
        self._shared = np.zeros(RING, bool)
        self._turn = np.zeros(RING, np.uint8)
        self._uses = np.zeros(RING, np.uint8)
        self._gap = np.zeros(RING, np.float32)
        # An entry is key ^ serial. The same key gets the serial back. Another key that lands on the
        # entry gets a number outside the ring, so the table need not store keys.
        self._table = np.full(_TABLE, -1, np.int64)

    @property
    def start(self) -> int:
        """The oldest serial in the ring."""
        return max(self.end - RING, RING)

    @property
    def usual_length(self) -> float:
        """Of a stretch, in blocks."""
        return (self._blocks_recorded + 1) / (self.end - RING + 1)

    def look_up(self, keys: Fingerprints) -> tuple[list[Stretch], Positions]:
        """The past stretches that these keys reuse, head first, and which keys are in the table."""
        signed, start = keys.view(np.int64), self.start
        serials = self._table.take(signed & (_TABLE - 1)) ^ signed
        known = ((serials - start).view(np.uint64) < self.end - start).nonzero()[0]
        if not len(known):
            return [], known
        if len(known) < len(keys):
            serials = serials.take(known)
        lasts = [*(serials[1:] != serials[:-1]).nonzero()[0][-_MAX_REUSES:].tolist(), -1]
        start = known.item(lasts.pop(0)) + 1 if len(lasts) > _MAX_REUSES else 0
        return [
            Stretch(start, start := known.item(last) + 1, serials.item(last)) for last in lasts
        ], known

    def split(
        self, length: int, reuses: list[Stretch], stored: int, clock: int
    ) -> dict[int, Traits]:
        """Cuts a request into stretches, by their stops. Its first `stored` blocks are old."""
        cuts, seen, turn, uses, gap = {}, stored, int(stored > 0), 0, 0.0
        if reuses:
            # The request that last used its last known key is the one that it continues.
            previous, seen = reuses[-1].serial % RING, max(reuses[-1].stop, stored)
            uses, gap = self._uses.item(previous) + (length > seen), self._gap_of(previous, clock)
            turn = self._turn.item(previous) + 1 if uses <= _MAX_BRANCHES else 0
            # Going back from there, the shared prefix ends where other requests have a part.
            for _, stop, serial in reuses[-2::-1]:
                head = serial % RING
                if self._shared.item(head) or self.used_at.item(head) != self.used_at.item(
                    previous
                ):
                    sharers = self._uses.item(head) + 1
                    cuts[stop] = Traits(SHARED, 0, sharers, self._gap_of(head, clock))
                    break
        growth = length - seen
        if seen:
            cuts[seen] = Traits(CONTINUED, turn, uses, gap, growth)
        if growth > 1:
            cuts[length - 1] = Traits(FRESH, turn, 0, gap * bool(turn), growth)
        if growth:
            cuts[length] = Traits(LAST, turn, 0, gap * bool(turn), growth)
        return cuts

    def record(self, blocks: int, traits: Traits, kind: int, clock: int) -> int:
        """Puts a stretch in the ring. Returns its serial."""
        row, self.end = self.end % RING, self.end + 1
        self.used_at[row], self.kind[row], self._gap[row] = clock, kind, traits.gap
        self.blocks[row] = self.waiting[row] = blocks
        self._blocks_recorded += blocks
        self._turn[row], self._uses[row] = min(traits.turn, 255), min(traits.uses, 255)
        self._shared[row] = traits.role == SHARED or traits.uses > _MAX_BRANCHES
        return self.end - 1

    def lengthen(self, serial: int, blocks: int, kind: int) -> None:
        row = serial % RING
        self.kind[row], self.blocks[row] = kind, self.blocks.item(row) + blocks
        self.waiting[row] = self.waiting.item(row) + blocks
        self._blocks_recorded += blocks

    def enter(
        self, keys: Fingerprints, stretches: list[Stretch], known: Positions, stored: int
    ) -> None:
        """Points keys at their stretches. `stored` is how many blocks the node has."""
        entries = np.empty(len(keys), np.int64)
        for start, stop, serial in stretches:
            entries[start:stop] = serial
        if _REACH * stored > _TABLE:
            sampled = keys < np.uint64(_TABLE * 2**64 // (_REACH * stored))
            sampled[known] = sampled[[stretch.stop - 1 for stretch in stretches]] = True
            sampled[-_NEAR_THE_END[len(keys) >= _NEAR_THE_END]] = True
            keys, entries = keys[sampled], entries[sampled]
        signed = keys.view(np.int64)
        self._table[signed & (_TABLE - 1)] = entries ^ signed

    def _gap_of(self, row: int, clock: int) -> float:
        """The usual time between this stretch's uses, now that it is used again."""
        latest: float = max(clock - self.used_at.item(row), 1)
        earlier: float = self._gap.item(row) or latest
        return float(earlier**_GAP_MEMORY * latest ** (1 - _GAP_MEMORY))
