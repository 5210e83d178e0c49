"""A block's checksum is the XXH3_64 hash of its bytes, XOR the fingerprint of its key."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvstore.arrays import Checksums, Digests, Hashes
from kvstore.keys import fingerprints, fold_one


def hash_each(blocks: Iterable[Any]) -> Hashes:
    return np.frombuffer(b"".join(map(xxh3_64_digest, blocks)), ">u8").astype("<u8")


def checksum_one(key: bytes, block: bytes | memoryview) -> int:
    return bind_one(xxh3_64_intdigest(block), key)


def bind_one(hashed: int, key: bytes) -> int:
    return hashed ^ fold_one(key)[0]


def bind(hashes: Hashes, digests: Digests) -> Checksums:
    """Ties hashes to keys, so that the right bytes of the wrong block do not pass."""
    checksums: Checksums = hashes ^ fingerprints(digests)
    return checksums
