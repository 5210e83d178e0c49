"""Rebuilds the index from the drives' records. It reads no payload."""

import logging

import numpy as np

from kvstore.arrays import Array
from kvstore.index import Index
from kvstore.keys import fingerprints, first_of_each
from kvstore.numbers import Numbers
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.flash.drive import Drive
from kvstore_server.flash.format import RECORD
from kvstore_server.flash.stripe import Stripe
from kvstore_server.space import LARGE_BYTES, PAGE, Space, footprints

log = logging.getLogger(__name__)


def readable(records: Array, data_bytes: int) -> Array:
    """Whether each record describes an extent that this version could have written there."""
    offsets, sizes = records["offset"], records["size"]
    inside = (offsets >= 0) & (offsets <= data_bytes - footprints(sizes))
    aligned = (sizes < LARGE_BYTES) | (offsets % PAGE == 0)
    fine: Array = (sizes > 0) & (sizes <= MAX_BLOCK_BYTES) & inside & aligned
    return fine


def recover(stripe: Stripe, drive: Drive, deleted: Array | None) -> None:
    """Loads one drive, without the keys that were deleted while it was away (None: all).

    Each block's rank is left as the time when it was written.
    """
    index, files = stripe.index, drive.files
    files.open()
    drive.restore_wear()
    gone = None if deleted is None else fingerprints(deleted)
    dropped: list[Array] = [np.empty(0, np.intp)]
    for numbers, records, intact in files.read_records():
        keep = intact & readable(records, files.data_bytes) & (numbers < drive.most_records)
        keep &= False if gone is None else ~np.isin(fingerprints(records["key"]), gone)
        which = keep.nonzero()[0]
        # A key is on two drives if it was stored again while the first was away.
        which = which[index.find(records["key"][which]) == 0]
        which = which[first_of_each(records["key"][which])][: index.room]
        dropped.append(np.delete(numbers, which))
        _add(index, drive, numbers[which], records[which])

    slots = stripe.within(drive, 0, files.data_bytes)
    end = int(index.record[slots].max(initial=-1)) + 1
    least = min(drive.size // 1024, 64 << 20) // RECORD.itemsize
    # An index file that is mostly blank gives its room back to the data.
    limit = max(files.record_limit if end > files.record_limit // 2 else end, least)
    limit = min(limit, drive.most_records)
    drive.space = Space(drive.data_bytes(limit))

    slots = slots[index.flash[slots].argsort(kind="stable")]
    offsets, lengths = stripe.extents(drive, slots)
    ends = offsets + lengths
    fits = ends <= drive.space.size  # the drive may have been given a smaller size
    fits[1:] &= offsets[1:] >= np.maximum.accumulate(ends)[:-1]
    drive.space.occupy(offsets[fits], lengths[fits])
    dropped.append(index.record[slots[~fits]])
    index.flash[slots[~fits]] = -1
    index.remove(slots[~fits])

    blank = np.ones(end, bool)
    blank[index.record[slots[fits]]] = False
    drive.records = Numbers(end, limit)
    drive.records.give(blank.nonzero()[0][::-1])

    if len(erased := np.concatenate(dropped)):
        log.warning("drive %r: dropped %d blocks", str(files.folder), len(erased))
        for part in np.array_split(erased, len(erased) // 65_536 + 1):
            files.write_records(part, np.zeros(len(part), RECORD))
        files.sync_index()
    files.resize(drive.space.size, limit)


def _add(index: Index, drive: Drive, numbers: Array, records: Array) -> None:
    slots = index.add(records["key"], records["size"], records["checksum"], records["lineage"])
    index.flash[slots] = drive.base + records["offset"]
    index.record[slots] = numbers
    index.rank[slots] = records["written_ns"]
