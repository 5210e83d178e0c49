"""What is noted while a node is traced. `TraceReply` in the contract has the layout."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Digests, Fingerprints
from kvstore.keys import fingerprints
from kvstore.protocol import FINGERPRINT, MAX_KEYS

_COUNT_BYTES = 4
# The count of an event's keys, and then the other fields of `Event`.
_HEADER = struct.Struct("<IIdIIIQ")
PAGE_WEIGHT = MAX_KEYS  # a page takes notes until they weigh this much
NOTE_WEIGHT = 5  # of a note without its keys, which weigh 1 each
MAX_PAGE_BYTES = 512 << 10


class Kind(IntEnum):
    MATCH = 1  # a whole one, never one node's share
    PUT = 2


class Event(NamedTuple):
    keys: Fingerprints
    kind: int
    time: float  # in seconds since 1970
    hits: int = 0  # of a match: how many leading blocks were stored
    shares: int = 0  # of a match that a client reports: how many nodes had a share of it
    block_bytes: int = 0  # of a put's first block
    parent: int = 0  # of a put's first block: the fingerprint of the key before, if known


# An event as a call leaves it. All other work waits for `pack`, which does a page at once.
Note = tuple[Digests, int, float, int, int, int, int]


def pack(notes: Sequence[Note]) -> bytes:
    digests, *fields = zip(*notes, strict=True)
    headers = map(_HEADER.pack, map(len, digests), *fields)
    keys = fingerprints(np.concatenate(digests))
    return b"".join([len(notes).to_bytes(_COUNT_BYTES, "little"), *headers, keys.data])


def count(page: bytes) -> int:
    return int.from_bytes(page[:_COUNT_BYTES], "little")


def unpack(page: bytes) -> list[Event]:
    """A malformed page has no events. Its shares then show as never reported."""
    if (start := _COUNT_BYTES + count(page) * _HEADER.size) > len(page):
        return []
    headers = list(_HEADER.iter_unpack(page[_COUNT_BYTES:start]))
    if start + sum(header[0] for header in headers) * FINGERPRINT.itemsize != len(page):
        return []
    keys, events, start = np.frombuffer(page, FINGERPRINT, offset=start), [], 0
    for length, *fields in headers:
        events.append(Event(keys[start : (start := start + length)], *fields))
    return events
