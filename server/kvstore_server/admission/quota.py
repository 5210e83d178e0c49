"""A tenant's bandwidth quota, for reads and writes together."""

import asyncio
import math

from kvstore.arrays import Seconds, Sizes
from kvstore_server.waiting import Clock

_BURST_S = 0.05  # the bytes of this much time may move without waiting


class Quota:
    def __init__(self, bytes_per_s: float, clock: Clock) -> None:
        self.bytes_per_s, self._clock = bytes_per_s, clock
        self.limited = bytes_per_s < math.inf
        # Large calls are cut into steps of this size, so their bytes flow evenly and not in a rush.
        self.step_bytes = int(min(bytes_per_s * _BURST_S, 1 << 62))
        self._paid_until = 0.0  # when the quota will have covered all the bytes taken so far

    def seconds_for(self, count_bytes: Sizes) -> Seconds:
        """How long `take` would wait for each of these counts."""
        backlog_s = max(self._paid_until - self._clock(), 0)
        return backlog_s + count_bytes / self.bytes_per_s - _BURST_S

    async def take(self, count_bytes: int, deadline: float = math.inf) -> bool:
        """Waits until these bytes may move. False at once if that would be after the deadline."""
        if not self.limited:
            return True
        now = self._clock()
        paid_until = max(self._paid_until, now) + count_bytes / self.bytes_per_s
        if paid_until - _BURST_S > deadline:
            return False
        self._paid_until = paid_until
        if (wait_s := paid_until - _BURST_S - now) > 0:
            await asyncio.sleep(wait_s)
        return True
