"""The changes to a drive that gather between two commits, and the order of their syncs."""

from dataclasses import dataclass, field

import numpy as np

from kvstore.arrays import Offsets, Sizes, batches
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.layout import Records
from kvstore_server.index import RecordNumbers
from kvstore_server.space import PAGE

_WRITE_RECORDS = 1 << 15  # that are joined and encoded at once, which holds the GIL


@dataclass
class Changes:
    """What the next commit will make durable, and what it will then set free."""

    records: list[tuple[RecordNumbers, Records]] = field(default_factory=list)
    record_count: int = 0
    erased: list[RecordNumbers] = field(default_factory=list)
    # Records that have been copied to other numbers. They are erased once the copies are synced.
    superseded: list[RecordNumbers] = field(default_factory=list)
    extents: list[tuple[Offsets, Sizes]] = field(default_factory=list)
    erased_bytes: int = 0  # the wear of erasing those records, which `save` works out

    def freed(self) -> Offsets:
        """Two rows: the offsets and the lengths of `extents`."""
        return np.array([np.concatenate(row) for row in zip(*self.extents, strict=True)])

    def save(self, files: Files, wear: tuple[int, int]) -> int:
        """Runs in a thread. Returns the bytes written."""
        written = 0
        if self.records:
            all_numbers, data_synced = [numbers for numbers, _ in self.records], False
            for run in batches(np.array(list(map(len, all_numbers))), _WRITE_RECORDS):
                # NumPy is slow to join arrays that have fields.
                raw = bytearray().join(records.data for _, records in self.records[run])
                records = np.frombuffer(raw, files.coding.record)
                if not data_synced and (data_synced := bool(records["size"].any())):
                    files.sync(layout.DATA)
                files.write_records(np.concatenate(all_numbers[run]), records)
            files.write_wear(*wear)
            files.sync(layout.INDEX)
            written = _index_bytes(all_numbers, files.coding.record_bytes)
        if self.erased:
            self.erased_bytes = _index_bytes(self.erased, files.coding.record_bytes)
        if self.superseded:
            for numbers in self.superseded:
                files.erase_records(numbers)
            files.sync(layout.INDEX)
        files.check_present()
        return written


def _index_bytes(numbers: list[RecordNumbers], record_bytes: int) -> int:
    """What writing these records costs: the pages that they lie in, and the header."""
    starts = layout.record_position(np.concatenate(numbers, dtype=np.int64), record_bytes)
    pages = np.sort(np.concatenate((starts, starts + record_bytes - 1)) // PAGE)
    return (int(np.count_nonzero(np.diff(pages))) + 2) * PAGE
