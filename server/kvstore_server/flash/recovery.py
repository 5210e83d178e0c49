"""Rebuilds the index from the drives' records. It reads no payload, and needs little memory."""

import logging
from itertools import pairwise

import numpy as np

from kvstore.arrays import Births, Mask, Offsets, total
from kvstore.keys import Keys, fingerprints, first_of_each
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import eviction
from kvstore_server.blocks.selection import Selection
from kvstore_server.flash.device.drive import Drive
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
    """Loads one drive, and drops what does not fit if a limit has been lowered."""

    def __init__(self, stripe: Stripe, drive: Drive, ram_bytes: int, wall_time: float) -> None:
        self._limits = Limits(drive.size, stripe.index.max_blocks, ram_bytes)
        self._stripe, self._states, self._index = stripe, stripe.states, stripe.index
        self._drive, self._files, self._wall_time = drive, drive.files, wall_time
        self._loaded = self._loaded_bytes = self._dropped = 0

    def run(self, missed: Missed) -> None:
        """`missed` has the deletes and clears from while the drive was away."""
        drive, files = self._drive, self._files
        drive.wear.day, drive.wear.day_bytes = files.read_wear()
        if missed.clears:
            files.note_erasure(True)
        sample = self._load(missed)
        limit = record_limit(drive, self._loaded, self._loaded_bytes)
        drive.space = self._find_holes(drive.data_bytes(limit), sample)
        drive.records = self._fit_records(limit)
        files.sync(layout.INDEX)
        files.resize(drive.space.size, limit)
        files.note_limits(self._limits)
        drive.keep_spare()
        if self._dropped:
            log.warning("drive %r: dropped %d blocks", str(files.folder), self._dropped)

    def _load(self, missed: Missed) -> Offsets:
        """Adds the drive's blocks to the index. Returns a sample of their offsets."""
        index, data_bytes = self._index, self._files.data_bytes
        clears = [Selection.of(pb.ClearRequest.FromString(raw)) for raw in missed.clears]
        sample = [np.empty(0, np.int64)]
        for numbers, records, intact in self._files.read_records(mend=True):
            keep = intact & readable(records, data_bytes) & (records["size"] <= self._limits.ram)
            keep &= ~np.isin(fingerprints(records["key"]), missed.prints)
            for selection in clears:
                keep &= ~selection.covers(records["lineage"], records["writer"])
            which = keep.nonzero()[0]
            # A key is on two drives if it was stored again while the first was away.
            which = which[index.find(records["key"][which]) == 0]
            which = which[first_of_each(records["key"][which])][: index.room]
            self._erase(np.delete(numbers, which))
            kept = records.take(which)
            keys, born = Keys(kept["key"], kept["lineage"]), self._births(kept)
            slots = self._states.add(keys, kept["size"], kept["checksum"], kept["writer"], born)
            self._stripe.recovered(self._drive, slots, kept, numbers[which])
            eviction.rank_by_write_time(index, slots, kept["born_ns"])
            self._loaded += len(kept)
            self._loaded_bytes += total(kept["size"])
            sample.append(kept["offset"][::_SAMPLE_STEP].copy())
        return np.concatenate(sample)

    def _births(self, records: Records) -> Births:
        # A record's check does not cover its time, and damage that put it far in the future would
        # keep the block from ever expiring. So an impossible time counts as the oldest.
        seconds = records["born_ns"] // SECOND_NS
        return np.where((seconds > 0) & (seconds < self._wall_time + _CLOCK_SLACK_S), seconds, 0)

    def _find_holes(self, size: int, sample: Offsets) -> Space:
        """Also drops blocks that overlap another, or lie beyond the end of a drive that shrank."""
        drive, step = self._drive, _BLOCKS_A_PASS // _SAMPLE_STEP
        holes, reached = [], 0
        for start, end in pairwise([0, *np.sort(sample)[step::step], self._files.data_bytes]):
            slots = self._stripe.starting_in(drive, start, end)
            slots = slots[self._index.flash[slots].argsort(kind="stable")]
            offsets, lengths = self._stripe.extents(drive, slots)
            ends = offsets + lengths
            earlier_ends = np.maximum.accumulate(np.append(reached, ends))[:-1]
            fits = (ends <= size) & (offsets >= earlier_ends)
            self._drop(slots[~fits])
            gaps = np.array((np.append(reached, ends[fits]), np.append(offsets[fits], 0)))
            holes.append(gaps[:, gaps[1] > gaps[0]])
            reached = int(gaps[0, -1])
        space = Space(size)
        space.set_holes(np.hstack((*holes, [[reached], [size]])))
        return space

    def _fit_records(self, limit: int) -> RecordAllocator:
        """Copies the records that lie beyond the limit to unused ones, or else drops their blocks.

        A crash meanwhile leaves a block with two records, and the next start erases one.
        """
        index, stripe, drive = self._index, self._stripe, self._drive
        unused = np.ones(limit, bool)
        for slots in stripe.each_on(drive):
            numbers = index.record[slots]
            unused[numbers[numbers < limit]] = False
        allocator = RecordAllocator(unused)
        for slots in stripe.each_on(drive):
            moving, left_over = np.split(slots[index.record[slots] >= limit], [allocator.free])
            drive.space.give(*stripe.extents(drive, left_over))
            self._drop(left_over)
            stripe.renumbered(moving, allocator.take(len(moving)))
            offsets, _ = stripe.extents(drive, moving)
            born_ns = index.rank[moving].clip(0, 2.0**62).astype(np.int64)  # as `_load` left it
            records = stripe.records(moving, offsets, born_ns)
            self._files.write_records(index.record[moving], records)
        return allocator

    def _drop(self, slots: Slots) -> None:
        self._erase(self._index.record[slots])
        self._states.lose_flash(slots)

    def _erase(self, numbers: RecordNumbers) -> None:
        self._dropped += len(numbers)
        self._files.erase_records(numbers)
