"""Moves one worker's blocks between its cache and the store, in threads."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from kvstore_client import Client
from kvstore_client.engines.common import CALL_BYTES
from kvstore_client.engines.vllm.chain import part_keys
from kvstore_client.engines.vllm.messages import Blocks, Shard, Transfer
from kvstore_client.engines.vllm.pages import Pages

_LOAD_THREADS = 4


class Job:
    """This worker's part of a transfer. Its thread fills in the outcome."""

    future: Future[None]

    def __init__(self, transfer: Transfer, blocks: list[Blocks]) -> None:
        self.transfer = transfer
        self.blocks = blocks
        self.missing = {block for part in blocks for block in part.ids}  # not moved so far
        self.counts: dict[str, float] = defaultdict(float)
        self.queued = time.monotonic()


class Mover:
    def __init__(self, client: Client, pages: Pages, shard: Shard) -> None:
        self._pages = pages
        self._shard = shard
        self._device = torch.get_device_module(pages.device)
        self._timeout_s = client.deadline().remaining_s
        self._client = client
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "kvstore-load")
        self._saver = ThreadPoolExecutor(1, "kvstore-save")  # one, so that heads arrive first
        self._last_load_failed = False

    def load(self, transfer: Transfer) -> Job:
        return self._start(self._loaders, self._load, transfer)

    def save(self, transfer: Transfer) -> Job:
        return self._start(self._saver, self._save, transfer)

    def skip(self, transfer: Transfer) -> Job:
        """A job that has already ended, with nothing moved."""
        job = self._job(transfer)
        transfer.running = job.future = Future()
        job.future.set_result(None)
        return job

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)
        self._saver.shutdown()

    def _job(self, transfer: Transfer) -> Job:
        return Job(transfer, [b for b in transfer.blocks if b.group in self._pages.block_bytes])

    def _start(
        self, threads: ThreadPoolExecutor, move: Callable[[Job], None], transfer: Transfer
    ) -> Job:
        job = self._job(transfer)
        # The device may still be writing these blocks, for this request or for their last owner.
        written = self._device.Event()
        written.record()

        def run() -> None:
            self._device.set_device(self._pages.device)
            written.synchronize()
            move(job)

        transfer.running = job.future = threads.submit(run)
        return job

    def _load(self, job: Job) -> None:
        # Waiting for a busy store beats computing, but each timing out in turn does not.
        if self._last_load_failed and self._overdue(job):
            return
        started = time.perf_counter()
        for group, keys, ids in self._batches(job):
            hit = self._client.get_into(keys, self._pages.views(group, ids))
            job.missing -= {*np.compress(hit, ids).tolist()}
            job.counts["loaded_bytes"] += int(hit.sum()) * self._pages.block_bytes[group]
            if not hit.all():
                # A missed block holds anything, and a NaN spoils attention even where it is masked.
                self._pages.clear(group, np.compress(~hit, ids).tolist())
                break
        self._last_load_failed = bool(job.missing)
        job.counts["load_seconds"] = time.perf_counter() - started

    def _save(self, job: Job) -> None:
        # A save holds the engine's memory, so a store that falls behind loses some.
        if self._overdue(job):
            return
        started = time.perf_counter()
        for group, keys, ids in self._batches(job):
            deadline = self._client.deadline()
            held = self._client.contains(keys, timeout=deadline)
            if (lacking := ~held).any():
                views = self._pages.views(group, np.compress(lacking, ids).tolist())
                held[lacking] = stored = self._client.put(keys[lacking], views, timeout=deadline)
                job.counts["saved_bytes"] += int(stored.sum()) * self._pages.block_bytes[group]
            job.missing -= {*np.compress(held, ids).tolist()}
            if not held.all():
                break
        job.counts["save_seconds"] = time.perf_counter() - started

    def _overdue(self, job: Job) -> bool:
        return time.monotonic() > job.queued + self._timeout_s

    def _batches(self, job: Job) -> Iterator[Blocks]:
        for group, keys, ids in job.blocks:
            own_keys = part_keys(keys, self._shard, group)
            count = max(1, CALL_BYTES // self._pages.block_bytes[group])
            for start in range(0, len(ids), count):
                yield Blocks(group, own_keys[start : start + count], ids[start : start + count])
