"""The history of a run: everything that was done, with when it began and ended, and its result."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

GARBAGE = "garbage"  # what a read found, if those bytes were never put under that key

CRASHES = "kill", "stop", "power cut"
FAULTS = *CRASHES, "freeze", "cut off", "one-sided cut", "empty"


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
    audit     the run               for each key, how many nodes hold it after a repair
    a fault   a node, or "all"      when it had taken effect
    """

    kind: str
    who: str
    start: float
    end: float
    keys: list[str] = field(default_factory=list)
    result: Any = None
    timeout: float | None = None
    id: str = ""  # of a put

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
        outcome = "" if result is None else f" -> {result}"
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
            file.write(json.dumps(vars(operation)).encode() + b"\n")

    def read(self):
        *lines, _unfinished = self.path.read_bytes().split(b"\n")
        return [Operation(**json.loads(line)) for line in lines]
