"""Stand-in KV bytes that follow from the key, so that any reader can check any block."""

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore.keys import fingerprints
from kvstore_client.cli.errors import CommandError


class Content:
    """A block is one random pattern, with each word XORed with the key's fingerprint.

    So two keys' blocks differ in every word, and so does a block whose bytes have moved.
    """

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._pattern = np.random.PCG64(0).random_raw(-(-block_bytes // 8))

    def make(self, keys: Keys) -> Array:
        words = fingerprints(keys.digests)[:, None] ^ self._pattern
        return np.ascontiguousarray(words.view(np.uint8)[:, : self.block_bytes])

    def count_wrong(self, keys: Keys, blocks: Array, hit: Array) -> int:
        return int(np.count_nonzero((blocks != self.make(keys)).any(axis=1) & hit))


def require_right_bytes(wrong_blocks: int) -> None:
    if wrong_blocks:
        raise CommandError(f"the store gave wrong bytes for {wrong_blocks:,} of the blocks read")
