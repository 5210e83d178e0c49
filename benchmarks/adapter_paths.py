"""A prompt's cache in each engine's own layout, with the calls that save and load it."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lmcache.v1.distributed.l2_adapters.resp_l2_adapter import RESPL2AdapterConfig

from kvstore import Keys, Namespace
from kvstore.arrays import Array
from kvstore_client import Client
from kvstore_client.engines.transformers.caches import Layout, PrefillCache
from kvstore_client.engines.transformers.prefix import StoredPrefix
from kvstore_client.engines.transformers.prompt import Prompt
from kvstore_client.engines.vllm.messages import GroupBlocks, Transfer
from kvstore_client.engines.vllm.mover import Mover
from tests.engines import sglang_pools as pools
from tests.engines.lmcache_tier import Tier, chunk_keys, plugin_config
from tests.engines.vllm_pages import pages_over

_prompts = itertools.count()


class Shape(NamedTuple):
    name: str
    layers: int
    heads: int
    width: int

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.width * torch.bfloat16.itemsize


class Cache:
    block_tokens: int
    _tensors: list[Any]

    def __init__(self, tokens: int) -> None:
        self._tokens, self._count = tokens, tokens // self.block_tokens
        self._space = Namespace("benchmark", "bfloat16", self.block_tokens)

    def memory(self) -> list[Array]:
        return [tensor.view(torch.uint8).numpy().reshape(-1) for tensor in self._tensors]

    def next_prompt(self) -> None:
        """Makes keys as far as the engine does that before the transfer."""
        self._keys: Keys = self._space.keys(np.arange(self._tokens) + next(_prompts))

    def save(self) -> None:
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def wipe(self) -> None:
        for tensor in self._tensors:
            tensor.zero_()

    def delete(self) -> None:
        """Empties a stock back end. The node is cleared as a whole."""

    def close(self) -> None:
        pass


class Plain(Cache):
    """The ceiling: one array, in one call."""

    def __init__(self, shape: Shape, tokens: int, block_tokens: int, client: Client) -> None:
        self.block_tokens, self._client = block_tokens, client
        super().__init__(tokens)
        self._tensors = [_zeros(self._count, block_tokens * shape.token_bytes // 2)]

    def save(self) -> None:
        self._client.put(self._keys, self._tensors[0])

    def load(self) -> None:
        self._client.get_into(self._keys, self._tensors[0])


class Vllm(Cache):
    """A worker's transfer of blocks that lie at random in its paged cache.

    `layout` is vLLM's name for the order of Layers, Blocks, Heads, tokens (N) and Channels.
    """

    def __init__(
        self,
        shape: Shape,
        tokens: int,
        client: Client,
        layout: str,
        block_tokens: int = 16,
        backend: str = "FLASH_ATTN",
    ) -> None:
        self.block_tokens = block_tokens
        super().__init__(tokens)
        sizes = shape.layers, self._count, shape.heads, block_tokens, 2 * shape.width
        self._tensors = [memory := _zeros(*(sizes["LBHNC".index(axis)] for axis in layout))]
        pages = pages_over(memory.permute(*map(layout.index, "LBHNC")), backend=backend)
        self._space = replace(self._space, block_tokens=block_tokens // pages.parts[0].rows)
        self._ids = np.random.default_rng(0).permutation(self._count).tolist()
        self._mover = Mover(client, pages)

    def save(self) -> None:
        self._mover.save([self._transfer()])[0].future.result()

    def load(self) -> None:
        self._mover.load(self._transfer()).future.result()

    def close(self) -> None:
        self._mover.close()

    def _transfer(self) -> Any:
        return Transfer(0, "", [GroupBlocks(0, self._keys, self._ids)])


class Transformers(Cache):
    """From a prefill's keys and values, and into a new cache, whose memory it has to allocate."""

    block_tokens = 64

    def __init__(self, shape: Shape, tokens: int, client: Client) -> None:
        super().__init__(tokens)
        self._client, self._cache = client, self._new_cache()
        for layer in range(shape.layers):
            self._cache.update(*_zeros(2, 1, shape.heads, tokens, shape.width), layer)
        self._layout = Layout(self._cache, self.block_tokens)

    @property
    def _tensors(self) -> list[Any]:
        return [tensor for layer in self._cache.layers for tensor in (layer.keys, layer.values)]

    def next_prompt(self) -> None:
        ids = torch.arange(self._tokens + 1).unsqueeze(0) + next(_prompts)
        prompt = Prompt(ids, {}, None, self.block_tokens)
        self._prefix = StoredPrefix(self._client, self._space, "", self._layout, prompt)

    def save(self) -> None:
        self._prefix.save(0, self._count, self._cache)

    def wipe(self) -> None:
        self._cache = self._new_cache()

    def load(self) -> None:
        self._prefix.restore(self._count, self._cache)

    def _new_cache(self) -> Any:
        cache = PrefillCache()
        cache.attended = {}
        return cache


class LMCache(Cache):
    """LMCache's L2 adapter, over the plugin or over its native RESP client. One chunk a call."""

    block_tokens = 256

    def __init__(self, shape: Shape, tokens: int, target: str = "", valkey_port: int = 0) -> None:
        super().__init__(tokens)
        self._tensors = list(_zeros(self._count, self.block_tokens * shape.token_bytes // 2))
        self._chunks = self.memory()
        self._is_stock = not target
        self._tier = Tier(
            plugin_config(target) if target else RESPL2AdapterConfig("127.0.0.1", valkey_port)
        )

    def next_prompt(self) -> None:
        self._names = chunk_keys(self._count, cache_salt=str(next(_prompts)))

    def save(self) -> None:
        for name, chunk in zip(self._names, self._chunks, strict=True):
            self._tier.store([name], [chunk])

    def load(self) -> None:
        for name, chunk in zip(self._names, self._chunks, strict=True):
            self._tier.load([name], [chunk])

    def delete(self) -> None:
        if self._is_stock:
            self._tier.l2.delete(self._names)

    def close(self) -> None:
        self._tier.l2.close()


class SGLang(Cache):
    """Its cache controller's calls for pages at random in a host pool: to a node, or to files."""

    block_tokens = 64

    def __init__(
        self, shape: Shape, tokens: int, layout: str, folder: Path, target: str = ""
    ) -> None:
        super().__init__(tokens)
        sizes = shape.layers, tokens, shape.heads, shape.width
        self._pool = pools.mha(layout, shape=sizes, page=self.block_tokens)
        halves = self._pool.kv_buffer  # the pool has more pages than the prompt takes
        parts = halves.flatten(0, 1) if layout == "layer_first" else halves
        self._tensors = [part[:tokens] for part in parts]
        self._pages = np.random.default_rng(0).permutation(self._count).tolist()
        self._slots = pools.slots(self._pool, *self._pages)
        self._files = None if target else folder / "pages"
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(pools.server_args(model_path="benchmark"))
        if target:
            self._backend = pools.attach(
                self._pool, pools.plugin_settings(target) | {"revision": "1"}
            )
        else:
            self._backend = pools.attach(
                self._pool, {"file_storage_path": str(self._files)}, "file"
            )
        self._stack.callback(self._backend.close)

    def next_prompt(self) -> None:
        prompt = next(_prompts)
        self._names = [f"{prompt:032x}{page:032x}" for page in range(self._count)]

    def save(self) -> None:
        if not self._files:
            self._backend.batch_set_v1(self._names, self._slots)
            return
        data = [self._pool.get_data_page(page * self.block_tokens) for page in self._pages]
        self._backend.batch_set(self._names, data)

    def load(self) -> None:
        if not self._files:
            self._backend.batch_get_v1(self._names, self._slots)
            return
        empty = [self._pool.get_dummy_flat_data_page() for _ in self._names]
        for page, data in zip(
            self._pages, self._backend.batch_get(self._names, empty), strict=True
        ):
            self._pool.set_from_flat_data_page(page * self.block_tokens, data)

    def delete(self) -> None:
        if self._files:
            self._backend.clear()

    def close(self) -> None:
        self._stack.close()


def _zeros(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.bfloat16)
