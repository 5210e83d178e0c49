"""`kvstore replay`: runs a trace through a store, with real bytes."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Annotated, Literal

from rich.console import RenderableType
from typer import Argument, BadParameter, Context, Option

from kvstore import Keys
from kvstore.units import show_size
from kvstore_cli import options, output, store
from kvstore_cli.errors import CommandError
from kvstore_cli.output import PERCENTILES, Report, show_rate, show_time
from kvstore_cli.simulator import simulate
from kvstore_cli.traffic.content import require_right_bytes
from kvstore_cli.traffic.engine import PromptOutcome, StandInEngine, summarize, tier_hits
from kvstore_cli.traffic.trace import Trace, read_trace

_THROWAWAY_OPTIONS = "ram", "drives", "drive_size"
_STORE_OPTIONS = "target", "lane", "scratch", *_THROWAWAY_OPTIONS


def replay(
    context: Context,
    path: Annotated[
        Path, Argument(metavar="TRACE", help='JSON Lines with "hash_ids", plain or gzipped.')
    ],
    target: options.Target = None,
    block_size: Annotated[
        int, Option(parser=options.block_bytes, metavar="SIZE", help="Bytes to store for each id.")
    ] = "16KiB",  # type: ignore[assignment]
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Replay only the first N requests.")
    ] = None,
    lane: Annotated[
        Literal["auto", "shm", "tcp", "grpc"], Option(help="How the bytes travel.")
    ] = "auto",
    ram: Annotated[
        int, Option(parser=options.tier_bytes, metavar="SIZE", help="The throwaway node's RAM.")
    ] = "64MiB",  # type: ignore[assignment]
    drives: Annotated[int, Option(min=0, max=64, metavar="N", help="How many drives it has.")] = 2,
    drive_size: Annotated[
        int, Option(parser=options.tier_bytes, metavar="SIZE", help="The size of each drive.")
    ] = "256MiB",  # type: ignore[assignment]
    scratch: options.Scratch = options.DEFAULT_SCRATCH,
    simulated: Annotated[
        bool, Option("--simulate", help="Use no store: compare the policy with LRU and Belady.")
    ] = False,
    capacities: Annotated[
        str, Option(metavar="LIST", help="What to simulate: sizes, or shares of the trace.")
    ] = simulate.DEFAULT_CAPACITIES,
    compression: Annotated[
        float,
        Option(min=1, max=100, metavar="X", help="Simulate the codec: 1.45 for bfloat16."),
    ] = 1,
    as_json: options.Json = False,
) -> None:
    """Run a request trace through a store, checking every byte.

    Each request reads the prefix that the store holds and stores the rest, as an engine would.
    Requests run in order, one at a time, without pauses. A replay has keys of its own, and deletes
    its blocks afterwards; until then they compete for room with the store's other blocks.
    """
    if simulated:
        _refuse(context, _STORE_OPTIONS, "is for a store, but --simulate uses none")
        report = simulate.sweep(read_trace(path, limit), capacities, block_size, compression)
        output.emit({"trace": str(path)} | report, simulate.render, as_json)
        return
    _refuse(context, ["capacities", "compression"], "is for --simulate")
    if target:
        _refuse(context, _THROWAWAY_OPTIONS, f"is for a throwaway node, but the target is {target}")
    trace = read_trace(path, limit)
    with store.open_store(target, store.Throwaway(ram, drives, drive_size, scratch)) as address:
        with store.connect(address) as client:
            replicas = store.recorded_replicas(store.live_stats(client))
        engine = StandInEngine(address, block_size, lane, replicas)
        report = _replay(trace, engine, block_size, bool(target))
    output.emit({"trace": str(path), "target": target} | report, _render, as_json)
    require_right_bytes(report["wrong_blocks"])


def _refuse(context: Context, names: Iterable[str], reason: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise BadParameter(f"--{name.replace('_', '-')} {reason}")


def play(trace: Trace, serve: Callable[[Keys], PromptOutcome]) -> list[PromptOutcome]:
    space = store.fresh_namespace("replay")
    return [serve(trace.keys(space, r)) for r in output.track(trace.requests, "Replaying")]


def _replay(trace: Trace, engine: StandInEngine, block_bytes: int, clean_up: bool) -> Report:
    used: list[Keys] = []

    def serve(keys: Keys) -> PromptOutcome:
        if clean_up:
            used.append(keys)
        outcome = engine.serve(keys)
        if outcome.refused:  # if the store has gone, do not wait out every remaining request
            store.live_stats(engine.client)
        return outcome

    with engine.client as client, store.deleting(client, used):
        before = store.live_stats(client)
        if block_bytes > (ram_bytes := store.summed(before, "ram_bytes")):
            raise CommandError(
                f"a block of {show_size(block_bytes)} does not fit in the store's "
                f"{show_size(ram_bytes)} of RAM; lower --block-size"
            )
        start = perf_counter()
        outcomes = play(trace, serve)
        elapsed_s = perf_counter() - start
        after = store.live_stats(client)

    capacity = store.capacity_blocks(before, block_bytes)
    return summarize(outcomes, block_bytes) | {
        "prefix_hit_rate": trace.hit_rate((outcome.hits for outcome in outcomes), capacity),
        "recorded_hit_rate": trace.recorded_hit_rate,
        "distinct_blocks": trace.distinct_blocks,
        "unlimited_hit_rate": trace.unlimited_hit_rate,
        "capacity_blocks": capacity,
        "capacity_share": capacity / trace.distinct_blocks,
        "ram_bytes": ram_bytes,
        "flash_bytes": store.summed(before, "flash_bytes"),
        "drives": sum(len(node.get("drives", ())) for node in before.values()),
        "blocks_before": store.summed(before, "blocks"),
        "blocks_after": store.summed(after, "blocks"),
        "lane": store.lanes_in_use(after),
        "tiers": tier_hits(before, after, trace.blocks),
        "elapsed_s": elapsed_s,
        "requests_per_s": len(outcomes) / elapsed_s,
        "problems": store.client_problems(after),
    }


def _render(r: Report) -> Iterator[RenderableType]:
    drives = f"{r['drives']} drives" if r["drives"] > 1 else "one drive"
    flash = f"{show_size(r['flash_bytes'])} on {drives}" if r["drives"] else "no drives"
    yield output.facts(
        {
            "Trace": f"{output.printable(r['trace'])}\n{r['requests']:,} requests, "
            f"{r['blocks']:,} blocks of {show_size(r['block_bytes'])}, "
            f"{r['distinct_blocks']:,} distinct",
            "Store": f"{r['target'] or 'a throwaway node'}, over {r['lane']}\n"
            f"{show_size(r['ram_bytes'])} of RAM, {flash}",
            "Capacity": f"at most {r['capacity_blocks']:,} blocks, "
            f"{r['capacity_share']:.1%} of the trace's distinct blocks\n"
            f"it held {r['blocks_before']:,} at the start and {r['blocks_after']:,} at the end",
        }
    )
    yield output.facts(
        {
            "Prefix hit rate": f"{r['prefix_hit_rate']:.1%} "
            f"({r['unlimited_hit_rate']:.1%} with unlimited room)",
            "  from RAM": f"{r['tiers']['ram']['hit_rate']:.1%}",
            "  from flash": f"{r['tiers']['flash']['hit_rate']:.1%}",
            **output.as_recorded(r),
            "Verified": f"{r['hit_blocks']:,} blocks read, {r['wrong_blocks']:,} wrong",
            "Time": f"{show_time(r['elapsed_s'])}, {r['requests_per_s']:,.0f} requests a second",
        }
        | output.troubles(r)
    )
    yield output.table(
        ["", "calls", "bytes", "throughput", "p50", "p90", "p99", "max"],
        (
            [
                name,
                f"{figures['calls']:,}",
                show_size(figures["bytes"]) if figures["bytes"] else "-",
                show_rate(figures["bytes_per_s"]) if figures["bytes"] else "-",
                *(show_time(figures[rank]) for rank in PERCENTILES),
            ]
            for name, figures in r["operations"].items()
        ),
    )
