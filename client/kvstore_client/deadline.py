"""A call's deadline. Every wait in the client goes through one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from time import monotonic

_TICK_S = 0.05  # the longest that a cancelled call goes on waiting
_LONGEST_S = 86_400.0


@dataclass(slots=True)
class _Chore:
    attend: Callable[[], float]
    due: float
    thread: int


class Deadline:
    __slots__ = ("_chore", "_ends", "_on_cancel", "withdrawn")

    def __init__(self, timeout: float) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
        # Stop a little early: timers are coarse, and the answer has to be on time too.
        self._ends = monotonic() + min(timeout, _LONGEST_S) - min(timeout / 10, 0.03)
        self._on_cancel: list[Callable[[], object]] = []
        self._chore: _Chore | None = None
        self.withdrawn = False

    @property
    def remaining_s(self) -> float:
        return self._ends - monotonic()

    def check(self) -> float:
        """The seconds left, if there are any."""
        if (remaining := self._ends - monotonic()) <= 0:
            raise TimeoutError("no answer before the deadline")
        return remaining

    def next_wait_s(self) -> float:
        wait_s = self.tick_s() if self._chore else _TICK_S
        return min(self.check(), wait_s)

    def tick_s(self) -> float:
        """Like `next_wait_s`, for a wait that has to outlast the deadline."""
        if not (chore := self._chore) or chore.thread != get_ident():
            return _TICK_S
        if monotonic() >= chore.due:
            chore.due = chore.attend()
        # In whole milliseconds, since each new value costs a socket two system calls.
        return max(math.ceil(min(chore.due - monotonic(), _TICK_S) * 1000), 1) / 1000

    def meanwhile(self, attend: Callable[[], float] | None) -> None:
        """This thread calls `attend` now, and then between waits, from the time that it returns."""
        self._chore = _Chore(attend, attend(), get_ident()) if attend else None

    def node_ms(self) -> int:
        """What to tell the node, so that it gives up just before we would."""
        return max(int(self.check() * 970), 1)

    def on_cancel(self, interrupt: Callable[[], object]) -> None:
        """For waits that cannot be cut into ticks."""
        self._on_cancel.append(interrupt)
        if self.remaining_s <= 0:
            interrupt()

    def branch(self, most_s: float = _LONGEST_S) -> "Deadline":
        """One that ends with this one at the latest, and can be cancelled alone."""
        branch = Deadline(_LONGEST_S)
        branch._ends = min(self._ends, monotonic() + most_s)
        self.on_cancel(branch.cancel)
        return branch

    def withdraw(self) -> None:
        """Cancels work that is no longer needed, so its end counts as no failure."""
        self.withdrawn = True
        self.cancel()

    def cancel(self) -> None:
        self._ends = -_LONGEST_S
        for interrupt in self._on_cancel:
            interrupt()
