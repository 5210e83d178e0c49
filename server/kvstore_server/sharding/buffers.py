"""The memory in which relayed blocks pass between the supervisor and the shards."""

import contextlib
import os
from collections import deque

from kvstore import memory
from kvstore_server.sharding.channel import Descriptor
from kvstore_server.waiting import Signal

_BUFFERS_BYTES = 64 << 20  # of one tenant's calls together. A larger one has to be the only one.


class Buffers:
    """Bounds the supervisor's memory."""

    def __init__(self) -> None:
        self._used_bytes, self._freed = 0, Signal()
        self._queue: deque[object] = deque()  # so that small calls cannot keep a large one out

    @property
    def starved(self) -> bool:
        return bool(self._queue)

    async def take(self, size: int, stack: contextlib.ExitStack) -> tuple[Descriptor, memoryview]:
        """It lasts until the stack closes."""
        self._queue.append(turn := object())
        try:
            await self._freed.until(lambda: self._queue[0] is turn and self._has_room(size))
        finally:
            self._queue.remove(turn)
            self._freed.notify()
        self._used_bytes += size
        stack.callback(self._give_back, size)
        stack.callback(os.close, fd := memory.create("kvstore-relay", max(size, 1)))
        # The traceback of a call that failed may keep its views until the next full collection.
        stack.callback(memory.detach, mapped := memory.attach(fd, writable=True))
        return Descriptor(fd), mapped

    def _has_room(self, size: int) -> bool:
        return not self._used_bytes or self._used_bytes + size <= _BUFFERS_BYTES

    def _give_back(self, size: int) -> None:
        self._used_bytes -= size
        self._freed.notify()
