"""What a client knows of a node's monotonic clock, so that a put can say when it began."""

import math
from time import monotonic

_DRIFT = 1e-3  # between two hosts' clocks, each of which NTP may slew by half of this


class NodeClock:
    """The node reads its clock between a request and its reply, which bounds the offset to ours."""

    def __init__(self) -> None:
        # The least and the greatest offset, and when they held. One tuple, since threads share it.
        self._offsets = -math.inf, math.inf, 0.0

    def observe(self, reading: float, sent_at: float) -> None:
        """Call as soon as a reply has come. An older node gives no reading, which is 0."""
        if reading:
            least, greatest = self._offsets_at(now := monotonic())
            low, high = reading - now, reading - sent_at + (now - sent_at) * _DRIFT
            if low <= greatest and high >= least:  # or else a host was suspended, so start anew
                low, high = max(low, least), min(high, greatest)
            self._offsets = low, high, now

    def earliest(self, at: float) -> float:
        """The least that the node's clock can have read at this time of ours. 0 if not known."""
        least, _ = self._offsets_at(at)
        return max(at + least, 0.0)

    def latest(self, at: float) -> float:
        _, greatest = self._offsets_at(at)
        return at + greatest

    def _offsets_at(self, at: float) -> tuple[float, float]:
        least, greatest, then = self._offsets
        drift = abs(at - then) * _DRIFT
        return least - drift, greatest + drift
