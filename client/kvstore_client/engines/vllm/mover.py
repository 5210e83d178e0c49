"""Moves one worker's blocks between its cache and the store, in threads.

The device runs behind the thread that launches its work. A save waits for it to finish the step
that fills the blocks. A load need not wait, as vLLM gives it only blocks that no step still uses.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvstore import Keys
from kvstore_client import Client, Paged
from kvstore_client.buffers.channel import channel_for
from kvstore_client.engines.common import CALL_BYTES
from kvstore_client.engines.vllm.chain import part_keys
from kvstore_client.engines.vllm.messages import GroupBlocks, Shard, Transfer
from kvstore_client.engines.vllm.pages import WorkerCache
from kvstore_client.engines.vllm.self_test import self_test

_LOAD_THREADS = 4
# A vLLM without this hook may give a load blocks that a draft model is still writing.
_LOADS_MUST_WAIT = not hasattr(KVConnectorBase_V1, "has_unordered_loads")


class TransferJob:
    """This worker's part of a transfer. Its thread fills in the outcome."""

    future: Future[None]

    def __init__(self, transfer: Transfer, blocks: list[GroupBlocks]) -> None:
        self.transfer = transfer
        self.blocks = blocks
        self.missing = {block for part in blocks for block in part.ids}  # not moved so far
        self.moved_bytes = 0
        self.seconds = 0.0
        self.after: Any = None  # an event on the device that it must wait for


class _JobQueue:
    """Jobs of one kind, and the threads that run them.

    A job ties up the engine's blocks, so one that has queued for a whole timeout is dropped.

    If a request is waiting for these jobs (`awaited`), they are dropped only after one has failed.
    A store that is merely busy is still quicker than computing. But with one that is down, each job
    in the queue would take its own timeout in turn.
    """

    def __init__(
        self, name: str, threads: int, device: Any, timeout_s: float, *, awaited: bool
    ) -> None:
        self._module, self._channel = torch.get_device_module(device), channel_for(device, False)
        self._stream = self._module.Stream(device)
        self._timeout_s, self._awaited = timeout_s, awaited
        # A new thread starts on device 0.
        self.threads = ThreadPoolExecutor(threads, name, self._module.set_device, (device,))
        self._last_failed = False
        self._device_ready_at = 0.0
        self._last_job_s = 0.0

    def backlog_s(self, jobs: list[TransferJob]) -> float:
        """About how long these will take, leaving out those that still wait for the device."""
        return self._last_job_s * sum(self._channel.has_ended(job.after) for job in jobs)

    def start(
        self, job: TransferJob, move: Callable[[TransferJob], None], *, after_device: bool
    ) -> None:
        queued = time.monotonic()
        job.after = self._channel.record_current_stream() if after_device else None

        def run() -> None:
            if job.after and not self._channel.has_ended(job.after):
                self._channel.wait(job.after)
                self._device_ready_at = time.monotonic()  # a long step is not the store's fault
            started, due = time.monotonic(), max(queued, self._device_ready_at)
            if started > due + self._timeout_s and (self._last_failed or not self._awaited):
                return
            try:
                # The client waits for all work on its caller's stream. On the model's stream that
                # would include later steps, so the job gets an idle stream.
                with self._module.stream(self._stream):
                    move(job)
            finally:
                job.seconds, self._last_failed = time.monotonic() - started, bool(job.missing)
                self._last_job_s = job.seconds

        job.transfer.running = job.future = self.threads.submit(run)


class Mover:
    def __init__(self, client: Client, pages: WorkerCache, shard: Shard) -> None:
        self._pages = pages
        self._shard = shard
        self._client = client
        self._timeout_s = client.deadline().remaining_s
        place = pages.device, self._timeout_s
        self._loads = _JobQueue("kvstore-load", _LOAD_THREADS, *place, awaited=True)
        # One thread each, so that the head of a prompt is stored before its tail.
        self._saves = _JobQueue("kvstore-save", 1, *place, awaited=False)
        self._handovers = _JobQueue("kvstore-handover", 1, *place, awaited=True)

    def self_test(self) -> BaseException | None:
        """What went wrong, if anything. It runs where transfers do."""
        self._pages.wait_for_stream()  # vLLM may still be zeroing the cache
        job = self._job(Transfer(-1, "", []))
        self._loads.start(job, lambda _: self_test(self._pages), after_device=False)
        return job.future.exception()

    def load(self, transfer: Transfer) -> TransferJob:
        self._loads.start(job := self._job(transfer), self._load, after_device=_LOADS_MUST_WAIT)
        return job

    def save(self, transfer: Transfer) -> TransferJob:
        queue = self._handovers if transfer.promised else self._saves
        queue.start(job := self._job(transfer), self._save, after_device=True)
        return job

    def is_behind_on_handovers(self, saves: list[TransferJob]) -> bool:
        """Whether a decoder might give up on a save that joined the queue now."""
        promised = [job for job in saves if job.transfer.promised]
        return self._handovers.backlog_s(promised) > self._timeout_s / 4

    def skip(self, transfer: Transfer) -> TransferJob:
        """A job that has already ended, with nothing moved."""
        job = self._job(transfer)
        transfer.running = job.future = Future()
        job.future.set_result(None)
        return job

    def close(self) -> None:
        self._loads.threads.shutdown(cancel_futures=True)
        self._handovers.threads.shutdown()
        self._saves.threads.shutdown()

    def _job(self, transfer: Transfer) -> TransferJob:
        return TransferJob(transfer, [b for b in transfer.blocks if b.group in self._pages.paged])

    def _load(self, job: TransferJob) -> None:
        for group, keys, blocks in self._calls(job):
            hit = self._client.get_into(keys, blocks)
            job.missing -= {*blocks.ids[hit].tolist()}
            job.moved_bytes += int(hit.sum()) * blocks.block_bytes
            if not hit.all():
                # A missed block holds anything, and a NaN spoils attention even where it is masked.
                self._pages.clear(group, blocks.ids[~hit])
                break

    def _save(self, job: TransferJob) -> None:
        for _, keys, blocks in self._calls(job):
            stored = self._client.put(keys, blocks, sent=(sent := np.zeros(len(keys), bool)))
            job.moved_bytes += int(sent.sum()) * blocks.block_bytes
            job.missing -= {*blocks.ids[stored].tolist()}
            if not stored.all():
                break

    def _calls(self, job: TransferJob) -> Iterator[tuple[int, Keys, Paged]]:
        for group, keys, ids in job.blocks:
            own_keys, blocks = part_keys(keys, self._shard, group), self._pages.paged[group][ids]
            count = max(1, CALL_BYTES // blocks.block_bytes)
            for start in range(0, len(ids), count):
                yield group, own_keys[start : start + count], blocks[start : start + count]
