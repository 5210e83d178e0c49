"""Kernel AIO through ctypes: a whole batch in one system call, with the GIL released.

Docker's default profile blocks io_uring, and the AIO packages cannot read into our own buffers.
"""

import ctypes
import errno
import os
import platform

import numpy as np

from kvstore.arrays import Array
from kvstore_server.flash.device.pool import Pool

READ, WRITE = 0, 1

# io_setup, io_submit, io_getevents
SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}

_DEPTH = 128
_MOST_QUEUES = 128  # a quarter of the usual fs.aio-max-nr, which the whole host shares
_REQUEST = np.dtype(  # struct iocb
    {
        "names": ["number", "operation", "fd", "address", "length", "offset"],
        "formats": ["u8", "u2", "u4", "u8", "u8", "i8"],
        "offsets": [0, 16, 20, 24, 32, 40],
        "itemsize": 64,
    }
)

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long] * 6


def _new_queue() -> int:
    setup, context = SYSTEM_CALLS[platform.machine()][0], ctypes.c_long()
    if _syscall(setup, _DEPTH, ctypes.addressof(context), 0, 0, 0):
        code = ctypes.get_errno()
        raise OSError(code, f"io_setup: {os.strerror(code)}")
    return context.value


queue = Pool(_new_queue, _MOST_QUEUES).lease  # they are kept, as the kernel is slow to destroy one


def transfer(operation: int, fd: int, addresses: Array, lengths: Array, offsets: Array) -> Array:
    """Runs all the requests to their end. Each result is a count of bytes, or minus an errno."""
    _, submit, get_events = SYSTEM_CALLS[platform.machine()]
    count = len(offsets)
    requests = np.zeros(count, _REQUEST)
    requests["number"] = numbers = np.arange(count)
    requests["operation"], requests["fd"] = operation, fd
    requests["address"], requests["length"], requests["offset"] = addresses, lengths, offsets
    pointers = requests.ctypes.data + numbers * _REQUEST.itemsize
    events = np.zeros((count, 4), np.int64)  # struct io_event: number, request, result, unused
    pointers_at, events_at = pointers.ctypes.data, events.ctypes.data
    results = np.zeros(count, np.int64)

    sent = running = ended = 0
    with queue() as context:
        while sent < count or running:
            if room := min(count - sent, _DEPTH - running):
                taken = _syscall(submit, context, room, pointers_at + 8 * sent, 0, 0)
                if taken > 0:
                    sent, running = sent + taken, running + taken
                elif ctypes.get_errno() != errno.EAGAIN or not running:
                    results[sent] = -ctypes.get_errno()
                    sent += 1
            if running:
                least = running if sent == count else min(running, _DEPTH // 4)
                got = _syscall(get_events, context, least, running, events_at + 32 * ended, 0)
                running, ended = running - max(got, 0), ended + max(got, 0)  # -1 is a signal
    results[events[:ended, 0]] = events[:ended, 2]
    return results
