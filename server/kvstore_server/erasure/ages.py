"""Keeps blocks from getting younger when the wall clock is set back.

A block's birth is by the wall clock, since it has to outlast restarts and travel between nodes. If
that clock was fast and is then corrected, the block would expire late by as much. So each step back
is taken off every birth. A step forward is left alone, as the host may really have been asleep.
"""

import logging

from kvstore.arrays import Births, Mask
from kvstore_server.index import Index
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)


class Ages:
    def __init__(self, index: Index, clock: Clock, wall_clock: Clock) -> None:
        self._index, self._clock, self._wall_clock = index, clock, wall_clock
        # The least that the wall clock should be ahead of the monotonic one. A recovered birth that
        # lies in the future shows that it was set back while the node was stopped.
        self._lead_s = index.latest_birth - clock()
        self.corrections = 0  # how often the births have changed
        self._fast_until = 0.0  # the latest that the clock has read before it was set back

    def now(self) -> float:
        """The wall time, to which the births in the index have been adjusted."""
        # The thread may be paused between any two readings, which must not look like a step.
        before, wall_time, after = self._clock(), self._wall_clock(), self._clock()
        if (back_s := int(self._lead_s - (wall_time - before))) > 0:
            log.warning("the clock has gone back by %d s; stored blocks keep their age", back_s)
            self._index.move_births_back(back_s)
            self._fast_until = max(self._fast_until, self._lead_s + after)
            self._lead_s -= back_s
            self.corrections += 1
        self._lead_s = max(self._lead_s, wall_time - after)
        return wall_time

    def in_doubt(self, born: Births) -> Mask:
        """Which births, from a drive that was out, may have missed an adjustment."""
        return (born > self.now()) | (born <= self._fast_until)
