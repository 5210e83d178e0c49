"""Writes the blocks that the flusher has dealt to one drive, and makes room for them there.

It waits only for its own drive, so whatever holds that up costs no other any time. Its *backlog*
has the batches that have no place yet. One goes to another drive's writer instead if that spares
an eviction, if this drive cannot take it, or if this drive stalls.
"""

from collections import deque
from functools import partial

from kvstore.arrays import Offsets, batches
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.transfers import in_writing_order
from kvstore_server.flash.reclaimer import Reclaimer, is_full
from kvstore_server.flash.stripe import Stripe
from kvstore_server.flash.write_queue import Batch, WriteQueue
from kvstore_server.index import RecordNumbers
from kvstore_server.ram import Arena
from kvstore_server.space import LARGE_BYTES
from kvstore_server.turns import pace
from kvstore_server.waiting import Signal, Tasks

_DEPTH = 4  # with this many batches in its backlog or being written, it has no time for more
_RUNNING_DRY = 2  # with fewer, the drive will soon be idle
_HAND_OVER_S = 0.05
_MAX_ATTEMPTS = 64  # to make room for a block, before it is refused


class Writer:
    def __init__(
        self,
        drive: Drive,
        stripe: Stripe,
        queue: WriteQueue,
        reclaimer: Reclaimer,
        arena: Arena,
        tasks: Tasks,
    ) -> None:
        self.drive = drive
        self.peers: list[Writer] = []  # those of the other drives
        # The flusher sets these for each round.
        self.slow = False
        self.turn_bytes = drive.size  # what the drive is dealt in one
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._queue, self._reclaimer, self._arena, self._tasks = queue, reclaimer, arena, tasks
        self._backlog: deque[Batch] = deque()
        self._given = Signal()
        self._writing_bytes = 0
        self._attempts = 0  # to make room, since a block last left the backlog

    @property
    def has_time(self) -> bool:
        if self.slow and self.drive.backlog_bytes + self._writing_bytes >= _DEPTH * self.turn_bytes:
            return False  # even one block may be too much, if it is large
        return self._batch_count < _DEPTH

    @property
    def running_dry(self) -> bool:
        return self._batch_count < _RUNNING_DRY

    def give(self, batch: Batch) -> None:
        """Cuts it into batches that one write can take, unless it is one already."""
        most_bytes = 2 * self.turn_bytes
        if len(batch) == 1 or (batch.bytes <= most_bytes and batch.lengths.min() >= LARGE_BYTES):
            self._backlog.append(batch)
        else:
            for which in in_writing_order(batch.lengths):
                parts = batches(batch.lengths[which], most_bytes)
                self._backlog.extend(batch[which[part]] for part in parts)
        self.drive.backlog_bytes += batch.bytes
        self._given.notify()

    def pass_on_backlog(self) -> None:
        """For a drive that has stalled. What no working drive could take stays here."""
        while (
            self._backlog and (peer := self._stand_in(self._backlog[0])) and peer.drive.responsive
        ):
            peer.give(self._pop())

    async def run(self) -> None:
        while True:
            await self._given.until(lambda: self._backlog)
            await self._queue.changed.until(self._may_go_on)
            if self._backlog:
                await self._step(self._backlog[0])

    @property
    def _batch_count(self) -> int:
        return len(self._backlog) + self.drive.writes

    @property
    def _can_help(self) -> bool:
        """It allows one batch more than `has_time`, or the flusher would take every free place."""
        return self.has_time if self.slow else self._batch_count <= _DEPTH

    def _may_go_on(self) -> bool:
        drive = self.drive
        return (
            not self._backlog or bool(drive.fault) or (drive.responsive and drive.writes < _DEPTH)
        )

    async def _step(self, batch: Batch) -> None:
        """Brings the first batch nearer to being written. At each `await` it may be passed on."""
        drive = self.drive
        if not drive.could_take(batch.lengths.item(0)):
            self._refuse()
            return
        await self._reclaimer.fit_index(drive, len(batch))
        await pace()  # a search for holes may take milliseconds, on each drive
        if not (self._is_first(batch) and drive.responsive) or self._start_on(self):
            return
        if not self._attempts:
            self._attempts = 1
            await drive.commit_for_room()
        elif not await self._start_on_a_peer(batch):
            await self._find_room(batch)

    async def _find_room(self, batch: Batch) -> None:
        if peer := self._roomier(batch):
            await self._hand_over(batch, peer)
            return
        attempt, self._attempts = self._attempts, self._attempts + 1
        making = partial(self._reclaimer.make_room, self.drive, batch.lengths.item(0), attempt)
        if (attempt >= _MAX_ATTEMPTS or not await making()) and self._is_first(batch):
            self._refuse()

    def _is_first(self, batch: Batch) -> bool:
        return bool(self._backlog) and self._backlog[0] is batch

    def _pop(self, rest: Batch | None = None) -> Batch:
        """Takes out the first batch. The `rest` of it takes its place."""
        batch, self._attempts = self._backlog.popleft(), 0
        self.drive.backlog_bytes -= batch.bytes
        if rest:
            self._backlog.appendleft(rest)
            self.drive.backlog_bytes += rest.bytes
        return batch

    async def _start_on_a_peer(self, batch: Batch) -> bool:
        """Also True if the batch has been passed on meanwhile."""
        # One with a backlog is short of room itself.
        peers = [peer for peer in self.peers if peer._can_help and not peer._backlog]
        for peer in sorted(peers, key=lambda peer: -peer.drive.space.free):
            await pace()
            if not self._is_first(batch) or self._start_on(peer):
                return True
        return False

    def _start_on(self, writer: "Writer") -> bool:
        """Whether a writer could begin on the first batch. It takes as much as its holes do."""
        batch, drive = self._backlog[0], writer.drive
        if not (drive.writable and drive.could_take(batch.lengths.item(0))):
            return False
        if not (count := len(offsets := drive.allocate(batch.lengths[: drive.records.free]))):
            return False
        batch, rest = (batch, None) if count == len(batch) else (batch[:count], batch[count:])
        self._pop(rest)
        drive.writes += 1
        writer._writing_bytes += batch.bytes
        self._tasks.start(writer._write(batch, offsets, drive.records.take(count)))
        return True

    async def _write(self, batch: Batch, offsets: Offsets, numbers: RecordNumbers) -> None:
        drive, index, slots = self.drive, self._index, batch.slots
        with self._states.hold(slots):  # a block that is only queued may be moved within RAM
            ram, sizes = index.ram.take(slots), index.size.take(slots)
            seals = await drive.write(self._arena.memory, ram, offsets, sizes)
        if seals is None:
            drive.records.give(numbers)
            self._queue.retry(batch)
        else:
            self._stripe.written(drive, slots, offsets, seals, numbers)
            self._queue.finish(batch)
        if drive.commit_is_due:
            await drive.commit()
        drive.writes -= 1
        self._writing_bytes -= batch.bytes
        self._queue.changed.notify()

    def _roomier(self, batch: Batch) -> "Writer | None":
        """A peer that has room for blocks for which this drive would have to evict."""
        drive, length = self.drive, batch.lengths.item(0)
        peers = [peer for peer in self._takers(batch) if peer.drive.responsive and not peer.slow]
        if not (peer := max(peers, key=lambda peer: peer.drive.room_bytes, default=None)):
            return None
        if not (peer.drive.records.free and peer.drive.room_bytes >= length):
            return None
        if not drive.records.free:
            return peer
        free = drive.space.free + drive.freeing_bytes
        if peer.drive.room_bytes < free + length or not is_full(drive, length):
            return None
        can_at_once = free < length and peer._can_help
        worth_waiting = self._reclaimer.are_worth_waiting_for([each.drive for each in peers])
        return peer if can_at_once or worth_waiting else None

    async def _hand_over(self, batch: Batch, peer: "Writer") -> None:
        # Not for long: if the room shifts, the peer may come to wait for this writer in turn.
        await self._queue.changed.until(lambda: peer._can_help, timeout_s=_HAND_OVER_S)
        if self._is_first(batch) and peer._can_help:
            peer.give(self._pop())
            self._queue.changed.notify()

    def _refuse(self) -> None:
        """Passes on the first block, and the others that are no easier. Or else skips them."""
        batch = self._backlog[0]
        any_may_fit = self.drive.could_take(int(batch.lengths.min()))
        hard = batch.lengths >= (batch.lengths.item(0) if any_may_fit else 0)
        self._pop(rest=batch[~hard])
        batch = batch[hard]
        batch.refused_by |= {self.drive.number}
        if peer := self._stand_in(batch):
            peer.give(batch)
            self._queue.changed.notify()
        else:
            self._queue.skip(batch)

    def _stand_in(self, batch: Batch) -> "Writer | None":
        return max(
            self._takers(batch),
            key=lambda peer: (peer.drive.responsive, not peer.slow, peer.drive.room_bytes),
            default=None,
        )

    def _takers(self, batch: Batch) -> list["Writer"]:
        """The peers that could take some of these blocks, once room has been made."""
        least = int(batch.lengths.min())
        peers = (peer for peer in self.peers if peer.drive.number not in batch.refused_by)
        return [peer for peer in peers if peer.drive.could_take(least)]
