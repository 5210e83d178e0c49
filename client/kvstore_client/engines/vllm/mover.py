"""Moves one worker's blocks between its cache and the store, in threads.

The device runs behind the thread that launches its work. A save waits for it to finish the step
that fills the blocks. A load need not wait, as vLLM gives it only blocks that no step still uses.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvstore import Keys
from kvstore.keys import MAX_MIXED_PROMPTS
from kvstore_client import Client, Paged
from kvstore_client.buffers.channel import channel_for
from kvstore_client.engines.common import CALL_BYTES
from kvstore_client.engines.vllm.messages import GroupBlocks, Transfer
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
        self.missing = {block for group in blocks for block in group.ids}  # not moved so far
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

    def start(self, move: Callable[..., None], *jobs: TransferJob, after_device: bool) -> None:
        """One call of `move` does all of these jobs."""
        queued = time.monotonic()
        after = self._channel.record_current_stream() if after_device else None

        def run() -> None:
            if after and not self._channel.has_ended(after):
                self._channel.wait(after)
                self._device_ready_at = time.monotonic()  # a long step is not the store's fault
            started, due = time.monotonic(), max(queued, self._device_ready_at)
            if started > due + self._timeout_s and (self._last_failed or not self._awaited):
                return
            try:
                # The client waits for all work on its caller's stream. On the model's stream that
                # would include later steps, so the job gets an idle stream.
                with self._module.stream(self._stream):
                    move(*jobs)
            finally:
                self._last_failed = any(job.missing for job in jobs)
                self._last_job_s = (time.monotonic() - started) / len(jobs)
                for job in jobs:
                    job.seconds = self._last_job_s

        future = self.threads.submit(run)
        for job in jobs:
            job.after, job.future, job.transfer.running = after, future, future


class Mover:
    def __init__(self, client: Client, pages: WorkerCache) -> None:
        self._pages = pages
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
        self._loads.start(lambda _: self_test(self._pages), job, after_device=False)
        return job.future.exception()

    def load(self, transfer: Transfer) -> TransferJob:
        self._loads.start(self._load, job := self._job(transfer), after_device=_LOADS_MUST_WAIT)
        return job

    def save(self, transfers: list[Transfer]) -> list[TransferJob]:
        """The saves of one step. Those that only add a little to their prompts share a put."""
        jobs = list(map(self._job, transfers))
        sharing = list(filter(self._may_share, jobs))
        for start in range(0, len(sharing), MAX_MIXED_PROMPTS):
            together = sharing[start : start + MAX_MIXED_PROMPTS]
            self._saves.start(self._save_together, *together, after_device=True)
        for job in jobs:
            if job not in sharing:
                queue = self._handovers if job.transfer.promised else self._saves
                queue.start(self._save, job, after_device=True)
        return jobs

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
        for blocks in self._calls(job):
            keys, parts = self._in_parts(blocks)
            hit = self._client.get_into(keys, parts)
            ids, whole = np.array(blocks.ids), hit.reshape(len(blocks.ids), -1).all(axis=1)
            job.missing -= {*ids[whole].tolist()}
            job.moved_bytes += int(hit.sum()) * parts.block_bytes
            if not whole.all():
                # A missed block holds anything, and a NaN spoils attention even where it is masked.
                self._pages.clear(blocks.group, ids[~whole])
                break

    def _save(self, job: TransferJob) -> None:
        for blocks in self._calls(job):
            if not self._put([job] * len(blocks.ids), blocks):
                break

    def _may_share(self, job: TransferJob) -> bool:
        """A node admits or refuses a put whole, so a new conversation must go in one of its own."""
        count_bytes = sum(len(ids) * self._pages.block_bytes(group) for group, _, ids in job.blocks)
        return (
            job.transfer.continues
            and not job.transfer.promised
            and count_bytes <= CALL_BYTES // MAX_MIXED_PROMPTS
            and all(map(_depth, job.blocks))
        )

    def _save_together(self, *jobs: TransferJob) -> None:
        """One mixed put for each cache group; see `kvstore.keys.prompts_in`."""
        give_up_at = time.monotonic() + self._timeout_s
        pairs = [(job, blocks) for job in jobs for blocks in job.blocks]
        pairs.sort(key=lambda pair: (pair[1].group, -_depth(pair[1])))
        for group, its in groupby(pairs, lambda pair: pair[1].group):
            shares = list(its)
            spans = Keys.join(blocks.keys for _, blocks in shares)
            owners = [job for job, blocks in shares for _ in blocks.ids]
            ids = [block for _, blocks in shares for block in blocks.ids]
            if not self._put(owners, GroupBlocks(group, spans, ids)):
                break
        for job in jobs:  # or one prompt that the node refuses would fail all the others
            if job.missing and len(jobs) > 1 and time.monotonic() < give_up_at:
                self._save(job)

    def _put(self, owners: list[TransferJob], blocks: GroupBlocks) -> bool:
        """Whether all were stored. `owners` has each block's job."""
        keys, parts = self._in_parts(blocks)
        stored = self._client.put(keys, parts, sent=(sent := np.zeros(len(keys), bool)))
        whole: Any = stored.reshape(len(owners), -1).all(axis=1).tolist()
        sent_parts = sent.reshape(len(owners), -1).sum(axis=1).tolist()
        for job, block, is_stored, count in zip(owners, blocks.ids, whole, sent_parts, strict=True):
            job.moved_bytes += count * parts.block_bytes
            if is_stored:
                job.missing.discard(block)
        return all(whole)

    def _calls(self, job: TransferJob) -> Iterator[GroupBlocks]:
        for group, spans, ids in job.blocks:
            count = max(1, CALL_BYTES // self._pages.block_bytes(group))
            for start in range(0, len(ids), count):
                each, end = len(spans) // len(ids), start + count
                yield GroupBlocks(group, spans[start * each : end * each], ids[start:end])

    def _in_parts(self, blocks: GroupBlocks) -> tuple[Keys, Paged]:
        group, spans, ids = blocks
        return self._pages.parts[group].keys(spans, len(ids)), self._pages.parts_of(group, ids)


def _depth(blocks: GroupBlocks) -> int:
    """Of their first span."""
    return int(blocks.keys.lineage["depth"][:1].sum())
