"""Blocks that sockets and checksums cannot reach in place, or only a few bytes at a time.

A call on such blocks is cut into runs, and each run passes through a stage: contiguous host memory.

    on the host:  lane -> stage -> one scatter -> pages
    on a GPU:     lane -> pinned stage -> one copy -> scratch on the GPU -> one scatter -> tensors

A put does the same backwards. A GPU copies one run, on a stream of ours, while the next arrives.
Nothing here depends on the kind of device, so the tests also run it on CPU tensors.
"""

import contextlib
import math
import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from kvstore.arrays import Hashes, Positions, Sizes, batches, round_up, run_starts, total
from kvstore.moves import Move, move_large, move_stage
from kvstore.protocol import SIZE
from kvstore.views import Views
from kvstore_client.buffers import channel
from kvstore_client.buffers.channel import Stage, StreamPoint, channel_for
from kvstore_client.buffers.checks import (
    as_array,
    as_blocks,
    as_single,
    block_sizes,
    check_count,
    parts_in_steps,
)
from kvstore_client.buffers.host import (
    IN_PLACE_BYTES,
    Blocks,
    HostStaged,
    ScatteredRows,
    Staged,
    Strided,
    checked_size,
    hash_segments,
)
from kvstore_client.buffers.page_map import PageCopier, PageIds, RowNumbers
from kvstore_client.buffers.paged import Paged
from kvstore_client.buffers.shared import Extent, extent_of
from kvstore_client.deadline import Deadline

HOST_STAGE_BYTES = 2 << 20  # so that a run stays in the CPU's cache

_MAX_HOST_STAGE_BYTES = 8 << 20  # a larger block's copy would hold up the deadline
_BLOCKS_INDEXED_TOGETHER = 1024
_MAX_SEGMENTS = 16  # a strided view in more is quicker to copy with a kernel of its own


class Subset:
    """Some of a batch's blocks, at increasing positions."""

    def __init__(self, whole: "Batch", positions: Positions) -> None:
        self.whole, self.positions = whole, positions
        self.sizes: Sizes = whole.sizes.take(positions)


Batch = Blocks | Staged | Subset


def as_batch(given: Any, count: int, deadline: Deadline, *, writable: bool) -> Blocks | Staged:
    """Checks the `blocks` of a put, or the `out` of a get_into, against the number of keys.

    Raises TimeoutError if a list is too long to check in time.
    """
    if count == 1 and (single := as_single(given, writable)):
        return single
    if isinstance(given := capture(given), DeviceTensors):
        kind = DevicePages if isinstance(given.given, Paged) else DeviceViews
        return kind(given, count, writable, deadline)
    if not isinstance(given, Paged):
        return as_blocks(given, count, deadline, writable=writable)
    sizes = _page_sizes(given, count, writable)
    # A read's threads take turns with the GIL after each piece, so it needs larger ones.
    if given.block_bytes >= given.map.pieces * IN_PLACE_BYTES * (2 if writable else 1):
        if given.map.pieces == 1:
            return ScatteredRows(*given.map.starts(given.ids), given.block_bytes)
        return PagesInPlace(given, sizes)
    if given.block_bytes <= _MAX_HOST_STAGE_BYTES:
        return HostPages(given, sizes, writable)
    layers: list[Any] = list(map(as_array, given.map.layers))

    def pages(block: int) -> Iterator[Any]:
        place = np.unravel_index(given.ids.item(block), given.map.shape)
        return (layer[*place, ...] for layer in layers)

    return Strided(pages, sizes, writable, deadline)


def as_source(target: Batch) -> Batch | None:
    """The `out` of a get_into as the `blocks` of a put, unless it is on a device."""
    if isinstance(target, Subset):
        whole = as_source(target.whole)
        return None if whole is None else Subset(whole, target.positions)
    if isinstance(target, HostStaged):
        return target.as_source()
    return target if isinstance(target, Blocks) else None


class DeviceTensors:
    """A call's tensors, with the point in the caller's stream after which they may be touched."""

    def __init__(self, given: Any, device: Any) -> None:
        self.given, self.device = given, device
        self.ready = StreamPoint(channel_for(device, False))


def capture(given: Any) -> Any:
    """Wraps tensors on a device as DeviceTensors, and returns anything else as it is.

    Call it on the caller's own thread, since each thread has its own current stream.
    """
    if (torch := sys.modules.get("torch")) is None:  # whoever has a tensor has imported it
        return given
    first = given.map.layers if isinstance(given, Paged) else given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, torch.Tensor) and needs_staging(first):
        return DeviceTensors(given, first.device)
    return given


def needs_staging(tensor: Any) -> bool:
    """Tests replace this, to send CPU tensors down the path of a GPU's."""
    return bool(tensor.is_cuda)


class PagesInPlace(Blocks):
    """A paged cache in host memory, whose pieces are large."""

    def __init__(self, paged: Paged, sizes: Sizes) -> None:
        self._paged, self.sizes = paged, sizes

    def views(self, which: Positions) -> Views:
        return self._paged.map.views(self._paged.ids.take(which))

    def hashes(self, which: Positions) -> Hashes:
        views, pieces = self.views(which), self._paged.map.pieces
        blocks = (views[start : start + pieces] for start in range(0, len(views), pieces))
        return np.fromiter(map(hash_segments, blocks), "<u8")

    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        """For blocks that move one by one. Finding the pieces of each alone would slow them."""
        pieces = self._paged.map.pieces
        for run in batches(self.sizes.take(which), _MAX_HOST_STAGE_BYTES):
            views = self.views(which[run])
            blocks = (views[start : start + pieces] for start in range(0, len(views), pieces))
            yield run, np.array([move_large(block, move) for block in blocks], "<u8")


class HostPages(HostStaged):
    """A paged cache in host memory, whose pieces are small."""

    def __init__(self, paged: Paged, sizes: Sizes, writable: bool) -> None:
        super().__init__(sizes, writable)
        self.paged = paged

    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        pages, size = self.paged.map, self.paged.block_bytes
        run_blocks = max(min(HOST_STAGE_BYTES // size, len(which)), 1)
        stage, copier = np.empty(run_blocks * size, np.uint8), None
        for run, rows in self._runs(self.paged.ids.take(which), run_blocks):
            count = len(rows)
            if copier is None or count < run_blocks:
                copier = pages.copier(stage, rows)
            copier.rows[:] = rows
            if self._writable:
                hashes = move_stage(move, stage.data, [size] * count)
                copier.scatter()
            else:
                hashes = move_stage(move, copier.gather().data, [size] * count)
            yield run, hashes

    def _runs(self, ids: PageIds, run_blocks: int) -> Iterator[tuple[slice, RowNumbers]]:
        """Each with its index. Making one hands the GIL over, so many are made at once."""
        step = round_up(_BLOCKS_INDEXED_TOGETHER, run_blocks)
        for start in range(0, len(ids), run_blocks):
            if not start % step:
                indexed = self.paged.map.rows(ids[start : start + step])
            rows = indexed[start % step :][:run_blocks]
            yield slice(start, start + len(rows)), rows


class DeviceBlocks(Staged):
    """Blocks on a device. A subclass knows how they lie there."""

    _extra_bytes = 0  # the room that each block needs in a stage, besides its own

    def __init__(self, tensors: DeviceTensors, writable: bool, deadline: Deadline) -> None:
        self._ready, self._writable, self._deadline = tensors.ready, writable, deadline
        self._channel = channel_for(tensors.device, writable)
        self._copies: list[Any] = []  # an event for each

    def transfer(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        return (self._fill if self._writable else self._send)(which, move)

    def extents(self, which: Positions) -> Generator[Extent, None, None]:
        """For a put that the node reads in place. Each is valid until the next is asked for."""
        for run in self._runs(which):
            with self._staged(which[run]) as stage:
                yield extent_of(stage)

    def finish(self) -> None:
        for event in self._copies:
            self._channel.wait(event)

    def _runs(self, which: Positions) -> Iterator[slice]:
        return batches(self.sizes[which].astype(np.int64) + self._extra_bytes, channel.STAGE_BYTES)

    def _send(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        for run in self._runs(which):
            with self._staged(which[run]) as stage:
                hashes = move_stage(move, stage, self.sizes[which[run]].tolist())
            yield run, hashes

    @contextlib.contextmanager
    def _staged(self, which: Positions) -> Iterator[memoryview]:
        """These blocks, copied from the device."""
        self._ready.wait(self._deadline)
        stage = self._channel.take_stage(self._deadline)
        try:
            self._reserve(stage, sizes := self.sizes[which])
            self._start_copy(stage, which)
            self._channel.wait(stage.copied)
            yield stage.array.data[: total(sizes)]
        finally:
            self._channel.give_back(stage)

    def _fill(self, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
        """Receives runs into stages, and copies each to the device.

        No copy may start until the caller's stream is ready. Meanwhile this receives ahead into
        more stages, but leaves half of them to other threads.
        """
        stages: deque[Stage] = deque()
        filled: deque[tuple[slice, Hashes]] = deque()  # the run in each, and its hashes

        def copy_filled() -> Iterator[tuple[slice, Hashes]]:
            while filled:
                # Wait here, and not in our stream. A copy queued behind the caller's work could
                # not be cancelled, and would write to the tensors after the deadline.
                self._ready.wait(self._deadline)
                run, _ = filled[0]
                self._start_copy(stages[0], which[run])
                self._channel.give_back(stages.popleft())
                yield filled.popleft()

        try:
            for run in self._runs(which):
                # Waiting for a stage while holding others could deadlock with another thread.
                if (stage := self._channel.take_idle_stage()) is None:
                    yield from copy_filled()
                    stage = self._channel.take_stage(self._deadline)
                stages.append(stage)
                self._reserve(stage, sizes := self.sizes[which[run]])
                filled.append((run, move_stage(move, stage.array.data, sizes.tolist())))
                if self._ready.reached or 2 * len(stages) >= channel.STAGES:
                    yield from copy_filled()
            yield from copy_filled()
        finally:
            for stage in stages:
                self._channel.give_back(stage)

    def _reserve(self, stage: Stage, sizes: Sizes) -> None:
        size = total(sizes) + len(sizes) * self._extra_bytes
        self._channel.reserve(stage, size, self._deadline)

    def _start_copy(self, stage: Stage, which: Positions) -> None:
        work = self._prepare_copy(stage, which)
        stage.copied = self._channel.new_event()
        self._copies.append(stage.copied)
        self._channel.enqueue(work, stage.copied)

    @abstractmethod
    def _prepare_copy(self, stage: Stage, which: Positions) -> Callable[[], None]:
        """The work for our stream that copies these blocks to or from the stage."""

    def _move(self, nearer_caller: list[Any], nearer_host: list[Any]) -> None:
        """Copies towards the caller's tensors in a get, and towards the host in a put."""
        targets, sources = nearer_caller, nearer_host
        if not self._writable:
            targets, sources = sources, targets
        if len(targets) == 1:
            targets[0].copy_(sources[0], non_blocking=True)
        else:
            sys.modules["torch"]._foreach_copy_(targets, sources)


class DevicePages(DeviceBlocks):
    """A paged cache. A run's row numbers follow its blocks in the stage, to share their copy."""

    def __init__(self, tensors: DeviceTensors, count: int, writable: bool, deadline: Deadline):
        super().__init__(tensors, writable, deadline)
        self._paged: Paged = tensors.given
        self.sizes = _page_sizes(self._paged, count, writable)
        padding = round_up(self._paged.block_bytes, 8) - self._paged.block_bytes  # aligns the index
        self._extra_bytes = padding + self._paged.map.index_bytes
        self._copiers: dict[int, PageCopier] = {}  # by the length of a run, which most runs share

    def _prepare_copy(self, stage: Stage, which: Positions) -> Callable[[], None]:
        rows = self._paged.map.rows(self._paged.ids.take(which))
        stage.array[-rows.nbytes :] = rows.ravel().view(np.uint8)
        return partial(self._copy, stage.tensor, rows)

    def _copy(self, host: Any, rows: RowNumbers) -> None:
        if (copier := self._copiers.get(len(rows))) is None:
            scratch = self._channel.scratch(host.nbytes)
            index = scratch[-rows.nbytes :].view(sys.modules["torch"].int64).view(rows.shape)
            copier = self._copiers[len(rows)] = self._paged.map.copier(scratch, index)
        if self._writable:
            copier.stage.copy_(host, non_blocking=True)
            copier.scatter()
        else:
            copier.stage[-rows.nbytes :].copy_(host[-rows.nbytes :], non_blocking=True)
            host.copy_(copier.gather(), non_blocking=True)


class DeviceViews(DeviceBlocks):
    """One tensor whose first axis is the blocks, or a view or a list of views for each."""

    def __init__(self, tensors: DeviceTensors, count: int, writable: bool, deadline: Deadline):
        super().__init__(tensors, writable, deadline)
        check_count(given := tensors.given, count)
        self._whole = None
        if not isinstance(given, list | tuple):
            self._whole = given
            self.sizes = np.full(count, checked_size(given.nbytes // count) if count else 0, SIZE)
            return
        self._parts: list[Any] = []
        counts: list[int] = []
        part_sizes: list[int] = []
        for parts in parts_in_steps(given, counts, deadline):
            _check_device(parts, tensors.device)
            self._parts += parts
            part_sizes += (part.nbytes for part in parts)
        self.sizes, self._bounds = block_sizes(part_sizes, counts), [0, *accumulate(counts)]

    def _prepare_copy(self, stage: Stage, which: Positions) -> Callable[[], None]:
        return partial(self._copy, stage.tensor, self._pieces(which))

    def _pieces(self, which: Positions) -> list[Any]:
        """Views of bytes, contiguous and flat wherever that can be had."""
        if self._whole is None:
            blocks = (self._parts[self._bounds[n] : self._bounds[n + 1]] for n in which.tolist())
            steps = self._deadline.in_steps(chain.from_iterable(blocks))
            return [piece for parts in steps for part in parts for piece in _segments(part)]
        runs = np.split(which, run_starts(which[1:] == which[:-1] + 1)[1:])
        return [_as_bytes(self._whole[run.item(0) : run.item(-1) + 1]) for run in runs]

    def _copy(self, host: Any, pieces: list[Any]) -> None:
        if len(pieces) == 1 and pieces[0].ndim == 1:
            return self._move(pieces, [host])
        scratch = self._channel.scratch(len(host))
        if self._writable:
            self._move([scratch], [host])
        places = scratch.split([piece.numel() for piece in pieces])
        flat = [n for n, piece in enumerate(pieces) if piece.ndim == 1]
        if flat:
            self._move([pieces[n] for n in flat], [places[n] for n in flat])
        for piece, place in zip(pieces, places, strict=True):
            # A strided piece goes by itself. Among the flat ones, it would make torch give up its
            # single kernel for the batch, and launch one for each.
            if piece.ndim > 1:
                self._move([piece], [place.view(piece.shape)])
        if not self._writable:
            self._move([scratch], [host])
        return None


def _page_sizes(paged: Paged, count: int, writable: bool) -> Sizes:
    """Checks the pages for this call, and returns the size of each block."""
    check_count(paged, count)
    if writable:
        paged.check_writable()
    return np.full(count, paged.block_bytes, SIZE)


def _check_device(parts: list[Any], device: Any) -> None:
    if any(getattr(part, "device", None) != device for part in parts):
        raise TypeError(f"the first buffer is a tensor on {device}, so all the others must be")


def _segments(piece: Any) -> list[Any]:
    """Splits a strided view, such as `cache[:, block]`, into contiguous ones if they are few."""
    inner = piece
    while not inner.is_contiguous():
        inner = inner[0]
    outer = piece.shape[: piece.ndim - inner.ndim]
    if not outer or math.prod(outer) > _MAX_SEGMENTS:
        return [_as_bytes(piece)]
    return [_as_bytes(piece[index]) for index in np.ndindex(outer)]


def _as_bytes(tensor: Any) -> Any:
    """Flat if the tensor is contiguous, and else of more than one dimension."""
    byte = sys.modules["torch"].uint8
    if not tensor.is_contiguous():
        return tensor.detach().unsqueeze(-1).view(byte)
    if tensor.dtype is byte and tensor.stride() == (1,):
        return tensor
    return tensor.detach().as_strided([tensor.numel()], [1]).view(byte)
