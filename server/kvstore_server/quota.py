"""A tenant's bandwidth quota, for reads and writes together."""

import asyncio
import math
from time import monotonic

from kvstore.arrays import Array

_BURST_S = 0.05  # this much of the quota may be used at once


class Quota:
    def __init__(self, bytes_per_s: float = math.inf) -> None:
        self.bytes_per_s = bytes_per_s
        self.limited = bytes_per_s < math.inf
        # Work in steps of this size is spread over its time, and not all let go at the end.
        self.step_bytes = int(min(bytes_per_s * _BURST_S, 1 << 62))
        self._paid_until = 0.0

    def seconds_for(self, count_bytes: Array) -> Array:
        """How long `take` would wait for each of these counts."""
        return max(self._paid_until - monotonic(), 0) + count_bytes / self.bytes_per_s - _BURST_S

    async def take(self, count_bytes: int, deadline: float = math.inf) -> bool:
        """Waits until these bytes may move. False at once if that would be after the deadline."""
        if not self.limited:
            return True
        now = monotonic()
        paid_until = max(self._paid_until, now) + count_bytes / self.bytes_per_s
        if paid_until - _BURST_S > deadline:
            return False
        self._paid_until = paid_until
        if (wait_s := paid_until - _BURST_S - now) > 0:
            await asyncio.sleep(wait_s)
        return True
