"""The client's way to one GPU. A *channel* serves one direction of one device.

It has a CUDA stream of its own, so that its copies run beside the model. It has *stages*: buffers
of pinned host memory, which a socket can fill and the GPU can copy from. And it has *scratch*
memory on the device, where a stage's bytes land before they are scattered to the caller's tensors.

Every call into CUDA is made here, by two rules. It runs under the channel's device, because a new
thread starts on device 0, and a call there would create a context that takes hundreds of MiB. And a
wait puts its thread to sleep, because CUDA's default is to spin on a core that the engine needs.
"""

import contextlib
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from kvstore.arrays import Bytes
from kvstore_client.buffers.shared import shared_buffer
from kvstore_client.deadline import Deadline
from kvstore_client.threads import submit

STAGE_BYTES = 16 << 20  # or the largest block, if that is more
STAGES = 12  # one for each of a call's threads, and some in flight


class Stage:
    memory: "Future[Any] | None" = None  # pinned, and made on first use
    capacity = 0  # the bytes of that
    tensor: Any = None  # the part of it that holds the current run
    array: Bytes  # the same part
    copied: Any = None  # an event after the last copy to or from it


class Channel:
    def __init__(self, device: Any, to_device: bool) -> None:
        self._torch, self._to_device = sys.modules["torch"], to_device
        self._device, self._module = device, self._torch.get_device_module(device)
        # Tests stage CPU tensors too. That module has no guard, pinning or choice of events.
        self._is_gpu = self._module is not self._torch.cpu
        with self._on_device():
            self._stream = self._module.Stream(device)
        self._scratch: Any = None  # one is enough, since a stream's copies run in order
        self._lock = threading.Lock()
        self._waiters = ThreadPoolExecutor(STAGES, "kvstore-stream")
        self._pinner = ThreadPoolExecutor(1, "kvstore-pin")
        self._stages: queue.SimpleQueue[Stage] = queue.SimpleQueue()
        for _ in range(STAGES):
            self._stages.put(Stage())

    def new_event(self) -> Any:
        with self._on_device():
            return self._module.Event(blocking=True) if self._is_gpu else self._module.Event()

    def record_current_stream(self) -> Any:
        event = self.new_event()
        with self._on_device():
            event.record(self._module.current_stream(self._device))
        return event

    def has_ended(self, event: Any) -> bool:
        with self._on_device():
            return bool(event.query())

    def wait(self, event: Any) -> None:
        """Waits with no deadline. For an event of the caller's stream, use `wait_in_thread`."""
        with self._on_device():
            event.synchronize()

    def wait_in_thread(self, event: Any) -> "Future[None] | None":
        """A future for the event, as CUDA's own wait has no timeout. None if it has ended."""
        if self.has_ended(event):
            return None
        return submit(self._waiters, lambda: self.wait(event))

    def take_stage(self, deadline: Deadline) -> Stage:
        """Waits for a stage, and gives the one that has been idle longest."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._stages.get(timeout=deadline.next_wait_s())

    def take_idle_stage(self) -> Stage | None:
        with contextlib.suppress(queue.Empty):
            return self._stages.get_nowait()
        return None

    def give_back(self, stage: Stage) -> None:
        """Its copy may still be under way: `reserve` makes the next user wait for that."""
        self._stages.put(stage)

    def reserve(self, stage: Stage, size: int, deadline: Deadline) -> None:
        """Makes the stage ready for a run of this size, once its last copy has ended."""
        if stage.copied:
            self.wait(stage.copied)
        if stage.memory is None or stage.capacity < size or _has_failed(stage.memory):
            # Pinning touches every page and cannot be interrupted, so another thread does it.
            # If this call gives up, the stage's next user gets the memory.
            stage.capacity, stage.tensor = max(size, STAGE_BYTES), None
            stage.memory = submit(self._pinner, partial(self._pin, stage.capacity))
        if stage.tensor is None or stage.tensor.nbytes != size:
            stage.tensor = _result(stage.memory, deadline)[:size]
            stage.array = stage.tensor.numpy()

    def scratch(self, size: int) -> Any:
        """Memory on the device. Call this only from within the `work` of `enqueue`."""
        if self._scratch is None or self._scratch.nbytes < size:
            self._scratch = None  # first, so that the old and the new need not both fit
            self._scratch = self._allocate(max(size, STAGE_BYTES), self._device)
        return self._scratch[:size]

    def enqueue(self, work: Callable[[], None], done: Any) -> None:
        """Runs `work`, which launches copies on our stream, and records `done` behind them."""
        with (
            self._lock,
            # An engine makes its cache in this mode, and torch refuses writes to it from outside.
            self._torch.inference_mode(),
            self._on_device(),
            self._module.stream(self._stream),
        ):
            try:
                work()
            finally:
                done.record(self._stream)

    def _on_device(self) -> Any:
        return self._module.device(self._device) if self._is_gpu else contextlib.nullcontext()

    def _pin(self, size: int) -> Any:
        """A put's stage is a shared buffer, unless the host will not make one or CUDA pin it."""
        if not self._to_device:
            with contextlib.suppress(OSError):
                buffer = shared_buffer(size)
                if not self._is_gpu or self._register(buffer):
                    return self._torch.from_numpy(buffer)
        return self._allocate(size, "cpu", pin_memory=self._is_gpu)

    def _register(self, buffer: Bytes) -> bool:
        """CUDA reports a failure again at the thread's next kernel. This thread launches none."""
        address = buffer.ctypes.data
        with self._on_device():
            if int(self._module.cudart().cudaHostRegister(address, buffer.nbytes, 0)):
                return False
        weakref.finalize(buffer, self._unregister, address).atexit = False
        return True

    def _unregister(self, address: int) -> None:
        with self._on_device():
            self._module.cudart().cudaHostUnregister(address)

    def _allocate(self, size: int, device: Any, **options: Any) -> Any:
        with self._on_device():
            return self._torch.empty(size, dtype=self._torch.uint8, device=device, **options)


@cache
def channel_for(device: Any, to_device: bool) -> Channel:
    """Each direction has its own, so that a load never waits behind a save."""
    return Channel(device, to_device)


class StreamPoint:
    """A point in the calling thread's current stream, which any thread can then wait for."""

    def __init__(self, channel: Channel) -> None:
        self._waiting = channel.wait_in_thread(channel.record_current_stream())

    @property
    def reached(self) -> bool:
        return self._waiting is None or self._waiting.done()

    def wait(self, deadline: Deadline) -> None:
        if self._waiting:
            _result(self._waiting, deadline)


def _has_failed(future: Future[Any]) -> bool:
    return future.cancelled() or (future.done() and future.exception() is not None)


def _result(future: Future[Any], deadline: Deadline) -> Any:
    while True:
        try:
            return future.result(deadline.next_wait_s())
        except CancelledError:
            raise TimeoutError("no thread was free to wait for the GPU") from None
        except TimeoutError:
            deadline.check()
