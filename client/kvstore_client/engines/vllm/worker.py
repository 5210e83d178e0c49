"""A worker's half: it starts the transfers that the scheduler plans, and reports how they end."""

from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvstore.names import SEEN, is_name
from kvstore_client import Client
from kvstore_client.engines.intercept import find_on_stack
from kvstore_client.engines.vllm.messages import (
    IDLE_WAIT_S,
    Loaded,
    Saved,
    StepPlan,
    WeightsName,
    WorkerLayout,
    WorkerReport,
)
from kvstore_client.engines.vllm.metrics import Stats, logger
from kvstore_client.engines.vllm.mover import Mover, TransferJob
from kvstore_client.engines.vllm.naming import model_name
from kvstore_client.engines.vllm.pages import Rank, WorkerCache
from kvstore_client.engines.vllm.watch import UpdateWatcher


class WorkerHalf:
    """Make it within a call from vLLM's worker, since that is the only way to reach the model."""

    def __init__(self, config: Any, cache_config: Any, client: Client) -> None:
        self.stats = Stats()
        self._config = config
        self._cache_config = cache_config
        self._client = client
        self._vllm_worker = find_on_stack(
            resolve_obj_by_qualname(config.parallel_config.worker_cls)
        )
        self._watcher = UpdateWatcher(config, self._vllm_worker)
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
        models = [self._vllm_worker.get_model()]
        if self._config.speculative_config and (draft := self._vllm_worker.get_draft_model()):
            models.append(draft)
        pages = WorkerCache(self._config, self._cache_config, caches, Rank(stage, tp_rank), models)
        self._writes = pages.writes
        self._mover = Mover(self._client, pages)
        if error := self._mover.self_test():
            self._report.self_test_errors.append(f"rank {self._rank}: {error!r}")
            logger.error("kvstore: this worker failed its self-test", exc_info=error)
            self.stats.add(failed_self_tests=1)
        else:
            self._report.layouts.append(WorkerLayout(stage, [*pages.parts.values()], pages.fields))

    def end_start_up(self) -> None:
        """vLLM's start-up waits for the device, which the watcher would take for a pause."""
        self._watcher.mark_verified()

    def begin_step(self, step: StepPlan) -> None:
        """Before the model is launched."""
        assert self._mover
        self._resumable, self._client.cache_tag = step.resumable, step.cache_tag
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
