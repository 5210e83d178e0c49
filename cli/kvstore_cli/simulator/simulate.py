"""`kvstore replay --simulate`: what each size of store would hit on a trace."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from typer import BadParameter

from kvstore.units import parse_size, show_size
from kvstore_cli import output
from kvstore_cli.output import Report
from kvstore_cli.simulator import simulation
from kvstore_cli.traffic.trace import Trace
from kvstore_server.eviction.adaptive import Adaptive

DEFAULT_CAPACITIES = "1%,2%,5%,10%,20%,50%"
_POLICIES = {
    "lru": ("LRU", "yellow"),
    "default": ("default", "green"),
    "belady": ("Belady", "blue"),
}


def sweep(trace: Trace, capacities: str, block_bytes: int, compression: float = 1) -> Report:
    """A share of the trace is of its bytes before any compression."""
    if math.isnan(compression):
        raise BadParameter("it is not a number", param_hint="--compression")
    sizes = sorted({_blocks(text.strip(), trace, block_bytes) for text in capacities.split(",")})
    requests = [request.blocks for request in trace.requests]
    played = trace.earlier() + trace.requests
    keys, delays = [trace.keys(simulation.SPACE, r) for r in played], [r.delay for r in played]
    rows = []
    for blocks in output.track(sizes, "Simulating"):
        room = min(held := int(blocks * compression), trace.distinct_blocks)
        default = simulation.simulate(Adaptive, keys, room, delays)
        hits = {
            "default": default.hits[-len(requests) :],
            "lru": simulation.ideal_lru(requests, room),
            "belady": simulation.belady(requests, room),
        }
        rows.append(
            {
                "capacity_blocks": held,
                "capacity_bytes": blocks * block_bytes,
                "capacity_share": blocks / trace.distinct_blocks,
                "prefix_hit_rate": {name: trace.hit_rate(h, room) for name, h in hits.items()},
                "orphaned_share": default.orphaned_share,
            }
        )
    return {
        "requests": len(requests),
        "blocks": trace.blocks,
        "block_bytes": block_bytes,
        "compression": compression,
        "distinct_blocks": trace.distinct_blocks,
        "unlimited_hit_rate": trace.unlimited_hit_rate,
        "recorded_hit_rate": trace.recorded_hit_rate,
        "capacities": rows,
    }


def _blocks(text: str, trace: Trace, block_bytes: int) -> int:
    try:
        if text.endswith("%"):
            blocks = math.floor(float(text[:-1]) * trace.distinct_blocks / 100)
            blocks = max(blocks, float(text[:-1]) > 0)  # the default must suit a short trace too
        else:
            blocks = parse_size(text) // block_bytes
    except (ValueError, OverflowError):
        problem = "is neither a size, such as 3TB, nor a share of the trace, such as 5%"
        raise BadParameter(f"{text!r} {problem}", param_hint="--capacities") from None
    if blocks < 1:
        problem = f"holds no block of {show_size(block_bytes)}"
        raise BadParameter(f"{text!r} {problem}", param_hint="--capacities")
    return int(blocks)


def render(r: Report) -> Iterator[RenderableType]:
    yield output.facts(
        {
            "Trace": f"{output.printable(r['trace'])}\n{r['requests']:,} requests, "
            f"{r['blocks']:,} blocks of {show_size(r['block_bytes'])}, "
            f"{r['distinct_blocks']:,} distinct",
            "Prefix hit rate": f"{r['unlimited_hit_rate']:.1%} with unlimited room",
        }
        | output.as_recorded(r)
        | ({"Compression": f"{r['compression']:g}x"} if r["compression"] > 1 else {})
    )
    headers = ["capacity", "share", "LRU", "default", "Belady", "over LRU", "orphaned"]
    yield output.table(headers, map(_row, r["capacities"]), labels=0)

    plot = Table.grid(Column(justify="right"), "", Column(ratio=1), padding=(0, 2), expand=True)
    for row in r["capacities"]:
        size = show_size(row["capacity_bytes"])
        for policy, (label, colour) in _POLICIES.items():
            share = output.ratio(row["prefix_hit_rate"][policy], r["unlimited_hit_rate"])
            bar = ProgressBar(1, share, complete_style=colour, finished_style=colour)
            plot.add_row(size, label, bar)
            size = ""
    yield "Hit rates, with the whole width for unlimited room:"
    yield plot


def _row(row: Report) -> list[str]:
    rates = row["prefix_hit_rate"]
    return [
        show_size(row["capacity_bytes"]),
        f"{row['capacity_share']:.1%}",
        *(f"{rates[policy]:.1%}" for policy in _POLICIES),
        f"{rates['default'] / rates['lru']:.2f}x" if rates["lru"] else "-",
        f"{row['orphaned_share']:.1%}",
    ]
