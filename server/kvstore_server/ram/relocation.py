"""Moves the arena to a new file while the node serves, so that old maps show no later block.

1. The file is retired. No room is given out, and clients get copies in place of offsets.
2. The puts and loads that are under way end. Their bytes could miss a chunk that moved under them.
3. Room is given out again, and the chunks under it move first. The rest move in the background.
4. Clients are given the new file. The old one is closed once nobody is reading it.
"""

import asyncio
import logging

from kvstore_server.blocks.states import BlockStates
from kvstore_server.host import shortage
from kvstore_server.ram.allocator import Allocator
from kvstore_server.turns import in_turns
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

# A client or a drive may hang. Its put is then refused. If its load is damaged, the checksum makes
# that a miss.
_SETTLE_S = 5.0
_SHORTAGE_S = 0.05


class Relocator:
    def __init__(self, allocator: Allocator, states: BlockStates) -> None:
        self._allocator, self._arena, self._states = allocator, allocator.arena, states
        self._tasks = Tasks()

    def start(self) -> None:
        """No put that is given room after this call lands in the present file."""
        if not self._arena.file.retired:
            self._arena.file.retired = self._allocator.paused = True
            self._tasks.start(self._relocate())

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._allocator.paused = False

    async def _relocate(self) -> None:
        arena, room_changed, old = self._arena, self._states.room_changed, self._arena.file
        await room_changed.until(self._is_settled, timeout_s=_SETTLE_S)
        await self._begin_move()
        self._allocator.paused = False
        room_changed.notify()
        async for chunk in in_turns(range(len(old.vacated))):
            arena.move(chunk)
        arena.end_move()
        log.info("moved the arena away from the processes whose token was withdrawn")
        try:
            await room_changed.until(lambda: not old.is_being_read)
        finally:
            old.close()

    async def _begin_move(self) -> None:
        """Waits while the host has no descriptor or memory for the new file."""
        while True:
            try:
                return self._allocator.begin_move()
            except OSError as error:
                if error.errno not in shortage.BY_ERRNO:
                    raise
                shortage.warn(shortage.BY_ERRNO[error.errno])
            await asyncio.sleep(_SHORTAGE_S)

    def _is_settled(self) -> bool:
        # A page that is freed whole keeps its bytes for a drive that is copying them. One that is
        # shared with a view is zeroed in place, so then the flusher must have finished too.
        flushing = self._arena.file.is_being_read and self._states.queued_bytes
        return not (self._allocator.reservations or flushing)
