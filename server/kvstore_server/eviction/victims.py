"""Finds the blocks that a tier should evict next, without keeping the whole tier in order.

A *shortlist* has the tier's lowest blocks. New blocks feed it, and so does a *sweep* around the
index, which keeps pace with the evictions. One call sweeps a bounded part, so no pause grows with
the index. Nothing tells the shortlist when a block leaves or its priority changes. So from time to
time it sorts its very lowest into a *queue*, which serves until it runs out or one of them is used.
"""

from collections.abc import Callable

import numpy as np

from kvstore.arrays import Mask, Positions, Sizes, distinct
from kvstore_server.index import Index, Ranks, Rows, Slots

_BLOCKS_SWEPT = 64  # of the tier, that the sweep passes for each victim
_SPARSEST = 8  # slots, that count as a block even if the tier has none there
_LEAST_STEP = 1 << 9  # slots, that it passes at once
# In one call it passes so many blocks at most, and never more slots than this.
_MOST_BLOCKS, _MOST_SLOTS = 1 << 16, 1 << 20
_SHORTEST, _LONGEST = 1 << 8, 1 << 15  # blocks in the shortlist, besides the queue
_MOST_SPARE = 1 << 10  # blocks in the queue, beyond those that are asked for
_MAX_ARRIVALS = 256  # batches that may wait to be merged into the shortlist

Weight = Callable[[Slots], Sizes]


class Victims:
    def __init__(
        self, index: Index, member: Callable[[Rows], Mask], priority: Callable[[Slots], Ranks]
    ) -> None:
        """`member` says which blocks are in the tier."""
        self._index, self._member, self._priority = index, member, priority
        self._listed = self._queue = np.empty(0, np.intp)
        self._queue_ranks, self._newest_queued = np.empty(0), -np.inf
        self._taken = 0  # from the front of the queue, by the last call
        self._arrivals: list[Slots] = []
        self._arrived = 0  # blocks, since the last merge
        self._cursor = 1  # the sweep's next slot
        self._sparseness = 1  # slots for each block that its last step counted
        self._swept_in_vain = 0  # slots, since a call last found all that it was asked for

    @property
    def may_have_more(self) -> bool:
        """Whether a call that has just found too few is worth repeating, to sweep further."""
        return self._swept_in_vain < self._index.end - 1

    @property
    def _idle(self) -> bool:
        """Nothing has been evicted for long, so it has stopped collecting arrivals."""
        return self._arrived > _LONGEST

    def entered(self, slots: Slots) -> None:
        """Call once these blocks are in the tier, and ranked."""
        if len(slots) and not self._idle:
            if len(self._queue) and self._index.rank.take(slots).min() <= self._newest_queued:
                self._queue = self._queue[:0]
            self._arrivals.append(slots)
            if len(self._arrivals) > _MAX_ARRIVALS:
                self._arrivals = [np.concatenate(self._arrivals)]
            self._arrived += len(slots)

    def take(self, amount: int, weight: Weight) -> Slots:
        """The lowest blocks that nobody holds, enough to weigh `amount`, or all that it finds."""
        if len(queue := self._queue) > self._taken and not self._idle:
            ranks = self._index.rank.take(queue)
            if (unused := ranks == self._queue_ranks)[self._taken :].all():
                unused &= self._in_tier(queue)
                self._queue, self._queue_ranks = queue[unused], ranks[unused]
                victims, enough = self._front_of_queue(amount, weight)
                if enough:
                    return victims
        return self._refill_and_take(amount, weight)

    def _front_of_queue(self, amount: int, weight: Weight) -> tuple[Slots, bool]:
        queue = self._queue
        unheld = ~self._index.held(queue)
        self._taken = count = int((weight(queue) * unheld).cumsum().searchsorted(amount)) + 1
        return queue[:count][unheld[:count]], count <= len(queue)

    def _refill_and_take(self, amount: int, weight: Weight) -> Slots:
        index = self._index
        spare = min(index.count // _BLOCKS_SWEPT, _MOST_SPARE)
        length = _MOST_SPARE * 4 if self._idle or not self._taken else spare + 2 * self._taken + 16
        swept, slots_left = 0, min(index.end - 1, _MOST_SLOTS)
        listed = self._listed[:0]
        while True:
            due = min(length * _BLOCKS_SWEPT, _MOST_BLOCKS)
            while swept < due and slots_left > 0:
                worth, passed = self._sweep(due - swept)
                swept, slots_left = swept + worth, slots_left - passed
                self._swept_in_vain += passed
            if self._arrivals or not len(listed):
                priority = self._priority(listed := self._merge())
            lowest = _lowest(priority, length)
            self._queue = listed[lowest[priority[lowest].argsort()]]
            victims, enough = self._front_of_queue(amount, weight)
            if enough or (length >= len(listed) and (slots_left <= 0 or swept >= _MOST_BLOCKS)):
                break
            length *= 4
        if enough:
            self._swept_in_vain = 0
        elif len(listed) > _LONGEST:  # or held blocks could fill the shortlist
            self._queue = victims
            priority = np.where(index.held(listed), np.inf, priority)
        self._queue = self._queue[: self._taken + spare]
        self._queue_ranks = index.rank.take(self._queue)
        self._newest_queued = self._queue_ranks.max(initial=-np.inf)
        length = len(self._queue) + min(_SHORTEST + index.count // _BLOCKS_SWEPT, _LONGEST)
        self._listed = listed[_lowest(priority, length)]
        return victims

    def _sweep(self, blocks: int) -> tuple[int, int]:
        """Takes a step to find so many blocks. Returns how many it counts for, and its slots."""
        index, step = self._index, min(max(blocks * self._sparseness, _LEAST_STEP), _MOST_BLOCKS)
        rows = slice(self._cursor, min(self._cursor + step, index.end))
        self._cursor, passed = rows.stop if rows.stop < index.end else 1, rows.stop - rows.start
        self._arrivals.append(found := self._in_tier(rows).nonzero()[0] + rows.start)
        worth = max(len(found), passed // _SPARSEST)
        self._sparseness = max(passed // max(worth, 1), 1)
        return worth, passed

    def _merge(self) -> Slots:
        """The shortlist with the arrivals, and without what has left the tier."""
        listed, self._arrivals = distinct(np.concatenate((self._listed, *self._arrivals))), []
        self._arrived = 0
        self._listed = listed[self._in_tier(listed)]
        return self._listed

    def _in_tier(self, slots: Rows) -> Mask:
        in_tier: Mask = self._member(slots) & self._index.alive(slots)
        return in_tier


def _lowest(values: Ranks, count: int) -> Positions:
    """Where the lowest so many are, in no order."""
    return values.argpartition(count)[:count] if count < len(values) else np.arange(len(values))
