"""Reads a request trace: JSON Lines with `hash_ids`, one id for each block of a prompt."""

import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, StrictInt, ValidationError

from kvstore_cli.errors import CommandError

_GZIP_MAGIC = b"\x1f\x8b"


class TraceRequest(NamedTuple):
    timestamp_ms: float
    blocks: NDArray[np.int64]  # numbers below the trace's `distinct_blocks`, in prefix order


@dataclass(frozen=True)
class Trace:
    requests: list[TraceRequest]
    distinct_blocks: int

    @property
    def blocks(self) -> int:
        return sum(len(request.blocks) for request in self.requests)

    @property
    def unlimited_hit_rate(self) -> float:
        """What a store that never evicts would reach: each block misses once."""
        return 1 - self.distinct_blocks / self.blocks


class _Line(BaseModel):
    hash_ids: list[StrictInt]
    timestamp: FiniteFloat | None = None


def read_trace(path: Path, limit: int | None = None) -> Trace:
    """As with keys, two blocks are the same only if all the blocks before them are too."""
    numbers: dict[tuple[int, int], int] = {}
    requests = []
    for line in islice(_lines(path), limit):
        block = -1
        blocks = [
            block := numbers.setdefault((block, name), len(numbers)) for name in line.hash_ids
        ]
        requests.append(TraceRequest(line.timestamp or 0.0, np.array(blocks, np.int64)))
    if not numbers:
        raise CommandError(f"{path} has no request with a block in its hash_ids")
    return Trace(requests, len(numbers))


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
        case ("hash_ids", *_):
            return f'"hash_ids" must be a list of integers, but has {found}'
        case ("timestamp",):
            return f'"timestamp" must be a number of milliseconds, not {found}'
    return f'expected one JSON object in UTF-8, such as {{"hash_ids": [0, 1]}}, not {found}'
