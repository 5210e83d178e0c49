"""Notices when a worker's weights or adapters may change, of which vLLM tells no connector.

It wraps the methods that make those changes. It does not alter what they do.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvstore_client.engines.intercept import before
from kvstore_client.engines.vllm.messages import Transfer
from kvstore_client.engines.vllm.naming import adapter_fingerprint
from kvstore_client.engines.vllm.weights import WeightsHasher

# vLLM's own calls to its workers that only read. A readiness probe makes the last one.
_READING_CALLS = (
    "compute_weight_checksums",
    "get_model_inspection",
    "has_incomplete_weight_update",
)


def before_worker_calls(core: Any, notify: Callable[[], object]) -> None:
    """In the scheduler's process. Every update goes this way, and so does a caller's own code."""

    def note_call(method: Any, *_args: Any, **_kwargs: Any) -> None:
        if method not in _READING_CALLS:
            notify()

    before(core, "collective_rpc", note_call)


class UpdateWatcher:
    def __init__(self, config: Any, vllm_worker: Any) -> None:
        self.unverified = False  # the weights may have changed since the scheduler's last check
        self.needs_hashing = False  # they may have changed since they were last hashed
        self._name = self._checked_name = ""
        self._adapters: dict[int, str] = {}  # fingerprints by id, as they were when loaded
        self._versions: dict[str, set[str]] = defaultdict(set)  # all that each name has meant
        self._wrappers = ExitStack()

        worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)
        self._weights = WeightsHasher(vllm_worker)
        # A trainer may write to the weights in any pause or sleep, and each of those calls this.
        self._before(worker, "synchronize_device", self._mark_unverified)
        for method in "reload_weights", "update_weights", "finish_weight_update":
            self._before(worker, method, self._note_update)
        # A trainer's extension of the worker calls the model's own `load_weights`. The load at
        # start-up is over by now, so any further call is an update.
        self._before(get_model_cls(config.model_config), "load_weights", self._note_update)
        self._before(WorkerLoRAManager, "_load_adapter", self._note_adapter)

    def name_weights(self, *, for_check: bool) -> str:
        """Empty if they are the ones that the engine started with."""
        self._name, self.needs_hashing = self._weights.name(), False
        if for_check:
            self._checked_name, self.unverified = self._name, False
        return self._name

    def mark_verified(self) -> None:
        self.unverified = self.needs_hashing = False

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
        # While unverified, another rank's weights may have changed, which changes this rank's KV.
        return self.allows_load(transfer) and not may_be_stale and not self.unverified

    def close(self) -> None:
        self._wrappers.close()

    def _mark_unverified(self, *_args: Any) -> None:
        self.unverified = self.needs_hashing = True

    def _note_update(self, *_args: Any, **_kwargs: Any) -> None:
        self._weights.before_update()
        self._mark_unverified()

    def _note_adapter(self, _manager: Any, lora_request: Any) -> None:
        get_adapter_absolute_path(lora_request.lora_path)  # downloads it, if it is on the hub
        fingerprint = "unreadable"
        with suppress(OSError, ValueError):  # vLLM is about to report it
            fingerprint = adapter_fingerprint(lora_request)
        self._adapters[lora_request.lora_int_id] = fingerprint
        self._versions[lora_request.lora_name].add(fingerprint)

    def _before(self, owner: type, name: str, notify: Callable[..., None]) -> None:
        self._wrappers.callback(before(owner, name, notify))
