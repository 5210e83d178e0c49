"""Hands work to a pool of threads, so that none runs unless its future says so."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

T = TypeVar("T")


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    """Does the work on this thread, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (the future raises it again)
            future.set_exception(error)


def submit(pool: Executor, work: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
    """Like `pool.submit`, but cancels the future if the pool is shut or cannot start a thread.

    A pool queues the work before it starts a thread. If that start fails, the work would still run
    some time later, and write to buffers that the caller has taken back.
    """
    future = future or Future()
    try:
        pool.submit(fulfil, future, work)
    except RuntimeError:
        future.cancel()
    except BaseException:  # such as Ctrl-C
        if not future.cancel():
            wait([future])
        raise
    return future
