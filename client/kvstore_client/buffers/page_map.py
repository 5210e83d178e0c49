"""Where a paged cache's bytes lie, and how a run of blocks is gathered from them or scattered.

An operation for each layer would cost more than the bytes do. So layers whose pages have the same
shape form a group, and one array spans all of a group's memory, even across allocations:

    memory   | layer 0: page page page |   anything   | layer 1: page page page |
    rows                0    1    2      3    4    5             6    7    8

A row starts at every address where a page could, so rows may overlap, and most are not pages at
all. Only the rows of real pages are ever touched, by one indexed copy for the whole group. Never
copy, print or reduce such an array as a whole: that would read memory which is not ours.

NumPy and torch index alike, so the same code serves the host and a device.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Array, Bytes, Offsets, Sizes
from kvstore.views import Views
from kvstore_client.buffers.host import checked_size

PageIds = NDArray[np.int64]
RowNumbers = NDArray[np.int64]  # in a group's array of rows

_WIDEST_WORD_BYTES = 8  # a GPU's thread copies one word, so wide words take fewer threads
_MAX_ARRAY_BYTES = 1 << 62  # NumPy and torch count an array's bytes in 63 bits


class Axis(NamedTuple):
    length: int
    stride: int  # in bytes


class Region(NamedTuple):
    """Strided bytes. The last axis is always contiguous, and counts bytes."""

    start: int  # an address, or an offset into a run of blocks
    axes: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    def piece_starts(self) -> Iterator[int]:
        """Where each contiguous piece starts, in logical order."""
        steps = [[n * stride for n in range(length)] for length, stride in self.axes[:-1]]
        return (self.start + sum(offsets) for offsets in product(*steps))

    def in_words(self, word: int) -> tuple[list[int], list[int]]:
        """The shape, and the strides in bytes."""
        *outer, last = self.axes
        shape = [*(axis.length for axis in outer), last.length // word]
        return shape, [*(axis.stride for axis in outer), word]


class _Layer(NamedTuple):
    page: Region  # its first page
    page_strides: tuple[int, ...]  # one for each axis of pages
    offset: int  # of its page, in a block


class _Group(NamedTuple):
    """Layers with pages of one shape, which come at even intervals in a block."""

    rows: Region  # in the cache: [row, *page]
    place: Region  # in one block: [layer, *page]
    first_rows: RowNumbers  # each layer's page 0
    row_steps: list[int]  # from a page to the next, along each axis of pages


class PageMap:
    """Checked layers. It keeps their memory alive, so its addresses stay right."""

    def __init__(self, layers: Iterable[Any], page_axes: int = 1) -> None:
        self.layers = tuple(map(_checked_layer, layers))
        if not self.layers:
            raise ValueError("a paged cache needs at least one layer")
        if len(devices := {str(getattr(layer, "device", "cpu")) for layer in self.layers}) > 1:
            raise TypeError(f"all layers must be on one device, not on {sorted(devices)}")
        self.shape = _shape_of_pages(self.layers, page_axes)
        self.pages = math.prod(self.shape)
        self.read_only = any(
            isinstance(layer, np.ndarray) and not layer.flags.writeable for layer in self.layers
        )
        self._joined = _joined(self.layers, page_axes)
        self.block_bytes = checked_size(sum(layer.page.size for layer in self._joined))
        # How many contiguous pieces a block has.
        self.pieces = sum(page.size // page.axes[-1].length for page, _, _ in self._joined)
        self._word = _widest_word(self._joined)
        self._groups = [
            group for alike in _alike(self._joined) for group in _groups(alike, self.shape)
        ]
        self._first_rows = np.concatenate([group.first_rows for group in self._groups])
        counts = [len(group.first_rows) for group in self._groups]
        self._row_steps = np.repeat([group.row_steps for group in self._groups], counts, axis=0).T
        ends = np.cumsum(counts).tolist()
        self._columns = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
        self.index_bytes = self._first_rows.nbytes  # of `rows`, for each block

    def rows(self, ids: PageIds) -> RowNumbers:
        """The index for a `PageCopier`: for each of these pages, its row in each layer."""
        rows: RowNumbers = self._places(ids) @ self._row_steps + self._first_rows
        return rows

    def copier(self, stage: Any, rows: Any) -> "PageCopier":
        """`stage` has room for a run's bytes, and `rows` for its index.

        Both are arrays, or both are tensors on the layers' device.
        """
        on_host = isinstance(stage, np.ndarray)
        caches, view = (self._arrays, _array_in) if on_host else (self._tensors, _tensor_in)
        blocks, copies = Axis(len(rows), self.block_bytes), []
        for group, cache, columns in zip(self._groups, caches, self._columns, strict=True):
            place = Region(group.place.start, (blocks, *group.place.axes))
            copies.append((cache, rows[:, columns], view(stage, place, cache.itemsize)))
        return PageCopier(stage, rows, copies)

    def views(self, ids: PageIds) -> Views:
        """Every contiguous piece of these pages, in order. On the host only."""
        memory, starts, strides, sizes = self._pieces
        starts = self._places(ids) @ strides + starts
        bounds = map(slice, starts.ravel().tolist(), (starts + sizes).ravel().tolist())
        return list(map(memory.__getitem__, bounds))

    def starts(self, ids: PageIds) -> tuple[memoryview, list[int]]:
        """If a page is one piece: a view that spans them all, and where these start in it."""
        memory, starts, strides, _ = self._pieces
        return memory, (self._places(ids) @ strides + starts).ravel().tolist()

    def _places(self, ids: PageIds) -> PageIds:
        """A row for each page, with its place along each axis of pages."""
        if len(self.shape) == 1:
            return ids[:, None]
        return np.stack(np.unravel_index(ids, self.shape), axis=1)

    @cached_property
    def _arrays(self) -> list[Array]:
        return [self._array_at(group.rows, self._host_word(group)) for group in self._groups]

    @cached_property
    def _tensors(self) -> list[Any]:
        return [_tensor_at(group.rows, self._word, self.layers[0].device) for group in self._groups]

    @cached_property
    def _pieces(self) -> tuple[memoryview, Offsets, Offsets, Sizes]:
        """A view that spans all layers, and in it each piece's start, page strides and size."""
        table = np.array(
            [
                (start, page.axes[-1].length, *_reach(strides, self.shape), *strides)
                for page, strides, _ in self._joined
                for start in page.piece_starts()
            ],
            np.int64,
        ).T
        (starts, sizes, back, forth), strides = table[:4], table[4:]
        lowest, highest = int((starts + back).min()), int((starts + forth + sizes).max())
        memory = self._array_at(Region(lowest, (Axis(highest - lowest, 1),)), 1).data
        return memory, starts - lowest, strides, sizes

    def _host_word(self, group: _Group) -> int:
        """NumPy copies a page of many short pieces sooner if each piece is a single item."""
        _rows, *outer, last = group.rows.axes
        return last.length if outer else self._word

    def _array_at(self, region: Region, word: int) -> Array:
        shape, strides = region.in_words(word)
        interface = {
            "version": 3,
            "data": (region.start, self.read_only),
            "typestr": _item_type(word),
            "shape": tuple(shape),
            "strides": tuple(strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owners=self.layers))


class PageCopier:
    """Copies between a stage and whichever pages are in `rows`. It can be used again and again."""

    def __init__(self, stage: Any, rows: Any, copies: list[tuple[Any, Any, Any]]) -> None:
        """`copies` has, for each group: its array of rows, its part of `rows`, and of the stage."""
        self.stage, self.rows, self._copies = stage, rows, copies
        self._torch: Any = None if isinstance(stage, np.ndarray) else sys.modules["torch"]

    def scatter(self) -> None:
        for cache, index, place in self._copies:
            if not self._torch:
                cache[index] = place
            elif not self._torch.are_deterministic_algorithms_enabled():
                cache.index_put_([index], place)
            else:  # in this mode, CUDA's indexed write would copy the whole of `cache` and back
                for row, page in zip(index.flatten().tolist(), chain(*place), strict=True):
                    cache[row].copy_(page)

    def gather(self) -> Any:
        """Returns the blocks' bytes: the stage, or a new array where that spares a copy."""
        for cache, index, place in self._copies:
            if self._torch:
                self._torch.ops.aten.index.Tensor_out(cache, [index], out=place)
            elif len(self._copies) > 1:
                place[...] = cache[index]
            else:
                return cache[index].ravel().view(np.uint8)
        return self.stage


def _checked_layer(layer: Any) -> Any:
    """A view of our own, which keeps this memory and shape even if the caller resizes theirs."""
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch and isinstance(layer, torch.Tensor):
        if not (layer.is_cpu or layer.is_cuda):
            raise TypeError(f"a layer is on {layer.device}; all must be on the CPU or on CUDA")
        if layer.layout != torch.strided or layer.is_conj() or layer.is_neg():
            raise TypeError("a layer must be a dense tensor that holds its values as they are")
        layer = layer.detach()
    elif isinstance(layer, np.ndarray):
        if layer.dtype.hasobject:
            raise TypeError("a layer must hold numbers, not Python objects")
        layer = np.asarray(layer).view()
    else:
        raise TypeError(f"a layer must be an array or a tensor, not {type(layer).__name__}")
    if not layer.ndim:
        raise TypeError("a layer's first axis must be its pages, but one has no axes")
    return layer


def _shape_of_pages(layers: tuple[Any, ...], page_axes: int) -> tuple[int, ...]:
    if not isinstance(page_axes, int) or not 1 <= page_axes <= min(x.ndim for x in layers):
        raise ValueError(f"page_axes must be from 1 to a layer's axes, not {page_axes!r}")
    inner, *others = {tuple(layer.shape[1:page_axes]) for layer in layers}
    if others:
        raise ValueError(f"axes of pages after the first differ: {inner} and {others[0]}")
    return min(map(len, layers)), *inner


def _first_page(layer: Any, page_axes: int) -> tuple[Region, tuple[int, ...]]:
    """The layer's first page, with as few axes as can be, and the strides to the next pages."""
    if isinstance(layer, np.ndarray):
        address, strides = layer.ctypes.data, layer.strides
    else:
        address, strides = layer.data_ptr(), tuple(n * layer.itemsize for n in layer.stride())
    axes = [Axis(layer.itemsize, 1)]
    for length, stride in reversed([*zip(layer.shape, strides, strict=True)][page_axes:]):
        if stride == axes[0].length * axes[0].stride:
            axes[0] = Axis(length * axes[0].length, axes[0].stride)
        elif length != 1:
            axes.insert(0, Axis(length, stride))
    # An axis of one page may have any stride, which must not set layers apart.
    steps = tuple(strides[n] * (n == 0 or layer.shape[n] > 1) for n in range(page_axes))
    return Region(address, tuple(axes)), steps


def _joined(given: Iterable[Any], page_axes: int) -> list[_Layer]:
    """Merges neighbouring layers whose pages lie back to back, which makes for larger pieces."""
    layers: list[_Layer] = []
    offset = 0
    for page, page_strides in (_first_page(layer, page_axes) for layer in given):
        if not page.size:
            continue
        if layers and _continues(last := layers[-1], page, page_strides):
            longer = Region(last.page.start, (Axis(last.page.size + page.size, 1),))
            layers[-1] = last._replace(page=longer)
        else:
            layers.append(_Layer(page, page_strides, offset))
        offset += page.size
    return layers


def _continues(last: _Layer, page: Region, page_strides: tuple[int, ...]) -> bool:
    contiguous = len(last.page.axes) == len(page.axes) == 1
    adjacent = last.page.start + last.page.size == page.start
    return contiguous and adjacent and last.page_strides == page_strides


def _widest_word(layers: list[_Layer]) -> int:
    """The most bytes that can be copied as one aligned integer, everywhere."""
    word = _WIDEST_WORD_BYTES
    for page, page_strides, _ in layers:
        *outer, last = page.axes
        word = math.gcd(word, page.start, *page_strides, last.length, *(a.stride for a in outer))
    return word


def _alike(layers: list[_Layer]) -> Iterator[list[_Layer]]:
    """Sorts layers into lists with one shape of page, and even intervals in a block."""
    kinds: dict[object, list[list[_Layer]]] = defaultdict(lambda: [[]])
    for layer in layers:
        lists = kinds[layer.page.axes, layer.page_strides]
        last = lists[-1]
        if len(last) > 1 and layer.offset - last[-1].offset != last[1].offset - last[0].offset:
            lists.append([])
        lists[-1].append(layer)
    for lists in kinds.values():
        yield from lists


def _groups(layers: list[_Layer], shape: tuple[int, ...]) -> list[_Group]:
    """One group, unless the layers lie so far apart that no array could span them."""
    page, page_strides, offset = layers[0]
    starts = [layer.page.start for layer in layers]
    back, forth = _reach(page_strides, shape)
    lowest, highest = min(starts) + back, max(starts) + forth
    row_stride = math.gcd(*page_strides, *(x - lowest for x in starts)) or _WIDEST_WORD_BYTES
    rows = Region(lowest, (Axis((highest - lowest) // row_stride + 1, row_stride), *page.axes))
    if rows.size > _MAX_ARRAY_BYTES and (half := len(layers) // 2):
        return _groups(layers[:half], shape) + _groups(layers[half:], shape)
    packed = [
        Axis(axis.length, math.prod(inner.length for inner in page.axes[n + 1 :]))
        for n, axis in enumerate(page.axes)
    ]
    interval = layers[1].offset - offset if len(layers) > 1 else page.size
    place = Region(offset, (Axis(len(layers), interval), *packed))
    first_rows = (np.array(starts, np.int64) - lowest) // row_stride
    return [_Group(rows, place, first_rows, [stride // row_stride for stride in page_strides])]


def _reach(page_strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, int]:
    """How far pages start before and after the first. Some lie before it in a reversed array."""
    ends = [stride * max(n - 1, 0) for stride, n in zip(page_strides, shape, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def _item_type(word: int) -> str:
    return f"<u{word}" if word in (1, 2, 4, 8) else f"|V{word}"


def _array_in(run: Bytes, region: Region, word: int) -> Array:
    shape, strides = region.in_words(word)
    return np.ndarray(shape, _item_type(word), run.data, region.start, strides)


def _tensor_in(run: Any, region: Region, word: int) -> Any:
    torch = sys.modules["torch"]
    words = run.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[word])
    shape, strides = region.in_words(word)
    offset = words.storage_offset() + region.start // word
    return words.as_strided(shape, [stride // word for stride in strides], offset)


def _tensor_at(region: Region, word: int, device: Any) -> Any:
    """A tensor over a range of device addresses, which may span allocations. It owns nothing."""
    torch = sys.modules["torch"]
    size = 1 + sum((axis.length - 1) * axis.stride for axis in region.axes)
    storage = torch._C._construct_storage_from_data_pointer(region.start, device, size)
    memory = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    return _tensor_in(memory, region._replace(start=0), word)
