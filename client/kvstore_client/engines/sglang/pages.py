"""One of SGLang's host pools, as the buffers of each page."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvstore import Namespace
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client.engines import identity

# Whichever of these a pool has. Two pools may differ in them and still have pages of one size.
_GEOMETRY = (
    "layout",
    "storage_format_tag",
    "dtype",
    "temporal_dtype",
    "start_layer",
    "end_layer",
    "head_num",
    "head_dim",
    "kv_lora_rank",
    "page_unified_layout",
)
# Pools give addresses. Slicing one view of all memory is far quicker than wrapping each of them.
_FIRST_ADDRESS = 1  # a view cannot start at 0
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_FIRST_ADDRESS)).cast("B")


class Pages:
    def __init__(self, name: str, pool: Any, engine: Namespace, replicated: bool) -> None:
        self._pool = pool
        self.span = l3_page_span(pool)
        sizes = self._probe(name)
        self.page_bytes = sum(sizes)
        geometry = {field: getattr(pool, field, None) for field in _GEOMETRY}
        # With MLA all ranks hold the same bytes, and SGLang has only one write them.
        sharded = not replicated or name == PoolName.MAMBA or _is_mha_draft(name, pool)
        self.space = replace(
            engine,
            block_tokens=self.span,
            tp_rank=engine.tp_rank if sharded else 0,
            part=identity.digest([name, type(pool).__name__, geometry, sizes]),
        )

    def buffers(self, indices: Any) -> list[list[memoryview]]:
        """For each page, views of the pool's own memory."""
        pages = indices.reshape(-1, self.span)
        return [
            [_MEMORY[at - _FIRST_ADDRESS : at - _FIRST_ADDRESS + size] for at, size in extents]
            for extents in map(self._extents, pages)
        ]

    def _extents(self, page: Any) -> Iterator[tuple[int, int]]:
        addresses, sizes = self._pool.get_page_buffer_meta(page)
        return zip(_flatten(addresses), _flatten(sizes), strict=True)

    def _probe(self, name: str) -> list[int]:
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
