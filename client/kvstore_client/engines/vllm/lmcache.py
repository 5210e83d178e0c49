"""LMCache's own connector, with a label on each request that says what it is computed with.

LMCache's keys leave out the weights, most settings and the LoRA, and our plugin in its server
cannot see them. The label (lmcache_labels.py) keeps chunks apart in LMCache's RAM as well.
"""

import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.v1.engine.core import EngineCore

from kvstore_client.engines import common, lmcache_labels
from kvstore_client.engines.identity import digest
from kvstore_client.engines.intercept import before, find_on_stack
from kvstore_client.engines.vllm import naming, unsupported
from kvstore_client.engines.vllm.connector import recompute_failed_loads
from kvstore_client.engines.vllm.media import MediaNamer
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.pages import kernel_family
from kvstore_client.engines.vllm.scheduler import may_save
from kvstore_client.engines.vllm.watch import before_worker_calls

_PREFIX = "kvstore."
_SETTINGS = ("kvstore.revision", "kvstore.trust_media_ids")
_SLEEP_THAT_DROPS_WEIGHTS = 2


class KVStoreLMCacheConnector(LMCacheMPConnector):
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role != KVConnectorRole.SCHEDULER:
            self.worker_adapter.model_name += lmcache_labels.MODEL_SUFFIX
            return
        self.scheduler_adapter.model_name += lmcache_labels.MODEL_SUFFIX
        settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        common.refuse_unknown((name for name in settings if name.startswith(_PREFIX)), _SETTINGS)
        unsupported.check(vllm_config, kv_cache_config)
        recompute_failed_loads()
        space = naming.namespace(vllm_config, settings.get("kvstore.revision"), "kvstore.revision")
        self._space = replace(space, layout=digest((space.layout, _kernels(vllm_config))))
        self._adapters: dict[object, str | None] = {}  # None once the fingerprint has changed

        core = find_on_stack(EngineCore)
        trust_ids = common.flag(settings, "kvstore.trust_media_ids")
        self._media = MediaNamer(vllm_config, core, trust_ids=trust_ids)
        before_worker_calls(core, self._go_private)
        before(core, "sleep", self._note_sleep)
        before(core, "add_lora", self._adapter_fingerprint)
        before(core, "reset_prefix_cache", self._note_reset)
        if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:  # its caller can then reach the model directly
            before(get_model_cls(vllm_config.model_config), "load_weights", self._go_private)

    def _get_or_create_request_tracker(self, request: Any) -> Any:
        known = self.request_trackers.get(request.request_id)
        tracker = super()._get_or_create_request_tracker(request)
        if tracker is not known:
            label = self._label(request)
            tracker.cache_salt = label or self._unique_label()
            if not label or not may_save(request):
                tracker.max_offload_tokens = 0
        return tracker

    def _label(self, request: Any) -> str | None:
        """None if something that the request's cache depends on has no name."""
        if request.prompt_embeds is not None or request.resumable:
            return None
        if not self._media.can_share(request):
            return None
        space = replace(self._space, salt=request.cache_salt)
        if lora := request.lora_request:
            if not (fingerprint := self._adapter_fingerprint(lora)):
                return None
            space = replace(space, lora=naming.adapter_name(self._vllm_config, fingerprint))
        return lmcache_labels.label(space)

    def _unique_label(self) -> str:
        return lmcache_labels.label(replace(self._space, part=uuid.uuid4().hex))

    def _adapter_fingerprint(self, lora_request: Any) -> str | None:
        """None if the engine may hold other content for this adapter than its files have now."""
        with suppress(OSError, ValueError):  # it is yet to be downloaded, or vLLM will report it
            found = naming.adapter_fingerprint(lora_request)
            # Workers know an adapter by its id, and the prefix cache by its name and path.
            names = lora_request.lora_int_id, (lora_request.lora_name, lora_request.lora_path)
            if {self._adapters.setdefault(name, found) for name in names} == {found}:
                return found
            self._adapters |= dict.fromkeys(names)
        return None

    def _note_reset(self, *_args: Any, **_kwargs: Any) -> None:
        """A caller that has once reached the weights can write to them unseen, and then resets."""
        if self._space.part or not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            self._go_private()

    def _note_sleep(self, level: int = 1, *_args: Any, **_kwargs: Any) -> None:
        if level >= _SLEEP_THAT_DROPS_WEIGHTS:
            self._go_private()

    def _go_private(self, *_args: Any, **_kwargs: Any) -> None:
        logger.warning_once(
            "kvstore: the weights may have changed, so this engine shares nothing until a restart",
            scope="process",
        )
        self._space = replace(self._space, part=uuid.uuid4().hex)
        for tracker in self.request_trackers.values():  # these would mix old and new weights
            tracker.cache_salt, tracker.max_offload_tokens = self._unique_label(), 0


def _kernels(config: Any) -> Any:
    """What decides the order of a chunk's bytes, as far as the scheduler can see it."""
    return (
        kernel_family(),
        config.attention_config.backend,
        config.cache_config.kv_cache_layout,
        envs.VLLM_SSM_CONV_STATE_LAYOUT,
    )


# MultiConnector finds the class behind a child's metrics by its name alone.
KVConnectorFactory.register_connector(
    "KVStoreLMCacheConnector", __name__, "KVStoreLMCacheConnector"
)
