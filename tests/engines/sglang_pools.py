"""SGLang's own host pools, settings and back-end factory, without its scheduler."""

import functools
import importlib
import sys
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from sglang.srt import runtime_context
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

PAGE, LAYERS, TOKENS = 16, 3, 128
CPU = torch.device("cpu")
SIZES = {"host_to_device_ratio": 2, "host_size": 0, "pin_memory": False}
PAGED = SIZES | {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


def mha(layout="page_first", heads=2, dtype=torch.bfloat16, shape=None, page=PAGE, **more):
    """`more` may have `v_width`, the `device_layout`, and a count of packed `drafts`."""
    layers, tokens, heads, width = shape = shape or (LAYERS, TOKENS, heads, 64 // heads)
    v_width, order = more.get("v_width", width), more.get("device_layout", "nhd")

    def on_device(layers):
        rows = (tokens, heads) if order == "nhd" else (tokens // page, heads, page)
        k, v = (tuple(torch.empty(layers, *rows, n, dtype=dtype)) for n in (width, v_width))
        pointers = {"k_data_ptrs": addresses(k), "v_data_ptrs": addresses(v)}
        return info.MHABufferInfo(
            buffers=info.KVBuffers(k=k, v=v, layout=info.KVBufferLayout(order), **pointers),
            page_size=page,
            head_num=heads,
            head_dim=width,
            v_head_dim=v_width,
            dtype=dtype,
            device=CPU,
        )

    device, drafts = on_device(layers), [on_device(1)] * more.get("drafts", 0)
    sizes = PAGED | {"device_capacity_tokens": tokens, "end_layer": layers}
    return get_mha_host_pool_cls(device)(
        device, page_size=page, layout=layout, draft_buffer_infos=drafts, **sizes
    )


def mla(layout="page_first"):
    buffers = tuple(torch.zeros(LAYERS, TOKENS, 1, 48, dtype=torch.bfloat16))
    device = info.MLABufferInfo(
        buffers=buffers,
        data_ptrs=addresses(buffers),
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=32,
        qk_rope_head_dim=16,
        kv_cache_dim=48,
        dtype=torch.bfloat16,
        device=CPU,
    )
    return MLATokenToKVPoolHost(
        device, page_size=PAGE, layout=layout, target_layer_num=LAYERS, **PAGED
    )


def mamba(layout="page_first", **more):
    conv = torch.zeros(LAYERS, 8, 24, 4, dtype=torch.bfloat16)
    device = info.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 8, 8), conv=(conv,), **more
    )
    return MambaPoolHost(device, device_capacity=8, layout=layout, **SIZES)


def slots(pool, *pages):
    return torch.cat([torch.arange(pool.page_size) + page * pool.page_size for page in pages])


def server_args(**flags):
    """A context in which SGLang has these."""
    _import_without_torchvision()
    flags.setdefault("served_model_name", flags.get("model_path"))
    return runtime_context.get_context().override_server_args(**flags)


@functools.cache
def _import_without_torchvision():
    """SGLang imports its image processors and its loaders, which are never called here."""
    transformers.utils.is_torchvision_available()  # so that it remembers the true answer
    names = ["torchvision", "torchvision.io", "torchvision.transforms"]
    names += ["torchvision.transforms.functional", "torchvision.transforms.v2", "gguf"]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, MagicMock())
        with runtime_context.get_context().override_server_args():
            importlib.import_module("kvstore_client.engines.sglang")
            importlib.import_module("sglang.srt.managers.cache_controller")


def plugin_settings(target):
    return {
        "backend_name": "kvstore",
        "module_path": "kvstore_client.engines.sglang",
        "class_name": "KVStoreStorage",
        "interface_v1": 1,
        "hicache_storage_pass_prefix_keys": True,
        "target": target,
    }


def attach(pool, settings, kind="dynamic", others=None, **config):
    """Makes a back end as SGLang's cache controller does."""
    served_name = runtime_context.get_serving().served_model_name
    from sglang.srt.managers.cache_controller import storage_model_name  # only now can it be

    config = {
        **dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank"], 0),
        **dict.fromkeys(["tp_size", "pp_size", "attn_cp_size"], 1),
        "is_mla_model": isinstance(pool, MLATokenToKVPoolHost),
        "enable_storage_metrics": False,
        "is_page_first_layout": pool.layout == "page_first",
        "model_name": storage_model_name(served_name, pool, torch.bfloat16),
        "extra_config": settings,
    } | config
    backend = StorageBackendFactory.create_backend(kind, HiCacheStorageConfig(**config), pool)
    backend.register_mem_pool_host(pool)
    for name, each in ({"kv": pool} | others if others else {}).items():
        backend.register_mem_host_pool_v2(each, name)
    backend.on_host_pools_registered()
    return backend
