"""Memory that a node on this host can read in place, so that a put from it takes one copy."""

import os
import weakref
from typing import NamedTuple

import numpy as np

from kvstore import memory, system
from kvstore.arrays import Bytes
from kvstore.views import Views


class Place(NamedTuple):
    fd: int  # it can only read
    offset: int


Extent = tuple[memoryview, Place | None]  # bytes, and where a node can read them if it can

_LEAST_EXTENT_BYTES = 256 << 10  # on average: smaller ones are quicker to copy than to describe

_buffers: dict[int, range] = {}  # the addresses of each, by its descriptor


def shared_buffer(size: int) -> Bytes:
    """`size` zero bytes. A put from them to a node on this host takes one copy, and not two.

    The memory is taken at once, and freed with the last view of it. A forked child shares it.
    """
    if size < 1:
        raise ValueError(f"a shared buffer needs at least one byte, not {size}")
    if not system.LINUX:
        return np.zeros(size, np.uint8)
    with open(memory.create("kvstore-buffer", size), "rb") as file:
        buffer = np.asarray(memory.attach_for_writing(file.fileno()))
        fd = memory.open_for_reading(file.fileno())
    _buffers[fd] = range(start := buffer.ctypes.data, start + size)
    weakref.finalize(buffer, _forget, fd).atexit = False
    return buffer


def any_exist() -> bool:
    return bool(_buffers)


def extents_of(views: Views) -> list[Extent] | None:
    """None unless they are all in shared buffers, and large enough to gain by it."""
    if sum(map(len, views)) < len(views) * _LEAST_EXTENT_BYTES:
        return None
    extents = list(map(extent_of, views))
    return extents if all(place for _, place in extents) else None


def extent_of(view: memoryview) -> Extent:
    address = np.asarray(view).ctypes.data
    for fd, addresses in _buffers.copy().items():  # another thread may change it
        if address in addresses:
            return view, Place(fd, address - addresses.start)
    return view, None


def _forget(fd: int) -> None:
    del _buffers[fd]
    os.close(fd)
