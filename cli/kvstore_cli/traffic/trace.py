"""Reads a request trace: JSON Lines with `hash_ids`, one id for each block of a prompt."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)

from kvstore import Keys, Namespace
from kvstore.arrays import leading
from kvstore_cli.errors import CommandError

_GZIP_MAGIC = b"\x1f\x8b"


class TraceRequest(NamedTuple):
    """The fields after `asked` come from a trace that `kvstore trace` has recorded."""

    timestamp_ms: float
    blocks: NDArray[np.int64]  # numbers below the trace's `distinct_blocks`, in prefix order
    asked: int  # how many of them are its prompt. The rest were stored after it.
    matches: int = 1  # how often the prompt was looked up
    hits: int = 0  # how many leading blocks the store had
    pending: bool = False  # an earlier request had missed the next block, and had yet to store it
    delay: int = 0  # how many later requests came before it began to store


@dataclass(frozen=True)
class Trace:
    requests: list[TraceRequest]
    distinct_blocks: int
    recorded: bool = False  # its lines say what the store hit
    chained: bool = True  # a block always comes after the same one

    @property
    def blocks(self) -> int:
        return sum(len(request.blocks) for request in self.requests)

    @property
    def recorded_hit_rate(self) -> float | None:
        return self._rate(request.hits for request in self.requests) if self.recorded else None

    @cached_property
    def unlimited_hit_rate(self) -> float:
        """What a store that never evicts would reach: each block misses once."""
        stored, hits = np.zeros(self.distinct_blocks, bool), []
        for request in self.requests:
            hits.append(leading(stored[request.blocks]))
            stored[request.blocks] = True
        return self.hit_rate(hits, self.distinct_blocks)

    def earlier(self) -> list[TraceRequest]:
        """Requests that would store what the trace shows the store to have had at its start."""
        seen, requests = np.zeros(self.distinct_blocks, bool), []
        for request in self.requests:
            if not seen[blocks := request.blocks[: request.hits]].all():
                requests.append(TraceRequest(0.0, blocks, len(blocks)))
            seen[request.blocks] = True
        return requests[::-1]

    def keys(self, space: Namespace, request: TraceRequest) -> Keys:
        """A block's number stands in for its tokens, or else for its name."""
        if self.chained:
            return space.keys(request.blocks)
        return space.named(map(str, request.blocks.tolist()))

    def hit_rate(self, hits: Iterable[int], capacity: int) -> float:
        """The prefix hit rate of a replay, given each request's hits and the store's capacity."""
        return self._rate(self._as_if_live(hits, capacity) if self.recorded else hits)

    def _as_if_live(self, hits: Iterable[int], capacity: int) -> Iterator[int]:
        """Makes up for two things: a replay starts empty, and runs one request at a time."""
        seen, was_hit = np.zeros((2, self.distinct_blocks), bool)
        for request, count in zip(self.requests, hits, strict=True):
            blocks = request.blocks
            # A block that was hit when it first appeared is from before the trace. A store cannot
            # have had more of those than it has room for.
            older = min(leading(~seen[blocks[count : request.hits]]), capacity)
            count = min(count + older, request.asked)
            capacity = max(capacity - int(np.count_nonzero(~seen[blocks[:count]])), 0)
            if request.pending:  # its blocks are there only if the earlier request hit them too
                count = min(count, request.hits + leading(was_hit[blocks[request.hits :]]))
            seen[blocks], was_hit[blocks] = True, np.arange(len(blocks)) < count
            yield count

    def _rate(self, hits: Iterable[int]) -> float:
        """Each match counts, as it does in a node's own figures."""
        found = sum(r.matches * int(count) for r, count in zip(self.requests, hits, strict=True))
        return found / sum(request.matches * request.asked for request in self.requests)


_Count = Annotated[StrictInt, Field(ge=0)]


class _Line(BaseModel):
    hash_ids: list[StrictInt]
    timestamp: FiniteFloat | None = None
    hits: _Count | None = None
    matches: _Count = 1
    pending: StrictBool = False
    delay: _Count = 0
    output_ids: list[StrictInt] = []

    @model_validator(mode="after")
    def _hits_fit(self) -> Self:
        if (self.hits or 0) > len(self.hash_ids):
            raise ValueError(f'"hits" is {self.hits}, but there are {len(self.hash_ids)} hash_ids')
        return self


def read_trace(path: Path, limit: int | None = None) -> Trace:
    """As with keys, two blocks are the same only if all the blocks before them are too.

    In a recorded line, though, an id is one block wherever it stands. An engine that names its own
    blocks may look up only the end of a prompt.
    """
    numbers: dict[int | tuple[int, int], int] = {}
    parents: dict[int, int] = {}  # of recorded blocks
    requests, recorded, chained = [], True, True
    for line in islice(_lines(path), limit):
        names, block = line.hash_ids + line.output_ids, -1
        recorded &= line.hits is not None
        if line.hits is not None and len(set(names)) == len(names):
            blocks = [numbers.setdefault(name, len(numbers)) for name in names]
            chained = chained and all(
                parents.setdefault(child, parent) == parent
                for parent, child in pairwise([-1, *blocks])
            )
        else:
            blocks = [block := numbers.setdefault((block, name), len(numbers)) for name in names]
        requests.append(
            TraceRequest(
                line.timestamp or 0.0,
                np.array(blocks, np.int64),
                len(line.hash_ids),
                line.matches,
                line.hits or 0,
                line.pending,
                line.delay,
            )
        )
    if not any(request.matches and request.asked for request in requests):
        raise CommandError(f"{path} has no request with a block in its hash_ids")
    return Trace(requests, len(numbers), recorded, chained)


def _lines(path: Path) -> Iterator[_Line]:
    number = 0
    try:
        with open(path, "rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
            with io.TextIOWrapper(raw, "utf-8-sig", errors="replace") as lines:
                for number, line in enumerate(lines, 1):  # noqa: B007
                    if text := line.strip():
                        yield _Line.model_validate_json(text)
    except ValidationError as error:
        raise CommandError(f"{path}, line {number}: {_explain(error)}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CommandError(f"{path} is a damaged gzip file, after line {number}: {error}") from None
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    found = f"{problem['input']!r:.40}"
    match problem["loc"]:
        case ("hash_ids",) if problem["type"] == "missing":
            return 'there is no "hash_ids", the list of the prompt\'s blocks'
        case ("hash_ids" | "output_ids" as name, *_):
            return f'"{name}" must be a list of integers, but has {found}'
        case ("hits" | "matches" | "delay" as name,):
            return f'"{name}" must be a whole number, 0 or more, not {found}'
        case ("pending",):
            return f'"pending" must be true or false, not {found}'
        case () if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        case ("timestamp",):
            return f'"timestamp" must be a number of milliseconds, not {found}'
    return f'expected one JSON object in UTF-8, such as {{"hash_ids": [0, 1]}}, not {found}'
