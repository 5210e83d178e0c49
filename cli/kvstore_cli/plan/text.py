"""A plan as text. Sizes are decimal, as drives and GPUs are sold, but for RAM."""

from collections.abc import Iterator

from pydantic import ByteSize
from rich.console import RenderableType

from kvstore.units import show_size
from kvstore_cli import output
from kvstore_cli.output import Report, show_rate, show_time

_COSTS = {
    "GPUs to serve every user": "{gpus_needed:,}",
    "most users on these GPUs": "{most_users:,.0f}",
    "GPU load": "{gpu_load:.0%}",
    "output tokens a second": "{tokens_per_s:,.0f}",
    "price": "{price:,.0f}",
    "power": "{watts:,.0f} W",
    "cost of a million tokens": "{cost_per_million_tokens:,.2f}",
    "energy for a token": "{joules_per_token:,.2f} J",
}


def render(r: Report) -> Iterator[RenderableType]:
    yield output.facts(_model(r) | _gpus(r))
    yield output.facts(_store(r))
    yield output.table(
        ["resource", "taken", "most users", ""],
        (
            [name, f"{f['load']:.0%}", f"{f['most_users']:,}", "the limit" * (name == r["limit"])]
            for name, f in r["resources"].items()
        ),
    )
    if r["with_offload"]:
        cases = r["without_offload"], r["with_offload"]
        yield output.table(
            ["modelled", "without offload", "with offload"],
            ([name, *(form.format(**case) for case in cases)] for name, form in _COSTS.items()),
        )
        users = r["break_even_users"]
        yield (
            f"The store breaks even at {users:,} users."
            if users
            else "The store does not pay for itself on these GPUs."
        )
    for title in "warnings", "assumptions":
        if r[title]:
            yield output.table(["", title], (["-", line] for line in r[title]), labels=2)
    yield "Make the secrets once, copy them to each node's host, and start a node on each. " + (
        "Give engines KVSTORE_TLS_NAME=kvstore, or name the hosts to `kvstore secrets` with --host."
        if r["inputs"]["store"]["tls"]
        else "Without TLS, anyone on the network can read the blocks and the tokens."
    )


def _size(count: float) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


def _model(r: Report) -> dict[str, str]:
    model = r["model"]
    parameters = f"{model['parameters'] / 1e9:,.2f} billion parameters"
    if model["active_parameters"] < model["parameters"]:
        parameters += f" ({model['active_parameters'] / 1e9:,.2f} active)"
    layers = " and ".join(
        f"{kind['count']} layers"
        + (f" with a window of {kind['window_tokens']:,}" if kind["window_tokens"] else "")
        for kind in model["layers"]
    )
    heads = "one latent" if model["attention"] == "MLA" else f"{model['kv_heads']} KV heads"
    return {
        "Model": f"{model['family']}, {parameters}, {_size(model['weight_bytes'])}",
        "KV cache": f"{r['kv_bytes_per_token']:,} B a token, "
        f"{_size(r['conversation_bytes'])} a conversation\n"
        f"{model['attention']}, {heads}, {model['kv_dtype']}, {layers}",
    }


def _gpus(r: Report) -> dict[str, str]:
    gpu, kind = r["gpu"], r["inputs"]["gpu"]
    count = f"{gpu['count']:,} x " if gpu["fits"] else ""
    return {
        "GPUs": f"{count}{kind['name']}, {gpu['tensor_parallel']} for each engine",
        "GPU memory": f"{_size(kind['memory_bytes'])} holds {_size(gpu['weight_bytes'])} of "
        f"weights, {_size(gpu['overhead_bytes'])} of overhead, and {gpu['conversations']:,} "
        f"conversations of {_size(gpu['conversation_bytes'])}",
        "System RAM": f"{show_size(r['system_ram_bytes'])} on each GPU host, in every channel",
        "Decode": f"{r['decode_tokens_per_s']:,.0f} tokens a second for one stream, "
        f"{gpu['decode_tokens_per_s_at_context']:,.0f} at the full context",
        "Prefill": f"{show_time(gpu['prefill_s'])}, or "
        f"{show_time(gpu['prefill_s_with_hit'])} after a hit",
    }


def _store(r: Report) -> dict[str, str]:
    parts = r["inputs"]["store"]
    spare = r["drives_to_buy"] - r["drives"]
    reason = "equal nodes" if spare < r["nodes"] else "enough shards"
    more = f"; buy {r['drives_to_buy']:,} for {reason}" if spare else ""
    shards = f"{r['shards_per_node']} shards" if r["shards_per_node"] > 1 else "one process"
    limits = "\n".join(
        f"{show_rate(rate)} by its {name}" for name, rate in r["node_limits"].items()
    )
    codec = f"{r['compression']:g}x, for {r['codec_cores']:,.1f} cores of the GPU hosts in all"
    return ({"Compression": codec} if parts["codec"] else {}) | {
        "Capacity": _size(r["capacity_bytes"]),
        "Bandwidth": f"{show_rate(r['average_bytes_per_s'])} on average "
        f"({r['write_bytes_per_s'] / r['average_bytes_per_s']:.0%} writes), "
        f"{show_rate(r['provisioned_bytes_per_s'])} with headroom",
        "Drives": f"{r['drives']:,}, set by {r['drives_set_by']}{more}",
        "Endurance": f"{r['drive_writes_per_day']:,.2f} full writes a day, "
        f"which wears a drive out in {r['drive_life_years']:,.1f} years",
        "Nodes": f"{r['nodes']:,}, each with {r['drives_per_node']} x "
        f"{_size(parts['drive_bytes'])}, {r['links_per_node']:,} x "
        f"{parts['link_bytes_per_s'] * 8 / 1e9:g} Gbit/s and "
        f"{show_size(r['ram_bytes_per_node'])} for --ram",
        "Each node": f"{shards}, and up to {show_rate(r['node_bytes_per_s'])}, "
        f"set by its {r['node_limit']}",
        "Its limits": limits,
    }
