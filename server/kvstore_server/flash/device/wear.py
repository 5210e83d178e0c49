"""A drive's daily write budget."""

import math
from collections.abc import Callable

_DAY_S = 86_400


class Wear:
    def __init__(self, daily_bytes: int | None, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._daily_bytes = daily_bytes or math.inf
        self.day = self.day_bytes = 0

    @property
    def left_bytes(self) -> float:
        """What may still be written today (UTC)."""
        self.charge(0)
        return self._daily_bytes - self.day_bytes

    def resume(self, day: int, day_bytes: int) -> None:
        """Takes the figures that the drive has saved, unless these are later."""
        self.day, self.day_bytes = max((day, day_bytes), (self.day, self.day_bytes))

    def charge(self, count_bytes: int) -> None:
        if self.day != (today := int(self._wall_clock()) // _DAY_S):
            self.day, self.day_bytes = today, 0
        self.day_bytes += count_bytes
