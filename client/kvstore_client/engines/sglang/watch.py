"""Notices when the weights change, of which SGLang tells no back end.

It wraps the methods that make those changes. It does not alter what they do.
"""

from functools import cache
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_executor.weight_checker import WeightChecker
from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterReal

from kvstore_client.engines.intercept import before, calling_frames

_UPDATES = (
    "begin_weight_update",  # also before a transport that writes to the weights by itself
    "load_weights_from_distributed",
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
)
_ATTACH_WHILE_SERVING = "attach_hicache_storage_wrapped"  # a method of SGLang's scheduler


class UpdateWatcher:
    def __init__(self) -> None:
        callers = (frame.f_code.co_name for frame in calling_frames())
        self.began_late = _ATTACH_WHILE_SERVING in callers  # and so may have missed an update
        self._updated = False
        for method in _UPDATES:
            before(WeightUpdater, method, self._note_update)
        before(WeightChecker, "_reset_tensors", self._note_update)
        before(_TorchMemorySaverAdapterReal, "pause", self._note_release)

    def weights_have_changed(self) -> bool:
        changes = context.get_context().overrides_log()
        return self._updated or any(
            "model_path" in fields or "weight_version" in fields for _, fields in changes
        )

    def _note_update(self, *_args: Any, **_kwargs: Any) -> None:
        self._updated = True

    def _note_release(self, _saver: Any, tag: str) -> None:
        """Weights that are released with no backup come back as whatever the memory holds."""
        backed_up = context.get_exec().features.enable_weights_cpu_backup
        if tag == GPU_MEMORY_TYPE_WEIGHTS and not backed_up:
            self._updated = True


@cache
def watcher() -> UpdateWatcher:
    """One for the life of the process, since a back end can be detached and attached again."""
    return UpdateWatcher()
