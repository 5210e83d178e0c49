"""The order of a drive's reads.

Each read is given a *due time*, and the earliest goes first. That is no promise, only a place in
the queue. It is the read's arrival, so that whatever waits long enough comes first, put off by:

- a multiple of the read's own length, so that short prompts overtake long ones;
- what its client already has waiting, so that clients share the drive fairly.

It is never so late that waiting for it would break the read's deadline. A long read with little
time to spare is therefore due at once. A short one that would be late behind it still goes ahead,
whichever came first. That costs the long one a few trailing blocks, and saves all of the short one.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

SIZE_WEIGHT = 4.0
URGENT = 0.0  # a due time ahead of all others
BACKGROUND = math.inf  # the due time of work that nobody is waiting for

# A read that has begun cannot be overtaken, so begin only enough to keep the drive busy: two, and
# more while those running would take less than _RUNNING_S.
_MAX_RUNNING = 6
_RUNNING_S = 0.015
_AT_RISK = 0.8  # a read that is forecast to take this share of its time may well be late


def due_time(now: float, transfer_s: float, client_backlog_s: float, deadline: float) -> float:
    fair = now + SIZE_WEIGHT * transfer_s + client_backlog_s
    return min(fair, max(deadline - 2 * transfer_s, now))


@dataclass(eq=False)
class QueuedRead:
    size: int
    client: bytes
    due: float
    deadline: float

    def may_begin(self) -> bool:
        return True


def _bytes_by_get(reads: Iterable[QueuedRead]) -> Counter[tuple[float, float]]:
    """The reads of one get have the same due time and deadline."""
    sizes: Counter[tuple[float, float]] = Counter()
    for read in reads:
        sizes[read.due, read.deadline] += read.size
    return sizes


_due = attrgetter("due")
R = TypeVar("R", bound=QueuedRead)


class ReadQueue(Generic[R]):
    """One drive's reads. It stays short, as admission cuts whatever could not be read in time."""

    def __init__(self) -> None:
        self.waiting: list[R] = []
        self.running: list[R] = []
        # No waiting read has an earlier deadline or a larger size, which mostly spares a search.
        self._earliest, self._largest = -math.inf, 0

    def add(self, read: R) -> None:
        self.waiting.append(read)
        self._earliest = min(self._earliest, read.deadline)
        self._largest = max(self._largest, read.size)

    def bytes_before(self, due: float) -> int:
        """What the drive has yet to read before a read with this due time."""
        waiting = sum(read.size for read in self.waiting if read.due <= due)
        return waiting + self.running_bytes() // 2  # on average, half is still to come

    def place(
        self, due: float, size: int, now: float, deadline: float, bytes_per_s: float
    ) -> float:
        """A new get's due time, moved if need be so that no long get makes a short one late."""
        end = now + (self.bytes_before(due) + size) / bytes_per_s / _AT_RISK
        if end > deadline:
            ahead = _bytes_by_get(read for read in self.waiting if read.due <= due)
            if long := [at for (at, _), left in ahead.items() if left > SIZE_WEIGHT * size]:
                return math.nextafter(min(long), -math.inf)
        passed = (r for r in self.waiting if due < r.due < BACKGROUND and r.deadline < end)
        short = (at for (at, _), left in _bytes_by_get(passed).items() if SIZE_WEIGHT * left < size)
        return max(short, default=due)

    def bytes_for(self, client: bytes) -> int:
        return sum(r.size for r in self.waiting if r.client == client and r.due < BACKGROUND)

    def drop_late(self, now: float, bytes_per_s: float) -> list[R]:
        """Takes out the reads that would be late even if they came next."""
        start = now + self.running_bytes() / 2 / bytes_per_s
        if start + self._largest / bytes_per_s <= self._earliest:
            return []
        late = [read for read in self.waiting if start + read.size / bytes_per_s > read.deadline]
        if late:
            gone = set(late)
            self.waiting = [read for read in self.waiting if read not in gone]
        self._earliest = min((read.deadline for read in self.waiting), default=math.inf)
        self._largest = max((read.size for read in self.waiting), default=0)
        return late

    def begin_next(self, bytes_per_s: float, *, background: bool) -> R | None:
        busy = self.running_bytes() / bytes_per_s > _RUNNING_S
        if not self.waiting or len(self.running) >= (2 if busy else _MAX_RUNNING):
            return None
        read = min(self.waiting, key=_due)
        if not read.may_begin():
            read = min((r for r in self.waiting if r.may_begin()), key=_due, default=read)
        if not read.may_begin() or (read.due == BACKGROUND and not background):
            return None
        self.waiting.remove(read)
        self.running.append(read)
        return read

    def end(self, read: R) -> None:
        if read in self.running:
            self.running.remove(read)

    def running_bytes(self) -> int:
        return sum(read.size for read in self.running)
