"""Tells the loop of new connections to a listener that another thread accepts from.

Polling the listener would miss those that the other thread takes first. SIGIO misses none. It is
blocked and read from a signalfd, since a handler would run for each connection: a flood would then
fill the loop's signal pipe, and a SIGTERM could be lost.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterator

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SIGSET_BYTES = _SIGINFO_BYTES = 128

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def reported(on_arrival: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, `watch` may be called on this loop. Several arrivals may be reported as one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])  # for good: its default is to kill
    signals = ctypes.create_string_buffer(_SIGSET_BYTES)
    _libc.sigaddset(signals, signal.SIGIO)
    if (fd := _libc.signalfd(-1, signals, os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def on_signal() -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(fd, _SIGINFO_BYTES)
        on_arrival()

    loop = asyncio.get_running_loop()
    loop.add_reader(fd, on_signal)
    try:
        yield
    finally:
        loop.remove_reader(fd)
        os.close(fd)


def watch(listener: socket.socket) -> None:
    fcntl.fcntl(listener, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
    fcntl.fcntl(listener, fcntl.F_SETFL, fcntl.fcntl(listener, fcntl.F_GETFL) | os.O_ASYNC)
