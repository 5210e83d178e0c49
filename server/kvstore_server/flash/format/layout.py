"""The bytes on a drive, plain or encrypted. docs/flash.md and docs/encryption.md draw them.

Stored data must keep opening: a change here needs a new version and a migration.
"""

import secrets
import struct
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from kvstore import checksums
from kvstore.arrays import Array
from kvstore.keys import DIGEST, LINEAGE

VERSION = 1
ENCRYPTED_VERSION = 101
INDEX, DATA, ROSTER = FILES = "kvstore.index", "kvstore.data", "kvstore.roster"
HEADER_BYTES = 4096  # at the start of each file

MAGIC = b"KVSTORE\0"
LABEL = struct.Struct("<8sI4x16s")  # magic, version, drive id; each file starts with the same one
WEAR = struct.Struct("<QQ")  # day since 1970 (UTC), bytes written on that day
WEAR_OFFSET = 512  # in the index file; a sector of its own, since it is rewritten
ERASURE_OFFSET = 1024  # in the index file; a byte that is 1 while an erasure is unfinished
ROSTER_LENGTH = struct.Struct("<Q")
ROSTER_ENTRY = struct.Struct("<16sq")  # drive id, count of keys that follow or -1 for "too many"
CHECK_BYTES = 8
NONCE_BYTES, TAG_BYTES = 12, 16
SEAL_BYTES = NONCE_BYTES + TAG_BYTES

_FIELDS: list[Any] = [
    ("born_ns", "<i8"),
    ("key", DIGEST),
    ("checksum", "<u8"),
    ("lineage", LINEAGE),
    ("size", "<i4"),
    ("writer", "<u4"),
    ("offset", "<i8"),  # in the data file, after its header
]
# Moving a block changes only `born_ns`, which is not checked, and the last 16 bytes, which lie
# in one sector. So a torn update leaves a record whole, with either offset.
RECORD = np.dtype([*_FIELDS, ("check", "<u8"), ("seal", "u1", (0,))])
# A move changes all of this one. With its own nonce and tag it takes 128 bytes, so it lies in
# one sector.
ENCRYPTED_RECORD = np.dtype([*_FIELDS, ("seal", "u1", (SEAL_BYTES,))])
_CHECKED = slice(8, RECORD.itemsize - CHECK_BYTES)


def sealed(data: bytes) -> bytes:
    return data + xxh3_64_intdigest(data).to_bytes(CHECK_BYTES, "little")


def unsealed(data: bytes, length: int) -> bytes | None:
    """The first `length` bytes, if the check that follows them is right."""
    body = data[:length]
    return body if len(body) == length and data.startswith(sealed(body)) else None


def unpack_sealed(shape: struct.Struct, data: bytes) -> tuple[Any, ...] | None:
    body = unsealed(data, shape.size)
    return shape.unpack(body) if body else None


def record_checks(records: Array) -> Array:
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

    def encode_records(self, records: Array) -> bytes:
        """A record with no size is a blank."""
        new = records["size"].nonzero()[0]
        records["check"][new] = record_checks(records.take(new))
        return records.tobytes()

    def decode_records(self, raw: bytes) -> tuple[Array, Array, Array]:
        """Positions, records and whether each is intact, for all that are not blank."""
        records = np.frombuffer(raw, self.record, len(raw) // self.record_bytes)
        # A torn one may have kept only its start.
        used = (records["key"][:, 0] | records["check"] | (records["size"] != 0)).nonzero()[0]
        records = records.take(used)
        return used, records, record_checks(records) == records["check"]

    def encode_roster(self, roster: bytes) -> bytes:
        return roster

    def decode_roster(self, raw: bytes) -> bytes:
        return raw
