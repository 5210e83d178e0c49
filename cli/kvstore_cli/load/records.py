"""What a run measures. Times are on the monotonic clock, which a host's processes share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

GAVE_UP = "no first token in ten times the target"


class Sample(NamedTuple):
    """One request. Its times count from when it was due, however late it was sent."""

    due: float
    first_token_s: float  # infinite if none came
    prompt_tokens: int
    gpu_hit_tokens: int | None = None  # from the engine's own cache, if known
    reused_tokens: int | None = None  # from there or from the store
    load_s: float | None = None
    delay_s: float = 0.0  # the part of its time that the load generator itself added
    failure: str = ""
    reply_tokens: int = 0  # this and `total_s` are known only for real engines
    total_s: float = 0.0


class Output(NamedTuple):
    """The tokens that one pass of a modelled GPU produced."""

    time: float
    tokens: int


class TimedTransfer(NamedTuple):
    """Traffic with the store between two moments."""

    start: float
    end: float
    read_bytes: int = 0
    written_bytes: int = 0
    blocks: int = 0  # asked for, where that is known


class Snapshot(NamedTuple):
    """The host's and the nodes' counters at one moment."""

    time: float
    counters: Counter[str]
    queued_reads: int = 0


@dataclass
class Log:
    samples: list[Sample] = field(default_factory=list)
    output: list[Output] = field(default_factory=list)
    transfers: list[TimedTransfer] = field(default_factory=list)
    wrong_blocks: int = 0

    def add(self, other: "Log") -> None:
        self.samples += other.samples
        self.output += other.output
        self.transfers += other.transfers
        self.wrong_blocks += other.wrong_blocks

    def between(self, start: float, end: float) -> "Log":
        return Log(
            [sample for sample in self.samples if start <= sample.due < end],
            [entry for entry in self.output if start <= entry.time < end],
            [each for each in self.transfers if each.start < end and each.end > start],
        )


@dataclass
class StepRecord:
    """The measured part of one step, on one side."""

    users: int
    start: float
    end: float
    log: Log
    tokens_per_s: float
    snapshots: list[Snapshot] = field(default_factory=list)  # none for a side with nothing real
