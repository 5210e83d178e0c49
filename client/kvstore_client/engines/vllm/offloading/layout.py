"""The engine's namespace: its weights and settings, and the order of the bytes in a slot."""

from dataclasses import replace
from typing import Any

from kvstore import Namespace
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm import naming
from kvstore_client.engines.vllm.namer import kernels
from kvstore_client.engines.vllm.offloading.keys import Chunking
from kvstore_client.engines.vllm.unsupported import UnsupportedError


def namespace(config: Any, layout: dict[str, Any], revision: str | None) -> Namespace:
    """`layout` comes from `slot_layout`."""
    space = naming.namespace(config, revision)
    return replace(space, layout=digest((space.layout, layout)), tp_size=1)


def slot_layout(config: Any, spec: Any) -> dict[str, Any]:
    """Two engines read a slot alike if these agree. `spec` is vLLM's `TieringOffloadingSpec`."""
    offloading = spec.config
    return {
        "adapter": "offloading tier",
        naming.BLOCK_SIZE: [group.tokens_per_block for group in offloading.groups],
        "blocks_per_chunk": spec.blocks_per_chunk,
        "chunk_bytes": spec.kv_bytes_per_chunk,
        "kv_cache_dtype": offloading.model.dtype,
        "layers": {group.group_id: group.layer_names for group in offloading.groups},
        "lookahead_tokens": _lookahead_tokens(config),
        "canonical_layout": offloading.canonical_layout,
        naming.WIDTH: _width(spec),
        **kernels(config),
    }


def chunking(config: Any, offload: Any) -> Chunking:
    """`offload` is vLLM's `SchedulerOffloadConfig`."""
    return Chunking(
        offload.kv_group_configs,
        offload.tokens_per_hash,
        offload.supports_partial_tail,
        _lookahead_tokens(config) > 0,
    )


def check(config: Any, spec: Any) -> None:
    parallel = config.parallel_config
    if parallel.nnodes_within_dp > 1 or (parallel.use_ray and parallel.world_size > 1):
        # vLLM 0.32 would have us store slots that lack the shares of the other hosts' ranks.
        raise UnsupportedError(
            "a tier sees only its own host's buffer, so all ranks must run there, without Ray; "
            "use KVStoreConnector"
        )
    if spec.kv_bytes_per_chunk > MAX_BLOCK_BYTES:
        raise UnsupportedError(
            f"a chunk of {spec.kv_bytes_per_chunk} bytes is over the store's limit of "
            f"{MAX_BLOCK_BYTES}; lower blocks_per_chunk or --block-size"
        )


def _lookahead_tokens(config: Any) -> int:
    return getattr(config, "num_hash_lookahead_tokens", 0)  # from vLLM 0.33 on


def _width(spec: Any) -> int | None:
    """The tensor-parallel width that a slot's layout is for. None if it is the same for all."""
    parallel = spec.config.parallel
    # vLLM 0.32 also says this of some layouts that are not canonical. It is wrong: those hold one
    # rank's layers after another's, which is not the order that a single rank writes.
    if spec.config.canonical_layout and parallel.is_parallelism_agnostic:
        return None
    return 1 if spec.replicated_layout else int(parallel.tp_size)  # one copy, as under MLA
