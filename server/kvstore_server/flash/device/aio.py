"""Kernel AIO through ctypes: a whole batch in one system call, with the GIL released.

Docker's default profile blocks io_uring, and the AIO packages cannot read into our own buffers.
"""

import contextlib
import ctypes
import errno
import os
import platform
from collections.abc import Callable
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Offsets, Sizes, round_up, total
from kvstore_server.flash.device.pool import Pool
from kvstore_server.host import shortage
from kvstore_server.space import PAGE

Addresses = NDArray[np.int64]  # in this process's memory
Results = NDArray[np.int64]  # of requests: a count of bytes, or minus an errno

READ, WRITE = 0, 1


class _SystemCalls(NamedTuple):
    io_setup: int
    io_submit: int
    io_getevents: int


SYSTEM_CALLS = {"x86_64": _SystemCalls(206, 209, 208), "aarch64": _SystemCalls(0, 2, 4)}

_DEPTH = 128
_TURN_PIECES = 4
_MAX_QUEUES = 128  # a quarter of the usual fs.aio-max-nr, which the whole host shares
_REQUEST = np.dtype(  # struct iocb
    {
        "names": ["number", "operation", "fd", "address", "length", "offset"],
        "formats": ["u8", "u2", "u4", "u8", "u8", "i8"],
        "offsets": [0, 16, 20, 24, 32, 40],
        "itemsize": 64,
    }
)

_EVENT = np.dtype([("number", "i8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])

_libc = ctypes.CDLL(None, use_errno=True)
_PLAIN_CALLS = {READ: _libc.pread, WRITE: _libc.pwrite}
_syscall = _libc.syscall
_syscall.argtypes = [ctypes.c_long] * 6
_libc.pread.argtypes = _libc.pwrite.argtypes = [ctypes.c_long] * 4
_syscall.restype = _libc.pread.restype = _libc.pwrite.restype = ctypes.c_long


def _new_queue() -> int:
    setup, context = SYSTEM_CALLS[platform.machine()].io_setup, ctypes.c_long()
    if _syscall(setup, _DEPTH, ctypes.addressof(context), 0, 0, 0):
        code = ctypes.get_errno()
        raise OSError(code, f"io_setup: {os.strerror(code)}")
    return context.value


# `with queue() as context` borrows a queue. They are never destroyed, which the kernel does slowly.
queue = Pool(_new_queue, _MAX_QUEUES).lease


def transfer(
    operation: int,
    fd: int,
    addresses: Addresses,
    lengths: Sizes,
    offsets: Offsets,
    nearly_done: Callable[[], object] | None = None,
) -> Results:
    """Runs all the requests to their end. It may call `nearly_done` once, when few are left.

    If the host has no queue to spare, they run one by one. Waiting for another thread's queue would
    let one hung drive stop the others.
    """
    try:
        with queue() as context:
            return _together(context, operation, fd, addresses, lengths, offsets, nearly_done)
    except OSError as error:  # only from making a queue
        shortage.warn(shortage.BY_ERRNO.get(error.errno, str(error)))
        return _one_by_one(operation, fd, addresses, lengths, offsets)


def read_in_turn(
    turn: Lock, fd: int, addresses: Addresses, lengths: Sizes, offsets: Offsets
) -> Results:
    """For a long read, which keeps a drive busy by itself.

    Several at once would share the drive and all end late, and their readers would then all copy
    while the drive idles. So each waits for `turn`, and passes it on shortly before it ends.
    """
    step = round_up(total(lengths) // _TURN_PIECES, PAGE)
    requests = zip(addresses.tolist(), lengths.tolist(), offsets.tolist(), strict=True)
    pieces = np.array(
        [
            (address + done, min(step, length - done), offset + done)
            for address, length, offset in requests
            for done in range(0, length, step)
        ]
    ).T
    with contextlib.ExitStack() as our_turn:
        our_turn.enter_context(turn)
        results = transfer(READ, fd, pieces[0], pieces[1], pieces[2], our_turn.close)
    if results.tolist() == pieces[1].tolist():
        return lengths.astype(np.int64)
    return transfer(READ, fd, addresses, lengths, offsets)  # to learn how far each request gets


def _one_by_one(
    operation: int, fd: int, addresses: Addresses, lengths: Sizes, offsets: Offsets
) -> Results:
    requests = zip(addresses.tolist(), lengths.tolist(), offsets.tolist(), strict=True)
    counts = (_PLAIN_CALLS[operation](fd, *request) for request in requests)
    return np.array([-ctypes.get_errno() if count < 0 else count for count in counts], np.int64)


def _together(
    context: int,
    operation: int,
    fd: int,
    addresses: Addresses,
    lengths: Sizes,
    offsets: Offsets,
    nearly_done: Callable[[], object] | None,
) -> Results:
    """With up to _DEPTH of them in the kernel at a time."""
    _, submit, get_events = SYSTEM_CALLS[platform.machine()]
    count = len(offsets)
    requests = np.zeros(count, _REQUEST)
    requests["number"] = numbers = np.arange(count)
    requests["operation"], requests["fd"] = operation, fd
    requests["address"], requests["length"], requests["offset"] = addresses, lengths, offsets
    pointers = requests.ctypes.data + numbers * _REQUEST.itemsize
    events = np.zeros(count, _EVENT)  # struct io_event
    pointers_at, events_at = pointers.ctypes.data, events.ctypes.data
    results = np.zeros(count, np.int64)

    sent = running = ended = 0
    few = min(count, _DEPTH) // 4
    while sent < count or running:
        if room := min(count - sent, _DEPTH - running):
            taken = _syscall(submit, context, room, pointers_at + 8 * sent, 0, 0)
            if taken > 0:
                sent, running = sent + taken, running + taken
            elif ctypes.get_errno() != errno.EAGAIN or not running:
                results[sent] = -ctypes.get_errno()
                sent += 1
        if running:
            if nearly_done and count - ended <= few:
                nearly_done()
                nearly_done = None
            least = min(running, _DEPTH // 4) if sent < count else running - few * bool(nearly_done)
            next_event = events_at + _EVENT.itemsize * ended
            # The call returns -1 if a signal interrupts it.
            got = max(_syscall(get_events, context, least, running, next_event, 0), 0)
            running, ended = running - got, ended + got
    results[events["number"][:ended]] = events["result"][:ended]
    return results
