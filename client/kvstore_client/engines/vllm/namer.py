"""Names what each request is computed with, for adapters that run only in vLLM's scheduler.

They cannot ask the workers to hash their weights, as the connector does (epoch.py). So once the
weights may have changed, they have no name for them until the engine restarts.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.model_executor.model_loader.utils import get_model_cls

from kvstore import Namespace
from kvstore_client.engines.intercept import before
from kvstore_client.engines.vllm import naming
from kvstore_client.engines.vllm.media import MediaNamer
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.watch import before_worker_calls

_SLEEP_THAT_DROPS_WEIGHTS = 2


class RequestNamer:
    def __init__(
        self,
        config: Any,
        core: Any,
        *,
        trust_media_ids: bool,
        on_weights_change: Callable[[], object] = lambda: None,
    ) -> None:
        self.weights_may_have_changed = False
        self._config = config
        self._on_weights_change = on_weights_change
        self._adapters: dict[object, str | None] = {}  # None once the fingerprint has changed
        self._media = MediaNamer(config, core, trust_ids=trust_media_ids)
        before_worker_calls(core, self._note_weights_change)
        before(core, "sleep", self._note_sleep)
        before(core, "reset_prefix_cache", self._note_reset)
        before(core, "add_lora", self._adapter_fingerprint)
        before(core, "preprocess_add_request", self._note_request)
        if not envs.VLLM_ENABLE_V1_MULTIPROCESSING:  # its caller can then reach the model directly
            before(get_model_cls(config.model_config), "load_weights", self._note_weights_change)

    def space_of(self, request: Any, engine_space: Namespace) -> Namespace | None:
        """Adds the request's salt and adapter. None if something of the request's has no name.

        For a request with an adapter, this looks at the adapter's files.
        """
        if request.prompt_embeds is not None or request.resumable:
            return None
        if not self._media.can_share(request):
            return None
        adapter = ""
        if lora := request.lora_request:
            if not (fingerprint := self._adapter_fingerprint(lora)):
                return None
            adapter = naming.adapter_name(self._config, fingerprint)
        return replace(engine_space, salt=request.cache_salt, lora=adapter)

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

    def _note_request(self, request: Any) -> None:
        """In vLLM's input thread, so an adapter is fingerprinted before a worker can load it."""
        if request.lora_request:
            self._adapter_fingerprint(request.lora_request)

    def _note_reset(self, *_args: Any, **_kwargs: Any) -> None:
        """A caller that has once reached the weights can write to them unseen, and then resets."""
        if self.weights_may_have_changed or not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            self._note_weights_change()

    def _note_sleep(self, level: int = 1, *_args: Any, **_kwargs: Any) -> None:
        if level >= _SLEEP_THAT_DROPS_WEIGHTS:
            self._note_weights_change()

    def _note_weights_change(self, *_args: Any, **_kwargs: Any) -> None:
        logger.warning_once(
            "kvstore: the weights may have changed, so this engine shares nothing until a restart",
            scope="process",
        )
        self.weights_may_have_changed = True
        self._on_weights_change()
