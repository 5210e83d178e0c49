"""Steps up the users until both sides miss the latency target, then confirms the best steps."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kvstore_cli.load.figures import SIDES, most_users, step_figures
from kvstore_cli.load.records import StepRecord
from kvstore_cli.load.users import Workload
from kvstore_cli.output import Report

_GROWTH = 0.15

Progress = Callable[[str, int, int], None]  # what is being done, how much of it, and out of what


class Side(Protocol):
    def steps(self, levels: Iterable[int]) -> Iterator[StepRecord]: ...


OpenSide = Callable[[str, Workload], contextlib.AbstractContextManager[Side]]


@dataclass(frozen=True)
class Ramp:
    workload: Workload
    listed: Sequence[int]  # the steps that were asked for, in users
    max_users: int
    hold_s: float
    overload: bool  # whether a side runs on after missing the target; real engines do not

    def run(self, open_side: OpenSide) -> Generator[Report, None, None]:
        """Yields each step as it ends, and after those the holds."""
        steps: list[Report] = []
        yield from self._climb(open_side, steps)
        for side in SIDES if self.hold_s else ():
            while (best := most_users(steps, side, "p50"))["users"] and not best["held"]:
                steps.append(self._hold(open_side, side, best["users"]))
                yield steps[-1]

    def _climb(self, open_side: OpenSide, steps: list[Report]) -> Iterator[Report]:
        levels, missed = extended(self.listed, self.max_users), set[str]()
        with contextlib.ExitStack() as stack:
            sides = {name: stack.enter_context(open_side(name, self.workload)) for name in SIDES}
            running = {name: side.steps(levels) for name, side in sides.items()}
            for users in levels:
                step: Report = {"users": users, "hold": False} | dict.fromkeys(SIDES)
                for name, records in running.items():
                    if self.overload or name not in missed:
                        step[name] = step_figures(next(records), self.workload.latency_s)
                        if not step[name]["met"]["p50"]:
                            missed.add(name)
                steps.append(step)
                yield step
                if len(missed) == len(SIDES) and (users >= self.listed[-1] or not self.overload):
                    return

    def _hold(self, open_side: OpenSide, name: str, users: int) -> Report:
        """A slight overload fills the queues too slowly for a step to show it."""
        workload = replace(self.workload, settle_s=max(self.hold_s - self.workload.step_s, 0))
        with open_side(name, workload) as side:
            figures = step_figures(next(side.steps([users])), workload.latency_s)
        return {"users": users, "hold": True} | dict.fromkeys(SIDES) | {name: figures}


def extended(listed: Sequence[int], most: int) -> list[int]:
    """Goes on from the listed steps, by about 15% at a time, in multiples of their last stride."""
    levels = list(listed)
    stride = levels[-1] - (levels[-2] if len(levels) > 1 else 0)
    stride = stride if len(levels) > 1 else max(round(stride * _GROWTH), 1)
    while levels[-1] < most:
        strides = max(round(levels[-1] * _GROWTH / stride), 1)
        levels.append(min(levels[-1] + strides * stride, most))
    return levels
