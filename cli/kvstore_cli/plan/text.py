"""A plan as text. Sizes are decimal, as drives and GPUs are sold, but for RAM.

Each line gives the sum by which it follows from those above it.
"""

import math
from collections.abc import Iterator

from rich.console import RenderableType

from kvstore.units import show_size
from kvstore_cli import output
from kvstore_cli.output import Report, show_rate, show_time

_UNITS = "B", "kB", "MB", "GB", "TB", "PB"
_CASES = {
    "without_offload": "no offload",
    "sticky_routing": "sticky routing",
    "host_ram": "sticky, host RAM",
    "with_offload": "this store",
}
_VERDICTS = {
    "without_offload": "A token costs least with no offload. These GPUs do not need a store.",
    "sticky_routing": "A token costs least with sticky routing alone.",
    "host_ram": "A token costs least with sticky routing and vLLM's offloading to host RAM.",
    "with_offload": "A token costs least with this store.",
}
_COSTS = {
    "turns that hit": "{hit_rate:.0%}",
    "GPUs to serve every user": "{gpus_needed:,}",
    "most users on these GPUs": "{most_users:,.0f}",
    "GPU load": "{gpu_load:.0%}",
    "output tokens a second": "{tokens_per_s:,.0f}",
    "price of the cache": "{cache_price:,.0f}",
    "price with GPUs and hosts": "{price:,.0f}",
    "power": "{watts:,.0f} W",
    "cost of a million tokens": "{cost_per_million_tokens:,.2f}",
    "energy for a token": "{joules_per_token:,.2f} J",
}


def render(r: Report) -> Iterator[RenderableType]:
    yield output.facts(_model(r) | _gpus(r))
    yield output.facts(_traffic(r))
    yield output.facts(_store(r))
    if len(r["designs"]) > 1:
        headers = ["ways to build it", "nodes", "RAM each", "near cache", "price", "power"]
        yield output.table(headers, map(_design, r["designs"]))
    yield output.table(
        ["resource", "taken", "most users", ""],
        (
            [name, f"{f['load']:.0%}", f"{f['most_users']:,}", "the limit" * (name == r["limit"])]
            for name, f in r["resources"].items()
        ),
    )
    if r["cheapest"]:
        yield output.table(
            ["modelled", *_CASES.values()],
            ([name, *(form.format(**r[case]) for case in _CASES)] for name, form in _COSTS.items()),
        )
        users = r["break_even_users"]
        yield f"{_VERDICTS[r['cheapest']]} Against no offload, the store " + (
            f"breaks even at {users:,} users." if users else "never pays on these GPUs."
        )
    for title in "warnings", "assumptions":
        if r[title]:
            yield output.table(["", title], (["-", line] for line in r[title]), labels=2)


def script(r: Report) -> Iterator[str]:
    """The commands in order, under shell comments that say where to run them."""
    yield ""
    yield "# Once. Copy the folder to each node, and its ca.pem and default.token to each engine."
    yield r["secrets_command"]
    if r["client"]["target"].startswith("dns://"):
        yield f"# On each node ({r['nodes']:,}). Give the DNS name kvstore all their addresses."
    else:
        yield "# Each on the host that it names."
    if not r["inputs"]["store"]["tls"]:
        yield "# Without TLS, anyone on the network can read the blocks and the tokens."
    yield from r["node_commands"]
    if r["near_command"]:
        yield f"# On each GPU host ({r['near_caches']:,}), which then needs the whole folder too."
        yield r["near_command"]
    yield "# For each engine."
    yield from (r[f"{name}_command"] for name in ("environment", "status", "engine"))


def _size(count: float) -> str:
    """To four digits, so that a reader can check the sums."""
    power = min(int(math.log10(max(count, 1))) // 3, len(_UNITS) - 1)
    return f"{count / 1000**power:,.4g} {_UNITS[power]}"


def _model(r: Report) -> dict[str, str]:
    model = r["model"]
    parameters = f"{model['parameters'] / 1e9:,.2f} billion parameters"
    if model["active_parameters"] < model["parameters"]:
        parameters += f" ({model['active_parameters'] / 1e9:,.2f} active)"
    state = f", and {_size(r['state_bytes'])} of state" * bool(r["state_bytes"])
    return {
        "Model": f"{model['family']}, {parameters}, {_size(model['weight_bytes'])}",
        "KV cache": "\n".join(
            [
                f"{r['kv_bytes_per_token']:,} B a token in {model['kv_dtype']}{state}:",
                *map(_layers, model["layers"]),
            ]
        ),
    }


def _layers(kind: Report) -> str:
    if kind["kind"] == "state":
        return f"{kind['count']} x {_size(kind['state_bytes'])} of state"
    what = f"{kind['heads']} KV heads" if kind["kind"] == "attention" else kind["kind"]
    window = f", for the last {kind['window_tokens']:,} tokens" if kind["window_tokens"] else ""
    return f"{kind['count']} x {kind['token_bytes']:,.7g} B ({what}){window}"


def _gpus(r: Report) -> dict[str, str]:
    gpu, kind = r["gpu"], r["inputs"]["gpu"]
    count = f"{gpu['count']:,} x " if gpu["fits"] else ""
    return {
        "GPUs": f"{count}{kind['name']}, {gpu['tensor_parallel']} for each engine",
        "GPU memory": f"{_size(kind['memory_bytes'])} holds {_size(gpu['weight_bytes'])} of "
        f"weights, {_size(gpu['overhead_bytes'])} of overhead, and {gpu['conversations']:,} "
        f"conversations of {_size(gpu['conversation_bytes'])}",
        "System RAM": f"{show_size(r['system_ram_bytes'])} on each GPU host, in every channel"
        + ", besides its near cache" * bool(r["near_caches"]),
        "Decode": f"{r['decode_tokens_per_s']:,.0f} tokens a second for one stream, "
        f"{gpu['decode_tokens_per_s_at_context']:,.0f} at the full context",
        "Prefill": f"{show_time(gpu['prefill_s'])}, or "
        f"{show_time(gpu['prefill_s_with_hit'])} after a hit",
    }


def _traffic(r: Report) -> dict[str, str]:
    parts, work = r["inputs"]["store"], r["inputs"]["workload"]
    lines = {}
    if parts["codec"]:
        lines["Compression"] = (
            f"{r['compression']:g}x, for {r['codec_cores']:,.1f} cores of the GPU hosts in all"
        )
    lines["Conversation"] = (
        f"{_size(r['conversation_bytes'])} as stored, for {work['context_tokens']:,} tokens"
    )
    if r["readers"] > 1:
        lines["Conversation"] += f"; {r['readers']} GPUs each load that copy"
    replicas = f" x {parts['replicas']} replicas" * (parts["replicas"] > 1)
    lines["Capacity"] = f"{_size(r['capacity_bytes'])} for {work['users']:,} users{replicas}"
    if r["room_bytes"] > 1.001 * r["capacity_bytes"]:
        lines["Capacity"] += f"; {_size(r['room_bytes'])} with superseded windows and states"
    reads, writes = show_rate(r["read_bytes_per_s"]), show_rate(r["write_bytes_per_s"])
    lines["Bandwidth"] = (
        f"{work['users'] / work['interval_s']:,.4g} turns a second read {reads} and write {writes}"
    )
    if r["near_caches"]:
        lines["Near caches"] = (
            f"{r['near_caches']:,} x {show_size(r['near_ram_bytes'])}, one on each GPU host, "
            f"leave {r['cluster_share']:.1%} of the reads to the nodes"
        )
        reads += f" x {r['cluster_share']:.1%}"
    if r["readers"] > 1:
        reads += f" x {r['readers']} GPUs"
    lines["Through nodes"] = (
        f"{reads} + {writes} = {show_rate(r['served_bytes_per_s'])}; "
        f"{show_rate(r['peak_bytes_per_s'])} with headroom"
    )
    return lines


def _store(r: Report) -> dict[str, str]:
    parts, prices = r["inputs"]["store"], r["store_prices"]
    needs = {name: count for name, count in r["node_needs"].items() if count > 1}
    reasons = [
        f"{count:,} for {name}"
        + f" at up to {show_rate(r['fastest_node_bytes_per_s'])} each" * (name == "bandwidth")
        for name, count in needs.items()
    ]
    shards = f"{r['shards_per_node']} shards" if r["shards_per_node"] > 1 else "one process"
    lines = {
        "Nodes": f"{r['nodes']:,}" + f": it takes {', '.join(reasons)}" * bool(reasons),
        "Each node": f"{shards}, {show_size(r['ram_bytes_per_node'])} for --ram, and "
        f"{r['links_per_node']:,} x {parts['link_bytes_per_s'] * 8 / 1e9:g} Gbit/s",
        "Its limits": f"{show_rate(r['node_bytes_per_s'])}, set by its {r['node_limit']}: "
        + ", ".join(f"{name} {show_rate(rate)}" for name, rate in r["node_limits"].items()),
        "Drives": "none, as RAM holds the whole cache",
    }
    bill = f"{r['nodes']:,} x {parts['node_price']:,.0f} for nodes"
    if bought := r["drives_to_buy"]:
        even = ", and each shard of each node gets as many" * (bought > r["drives"])
        lines["Drives"] = (
            f"{bought:,} x {_size(r['drive_bytes'])}, {r['drives_per_node']} in each node: "
            f"{r['drives_set_by']} takes {r['drives']:,}{even}"
        )
        lines["Endurance"] = (
            f"{r['drive_writes_per_day']:,.2f} full writes a day, "
            f"which wears a drive out in {r['drive_life_years']:,.1f} years"
        )
        bill += f" + {bought:,} x {parts['drive_price']:,.0f} for drives"
    lines["Price"] = (
        f"{bill} + {prices['ram']:,.0f} for {_size(r['store_ram_bytes'])} of RAM, indexes "
        f"included = {r['store_price']:,.0f}"
    )
    return lines


def _design(design: Report) -> list[str]:
    drives = design["drives_to_buy"]
    return [
        f"{drives:,} x {_size(design['drive_bytes'])} drives" if drives else "RAM alone",
        f"{design['nodes']:,}",
        show_size(design["ram_bytes_per_node"]),
        show_size(design["near_ram_bytes"]) if design["near_ram_bytes"] else "none",
        f"{design['store_price']:,.0f}",
        f"{design['store_watts']:,.0f} W",
    ]
