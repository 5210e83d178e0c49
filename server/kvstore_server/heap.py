"""Keeps the C heap from holding on to the memory of past bursts."""

import contextlib
import ctypes

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def share_between_threads() -> None:
    """By default each thread gets a heap of its own, and each keeps its own peak."""
    with contextlib.suppress(AttributeError):  # musl has neither call, and needs neither
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)
