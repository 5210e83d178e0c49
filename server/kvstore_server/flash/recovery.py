"""Takes a drive's blocks into the index, at a start or when a failed drive works again.

It reads no payload, and has two steps, so that the node can serve meanwhile:

1. `prepare`, in a thread, reads the records, erases those that must go and finds the free space.
2. The rest are read again and added to the index, a batch at a time, on the loop.
"""

import errno
import logging
import os
from collections.abc import AsyncIterator
from functools import partial
from itertools import pairwise

import numpy as np

from kvstore.arrays import Births, Mask, Offsets, Sizes, among, total
from kvstore.keys import Keys, fingerprints, first_of_each
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.blocks.selection import Selection
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import RECORDS_PER_READ
from kvstore_server.flash.device.records import RecordAllocator
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.layout import Limits, Records
from kvstore_server.flash.format.roster import Missed
from kvstore_server.flash.stripe import SECOND_NS, Stripe
from kvstore_server.index import RecordNumbers, Slots
from kvstore_server.space import LARGE_BYTES, PAGE, Space, footprints

log = logging.getLogger(__name__)

_BLOCKS_A_PASS = 1 << 19  # that are sorted at a time, to find the holes between them
_SAMPLE_STEP = 256  # one offset in this many is kept, to cut the drive into such passes
_CLOCK_SLACK_S = 86_400


def readable(records: Records, data_bytes: int) -> Mask:
    """Whether each record describes an extent that a node could have written in the data file."""
    offsets, sizes = records["offset"], records["size"]
    inside = (offsets >= 0) & (offsets <= data_bytes - footprints(sizes))
    aligned = (sizes < LARGE_BYTES) | (offsets % PAGE == 0)
    fine: Mask = (sizes > 0) & (sizes <= MAX_BLOCK_BYTES) & inside & aligned
    return fine


def record_limit(drive: Drive, blocks: int, block_bytes: int) -> int:
    """As many records as before, unless the drive has shrunk or most of them are unused."""
    fitting = drive.size // (block_bytes // max(blocks, 1) + drive.record_bytes)
    limit = min(drive.files.record_limit, fitting, drive.max_records)
    return max(2 * blocks if blocks < limit // 4 else limit, drive.min_records)


class Recovery:
    """Of one drive. It drops what does not fit, if a limit has been lowered."""

    def __init__(self, stripe: Stripe, drive: Drive, limits: Limits, wall_time: float) -> None:
        self._limits = limits
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._drive, self._files, self._wall_time = drive, drive.files, wall_time
        self._dropped = 0

    def prepare(self, missed: Missed) -> None:
        """Runs in a thread, while nothing else uses the drive. It leaves the index alone.

        `missed` has the deletes and clears from while the drive was away.
        """
        drive, files = self._drive, self._files
        drive.wear.resume(*files.read_wear())
        if missed.clears:
            files.note_erasure(True)
        offsets, sizes = self._read_extents(missed)
        limit = record_limit(drive, int(np.count_nonzero(sizes)), total(sizes))
        space = self._find_holes(offsets, sizes, drive.data_bytes(limit))
        records = self._fit_records(sizes, space, limit)
        files.sync(layout.INDEX)
        drive.count_upkeep(files.resize(space.size, limit))
        files.note_limits(self._limits)
        drive.start_with(space, records)

    async def batches(self) -> AsyncIterator[tuple[RecordNumbers, Records]]:
        """The records that `prepare` has left, each of which must go to `add`.

        It ends early if the drive fails. No new block may be written to the drive meanwhile.
        """
        drive, files = self._drive, self._files
        for first in range(0, drive.records.limit, RECORDS_PER_READ):
            batch = await drive.run_or_fail(partial(files.read_records_from, first))
            if drive.fault:
                return
            numbers, records, intact = batch
            if not intact.all():  # their space would be neither used nor ever wiped
                drive.fail("its index file cannot be read back")
            elif len(numbers):
                yield numbers, records
            if drive.commit_is_due:
                await drive.commit()
        if self._dropped:
            await drive.commit()
            log.warning("drive %r: dropped %d blocks", str(files.folder), self._dropped)

    def add(self, numbers: RecordNumbers, records: Records, missed: Missed) -> tuple[Slots, Births]:
        """Adds blocks to the index, or else drops them. Returns their slots, and births in ns."""
        index, drive = self._index, self._drive
        which = _spared(records, missed).nonzero()[0]
        # A key is in the index already if it was stored again while this drive was away.
        which = which[index.find(records["key"][which]) == 0]
        which = which[first_of_each(records["key"][which])][: index.room]
        if len(which) < len(records):
            dropped = np.delete(np.arange(len(records)), which)
            drive.erase(numbers[dropped])
            drive.free(records["offset"][dropped], footprints(records["size"][dropped]))
            self._dropped += len(dropped)
        kept = records.take(which)
        keys, born = Keys(kept["key"], kept["lineage"]), self._births(kept)
        origin = kept["writer"], born, kept["lineage"]["cache"]
        slots = self._states.add(keys, kept["size"], kept["checksum"], *origin)
        self._stripe.recovered(drive, slots, kept, numbers[which])
        return slots, kept["born_ns"]

    def _births(self, records: Records) -> Births:
        # A record's check does not cover its time, and damage that put it far in the future would
        # keep the block from ever expiring. So an impossible time counts as the oldest.
        seconds = records["born_ns"] // SECOND_NS
        return np.where((seconds > 0) & (seconds < self._wall_time + _CLOCK_SLACK_S), seconds, 0)

    def _read_extents(self, missed: Missed) -> tuple[Offsets, Sizes]:
        """By record number. The size is 0 where a record is unused, or has been erased here."""
        files, data_bytes = self._files, self._files.data_bytes
        offsets = np.zeros(files.record_limit, np.int64)
        sizes = np.zeros(len(offsets), np.int32)
        for numbers, records, intact in files.read_records(mend=True):
            keep = intact & readable(records, data_bytes) & (records["size"] <= self._limits.ram)
            keep &= _spared(records, missed)
            offsets[numbers], sizes[numbers] = records["offset"], records["size"]
            self._erase(numbers[~keep], sizes)
        files.cut_index(len(sizes))
        return offsets, sizes

    def _find_holes(self, offsets: Offsets, sizes: Sizes, size: int) -> Space:
        """Also drops blocks that overlap another, or lie beyond the end of a drive that shrank."""
        sample = np.sort(offsets[::_SAMPLE_STEP][sizes[::_SAMPLE_STEP] > 0])
        step, holes, reached = _BLOCKS_A_PASS // _SAMPLE_STEP, [], 0
        for low, high in pairwise([0, *sample[step::step], self._files.data_bytes]):
            numbers = ((offsets >= low) & (offsets < high) & (sizes > 0)).nonzero()[0]
            numbers = numbers[offsets[numbers].argsort(kind="stable")]
            starts = offsets[numbers]
            ends = starts + footprints(sizes[numbers])
            earlier_ends = np.maximum.accumulate(np.append(reached, ends))[:-1]
            fits = (ends <= size) & (starts >= earlier_ends)
            self._erase(numbers[~fits], sizes)
            gaps = np.array((np.append(reached, ends[fits]), np.append(starts[fits], 0)))
            holes.append(gaps[:, gaps[1] > gaps[0]])
            reached = int(gaps[0, -1])
        space = Space(size)
        space.set_holes(np.hstack((*holes, [[reached], [size]])))
        return space

    def _fit_records(self, sizes: Sizes, space: Space, limit: int) -> RecordAllocator:
        """Copies the records that lie beyond the limit to unused ones, or else drops their blocks.

        A crash meanwhile leaves a block with two records, and the next start erases one.
        """
        unused = np.ones(limit, bool)
        unused[: len(sizes)] = sizes[:limit] == 0
        allocator = RecordAllocator(unused)
        for numbers, records, intact in self._files.read_records() if sizes[limit:].any() else ():
            beyond = ((numbers >= limit) & (sizes[numbers] > 0)).nonzero()[0]
            if not intact[beyond].all():
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            moving, left_over = np.split(beyond, [allocator.free])
            space.give(records["offset"][left_over], footprints(records["size"][left_over]))
            self._erase(numbers[left_over], sizes)
            self._files.write_records(allocator.take(len(moving)), records.take(moving))
        return allocator

    def _erase(self, numbers: RecordNumbers, sizes: Sizes) -> None:
        self._dropped += len(numbers)
        self._files.erase_records(numbers)
        sizes[numbers] = 0


def _spared(records: Records, missed: Missed) -> Mask:
    """Which of these blocks none of the deletes and clears is for."""
    spared = ~among(fingerprints(records["key"]), missed.prints)
    for raw in missed.clears:
        selection = Selection.of(pb.ClearRequest.FromString(raw))
        spared &= ~selection.covers(records["lineage"], records["writer"])
    return spared
