"""Times puts and gets of one shape of batch, on several systems in turn."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, process_time
from typing import Any

import numpy as np

from kvstore.arrays import Array
from kvstore.units import show_size

# By system and call: GB/s for "get" and "put", and the client's CPU-seconds a GB for "get CPU" and
# "put CPU".
Rates = dict[tuple[str, str], float]

ROUNDS = 7  # after one to warm up
_MOST_BYTES = 128 << 20
_SHIFTS = range(0, 1 << 20, 4096)

SOURCE = np.random.default_rng(0).integers(0, 256, _MOST_BYTES + _SHIFTS.stop, np.uint8)
OUT = np.ones(_MOST_BYTES, np.uint8)

salts = map(str, itertools.count())
_shifts = itertools.cycle(_SHIFTS)


@dataclass(frozen=True)
class Shape:
    """`cut` turns a batch's bytes into what a caller passes: an array, or lists of buffers."""

    name: str
    count: int
    bytes: int
    cut: Callable[[Array], Any]


def rows(size: int, count: int, name: str = "") -> Shape:
    name = name or f"{show_size(size)} x {count:,}"
    return Shape(name, count, size * count, lambda flat: flat.reshape(count, size))


def throughput(
    everyone: Sequence[Any], shape: Shape, rounds: int = ROUNDS, *, delete: bool = True
) -> Rates:
    """Medians. Every batch has new keys and bytes, and is compared outside the timing."""
    out = shape.cut(OUT[: shape.bytes])
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)

    def measure(system: Any, call: str, *args: Any) -> Any:
        cpu = process_time()
        result = timed(seconds[system.name, call], getattr(system, call), *args)
        seconds[system.name, f"{call} CPU"].append(process_time() - cpu)
        return result

    for round_ in range(rounds + 1):
        if round_ == 1:
            seconds.clear()
        for system, _ in itertools.product(everyone, range(16 if shape.bytes < 1 << 20 else 2)):
            blocks = shape.cut(system.source[next(_shifts) :][: shape.bytes])
            keys = system.keys(next(salts), shape.count)
            measure(system, "put", keys, blocks)
            system.settle()
            compare(system, system.to_check(keys, measure(system, "get", keys, out)), blocks)
            if delete:
                system.delete(keys)
    costs = {name: statistics.median(taken) * 1e9 / shape.bytes for name, taken in seconds.items()}
    return {name: cost if name[1].endswith("CPU") else 1 / cost for name, cost in costs.items()}


def timed(seconds: list[float], call: Callable[..., Any], *args: Any) -> Any:
    start = perf_counter()
    result = call(*args)
    seconds.append(perf_counter() - start)
    return result


def compare(system: Any, found: Any, blocks: Any) -> None:
    if isinstance(found, list):
        right = len(found) == len(blocks) and all(map(_same, found, blocks))
    else:
        right = _same(found, blocks)
    assert right, f"{system.name} returned wrong bytes"


def both(rates: Rates, name: str) -> str:
    """A table's cell."""
    return f"{rates[name, 'get']:.2f} / {rates[name, 'put']:.2f}" if (name, "get") in rates else ""


def _same(*blocks: Any) -> bool:
    whole = (np.concatenate(block) if isinstance(block, list) else block for block in blocks)
    return np.array_equal(*(np.frombuffer(block, np.uint8) for block in whole))
