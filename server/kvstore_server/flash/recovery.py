"""Rebuilds the index from the drives' records. It reads no payload, and needs little memory."""

import logging
import time
from itertools import pairwise

import numpy as np

from kvstore.arrays import Array, total
from kvstore.keys import fingerprints, first_of_each
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.records import RecordAllocator
from kvstore_server.flash.format import layout
from kvstore_server.flash.stripe import SECOND_NS, Stripe
from kvstore_server.index import NOWHERE
from kvstore_server.space import LARGE_BYTES, PAGE, Space, footprints

log = logging.getLogger(__name__)

_BLOCKS_A_PASS = 1 << 19
_SAMPLE_STEP = 256
_CLOCK_SLACK_S = 86_400


def readable(records: Array, data_bytes: int) -> Array:
    """Whether each record describes an extent that this version could have written there."""
    offsets, sizes = records["offset"], records["size"]
    inside = (offsets >= 0) & (offsets <= data_bytes - footprints(sizes))
    aligned = (sizes < LARGE_BYTES) | (offsets % PAGE == 0)
    fine: Array = (sizes > 0) & (sizes <= MAX_BLOCK_BYTES) & inside & aligned
    return fine


def _born(records: Array) -> Array:
    """No check covers the time. One that cannot be right must not keep a block from expiring."""
    seconds = records["born_ns"] // SECOND_NS
    return np.where((seconds > 0) & (seconds < time.time() + _CLOCK_SLACK_S), seconds, 0)


class Recovery:
    """Loads one drive. Each block's rank is left as the time when it was stored."""

    def __init__(self, stripe: Stripe, drive: Drive) -> None:
        self._stripe, self._index = stripe, stripe.index
        self._drive, self._files = drive, drive.files
        self._loaded = self._loaded_bytes = self._dropped = 0

    def run(self, deleted: Array | None) -> None:
        """`deleted` has the keys that were deleted while the drive was away. None means all."""
        drive, files = self._drive, self._files
        drive.wear.day, drive.wear.day_bytes = files.read_wear()
        if deleted is None:
            files.note_erasure(True)
        sample = self._load(deleted)
        limit = self._record_limit()
        drive.space = self._map(drive.data_bytes(limit), sample)
        drive.records = self._number(limit)
        files.sync(layout.INDEX)
        files.resize(drive.space.size, limit)
        drive.keep_spare()
        if self._dropped:
            log.warning("drive %r: dropped %d blocks", str(files.folder), self._dropped)

    def _load(self, deleted: Array | None) -> Array:
        """Returns a sample of the blocks' offsets."""
        index, data_bytes = self._index, self._files.data_bytes
        gone = None if deleted is None else fingerprints(deleted)
        sample = [np.empty(0, np.int64)]
        for numbers, records, intact in self._files.read_records(mend=True):
            keep = intact & readable(records, data_bytes)
            keep &= False if gone is None else ~np.isin(fingerprints(records["key"]), gone)
            which = keep.nonzero()[0]
            # A key is on two drives if it was stored again while the first was away.
            which = which[index.find(records["key"][which]) == 0]
            which = which[first_of_each(records["key"][which])][: index.room]
            self._erase(np.delete(numbers, which))
            kept = records.take(which)
            fields = kept["key"], kept["size"], kept["checksum"], kept["lineage"], kept["writer"]
            slots = index.add(*fields, _born(kept))
            index.flash[slots] = self._drive.base + kept["offset"]
            index.record[slots] = numbers[which]
            self._stripe.seals[slots] = kept["seal"]
            index.rank[slots] = kept["born_ns"]
            self._loaded += len(kept)
            self._loaded_bytes += total(kept["size"])
            sample.append(kept["offset"][::_SAMPLE_STEP].copy())
        return np.concatenate(sample)

    def _record_limit(self) -> int:
        """As before, unless the drive has shrunk or the index file is mostly blank."""
        drive, count = self._drive, self._loaded
        fitting = drive.size // (self._loaded_bytes // max(count, 1) + drive.record_bytes)
        limit = min(self._files.record_limit, fitting, drive.max_records)
        return max(2 * count if count < limit // 4 else limit, drive.min_records)

    def _number(self, limit: int) -> RecordAllocator:
        """Moves records from beyond the limit to blanks. A crash meanwhile leaves duplicates."""
        index, drive = self._index, self._drive
        blank = np.ones(limit, bool)
        for slots in self._stripe.each_on(drive):
            numbers = index.record[slots]
            blank[numbers[numbers < limit]] = False
        free = RecordAllocator(blank)
        for slots in self._stripe.each_on(drive):
            moving, homeless = np.split(slots[index.record[slots] >= limit], [free.free])
            drive.space.give(*self._stripe.extents(drive, homeless))
            self._drop(homeless)
            index.record[moving] = free.take(len(moving))
            born_ns = index.rank[moving].clip(0, 2.0**62).astype(np.int64)
            records = self._stripe.records(drive, moving, born_ns)
            self._files.write_records(index.record[moving], records)
        return free

    def _map(self, size: int, sample: Array) -> Space:
        """Finds the holes. It drops blocks that overlap, or lie beyond a drive that has shrunk."""
        index, drive = self._index, self._drive
        step = _BLOCKS_A_PASS // _SAMPLE_STEP
        holes, reached = [], 0
        for start, end in pairwise([0, *np.sort(sample)[step::step], self._files.data_bytes]):
            slots = self._stripe.starting(drive, start, end)
            slots = slots[index.flash[slots].argsort(kind="stable")]
            offsets, lengths = self._stripe.extents(drive, slots)
            ends = offsets + lengths
            fits = (ends <= size) & (
                offsets >= np.maximum.accumulate(np.append(reached, ends))[:-1]
            )
            self._drop(slots[~fits])
            gaps = np.array((np.append(reached, ends[fits]), np.append(offsets[fits], 0)))
            holes.append(gaps[:, gaps[1] > gaps[0]])
            reached = int(gaps[0, -1])
        space = Space(size)
        space.set_holes(np.hstack((*holes, [[reached], [size]])))
        return space

    def _drop(self, slots: Array) -> None:
        self._erase(self._index.record[slots])
        self._index.flash[slots] = NOWHERE
        self._index.remove(slots)

    def _erase(self, numbers: Array) -> None:
        self._dropped += len(numbers)
        self._files.erase_records(numbers)
