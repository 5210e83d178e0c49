"""`disguise.py SYSTEM CODE ARGUMENT...` runs the code in a Python that looks like that system's.

It hides only what is known to be missing there, so it is no proof that the real system works.
"""

import concurrent.futures.thread  # noqa: F401
import ctypes
import errno
import importlib
import mmap
import os
import platform
import signal
import socket
import sys

# These choose their own code by the system, and must keep to the real one.
LIBRARIES = """aiohttp asyncio grpc multiprocessing.connection numpy.random psutil rich.console
    typer zoneinfo"""

LINUX_ONLY = {
    os: "O_DIRECT O_TMPFILE eventfd memfd_create sched_getaffinity sched_setaffinity",
    socket: "MSG_NOSIGNAL SO_PEERCRED TCP_CONGESTION TCP_KEEPIDLE",
}
UNIX_ONLY = {
    mmap: "MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    os: "fork getuid register_at_fork sched_yield",
    signal: "SIGHUP",
    socket: "AF_UNIX MSG_DONTWAIT",
}


def hide(missing):
    for module, names in missing.items():
        for name in names.split():
            delattr(module, name)


def not_implemented(*_, **__):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def leave_linux(name, short_name):
    for library in LIBRARIES.split():
        importlib.import_module(library)
    sys.platform, platform.system = short_name, lambda: name
    sys.modules["uvloop"] = None
    hide(LINUX_ONLY)


_, system, code, *sys.argv[1:] = sys.argv
match system:
    case "macOS":
        leave_linux("Darwin", "darwin")
    case "Windows":
        leave_linux("Windows", "win32")
        hide(UNIX_ONLY)
        sys.modules["fcntl"] = sys.modules["resource"] = None
        ctypes.CDLL = not_implemented
    case "memfd":
        os.memfd_create = not_implemented
    case "eventfd":
        del os.eventfd
exec(code)
