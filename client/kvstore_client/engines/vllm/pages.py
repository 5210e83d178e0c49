"""A worker's paged cache, as the bytes of each block. Nothing here depends on the kind of layer."""

from itertools import pairwise
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.refusals import UnsupportedError


class Pages:
    def __init__(self, config: Any, cache_config: Any, caches: dict[str, torch.Tensor]) -> None:
        # A layer that shares another's cache has no placement, and needs no copy.
        strides = {
            layer: placement.block_stride
            for placement in cache_config.kv_cache_tensors
            for layer in placement.layers
        }
        layers: dict[int, list[torch.Tensor]] = {}
        layouts = []
        for index, group in enumerate(cache_config.kv_cache_groups):
            for name in (name for name in group.layer_names if name in strides):
                cache = _by_block(caches[name], strides[name])
                axes = _memory_order(cache)
                layers.setdefault(index, []).append(cache.permute(0, *axes).view(torch.uint8))
                shape = [(axis, cache.shape[axis]) for axis in axes if cache.shape[axis] > 1]
                backend = config.compilation_config.static_forward_context[name].get_attn_backend()
                layouts.append((index, name, cache.dtype, shape, backend.get_name()))
        self.device = next(iter(caches.values())).device
        self.digest = digest((layouts, _kernel_family(), envs.VLLM_SSM_CONV_STATE_LAYOUT))
        self._regions = {group: _stacked(tensors) for group, tensors in layers.items()}
        self._pieces = self._regions
        if self.device.type == "cpu":
            self._pieces = {group: _arrays(tensors) for group, tensors in layers.items()}
        self.block_bytes = {
            group: sum(tensor[0].numel() for tensor in tensors) for group, tensors in layers.items()
        }
        if (largest := max(self.block_bytes.values())) > MAX_BLOCK_BYTES:
            raise UnsupportedError(f"a block of {largest} bytes is over the store's limit")

    def views(self, group: int, ids: list[int]) -> list[list[Any]]:
        return [[piece[block] for piece in self._pieces[group]] for block in ids]

    def clear(self, group: int, ids: list[int]) -> None:
        with torch.inference_mode():
            for region in self._regions[group]:
                region[ids] = 0
        torch.get_device_module(self.device).synchronize()


def _by_block(cache: torch.Tensor, block_stride_bytes: int) -> torch.Tensor:
    """Some kernels want smaller blocks than the scheduler's, so that several rows make up one."""
    return cache.unflatten(0, (-1, block_stride_bytes // (cache.stride(0) * cache.itemsize)))


def _memory_order(cache: torch.Tensor) -> list[int]:
    """The axes within a block, outermost first."""
    return sorted(range(1, cache.ndim), key=lambda axis: -cache.stride(axis))


def _stacked(layers: list[torch.Tensor]) -> list[torch.Tensor]:
    """Like layers at even intervals become one tensor, so that a block is a single view."""
    first = layers[0]
    kinds = {(t.shape, t.stride(), t.untyped_storage().data_ptr()) for t in layers}
    gaps = {after.data_ptr() - before.data_ptr() for before, after in pairwise(layers)}
    if len(kinds) != 1 or len(gaps) != 1 or min(gaps) <= 0:
        return layers
    shape = (len(first), len(layers), *first.shape[1:])
    return [first.as_strided(shape, (first.stride(0), *gaps, *first.stride()[1:]))]


def _arrays(layers: list[torch.Tensor]) -> list[Any]:
    """The client takes a contiguous array several times quicker than a tensor or a strided one."""
    regions = _stacked(layers)
    return [tensor.numpy() for tensor in (regions if regions[0][0].is_contiguous() else layers)]


def _kernel_family() -> Any:
    """Kernels for different processors pack the same shape in different ways."""
    if current_platform.is_cpu():
        return current_platform.get_cpu_architecture(), torch.cpu._is_amx_tile_supported()
    return current_platform.device_name, current_platform.get_device_capability()
