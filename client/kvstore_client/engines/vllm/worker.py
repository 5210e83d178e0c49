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
    Layout,
    Loaded,
    Report,
    Saved,
    Shard,
    Step,
    WeightsName,
)
from kvstore_client.engines.vllm.metrics import Stats, logger
from kvstore_client.engines.vllm.mover import Job, Mover
from kvstore_client.engines.vllm.naming import model_name
from kvstore_client.engines.vllm.pages import Pages
from kvstore_client.engines.vllm.watch import Watch


class Worker:
    def __init__(self, config: Any, cache_config: Any, client: Client) -> None:
        self.stats = Stats()
        self._config = config
        self._cache_config = cache_config
        self._client = client
        self._watch = Watch(config)
        self._mover: Mover | None = None
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._report = Report()
        self._invalid: set[int] = set()
        self._weights_check = 0
        self._resumable = self._behind = False
        if is_name(name := model_name(config)):
            SEEN.learn(name)  # the scheduler's keys bring only its tag

    def register(self, caches: dict[str, torch.Tensor]) -> None:
        if not caches:  # the scheduler refuses such a model
            return
        stage, tp_rank = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._rank = stage * self._config.parallel_config.tensor_parallel_size + tp_rank
        # With MLA, or fewer KV heads than ranks, neighbouring ranks hold the same bytes.
        rank, replica = divmod(tp_rank, self._cache_config.kv_tp_replicas)
        shard = Shard(stage, rank)
        pages = Pages(self._config, self._cache_config, caches)
        self._writes = replica == 0
        self._mover = Mover(self._client, pages, shard)
        if error := self._mover.self_test():
            self._report.faults.append(f"rank {self._rank}: {error!r}")
            logger.error("kvstore: this worker failed its self-test", exc_info=error)
            self.stats.add(failed_self_tests=1)
        else:
            self._report.layouts.append(Layout(shard, tuple(pages.paged), pages.digest))

    def end_start_up(self) -> None:
        """vLLM has just waited for the device, which was no pause."""
        self._watch.forget_doubts()

    def begin_step(self, step: Step) -> None:
        """Before the model is launched."""
        assert self._mover
        self._resumable = step.resumable
        asked, self._weights_check = step.weights_check > self._weights_check, step.weights_check
        if asked or (self._watch.unnamed and (step.computes or step.loads)):
            name = self._watch.name_weights(for_check=asked)
            self._report.weights.append(
                WeightsName(self._rank, name, step.number, step.weights_check)
            )
        for load in step.loads:
            start = self._mover.load if self._watch.allows_load(load) else self._mover.skip
            self._loads.append(start(load))

    def end_step(self, step: Step) -> None:
        """After the model is launched, though the device may still be running it."""
        assert self._mover
        for save in step.saves:
            if self._writes and self._watch.allows_save(save):
                self._saves.append(self._mover.save(save))
            else:
                self._mover.skip(save)
                self._report.saved.append(Saved(save.number, whole=not self._writes))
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

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        if self._watch.doubted:
            report.outdated_checks.append(self._weights_check)
        if self._mover and self._mover.is_behind_on_handovers(self._saves) != self._behind:
            self._behind = not self._behind
            report.behind.append((self._rank, self._behind))
        return None if report == Report() else report

    def drain(self) -> None:
        """Returns once nothing touches the cache."""
        wait([job.future for job in self._loads + self._saves])

    def close(self) -> None:
        self._watch.close()
        if self._mover:
            self._mover.close()

    def _take_ended(self, jobs: list[Job]) -> list[Job]:
        ended = [job for job in jobs if job.future.done()]
        for job in ended:
            jobs.remove(job)
            if error := job.future.exception():
                logger.warning_once("kvstore: a transfer failed: %s", repr(error))
        return ended
