"""`kvstore-server --check`: reads every block of a stopped drive, and changes nothing."""

import contextlib
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvstore import checksums
from kvstore.arrays import Mask, batches, starts_of
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.flash.device import payloads
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.layout import Records
from kvstore_server.flash.recovery import readable
from kvstore_server.space import LARGE_BYTES, footprints

_BATCH_BYTES = 32 << 20


@dataclass
class CheckReport:
    good_blocks: int = 0
    good_bytes: int = 0
    bad_blocks: int = 0


def check(folder: Path, key: bytes | None = None) -> CheckReport:
    with contextlib.closing(Files(folder)) as files:
        files.use_key(key)
        try:
            if not folder.is_dir():
                raise files.refusal("there is no such folder; name one that a node has used")
            files.claim()
            if not files.id:
                raise files.refusal("it has no kvstore label; name a folder that a node has used")
            files.open(writable=False)
            return _check(files)
        except OSError as error:
            raise files.explain(error) from None


def _check(files: Files) -> CheckReport:
    report = CheckReport()
    buffer = memoryview(mmap.mmap(-1, MAX_BLOCK_BYTES))
    for _, records, intact in files.read_records():
        usable = records[intact & readable(records, files.data_bytes)]
        report.bad_blocks += len(records) - len(usable)
        usable = usable[usable["offset"].argsort()]
        large = usable["size"] >= LARGE_BYTES
        for alike in usable[large], usable[~large]:  # one read takes blocks of only one kind
            for part in batches(footprints(alike["size"]), _BATCH_BYTES):
                good = _verify(files, buffer, alike[part])
                report.good_blocks += int(good.sum())
                report.good_bytes += int(alike["size"][part][good].sum())
                report.bad_blocks += int((~good).sum())
    return report


def _verify(files: Files, buffer: memoryview, records: Records) -> Mask:
    sizes = records["size"]
    places = starts_of(footprints(sizes))
    was_read = payloads.read(files, buffer, places, records["offset"], sizes, records["seal"]).good
    hashes = checksums.hash_each(
        buffer[a:b] for a, b in np.stack((places, places + sizes), 1).tolist()
    )
    good: Mask = was_read & (checksums.bind(hashes, records["key"]) == records["checksum"])
    return good
