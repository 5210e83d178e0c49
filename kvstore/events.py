"""What a node notes while it is traced. `TraceReply` in the contract has the layout."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Fingerprints
from kvstore.keys import DIGEST, KEY_BYTES, fingerprints

# The count of the keys that follow, and then the fields of `Event`.
HEADER = struct.Struct("<IIdIIIQ")


class Kind(IntEnum):
    MATCH = 1  # a whole one
    SHARE = 2  # of a match over several nodes. It has no keys, since the client reports the whole.
    PUT = 3


class Event(NamedTuple):
    keys: Fingerprints
    kind: int
    time: float  # in seconds since 1970
    hits: int = 0  # of a match: how many leading blocks were stored
    shares: int = 0  # of a match: how many SHARE events the nodes noted for it
    block_bytes: int = 0  # of a put's first block
    parent: int = 0  # of a put's first block: the fingerprint of the key before, if known


def take_events(log: bytearray) -> list[Event]:
    """Removes the whole events from the front of a log. Part of one may be left."""
    events, start = [], 0
    while (keys_start := start + HEADER.size) <= len(log):
        count, *fields = HEADER.unpack_from(log, start)
        if (end := keys_start + count * KEY_BYTES) > len(log):
            break
        events.append(Event(fingerprints(np.frombuffer(log[keys_start:end], DIGEST)), *fields))
        start = end
    del log[:start]
    return events
