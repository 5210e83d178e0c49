"""What this system has. A node and the fast lanes need Linux; the rest runs anywhere."""

import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from kvstore import memory

LINUX = sys.platform == "linux"


def why_no_node() -> str:
    """Why a node cannot run here, or "" if it can."""
    if not LINUX:
        name = platform.system().replace("Darwin", "macOS")
        return f"a node needs Linux, and this is {name}; run it in a container or a virtual machine"
    for feature, attempt in ("memfd", _seal_memory), ("eventfd", lambda: os.close(os.eventfd(0))):
        try:
            attempt()
        except AttributeError:
            return f"a node needs {feature}, and this Python was built without it"
        except OSError as error:
            return f"a node needs {feature} as in Linux 5.1, which fails here: {error.strerror}"
    return ""


def _seal_memory() -> None:
    with open(memory.create("trial", 0)) as file:
        memory.forbid_new_writers(file.fileno())


def boot_id() -> str:
    """The same for all of a host's processes, in whatever container, until it boots again."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1


def register_at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":  # which has no fork
        os.register_at_fork(**hooks)
