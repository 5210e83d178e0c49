"""vLLM's connector interface, passed on to the half that this process has."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvstore_client.engines import common
from kvstore_client.engines.intercept import before, calling_frames, find_on_stack
from kvstore_client.engines.vllm import unsupported
from kvstore_client.engines.vllm.events import Announcer, start_announcer
from kvstore_client.engines.vllm.keeping import KeepRequests
from kvstore_client.engines.vllm.lookup import LookupRunner
from kvstore_client.engines.vllm.media import MediaNamer
from kvstore_client.engines.vllm.messages import StepPlan, WorkerReport
from kvstore_client.engines.vllm.metrics import Metrics, Stats, logger
from kvstore_client.engines.vllm.scheduler import SchedulerHalf, may_save
from kvstore_client.engines.vllm.watch import before_worker_calls
from kvstore_client.engines.vllm.worker import WorkerHalf

_SETTINGS = ("revision", "codec", "always_load", "allow_keep", "trust_media_ids")


class KVStoreConnector(KVConnectorBase_V1, SupportsHMA):
    # A save that is lost costs a later miss, and nothing else.
    requires_kv_delivery = False
    # vLLM then gives a load only blocks that the device has finished with. See mover.py.
    has_unordered_loads = True
    supports_transfer_polling = True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """No: a draft layer's KV depends on the token after its block, which our keys leave out."""
        return False

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        common.log_through(logger)
        client = self._client = common.connect(settings, _SETTINGS)
        self._half: SchedulerHalf | WorkerHalf
        self._announcer: Announcer | None = None
        if role == KVConnectorRole.SCHEDULER:
            unsupported.check(vllm_config, kv_cache_config)
            recompute_failed_loads()
            self._core = find_on_stack(EngineCore)
            trust_ids = common.flag(settings, "trust_media_ids")
            self._lookups = LookupRunner(vllm_config, client, settings)
            self._half = self._scheduler = SchedulerHalf(
                vllm_config,
                kv_cache_config,
                self._lookups,
                MediaNamer(vllm_config, self._core, trust_ids=trust_ids),
                KeepRequests(client, allowed=common.flag(settings, "allow_keep")),
                always_load=settings.get("always_load") is True,
            )
        else:
            self._half = self._worker = WorkerHalf(vllm_config, kv_cache_config, client)

    def shutdown(self) -> None:
        if self._announcer:
            self._announcer.close()
        self._half.close()
        self._client.close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler.bind(kv_cache_manager)
        self._announcer = start_announcer(
            *(self._vllm_config, self._kv_cache_config, kv_cache_manager),
            *(self._client, self._lookups, self._scheduler.epoch),
        )
        if self._core:
            before_worker_calls(self._core, self.reset_cache)
            # Whoever writes to the weights by other means must do this for vLLM's own sake.
            before(self._core, "reset_prefix_cache", lambda *_, **__: self.reset_cache())

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepPlan:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.receive(report)

    def request_finished(self, request: Request, block_ids: Any) -> tuple[bool, Any]:
        reply = self._scheduler.reply_to(request)
        # The announcer remembers tokens, so it gets no request that has opted out of being stored.
        if self._announcer and may_save(request) and (found := self._scheduler.found(request)):
            self._announcer.add(found)
        self._scheduler.remove(request)
        return False, reply  # saves hold their own blocks

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.holds)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.holds.will_free_blocks()

    def reset_cache(self) -> bool:
        """vLLM's sign that the weights may change. Whether they have is for the workers to find."""
        self._scheduler.epoch.mark_unverified()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def on_kv_cache_ready(self) -> None:
        self._worker.end_start_up()

    def unregister_kv_caches(self) -> None:
        self._worker.wait_for_transfers()

    def bind_connector_metadata(self, connector_metadata: StepPlan) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have begun by now, since vLLM calls this only after it has launched the model."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not run until all of its load has arrived."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Blocks are saved whole, after the step, which lets vLLM keep its full CUDA graphs."""

    def wait_for_save(self) -> None:
        self._worker.end_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.collect()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self._worker.take_report()

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return self._half.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Metrics:
        return Metrics(*args)


def recompute_failed_loads() -> None:
    """Makes vLLM compute the blocks of a failed load. Its default is to fail the user's request.

    vLLM reads this setting just after it has made the connector. Under MultiConnector our own
    config is only a copy, so the setting is changed in every config on the call stack.
    """
    for frame in calling_frames():
        config = frame.f_locals.get("vllm_config")
        if isinstance(config, VllmConfig) and config.kv_transfer_config:
            config.kv_transfer_config.kv_load_failure_policy = "recompute"
