"""The name under which a process stores blocks, so that a faulty GPU's can be cleared."""

import os
import socket
import sys
from functools import cache
from typing import Any

from kvstore.names import MAX_NAME, is_name


def chosen_writer(given: str | None) -> str | None:
    """The caller's choice, or else the environment's."""
    name = (os.environ.get("KVSTORE_WRITER", "").strip() or None) if given is None else given
    if name is not None and not (is_name(name) and name.isprintable()):
        raise ValueError(
            f"a writer's name has 1 to {MAX_NAME} printable characters and no leading #, "
            f"unlike {name!r}"
        )
    return name


def default_writer() -> str:
    """The host, and the GPU once the program is using one. This never starts CUDA itself."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return _host_and_gpu(cuda) if cuda and cuda.is_initialized() else _host()


@cache
def _host() -> str:
    return socket.gethostname()


@cache
def _host_and_gpu(cuda: Any) -> str:
    # The current device will not do: it is 0 on any new thread, and engines put from those.
    device = max(range(cuda.device_count()), key=cuda.memory_reserved)
    return f"{_host()}/GPU-{cuda.get_device_properties(device).uuid}"
