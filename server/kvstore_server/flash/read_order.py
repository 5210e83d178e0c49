"""The order of a drive's reads.

Each read is due at a point in virtual time, and the earliest goes first. That point starts at the
read's arrival, so whatever waits long enough comes first and nothing starves. It is put back by
what the read will take, so short prompts pass long ones; time and staging memory both grow with
its bytes. It is also put back by what its client already has waiting, which shares the drive
fairly. It is never so late that waiting for it would break the read's deadline.
"""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

SIZE_WEIGHT = 4.0
BACKGROUND = math.inf  # the due time of work that nobody is waiting for

_MOST_RUNNING = 6
_RUNNING_S = 0.015  # what has begun cannot be passed, so begin only enough to keep the drive busy


def due_time(now: float, transfer_s: float, client_backlog_s: float, deadline: float) -> float:
    patient = now + SIZE_WEIGHT * transfer_s + client_backlog_s
    return min(patient, max(deadline - 2 * transfer_s, now))


@dataclass(eq=False)
class Entry:
    size: int
    client: bytes
    due: float
    deadline: float


E = TypeVar("E", bound=Entry)


class ReadQueue(Generic[E]):
    """One drive's reads. The deadline cut keeps it to what the drive can do in time."""

    def __init__(self) -> None:
        self.waiting: list[E] = []
        self.running: list[E] = []

    def bytes_before(self, due: float) -> int:
        waiting = sum(entry.size for entry in self.waiting if entry.due <= due)
        return waiting + self._running_bytes() // 2  # on average, half is still to come

    def bytes_for(self, client: bytes) -> int:
        return sum(e.size for e in self.waiting if e.client == client and e.due < BACKGROUND)

    def drop_late(self, now: float, bytes_per_s: float) -> list[E]:
        """Takes out the reads that would be late even if they came next."""
        start = now + self._running_bytes() / 2 / bytes_per_s
        late = [e for e in self.waiting if start + e.size / bytes_per_s > e.deadline]
        if late:
            gone = set(late)
            self.waiting = [entry for entry in self.waiting if entry not in gone]
        return late

    def begin_next(self, bytes_per_s: float, *, background: bool) -> E | None:
        running_s = self._running_bytes() / bytes_per_s
        if not self.waiting or len(self.running) >= (
            2 if running_s > _RUNNING_S else _MOST_RUNNING
        ):
            return None
        entry = min(self.waiting, key=lambda entry: entry.due)
        if entry.due == BACKGROUND and not background:
            return None
        self.waiting.remove(entry)
        self.running.append(entry)
        return entry

    def end(self, entry: E) -> None:
        if entry in self.running:
            self.running.remove(entry)

    def _running_bytes(self) -> int:
        return sum(entry.size for entry in self.running)
