"""Memory that a node on this host can read in place, so that a put from it takes one copy."""

import operator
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

_LEAST_EXTENT_BYTES = 2 << 20  # for each after the first, which costs a round trip


class _Buffer(NamedTuple):
    addresses: range
    array: weakref.ref[Bytes]
    fd: int
    file: os.stat_result

    def is_current(self) -> bool:
        """The node checksums whatever we point it to, so a stale entry would store wrong bytes.

        In an exit handler an array goes without its finalizer, and its address is used again. A
        program that becomes a daemon closes all descriptors, and their numbers are used again.
        """
        try:
            return self.array() is not None and os.path.samestat(os.fstat(self.fd), self.file)
        except OSError:
            return False


_buffers: dict[int, _Buffer] = {}  # by its first address


def shared_buffer(size: int) -> Bytes:
    """`size` zero bytes. A put from them to a node on this host takes one copy, and not two.

    The memory is taken at once, and freed with the last view of it. A forked child shares it.
    """
    if (size := operator.index(size)) < 1:
        raise ValueError(f"a shared buffer needs at least one byte, not {size}")
    if not system.LINUX:
        return np.zeros(size, np.uint8)
    if size > (most := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(f"a shared buffer cannot have {size} bytes; this host has {most}")
    with open(memory.create("kvstore-buffer", size), "rb") as file:
        buffer = np.asarray(memory.attach_for_writing(file.fileno()))
        fd = memory.open_for_reading(file.fileno())
    start = buffer.ctypes.data
    _buffers[start] = _Buffer(range(start, start + size), weakref.ref(buffer), fd, os.fstat(fd))
    weakref.finalize(buffer, _forget, start).atexit = False
    return buffer


def any_exist() -> bool:
    return bool(_buffers)


def extents_of(views: Views) -> list[Extent] | None:
    """None unless they are all in shared buffers, and large enough to gain by it."""
    if sum(map(len, views)) < (len(views) - 1) * _LEAST_EXTENT_BYTES:
        return None
    extents = list(map(extent_of, views))
    return extents if all(place for _, place in extents) else None


def extent_of(view: memoryview) -> Extent:
    address = np.asarray(view).ctypes.data
    for start, buffer in _buffers.copy().items():  # another thread may change it
        if address in buffer.addresses and buffer.is_current():
            return view, Place(buffer.fd, address - start)
    return view, None


def _forget(start: int) -> None:
    os.close(_buffers.pop(start).fd)
