"""Stand-in KV bytes that follow from the key, so that any reader can check any block."""

import numpy as np

from kvstore import Keys
from kvstore.arrays import Bytes, Mask
from kvstore.keys import fingerprints
from kvstore_cli.errors import CommandError

_PIECE_WORDS, _MIN_WORDS = 1 << 16, 512


class Content:
    """A block is one random pattern, with each word XORed with the key's fingerprint.

    So two keys' blocks differ in every word, and so does a block whose bytes have moved.
    """

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._pattern = np.random.PCG64(0).random_raw(-(-block_bytes // 8))

    def make(self, keys: Keys) -> Bytes:
        return np.ascontiguousarray(self._columns(keys, 0, self.block_bytes))

    def count_wrong(self, keys: Keys, blocks: Bytes, hit: Mask) -> int:
        """How many of the hits have wrong bytes.

        It compares a piece at a time. Making all the expected bytes at once would cost more in page
        faults than the comparing does.
        """
        width = 8 * max(_PIECE_WORDS // max(len(keys), 1), _MIN_WORDS)
        wrong = np.zeros(len(keys), bool)
        for start in range(0, self.block_bytes, width):
            end = min(start + width, self.block_bytes)
            wrong |= (blocks[:, start:end] != self._columns(keys, start, end)).any(axis=1)
        return int(np.count_nonzero(wrong & hit))

    def _columns(self, keys: Keys, start: int, end: int) -> Bytes:
        words = fingerprints(keys.digests)[:, None] ^ self._pattern[start // 8 : -(-end // 8)]
        columns: Bytes = words.view(np.uint8)[:, : end - start]
        return columns


def require_right_bytes(wrong_blocks: int) -> None:
    if wrong_blocks:
        raise CommandError(f"the store gave wrong bytes for {wrong_blocks:,} of the blocks read")
