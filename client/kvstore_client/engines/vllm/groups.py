"""Cache groups: vLLM gives each set of layers that keep the same tokens a block table of its own.

A request can resume at a position only if every group has all that it needs there. Full attention
needs every block before it, a sliding window the last few, and a recurrent layer one state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from kvstore import Keys
from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.messages import GroupBlocks
from kvstore_client.engines.vllm.unsupported import UnsupportedError

_KNOWN = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager, MambaManager)


@dataclass(frozen=True)
class Group:
    index: int
    block_tokens: int
    needs_all: bool  # full attention: it needs every block before a position
    recurrent: bool
    skipped_tokens: Callable[[int], int]  # how many leading tokens are of no use at a position

    def needed_at(self, position: int, cached_tokens: int = 0) -> slice:
        """The blocks that a request needs to resume at this token, beyond those that it has."""
        size = self.block_tokens
        return slice(max(self.skipped_tokens(position), cached_tokens) // size, position // size)

    def keys(self, chain: Chain, start: int, end: int) -> Keys:
        """Those of the spans of blocks `start` to `end`."""
        keys = chain.keys(self.block_tokens, start, end)
        if not self.needs_all:
            # Such a block is of use without the one before it, so eviction need not link them.
            keys.lineage["parent"] = 0
        return keys

    def blocks(self, chain: Chain, tables: Any, start: int, end: int) -> GroupBlocks:
        """A request's blocks between two tokens, less those that a window has left behind."""
        first, last = start // self.block_tokens, end // self.block_tokens
        table = tables[self.index][first:last]
        kept = [place for place, block in enumerate(table) if not block.is_null]
        ids = [table[place].block_id for place in kept]
        keys = self.keys(chain, first, last)
        if len(kept) < last - first:
            keys = keys[np.arange(len(keys)).reshape(last - first, -1)[kept].ravel()]
        return GroupBlocks(self.index, keys, ids)


def cache_groups(cache_manager: Any, cache_config: Any) -> list[Group]:
    """The engine's groups, or a refusal if one of them could not be restored."""
    groups = []
    for index, manager in enumerate(cache_manager.coordinator.single_type_managers):
        # Exact types, since a subclass keeps its blocks by other rules.
        kind = type(manager)
        if kind not in _KNOWN or index not in cache_config.prefix_cacheable_group_ids:
            layer = next(iter(cache_config.kv_cache_groups[index].layer_names), f"group {index}")
            raise UnsupportedError(f"it cannot restore the cache of {layer} ({kind.__name__})")
        if kind is MambaManager and not cache_manager.enable_caching:
            raise UnsupportedError(
                "vLLM keeps the states of recurrent layers only with --enable-prefix-caching"
            )
        groups.append(
            Group(
                index,
                manager.block_size,
                needs_all=kind is FullAttentionManager,
                recurrent=kind is MambaManager,
                skipped_tokens=manager.get_num_skipped_tokens,
            )
        )
    if not groups:
        raise UnsupportedError("the model has no KV cache")
    return groups
