"""Generated traffic of several shapes, as arrays of block numbers in prefix order.

`python -m benchmarks.traffic SHAPE > trace.jsonl` writes one as a trace for `kvstore replay`.
Shapes joined by `+` follow each other, as when a node's users change.
"""

import itertools
import json
from collections.abc import Callable, Iterator

import numpy as np
import typer
from numpy.random import Generator

from kvstore.arrays import Array

Fresh = Callable[[float], list[int]]  # so many blocks that no request has had
Requests = Iterator[list[int]]


def agents(count: int, random: Generator, fresh: Fresh) -> Requests:
    """48 agents at a time. Each starts from one of 12 long system prompts, and takes ~12 steps."""
    prompts = [fresh(random.integers(20, 80)) for _ in range(12)]

    def start() -> list[int]:
        prompt: list[int] = prompts[random.choice(len(prompts), p=_zipf(len(prompts), 1))]
        return prompt + fresh(random.integers(1, 6))

    running = [start() for _ in range(48)]
    for agent in random.integers(len(running), size=count):
        yield running[agent]
        done = random.random() < 1 / 12
        running[agent] = start() if done else running[agent] + fresh(random.geometric(0.35))


def documents(count: int, random: Generator, fresh: Fresh) -> Requests:
    """One-off questions about documents, a few of which get most of them."""
    system = fresh(1)
    texts = [fresh(2 + random.lognormal(3, 0.7)) for _ in range(count // 3 + 1)]
    for text in random.choice(len(texts), count, p=_zipf(len(texts), 0.9)):
        yield system + texts[text] + fresh(random.integers(1, 3))


def turns(count: int, random: Generator, fresh: Fresh) -> Requests:
    """Users who take 15 strict turns each. LRU gets nothing unless all of them fit."""
    system = fresh(1)
    chats = [system + fresh(random.integers(8, 40)) for _ in range(count // 15 + 1)]
    for user in np.arange(count) % len(chats):
        chats[user] = chats[user] + fresh(random.integers(0, 3))
        yield chats[user]


def recent(count: int, random: Generator, fresh: Fresh) -> Requests:
    """Most requests extend a recent one, the more likely the more recent: LRU's best case."""
    past: list[list[int]] = []
    for _ in range(count):
        back = random.geometric(1 / 100)
        extends = back <= len(past) and random.random() < 0.6
        past.append(past[-back] + fresh(1) if extends else fresh(random.integers(4, 40)))
        yield past[-1]


def scans(count: int, random: Generator, fresh: Fresh) -> Requests:
    """Questions about documents, broken three times by a batch job of one-off prompts."""
    questions = documents(count * 2 // 3, random, fresh)
    for _ in range(3):
        yield from itertools.islice(questions, count // 6)
        yield from (fresh(25) for _ in range(count // 9))
    yield from questions


SHAPES = {shape.__name__: shape for shape in (agents, documents, turns, recent, scans)}


def generate(shapes: str, count: int = 6000, seed: int = 0) -> list[Array]:
    random, numbers = np.random.default_rng(seed), itertools.count()

    def fresh(blocks: float) -> list[int]:
        return list(itertools.islice(numbers, int(blocks)))

    phases = [SHAPES[name] for name in shapes.split("+")]
    return [np.array(r) for shape in phases for r in shape(count // len(phases), random, fresh)]


def _zipf(count: int, skew: float) -> Array:
    weights = np.arange(1.0, count + 1) ** -skew
    shares: Array = weights / weights.sum()
    return shares


def main(shapes: str, count: int = 6000, seed: int = 0) -> None:
    if not set(shapes.split("+")) <= set(SHAPES):
        raise typer.BadParameter(f"the shapes are {', '.join(SHAPES)}, and those joined by +")
    for request in generate(shapes, count, seed):
        print(json.dumps({"hash_ids": request.tolist()}))


if __name__ == "__main__":
    typer.run(main)
