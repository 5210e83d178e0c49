"""The history of a run: everything that was done, with when it began and ended, and its result."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from typing import Any

GARBAGE = "garbage"  # what a read found, if those bytes were never put under that key

CRASHES = "kill", "stop", "power cut"
FAULTS = *CRASHES, "kill a shard", "freeze", "cut off", "one-sided cut", "empty"
NEAR = "the near cache"  # as the `who` of an operation


@dataclass(eq=False)
class Operation:
    """Times are those of the monotonic clock, which all processes share.

    kind      who                   result
    open      a new client
    put       a client              the keys that it was told are stored
    delete    a client              the keys that it was told were held
    flush     a client              True or False
    read      a client, or a node   for each hit, the id of the put that its bytes came from
    clear     the command           "erased" for status 0, else "kept" for absent nodes or "failed"
    audit     the run               for each key that is put only once, its copies after a repair
    a fault   a node, or "all"      when it had taken effect
    restart   the near cache

    A call that is `cut_short` has no result. It ends when its client is known to be dead.
    """

    kind: str
    who: str
    start: float
    end: float
    keys: list[str] = field(default_factory=list)
    result: Any = None
    timeout: float | None = None
    id: str = ""  # of a put
    cut_short: bool = False

    def overlaps(self, start, end):
        return self.start <= end and start <= self.end

    def describe(self, key, origin):
        """One line, with only what concerns this key."""
        result = self.result
        if self.kind in FAULTS:
            result = None
        elif isinstance(result, dict):
            result = result.get(key, "a miss") if key else None
        elif isinstance(result, list):
            result = key in result if key else None
        times = f"{self.start - origin:8.3f} to {self.end - origin:8.3f} s"
        outcome = ", cut short" * self.cut_short if result is None else f" -> {result}"
        return f"{times}  {self.who}: {f'{self.kind} {self.id}'.strip()}{outcome}"


class Journal:
    """A file that any number of processes and threads append operations to."""

    def __init__(self, path):
        self.path = path

    def record(self, kind, who, call, **fields):
        start = time.monotonic()
        result = call()
        self.add(Operation(kind, who, start, time.monotonic(), result=result, **fields))
        return result

    def add(self, operation):
        with open(self.path, "ab", buffering=0) as file:
            file.write(b"\n" + json.dumps(vars(operation)).encode())

    def read(self):
        """Leaves out a line that is still being written, or whose writer was killed."""
        operations = []
        for line in self.path.read_bytes().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                operations.append(Operation(**json.loads(line)))
        return operations


class AnnouncingJournal(Journal):
    """For a client that will be killed. It prints each call first, and a blank line after it."""

    def record(self, kind, who, call, **fields):
        print(
            json.dumps({"kind": kind, "who": who, "start": time.monotonic(), **fields}), flush=True
        )
        result = super().record(kind, who, call, **fields)
        print(flush=True)
        return result


def cut_short(announcements):
    """The call, if any, that a dead client was making, from all that it had printed."""
    if last := announcements.splitlines()[-1]:
        return Operation(**json.loads(last), end=time.monotonic(), cut_short=True)
    return None
