"""`kvstore bench`: times get, put and match by block size, lane and number of clients.

The clients move in step: all put, then all get, then all check. So no client's checking overlaps
another's timed calls, and throughput is what was moved from the first start to the last end.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from time import monotonic
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
from rich.console import RenderableType
from typer import BadParameter, Option

from kvstore import Keys
from kvstore.protocol import MAX_KEYS
from kvstore.system import LINUX
from kvstore.units import show_size
from kvstore_cli import options, output, store
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, show_rate, show_time
from kvstore_cli.traffic.bench_client import BenchClient, Timing
from kvstore_cli.traffic.content import require_right_bytes
from kvstore_cli.traffic.workers import Worker, call_all, start_workers
from kvstore_client.client import Client
from kvstore_client.node.dialer import LANES

T = TypeVar("T")

_CALL_BYTES, _CALL_BLOCKS = 8 << 20, 1024  # the default batch stops at either
# A round's limits, for all clients together. Each client still gets at least one call.
_ROUND_BYTES, _ROUND_CALLS = 64 << 20, 32
_MATCH_KEYS, _MATCH_BLOCK_BYTES = 1024, 64
_MAX_CLIENTS = 256
_OPERATIONS = "get", "put", "match"


class Case(NamedTuple):
    operations: tuple[str, ...]
    block_bytes: int
    batch: int
    clients: int

    @property
    def min_ram_bytes(self) -> int:
        """With less, a round's blocks could leave RAM before they are read."""
        return 2 * self.clients * self.batch * self.block_bytes

    def fitted(self, ram_bytes: int) -> "Case":
        """With a smaller batch, if the store is too small for this one."""
        fitting = self.batch * ram_bytes // self.min_ram_bytes
        return self._replace(batch=max(min(self.batch, fitting), 1))

    def calls(self, ram_bytes: int) -> int:
        """How many calls each client makes in a round."""
        if "match" in self.operations:
            return 1
        fitting = min(_ROUND_BYTES, ram_bytes // 2) // (self.batch * self.block_bytes)
        return max(min(fitting, _ROUND_CALLS) // self.clients, 1)


def bench(
    target: options.Target = None,
    sizes: Annotated[
        str, Option("--sizes", "--size", metavar="SIZE,...", help="Block sizes.")
    ] = "512B,64KiB,2MiB",
    lanes: Annotated[
        str | None,
        Option(
            "--lanes",
            "--lane",
            metavar="LANE,...",
            help="Any of shm, tcp and grpc. Default: all that reach the store.",
        ),
    ] = None,
    concurrency: Annotated[
        str, Option(metavar="N,...", help="Numbers of clients at once, each a process.")
    ] = "1,4",
    batch: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_KEYS,
            metavar="N",
            help="Blocks in a call. Default: 1,024, or as many as fit in 8MiB.",
        ),
    ] = None,
    seconds: Annotated[
        float, Option(min=0, max=3600, metavar="S", help="How long to run each case.")
    ] = 0.3,
    as_json: options.Json = False,
) -> None:
    """Time get, put and match, by block size, lane and concurrency.

    Every byte read is checked, outside the timing. The blocks have keys of their own and are
    deleted afterwards, but a full store evicts others to make room for them.
    """
    block_sizes = _parse_list(sizes, "--sizes", options.block_bytes)
    client_counts = _parse_list(concurrency, "--concurrency", _client_count)
    wanted_lanes = None if lanes is None else _parse_list(lanes, "--lanes", _lane)
    cases = [
        Case(("put", "get"), size, batch or min(max(_CALL_BYTES // size, 1), _CALL_BLOCKS), clients)
        for size in block_sizes
        for clients in client_counts
    ]
    cases += (Case(("match",), _MATCH_BLOCK_BYTES, batch or _MATCH_KEYS, n) for n in client_counts)
    enough_bytes = max(2 * _ROUND_BYTES, *(case.min_ram_bytes for case in cases))
    with (
        store.open_store(target, store.Throwaway(enough_bytes + (1 << 20))) as address,
        store.connect(address) as client,
    ):
        ram_bytes = store.summed(store.live_stats(client), "ram_bytes")
        cases = [case if batch else case.fitted(ram_bytes) for case in cases]
        _require_room(cases, ram_bytes)
        steps = list(product(_usable_lanes(address, wanted_lanes), cases))
        report = _run(address, client, steps, ram_bytes, seconds)
    output.emit({"target": target} | report, _render, as_json)
    require_right_bytes(report["wrong_blocks"])


def _require_room(cases: list[Case], ram_bytes: int) -> None:
    if (largest := max(cases, key=lambda case: case.min_ram_bytes)).min_ram_bytes > ram_bytes:
        raise CommandError(
            f"{largest.clients} x {largest.batch} blocks of {show_size(largest.block_bytes)} would "
            f"fill over half of the store's {show_size(ram_bytes)} of RAM; "
            "lower --concurrency, --batch or --sizes"
        )


def _run(
    address: str, client: Client, steps: list[tuple[str, Case]], ram_bytes: int, seconds: float
) -> Report:
    results: list[Report] = []
    in_use: list[Keys] = []
    wrong = 0
    with (
        store.deleting(client, in_use),
        start_workers(max(case.clients for _, case in steps), BenchClient, address) as workers,
    ):
        for lane, case in output.track(steps, "Measuring"):
            calls = case.calls(ram_bytes)
            space = store.fresh_namespace("bench")
            prompts = np.arange(case.clients * calls * case.batch).reshape(-1, case.batch)
            in_use[:] = map(space.keys, prompts)
            active = workers[: case.clients]
            for number, worker in enumerate(active):
                share = in_use[number :: case.clients]
                worker.send(BenchClient.prepare, lane, share, case.block_bytes)
            for worker in active:
                worker.receive()
            rounds, wrong_here = _measure(active, case, seconds)
            results += (_result(name, lane, case, rounds[name]) for name in case.operations)
            wrong += wrong_here
            store.live_stats(client)
        problems = sum(call_all(workers, BenchClient.problems), Counter[str]())
    problems += Counter(missed_blocks=sum(result["missed_blocks"] for result in results))
    results.sort(key=lambda result: _OPERATIONS.index(result["operation"]))
    return {"results": results, "wrong_blocks": wrong, "problems": problems}


def _measure(
    workers: list[Worker], case: Case, seconds: float
) -> tuple[dict[str, list[list[Timing]]], int]:
    """The timings by operation, round and client, and the number of wrong blocks."""
    rounds: dict[str, list[list[Timing]]] = {name: [] for name in ("put", *case.operations)}

    def run_round() -> int:
        for name, timings in rounds.items():
            timings.append(call_all(workers, getattr(BenchClient, name)))
        return sum(call_all(workers, BenchClient.end_round))

    wrong = run_round()  # a warm-up, which connects and touches the buffers
    for timings in rounds.values():
        timings.clear()
    end = monotonic() + seconds
    while not rounds["put"] or monotonic() < end:
        wrong += run_round()
    return rounds, wrong


def _result(operation: str, lane: str, case: Case, rounds: list[list[Timing]]) -> Report:
    timings = [timing for clients in rounds for timing in clients]
    done = sum(timing.done_blocks for timing in timings)
    elapsed_s = sum(
        max(timing.instants_s[-1] for timing in clients)
        - min(timing.instants_s[0] for timing in clients)
        for clients in rounds
    )
    moves_bytes = operation != "match"
    return {
        "operation": operation,
        "lane": lane,
        "block_bytes": case.block_bytes if moves_bytes else None,
        "batch": case.batch,
        "clients": case.clients,
        "bytes_per_s": done * case.block_bytes / elapsed_s if moves_bytes else None,
        "blocks_per_s": done / elapsed_s,
        "missed_blocks": sum(timing.asked_blocks for timing in timings) - done,
        **output.percentiles([b - a for timing in timings for a, b in pairwise(timing.instants_s)]),
    }


def _usable_lanes(address: str, wanted: list[str] | None) -> list[str]:
    usable = []
    for lane in wanted or (LANES if LINUX else ["grpc"]):
        with store.connect(address, lane) as client:
            errors = [node["error"] for node in client.stats().values() if not node["up"]]
        if not errors:
            usable.append(lane)
        elif wanted or (lane == LANES[-1] and not usable):
            raise CommandError(f"{errors[0]}; choose others with --lanes")
    return usable


def _parse_list(text: str, flag: str, parse: Callable[[str], T]) -> list[T]:
    try:
        return list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))
    except BadParameter as error:
        raise BadParameter(error.message, param_hint=repr(flag)) from None


def _client_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_CLIENTS):
        raise BadParameter(f"{text!r} is not a number from 1 to {_MAX_CLIENTS}")
    return int(text)


def _lane(text: str) -> str:
    if text not in LANES:
        raise BadParameter(f"{text!r} is not one of {', '.join(LANES)}")
    return text


def _render(report: Report) -> Iterator[RenderableType]:
    for operation in _OPERATIONS:
        yield output.table(
            [operation, "block", "batch", "clients", "throughput", "calls", "p50", "p90", "p99"],
            (_row(result) for result in report["results"] if result["operation"] == operation),
        )
    yield output.facts(
        {
            "Store": report["target"] or "a throwaway node with RAM alone",
            "Method": "throughput is for all clients together; times are for one call",
            "Verified": f"every byte read, with {report['wrong_blocks']:,} blocks wrong",
        }
        | output.troubles(report)
    )


def _row(r: Report) -> list[str]:
    return [
        r["lane"],
        show_size(r["block_bytes"]) if r["block_bytes"] else "-",
        f"{r['batch']:,}",
        f"{r['clients']}",
        show_rate(r["bytes_per_s"]) if r["block_bytes"] else f"{r['blocks_per_s']:,.0f} keys/s",
        f"{r['calls']:,}",
        *(show_time(r[rank]) for rank in ("p50_s", "p90_s", "p99_s")),
    ]
