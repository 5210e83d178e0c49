"""Spreads long work over turns of the loop, so that no pause grows with the index.

Such work is written as an iterator whose every *step* is short, such as `Index.scan`, and is run by
`in_turns`. Anything may change between two steps. All jobs together get a few steps in each *turn*
of the loop, and calls are served in between. Work that is no iterator calls `pace` between steps.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from time import perf_counter, thread_time
from typing import TypeVar

from kvstore.arrays import Array

T = TypeVar("T")
Steps = Generator[None, None, T]  # work that yields before each step, and has a result

STEP_BLOCKS = 1 << 12  # that one step works on, which takes a few milliseconds at most
_TURN_S = 0.002  # a turn ends with the step that passes this


async def in_turns(steps: Iterable[T]) -> AsyncIterator[T]:
    """What a step gives is handed over before anything else runs. Its use is part of the step."""
    await pace()
    for step in steps:
        yield step
        await pace()


async def pace() -> None:
    """Waits for another turn, if steps have used this one up."""
    if (turns := _turns_of(asyncio.get_running_loop())).is_over():
        await turns.next()


def in_one_turn(steps: Iterable[object]) -> bool:
    """Runs steps at once, for a caller that cannot wait. False if the time ran out first.

    Only the loop's own CPU time counts, so that a busy host does not make short work fail.
    """
    end = 0.0
    for _ in steps:
        if not end:
            end = thread_time() + _TURN_S
        elif thread_time() >= end:
            return False
    return True


def in_steps(items: Array) -> Iterator[Array]:
    """Cuts an array, along its last axis, into parts that are short enough for a step."""
    for start in range(0, items.shape[-1], STEP_BLOCKS):
        yield items[..., start : start + STEP_BLOCKS]


class _Turns:
    """Shares the turns of one loop among its jobs."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._queue = loop, asyncio.Lock()
        self._end = 0.0  # of the present turn; 0 until a job has asked for it

    def is_over(self) -> bool:
        if self._end:
            return perf_counter() >= self._end
        self._end = perf_counter() + _TURN_S
        self._loop.call_soon(setattr, self, "_end", 0.0)
        return False

    async def next(self) -> None:
        """Only one job wakes in each turn, in the order in which they came."""
        async with self._queue:
            await asyncio.sleep(0)
        self.is_over()  # starts this turn's time, if no other job has


_turns_of = functools.lru_cache(maxsize=1)(_Turns)
