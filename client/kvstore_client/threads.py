"""A pool of threads, and a way to hand it work so that none runs unless its future says so."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from functools import partial
from time import monotonic, sleep
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_S = 3.0
_POLL_S = 0.005
_QUIET_S = 60.0  # between two reports that one job has failed

_busy: set[threading.Thread] = set()  # of all pools
_quiet_until: dict[str, float] = {}  # by job


class ThreadPool:
    """Like a ThreadPoolExecutor, but it shrinks again after a burst.

    Work goes to the thread that was busy last, and a thread that stays idle ends. An executor
    would keep every thread that a frozen node ever tied up, and the memory that each one holds.
    """

    def __init__(self, most_threads: int) -> None:
        self._room = most_threads
        self._work: deque[Callable[[], None]] = deque()
        self._idle: list[threading.Lock] = []  # each idle thread waits for one to be released
        self._shut = False
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], None]) -> None:
        """The work must not raise."""
        with self._lock:
            if self._shut:
                raise RuntimeError("the pool is shut")
            self._work.append(work)
            if self._idle:
                self._idle.pop().release()
            elif self._room:
                threading.Thread(target=self._serve, name="kvstore", daemon=True).start()
                self._room -= 1

    def shutdown(self) -> None:
        """Does not wait. Work that was submitted earlier is still done."""
        with self._lock:
            self._shut = True
            while self._idle:
                self._idle.pop().release()

    def _serve(self) -> None:
        while work := self._wait_for_work():
            _busy.add(threading.current_thread())
            work()
            _busy.discard(threading.current_thread())
            del work  # it may refer to a caller's buffers

    def _wait_for_work(self) -> Callable[[], None] | None:
        bell, rung = threading.Lock(), True
        while True:
            with self._lock:
                if bell in self._idle:
                    self._idle.remove(bell)
                if self._work:
                    return self._work.popleft()
                if self._shut or not rung:
                    self._room += 1
                    return None
                bell.acquire(blocking=False)
                self._idle.append(bell)
            rung = bell.acquire(timeout=_IDLE_S)


def wait_until_idle(most_s: float) -> None:
    """For the work of every pool. In a forked child, the parent's threads are not alive."""
    ends = monotonic() + most_s
    while any(thread.is_alive() for thread in _busy.copy()) and monotonic() < ends:
        sleep(_POLL_S)


@contextlib.contextmanager
def surviving(job: str) -> Iterator[None]:
    """For a step of background work. It logs any error, which would otherwise end that work."""
    try:
        yield
    except Exception:
        if monotonic() >= _quiet_until.get(job, 0.0):
            _quiet_until[job] = monotonic() + _QUIET_S
            log.exception("kvstore: %s has failed, and will be tried again", job)


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    """Does the work on this thread, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (the future raises it again)
            future.set_exception(error)


def submit(
    pool: ThreadPool | Executor, work: Callable[[], T], future: Future[T] | None = None
) -> Future[T]:
    """Like `pool.submit`, but cancels the future if the pool is shut or cannot start a thread.

    A pool queues the work before it starts a thread. If that start fails, the work would still run
    some time later, and write to buffers that the caller has taken back.
    """
    future = future or Future()
    try:
        pool.submit(partial(fulfil, future, work))
    except RuntimeError:
        future.cancel()
    except BaseException:  # such as Ctrl-C
        if not future.cancel():
            wait([future])
        raise
    return future
