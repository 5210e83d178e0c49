"""Tells whether a worker's weights have changed, by hashing them where they lie."""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.metrics import logger

_ROW_BYTES = 256 << 10
_CHUNK_BYTES = 16 << 20  # hashing takes twice this much of the device's memory


class WeightsHasher:
    """Names a worker's weights by how they differ from those at start-up.

    On a CPU, vLLM packs linear layers into opaque handles, which are slow to read back. Only an
    update replaces those, so they are first hashed just before one.
    """

    def __init__(self, vllm_worker: Any) -> None:
        self._worker = vllm_worker
        self._first_tensors = self._hash(_tensors)
        self._first_packed: str | None = None
        self._packed = ""  # their hash, or empty while it equals `_first_packed`
        self._updated = False
        self._first_hooks = self._hash(_hooks)

    def before_update(self) -> None:
        self._first_packed = self._first_packed or self._hash(_packed)
        self._updated = True

    def name(self) -> str:
        """Empty if they are the weights that the engine started with."""
        if self._updated:
            packed = self._hash(_packed)
            self._packed, self._updated = "" if packed == self._first_packed else packed, False
        if self._hash(_hooks) != self._first_hooks:
            return uuid.uuid4().hex  # a hook can do anything, so it has no name to share
        tensors = self._hash(_tensors)
        if tensors == self._first_tensors and not self._packed:
            return ""
        return digest((tensors, self._packed))

    def _hash(self, describe: Callable[[Any], Iterable[tuple[str, Any]]]) -> str:
        try:
            with torch.inference_mode():
                return digest(dict(describe(self._worker.get_model())))
        except Exception as error:  # noqa: BLE001 (a model's own code may raise anything)
            logger.warning_once(
                "kvstore: after a pause, a sleep or an update this engine may share no blocks, "
                "as its weights cannot be read: %s",
                repr(error),
                scope="process",
            )
            return uuid.uuid4().hex


def hash_tensor(tensor: Any) -> str:
    """A GPU reads its own memory many times quicker than it can copy that to the host.

    So the device reduces each row of 32-bit words to their sum, weighted by random 64-bit factors.
    A changed row keeps its sum with a chance of at most 1 in 2**33.
    """
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that wraps plain ones
        return digest([hash_tensor(getattr(tensor, n)) for n in tensor.__tensor_flatten__()[0]])
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=lambda n: -tensor.stride(n)))
    raw = in_memory_order.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    whole = len(raw) - len(raw) % _ROW_BYTES
    parts = [_row_sums(chunk) for chunk in raw[:whole].split(_CHUNK_BYTES) if whole]
    content = hashlib.sha256(torch.cat([*parts, raw[whole:]]).cpu().numpy()).hexdigest()
    return f"{tensor.dtype} {list(tensor.shape)} {tensor.stride()} {content}"


def _row_sums(raw: Any) -> Any:
    aligned = raw.clone() if raw.storage_offset() % 4 else raw
    rows = aligned.view(torch.int32).view(-1, _ROW_BYTES // 4)
    return rows.to(torch.int64).mul_(_factors(raw.device)).sum(1).view(torch.uint8)


@cache
def _factors(device: Any) -> Any:
    """The same on every host."""
    random_bytes = bytearray(hashlib.shake_128(b"kvstore weights").digest(2 * _ROW_BYTES))
    return torch.frombuffer(random_bytes, dtype=torch.int64).to(device)


def _tensors(model: Any) -> Iterator[tuple[str, str]]:
    """Parameters and saved buffers, such as KV scales. Other buffers change as the model runs."""
    for name, item in model.state_dict().items():
        if torch.is_tensor(item):
            yield name, hash_tensor(item)


def _hooks(model: Any) -> Iterator[tuple[str, list[int]]]:
    """The ids of each module's forward hooks, and of its replaced `forward`."""
    shared = [*torch_module._global_forward_hooks, *torch_module._global_forward_pre_hooks]
    yield "all modules", shared
    for name, module in model.named_modules():
        replaced = id(vars(module).get("forward"))
        yield name, [*module._forward_hooks, *module._forward_pre_hooks, replaced]


def _packed(model: Any) -> Iterator[tuple[str, str]]:
    """The weights of each packed linear layer, read by passing an identity matrix through it."""
    for name, stub in model.named_parameters():
        if name.endswith("weight") and not stub.numel():
            layer = model.get_submodule(name.rpartition(".")[0])
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            identity = torch.eye(width, dtype=stub.dtype)
            yield name, hash_tensor(layer.cpu_linear(identity, stub, None))
