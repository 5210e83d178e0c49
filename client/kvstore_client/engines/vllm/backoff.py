"""For a while after the store has let a call time out, requests wait only briefly for it."""

from time import monotonic

_BACKOFF_S = 10.0
_BRIEF_S = 0.1


class Backoff:
    def __init__(self) -> None:
        self._until = 0.0

    @property
    def active(self) -> bool:
        return monotonic() < self._until

    def limit(self, timeout_s: float) -> float:
        """The seconds that a lookup may take now."""
        return min(timeout_s, _BRIEF_S) if self.active else timeout_s

    def begin(self) -> None:
        """It does not prolong one, so a store that is merely slow gets the whole timeout again."""
        if not self.active:
            self._until = monotonic() + _BACKOFF_S

    def end(self) -> None:
        self._until = 0.0
