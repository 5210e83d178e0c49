"""Blocks that lie in an engine's paged cache."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kvstore_client.buffers.page_map import PageIds, PageMap


class Paged:
    """Block `n` is page `ids[n]` of each layer in turn. Pass it as `blocks` or as `out`.

    A layer is an array or a tensor whose first axis is pages. Layers may differ in shape, strides
    and dtype, but are all in host memory or all on one CUDA device.

    With `page_axes`, so many leading axes together are the pages, counted as if they had been
    flattened. That can name one head of a block where no reshape could.

    Indexing does no work for each layer. So make `cache = Paged(layers, range(pages))` once, and
    pass `cache[ids]` to each call.
    """

    __slots__ = ("ids", "map")

    def __init__(self, layers: Iterable[Any], ids: Any, page_axes: int = 1) -> None:
        self.map = PageMap(layers, page_axes)
        self.ids = _checked_ids(ids, self.map.pages)

    @property
    def block_bytes(self) -> int:
        return self.map.block_bytes

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: Any) -> "Paged":
        """Some of these blocks, given by a slice, a mask, or their positions."""
        if not isinstance(which, slice) and (which := np.asarray(which)).dtype != bool:
            which = _checked_ids(which, len(self))
        some = object.__new__(Paged)
        some.map, some.ids = self.map, self.ids[which]
        if some.ids.ndim != 1:
            raise TypeError("a mask must have one entry for each block")
        return some

    def __reduce__(self) -> tuple[Any, ...]:
        """The map holds addresses, which would be wrong for a copy of the layers."""
        return Paged, (self.map.layers, self.ids, len(self.map.shape))

    def check_writable(self) -> None:
        if self.map.read_only:
            raise ValueError("a layer of the output is read-only")
        ordered = np.sort(self.ids)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"page {repeated[0]} is in the output more than once")


def _checked_ids(given: Any, pages: int) -> PageIds:
    """A copy, since the caller may change its own while a call is running."""
    ids = np.asarray(given)
    if ids.ndim != 1:
        raise TypeError(f"ids must be a flat sequence, not have {ids.ndim} axes")
    if len(ids) and ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be whole numbers, not {ids.dtype}")
    if len(outside := ids[(ids < 0) | (ids >= pages)]):
        raise ValueError(f"there is no page {outside[0]}; there are {pages}, counted from 0")
    return ids.astype(np.int64)
