"""A worker's pages without an engine."""

from types import SimpleNamespace

from vllm.v1.kv_cache_interface import AttentionSpec

from kvstore_client.engines.vllm.pages import Rank, WorkerCache


def attention_layer(backend, kernels=None, **attributes):
    """`kernels` is the module of its implementation, by default vLLM's for that back end."""
    kernels = kernels or f"vllm.v1.attention.backends.{backend.lower()}"
    return SimpleNamespace(
        get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend),
        impl=type("Impl", (), {"__module__": kernels})(),
        **attributes,
    )


def pages_over(cache, rows_per_block=1, backend="FLASH_ATTN", rank=0, ranks=1, **spec_fields):
    """`cache` is [layer, row, head, token, channel], in any memory order."""
    caches = {str(number): layer for number, layer in enumerate(cache)}
    stride_bytes = cache.stride(1) * cache.itemsize * rows_per_block
    placement = SimpleNamespace(layers=[*caches], block_stride=stride_bytes)
    layer = attention_layer(backend)
    heads, tokens, channels = cache.shape[2:]
    spec = AttentionSpec(
        block_size=tokens * rows_per_block,
        num_kv_heads=heads,
        head_size=channels // 2,
        dtype=cache.dtype,
        **spec_fields,
    )
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(caches, layer)),
        parallel_config=SimpleNamespace(tensor_parallel_size=ranks, decode_context_parallel_size=1),
    )
    group = SimpleNamespace(layer_names=[*caches], kv_cache_spec=spec)
    cache_config = SimpleNamespace(
        kv_cache_tensors=[placement], kv_cache_groups=[group], kv_tp_replicas=1
    )
    return WorkerCache(config, cache_config, caches, Rank(0, rank), [])
