"""Puts a plan together."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvstore_cli.errors import PlanError
from kvstore_cli.plan import economics, storage
from kvstore_cli.plan import engine as engine_model
from kvstore_cli.plan.config import Config
from kvstore_cli.plan.economics import GPUS_PER_HOST, Deployment
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import Prices, StoreHardware
from kvstore_cli.plan.storage import Storage, count_up

_RAM_SIZES_GIB = 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096


def report(
    config: Config,
    engine: EngineModel,
    gpus: int | None,
    parts: StoreHardware,
    money: Prices,
    mount: str,
    secrets: Path,
) -> dict[str, Any]:
    cache, weights, work = engine.cache, engine.weights, engine.workload
    store = Storage.of(engine, parts, money.years)
    if gpus and gpus % engine.tensor_parallel:
        raise PlanError(
            f"each engine takes {engine.tensor_parallel} GPUs, and {gpus} is no multiple of that; "
            "change --gpus or --tensor-parallel"
        )
    fleet, loads, node_limits = None, store.loads, store.node_limits
    if engine.conversations:
        needed = work.users / engine.most_users(1)
        fleet = Deployment(
            engine, gpus // engine.tensor_parallel if gpus else count_up(needed), store, money
        )
        loads["GPUs"] = needed / fleet.engines
    return {
        "kv_bytes_per_token": cache.bytes_per_token,
        "conversation_bytes": store.conversation_bytes,
        "compression": store.compression,
        "codec_cores": store.codec_cores,
        "capacity_bytes": store.capacity_bytes,
        "average_bytes_per_s": store.average_bytes_per_s,
        "provisioned_bytes_per_s": store.provisioned_bytes_per_s,
        "read_bytes_per_s": store.read_bytes_per_s,
        "write_bytes_per_s": store.write_bytes_per_s,
        "drives": store.drives,
        "drives_set_by": _largest(store.drive_needs),
        "drives_to_buy": store.drives_to_buy,
        "drives_per_node": store.drives_per_node,
        "drive_writes_per_day": store.written_bytes_a_day / store.drives_to_buy / parts.drive_bytes,
        "drive_life_years": money.years / loads["drive endurance"],
        "nodes": store.nodes,
        "links_per_node": store.links_per_node,
        "ram_bytes_per_node": store.ram_bytes_per_node,
        "shards_per_node": store.shards_per_node,
        "node_bytes_per_s": min(node_limits.values()),
        "node_limit": min(node_limits, key=node_limits.__getitem__),
        "node_limits": node_limits,
        "limit": _largest(loads),
        "resources": {
            name: {"load": load, "most_users": math.floor(work.users / load + 1e-6)}
            for name, load in loads.items()
        },
        "model": {
            "family": config.model_type,
            "parameters": weights.parameters,
            "active_parameters": weights.active_parameters,
            "weight_bytes": weights.size_bytes,
            "kv_dtype": cache.dtype,
            "attention": "MLA"
            if cache.latent
            else "GQA"
            if cache.kv_heads < cache.heads
            else "MHA",
            "kv_heads": cache.kv_heads,
            "layers": [{"count": n, "window_tokens": size} for size, n in cache.layers.items()],
        },
        "gpu": _gpu(engine, fleet),
        "decode_tokens_per_s": engine.decode_tokens_per_s,
        "system_ram_bytes": _system_ram(engine, fleet.gpus if fleet else engine.tensor_parallel),
        "with_offload": fleet and asdict(fleet.costs(work.users, offload=True)),
        "without_offload": fleet and asdict(fleet.costs(work.users, offload=False)),
        "break_even_users": fleet and fleet.break_even_users(),
        "warnings": list(_warnings(config, engine, store, loads)),
        "inputs": {
            "workload": asdict(work),
            "gpu": asdict(engine.gpu),
            "store": asdict(parts)
            | {"node_bytes_per_s": store.node.bytes_per_s(store.shards_per_node)},
            "money": asdict(money),
        },
        "assumptions": list(_assumptions(config, engine, store, money)),
        "secrets_command": shlex.join(["kvstore", "secrets", str(secrets)]),
        "command": store.command(mount, secrets),
    }


def _largest(figures: dict[str, float]) -> str:
    return max(figures, key=figures.__getitem__)


def _gpu(engine: EngineModel, fleet: Deployment | None) -> dict[str, Any]:
    return {
        "fits": engine.conversations > 0,
        "count": fleet and fleet.gpus,
        "hosts": fleet and fleet.hosts,
        "tensor_parallel": engine.tensor_parallel,
        "weight_bytes": engine.weight_bytes_per_gpu,
        "conversation_bytes": engine.conversation_bytes_per_gpu,
        "overhead_bytes": engine_model.OVERHEAD_BYTES,
        "conversations": engine.conversations,
        "decode_tokens_per_s_at_context": 1 / engine.step_s(1),
        "prefill_s": engine.prefill_s(cached=False),
        "prefill_s_with_hit": engine.prefill_s(cached=True),
    }


def _system_ram(engine: EngineModel, gpus: int) -> int:
    """For each GPU host."""
    least_gib = 1.5 * min(gpus, GPUS_PER_HOST) * engine.gpu.memory_bytes / 2**30
    return next((size for size in _RAM_SIZES_GIB if size >= least_gib), count_up(least_gib)) << 30


def _warnings(
    config: Config, engine: EngineModel, store: Storage, loads: dict[str, float]
) -> Iterator[str]:
    work, parts = engine.workload, store.parts
    if not engine.conversations:
        yield (
            f"The weights and one conversation do not fit on {engine.tensor_parallel} x "
            f"{engine.gpu.name}, so there are no costs. "
            "Change --gpu or --tensor-parallel, or quantise the model."
        )
    elif (turn_s := engine.round_s(1, 1)) > work.interval_s:
        yield f"A turn takes {turn_s:.1f} s on an idle engine, which is longer than the interval."
    if loads.get("GPUs", 0) > 1:
        yield "These GPUs cannot serve every user, even with the store. Raise --gpus."
    if work.context_tokens > (longest := config.max_position_embeddings or math.inf):
        yield f"The context is longer than the {longest:,} positions in the model's config."
    fastest = min(
        store.drives_to_buy * parts.drive_bytes_per_s, store.links_per_node * parts.link_bytes_per_s
    )
    if (load_s := store.conversation_bytes / fastest) > engine.prefill_s(cached=False):
        yield (
            f"Loading a conversation takes at least {load_s:.2g} s, which is longer than computing "
            "it. The store would spare the GPUs, but delay the first token."
        )


def _assumptions(
    config: Config, engine: EngineModel, store: Storage, money: Prices
) -> Iterator[str]:
    work, gpu, parts = engine.workload, engine.gpu, store.parts
    yield "This is a model, not a measurement. `kvstore doctor`, `bench` and `load` measure."
    yield (
        f"{work.users:,} users each send a turn every {work.interval_s:g} s, for "
        f"{work.busy_hours:g} hours a day. Of its {work.context_tokens:,} tokens, "
        f"{work.new_tokens:,} are new and are written, and the rest are read. "
        f"A reply is {work.output_tokens:,} tokens."
    )
    yield (
        "Conversations share no prefix, and a turn goes to any engine. Routing each to its last "
        "engine would help the case without offload, as far as GPU memory goes."
    )
    yield (
        f"A GPU ({gpu.name}) has {gpu.memory_bytes / 1e9:g} GB, and reaches "
        f"{engine_model.BANDWIDTH_SHARE:.0%} of {gpu.bytes_per_s / 1e9:,g} GB/s and "
        f"{engine_model.COMPUTE_SHARE:.0%} of {gpu.flops / 1e12:,g} TFLOPS. It costs "
        f"{gpu.price:,.0f}, and draws {gpu.watts:g} W, or {economics.IDLE_POWER_SHARE:.0%} of that "
        "when idle. Loads and traffic between GPUs take none of its time."
    )
    yield (
        f"A drive holds {parts.drive_bytes / 1e12:g} TB, {storage.USABLE_SHARE:.0%} of it usable, "
        f"and moves {parts.drive_bytes_per_s / 1e9:g} GB/s. It is rated for "
        f"{parts.drive_writes_per_day:g} DWPD over {storage.WARRANTY_YEARS} years, "
        f"costs {parts.drive_price:,.0f} and draws {parts.drive_watts:g} W. "
        f"Write amplification is {storage.WRITE_AMPLIFICATION}."
    )
    if parts.codec:
        yield (
            f"The codec shrinks {engine.cache.dtype} KV by {store.compression:g} times, as it does "
            "a small model's. The store's sizes and rates are of the compressed bytes. The cores "
            "that it takes on the GPU hosts are not priced."
        )
    if parts.node_bytes_per_s:
        yield f"A node moves up to {parts.node_bytes_per_s / 1e9:g} GB/s, by --node-bandwidth."
    else:
        yield (
            f"A node has {parts.node_cores} cores. Each of its shards moves up to "
            f"{store.node.shard_bytes_per_s / 1e9:.3g} GB/s, and a GB takes "
            f"{store.node.core_s_per_gb:g} s of a core {'with' if parts.tls else 'without'} TLS. "
            "Those costs were measured on two cores, and are assumed to scale. They are higher "
            "if a conversation gives each shard less than 200 MiB."
        )
    yield (
        f"A node has links of {parts.link_bytes_per_s * 8 / 1e9:g} Gbit/s. Without drives it "
        f"costs {parts.node_price:,.0f} and draws {parts.node_watts:g} W. Nodes provide "
        f"{parts.headroom:g} times the average, and each block is on {parts.replicas} of them."
    )
    yield (
        f"A host for {GPUS_PER_HOST} GPUs costs {money.host_price:,.0f} and draws "
        f"{money.host_watts:g} W. Hardware lasts {money.years:g} years, and a kWh costs "
        f"{money.kwh_price:g}. Only the busy hours' energy counts."
    )
    if any(engine.cache.layers):
        yield "Windowed layers write every token, but need and read only their last window."
    if (copies := engine.cache.copies_on_gpus(engine.tensor_parallel)) > 1:
        stored = engine.cache.copies_stored(engine.tensor_parallel)
        yield f"An engine's GPUs hold and load {copies} copies of the cache, and store {stored}."
    if config.multimodal:
        yield "Images count as their tokens. The image encoder's weights are left out."
