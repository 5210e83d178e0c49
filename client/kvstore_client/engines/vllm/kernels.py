"""What decides the order of a block's bytes, for adapters that run only in vLLM's scheduler.

The config does not say. Each worker picks its attention back ends by its device, its environment
and the packages that it finds, and two back ends may pack a cache of one shape in different ways.
"""

from typing import Any, NamedTuple

import torch
from vllm import envs

from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.pages import kernel_family, kernels_of

MODULES = "attention kernels"


class _Layer(NamedTuple):
    backend: str
    module: str  # that calls its kernels
    block_tokens: int | None  # a kernel's block may be smaller than the scheduler's


def of_workers(core: Any) -> dict[str, Any]:
    """Asks the workers, once they have their caches. The answer does not depend on the width."""
    answers = core.model_executor.collective_rpc(_report)
    stages = [*{digest(answer): answer for answer in answers}.values()]
    layers = [layer for stage in stages for layer in stage["layers"].values()]
    return {
        "attention back end": sorted({layer.backend for layer in layers}),
        MODULES: sorted({layer.module for layer in layers} - {""}),
        "processor": stages[0]["processor"],
        "kv_cache_layout": core.vllm_config.cache_config.kv_cache_layout,
        "kernels of each layer": digest(stages),
    }


def _report(worker: Any) -> dict[str, Any]:
    modules = worker.vllm_config.compilation_config.static_forward_context
    return {
        "processor": kernel_family(),
        "conv_state_layout": envs.VLLM_SSM_CONV_STATE_LAYOUT,
        "layers": {
            name: _layer(module)
            for name, module in modules.items()
            if hasattr(module, "get_attn_backend")
        },
    }


def _layer(module: Any) -> _Layer:
    cache = getattr(module, "kv_cache", None)  # a recurrent layer's is a tuple of states
    tokens = cache.shape[-2] if isinstance(cache, torch.Tensor) and cache.ndim > 1 else None
    return _Layer(module.get_attn_backend().get_name(), kernels_of(module), tokens)
