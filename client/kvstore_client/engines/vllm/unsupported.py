"""Engines that the connector cannot serve correctly. groups.py refuses the unsupported caches."""

from typing import Any


class UnsupportedError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"kvstore cannot serve this engine: {reason}")


def check(config: Any, cache_config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    if model.runner_type != "generate" or model.is_diffusion:
        raise UnsupportedError("it serves only models that generate one token after another")
    if _attends_forwards(config, cache_config):
        raise UnsupportedError("the model attends to later tokens, which a block's key leaves out")
    if config.aux_output_config.enabled:
        raise UnsupportedError(
            "it does not store which experts a token was routed to; "
            "turn off --enable-return-routed-experts"
        )
    if parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("prefill context parallelism is not supported")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UnsupportedError(
            "with external_launcher each rank schedules for itself, and their lookups would differ"
        )
    if (
        model.supports_multimodal_inputs
        and model.multimodal_config.mm_processor_cache_gb == 0
        and not config.cache_config.enable_prefix_caching
    ):
        raise UnsupportedError(
            "vLLM numbers images instead of hashing them when both of its caches are off; "
            "use --enable-prefix-caching, or an --mm-processor-cache-gb above 0"
        )


def _attends_forwards(config: Any, cache_config: Any) -> bool:
    # vLLM 0.32 marks such layers. Later versions give such models a scheduler of their own.
    specs = [getattr(group, "kv_cache_spec", None) for group in cache_config.kv_cache_groups]
    return any(getattr(spec, "non_causal", False) for spec in specs) or (
        "PrefixLM" in str(config.scheduler_config.scheduler_cls)
    )
