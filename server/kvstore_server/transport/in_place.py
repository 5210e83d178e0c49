"""A put whose bytes the node reads straight from the client's memory. See `framing.EXTENT`.

Only the node writes to the arena, and only in the room that the put has reserved. It neither maps
nor keeps the client's files, so nothing that the client does to them can harm it.
"""

import fcntl
import os
import socket
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from kvstore import ProtocolError
from kvstore.arrays import Hashes, Sizes, total
from kvstore.moves import move_stage
from kvstore.views import Views
from kvstore.wire.framing import DONE, EXTENT


def receive(
    sock: socket.socket, views: Views, sizes: Sizes, on_progress: Callable[[], None]
) -> Hashes:
    """Fills the views, each of which holds whole blocks, and hashes those. Call it on a thread."""
    extents = _Extents(sock, total(sizes), on_progress)
    last_blocks = sizes.cumsum(dtype=np.int64).searchsorted(np.cumsum(list(map(len, views))))
    runs = pairwise([0, *(last_blocks + 1).tolist()])
    sock.sendall(DONE)
    try:
        hashes = [
            move_stage(extents.read_into, view, sizes[start:stop].tolist())
            for view, (start, stop) in zip(views, runs, strict=True)
        ]
    finally:
        extents.close()
    # A client that gave up may have written to its buffers since, and we may have copied that.
    if not (answer := sock.recv(1)):
        raise EOFError
    if answer != DONE:
        raise ProtocolError("a put in place must be confirmed")
    return np.concatenate(hashes)


class _Extents:
    """Reads a put's extents as one stream of bytes, and acknowledges each."""

    def __init__(self, sock: socket.socket, count: int, on_progress: Callable[[], None]) -> None:
        self._sock, self._on_progress = sock, on_progress
        self._undescribed = count
        self._fds: list[int] = []  # the present extent's file, if it has one
        self._offset = self._left = 0

    def read_into(self, views: Views) -> None:
        for view in views:
            while view:
                if not self._left:
                    self._begin_next()
                count = self._read(view[: self._left])
                view = view[count:]
                self._offset, self._left = self._offset + count, self._left - count
                if not self._left:
                    self._sock.sendall(DONE)
        self._on_progress()

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _begin_next(self) -> None:
        self.close()
        record, self._fds, flags, _ = socket.recv_fds(self._sock, EXTENT.size, 1)
        if not record:
            raise EOFError
        if len(self._fds) > 1 or flags & socket.MSG_CTRUNC:
            raise ProtocolError("an extent has several files, or the node has too many open")
        if len(record) < EXTENT.size:
            raise ProtocolError("an extent must be sent in one piece")
        self._offset, self._left = EXTENT.unpack(record)
        if not 0 < self._left <= self._undescribed:
            raise ProtocolError("an extent is empty, or longer than the rest of its put")
        self._undescribed -= self._left
        if not all(map(_is_in_memory, self._fds)):  # another could keep us waiting for ever
            raise ProtocolError("an extent must be in a file in memory, such as a memfd")

    def _read(self, view: memoryview) -> int:
        if not self._fds:
            if count := self._sock.recv_into(view, 0, socket.MSG_WAITALL):
                return count
            raise EOFError
        if self._offset >= 0 and (count := os.preadv(self._fds[0], [view], self._offset)):
            return count
        raise ProtocolError("an extent reaches past the end of its file")


def _is_in_memory(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_GET_SEALS)
    except OSError:
        return False
    return True
