"""Puts a plan together."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kvstore_cli.errors import PlanError
from kvstore_cli.plan import designs, launch, remarks
from kvstore_cli.plan import engine as engine_model
from kvstore_cli.plan.economics import CASES, Deployment
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import GPUS_PER_HOST, Prices, StoreHardware, count_up
from kvstore_cli.plan.model import Model
from kvstore_cli.plan.storage import Storage

_RAM_SIZES_GIB = 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096


def report(
    model: Model,
    engine: EngineModel,
    gpus: int | None,
    parts: StoreHardware,
    drives: designs.Drives,
    money: Prices,
    site: launch.Site,
) -> dict[str, Any]:
    work, width = engine.workload, engine.tensor_parallel
    if gpus and gpus % width:
        raise PlanError(
            f"each engine takes {width} GPUs, and {gpus} is no multiple of that; "
            "change --gpus or --tensor-parallel"
        )
    needed = work.users / engine.most_users(1)
    engines = gpus // width if gpus else count_up(needed)
    ranked = designs.cheapest_first(engine, engines, parts, drives, money)
    store = ranked[0]
    fleet = Deployment(engine, engines, store) if engine.conversations else None
    loads = store.loads | ({"GPUs": needed / engines} if fleet else {})
    costs = {case: fleet.costs(work.users, case) for case in CASES} if fleet else {}
    node_bytes_per_s = store.node.bytes_per_s(store.shards_per_node)
    return {
        "kv_bytes_per_token": engine.cache.bytes_per_token,
        "state_bytes": engine.cache.state_bytes,
        **_traffic(store),
        **_hardware(store),
        "designs": [_design(each) for each in ranked],
        "limit": _largest(loads),
        "resources": {
            name: {"load": load, "most_users": math.floor(work.users / load + 1e-6)}
            for name, load in loads.items()
        },
        "model": _model(model),
        "gpu": _gpu(engine, fleet),
        "decode_tokens_per_s": engine.decode_tokens_per_s,
        "system_ram_bytes": _system_ram(engine, fleet.gpus if fleet else width),
        **{case: asdict(costs[case]) if fleet else None for case in CASES},
        "cheapest": min(costs, key=lambda c: costs[c].cost_per_million_tokens, default=None),
        "break_even_users": fleet and fleet.break_even_users(),
        "warnings": list(remarks.warnings(model, engine, store, loads)),
        "inputs": {
            "workload": asdict(work),
            "gpu": asdict(engine.gpu),
            "store": asdict(store.parts) | {"node_bytes_per_s": node_bytes_per_s},
            "money": asdict(money),
        },
        "assumptions": list(remarks.assumptions(model, engine, store)),
        **launch.commands(model, engine, store, site),
    }


def _traffic(store: Storage) -> dict[str, Any]:
    traffic = store.traffic
    names = (
        *("conversation_bytes", "compression", "codec_cores", "capacity_bytes", "room_bytes"),
        *("average_bytes_per_s", "read_bytes_per_s", "write_bytes_per_s", "readers"),
        *("cluster_share", "sent_bytes_per_s", "served_bytes_per_s"),
    )
    return {name: getattr(traffic, name) for name in names} | {
        "provisioned_bytes_per_s": traffic.average_bytes_per_s * store.parts.headroom,
        "peak_bytes_per_s": store.peak_bytes_per_s,
    }


def _design(store: Storage) -> dict[str, Any]:
    return {
        "medium": "flash" if store.flash else "ram",
        "nodes": store.nodes,
        "drives_to_buy": store.drives_to_buy,
        "drive_bytes": store.parts.drive_bytes,
        "ram_bytes_per_node": store.ram_bytes_per_node,
        "near_ram_bytes": store.near_ram_bytes,
        "store_price": store.price,
        "store_watts": store.watts,
    }


def _hardware(store: Storage) -> dict[str, Any]:
    limits, bought = store.node_limits, store.drives_to_buy
    wear = life = None
    if bought:
        wear = store.written_bytes_a_day / bought / store.parts.drive_bytes
        life = store.money.years / store.loads["drive endurance"]
    return _design(store) | {
        "drives": store.drives,
        "drives_set_by": _largest(store.drive_needs),
        "drives_per_node": store.drives_per_node,
        "drive_writes_per_day": wear,
        "drive_life_years": life,
        "nodes_set_by": _largest(store.node_needs),
        "node_needs": store.node_needs,
        "links_per_node": store.links_per_node,
        "shards_per_node": store.shards_per_node,
        "node_bytes_per_s": min(limits.values()),
        "node_limit": min(limits, key=limits.__getitem__),
        "node_limits": limits,
        "fastest_node_bytes_per_s": store.node.bytes_per_s(store.node.most_shards),
        "near_caches": store.gpu_hosts if store.near_ram_bytes else 0,
        "store_ram_bytes": store.all_ram_bytes,
        "store_prices": store.prices,
    }


def _model(model: Model) -> dict[str, Any]:
    cache, weights = model.cache, model.weights
    grouped = "GQA" if cache.kv_heads < cache.heads else "MHA"
    return {
        "family": model.config.model_type if model.config else "unknown",
        "parameters": weights.parameters,
        "active_parameters": weights.active_parameters,
        "weight_bytes": weights.size_bytes,
        "kv_dtype": cache.dtype,
        "attention": "MLA" if cache.latent else grouped if cache.kv_heads else "none",
        "kv_heads": cache.kv_heads,
        "layers": [
            {
                "count": count,
                "kind": layer.kind,
                "heads": layer.heads,
                "window_tokens": layer.window,
                "token_bytes": layer.token_bytes,
                "state_bytes": round(layer.state_bytes),
            }
            for layer, count in cache.layers.items()
        ],
    }


def _largest(figures: Mapping[str, float]) -> str:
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
