"""A worker's pages without an engine."""

from types import SimpleNamespace

from kvstore_client.engines.vllm.pages import WorkerCache


def pages_over(cache, rows_per_block=1):
    """`cache` is [layer, row, ...], in any memory order."""
    caches = {str(number): layer for number, layer in enumerate(cache)}
    stride_bytes = cache.stride(1) * cache.itemsize * rows_per_block
    placement = SimpleNamespace(layers=[*caches], block_stride=stride_bytes)
    layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: "backend"))
    compilation = SimpleNamespace(static_forward_context=dict.fromkeys(caches, layer))
    cache_config = SimpleNamespace(
        kv_cache_tensors=[placement], kv_cache_groups=[SimpleNamespace(layer_names=[*caches])]
    )
    return WorkerCache(SimpleNamespace(compilation_config=compilation), cache_config, caches)
