"""Spreads long work over turns of the loop, so that no pause grows with the index.

Such work is written as an iterator whose every *step* is short, such as `Index.scan`, and is run by
`in_turns`. Anything may change between two steps. Jobs take *turns* of a few steps each, and the
loop serves calls between any two turns, however many jobs there are.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from time import thread_time
from typing import TypeVar

from kvstore.arrays import Array

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that yields before each step, and has a result

STEP_BLOCKS = 1 << 12  # that one step works on, which takes a few milliseconds at most
# A turn ends with the step that passes this. It counts the loop's own CPU time, since only that
# says how much the work has cost.
_TURN_S = 0.002


async def in_turns(steps: Iterable[T]) -> AsyncIterator[T]:
    """What a step gives is handed over before anything else runs. Its use is part of the step."""
    await next_turn()
    end = thread_time() + _TURN_S
    for step in steps:
        yield step
        if thread_time() >= end:
            await next_turn()
            end = thread_time() + _TURN_S


def in_one_turn(steps: Iterable[object]) -> bool:
    """Runs steps at once, for a caller that cannot wait. False if the time ran out first."""
    end = 0.0
    for _ in steps:
        if not end:
            end = thread_time() + _TURN_S
        elif thread_time() >= end:
            return False
    return True


async def next_turn() -> None:
    async with _queue(asyncio.get_running_loop()):
        await asyncio.sleep(0)


def in_steps(items: Array) -> Iterator[Array]:
    """Cuts an array, along its last axis, into parts that are short enough for a step."""
    for start in range(0, items.shape[-1], STEP_BLOCKS):
        yield items[..., start : start + STEP_BLOCKS]


@functools.lru_cache(maxsize=1)
def _queue(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
