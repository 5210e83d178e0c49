"""A checksum is XXH3_64 of a block, which covers its length, XOR its key's fingerprint."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvstore.arrays import Array
from kvstore.keys import fingerprints, fold_one


def hash_each(blocks: Iterable[Any]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_64_digest, blocks)), ">u8").astype("<u8")


def checksum_one(key: bytes, block: bytes) -> int:
    return xxh3_64_intdigest(block) ^ fold_one(key)[0]


def bind(hashes: Array, digests: Array) -> Array:
    """Ties hashes to keys, so that the right bytes of the wrong block do not pass."""
    checksums: Array = hashes ^ fingerprints(digests)
    return checksums
