"""The engine's namespace: its weights and settings, and the order of the bytes in a slot."""

from dataclasses import replace
from typing import Any

from kvstore import Namespace
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm import kernels, naming
from kvstore_client.engines.vllm.offloading.keys import Chunking, needs_all
from kvstore_client.engines.vllm.pages import HEAD_BY_HEAD_BACKENDS
from kvstore_client.engines.vllm.unsupported import UnsupportedError


def namespace(config: Any, layout: dict[str, Any], settings: dict[str, Any]) -> Namespace:
    """`layout` comes from `slot_layout`, and `settings` are the tier's."""
    space = naming.namespace(config, settings.get("revision"))
    name = digest((space.layout, layout))
    return replace(space, layout=name, tp_size=1, codec=settings.get("codec"))


def slot_layout(core: Any, spec: Any) -> dict[str, Any]:
    """Two engines read a slot alike if these agree. `spec` is vLLM's `TieringOffloadingSpec`."""
    offloading, in_workers = spec.config, kernels.of_workers(core)
    return {
        "adapter": "offloading tier",
        naming.BLOCK_SIZE: [group.tokens_per_block for group in offloading.groups],
        "blocks_per_chunk": spec.blocks_per_chunk,
        "chunk_bytes": spec.kv_bytes_per_chunk,
        "kv_cache_dtype": offloading.model.dtype,
        "layers": {group.group_id: group.layer_names for group in offloading.groups},
        "lookahead_tokens": _lookahead_tokens(core.vllm_config),
        "canonical_layout": offloading.canonical_layout,
        naming.WIDTH: _width(spec, in_workers[kernels.MODULES]),
        **in_workers,
    }


def chunking(config: Any, offload: Any) -> Chunking:
    """`offload` is vLLM's `SchedulerOffloadConfig`."""
    return Chunking(
        offload.kv_group_configs,
        offload.tokens_per_hash,
        offload.supports_partial_tail,
        _lookahead_tokens(config) > 0,
    )


def check(config: Any, spec: Any, chunking: Chunking) -> None:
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
    if spec.blocks_per_chunk > 1 and not all(map(needs_all, chunking.groups)):
        # After a hit in its own cache, a request lacks the blocks before its window. vLLM still
        # stores a chunk that begins with those, and a shorter prompt would then load the gap.
        raise UnsupportedError(
            "with sliding windows or recurrent layers, vLLM may fill only part of a chunk that has "
            "several blocks; set blocks_per_chunk to 1"
        )


def _lookahead_tokens(config: Any) -> int:
    return getattr(config, "num_hash_lookahead_tokens", 0)  # from vLLM 0.33 on


def _width(spec: Any, kernel_modules: list[str]) -> int | None:
    """The tensor-parallel width that a slot's layout is for. None if it is the same for all."""
    parallel = spec.config.parallel
    # vLLM 0.32 also says this of some layouts that are not canonical. It is wrong: those hold one
    # rank's layers after another's, which is not the order that a single rank writes.
    is_portable = spec.config.canonical_layout and parallel.is_parallelism_agnostic
    # It finds a head's bytes by the cache's shape, which other back ends may not keep to.
    if is_portable and HEAD_BY_HEAD_BACKENDS.issuperset(kernel_modules):
        return None
    return 1 if spec.replicated_layout else int(parallel.tp_size)  # one copy, as under MLA
