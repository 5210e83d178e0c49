"""One of SGLang's host pools, as the blocks of each page: one for each KV head, or just one."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvstore import Keys, Namespace
from kvstore.arrays import Mask
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client import Paged
from kvstore_client.engines import identity
from kvstore_client.engines.sglang import heads

# Whichever of these a pool has. Two pools may differ in them and still have pages of one size.
_GEOMETRY = (
    "layout",
    "storage_format_tag",
    "dtype",
    "temporal_dtype",
    "head_dim",
    "v_head_dim",
    "kv_lora_rank",
    "page_unified_layout",
)
_LAYERS = ("start_layer", "end_layer", "layer_num")
# Pools give addresses. Slicing one view of all memory is far quicker than wrapping each of them.
_FIRST_ADDRESS = 1  # a view cannot start at 0
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_FIRST_ADDRESS)).cast("B")


class PoolPages:
    """`config` is a HiCacheStorageConfig."""

    def __init__(self, name: str, pool: Any, engine: Namespace, config: Any) -> None:
        self._pool = pool
        self.span = l3_page_span(pool)  # tokens in a page
        sizes = self._probe(name)
        # With MLA all ranks hold the same bytes, and SGLang has only one write them.
        sharded = (
            not config.is_rank_replicated or name == PoolName.MAMBA or _is_mha_draft(name, pool)
        )
        self._heads = None
        if sharded and config.extra_config.get("interface_v1"):
            self._heads = heads.of_rank(name, pool, config.tp_rank, config.tp_size)
        self.is_per_rank = sharded and not self._heads
        self.per_page = len(self._heads.held) if self._heads else 1
        self.block_bytes = sum(sizes) // self.per_page
        self.fields = {
            "pool": type(pool).__name__,
            "page_size": self.span,
            "KV heads": self._heads.total if self._heads else getattr(pool, "head_num", None),
            **{f"pool.{field}": getattr(pool, field, None) for field in _GEOMETRY},
        }
        layers = [getattr(pool, field, None) for field in _LAYERS]
        stage = config.pp_rank, config.attn_cp_rank, layers
        self._space = replace(
            engine,
            block_tokens=self.span,
            part=identity.digest(
                [name, self.fields, stage, self.block_bytes if self._heads else sizes]
            ),
        )
        if self.is_per_rank:
            self._space = replace(self._space, tp_size=config.tp_size, tp_rank=config.tp_rank)
        self._paged: Paged | None = None
        if self._heads:
            self._paged = heads.paged(pool)
        else:
            self._map_layers(sizes)

    def keys(self, names: list[str], salt: str) -> Keys:
        """`per_page` keys for each of SGLang's names."""
        if self._heads:
            names = [f"{name} {head}" for name in names for head in self._heads.held]
        return (replace(self._space, salt=salt) if salt else self._space).named(names)

    def whole(self, blocks: Mask) -> Mask:
        """The pages that have all of their blocks."""
        return np.asarray(blocks.reshape(-1, self.per_page).all(axis=1))

    def buffers(self, indices: Any) -> Paged | list[list[memoryview]] | None:
        """The blocks with these slots, in the pool's own memory. None unless they are its pages."""
        slots = indices.reshape(-1, self.span)
        if self._heads:
            return self._heads_of(slots)
        if (paged := self._as_paged(slots)) is not None:
            return paged
        return [
            [_MEMORY[at - _FIRST_ADDRESS : at - _FIRST_ADDRESS + size] for at, size in extents]
            for extents in map(self._extents, slots)
        ]

    def _heads_of(self, slots: Any) -> Paged | None:
        if (
            not self._paged
            or self._paged.map.layers[0].data_ptr() != self._pool.k_buffer.data_ptr()
        ):
            self._paged = heads.paged(self._pool)  # its memory has moved
        if (ids := self._page_ids(slots)) is None:
            return None
        return self._paged[(ids[:, None] * self.per_page + np.arange(self.per_page)).ravel()]

    def _page_ids(self, slots: Any) -> NDArray[np.int64] | None:
        """None unless each row of slots starts a page of the pool."""
        ids, into_page = np.divmod(slots[:, 0].cpu().numpy(), self.span)
        outside = (ids < 0) | (ids >= self._pool.size // self.span)
        return None if into_page.any() or outside.any() else ids

    def _map_layers(self, sizes: list[int]) -> None:
        """Makes a `Paged` of a pool that keeps its layers apart, if it is one.

        Asking such a pool for the address of every layer of every page would be slow. Its pages
        lie at even intervals, so the first two show where all the others are.
        """
        by_layer = str(getattr(self._pool, "layout", "")).startswith("layer_first")
        count = getattr(self._pool, "size", 0) // self.span
        if not by_layer or len(sizes) < 2 or count < 2:
            return
        self._starts, second = map(self._addresses, torch.arange(2 * self.span).split(self.span))
        self._strides = second - self._starts
        layers = [
            np.ndarray((count, size), np.uint8, _MEMORY, start - _FIRST_ADDRESS, (stride, 1))
            for start, stride, size in zip(self._starts, self._strides, sizes, strict=True)
        ]
        self._paged = Paged(layers, range(count))

    def _as_paged(self, slots: Any) -> Paged | None:
        """These pages of the `Paged`. None unless the pool confirms the furthest one's address."""
        if self._paged is None or not len(slots) or (ids := self._page_ids(slots)) is None:
            return None
        expected = self._starts + ids.max() * self._strides
        agrees = np.array_equal(self._addresses(slots[ids.argmax()]), expected)
        return self._paged[ids] if agrees else None

    def _addresses(self, page: Any) -> NDArray[np.int64]:
        return np.array([address for address, _ in self._extents(page)])

    def _extents(self, page: Any) -> Iterator[tuple[int, int]]:
        addresses, sizes = self._pool.get_page_buffer_meta(page)
        return zip(_flatten(addresses), _flatten(sizes), strict=True)

    def _probe(self, name: str) -> list[int]:
        """The sizes of a page's buffers. It raises if the pool cannot be stored."""
        refusal = f"kvstore cannot store SGLang's {name} pool, a {type(self._pool).__name__}"
        if hasattr(self._pool, "owned_storage_pages"):
            raise ValueError(f"{refusal}: its pages are dealt out among the ranks")
        if getattr(self._pool, "kv_buffer", ...) is None:
            raise ValueError(f"{refusal}: it has no memory of its own")
        try:
            sizes = [size for _, size in self._extents(torch.arange(self.span))]
        except (NotImplementedError, ValueError) as error:
            raise ValueError(f"{refusal}: {error}") from error
        if sum(sizes) > MAX_BLOCK_BYTES:
            raise ValueError(f"{refusal}: a page has {sum(sizes)} bytes, which is over 256 MiB")
        return sizes


def _is_mha_draft(name: str, pool: Any) -> bool:
    return name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(pool, MHATokenToKVPoolHost)


def _flatten(values: list[Any]) -> list[int]:
    """Pools with scales give a list in place of a number."""
    if list not in map(type, values):
        return values
    return [n for value in values for n in (value if isinstance(value, list) else [value])]
