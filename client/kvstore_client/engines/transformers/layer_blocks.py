"""One prompt's cache with a block for each layer, so that a node can scan one layer alone.

The keys form one chain, which has all the layers of the first tokens, then all those of the next,
and so on. So the store sees one prompt, and evicts it from its end. A *row* is the blocks of all
layers for the same tokens. Lengths are in rows.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kvstore import Namespace
from kvstore.arrays import Mask, leading
from kvstore.attention import Attention, BlockShape
from kvstore_client import Client
from kvstore_client.engines.common import CALL_BYTES, in_calls
from kvstore_client.engines.transformers.caches import PrefillCache
from kvstore_client.engines.transformers.prompt import Prompt

# Stored numbers times each one's queries. As with `CALL_BYTES`, a call gets the whole timeout.
_CALL_PRODUCTS = 4 << 30


class MissError(Exception):
    """The store did not answer for every block."""


class LayerBlocks:
    def __init__(self, store: Client, space: Namespace, samples: list[Any], prompt: Prompt) -> None:
        """`samples` has keys from each layer, for their shape, type and device."""
        self.block_tokens, self.length = space.block_tokens, prompt.storable
        self.samples, self.layers = samples, len(samples)
        self.shape = shape_of(samples[0], space.block_tokens)
        self._store = store
        tokens = prompt.ids[0, : self.length * self.block_tokens].cpu().numpy()
        each_layer = tokens.reshape(-1, self.block_tokens).repeat(self.layers, axis=0)
        self._keys = replace(space, part="layers").keys(each_layer.ravel())
        self.stored: Mask = np.zeros(self.length, bool)  # the rows that were whole when last seen

    def match(self) -> int:
        self._store.match(self._keys, held=(held := np.zeros(len(self._keys), bool)))
        self.stored[:] = held.reshape(-1, self.layers).all(axis=1)
        return leading(self.stored)

    def attend(self, layer: int, length: int, queries: Any) -> tuple[Any, Any]:
        """The output and log-sum-exp of scaled [kv_heads, queries, head_dim], from the nodes."""
        shape, keys = self.shape, self._keys[layer :: self.layers][:length]
        found = []
        for some in queries.cpu().split(shape.most_queries // shape.kv_heads, dim=1):
            products = shape.numbers * some.shape[1]
            step = max(min(_CALL_PRODUCTS // products, CALL_BYTES // shape.block_bytes), 1)
            parts = []
            for start in range(0, length, step):
                part = self._store.attend(keys[start : start + step], some, shape, scale=1)
                if part is None:
                    raise MissError
                parts.append(part)
            found.append(Attention.merge(parts))
        output, sums = (np.concatenate(arrays, axis=1) for arrays in zip(*found, strict=True))
        return queries.new_tensor(output), queries.new_tensor(sums)

    def read(self, layer: int, start: int, stop: int) -> Any:
        """One layer's blocks, on its device."""
        blocks, count = self._read_leading(layer, start, stop)
        if count < stop - start:
            raise MissError
        return blocks

    def pack(self, cache: PrefillCache, start: int, stop: int) -> Any:
        """Rows of what this cache holds, counted from its first token."""
        span = slice(start * self.block_tokens, stop * self.block_tokens)
        tensors = [
            tensor[0, :, span].unflatten(1, (stop - start, -1)).transpose(0, 1).to(self._device(0))
            for layer in cache.layers
            for tensor in (layer.keys, layer.values)
        ]
        return torch.stack(tensors, dim=1).unflatten(1, (self.layers, 2))

    def write(self, start: int, rows: Any) -> int:
        """Returns how many of the leading rows are stored."""
        keys = self._keys[start * self.layers : (start + len(rows)) * self.layers]
        stored = in_calls(self._store.put, keys, rows.flatten(0, 1), self.shape.block_bytes)
        self.stored[start : start + (count := leading(stored) // self.layers)] = True
        return count

    # As `StoredPrefix` has them, for an engine that holds the whole cache.

    def restore(self, matched: int, cache: PrefillCache) -> int:
        for layer in range(self.layers if matched else 0):
            blocks, matched = self._read_leading(layer, 0, matched)
            if not matched:
                break
            cache.update(*keys_and_values(blocks[:matched]), layer)
        for held in cache.layers:  # a later layer may have had fewer blocks
            if surplus := held.get_seq_length() - matched * self.block_tokens:
                held.crop(-surplus)
        return matched

    def save(self, start: int, stop: int, cache: PrefillCache) -> int:
        step, done = max(CALL_BYTES // (self.layers * self.shape.block_bytes), 1), start
        for first in range(start, stop, step):
            done += self.write(first, self.pack(cache, first, last := min(first + step, stop)))
            if done < last:
                break
        return done - start

    def _read_leading(self, layer: int, start: int, stop: int) -> tuple[Any, int]:
        shape, sample = self.shape, self.samples[layer]
        size = stop - start, 2, shape.kv_heads, shape.block_tokens, shape.head_dim
        blocks = torch.empty(size, dtype=sample.dtype, device=self._device(layer))
        keys = self._keys[layer :: self.layers][start:stop]
        hit = in_calls(self._store.get_into, keys, blocks, shape.block_bytes)
        return blocks.to(sample.device), leading(hit)

    def _device(self, layer: int) -> Any:
        """The client takes tensors on a CUDA device, or on the CPU."""
        return self.samples[layer].device if self.samples[layer].is_cuda else "cpu"


def shape_of(sample: Any, block_tokens: int) -> BlockShape:
    _, kv_heads, _, head_dim = sample.shape
    return BlockShape(str(sample.dtype).removeprefix("torch."), kv_heads, block_tokens, head_dim)


def keys_and_values(blocks: Any) -> Any:
    """One layer's blocks as its cache has them: twice [1, kv_heads, tokens, head_dim]."""
    return blocks.permute(1, 2, 0, 3, 4).flatten(2, 3).unsqueeze(1)
