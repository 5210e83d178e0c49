"""The caller's blocks, in whatever form they came, as byte views."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from xxhash import xxh3_64

from kvstore.arrays import Array, Bytes, Hashes, Positions, Sizes, spans
from kvstore.checksums import hash_each
from kvstore.protocol import MAX_BLOCK_BYTES, SIZE
from kvstore.views import Views

# Views are made ahead only for a run that will arrive as one piece (see transfer.py).
_TINY_BYTES, _MAX_PREPARED = 1024, 1024
_MIN_SEGMENT_BYTES = 1024  # a strided array in finer pieces than this is quicker to copy


class Blocks(ABC):
    """Blocks in host memory that a socket can reach in place. `which` is always increasing."""

    sizes: Sizes

    @abstractmethod
    def views(self, which: Positions) -> Views:
        """These blocks' bytes, in order."""

    @abstractmethod
    def hashes(self, which: Positions) -> Hashes: ...

    def prepare(self, run: slice) -> None:  # noqa: B027
        """Uses the idle time between asking for these blocks and their arrival."""

    def finish(self) -> None:  # noqa: B027
        """Called once all has been moved."""


class Rows(Blocks):
    """Blocks of one size, back to back."""

    def __init__(self, flat: Bytes, count: int) -> None:
        self._size = len(flat) // count
        self._rows = flat.reshape(count, self._size)
        self._memory = flat.data
        self._prepared: tuple[slice, Views] = slice(0), []
        self.sizes = np.empty(count, SIZE)
        self.sizes.fill(checked_size(self._size))

    def views(self, which: Positions) -> Views:
        if run := _as_slice(which):
            return [self._memory[run.start * self._size : run.stop * self._size]]
        return spans(self._memory, which.astype(np.int64) * self._size, self.sizes[which])

    def hashes(self, which: Positions) -> Hashes:
        if run := _as_slice(which):
            prepared, views = self._prepared
            return hash_each(views if run == prepared else self._rows[run])
        return hash_each(map(self._rows.__getitem__, which.tolist()))

    def prepare(self, run: slice) -> None:
        # For a small block, making its view takes as long as hashing it.
        size, memory = self._size, self._memory
        if size <= _TINY_BYTES and run.stop - run.start <= _MAX_PREPARED:
            starts = range(run.start * size, run.stop * size, size)
            self._prepared = run, [memory[start : start + size] for start in starts]


class Scattered(Blocks):
    """Blocks in separate buffers. Block `n` is the next `counts[n]` segments, or else just one.

    A finely strided output is filled through a contiguous copy. `copies` pairs each such original
    with its copy, for `finish` to write back.
    """

    def __init__(
        self,
        segments: Views,
        counts: list[int] | None = None,
        copies: Iterable[tuple[Array, Array]] = (),
    ) -> None:
        self._segments, self._copies = segments, copies
        self._bounds = None if counts is None else [0, *accumulate(counts)]
        sizes = list(map(len, segments))
        if self._bounds:
            sizes = [sum(sizes[start:stop]) for start, stop in pairwise(self._bounds)]
        self.sizes = checked_sizes(sizes)

    def views(self, which: Positions) -> Views:
        segments, bounds = self._segments, self._bounds
        if bounds:
            return list(chain.from_iterable(self._each(which, bounds)))
        run = _as_slice(which)
        return segments[run] if run else list(map(segments.__getitem__, which.tolist()))

    def hashes(self, which: Positions) -> Hashes:
        if self._bounds:
            return np.fromiter(map(_hash_segments, self._each(which, self._bounds)), "<u8")
        return hash_each(self.views(which))

    def finish(self) -> None:
        for original, copy in self._copies:
            original[...] = copy

    def _each(self, which: Positions, bounds: list[int]) -> list[Views]:
        return [self._segments[bounds[block] : bounds[block + 1]] for block in which.tolist()]


def as_blocks(given: Any, count: int, *, writable: bool) -> Blocks:
    """Checks the `blocks` of a put, or the `out` of a get_into, against the number of keys."""
    if isinstance(given, str | bytes | bytearray) or not hasattr(given, "__len__"):
        raise TypeError(
            f"expected an array, a tensor or a list of buffers, not {type(given).__name__}"
        )
    check_count(given, count)
    if count and not isinstance(given, list | tuple) and (array := _as_array(given)) is not None:
        if array.flags.c_contiguous:
            return Rows(_flat(array, writable), count)
        given = [array[row, ...] for row in range(count)]
    nested = list(map(isinstance, given, repeat((list, tuple))))
    if not any(nested) and (views := _plain_views(given, writable)):
        return Scattered(views)
    if all(nested) and (views := _plain_views(chain.from_iterable(given), writable)):
        return Scattered(views, list(map(len, given)))
    copies: list[tuple[Array, Array]] = []
    blocks = [
        [view for part in block for view in _segments(part, writable, copies)]
        if isinstance(block, list | tuple)
        else _segments(block, writable, copies)
        for block in given
    ]
    return Scattered(list(chain.from_iterable(blocks)), list(map(len, blocks)), copies)


def check_count(given: Any, count: int) -> None:
    if len(given) != count:
        raise ValueError(f"there are {count} keys but {len(given)} buffers")


def checked_sizes(sizes: list[int]) -> Sizes:
    checked_size(min(sizes, default=1))
    checked_size(max(sizes, default=1))
    return np.array(sizes, SIZE)


def _plain_views(buffers: Iterable[Any], writable: bool) -> Views | None:
    """The usual case, with little work for each buffer. None if any needs a closer look."""
    try:
        views = [memoryview(buffer) for buffer in buffers]
        kinds = set(map(attrgetter("format", "readonly"), views))
        if any("O" in kind or (writable and read_only) for kind, read_only in kinds):
            return None
        views = [view.cast("B") for view in views]
    except (TypeError, ValueError):  # a tensor, a stride, or a dtype that only NumPy knows
        return None
    return views if all(views) else None


def _as_array(buffer: Any) -> Array | None:
    if isinstance(buffer, np.ndarray):
        return None if buffer.dtype.hasobject else np.asarray(buffer)
    if isinstance(buffer, memoryview):
        return np.asarray(buffer)
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(buffer, torch.Tensor):
        return None
    if not buffer.is_cpu:
        raise TypeError(
            f"a tensor is on {buffer.device}; all must be on the CPU, or all on one CUDA device"
        )
    # NumPy lacks bfloat16 and the float8 types, and only the width matters here.
    same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    array: Array = buffer.detach().view(same_width.get(buffer.element_size(), buffer.dtype)).numpy()
    return array


def _segments(buffer: Any, writable: bool, copies: list[tuple[Array, Array]]) -> Views:
    if isinstance(buffer, bytearray) or (isinstance(buffer, bytes) and not writable):
        return [memoryview(buffer)] if buffer else []
    if (array := _as_array(buffer)) is None:
        try:
            array = np.asarray(memoryview(buffer))
        except TypeError:
            raise TypeError(f"a block must be a buffer, not {type(buffer).__name__}") from None
        if array.dtype.hasobject:
            raise TypeError("a block must hold numbers, not Python objects")
    if array.flags.c_contiguous:
        return [_flat(array, writable).data] if array.size else []
    _check_writable(array, writable)
    inner = array
    while not inner.flags.c_contiguous:
        inner = inner[0, ...]
    if inner.nbytes >= _MIN_SEGMENT_BYTES:
        outer = array.shape[: array.ndim - inner.ndim]
        return [_flat(array[*index, ...], writable).data for index in np.ndindex(outer)]
    copy = array.copy()
    if writable:
        copies.append((array, copy))
    return [_flat(copy, writable).data]


def _flat(array: Array, writable: bool) -> Bytes:
    _check_writable(array, writable)
    return array.reshape(-1).view(np.uint8)


def _check_writable(array: Array, writable: bool) -> None:
    if writable and not array.flags.writeable:
        raise ValueError("an output buffer is read-only; use a bytearray, an array or a tensor")


def checked_size(size: int) -> int:
    if not 1 <= size <= MAX_BLOCK_BYTES:
        raise ValueError(f"a block has {size} bytes; it must have from 1 B to 256 MiB")
    return size


def _as_slice(which: Positions) -> slice | None:
    first, last = which.item(0), which.item(-1)
    return slice(first, last + 1) if last - first + 1 == len(which) else None


def _hash_segments(segments: Views) -> int:
    hasher = xxh3_64()
    any(map(hasher.update, segments))
    return hasher.intdigest()
