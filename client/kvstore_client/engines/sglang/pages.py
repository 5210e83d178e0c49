"""One of SGLang's host pools, as the buffers of each page."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import PoolName, l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvstore import Namespace
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client import Paged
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


class PoolPages:
    def __init__(self, name: str, pool: Any, engine: Namespace, replicated: bool) -> None:
        self._pool = pool
        self.span = l3_page_span(pool)  # tokens in a page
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
        self._paged: Paged | None = None
        self._map_layers(sizes)

    def buffers(self, indices: Any) -> Paged | list[list[memoryview]]:
        """The pages with these slots, in the pool's own memory."""
        slots = indices.reshape(-1, self.span)
        if (paged := self._as_paged(slots)) is not None:
            return paged
        return [
            [_MEMORY[at - _FIRST_ADDRESS : at - _FIRST_ADDRESS + size] for at, size in extents]
            for extents in map(self._extents, slots)
        ]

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
        if self._paged is None or not len(slots):
            return None
        ids, into_page = np.divmod(slots[:, 0].cpu().numpy(), self.span)
        if into_page.any() or ids.max() >= len(self._paged):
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
