"""The store's keys for one request's chunks.

vLLM names a chunk by its cache group and by the block hash at its end. That hash only tells us
where in the request the chunk ends. Our key is made from the tokens themselves; see chain.py.
"""

import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.kv_offload.base import get_offload_block_hash, get_offload_group_idx, make_offload_key

from kvstore import Keys, Namespace
from kvstore.arrays import Digests, Positions
from kvstore.keys import DIGEST, KEY_BYTES, fingerprints
from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.parts import Parts


class Chunking(NamedTuple):
    """How vLLM cuts a request into chunks, and hashes them."""

    groups: Sequence[Any]  # vLLM's `GroupOffloadConfig` of each
    hash_tokens: int
    has_tails: bool  # with recurrent layers, it stores the part of a chunk that ends a prompt
    looks_ahead: bool  # a hash also covers the tokens after its chunk, for a draft model's layers


class Run(NamedTuple):
    """Chunks of one group, in the order of the prompt."""

    offload_keys: list[bytes]
    keys: Keys

    def only(self, wanted: Container[bytes]) -> "Run":
        """Those with these keys of vLLM's, once each."""
        rows = {key: row for row, key in enumerate(self.offload_keys) if key in wanted}
        return Run([*rows], self.keys[np.fromiter(rows.values(), np.intp)])


def needs_all(group: Any) -> bool:
    """Full attention needs every chunk before a position. A window or a state needs a few."""
    return group.sliding_window_size_in_chunks is None


class RequestKeys:
    """Threads may share it. A *place* is an index into the request's block hashes."""

    def __init__(self, space: Namespace, request: Any, chunking: Chunking) -> None:
        self._chain = Chain(space, request.all_token_ids, request.mm_features)
        self._hashes = request.block_hashes  # it grows as the request does
        self._groups = {group.group_idx: group for group in chunking.groups}
        self._hash_tokens = chunking.hash_tokens
        self._looks_ahead = chunking.looks_ahead
        self._places: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def chunks(self, group: Any) -> Run:
        """All of the group's whole chunks."""
        step = group.hashes_per_chunk
        return self._run(group, step, np.arange(step - 1, len(self._hashes), step))

    def tails(self, group: Any, start: int, end: int) -> Run:
        """Every partial chunk that could end between two tokens."""
        places = np.arange(len(self._hashes))[start // self._hash_tokens : end // self._hash_tokens]
        return self._run(group, 1, places[(places + 1) % group.hashes_per_chunk > 0])

    def end_token(self, offload_key: bytes) -> int:
        return int((self._indexed()[get_offload_block_hash(offload_key)] + 1) * self._hash_tokens)

    def runs(self, offload_keys: Sequence[bytes]) -> Iterator[Run]:
        """These chunks, sorted into runs."""
        by_group, known = defaultdict(list), self._indexed()
        for key in offload_keys:
            by_group[get_offload_group_idx(key)].append(known[get_offload_block_hash(key)])
        for index, unsorted in by_group.items():
            group, places = self._groups[index], np.sort(unsorted)
            whole = (places + 1) % group.hashes_per_chunk == 0
            for step, some in (group.hashes_per_chunk, places[whole]), (1, places[~whole]):
                if len(some):
                    yield self._run(group, step, some)

    def _indexed(self) -> dict[bytes, int]:
        with self._lock:
            first = len(self._places)
            self._places.update((each, n) for n, each in enumerate(self._hashes[first:], first))
        return self._places

    def _run(self, group: Any, step: int, places: Positions) -> Run:
        """Takes its keys from the chain whose blocks are `step` hashes long."""
        if not len(places):
            return Run([], Keys.join([]))
        blocks, offload_keys = places // step, self._offload_keys(group, places)
        first, end = blocks.item(0), blocks.item(-1) + 1
        with self._lock:
            spans = self._chain.keys(step * self._hash_tokens, first, end)
        uncut = Parts(stage=0, group=group.group_idx, rows=1, columns=1, held=range(1))
        keys = uncut.keys(spans, end - first)[blocks - first]
        parents = keys.lineage["parent"]
        if not needs_all(group) or step != group.hashes_per_chunk:
            parents[:] = 0  # it is of use without the one before it
        if self._looks_ahead:
            # A draft layer's KV depends on the tokens after its chunk, which vLLM's hash covers.
            # The fingerprint of a sum is the sum of the fingerprints.
            before = self._offload_keys(group, places[parents != 0] - step)
            parents[parents != 0] += fingerprints(_digests(before))
            keys = Keys(keys.digests + _digests(offload_keys), keys.lineage, keys.codec)
        return Run(offload_keys, keys)

    def _offload_keys(self, group: Any, places: Positions) -> list[bytes]:
        return [make_offload_key(self._hashes[place], group.group_idx) for place in places.tolist()]


def _digests(offload_keys: list[bytes]) -> Digests:
    hashes = (sha256(key).digest()[:KEY_BYTES] for key in offload_keys)
    return np.frombuffer(b"".join(hashes), DIGEST)
