"""A workload whose prompts come from a trace. Users ask as ever, and each takes the next line.

A request's `turn` and `user` are both its number in the run. When the trace ends it begins again,
with blocks that are all new.
"""

import itertools
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvstore_cli.load.users import TOKEN_IDS, Request, Tokens, Users, Workload
from kvstore_cli.output import Report
from kvstore_cli.traffic.trace import read_trace


@dataclass(frozen=True, eq=False)
class TracedWorkload(Workload):
    path: Path
    block_tokens: int
    distinct_blocks: int
    prompts: list[NDArray[np.int64]] = field(repr=False)  # each one's blocks

    @classmethod
    def of(cls, path: Path, block_tokens: int, most_tokens: int | None, timing: Workload) -> Self:
        """Only the times and the reply's length are taken from `timing`."""
        trace = read_trace(path)
        most = (most_tokens - 1) // block_tokens if most_tokens else None
        prompts = [r.blocks[: r.asked][:most] for r in trace.requests if r.matches and r.asked]
        mean = round(sum(map(len, prompts)) * block_tokens / len(prompts)) + 1
        return cls(
            **asdict(timing) | {"context_tokens": mean, "turn_tokens": 0},
            path=path,
            block_tokens=block_tokens,
            distinct_blocks=trace.distinct_blocks,
            prompts=prompts,
        )

    @property
    def document_tokens(self) -> int:
        return 0

    @property
    def longest_tokens(self) -> int:
        return max(map(self.prompt_tokens, range(len(self.prompts)))) + self.reply_tokens

    def describe(self) -> Report:
        common = {each.name: getattr(self, each.name) for each in fields(Workload)}
        return common | {"trace": str(self.path), "block_tokens": self.block_tokens}

    def users(self, engines: int) -> Users:
        return _TracedUsers(self, engines)

    def blocks(self, turn: int) -> NDArray[np.int64]:
        lap, line = divmod(turn, len(self.prompts))
        return self.prompts[line] + lap * self.distinct_blocks

    def prompt_tokens(self, turn: int) -> int:
        """It has one token after its blocks, since an engine always computes the last."""
        return len(self.prompts[turn % len(self.prompts)]) * self.block_tokens + 1

    def prompt(self, request: Request, seed: int = 0) -> Tokens:
        """Each token is a hash of its block's number: a multiply and an add for each place."""
        draws = np.random.default_rng(seed).integers(0, 2**64, (2, self.block_tokens), np.uint64)
        hashes = self.blocks(request.turn).astype(np.uint64)[:, None] * draws[0] + draws[1]
        first, stop = TOKEN_IDS
        tokens = (hashes >> np.uint64(32)).astype(np.int64) % (stop - first) + first
        return np.append(tokens, first)


class _TracedUsers(Users):
    def __init__(self, workload: Workload, engines: int) -> None:
        super().__init__(workload, engines)
        self._engines, self._turns = engines, itertools.count()

    def join(self, count: int, start: float, seconds: float = 0.0) -> list[Request]:
        """They bring no history. The store has only what the trace has put there."""
        super().join(count, start, seconds)
        return []

    def _ask(self, due: float, number: int) -> Request:
        turn = next(self._turns)
        return Request(due, turn % self._engines, turn, turn)
