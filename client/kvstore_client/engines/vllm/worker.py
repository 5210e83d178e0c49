"""A worker's half: it starts the transfers that the scheduler plans, and reports how they end."""

from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvstore.names import SEEN, is_name
from kvstore_client import Client
from kvstore_client.engines.vllm.messages import IDLE_WAIT_S, Layout, Report, Shard, Step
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
        if is_name(name := model_name(config)):
            SEEN.learn(name)  # the scheduler's keys bring only its tag

    def register(self, caches: dict[str, torch.Tensor]) -> None:
        if not caches:  # the scheduler refuses such a model
            return
        # With MLA, or fewer KV heads than ranks, neighbouring ranks hold the same bytes.
        rank, replica = divmod(get_tp_group().rank_in_group, self._cache_config.kv_tp_replicas)
        shard = Shard(get_pp_group().rank_in_group, rank)
        pages = Pages(self._config, self._cache_config, caches)
        self._writes = replica == 0
        self._mover = Mover(self._client, pages, shard)
        self._report.layouts = [Layout(shard, tuple(pages.block_bytes), pages.digest)]

    def start_loads(self, step: Step) -> None:
        assert self._mover
        self._watch.epoch = step.epoch
        for load in step.loads:
            start = self._mover.load if self._watch.allows_load(load) else self._mover.skip
            self._loads.append(start(load))

    def start_saves(self, step: Step) -> None:
        assert self._mover
        for save in step.saves:
            if self._writes and self._watch.allows_save(save):
                self._saves.append(self._mover.save(save))
            else:
                self._report.saved.append(self._mover.skip(save).transfer.number)

    def finish_step(self, step: Step) -> KVConnectorTransferResults:
        """Collects the transfers that have ended."""
        if step.idle:
            wait([job.future for job in self._loads + self._saves], IDLE_WAIT_S, FIRST_COMPLETED)
        results = KVConnectorTransferResults()
        for job in self._take_ended(self._loads):
            request_id = job.transfer.request_id
            results.finished_recving.add(request_id)
            self.stats.add(loads=1, failed_loads=int(bool(job.missing)))
            if job.missing:
                self._report.failed.add(request_id)
                if step.resumable:
                    self._invalid |= job.missing
                else:
                    results.failed_recving.add(request_id)
        for job in self._take_ended(self._saves):
            self._report.saved.append(job.transfer.number)
            self.stats.add(failed_saves=int(bool(job.missing)))
        return results

    def take_invalid_blocks(self) -> set[int]:
        invalid, self._invalid = self._invalid, set()
        return invalid

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        if self._watch.epoch_has_ended:
            report.ended_epochs.add(self._watch.epoch)
        return None if report == Report() else report

    def close(self) -> None:
        self._watch.close()
        if self._mover:
            self._mover.close()

    def _take_ended(self, jobs: list[Job]) -> list[Job]:
        ended = [job for job in jobs if job.future.done()]
        for job in ended:
            jobs.remove(job)
            self.stats.add(**job.counts)
            if error := job.future.exception():
                logger.warning_once("kvstore: a transfer failed: %s", repr(error))
        return ended
