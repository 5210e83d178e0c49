"""A model's namespace, from what is in memory: it may have been trained or merged since loading."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
import transformers

from kvstore import Namespace
from kvstore_client.engines import identity

# What a PEFT layer's output depends on, besides its tensors.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_ADAPTER_PROVENANCE = ("base_model_name_or_path", "inference_mode", "init_lora_weights", "revision")
# The code of these needs no hash: it is known by Transformers' version, or changes only rounding.
_STOCK_PACKAGES = frozenset({"torch", "transformers", *sys.stdlib_module_names})
_HASH_THREADS = 4  # each may hold a copy of a tensor from the GPU


class NamespaceBuilder:
    def __init__(
        self, model: Any, block_tokens: int, name: str | None = None, codec: str | None = None
    ) -> None:
        self.fields: dict[str, Any] = {}  # the settings behind the last namespace, for people
        self._model, self._name = model, name
        self._block_tokens, self._codec = block_tokens, codec
        self._hashes: dict[tuple[Any, ...], str] = {}

    def namespace(self) -> Namespace:
        model, device = self._model, self._model.device.type
        settings = {
            "transformers": transformers.__version__,
            "modules": repr([(name, _describe(module)) for name, module in model.named_modules()]),
            "config": identity.config_digest(model.config),
            "attention": model.config.get_text_config()._attn_implementation,
            "device": device,
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        }
        self.fields = {
            "engine": f"transformers {transformers.__version__}",
            "block_tokens": self._block_tokens,
            **{name: value for name, value in settings.items() if name != "transformers"},
        }
        return Namespace(
            self._name or model.name_or_path or model.config.model_type,
            str(model.dtype).removeprefix("torch."),
            self._block_tokens,
            revision=self._weights(),
            layout=identity.digest(settings),
            lora=identity.digest(self._adapters()),
            codec=self._codec,
        )

    def _weights(self) -> str:
        """Hashes each tensor once, and again whenever it has changed."""
        tensors = tensors_of(self._model)
        stamps = {name: _stamp(tensor) for name, tensor in tensors.items()}
        hashes = {stamp: self._hashes.get(stamp, "") for stamp in stamps.values()}
        changed = {stamp: tensors[name] for name, stamp in stamps.items() if not hashes[stamp]}
        with ThreadPoolExecutor(_HASH_THREADS) as threads:
            hashes.update(zip(changed, threads.map(tensor_hash, changed.values()), strict=True))
        self._hashes = hashes
        return identity.digest({name: hashes[stamp] for name, stamp in stamps.items()})

    def _adapters(self) -> dict[str, Any]:
        configs = {
            name: {k: v for k, v in config.to_dict().items() if k not in _ADAPTER_PROVENANCE}
            for name, config in getattr(self._model, "peft_config", {}).items()
        }
        layers = {
            name: [getattr(module, field, None) for field in _ADAPTER_STATE]
            for name, module in self._model.named_modules()
            if hasattr(type(module), "adapter_layer_names")
        }
        return {"configs": configs, "layers": layers}


def tensors_of(model: Any) -> dict[str, Any]:
    """The state dict, which has quantisers' scales, and the buffers, with RoPE's frequencies."""
    saved = {name: item for name, item in model.state_dict().items() if torch.is_tensor(item)}
    return saved | dict(model.named_buffers())


def tensor_hash(tensor: Any) -> str:
    content = hashlib.sha256(_bytes(tensor).cpu().numpy()).hexdigest()
    return f"{tensor.dtype} {list(tensor.shape)} {content}"


def _describe(module: Any) -> tuple[Any, ...]:
    """What a module computes with besides its tensors: its code, and settings such as `scaling`."""
    settings = [
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str)
        and not name.startswith("_")
        and name != "name_or_path"
    ]
    kind: type = type(module)
    return _code(kind), sorted(settings)


@cache
def _code(kind: type) -> tuple[str, ...]:
    modules = (base.__module__ for base in kind.__mro__)
    own = (name for name in modules if name.partition(".")[0] not in _STOCK_PACKAGES)
    return kind.__qualname__, *map(identity.source, own)


def _stamp(tensor: Any) -> tuple[Any, ...]:
    """A cheap value that changes with a tensor's content, and so says when to hash it again.

    Torch's count of writes is not enough: it misses those through `.data`, which is how PEFT merges
    an adapter. So this also sums the tensor, on its own device.
    """
    raw = _bytes(tensor)
    aligned = len(raw) % 8 == raw.storage_offset() % 8 == 0
    checksum = (raw.view(torch.int64) if aligned else raw).sum().item()
    writes = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), writes, checksum


def _bytes(tensor: Any) -> Any:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)
