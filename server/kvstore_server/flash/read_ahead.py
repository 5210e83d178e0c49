"""Bounds the RAM that gets tie up with blocks that have been loaded, and are not yet sent.

Drives are often quicker than clients. Unchecked, many gets at once would each load a whole window,
and those would push everything else out of RAM. So together they have a budget. Once it is spent, a
get's next load waits until the get is below an equal share of it. A stalled client therefore holds
up nobody else.
"""

import asyncio
from collections.abc import Callable, Container

from kvstore_server.flash.probation import SHARE_OF_RAM


def window_bytes(arena_bytes: int) -> int:
    """The most that one get holds at a time."""
    return min(arena_bytes // 2, 512 << 20)


class ReadAhead:
    """What all of a Store's gets share."""

    def __init__(self, arena_bytes: int, resume: Callable[[], None]) -> None:
        """`resume` is called when a load that was held back may be able to begin."""
        self.budget_bytes = max(int(arena_bytes * SHARE_OF_RAM), window_bytes(arena_bytes))
        self.bytes = self.readers = 0
        self.held_back: set[Reader] = set()  # those that were refused a load since they last sent
        self.resume = resume

    def paused_readers(self) -> set["Reader"]:
        """Those whose further loads wait for their clients, and not for a drive."""
        return {reader for reader in self.held_back if not reader.is_loading}


class Reader:
    """One get's part of the budget."""

    def __init__(self, shared: ReadAhead) -> None:
        self._shared = shared
        shared.readers += 1
        self._loads: dict[asyncio.Task[None], int] = {}  # the bytes of each, until they are sent
        self._bytes = 0
        self._has_left = False

    @property
    def is_loading(self) -> bool:
        return not all(load.done() for load in self._loads)

    def may_begin(self, load_bytes: int) -> bool:
        shared = self._shared
        allowed = (
            not self._bytes
            or shared.bytes + load_bytes <= shared.budget_bytes
            or (self._bytes + load_bytes) * shared.readers <= shared.budget_bytes
        )
        if not allowed:
            shared.held_back.add(self)
        return allowed

    def began(self, load: asyncio.Task[None], load_bytes: int) -> None:
        if not self._has_left:
            self._loads[load] = load_bytes
            self._bytes += load_bytes
            self._shared.bytes += load_bytes

    def has_sent_all_but(self, loads: Container[asyncio.Task[None]]) -> None:
        if sent := sum(self._loads.pop(load) for load in list(self._loads) if load not in loads):
            self._bytes -= sent
            self._shared.bytes -= sent
            if self in self._shared.held_back:
                self._shared.held_back.remove(self)
                self._shared.resume()

    def leave(self) -> None:
        """Its get has ended. Any loads that it leaves behind tie nothing up."""
        self._has_left = True
        self._shared.readers -= 1
        self.has_sent_all_but(())
