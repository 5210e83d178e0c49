"""When a call must end: at a set time, or sooner if it is cancelled."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_TICK_S = 0.05  # the longest that a cancelled call goes on waiting
_LONGEST_S = 86_400.0
STEP_ITEMS = 256


class Deadline:
    """Every wait in the client is bounded by one. Any thread may cancel it."""

    __slots__ = ("_ends", "_on_cancel", "cancelled")

    def __init__(self, timeout: float) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be more than 0 seconds, not {timeout}")
        # Stop a little early: timers are coarse, and the answer has to be on time too.
        self._ends = monotonic() + min(timeout, _LONGEST_S) - min(timeout / 10, 0.03)
        self._on_cancel: list[Callable[[], object]] = []
        self.cancelled = False  # while it still had time left

    @property
    def remaining_s(self) -> float:
        return self._ends - monotonic()

    def check(self) -> float:
        """The seconds left. Raises TimeoutError if there are none."""
        if (remaining := self._ends - monotonic()) <= 0:
            raise TimeoutError("no answer before the deadline")
        return remaining

    def next_wait_s(self) -> float:
        """How long to block before asking again, which is short so that a cancel is seen."""
        return min(self.check(), _TICK_S)

    def in_steps(self, items: Iterable[T]) -> Iterator[list[T]]:
        """A few items at a time. After the first step, raises TimeoutError if no time is left."""
        rest = iter(items)
        step = list(islice(rest, STEP_ITEMS))
        while step:
            yield step
            if step := list(islice(rest, STEP_ITEMS)):
                self.check()

    def branch(self, most_s: float = _LONGEST_S) -> "Deadline":
        """A deadline that ends with this one at the latest, and can be cancelled alone."""
        branch = object.__new__(Deadline)  # a call to several nodes makes one for each
        branch._ends = min(self._ends, monotonic() + most_s)
        branch._on_cancel, branch.cancelled = [], self.cancelled
        self.on_cancel(branch.cancel)
        return branch

    def on_cancel(self, interrupt: Callable[[], object]) -> None:
        """For a wait that cannot be cut into short ones, such as a gRPC call."""
        self._on_cancel.append(interrupt)
        if self.remaining_s <= 0:
            interrupt()

    def cancel(self) -> None:
        if self.remaining_s > 0:
            self.cancelled = True
        self._ends = -_LONGEST_S
        interrupts, self._on_cancel = self._on_cancel, []
        for interrupt in interrupts:
            interrupt()
