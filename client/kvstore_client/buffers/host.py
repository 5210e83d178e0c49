"""The caller's blocks, and the forms that they take in host memory."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64

from kvstore.arrays import Array, Bytes, Hashes, Positions, Sizes, batches, spans
from kvstore.checksums import hash_each
from kvstore.moves import PIECE_BYTES, Move, move_stage
from kvstore.protocol import MAX_BLOCK_BYTES, SIZE
from kvstore.views import Views, copy_into
from kvstore_client.deadline import Deadline

IN_PLACE_BYTES = 64 << 10  # contiguous pieces this large are quicker to use in place than to copy

# Views are made ahead only for a run that will arrive as one piece (see moves.py).
_TINY_BYTES, _MAX_PREPARED = 1024, 1024
_LEAST_WORK_BYTES = 4 << 10  # a smaller strided block takes as long to handle
_BAND_BYTES = 8 << 20


class Blocks(ABC):
    """Blocks in host memory that a socket can reach in place. `which` is always increasing."""

    sizes: Sizes

    @abstractmethod
    def views(self, which: Positions) -> Views:
        """These blocks' bytes, in order."""

    @abstractmethod
    def hashes(self, which: Positions) -> Hashes: ...

    def fill(self, which: Positions, blocks: list[bytes]) -> None:
        """Copies in blocks of the right sizes."""
        copy_into(b"".join(blocks), self.views(which))

    def prepare(self, run: slice) -> None:  # noqa: B027
        """Uses the idle time between asking for these blocks and their arrival."""

    def finish(self) -> None:  # noqa: B027
        """Called once all has been moved."""


class Staged(ABC):
    """Like `Blocks`, but its bytes can be reached only through `transfer`."""

    sizes: Sizes

    @abstractmethod
    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        """Yields each run of `which` with its hashes. A copy may be under way until `finish`."""

    def finish(self) -> None:  # noqa: B027
        """Once this returns, nothing touches the caller's memory."""


class HostStaged(Staged):
    """In host memory, so that the hits of a read can be put somewhere else."""

    def __init__(self, sizes: Sizes, writable: bool) -> None:
        self.sizes, self._writable = sizes, writable

    def as_source(self) -> Self:
        source = copy.copy(self)
        source._writable = False
        return source


class Single(Blocks):
    """A call's only block, in one buffer. It can be moved without the cost of arrays."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.sizes = np.array((checked_size(len(memory)),), SIZE)

    def views(self, which: Positions) -> Views:
        return [self.memory]

    def hashes(self, which: Positions) -> Hashes:
        return hash_each([self.memory])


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

    def fill(self, which: Positions, blocks: list[bytes]) -> None:
        self._rows[which] = np.frombuffer(b"".join(blocks), np.uint8).reshape(-1, self._size)

    def prepare(self, run: slice) -> None:
        # For a small block, making its view takes as long as hashing it.
        size, memory = self._size, self._memory
        if size <= _TINY_BYTES and run.stop - run.start <= _MAX_PREPARED:
            starts = range(run.start * size, run.stop * size, size)
            self._prepared = run, [memory[start : start + size] for start in starts]


class ScatteredRows(Blocks):
    """Blocks of one size, each anywhere in one buffer."""

    def __init__(self, memory: memoryview, starts: list[int], size: int) -> None:
        self._memory, self._starts, self._size = memory, starts, size
        self.sizes = np.full(len(starts), size, SIZE)

    def views(self, which: Positions) -> Views:
        """Neighbours are joined, since a read's threads trade the GIL at every copy."""
        extents: list[list[int]] = []
        for start in map(self._starts.__getitem__, which.tolist()):
            if not extents or extents[-1][1] != start:
                extents.append([start, start])
            extents[-1][1] += self._size
        return [self._memory[start:end] for start, end in extents]

    def hashes(self, which: Positions) -> Hashes:
        starts = map(self._starts.__getitem__, which.tolist())
        return hash_each(self._memory[start : start + self._size] for start in starts)


class Scattered(Blocks):
    """Blocks in separate buffers. Block `n` is the next `counts[n]` segments, or else just one."""

    def __init__(self, segments: Views, sizes: Sizes, counts: list[int] | None = None) -> None:
        self._segments, self.sizes = segments, sizes
        self._bounds = None if counts is None else [0, *accumulate(counts)]

    def views(self, which: Positions) -> Views:
        segments, bounds = self._segments, self._bounds
        if bounds:
            return list(chain.from_iterable(self._each(which, bounds)))
        run = _as_slice(which)
        return segments[run] if run else list(map(segments.__getitem__, which.tolist()))

    def hashes(self, which: Positions) -> Hashes:
        if self._bounds:
            return np.fromiter(map(hash_segments, self._each(which, self._bounds)), "<u8")
        return hash_each(self.views(which))

    def fill(self, which: Positions, blocks: list[bytes]) -> None:
        if self._bounds:
            super().fill(which, blocks)
        else:
            for view, block in zip(self.views(which), blocks, strict=True):
                view[:] = block

    def _each(self, which: Positions, bounds: list[int]) -> list[Views]:
        return [self._segments[bounds[block] : bounds[block + 1]] for block in which.tolist()]


class Strided(HostStaged):
    """Blocks made of arrays with any strides. Each piece is found only when its turn comes."""

    def __init__(
        self,
        arrays_of: Callable[[int], Iterable[Array]],
        sizes: Sizes,
        writable: bool,
        deadline: Deadline,
    ) -> None:
        super().__init__(sizes, writable)
        self._arrays_of, self._deadline = arrays_of, deadline

    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        for run in batches(np.maximum(self.sizes.take(which), _LEAST_WORK_BYTES), PIECE_BYTES):
            blocks = which[run].tolist()
            if len(blocks) == 1:
                moved = (self._move(group, move) for group in _grouped(self._pieces(blocks[0])))
                hashes = [hash_segments(chain.from_iterable(moved))]
            else:
                pieces = [list(self._pieces(block)) for block in blocks]
                views = self._move(list(chain.from_iterable(pieces)), move)
                bounds = pairwise([0, *accumulate(map(len, pieces))])
                hashes = [hash_segments(views[start:stop]) for start, stop in bounds]
            yield run, np.array(hashes, "<u8")

    def _pieces(self, block: int) -> Iterator[Array]:
        return chain.from_iterable(map(_cut, self._arrays_of(block)))

    def _move(self, pieces: list[Array], move: Move) -> Views:
        """Those that are not contiguous pass through a copy. Returns the bytes that were moved."""
        stages = [piece if piece.flags.c_contiguous else self._stage(piece) for piece in pieces]
        move(views := [flat(stage).data for stage in stages])
        if self._writable:
            for piece, stage in zip(pieces, stages, strict=True):
                if stage is not piece:
                    for band in self._bands(piece.shape, piece.strides):
                        piece[band] = stage[band]
        return views

    def _bands(
        self, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Iterator[tuple[slice, ...]]:
        """Cuts a write along its widest axis, and looks at the deadline between the cuts.

        One piece of a transposed array may touch each of its pages, and the first write to a page
        is slow.
        """
        spans = [(length - 1) * abs(stride) for length, stride in zip(shape, strides, strict=True)]
        axis = spans.index(max(spans))
        step = max(_BAND_BYTES // max(abs(strides[axis]), 1), 1)
        for start in range(0, shape[axis], step):
            if start:
                self._deadline.check()
            yield (slice(None),) * axis + (slice(start, start + step),)

    def _stage(self, piece: Array) -> Array:
        return np.empty(piece.shape, piece.dtype) if self._writable else piece.copy()


class StridedRows(Strided):
    """One strided array whose first axis is the blocks. Small ones share an indexed copy."""

    def __init__(self, array: Array, writable: bool, deadline: Deadline) -> None:
        self._array, self._size = array, checked_size(array.nbytes // len(array))
        sizes = np.full(len(array), self._size, SIZE)
        super().__init__(lambda row: [array[row, ...]], sizes, writable, deadline)

    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        if self._size >= IN_PLACE_BYTES:
            yield from super().transfer(which, move)
            return
        array = self._array
        for run in batches(self.sizes.take(which), PIECE_BYTES):
            rows = which[run]
            if self._writable:
                stage = np.empty((len(rows), *array.shape[1:]), array.dtype)
            else:
                stage = np.ascontiguousarray(array[rows])
            hashes = move_stage(move, flat(stage).data, [self._size] * len(rows))
            if self._writable:
                for band in self._bands(stage.shape, array.strides):
                    index: tuple[Any, ...] = rows[band[0]], *band[1:]
                    array[index] = stage[band]
            yield run, hashes


def flat(array: Array) -> Bytes:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def _cut(array: Array) -> Iterator[Array]:
    """An array's parts in logical order, each no larger than a piece."""
    if array.flags.c_contiguous:
        array, step = flat(array), PIECE_BYTES
    elif (row_bytes := array.nbytes // len(array)) < IN_PLACE_BYTES:
        step = PIECE_BYTES // row_bytes
    else:
        return chain.from_iterable(_cut(array[row, ...]) for row in range(len(array)))
    return (array[start : start + step] for start in range(0, len(array), step))


def _grouped(parts: Iterable[Array]) -> Iterator[list[Array]]:
    """Neighbouring parts that together fit in a piece."""
    group: list[Array] = []
    room = PIECE_BYTES
    for part in parts:
        if part.nbytes > room:
            yield group
            group, room = [], PIECE_BYTES
        group.append(part)
        room -= part.nbytes
    yield group


def checked_size(size: int) -> int:
    if not 1 <= size <= MAX_BLOCK_BYTES:
        raise ValueError(f"a block has {size} bytes; it must have from 1 B to 256 MiB")
    return size


def _as_slice(which: Positions) -> slice | None:
    first, last = which.item(0), which.item(-1)
    return slice(first, last + 1) if last - first + 1 == len(which) else None


def hash_segments(segments: Iterable[memoryview]) -> int:
    hasher = xxh3_64()
    any(map(hasher.update, segments))
    return hasher.intdigest()
