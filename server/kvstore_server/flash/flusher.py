"""Writes blocks to flash after their put has been answered, by dealing them to the drives' writers.

The queue is dealt in *rounds* of a few megabytes for each drive, a block to each drive in turn. A
round normally waits until every writer has time for it, so that a prompt is spread evenly. But
while blocks pile up, it passes by a writer that lags, which so costs only its own share.
"""

import asyncio
import math

import numpy as np

from kvstore.arrays import Positions, Sizes
from kvstore.protocol import MAX_KEYS
from kvstore_server.flash.device.drive import STALLED_S
from kvstore_server.flash.loader import Loader
from kvstore_server.flash.reclaimer import Reclaimer
from kvstore_server.flash.stripe import Stripe
from kvstore_server.flash.write_queue import Batch, WriteQueue
from kvstore_server.flash.writer import Writer
from kvstore_server.index import Slots
from kvstore_server.ram import Allocator
from kvstore_server.space import LARGE_BYTES
from kvstore_server.waiting import Clock, Tasks

_GATHER_S = 0.05  # how long a few blocks wait for others, to make large writes
_PILE_BYTES = 2 << 20  # for each drive; with this much queued, blocks are piling up
# A drive's *turn* is its part of a round. The loop does about as much for a large write as for a
# small one, but no read can overtake a write that has begun. So only a fast drive gets more.
_LEAST_TURN_BYTES, _MOST_TURN_BYTES = 8 << 20, 32 << 20
_TURN_S = 0.008
_PACK_BYTES = 64 << 10  # small blocks go to one drive until they make this much
# So do large ones, up to this much, if that leaves some for every drive. A load then brings them
# into RAM side by side, from where they are sent as one piece.
_RUN_BYTES = 4 << 20
_SLOW_SHARE = 0.5  # of the fastest drive's rate


class Flusher:
    def __init__(
        self, stripe: Stripe, loader: Loader, allocator: Allocator, tasks: Tasks, clock: Clock
    ) -> None:
        self._states, self._index, drives = stripe.states, stripe.index, stripe.drives
        self._allocator, self._arena, self._tasks = allocator, allocator.arena, tasks
        self._probation = loader.probation
        self._queue = queue = WriteQueue(stripe.states)
        self._reclaimer = Reclaimer(stripe, loader, self._arena, tasks, queue.changed, clock)
        self._writers = [
            Writer(drive, stripe, queue, self._reclaimer, self._arena, tasks) for drive in drives
        ]
        for writer in self._writers:
            writer.peers = [peer for peer in self._writers if peer is not writer]
        self._pile_bytes = _PILE_BYTES * len(drives)
        # At most 1/64 of the drives, so that making room for a round evicts little at once. And an
        # eighth of RAM, so that one drive's backlog cannot take all the room that puts may fill.
        self._most_round_bytes = min(sum(d.size for d in drives) // 64, self._arena.size // 8)
        self._round_bytes = min(_LEAST_TURN_BYTES * len(drives), self._most_round_bytes)
        self._waiting_flushes = 0
        self._next_drive = 0

    def write(self, slots: Slots) -> None:
        """Queues those of these distinct, live blocks that are neither on flash nor queued."""
        states = self._states
        if len(slots := slots[~(states.on_flash(slots) | states.queued(slots))]):
            self._queue.add(slots)

    def rewrite(self, slots: Slots) -> None:
        """Queues blocks that are in RAM, and whose drive has failed."""
        self._queue.add(slots, rewrite=True)

    async def catch_up(self, timeout_s: float | None = None) -> bool:
        """Waits until all that is queued now has been written or skipped. False on a timeout."""
        queue, end = self._queue, self._queue.end
        self._waiting_flushes += 1
        queue.changed.notify()
        try:
            return bool(
                await queue.changed.until(lambda: queue.is_finished_to(end), timeout_s=timeout_s)
            )
        finally:
            self._waiting_flushes -= 1

    async def run(self) -> None:
        for writer in self._writers:
            self._tasks.start(writer.run())
        self._tasks.start(self._relieve_stalled_drives())
        queue = self._queue
        while True:
            await queue.changed.until(lambda: len(queue))
            await queue.changed.until(self._has_gathered, timeout_s=_GATHER_S)
            end = queue.end
            while not queue.is_taken_to(end):
                await self._write_round()
                await asyncio.sleep(0)

    async def _relieve_stalled_drives(self) -> None:
        """Nothing notifies anyone when a drive stalls, so look now and then while there is work."""
        while True:
            await self._queue.changed.until(lambda: self._states.queued_bytes)
            await asyncio.sleep(STALLED_S / 4)
            for writer in self._writers:
                if not writer.drive.responsive:
                    writer.pass_on_backlog()
            self._queue.changed.notify()

    def _has_gathered(self) -> bool:
        enough_bytes = max(self._round_bytes, min(self._pile_bytes, self._arena.size // 8))
        return bool(
            self._waiting_flushes
            or self._allocator.starved
            or self._queue.waiting_bytes >= enough_bytes
            or self._states.queued_bytes >= self._arena.size // 4  # puts will soon have to wait
            or len(self._queue) >= min(MAX_KEYS, self._index.max_blocks // 4)
        )

    @property
    def _piling_up(self) -> bool:
        return self._states.queued_bytes >= self._pile_bytes

    def _candidates(self, length: int) -> list[Writer]:
        """The writers whose drives could take a block this long, from the one whose turn it is."""
        in_turn = self._writers[self._next_drive :] + self._writers[: self._next_drive]
        return [writer for writer in in_turn if writer.drive.could_take(length)]

    def _round_may_begin(self, length: int) -> bool:
        if not (candidates := self._candidates(length)):
            return True
        working = [writer for writer in candidates if writer.drive.responsive]
        if not self._piling_up:
            return bool(working) and all(writer.has_time for writer in working)
        working = [writer for writer in working if not writer.slow] or working
        ready = [writer for writer in working if writer.has_time]
        return bool(ready) and (len(ready) == len(working) or any(w.running_dry for w in ready))

    async def _write_round(self) -> None:
        queue, length = self._queue, self._queue.next_length
        await queue.changed.until(lambda: self._round_may_begin(length))
        if not (candidates := self._candidates(length)):
            # This writer skips the blocks, or finds a drive for those that are smaller.
            writer = max(self._writers, key=lambda w: w.drive.responsive or bool(w.drive.fault))
            if batch := queue.take(self._round_bytes):
                writer.give(batch)
            return
        working = [writer for writer in candidates if writer.drive.responsive] or candidates
        ready = [writer for writer in working if writer.has_time]
        self._size_turns(working)
        if ready and (batch := queue.take(sum(writer.turn_bytes for writer in ready))):
            self._probation.note_stored(batch.bytes)
            self._make_room(batch, working, ready)
            self._deal(batch, ready)

    def _size_turns(self, working: list[Writer]) -> None:
        """While blocks pile up, a slow drive's turn is cut to its speed, and its room ignored.

        That leaves its room unused, so it is waited for after all if it is most of the stripe.
        """
        rates = {writer: writer.drive.bytes_per_s for writer in working}
        fastest, count = max(rates.values()), len(self._writers)
        turn_bytes = min(max(int(fastest * _TURN_S), _LEAST_TURN_BYTES), _MOST_TURN_BYTES)
        self._round_bytes = min(turn_bytes * count, self._most_round_bytes)
        known = [writer for writer in working if writer.drive.scheduler.queue.meter.is_settled]
        least_rate = _SLOW_SHARE * max(map(rates.__getitem__, known), default=0)
        slow = [writer for writer in known if rates[writer] < least_rate]
        if not self._piling_up or 2 * _size(slow) > _size(working):
            slow = []
        for writer in working:
            writer.slow = writer in slow
            pace = rates[writer] / fastest if writer.slow else 1
            writer.turn_bytes = math.ceil(self._round_bytes / count * pace)

    def _make_room(self, batch: Batch, working: list[Writer], ready: list[Writer]) -> None:
        """The room on a drive that is passed by counts only if there is much of it."""
        drives = [writer.drive for writer in working if not writer.slow]
        passed = [writer.drive for writer in working if not (writer.slow or writer in ready)]
        if passed and not self._reclaimer.are_worth_waiting_for(passed):
            drives = [drive for drive in drives if drive not in passed] or drives
        self._reclaimer.prepare(drives, batch.bytes, self._queue.waiting_bytes)

    def _deal(self, batch: Batch, ready: list[Writer]) -> None:
        """Gives each pack of blocks to the next drive that has room for it."""
        if len(ready) == 1:
            self._next_drive = ready[0].drive.number + 1
            ready[0].give(batch)
            return
        packs = _packs(batch.lengths, len(ready), min(_RUN_BYTES, *(w.turn_bytes for w in ready)))
        pack_bytes = -(-batch.bytes // (packs.item(-1) + 1))
        wanted = [-(-writer.turn_bytes // pack_bytes) for writer in ready]
        room = np.array([writer.drive.room_bytes for writer in ready])
        counts = np.minimum(wanted, room // pack_bytes)
        if counts.max() <= 0:
            counts[room.argmax()] = 1
        # Row by row, the drives that have that many packs to come.
        rotation = (np.arange(counts.max())[:, None] < counts).nonzero()[1]
        takers = rotation[packs % len(rotation)]
        for taker in np.bincount(takers).nonzero()[0].tolist():
            ready[taker].give(batch[takers == taker])
        self._next_drive = ready[takers.item(-1)].drive.number + 1


def _packs(lengths: Sizes, drives: int, run_bytes: int) -> Positions:
    """The number of each block's pack. Large blocks make runs while there is one for each drive."""
    most = max(min(run_bytes // int(lengths.max()), len(lengths) // drives), 1)
    run = 1 << most.bit_length() - 1  # a power of two, so that it divides a pack's weight
    weights = np.full(len(lengths), _PACK_BYTES // run)
    weights[len(lengths) - len(lengths) % (run * drives) :] = _PACK_BYTES
    packs: Positions = (
        np.where(lengths >= LARGE_BYTES, weights, lengths).cumsum() - 1
    ) // _PACK_BYTES
    return packs


def _size(writers: list[Writer]) -> int:
    return sum(writer.drive.size for writer in writers)
