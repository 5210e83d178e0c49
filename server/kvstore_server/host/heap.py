"""Keeps the C heap from holding on to the memory of past bursts."""

import contextlib
import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def configure() -> None:
    gc.freeze()  # or each full collection would pause the loop to walk all that was imported
    with contextlib.suppress(AttributeError):  # musl has neither call, and needs neither
        # By default each thread gets a heap of its own, and each keeps its own peak.
        _libc.mallopt(_M_ARENA_MAX, 1)
        # Keep freed memory until `trim` is called. By default each gRPC chunk's megabyte would go
        # back to the kernel, and be faulted in again for the next chunk.
        _libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def trim() -> None:
    """Gives the heap's free memory back to the kernel."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)
