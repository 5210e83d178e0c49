"""Blocks in a GPU's memory, which sockets and checksums cannot reach.

    get_into:  lane -> pinned stage -> one copy -> scratch on the GPU -> one scatter -> tensors
    put:       the same, backwards

A call is cut into runs that fill a stage. The GPU copies one run, on a stream of ours, while the
next arrives. Nothing here depends on the kind of device, so the tests also run it on CPU tensors.
"""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from kvstore.arrays import Array, batches, run_starts, total
from kvstore_client.buffers import Blocks, as_blocks, check_count, checked_sizes
from kvstore_client.deadline import Deadline

STAGE_BYTES = 16 << 20  # or the largest block, if that is more
STAGES = 12  # for each device and direction: one for each of a call's threads, and some in flight

_MOST_SEGMENTS = 16  # a strided view in more is quicker to copy with a kernel of its own
_POLL_S = 0.0001


class DeviceTensors:
    """A call's tensors, with the point in the caller's stream after which they may be touched."""

    def __init__(self, given: Any, device: Any) -> None:
        self.given, self.device = given, device
        self.ready = _channel(device, False).record_current_stream()


def capture(given: Any) -> Any:
    """Anything not on a device is returned as it is. Call this on the caller's own thread."""
    if (torch := sys.modules.get("torch")) is None:  # whoever has a tensor has imported it
        return given
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, torch.Tensor) and needs_staging(first):
        return DeviceTensors(given, first.device)
    return given


def needs_staging(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


class DeviceBlocks:
    """Like `Blocks`, but its bytes can be reached only through `staged`."""

    def __init__(self, tensors: DeviceTensors, count: int, writable: bool, deadline: Deadline):
        check_count(given := tensors.given, count)
        self._ready, self._writable, self._deadline = tensors.ready, writable, deadline
        self._channel = _channel(tensors.device, writable)
        self._copies: list[Any] = []  # an event for each
        self._whole = None
        if isinstance(given, list | tuple):
            self._blocks = [_checked_pieces(block, tensors.device) for block in given]
            self.sizes = checked_sizes([sum(p.nbytes for p in block) for block in self._blocks])
        else:
            self._whole = given
            self.sizes = checked_sizes([given.nbytes // max(count, 1)] * count)

    def runs(self, which: Array) -> Iterator[slice]:
        return batches(self.sizes[which], STAGE_BYTES)

    @contextlib.contextmanager
    def staged(self, which: Array) -> Iterator[Blocks]:
        """One run in host memory: to be sent, or to be filled and then copied to the device."""
        sizes = self.sizes[which]
        with self._channel.stage(total(sizes), self._deadline) as stage:
            if not self._writable:
                self._copy(stage, which).synchronize()
            yield _split(stage.used.numpy(), sizes)
            if self._writable:
                self._copy(stage, which)

    def finish(self) -> None:
        """Waits until the device has stopped touching the caller's tensors."""
        for event in self._copies:
            event.synchronize()

    def _copy(self, stage: "_Stage", which: Array) -> Any:
        """Starts the run's copy, and returns an event for its end."""
        pieces = self._pieces(which)
        # Not left to the stream: a copy queued behind the caller's work could not be called off.
        while not self._ready.query():
            time.sleep(min(_POLL_S, self._deadline.check()))
        stage.copied = self._channel.new_event()
        self._copies.append(stage.copied)
        self._channel.copy(stage.used, pieces, stage.copied)
        return stage.copied

    def _pieces(self, which: Array) -> list[Any]:
        """Views of bytes, contiguous and flat wherever that can be had."""
        if self._whole is None:
            blocks = map(self._blocks.__getitem__, which.tolist())
            return [part for block in blocks for piece in block for part in _segments(piece)]
        runs = np.split(which, run_starts(which[1:] == which[:-1] + 1)[1:])
        return [_as_bytes(self._whole[run.item(0) : run.item(-1) + 1]) for run in runs]


class Subset:
    """Some of a batch's blocks, at increasing positions."""

    def __init__(self, whole: "Batch", positions: Array) -> None:
        self.whole, self.positions = whole, positions
        self.sizes: Array = whole.sizes.take(positions)


Batch = Blocks | DeviceBlocks | Subset


def as_batch(
    given: Any, count: int, deadline: Deadline, *, writable: bool
) -> Blocks | DeviceBlocks:
    if isinstance(given := capture(given), DeviceTensors):
        return DeviceBlocks(given, count, writable, deadline)
    return as_blocks(given, count, writable=writable)


class _Stage:
    memory: Any = ()  # pinned, and made on first use
    used: Any = None  # the part of it that holds the current run
    copied: Any = None  # an event after the last copy to or from it


class Channel:
    """One direction of one device: a side stream, its stages, and its scratch on the device."""

    def __init__(self, device: Any, to_device: bool) -> None:
        self._torch = sys.modules["torch"]
        self._module = self._torch.get_device_module(device)
        self._device, self._to_device = device, to_device
        self._stream = self._module.Stream(device)
        self._scratch: Any = ()  # one is enough, since a stream's copies run in order
        self._lock = threading.Lock()
        self._stages: queue.SimpleQueue[_Stage] = queue.SimpleQueue()
        for _ in range(STAGES):
            self._stages.put(_Stage())

    def new_event(self) -> Any:
        return self._module.Event()

    def record_current_stream(self) -> Any:
        event = self.new_event()
        event.record(self._module.current_stream(self._device))
        return event

    @contextlib.contextmanager
    def stage(self, size: int, deadline: Deadline) -> Iterator[_Stage]:
        """The stage that has been idle longest. It may be given back with its copy under way."""
        stage = None
        while stage is None:
            with contextlib.suppress(queue.Empty):
                stage = self._stages.get(timeout=deadline.next_wait_s())
        try:
            if stage.copied:
                stage.copied.synchronize()
            if len(stage.memory) < size:
                stage.memory = self._allocate(size, "cpu", pin_memory=self._device.type != "cpu")
            stage.used = stage.memory[:size]
            yield stage
        finally:
            self._stages.put(stage)

    def copy(self, host: Any, pieces: list[Any], done: Any) -> None:
        self.enqueue(lambda: self._copy(host, pieces), done)

    def enqueue(self, work: Callable[[], None], done: Any) -> None:
        with (
            self._lock,
            self._torch.inference_mode(),  # nothing else may write to a tensor that was made in it
            self._torch.accelerator.device_index(self._device.index),  # a new thread starts on 0
            self._module.stream(self._stream),
        ):
            try:
                work()
            finally:
                done.record(self._stream)

    def _copy(self, host: Any, pieces: list[Any]) -> None:
        if len(pieces) == 1 and pieces[0].ndim == 1:
            return self._move(pieces, [host])
        if len(self._scratch) < len(host):
            self._scratch = self._allocate(len(host), self._device)
        scratch = self._scratch[: len(host)]
        if self._to_device:
            self._move([scratch], [host])
        places = scratch.split([piece.numel() for piece in pieces])
        flat = [n for n, piece in enumerate(pieces) if piece.ndim == 1]
        if flat:
            self._move([pieces[n] for n in flat], [places[n] for n in flat])
        for piece, place in zip(pieces, places, strict=True):
            if piece.ndim > 1:  # on its own, as it would slow the others to one kernel each
                self._move([piece], [place.view(piece.shape)])
        if not self._to_device:
            self._move([scratch], [host])
        return None

    def _move(self, nearer_caller: list[Any], nearer_host: list[Any]) -> None:
        targets, sources = nearer_caller, nearer_host
        if not self._to_device:
            targets, sources = sources, targets
        if len(targets) == 1:
            targets[0].copy_(sources[0], non_blocking=True)
        else:
            self._torch._foreach_copy_(targets, sources)

    def _allocate(self, size: int, device: Any, **options: Any) -> Any:
        size = max(size, STAGE_BYTES)
        return self._torch.empty(size, dtype=self._torch.uint8, device=device, **options)


_channel = cache(Channel)


def _checked_pieces(block: Any, device: Any) -> list[Any]:
    pieces = list(block) if isinstance(block, list | tuple) else [block]
    if any(getattr(piece, "device", None) != device for piece in pieces):
        raise TypeError(f"the first buffer is a tensor on {device}, so all the others must be")
    return pieces


def _segments(piece: Any) -> list[Any]:
    """A view such as `cache[:, block]` is a few contiguous ones."""
    inner = piece
    while not inner.is_contiguous():
        inner = inner[0]
    outer = piece.shape[: piece.ndim - inner.ndim]
    if not outer or math.prod(outer) > _MOST_SEGMENTS:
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


def _split(memory: Array, sizes: Array) -> Blocks:
    alike = sizes.min() == sizes.max()
    blocks = memory.reshape(len(sizes), -1) if alike else np.split(memory, sizes.cumsum()[:-1])
    return as_blocks(blocks, len(sizes), writable=True)
