"""Lookups, loads and saves. Each runs in a thread, and ends by putting its outcome in a queue."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from queue import SimpleQueue
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, Namespace
from kvstore.arrays import Mask
from kvstore_client import Client, Paged
from kvstore_client.deadline import Deadline
from kvstore_client.engines.common import in_calls
from kvstore_client.engines.vllm.backoff import Backoff
from kvstore_client.engines.vllm.namer import RequestNamer
from kvstore_client.engines.vllm.offloading.keys import Chunking, RequestKeys, Run, needs_all
from kvstore_client.threads import surviving

_THREADS = 4  # for each of the three kinds of work, so that none waits behind another


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: Any
    may_save: bool
    keys: RequestKeys | None = None  # the first thread that needs them makes them
    # Only the scheduler's thread writes the rest.
    stored: set[bytes] | None = None  # vLLM's keys that the store has; None until it has answered
    looked_up: list[Run] = field(default_factory=list)  # so that a load need not make keys again
    asking: bool = False
    first_asked: dict[int, bytes] = field(default_factory=dict)  # by group, since the lookup began
    offered: set[bytes] = field(default_factory=set)  # the hits that vLLM has been told of
    spent: set[bytes] = field(default_factory=set)  # those of them from before a load ended
    open_loads: int = 0
    has_failed_load: bool = False

    @property
    def waits(self) -> bool:
        return self.asking or self.open_loads > 0


@dataclass(slots=True)
class Lookup:
    tracked: TrackedRequest
    first_missing: bytes  # the engine has the chunks before this one
    queued_at: float = field(default_factory=monotonic)
    runs: list[Run] = field(default_factory=list)  # all that the store was asked about
    stored: set[bytes] = field(default_factory=set)

    def note(self, run: Run, held: Mask) -> None:
        self.runs.append(run)
        self.stored.update(compress(run.offload_keys, held.tolist()))


@dataclass(slots=True)
class Transfer:
    tracked: TrackedRequest
    job: Any  # vLLM's `TransferJob`
    queued_at: float = field(default_factory=monotonic)
    done: list[bytes] = field(default_factory=list)  # vLLM's keys that were loaded, or are stored
    moved_bytes: int = 0
    seconds: float = 0.0


class Transfers:
    def __init__(
        self,
        client: Client,
        buffer: memoryview,
        namer: RequestNamer,
        space: Namespace,
        chunking: Chunking,
    ) -> None:
        # Once a transfer is in here, nothing touches its slots again. None only wakes the reader.
        self.finished: SimpleQueue[Lookup | Transfer | None] = SimpleQueue()
        self._client = client
        self._slots = Paged([np.asarray(buffer)], range(len(buffer)))
        self._namer = namer
        self._space = space
        self._chunking = chunking
        self._timeout_s = client.deadline().remaining_s
        self._backoff = Backoff()
        self._drop_queued_before = 0.0
        self.lookups = _Workers("lookup", self._look_up, self.finished)
        self.loads = _Workers("load", partial(self._timed, self._load), self.finished)
        self.saves = _Workers("save", partial(self._timed, self._save), self.finished)

    def close(self) -> None:
        """Waits for the calls that have begun, and lets go of vLLM's buffer."""
        self._drop_queued_before = float("inf")
        self._timeout_s = 0.0
        for workers in self.lookups, self.loads, self.saves:
            workers.close()
        vars(self).pop("_slots", None)

    def _keys_of(self, tracked: TrackedRequest) -> RequestKeys | None:
        """None if the request may not share. An adapter's files can change while it runs."""
        if self._namer.weights_may_have_changed:
            return None
        if tracked.keys and not tracked.request.lora_request:
            return tracked.keys
        if not (space := self._namer.space_of(tracked.request, self._space)):
            return None
        tracked.keys = tracked.keys or RequestKeys(space, tracked.request, self._chunking)
        return tracked.keys

    def _look_up(self, lookup: Lookup) -> None:
        timeout_s = lookup.queued_at + self._backoff.limit(self._timeout_s) - monotonic()
        if timeout_s <= 0 or not (keys := self._keys_of(lookup.tracked)):
            return
        runs = [(group, keys.chunks(group)) for group in self._chunking.groups]
        deadline = Deadline(timeout_s)
        cached_tokens = keys.end_token(lookup.first_missing) - 1
        sparse = [run for group, run in runs if not needs_all(group)]
        for group, run in runs:
            if needs_all(group):
                size, held = group.tokens_per_chunk, np.zeros(len(run.keys), bool)
                cached = cached_tokens // size
                matched = self._client.match(run.keys, cached=cached, held=held, timeout=deadline)
                lookup.note(run, held)
                if self._chunking.has_tails:
                    # A prompt that ended here may also have been continued, by one whole chunk.
                    last = max(matched, cached) * size
                    span = max(last - size, 0), last + size
                    sparse += [keys.tails(each, *span) for each, _ in runs]
        if sparse:
            run = _joined(sparse)
            lookup.note(run, self._client.contains(run.keys, timeout=deadline))
        if deadline.remaining_s > 0:
            self._backoff.end()
        else:
            self._backoff.begin()

    def _timed(self, move: Callable[[Transfer, RequestKeys], None], transfer: Transfer) -> None:
        began = monotonic()
        if transfer.queued_at > self._drop_queued_before and (
            keys := self._keys_of(transfer.tracked)
        ):
            move(transfer, keys)
        transfer.seconds = monotonic() - began

    def _load(self, transfer: Transfer, _keys: RequestKeys) -> None:
        run = _joined(transfer.tracked.looked_up).only({*transfer.job.keys})
        self._move(transfer, self._client.get_into, run)

    def _save(self, transfer: Transfer, keys: RequestKeys) -> None:
        """One put for each group, since the node takes a put for a run of one prompt."""
        stored = transfer.tracked.stored or set()
        transfer.done += (key for key in transfer.job.keys if key in stored)
        for run in keys.runs([*set(transfer.job.keys).difference(transfer.done)]):
            if not self._move(transfer, self._client.put, run):
                break

    def _move(self, transfer: Transfer, call: Callable[..., Mask], run: Run) -> bool:
        def watched(keys: Keys, blocks: Paged) -> Mask:
            deadline = self._client.deadline()
            moved = call(keys, blocks, timeout=deadline)
            if deadline.remaining_s <= 0 and not moved.all():
                # Each transfer in the queues would hold its slots for another whole timeout.
                self._drop_queued_before = max(self._drop_queued_before, monotonic())
                self._backoff.begin()
            return moved

        slot_of = dict(zip(transfer.job.keys, transfer.job.chunk_ids.tolist(), strict=True))
        slots = self._slots[[slot_of[key] for key in run.offload_keys]]
        moved = in_calls(watched, run.keys, slots, slots.block_bytes)
        transfer.done += compress(run.offload_keys, moved.tolist())
        transfer.moved_bytes += int(moved.sum()) * slots.block_bytes
        return bool(moved.all())


def _joined(runs: list[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    return Run(
        [key for run in runs for key in run.offload_keys], Keys.join(run.keys for run in runs)
    )


class _Workers:
    """Threads that start at once and stay. A pool would start one in the scheduler's step."""

    def __init__(self, name: str, work: Callable[[Any], None], finished: SimpleQueue[Any]) -> None:
        self._queue: SimpleQueue[Lookup | Transfer | None] = SimpleQueue()
        self.submit = self._queue.put

        def serve() -> None:
            while task := self._queue.get():
                with surviving(f"the offloading tier's {name}"):  # vLLM waits for every outcome
                    work(task)
                finished.put(task)

        self._threads = [
            threading.Thread(target=serve, name=f"kvstore-{name}", daemon=True)
            for _ in range(_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
