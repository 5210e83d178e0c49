"""A call on more keys than one request takes, made as several.

The router's work grows with the keys, and it looks at the deadline only when it waits or moves
bytes. So it is given a part at a time, and the keys for which no time is left are misses.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, Positions
from kvstore.protocol import MAX_KEYS
from kvstore_client.buffers.staging import Batch, Subset
from kvstore_client.deadline import Deadline
from kvstore_client.node.changes import MOST_LOGGED_KEYS
from kvstore_client.node.writes import Written
from kvstore_client.routing.router import Router

_WORKING_SHARE = 0.9  # of the time; the rest is for counting the answer and freeing the buffers


class LongCalls:
    """It has the methods of `Router` that take keys."""

    def __init__(self, router: Router) -> None:
        self._router = router

    def match(self, keys: Keys, cached: int, held: Mask | None, deadline: Deadline) -> int:
        blocks = 0
        if held is not None:
            held[:] = False
        for part, ends in self._parts(keys, deadline):
            its_held = None if held is None else held[part]
            count = self._router.match(keys[part], max(cached - part.start, 0), its_held, ends)
            if blocks == part.start:
                blocks += count
            if blocks < part.stop and held is None:
                break
        return blocks

    def estimate(self, keys: Keys, copying: bool, deadline: Deadline) -> float:
        seconds = 0.0
        for part, ends in self._parts(keys, deadline):
            # In this order, so that a store that stops answering gives no finite figure.
            last = part.stop == len(keys) or not self._router.contains(keys[part], ends).all()
            seconds += self._router.estimate(keys[part], copying, ends)
            if last:
                return seconds
        return math.inf

    def contains(self, keys: Keys, deadline: Deadline) -> Mask:
        return self._mask(keys, deadline, lambda at, ends: self._router.contains(keys[at], ends))

    def prefetch(self, keys: Keys, deadline: Deadline) -> Mask:
        return self._mask(keys, deadline, lambda at, ends: self._router.prefetch(keys[at], ends))

    def pin(self, keys: Keys, seconds: float, deadline: Deadline) -> Mask:
        return self._mask(
            keys, deadline, lambda at, ends: self._router.pin(keys[at], seconds, ends)
        )

    def put(self, keys: Keys, source: Batch, deadline: Deadline) -> Written:
        stored, sent = np.zeros((2, len(keys)), bool)
        for part, ends in self._parts(keys, deadline):
            stored[part], sent[part] = self._router.put(
                keys[part], Subset(source, _rows(part)), ends
            )
        return Written(stored, sent)

    def get_into(self, keys: Keys, out: Batch, deadline: Deadline) -> Mask:
        def read(part: slice, ends: Deadline) -> Mask:
            return self._router.get_into(keys[part], Subset(out, _rows(part)), ends)

        return self._mask(keys, deadline, read)

    def get(self, keys: Keys, deadline: Deadline) -> list[Any]:
        found: list[Any] = [None] * len(keys)
        for part, ends in self._parts(keys, deadline):
            found[part] = self._router.get(keys[part], ends)
        return found

    def borrow(self, keys: Keys, loans: contextlib.ExitStack, deadline: Deadline) -> list[Any]:
        found: list[Any] = [None] * len(keys)
        for part, ends in self._parts(keys, deadline):
            found[part] = self._router.borrow(keys[part], loans, ends)
        return found

    def delete(self, keys: Keys, deadline: Deadline) -> Mask:
        """Keys that there is no time for still go to the router, which logs them for later.

        Its log keeps only the newest. One key too many overflows it just as all the rest would,
        and so makes `flush` report the loss.
        """
        held, start = np.zeros(len(keys), bool), 0
        while len(keys) - start > MOST_LOGGED_KEYS + 1 and deadline.remaining_s > 0:
            part = slice(start, min(start + MOST_LOGGED_KEYS, len(keys) - MOST_LOGGED_KEYS - 1))
            held[part], start = self._router.delete(keys[part], deadline), part.stop
        last = slice(-MOST_LOGGED_KEYS - 1, None)
        held[last] = self._router.delete(keys[last], deadline)
        return held

    def _mask(
        self, keys: Keys, deadline: Deadline, call: Callable[[slice, Deadline], Mask]
    ) -> Mask:
        mask = np.zeros(len(keys), bool)
        for part, ends in self._parts(keys, deadline):
            mask[part] = call(part, ends)
        return mask

    def _parts(self, keys: Keys, deadline: Deadline) -> Iterator[tuple[slice, Deadline]]:
        """Each part that there is time to begin, with the deadline of them all."""
        ends = deadline.branch(deadline.remaining_s * _WORKING_SHARE)
        for start in range(0, len(keys), MAX_KEYS):
            if ends.remaining_s <= 0:
                self._router.note_timeout(f"no time for {len(keys) - start} of the keys", ends)
                return
            yield slice(start, min(start + MAX_KEYS, len(keys))), ends


def _rows(part: slice) -> Positions:
    return np.arange(part.start, part.stop)
