"""Lets a command clean up after itself, whenever it is told to stop."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def unwind_on_signals() -> None:
    """Turns each signal to stop into SystemExit, so that `finally` and `with` blocks run."""
    for stop in _STOPS:
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, _: sys.exit(128 + number))


@contextlib.contextmanager
def guarded(resource: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """A signal waits while the resource is set up or taken down, so no half of it is left."""
    stack = contextlib.ExitStack()
    try:
        with uninterrupted():
            value = stack.enter_context(resource)
        yield value
    finally:
        with uninterrupted():
            stack.close()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back the signals to stop until the block has ended."""
    caught: list[int] = []
    try:
        with stop_requests() as caught:
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Within the block, a signal to stop is only added to this list."""
    caught: list[int] = []
    before = {
        stop: signal.signal(stop, lambda number, _: caught.append(number))
        for stop in _STOPS
        if signal.getsignal(stop) != signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
