"""What becomes of an error that nothing has caught.

A node that has lost its flusher or a listener would pass every health check, and its state can no
longer be trusted. So it logs the cause and exits at once, as in a crash, which the drives' format
is made to survive. Its service manager, or a shard's supervisor, then starts it again.
"""

import asyncio
import logging
import os
import threading
import traceback
from typing import Any, NoReturn

log = logging.getLogger(__name__)


def exit_on_failure(loop: asyncio.AbstractEventLoop) -> None:
    """From now on, the failure of a thread, a callback or one of `Tasks` ends the process."""
    loop.set_exception_handler(_on_loop_error)
    threading.excepthook = lambda failure: crash(failure.exc_value)


def crash(cause: BaseException | None) -> NoReturn:
    log.critical("the node exits, since a part of it has failed: %r", cause, exc_info=cause)
    logging.shutdown()
    os._exit(1)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # The loop also hears of what goes wrong with single connections of gRPC and HTTP, which any
    # stranger may bring about. Those are only logged.
    if "handle" in context and _passed_through_the_node(error := context["exception"]):
        crash(error)
    loop.default_exception_handler(context)


def _passed_through_the_node(error: BaseException) -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return any(module.startswith("kvstore_server.") for module in modules)
