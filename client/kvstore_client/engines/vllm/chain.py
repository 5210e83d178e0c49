"""Keys for a request's tokens.

The tokens are hashed once, into a chain with a key for each span. parts.py derives from those the
keys under which a block is stored.

vLLM's own block hashes will not do: they name a LoRA by its path, and their seed and hash function
are settings of each process.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvstore import Keys, Namespace
from kvstore.keys import fingerprints
from kvstore.namespace import ROUTE_RUN
from kvstore_client.engines.identity import digest

# A chain is hashed in segments, so that adding a block to a long one takes little time.
_SEGMENT_BLOCKS = 2 * ROUTE_RUN


class _Media(NamedTuple):
    """An image or the like. These fields, in this order, are hashed into its span's key."""

    offset: int  # of its first token
    length: int
    modality: str
    identifier: str


class Chain:
    """The keys of a growing sequence of tokens. The namespace's `block_tokens` are a span's."""

    def __init__(self, space: Namespace, tokens: Sequence[int], media: Sequence[Any]) -> None:
        self._space = space
        self._tokens = tokens
        self._media = [
            _Media(item.mm_position.offset, item.mm_position.length, item.modality, item.identifier)
            for item in media
        ]
        self._hashers: dict[int, _Hasher] = {}

    def span_tokens(self, block_tokens: int) -> int:
        """Fewer than the namespace's, if such a block is not a whole number of those."""
        return math.gcd(block_tokens, self._space.block_tokens)

    def keys(self, block_tokens: int, start: int, end: int) -> Keys:
        """The keys of all spans in blocks `start` to `end`."""
        size = self.span_tokens(block_tokens)
        if size not in self._hashers:
            extras: dict[int, bytes] = defaultdict(bytes)
            for item in self._media:
                extras[item.offset // size] += digest(item).encode()
            space = replace(self._space, block_tokens=size)
            self._hashers[size] = _Hasher(space, self._tokens, extras)
        return self._hashers[size].keys(start * block_tokens // size, end * block_tokens // size)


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
