"""A worker's paged cache, as the bytes of each block. Nothing here depends on the kind of layer."""

from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client import Paged
from kvstore_client.buffers.channel import channel_for
from kvstore_client.buffers.page_map import PageIds
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.unsupported import UnsupportedError


class WorkerCache:
    def __init__(self, config: Any, cache_config: Any, caches: dict[str, torch.Tensor]) -> None:
        # A layer that shares another's cache has no placement, and needs no copy.
        strides = {
            layer: placement.block_stride
            for placement in cache_config.kv_cache_tensors
            for layer in placement.layers
        }
        layers: dict[int, list[torch.Tensor]] = {}  # by group; bytes, in their order in memory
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
        self.digest = digest((layouts, kernel_family(), envs.VLLM_SSM_CONV_STATE_LAYOUT))
        self.layers = layers
        largest = max(sum(layer[0].numel() for layer in group) for group in layers.values())
        if largest > MAX_BLOCK_BYTES:
            raise UnsupportedError(f"a block of {largest} bytes is over the store's limit")
        self.paged = {
            index: Paged(group, range(min(map(len, group)))) for index, group in layers.items()
        }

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


def _by_block(cache: torch.Tensor, block_stride_bytes: int) -> torch.Tensor:
    """Gives the cache one row for each of the scheduler's blocks. A kernel's may be smaller."""
    return cache.unflatten(0, (-1, block_stride_bytes // (cache.stride(0) * cache.itemsize)))


def _memory_order(cache: torch.Tensor) -> list[int]:
    """The axes within a block, outermost first."""
    return sorted(range(1, cache.ndim), key=lambda axis: -cache.stride(axis))


def kernel_family() -> Any:
    """Kernels for different processors pack the same shape in different ways."""
    if current_platform.is_cpu():
        return current_platform.get_cpu_architecture(), torch.cpu._is_amx_tile_supported()
    return current_platform.device_name, current_platform.get_device_capability()
