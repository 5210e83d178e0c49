"""A worker's half: it starts the transfers that the scheduler plans, and reports how they end."""

from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvstore.names import SEEN, is_name
from kvstore_client import Client
from kvstore_client.engines.vllm.messages import (
    IDLE_WAIT_S,
    Loaded,
    Saved,
    Shard,
    StepPlan,
    WeightsName,
    WorkerLayout,
    WorkerReport,
)
from kvstore_client.engines.vllm.metrics import Stats, logger
from kvstore_client.engines.vllm.mover import Mover, TransferJob
from kvstore_client.engines.vllm.naming import model_name
from kvstore_client.engines.vllm.pages import WorkerCache
from kvstore_client.engines.vllm.watch import UpdateWatcher


class WorkerHalf:
    def __init__(self, config: Any, cache_config: Any, client: Client) -> None:
        self.stats = Stats()
        self._config = config
        self._cache_config = cache_config
        self._client = client
        self._watcher = UpdateWatcher(config)
        self._mover: Mover | None = None
        self._loads: list[TransferJob] = []
        self._saves: list[TransferJob] = []
        self._report = WorkerReport()
        self._invalid: set[int] = set()  # blocks that a load left empty, for vLLM to compute
        self._weights_check = 0
        self._resumable = self._behind = False
        if is_name(name := model_name(config)):
            # Keys from the scheduler carry only the model's tag, and metrics need its name.
            SEEN.learn(name)

    def register(self, caches: dict[str, torch.Tensor]) -> None:
        if not caches:  # the scheduler refuses such a model
            return
        stage, tp_rank = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._rank = stage * self._config.parallel_config.tensor_parallel_size + tp_rank
        # With MLA, or fewer KV heads than ranks, neighbouring ranks hold the same bytes.
        rank, replica = divmod(tp_rank, self._cache_config.kv_tp_replicas)
        shard = Shard(stage, rank)
        pages = WorkerCache(self._config, self._cache_config, caches)
        self._writes = replica == 0
        self._mover = Mover(self._client, pages, shard)
        if error := self._mover.self_test():
            self._report.self_test_errors.append(f"rank {self._rank}: {error!r}")
            logger.error("kvstore: this worker failed its self-test", exc_info=error)
            self.stats.add(failed_self_tests=1)
        else:
            self._report.layouts.append(WorkerLayout(shard, tuple(pages.paged), pages.digest))

    def end_start_up(self) -> None:
        """vLLM's start-up waits for the device, which the watcher would take for a pause."""
        self._watcher.mark_verified()

    def begin_step(self, step: StepPlan) -> None:
        """Before the model is launched."""
        assert self._mover
        self._resumable = step.resumable
        asked, self._weights_check = step.weights_check > self._weights_check, step.weights_check
        if asked or (self._watcher.needs_hashing and (step.computes or step.loads)):
            name = self._watcher.name_weights(for_check=asked)
            self._report.weights.append(
                WeightsName(self._rank, name, step.number, step.weights_check)
            )
        for load in step.loads:
            start = self._mover.load if self._watcher.allows_load(load) else self._mover.skip
            self._loads.append(start(load))

    def end_step(self, step: StepPlan) -> None:
        """After the model is launched, though the device may still be running it."""
        assert self._mover
        allowed = []
        for save in step.saves:
            if self._writes and self._watcher.allows_save(save):
                allowed.append(save)
            else:
                self._mover.skip(save)
                self._report.saved.append(Saved(save.number, whole=not self._writes))
        self._saves += self._mover.save(allowed)
        if step.may_wait:
            wait([job.future for job in self._loads + self._saves], IDLE_WAIT_S, FIRST_COMPLETED)

    def collect(self) -> KVConnectorTransferResults:
        """The transfers that have ended. vLLM also polls this between steps, so it never waits."""
        results = KVConnectorTransferResults()
        for job in self._take_ended(self._loads):
            request_id = job.transfer.request_id
            results.finished_recving.add(request_id)
            self.stats.add(loads=1, failed_loads=int(bool(job.missing)))
            self.stats.add(loaded_bytes=job.moved_bytes, load_seconds=job.seconds)
            arrived = sum(len(part.ids) for part in job.blocks) - len(job.missing)
            self._report.loaded.append(Loaded(request_id, not job.missing, arrived, job.seconds))
            if self._resumable:
                self._invalid |= job.missing
            elif job.missing:
                results.failed_recving.add(request_id)
        for job in self._take_ended(self._saves):
            self._report.saved.append(Saved(job.transfer.number, not job.missing))
            self.stats.add(failed_saves=int(bool(job.missing)))
            self.stats.add(saved_bytes=job.moved_bytes, save_seconds=job.seconds)
        return results

    def take_invalid_blocks(self) -> set[int]:
        invalid, self._invalid = self._invalid, set()
        return invalid

    def take_report(self) -> WorkerReport | None:
        report, self._report = self._report, WorkerReport()
        if self._watcher.unverified:
            report.outdated_checks.append(self._weights_check)
        if self._mover and self._mover.is_behind_on_handovers(self._saves) != self._behind:
            self._behind = not self._behind
            report.behind.append((self._rank, self._behind))
        return None if report == WorkerReport() else report

    def wait_for_transfers(self) -> None:
        """Returns once nothing touches the cache."""
        wait([job.future for job in self._loads + self._saves])

    def close(self) -> None:
        self._watcher.close()
        if self._mover:
            self._mover.close()

    def _take_ended(self, jobs: list[TransferJob]) -> list[TransferJob]:
        ended = [job for job in jobs if job.future.done()]
        for job in ended:
            jobs.remove(job)
            if error := job.future.exception():
                logger.warning_once("kvstore: a transfer failed: %s", repr(error), scope="process")
        return ended
