"""LMCache's own connector, with a label on each request that says what it is computed with.

LMCache's keys leave out the weights, most settings and the LoRA, and our plugin in its server
cannot see them. The label (lmcache_labels.py) keeps chunks apart in LMCache's RAM as well.
"""

import uuid
from dataclasses import replace
from typing import Any

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.engine.core import EngineCore

from kvstore import Namespace
from kvstore_client.engines import common, lmcache_labels
from kvstore_client.engines.identity import digest
from kvstore_client.engines.intercept import find_on_stack
from kvstore_client.engines.vllm import kernels, naming, unsupported
from kvstore_client.engines.vllm.connector import recompute_failed_loads
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.namer import RequestNamer
from kvstore_client.engines.vllm.scheduler import may_save

_PREFIX = "kvstore."
_SETTINGS = ("kvstore.revision", "kvstore.trust_media_ids")


class KVStoreLMCacheConnector(LMCacheMPConnector):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role != KVConnectorRole.SCHEDULER:
            _name_model(self.worker_adapter, vllm_config)
            return
        _name_model(self.scheduler_adapter, vllm_config)
        settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        common.refuse_unknown((name for name in settings if name.startswith(_PREFIX)), _SETTINGS)
        unsupported.check(vllm_config, kv_cache_config)
        recompute_failed_loads()
        space = naming.namespace(vllm_config, settings.get("kvstore.revision"), "kvstore.revision")
        core = find_on_stack(EngineCore)
        self._space = replace(space, layout=digest((space.layout, kernels.of_workers(core))))
        common.log_through(logger)
        _log_settings(self._space, vllm_config)
        self._namer = RequestNamer(
            vllm_config,
            core,
            trust_media_ids=common.flag(settings, "kvstore.trust_media_ids"),
            on_weights_change=self._go_private,
        )

    def _get_or_create_request_tracker(self, request: Any) -> Any:
        known = self.request_trackers.get(request.request_id)
        tracker = super()._get_or_create_request_tracker(request)
        if tracker is not known:
            space = self._namer.space_of(request, self._space)
            tracker.cache_salt = lmcache_labels.label(space) if space else self._unique_label()
            if not space or not may_save(request):
                tracker.max_offload_tokens = 0
        return tracker

    def _unique_label(self) -> str:
        return lmcache_labels.label(replace(self._space, part=uuid.uuid4().hex))

    def _go_private(self) -> None:
        self._space = replace(self._space, part=uuid.uuid4().hex)
        for tracker in self.request_trackers.values():  # these would mix old and new weights
            tracker.cache_salt, tracker.max_offload_tokens = self._unique_label(), 0


def _log_settings(space: Namespace, config: Any) -> None:
    """The plugin describes the cache to the store, but knows these only by their hash."""
    fields = common.for_log(naming.described(config))
    logger.info("kvstore: vllm settings %s: %s", lmcache_labels.settings_hash(space), fields)


def _name_model(adapter: Any, config: Any) -> None:
    path = adapter.model_name
    interleaving = path.removeprefix(config.model_config.model)  # LMCache's own suffix, if any
    adapter.model_name = lmcache_labels.model_text(path, naming.model_name(config) + interleaving)


# MultiConnector finds the class behind a child's metrics by its name alone.
KVConnectorFactory.register_connector(
    "KVStoreLMCacheConnector", __name__, "KVStoreLMCacheConnector"
)
