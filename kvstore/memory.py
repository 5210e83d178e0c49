"""Shared memory, on huge pages where the kernel has them to give."""

import ctypes
import mmap
import os
import sys

import numpy as np

from kvstore.arrays import round_up

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_F_SEAL_FUTURE_WRITE = 0x10
_PUNCH_HOLE = 0x03  # with FALLOC_FL_KEEP_SIZE, which it requires

if sys.platform == "linux":  # elsewhere, a client imports this module and never calls it
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _libc.fallocate.argtypes = [*[ctypes.c_int] * 2, *[ctypes.c_long] * 2]


def create(name: str, size: int) -> int:
    """A file of zeros in memory. Its size is sealed: shrinking it would crash those who map it."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return fd


def forbid_new_writers(fd: int) -> None:
    """Existing maps stay writable. Whoever maps the file later can only read it."""
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE | fcntl.F_SEAL_SEAL)


def open_for_reading(fd: int) -> int:
    """A descriptor that cannot write. Only the file's owner and root can open it anew to write.

    Use it in place of `forbid_new_writers`, which would forbid `free` too.
    """
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL)
    os.fchmod(fd, 0o400)
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def free(fd: int, start: int, end: int) -> None:
    """Gives the memory back, whoever has mapped it. They then read zeros."""
    _check(_libc.fallocate(fd, _PUNCH_HOLE, start, end - start))


def move(memory: memoryview, fd: int, offset: int) -> None:
    """Copies mapped pages into a file, and maps that in their place. Others may read meanwhile."""
    done = 0
    while done < len(memory):
        done += os.pwrite(fd, memory[done:], offset + done)
    address = np.asarray(memory).ctypes.data
    _map_at(address, len(memory), fd, offset, writable=True, flags=mmap.MAP_POPULATE)
    _libc.madvise(address, len(memory), _MADV_COLLAPSE)


def attach_for_writing(fd: int) -> memoryview:
    """Maps a new file with every page present: a first touch costs more than a copy."""
    memory = attach(fd, writable=True)
    pages = np.asarray(memory)
    # MADV_COLLAPSE asks for huge pages whatever the system's settings, but skips any 2 MiB that
    # has no page yet. If it fails, the last line faults in ordinary pages.
    pages[::HUGE_PAGE] = 0
    _libc.madvise(pages.ctypes.data, len(pages), _MADV_COLLAPSE)
    pages[:: mmap.PAGESIZE] = 0
    return memory


def attach(fd: int, *, writable: bool = False) -> memoryview:
    """Maps a whole file. The map lasts as long as any view of it."""
    size = os.fstat(fd).st_size
    # Huge pages need an aligned address, so reserve a little more and map the file inside that.
    reserved = memoryview(mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ))
    base = np.asarray(reserved).ctypes.data
    address = round_up(base, HUGE_PAGE)
    _map_at(address, size, fd, 0, writable=writable)
    return np.asarray(_AlignedMap(reserved, address, size, not writable)).data


def detach(memory: memoryview) -> None:
    """Lets go of the file that `attach` mapped. Views that are left show zeros."""
    address = np.asarray(memory).ctypes.data
    _map_at(address, len(memory), -1, 0, writable=True, flags=mmap.MAP_ANONYMOUS)


def _map_at(
    address: int, size: int, fd: int, offset: int, *, writable: bool, flags: int = 0
) -> None:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    _check(_libc.mmap(address, size, protection, flags | mmap.MAP_SHARED | _MAP_FIXED, fd, offset))
    _libc.madvise(address, size, mmap.MADV_DONTDUMP)  # or a crash would write the blocks to disk


def _check(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _AlignedMap:
    """Shows NumPy the aligned part of a reservation, and keeps the reservation alive."""

    def __init__(self, reserved: memoryview, address: int, size: int, read_only: bool) -> None:
        self._reserved = reserved
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, read_only),
        }
