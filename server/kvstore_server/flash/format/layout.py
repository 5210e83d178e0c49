"""The bytes on a drive, plain or encrypted. docs/flash.md and docs/encryption.md give every offset.

A drive is a folder of three files. Each starts with a header, which starts with the drive's label.

    kvstore.data     | label                             | the blocks' bytes, and nothing else
    kvstore.index    | label, wear, erasure flag, limits | records, in no order; unused ones are 0
    kvstore.roster   | label                             | the roster | a second copy of it
                     0                                   4096

A *record* describes one block, and says where in the data file it lies. A restart rebuilds the
index from the records alone. A *check* is the hash that follows a label, record or roster, and
shows whether it is intact. On an encrypted drive, a *seal* is the nonce and the tag of AES-GCM.

Stored data must keep opening: a change here needs a new version and a migration.
"""

import secrets
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvstore import checksums
from kvstore.arrays import Hashes, Mask, Positions
from kvstore.keys import DIGEST

VERSION = 1
ENCRYPTED_VERSION = 101
INDEX, DATA, ROSTER = FILES = "kvstore.index", "kvstore.data", "kvstore.roster"
HEADER_BYTES = 4096  # at the start of each file

MAGIC = b"KVSTORE\0"
LABEL = struct.Struct("<8sI4x16s")  # magic, version, drive id; each file starts with the same one
WEAR = struct.Struct("<QQ")  # day since 1970 (UTC), bytes written on that day
WEAR_OFFSET = 512  # in the index file; a sector of its own, since it is rewritten
ERASURE_OFFSET = 1024  # in the index file; a byte that is 1 while an erasure is unfinished
LIMITS = struct.Struct("<QQQ")
LIMITS_OFFSET = 1536  # in the index file
ROSTER_LENGTH = struct.Struct("<Q")
ROSTER_ENTRY = struct.Struct("<16sq")  # drive id, count of keys that follow or -1 for "too many"
ROSTER_LIST = struct.Struct("<16s8sQII")  # drive id, run, version, counts of deletes and clears
CHECK_BYTES = 8
NONCE_BYTES, TAG_BYTES = 12, 16
SEAL_BYTES = NONCE_BYTES + TAG_BYTES

# `keys.LINEAGE`, with the cache tag in the upper half of its depth. The index keeps only the lower
# half, so a node that knows no cache tags writes 0 there, and drops what it reads.
_LINEAGE = [
    ("parent", "<u8"),
    ("depth", "<u2"),
    ("cache", "<u2"),
    ("route", "<u4"),
    ("model", "<u4"),
    ("salt", "<u4"),
]
_FIELDS: list[Any] = [
    ("born_ns", "<i8"),
    ("key", DIGEST),
    ("checksum", "<u8"),
    ("lineage", _LINEAGE),
    ("size", "<i4"),
    ("writer", "<u4"),
    ("offset", "<i8"),  # in the data file, after its header
]
# A crash may tear a record between two sectors. Moving a block changes only `born_ns`, which the
# check leaves out, and the last 16 bytes (`offset` and `check`), which always lie in one sector.
# So a torn move leaves a valid record, with either the old offset or the new.
RECORD = np.dtype([*_FIELDS, ("check", "<u8"), ("seal", "u1", (0,))])
# An encrypted record changes entirely when its block moves. It cannot tear, since with its own
# nonce and tag it takes 128 bytes, and so lies in one sector. `seal` is that of the block's bytes.
ENCRYPTED_RECORD = np.dtype([*_FIELDS, ("seal", "u1", (SEAL_BYTES,))])
_CHECKED = slice(8, RECORD.itemsize - CHECK_BYTES)

Records = NDArray[np.void]  # of RECORD or ENCRYPTED_RECORD
Seals = NDArray[np.uint8]  # a row for each block; on a plain drive the rows are empty


class Label(NamedTuple):
    """The fields of LABEL."""

    magic: bytes
    version: int
    drive_id: bytes


class Limits(NamedTuple):
    """The fields of LIMITS: the settings that a drive last ran with, or its tenant's share."""

    size: int
    max_blocks: int
    ram: int


def with_check(data: bytes) -> bytes:
    return data + xxh3_64_intdigest(data).to_bytes(CHECK_BYTES, "little")


def verified(data: bytes, length: int) -> bytes | None:
    """The first `length` bytes, if the check that follows them is right."""
    body = data[:length]
    return body if len(body) == length and data.startswith(with_check(body)) else None


def unpack_verified(shape: struct.Struct, data: bytes) -> tuple[Any, ...] | None:
    body = verified(data, shape.size)
    return shape.unpack(body) if body else None


def record_checks(records: Records) -> Hashes:
    rows = records.view(np.uint8).reshape(-1, RECORD.itemsize)[:, _CHECKED]
    return checksums.hash_each(rows.copy().view(f"V{rows.shape[1]}").ravel().tolist())


def record_position(numbers: Any, record_bytes: int = RECORD.itemsize) -> Any:
    return HEADER_BYTES + numbers * record_bytes


class Coding:
    """How a plain drive holds its records and its roster. cipher.py has the encrypted kind."""

    encrypts = False
    version = VERSION
    record: np.dtype[np.void] = RECORD  # as the node works with it
    record_bytes = RECORD.itemsize  # as the drive holds it
    roster_overhead_bytes = 0

    def new_id(self) -> bytes:
        return secrets.token_bytes(16)

    def adopt(self, drive_id: bytes) -> bool:
        """Readies the coding for a drive. False if that was written with another key."""
        return True

    def encode_records(self, records: Records) -> bytes:
        """The bytes to write. A record whose size is 0 is being erased, and stays all zeros."""
        new = records["size"].nonzero()[0]
        records["check"][new] = record_checks(records.take(new))
        return records.tobytes()

    def decode_records(self, raw: bytes) -> tuple[Positions, Records, Mask]:
        """The records that are in use: their positions, themselves, and whether each is intact."""
        records = np.frombuffer(raw, self.record, len(raw) // self.record_bytes)
        # Look at the start, middle and end, since a crash may have written only part of a record.
        used = (records["key"][:, 0] | records["check"] | (records["size"] != 0)).nonzero()[0]
        records = records.take(used)
        return used, records, record_checks(records) == records["check"]

    def encode_roster(self, roster: bytes) -> bytes:
        return roster

    def decode_roster(self, raw: bytes) -> bytes:
        return raw
