"""A worker's paged cache, as the bytes of each part (parts.py) of each block.

vLLM shows every layer as [block, head, token, channel], but some kernels read those bytes in ways
of their own. So a cache is cut only as far as its back end is known to allow. What keeps it from
being cut further goes into the keys, through `WorkerCache.fields`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client import Paged
from kvstore_client.buffers.channel import channel_for
from kvstore_client.buffers.page_map import PageIds
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.naming import BLOCK_SIZE, WIDTH
from kvstore_client.engines.vllm.parts import SPAN_TOKENS, Parts, columns_held
from kvstore_client.engines.vllm.unsupported import UnsupportedError

# A back end is known by the module that calls its kernels. Its name proves nothing: ROCm's AITER
# calls itself FLASH_ATTN, and so does any subclass of that back end, whatever its kernels do.
_STOCK_BACKENDS = "vllm.v1.attention.backends."
# These back ends keep each token of each head just where the cache's shape says.
_PLAIN_BACKENDS = frozenset(
    _STOCK_BACKENDS + module
    for module in (
        *("flash_attn", "flashinfer", "flex_attention", "triton_attn", "mla.cutlass_mla"),
        *("mla.flashattn_mla", "mla.flashinfer_mla", "mla.flashmla", "mla.triton_mla"),
    )
)
# Besides those, these pack the tokens of a block, but each head in memory of its own.
HEAD_BY_HEAD_BACKENDS = _PLAIN_BACKENDS | {_STOCK_BACKENDS + "cpu_attn"}


class Rank(NamedTuple):
    """A worker's place in the engine."""

    stage: int
    tp_rank: int


class _Layer(NamedTuple):
    name: str
    group: int
    cache: Any  # [block, kernel's block, head, token, channel]
    spec: Any
    backend: str  # its name
    kernels: str  # the module that calls them; empty for a recurrent layer
    scales: list[list[float]]  # of the keys and of the values, if the cache is quantised

    @property
    def is_dense(self) -> bool:
        """Whether each token of each head is just its keys and values, under one scale a layer."""
        spec = self.spec
        return (
            isinstance(spec, AttentionSpec)
            and spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
            and spec.num_head_slots is spec.state_content_bytes is None
            and self.cache.shape[2:-1]
            == (spec.num_kv_heads, spec.block_size // self.cache.shape[1])
            and all(len(scale) == 1 for scale in self.scales)
        )

    @property
    def is_latent(self) -> bool:
        """As with MLA, it has one head, which every rank holds."""
        return bool(getattr(self.spec, "max_tp_shards", None) == self.cache.shape[2] == 1)

    @property
    def splits_by_head(self) -> bool:
        if self.is_dense and self.kernels in HEAD_BY_HEAD_BACKENDS:
            return self.kernels in _PLAIN_BACKENDS or self.cache[0, 0, 0].is_contiguous()
        return self.is_latent

    @property
    def splits_by_span(self) -> bool:
        plain = self.is_dense and self.kernels in _PLAIN_BACKENDS
        return plain and self.cache.shape[3] % SPAN_TOKENS == 0


class WorkerCache:
    """`paged`, `parts` and `layers` go by group. `models` are the engine's, and any draft's."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        caches: dict[str, torch.Tensor],
        rank: Rank,
        models: Iterable[Any],
    ) -> None:
        parallel, layers = config.parallel_config, [*_layers(config, cache_config, caches)]
        by_head = parallel.decode_context_parallel_size == 1 and all(
            layer.splits_by_head for layer in layers
        )
        # One page number serves all of a group's layers, so their kernels' blocks must be alike.
        kinds = {(layer.group, layer.cache.shape[1]) for layer in layers}
        alike = len(kinds) == len(dict(kinds))
        by_span = by_head and alike and all(layer.splits_by_span for layer in layers)
        cut = _in_spans if by_span else _in_heads if by_head else _whole
        replicas = cache_config.kv_tp_replicas
        if by_head:
            replicas = _replicas(layers, models, parallel.tensor_parallel_size)
        shards = parallel.tensor_parallel_size // replicas
        shard, replica = divmod(rank.tp_rank, replicas)
        self.writes = replica == 0  # the ranks after it hold the same bytes
        self.device = layers[0].cache.device
        self.paged: dict[int, Paged] = {}
        self.parts: dict[int, Parts] = {}
        self.layers: dict[int, list[Any]] = {}  # as bytes; the first axis is the blocks
        contents = []
        for group in dict.fromkeys(layer.group for layer in layers):
            own = [layer for layer in layers if layer.group == group]
            heads = math.gcd(*(layer.cache.shape[2] for layer in own)) if by_head else 1
            held = columns_held(heads, shards)
            views = [cut(layer.cache, held) for layer in own]
            self._add(group, views)
            self.parts[group] = Parts(
                rank.stage,
                group,
                rows=math.prod(views[0].shape[1:3]),
                columns=held * shards,
                held=range(shard * held, (shard + 1) * held),
            )
            for layer, view in zip(own, views, strict=True):
                in_memory = (a for a in _memory_order(layer.cache) if layer.cache.shape[a] > 1)
                order = None if by_head else [*in_memory]
                contents.append((group, layer.name, view.dtype, view.shape[_PAGE_AXES:], order))

        # All that the keys must cover and only a worker can see.
        self.fields = {
            "attention back end": sorted({layer.backend for layer in layers}),
            "attention kernels": sorted({layer.kernels for layer in layers} - {""}),
            "processor": kernel_family(),
            "columns of KV heads": [parts.columns for parts in self.parts.values()]
            if by_head
            else None,
            WIDTH: None if by_head else parallel.tensor_parallel_size,
            BLOCK_SIZE: None if by_span else sorted({layer.spec.block_size for layer in layers}),
            "KV scales": digest(scales) if any(scales := [x.scales for x in layers]) else None,
            "layer shapes": digest(
                (contents, [layer.backend for layer in layers], envs.VLLM_SSM_CONV_STATE_LAYOUT)
            ),
        }

    def block_bytes(self, group: int) -> int:
        return self.paged[group].block_bytes * self.parts[group].per_block

    def parts_of(self, group: int, ids: Any) -> Paged:
        """These blocks' parts, in the order of `Parts.keys`."""
        count = self.parts[group].per_block
        return self.paged[group][(np.array(ids, int)[:, None] * count + np.arange(count)).ravel()]

    def clear(self, group: int, ids: PageIds) -> None:
        """Zeroes these blocks."""
        with torch.inference_mode():
            index = torch.from_numpy(ids).to(self.device)
            for layer in self.layers[group]:
                layer.index_fill_(0, index, 0)
        self.wait_for_stream()

    def wait_for_stream(self) -> None:
        """Waits for the calling thread's own work on the device, and for no other thread's."""
        channel = channel_for(self.device, False)
        channel.wait(channel.record_current_stream())

    def _add(self, group: int, views: list[Any]) -> None:
        layers = self.layers[group] = [view.view(torch.uint8) for view in views]
        size = sum(math.prod(layer.shape[_PAGE_AXES:]) for layer in layers)
        if size > MAX_BLOCK_BYTES:
            raise UnsupportedError(f"a block of {size} bytes is over the store's limit")
        count = min(math.prod(layer.shape[:_PAGE_AXES]) for layer in layers)
        self.paged[group] = Paged(layers, np.arange(count), page_axes=_PAGE_AXES)


def _layers(config: Any, cache_config: Any, caches: dict[str, torch.Tensor]) -> Iterator[_Layer]:
    # A layer that shares another's cache has no placement, and needs no copy.
    strides = {
        layer: placement.block_stride
        for placement in cache_config.kv_cache_tensors
        for layer in placement.layers
    }
    for index, group in enumerate(cache_config.kv_cache_groups):
        # vLLM 0.32 has one spec for a group, which holds one for each layer only if they differ.
        common = getattr(group, "kv_cache_spec", group)
        for name in (name for name in group.layer_names if name in strides):
            spec = getattr(common, "kv_cache_specs", {}).get(name, common)
            module = config.compilation_config.static_forward_context[name]
            quantised = getattr(spec, "kv_quant_mode", KVQuantMode.NONE) != KVQuantMode.NONE
            scales = [
                getattr(module, scale).flatten().tolist()
                for scale in ("_k_scale", "_v_scale")
                if quantised and hasattr(module, scale)
            ]
            cache = _by_block(caches[name], strides[name])
            backend = module.get_attn_backend().get_name()
            yield _Layer(name, index, cache, spec, backend, kernels_of(module), scales)


def kernels_of(layer: Any) -> str:
    """The module that calls the layer's kernels. Empty for a recurrent layer."""
    return type(layer.impl).__module__ if hasattr(layer, "impl") else ""


def _replicas(layers: list[_Layer], models: Iterable[Any], width: int) -> int:
    """How many neighbouring ranks hold the same heads of every layer.

    A model's config does not say that reliably, as its layers may differ. The projection beside
    each layer does. Without one, the ranks count as distinct. That is safe: the model then seems to
    have more heads than at any narrower width, and so has other keys.
    """
    projections = [
        (module.prefix.rpartition(".")[0], module.num_kv_head_replicas)
        for model in models
        for module in model.modules()
        if hasattr(module, "num_kv_head_replicas") and hasattr(module, "prefix")
    ]
    counts = [width]
    for layer in (layer for layer in layers if not layer.is_latent):
        parent = layer.name.rpartition(".")[0]
        beside = [count for prefix, count in projections if prefix == parent]
        counts += beside if beside and layer.cache.shape[2] == 1 else [1]
    return math.gcd(*counts)


def _by_block(cache: torch.Tensor, block_stride_bytes: int) -> torch.Tensor:
    """Gives the cache one row for each of the scheduler's blocks. A kernel's may be smaller."""
    return cache.unflatten(0, (-1, block_stride_bytes // (cache.stride(0) * cache.itemsize)))


# Each of these three views a cache as [block, kernel's block, span, column, *the part].
_PAGE_AXES = 4


def _in_spans(cache: Any, columns: int) -> Any:
    """A part is [head, token, channel], whichever of those is outermost in memory."""
    return cache.unflatten(3, (-1, SPAN_TOKENS)).unflatten(2, (columns, -1)).movedim(4, 2)


def _in_heads(cache: Any, columns: int) -> Any:
    return cache.unflatten(2, (columns, -1)).movedim(2, 1)[:, None, None]


def _whole(cache: Any, _columns: int) -> Any:
    return cache.permute(0, *_memory_order(cache))[:, None, None, None]


def _memory_order(cache: torch.Tensor) -> list[int]:
    """The axes within a block, outermost first."""
    return sorted(range(1, cache.ndim), key=lambda axis: -cache.stride(axis))


def kernel_family() -> Any:
    """Kernels for different processors pack the same shape in different ways."""
    if current_platform.is_cpu():
        return current_platform.get_cpu_architecture(), torch.cpu._is_amx_tile_supported()
    return current_platform.device_name, current_platform.get_device_capability()
