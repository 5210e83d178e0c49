"""Has another thread step in if the caller's is kept for long. Arming it wakes no thread.

Waking one would cost as much as a small read. So one thread looks at all the armed calls every few
milliseconds, and ends once there have been none for a while.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic, sleep

from kvstore import system
from kvstore_client.threads import ThreadPool, submit

_TICK_S = 0.005
_IDLE_S = 1.0
_THREADS = 256


class _CallWatchdog:
    def __init__(self) -> None:
        self._armed: dict[Future[None], tuple[float, Callable[[], None]]] = {}
        self._last_armed = 0.0
        self._ticking = False
        self._lock = threading.Lock()
        self._threads = ThreadPool(_THREADS)

    def arm(self, step_in: Callable[[], None]) -> Future[None]:
        """`step_in` runs on another thread after one tick or two. Follow this with `disarm`."""
        future: Future[None] = Future()
        with self._lock:
            self._last_armed = monotonic()
            self._armed[future] = self._last_armed + _TICK_S, step_in
            if not self._ticking:
                with contextlib.suppress(RuntimeError):  # no thread: the caller's does it all
                    threading.Thread(target=self._tick, name="kvstore", daemon=True).start()
                    self._ticking = True
        return future

    def disarm(self, future: Future[None]) -> bool:
        """False if it is too late: `step_in` has begun, and the future tells of its end."""
        with self._lock:
            self._armed.pop(future, None)
        return future.cancel()

    def _tick(self) -> None:
        while self._step_in_where_due():
            sleep(_TICK_S)

    def _step_in_where_due(self) -> bool:
        """Returns whether to go on."""
        with self._lock:
            now = monotonic()
            for future in [future for future, (due, _) in self._armed.items() if due <= now]:
                submit(self._threads, self._armed.pop(future)[1], future)
            self._ticking = now < self._last_armed + _IDLE_S
            return self._ticking


_watchdog = _CallWatchdog()
arm, disarm = _watchdog.arm, _watchdog.disarm
system.register_at_fork(after_in_child=lambda: _CallWatchdog.__init__(_watchdog))
