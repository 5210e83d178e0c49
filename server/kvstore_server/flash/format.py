"""The bytes on a drive, version 1. docs/flash.md draws them.

Stored data must keep opening: a change here needs a new version and a migration.
"""

import struct
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from kvstore import checksums
from kvstore.arrays import Array
from kvstore.keys import DIGEST, LINEAGE

VERSION = 1
DATA_FILE, INDEX_FILE, ROSTER_FILE = "kvstore.data", "kvstore.index", "kvstore.roster"
HEADER_BYTES = 4096  # at the start of the data file and of the index file

MAGIC = b"KVSTORE\0"
LABEL = struct.Struct("<8sI4x16s")  # magic, version, drive id; the two files hold the same one
WEAR = struct.Struct("<QQ")  # day since 1970 (UTC), bytes written on that day
WEAR_OFFSET = 512  # in the index file; a sector of its own, since it is rewritten
CHECK_BYTES = 8

RECORD = np.dtype(
    [
        ("key", DIGEST),
        ("checksum", "<u8"),
        ("lineage", LINEAGE),
        ("offset", "<i8"),  # in the data file, after its header
        ("size", "<i4"),
        ("zero", "<u4"),
        ("written_ns", "<i8"),
        ("check", "<u8"),
    ]
)


def sealed(data: bytes) -> bytes:
    return data + xxh3_64_intdigest(data).to_bytes(CHECK_BYTES, "little")


def unsealed(data: bytes) -> bytes | None:
    body = data[:-CHECK_BYTES]
    return body if sealed(body) == data else None


def unpack_sealed(layout: struct.Struct, data: bytes) -> tuple[Any, ...] | None:
    body = unsealed(data[: layout.size + CHECK_BYTES])
    return layout.unpack(body) if body and len(body) == layout.size else None


def record_checks(records: Array) -> Array:
    rows = records.view(np.uint8).reshape(-1, RECORD.itemsize)
    return checksums.hash_each(rows[:, :-CHECK_BYTES])
