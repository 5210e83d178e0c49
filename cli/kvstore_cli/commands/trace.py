"""`kvstore trace`: records a store's traffic, for `replay` and `load`."""

import contextlib
import gzip
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from rich.console import RenderableType
from typer import Argument, Option

from kvstore.events import Event
from kvstore.protocol import DEFAULT_ADDRESS
from kvstore.units import show_size
from kvstore_cli import fleet, options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable, ratio, show_time
from kvstore_cli.signals import stop_requests
from kvstore_cli.store import (
    capacity_blocks,
    connect,
    each_tenant,
    live_stats,
    recorded_replicas,
    summed,
)
from kvstore_cli.traffic.recording import Recording
from kvstore_client import Client
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.tracing import Tracer, TraceRefusedError

POLL_S = 0.1
_REPORTS_S = 5.0  # the longest wait, at the end, for a cluster's clients to report their matches
_MAX_BLOCKS = 10_000_000  # distinct ones, whose numbers take about 1 GiB here and in a replay


def trace(
    path: Annotated[
        Path, Argument(metavar="TRACE", help="The file to write. It is gzipped if it ends in .gz.")
    ],
    target: fleet.Target = DEFAULT_ADDRESS,
    duration: Annotated[
        float | None,
        Option(
            parser=options.duration_s,
            metavar="TIME",
            help="Stop after this long, such as 90 or 2h. Default: at Ctrl-C.",
        ),
    ] = None,
    tenant: fleet.Tenant = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Record a store's requests, for `replay` and `load`.

    Blocks are numbered afresh, so the file has no tokens, keys, salts or names. The status is 1 if
    any request may be missing from it.
    """
    with stop_requests() as stops, contextlib.ExitStack() as stack:
        tracers: list[Tracer] = []
        stores = []  # each tenant's client, and its nodes' figures at the start
        try:
            for _, dialer in each_tenant(target, tenant, admin=True):
                client = stack.enter_context(connect(target, token=dialer.token))
                stores.append((client, live_stats(client)))
                membership = stack.enter_context(open_membership(target, dialer, always_probe=True))
                tracers.append(stack.enter_context(contextlib.closing(Tracer(membership))))
            began, first_events = time.time(), [tracer.begin() for tracer in tracers]
        except (ConnectionError, TraceRefusedError) as error:
            raise CommandError(str(error)) from None
        with _writing(path, force) as write:
            recording = Recording(write, began)
            for number, events in enumerate(first_events):
                recording.add(_of_tenant(number, events))
            until = f"for {duration:g} s" if duration else "until Ctrl-C"
            print(printable(f"Recording {target} to {path} {until}."), file=sys.stderr, flush=True)
            elapsed_s = _record(tracers, recording, duration or math.inf, stops)
        report = _report(path, tracers, recording, elapsed_s)
        size = report["block_bytes"]
        report["capacity_blocks"] = size and sum(_capacity(*store, size) for store in stores)
    output.emit(report, _render, as_json)
    if report["requests"] and not as_json:  # past the renderer, which would break the line
        print(f"\nNext: {printable(_replay_command(report))}")
    if report["gaps"]:
        raise CommandError(f"the trace has gaps: {'; '.join(report['gaps'])}")


def _record(
    tracers: list[Tracer], recording: Recording, duration_s: float, stops: list[int]
) -> float:
    """Returns for how long."""

    def read() -> None:
        now = time.time()
        for number, tracer in enumerate(tracers):
            recording.add(_of_tenant(number, tracer.read()))
        recording.advance(now)

    began = time.monotonic()
    while (elapsed_s := time.monotonic() - began) < duration_s and not stops:
        if recording.distinct_blocks >= _MAX_BLOCKS:
            break
        time.sleep(min(POLL_S, duration_s - elapsed_s))
        read()
    for tracer in tracers:
        tracer.stop()
    read()
    ends = time.monotonic() + _REPORTS_S
    while any(tracer.awaits_reports for tracer in tracers) and time.monotonic() < ends:
        time.sleep(POLL_S)
        read()
    recording.advance()
    return elapsed_s


def _capacity(client: Client, before: dict[str, Report], block_bytes: int) -> int:
    """In blocks. It is what a full store holds, which is less than the size of its drives."""
    after = client.stats()
    if all(
        node["up"] and node["evicted_blocks"] > before.get(address, {}).get("evicted_blocks", 0)
        for address, node in after.items()
    ):
        return summed(after, "blocks") // min(recorded_replicas(after), len(after))
    return capacity_blocks(before, block_bytes)


def _of_tenant(number: int, events: list[Event]) -> list[Event]:
    """Tenants share no blocks, even under the same keys. So each one's keys are made to differ."""
    if not number:
        return events
    return [e._replace(keys=e.keys ^ np.uint64(number), parent=e.parent ^ number) for e in events]


@contextlib.contextmanager
def _writing(path: Path, force: bool) -> Iterator[Callable[[str], object]]:
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "wb" if force else "xb"))
            write: Callable[[bytes], int] = file.write
            if path.suffix.lower() == ".gz":
                write = stack.enter_context(gzip.GzipFile("", "wb", 1, file)).write
            yield lambda line: write(line.encode())
    except FileExistsError:
        raise CommandError(f"{path} exists; choose another name, or give --force") from None
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def _report(path: Path, tracers: list[Tracer], recording: Recording, elapsed_s: float) -> Report:
    totals = recording.totals
    return {
        "trace": str(path),
        "nodes": sorted({address for tracer in tracers for address in tracer.nodes}),
        "tenants": len(tracers),
        "elapsed_s": elapsed_s,
        "requests": totals.requests,
        "distinct_blocks": recording.distinct_blocks,
        "prefix_hit_rate": ratio(totals.matched_blocks, totals.asked_blocks),
        "block_bytes": round(ratio(totals.stored_bytes, totals.stored_blocks)),
        "gaps": list(dict.fromkeys(gap for tracer in tracers for gap in tracer.gaps())),
    }


def _render(r: Report) -> Iterator[RenderableType]:
    yield output.facts(
        {
            "Trace": f"{printable(r['trace'])}\n{fleet.counted(r['requests'], 'request')} in "
            f"{show_time(r['elapsed_s'])}, {fleet.counted(r['distinct_blocks'], 'distinct block')}",
            "Store": printable(", ".join(r["nodes"])),
            "Prefix hit rate": f"{r['prefix_hit_rate']:.1%}",
            "Mean block": show_size(r["block_bytes"]) if r["block_bytes"] else "none was stored",
        }
    )
    if r["distinct_blocks"] >= _MAX_BLOCKS:
        yield f"It ended at the limit of {_MAX_BLOCKS:,} distinct blocks."
    if r["tenants"] > 1:
        yield f"A replay gives these {r['tenants']} tenants one store. --tenant records only one."
    if not r["requests"]:
        yield "No client called match, so there is nothing to replay."
    elif r["capacity_blocks"]:
        yield "The next command simulates the store at half, once, twice and four times its size."


def _replay_command(r: Report) -> str:
    command = ["kvstore", "replay", r["trace"], "--simulate"]
    if blocks := r["capacity_blocks"]:
        sizes = (max(int(blocks * times), 1) * r["block_bytes"] for times in (0.5, 1, 2, 4))
        command += f"--block-size={r['block_bytes']}", f"--capacities={','.join(map(str, sizes))}"
    return shlex.join(command)
