"""Keys for a request's blocks.

A block of tokens is stored in parts, one for each shard and cache group. The tokens are hashed
once, into a chain. A part's keys are the chain's, plus a hash of the part's name.

vLLM's own block hashes will not do: they name a LoRA by its path, and their seed and hash function
are settings of each process.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from kvstore import Keys, Namespace
from kvstore.keys import DIGEST, KEY_BYTES, fingerprints
from kvstore.namespace import ROUTE_RUN
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.messages import Shard

# A chain is hashed in segments, so that adding a block to a long one takes little time.
_SEGMENT_BLOCKS = 2 * ROUTE_RUN


class _Media(NamedTuple):
    """An image or the like. These fields, in this order, are hashed into its block's key."""

    offset: int  # of its first token
    length: int
    modality: str
    identifier: str


class Chain:
    """The keys of a growing sequence of tokens, for blocks of any size."""

    def __init__(self, space: Namespace, tokens: Sequence[int], media: Sequence[Any]) -> None:
        self._space = space
        self._tokens = tokens
        self._media = [
            _Media(item.mm_position.offset, item.mm_position.length, item.modality, item.identifier)
            for item in media
        ]
        self._hashers: dict[int, _Hasher] = {}

    def keys(self, block_tokens: int, start: int, end: int) -> Keys:
        """The keys of blocks `start` to `end`."""
        if block_tokens not in self._hashers:
            extras: dict[int, bytes] = defaultdict(bytes)
            for item in self._media:
                extras[item.offset // block_tokens] += digest(item).encode()
            space = replace(self._space, block_tokens=block_tokens)
            self._hashers[block_tokens] = _Hasher(space, self._tokens, extras)
        return self._hashers[block_tokens].keys(start, end)


class _Hasher:
    def __init__(self, space: Namespace, tokens: Sequence[int], extras: dict[int, bytes]) -> None:
        self._space = space
        self._tokens = tokens
        self._extras = extras
        self._segments: list[Keys] = []

    def keys(self, start: int, end: int) -> Keys:
        if self._segments and self._length() < end and len(self._segments[-1]) < _SEGMENT_BLOCKS:
            self._segments.pop()
        for first in range(len(self._segments) * _SEGMENT_BLOCKS, end, _SEGMENT_BLOCKS):
            self._segments.append(self._segment(first, min(first + _SEGMENT_BLOCKS, end)))
        skipped, offset = divmod(start, _SEGMENT_BLOCKS)
        return Keys.join(self._segments[skipped:])[offset : offset + end - start]

    def _length(self) -> int:
        return int(self._segments[-1].lineage["depth"][-1]) + 1

    def _segment(self, start: int, end: int) -> Keys:
        extras = {block - start: e for block, e in self._extras.items() if start <= block < end}
        if self._segments:
            # The previous segment's last key goes into this one's first, which chains them.
            extras[0] = self._segments[-1][-1] + extras.get(0, b"")
        size = self._space.block_tokens
        keys = self._space.keys(self._tokens[start * size : end * size], extras)
        keys.lineage["depth"] += start
        if self._segments:
            keys.lineage["parent"][:1] = fingerprints(self._segments[-1].digests[-1:])
            # `Namespace.keys` gives the first block a route of its own, as the start of a prompt.
            # This is only the start of a segment, so the whole run shares that route.
            keys.lineage["route"][:ROUTE_RUN] = keys.lineage["route"][:1]
        return keys


def part_keys(keys: Keys, shard: Shard, group: int) -> Keys:
    """The keys of one part of these blocks.

    They keep the blocks' routes, so that a lost node takes whole blocks rather than a part of each.
    """
    name = np.frombuffer(sha256(b"%d %d %d" % (*shard, group)).digest()[:KEY_BYTES], DIGEST)
    lineage = keys.lineage.copy()
    # Point each parent at the same part. The fingerprint of a sum is the sum of the fingerprints.
    lineage["parent"][lineage["parent"] != 0] += fingerprints(name)
    return Keys(keys.digests + name, lineage)
