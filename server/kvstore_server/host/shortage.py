"""The host's limits on files, memory, threads and AIO. Running into one is no fault of a drive."""

import errno
import logging
import math
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from kvstore_server.errors import SetupError

log = logging.getLogger(__name__)

NO_THREADS = "the host allows no more threads; raise ulimit -u or -v, or the cgroup's pids.max"
BY_ERRNO: dict[int | None, str] = {
    errno.EAGAIN: "the host has too few AIO contexts; raise fs.aio-max-nr",
    errno.EMFILE: "the node may open no more files; raise ulimit -n",
    errno.ENFILE: "the host may open no more files; raise fs.file-max",
    errno.ENOMEM: "the host is out of memory; lower --ram, or raise ulimit -v or memory.max",
}

_LEAST_FILES = 48  # with much fewer, gRPC aborts the process as it starts
_QUIET_S = 60.0  # between two warnings of one limit
_warned_at: dict[str, float] = {}


def warn(shortage: str) -> None:
    if monotonic() - _warned_at.get(shortage, -math.inf) >= _QUIET_S:
        _warned_at[shortage] = monotonic()
        log.warning(shortage)


def allow_most_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < _LEAST_FILES:
        raise SetupError(BY_ERRNO[errno.EMFILE])
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def started_threads(count: int, name: str) -> ThreadPoolExecutor:
    """A pool whose threads all run already, so that no later job can fail for want of one."""
    pool, all_started = ThreadPoolExecutor(count, name), threading.Event()
    try:
        for _ in range(count):
            pool.submit(all_started.wait)
    except RuntimeError:
        raise SetupError(NO_THREADS) from None
    finally:
        all_started.set()
    return pool
