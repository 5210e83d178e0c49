"""Sets up one of a node's processes, and runs its loop."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from kvstore_server import failures
from kvstore_server.errors import SetupError
from kvstore_server.host import heap, shortage

# For small files, checksums and etcd. It is as many as asyncio would start when it needs them.
_SPARE_THREADS = min(32, (os.cpu_count() or 1) + 4)


def run(work: Callable[[], Awaitable[None]]) -> NoReturn:
    """Exits when the work ends, unless that raises SetupError."""
    shortage.allow_most_files()
    heap.configure()
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    failures.exit_on_failure(loop)
    loop.set_default_executor(shortage.started_threads(_SPARE_THREADS, "spare"))
    try:
        loop.run_until_complete(work())
    except SetupError:
        raise
    except Exception as error:  # noqa: BLE001 (it is logged)
        failures.crash(error)
    # An ordinary exit would wait for every thread, and one that is stuck on a hung drive would keep
    # the process alive.
    logging.shutdown()
    os._exit(0)
