"""Hands work to a pool of threads, so that none runs unless its future says so."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

T = TypeVar("T")


def submit(pool: Executor, work: Callable[[], T]) -> Future[T]:
    """The future is cancelled if the pool has shut down, or cannot start a thread.

    A pool queues the work before it starts one. That work would run later, in a caller's buffers.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001 (the future raises it again)
                future.set_exception(error)

    try:
        pool.submit(run)
    except RuntimeError:
        future.cancel()
    except BaseException:  # such as Ctrl-C
        if not future.cancel():
            wait([future])
        raise
    return future
