"""Kernel AIO through ctypes: a whole batch in one system call, with the GIL released.

Docker's default profile blocks io_uring, and the AIO packages cannot read into our own buffers.
"""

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
MAX_EVENTS = _MAX_QUEUES * _DEPTH  # that one process takes
_REQUEST = np.dtype(  # struct iocb
    {
        "names": ["number", "operation", "fd", "address", "length", "offset"],
        "formats": ["u8", "u2", "u4", "u8", "u8", "i8"],
        "offsets": [0, 16, 20, 24, 32, 40],
        "itemsize": 64,
    }
)

# struct io_event
_EVENT = np.dtype([("number", "i8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])

_libc = ctypes.CDLL(None, use_errno=True)
_PLAIN_CALLS = {READ: _libc.pread, WRITE: _libc.pwrite}
_syscall = _libc.syscall
_syscall.argtypes = [ctypes.c_long] * 6
_libc.pread.argtypes = _libc.pwrite.argtypes = [ctypes.c_long] * 4
_syscall.restype = _libc.pread.restype = _libc.pwrite.restype = ctypes.c_long


class _Queue:
    """A context in the kernel, with arrays for its requests and their events.

    The arrays last, since making them would take longer than all the rest of a transfer's code.
    """

    def __init__(self) -> None:
        self._calls, context = SYSTEM_CALLS[platform.machine()], ctypes.c_long()
        if _syscall(self._calls.io_setup, _DEPTH, ctypes.addressof(context), 0, 0, 0):
            code = ctypes.get_errno()
            raise OSError(code, f"io_setup: {os.strerror(code)}")
        self._context = context.value
        self._make_arrays(_DEPTH)

    def run(
        self,
        operation: int,
        fd: int,
        addresses: Addresses,
        lengths: Sizes,
        offsets: Offsets,
        nearly_done: Callable[[], object] | None,
    ) -> Results:
        """With up to _DEPTH of them in the kernel at a time."""
        (_, submit, get_events), context, count = self._calls, self._context, len(offsets)
        if count > len(self._pointers):
            self._make_arrays(count)
        for field, values in zip(
            self._fields, (operation, fd, addresses, lengths, offsets), strict=True
        ):
            field[:count] = values
        results = np.zeros(count, np.int64)

        sent = running = ended = 0
        few = min(count, _DEPTH) // 4
        while sent < count or running:
            if room := min(count - sent, _DEPTH - running):
                taken = _syscall(submit, context, room, self._pointers_at + 8 * sent, 0, 0)
                if taken > 0:
                    sent, running = sent + taken, running + taken
                elif ctypes.get_errno() != errno.EAGAIN or not running:
                    results[sent] = -ctypes.get_errno()
                    sent += 1
            if running:
                if nearly_done and count - ended <= few:
                    nearly_done()
                    nearly_done = None
                last = running - few * bool(nearly_done)
                least = min(running, _DEPTH // 4) if sent < count else last
                next_event = self._events_at + _EVENT.itemsize * ended
                # The call returns -1 if a signal interrupts it.
                got = max(_syscall(get_events, context, least, running, next_event, 0), 0)
                running, ended = running - got, ended + got
        results[self._numbers[:ended]] = self._results[:ended]
        return results

    def _make_arrays(self, count: int) -> None:
        requests, events = np.zeros(count, _REQUEST), np.zeros(count, _EVENT)
        requests["number"] = numbers = np.arange(count)
        # This comes first, so that a MemoryError cannot leave the old pointers beside new requests.
        self._pointers = requests.ctypes.data + numbers * _REQUEST.itemsize
        self._fields = [
            requests[name] for name in ("operation", "fd", "address", "length", "offset")
        ]
        self._numbers, self._results = events["number"], events["result"]
        self._pointers_at, self._events_at = self._pointers.ctypes.data, events.ctypes.data


# `with queue() as borrowed` lends a queue. They are never destroyed, which the kernel does slowly.
queue = Pool(_Queue, _MAX_QUEUES).lease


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
        with queue() as borrowed:
            return borrowed.run(operation, fd, addresses, lengths, offsets, nearly_done)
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
    held = turn.acquire()

    def pass_on() -> None:
        nonlocal held
        if held:
            held = False
            turn.release()

    try:
        results = transfer(READ, fd, pieces[0], pieces[1], pieces[2], pass_on)
    finally:
        pass_on()
    if results.tolist() == pieces[1].tolist():
        return lengths.astype(np.int64)
    return transfer(READ, fd, addresses, lengths, offsets)  # to learn how far each request gets


def _one_by_one(
    operation: int, fd: int, addresses: Addresses, lengths: Sizes, offsets: Offsets
) -> Results:
    requests = zip(addresses.tolist(), lengths.tolist(), offsets.tolist(), strict=True)
    counts = (_PLAIN_CALLS[operation](fd, *request) for request in requests)
    return np.array([-ctypes.get_errno() if count < 0 else count for count in counts], np.int64)
