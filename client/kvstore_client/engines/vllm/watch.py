"""Notices when a worker's weights or adapters may change, of which vLLM tells no connector.

It wraps the methods that make those changes. It does not alter what they do.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvstore_client.engines.vllm.messages import Transfer
from kvstore_client.engines.vllm.naming import adapter_fingerprint
from kvstore_client.engines.vllm.weights import Weights


class Watch:
    """Make it within a call from vLLM's worker, since that is the only way to reach the model."""

    def __init__(self, config: Any) -> None:
        self.doubted = False  # the weights may have changed since the scheduler's last check
        self.unnamed = False  # or even since they were last named
        self._name = self._checked_name = ""
        self._adapters: dict[int, str] = {}  # fingerprints by id, as they were when loaded
        self._versions: dict[str, set[str]] = defaultdict(set)  # all that each name has meant
        self._wrappers = ExitStack()

        worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)
        self._weights = Weights(_caller(worker))
        # Every pause and sleep calls this, even one that leaves the caches as they are.
        self._before(worker, "synchronize_device", self._doubt)
        for method in "reload_weights", "update_weights", "finish_weight_update":
            self._before(worker, method, self._note_update)
        # Trainers' worker extensions go straight to the model. Its first load is over by now.
        self._before(get_model_cls(config.model_config), "load_weights", self._note_update)
        self._before(WorkerLoRAManager, "_load_adapter", self._note_adapter)

    def name_weights(self, *, for_check: bool) -> str:
        """Empty if they are the ones that the engine started with."""
        self._name, self.unnamed = self._weights.name(), False
        if for_check:
            self._checked_name, self.doubted = self._name, False
        return self._name

    def forget_doubts(self) -> None:
        self.doubted = self.unnamed = False

    def allows_load(self, transfer: Transfer) -> bool:
        """Whether the transfer's keys name the weights that this worker computes with."""
        adapter = transfer.adapter
        return self._name == self._checked_name and (
            adapter is None
            or self._adapters.get(adapter.id, adapter.fingerprint) == adapter.fingerprint
        )

    def allows_save(self, transfer: Transfer) -> bool:
        # vLLM's own prefix cache goes by an adapter's name, and outlives a change of its content.
        may_be_stale = (
            transfer.adapter is not None
            and transfer.on_cached_prefix
            and bool(self._versions[transfer.adapter.name] - {transfer.adapter.fingerprint})
        )
        # A change in another rank's weights changes this one's KV, and only a check finds that.
        return self.allows_load(transfer) and not may_be_stale and not self.doubted

    def close(self) -> None:
        self._wrappers.close()

    def _doubt(self) -> None:
        self.doubted = self.unnamed = True

    def _note_update(self, *_args: Any, **_kwargs: Any) -> None:
        self._weights.before_update()
        self._doubt()

    def _note_adapter(self, lora_request: Any) -> None:
        get_adapter_absolute_path(lora_request.lora_path)  # downloads it, if it is on the hub
        fingerprint = "unreadable"
        with suppress(OSError, ValueError):  # vLLM is about to report it
            fingerprint = adapter_fingerprint(lora_request)
        self._adapters[lora_request.lora_int_id] = fingerprint
        self._versions[lora_request.lora_name].add(fingerprint)

    def _before(self, owner: type, name: str, notify: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @wraps(method)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
            notify(*args, **kwargs)
            return method(instance, *args, **kwargs)

        setattr(owner, name, wrapper)
        self._wrappers.callback(setattr, owner, name, method)


def _caller(kind: type) -> Any:
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, kind)), None)
