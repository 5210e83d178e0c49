"""A cluster of real nodes on this host: scaling, loss, growth and hit rate. docs/cluster.md has
the method.

`python -m benchmarks.cluster [--trace FILE] [PART...]`
"""

import contextlib
import itertools
import logging
import signal
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.report import print_table, verdict
from benchmarks.traffic import generate
from kvstore import Keys, Namespace
from kvstore.arrays import Array
from kvstore.namespace import route_depth
from kvstore.placement import Placement
from kvstore_cli.commands.drain import drain
from kvstore_cli.simulator.simulation import keys_of
from kvstore_cli.traffic.content import Content
from kvstore_cli.traffic.engine import StandInEngine
from kvstore_cli.traffic.trace import read_trace
from kvstore_client import Client
from kvstore_client.local import LocalNode

Rows = Iterator[list[str]]

SPACE = Namespace("benchmark", "uint8", 1)
DRIVE_BYTES_PER_S = 10_000_000
READERS_A_NODE = 24
WARM_S, TIMED_S = 3.0, 4.0
WINDOW = 500  # requests
SMALL_BYTES = 512
CALLS = ["`put`", "`match`", "`contains`", "`get_into`", "`get`", "a quarter missing"]
# The batches for so many nodes and replicas: the kind of key, how many, and the bytes of each.
FAN_OUTS = {
    (1, 1): [("named", 1024, SMALL_BYTES)],
    (4, 1): [("chain", 1, SMALL_BYTES), ("chain", 1024, SMALL_BYTES), ("named", 1024, SMALL_BYTES)],
    (32, 1): [
        ("chain", 1, SMALL_BYTES),
        ("chain", 1024, SMALL_BYTES),
        ("named", 256, SMALL_BYTES),
        *(("named", 1024, size) for size in (SMALL_BYTES, 2 << 10, 4 << 10, 16 << 10, 32 << 10)),
    ],
    (32, 2): [("chain", 1024, SMALL_BYTES), ("named", 1024, SMALL_BYTES), ("named", 1024, 4 << 10)],
}


@contextlib.contextmanager
def running(count: int, *flags: str, drive: str = "") -> Iterator[list[LocalNode]]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))

        def start(number: int) -> LocalNode:
            own = [
                f"--node-id=node-{number}",
                *[f"--drive={folder}/{number}:{drive}"] * bool(drive),
            ]
            return stack.enter_context(LocalNode("--ram=32MiB", "--headroom=1", *own, *flags))

        with ThreadPoolExecutor() as threads:
            nodes = list(threads.map(start, range(count)))
        yield nodes


def target(nodes: Sequence[LocalNode]) -> str:
    return ",".join(node.address for node in nodes)


def wait_until_up(client: Client, count: int) -> None:
    while sum(node["up"] for node in client.stats().values()) != count:
        time.sleep(0.05)


def stored_prompts(client: Client, count: int, blocks: int, content: Content) -> list[Keys]:
    prompts = [SPACE.keys([number] * blocks) for number in range(count)]
    assert all(client.put(keys, content.make(keys), timeout=60).all() for keys in prompts)
    return prompts


def reads(client: Client, keys: Keys, content: Content) -> bool:
    """Whether every block hit. A wrong byte ends the benchmark."""
    out = np.zeros((len(keys), content.block_bytes), np.uint8)
    hit = client.get_into(keys, out)
    assert not content.count_wrong(keys, out, hit)
    return bool(hit.all())


def served(engine: StandInEngine, requests: Sequence[Keys]) -> Array:
    outcomes = [engine.serve(keys) for keys in requests]
    assert not any(outcome.wrong for outcome in outcomes)
    return np.array([outcome.hits for outcome in outcomes])


def cold_bytes_per_s(count: int) -> float:
    content, blocks = Content(32 << 10), 16
    prompt_bytes = blocks * content.block_bytes
    enough = int(count * (DRIVE_BYTES_PER_S * (WARM_S + TIMED_S) / prompt_bytes + READERS_A_NODE))

    def limit(node: LocalNode) -> None:
        node.stop()
        node.flags += (f"--drive-limit={DRIVE_BYTES_PER_S}",)
        node.start()

    def read(keys: Keys) -> bool:
        whole = time.monotonic() < end and reads(client, keys, content)
        return whole and end - TIMED_S <= time.monotonic() < end

    with (
        running(count, drive="160MiB") as nodes,
        Client(target(nodes), timeout=30) as client,
        ThreadPoolExecutor(READERS_A_NODE * count) as threads,
    ):
        wait_until_up(client, count)
        prompts = stored_prompts(client, enough, blocks, content)
        list(threads.map(limit, nodes))
        wait_until_up(client, count)
        end = time.monotonic() + WARM_S + TIMED_S
        return sum(threads.map(read, prompts)) * prompt_bytes / TIMED_S


def scaling(_: list[Keys]) -> Rows:
    one = cold_bytes_per_s(1)
    for count in 2, 4, 8:
        rate = cold_bytes_per_s(count)
        share = rate / one / count
        measured = f"{share:.2f} ({rate / 1e6:.1f} MB/s; one node {one / 1e6:.1f})"
        yield [
            f"{count} nodes held by `--drive-limit`",
            "0.9 of linear",
            measured,
            verdict(share >= 0.9),
        ]


def failover(_: list[Keys]) -> Rows:
    content = Content(16 << 10)

    def read_for(seconds: float) -> tuple[Array, Array, Array]:
        """When each read ended, how long it took, and whether it all hit."""
        began, calls = time.monotonic(), []
        while (start := time.monotonic()) < began + seconds:
            whole = reads(client, prompts[len(calls) % len(prompts)], content)
            calls.append((time.monotonic() - began, time.monotonic() - start, whole))
        ended, took, hit = np.array(calls).T
        return ended, took, hit

    for name, number in ("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP):
        with running(4) as nodes, Client(target(nodes), replicas=2) as client:
            wait_until_up(client, 4)
            prompts = stored_prompts(client, 48, 40, content)
            usual_s = np.median(read_for(1)[1])
            nodes[0].process.send_signal(number)
            ended, took, hit = read_for(4)
        # A stray slow call is the machine's. Three among ten are the lost node's.
        slow = np.convolve(took > 2 * usual_s, np.ones(10))[: len(took)] >= 3
        normal_s = ended[slow].max(initial=0)
        yield [
            f"one node of four {name}, two replicas",
            "all hit; normal in 2 s",
            f"{hit.mean():.0%} hit; normal in {normal_s:.1f} s; "
            f"slowest {took.max() * 1e3:.0f} ms, usually {usual_s * 1e3:.1f}",
            verdict(hit.all() and normal_s <= 2),
        ]


def loss(requests: list[Keys]) -> Rows:
    earlier, later = requests[: 4 * WINDOW], requests[4 * WINDOW : 6 * WINDOW]
    with running(4, drive="64MiB") as nodes:
        engine = StandInEngine(target(nodes), SMALL_BYTES)
        with engine.client as client:
            served(engine, earlier)
            assert client.flush()
            whole, shares = sum(map(client.match, later)), []
            for node in nodes:
                node.kill()
                shares.append(sum(map(client.match, later)) / whole)
                node.start()
                wait_until_up(client, 4)
    yield [
        "each node of four killed in turn, one replica",
        "half of the hits remain",
        f"{np.mean(shares):.2f} on average; {min(shares):.2f} at worst",
        verdict(min(shares) >= 0.5),
    ]


def growth(requests: list[Keys]) -> Rows:
    windows = [requests[start : start + WINDOW] for start in range(0, 8 * WINDOW, WINDOW)]
    with running(1, "--ram=64MiB") as (node,):
        engine = StandInEngine(node.address, SMALL_BYTES)
        with engine.client:
            steady = [served(engine, window).sum() for window in windows]
    with running(4, "--ram=64MiB") as nodes, ThreadPoolExecutor() as threads:
        nodes[3].stop()
        engine = StandInEngine(target(nodes), SMALL_BYTES)
        with engine.client:
            hits = [served(engine, window).sum() for window in windows[:3]]
            nodes[3].start()
            hits += [served(engine, window).sum() for window in windows[3:5]]
            draining = threads.submit(drain, nodes[0].address, target(nodes))
            hits.append(served(engine, windows[5]).sum())
            draining.result()
            nodes[0].stop()
            hits += [served(engine, window).sum() for window in windows[6:]]
    shares = np.array(hits) / steady
    for name, least in ("growing to four", shares[3:5].min()), ("draining one", shares[5:].min()):
        yield [name, "0.95 of the hit rate", f"{least:.3f} at worst", verdict(least >= 0.95)]


def hit_rate(requests: list[Keys]) -> Rows:
    every = Keys.join(requests)
    capacity = len(np.unique(every.digests[:, 0])) // 20 // 4 * 4
    rates = []
    for count in 1, 4:
        with running(count, f"--max-blocks={capacity // count}") as nodes:
            engine = StandInEngine(target(nodes), SMALL_BYTES)
            with engine.client:
                rates.append(served(engine, requests).sum() / len(every))
    yield [
        "four nodes with room for 5% of the blocks",
        "0.97 of one as large",
        f"{rates[1] / rates[0]:.3f} ({rates[1]:.3f} against {rates[0]:.3f})",
        verdict(rates[1] >= 0.97 * rates[0]),
    ]


def placement(_: list[Keys]) -> Rows:
    place = Placement({f"node-{number}": 1 + number % 4 for number in range(64)})
    for name, keys in (
        ("a chain", SPACE.keys(range(1024))),
        ("named", SPACE.named(map(str, range(1024)))),
    ):
        rank = partial(place.rank, keys.lineage["route"], 4)
        took_s = np.median(timeit.repeat(rank, number=1, repeat=500))
        yield [
            f"placing 1,024 keys ({name}) over 64 nodes",
            "0.3 ms",
            f"{took_s * 1e3:.2f} ms",
            verdict(took_s <= 3e-4),
        ]
    weights = {f"node-{number}": 1 + number % 4 for number in range(1000)}
    place = Placement(weights)
    routes = np.random.default_rng(0).integers(1 << 32, size=5_000_000, dtype=np.uint32)
    fair = np.array([weights[name] for name in place.ids]) * len(routes) / sum(weights.values())
    error = np.abs(np.bincount(place.rank(routes, 1)[:, 0]) / fair - 1).max()
    yield ["load over 1,000 nodes", "within 10% of weight", f"{error:.1%}", verdict(error <= 0.1)]


def call_costs_ms(client: Client, keys_of: Callable[[int], Keys], count: int, size: int) -> Array:
    """The process's CPU time for each of CALLS: the median over several batches of new keys."""
    blocks, out = np.ones((count, size), np.uint8), np.zeros((count, size), np.uint8)
    held, spent = count - max(count // 4, 1), []

    def timed(call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.process_time()
        result = call(*arguments)
        spent.append(time.process_time() - began)
        return result

    for _ in range(15):
        keys = keys_of(count)
        some_absent = keys[:held] + keys_of(count - held)
        assert timed(client.put, keys, blocks).all()
        assert timed(client.match, keys) == count
        assert timed(client.contains, keys).all()
        assert timed(client.get_into, keys, out).all()
        assert all(timed(client.get, keys))
        assert timed(client.get_into, some_absent, out).sum() == held
    medians: Array = np.median(np.reshape(spent, (-1, len(CALLS))), axis=0)
    return medians * 1e3


def fan_out(_: list[Keys]) -> Rows:
    """Also prints a table of its own: what a call costs the client as the cluster grows."""
    numbers, costs = itertools.count(), {}
    kinds: dict[str, Callable[[int], Keys]] = {
        "named": lambda count: SPACE.named(str(next(numbers)) for _ in range(count)),
        "chain": lambda count: SPACE.keys([next(numbers)] * count),
    }
    with running(max(count for count, _ in FAN_OUTS)) as nodes:
        for (count, replicas), batches in FAN_OUTS.items():
            with Client(target(nodes[:count]), lane="tcp", timeout=30, replicas=replicas) as client:
                wait_until_up(client, count)
                for kind, keys, size in batches:
                    row = count, replicas, kind, keys, size
                    costs[row] = call_costs_ms(client, kinds[kind], keys, size)
    print_table(
        ["nodes", "replicas", "keys", "of them", "bytes each", *CALLS],
        [[*map(str, row), *(f"{ms:.2f}" for ms in each)] for row, each in costs.items()],
    )
    for replicas in 1, 2:
        ms = costs[32, replicas, "named", 1024, SMALL_BYTES][CALLS.index("`get_into`")]
        name = f"the client's CPU to read 1,024 named keys from 32 nodes, replicas={replicas}"
        yield [name, "4 ms", f"{ms:.1f} ms", verdict(ms < 4)]


def runs(requests: list[Keys]) -> Rows:
    """Prints a table of its own: other lengths of run, simulated on four nodes."""
    depth, seen, hits = np.arange(max(256, *map(len, requests))), set[bytes](), []
    for keys in requests:
        hits.append(sum(key in seen for key in keys))
        seen.update(keys)
    place, rows = Placement({f"node-{number}": 1 for number in range(4)}), []
    prompts = [SPACE.keys([number] * 256) for number in range(200)]
    schemes = {f"{n}": np.maximum(depth - depth % n, depth > 0) for n in (1, 8, 16, 64)}
    schemes |= {"32, as built": route_depth(depth), "32, first block not alone": depth - depth % 32}

    def owners(keys: Keys, starts: Array) -> Array:
        return place.rank(keys.digests[starts[: len(keys)], 0].astype(np.uint32), 1)[:, 0]

    for name, starts in schemes.items():
        placed = [(owners(keys, starts), count) for keys, count in zip(requests, hits, strict=True)]
        kept = sum((on[:count, None] != range(4)).cumprod(axis=0).sum() for on, count in placed)
        stored = np.bincount(np.concatenate([on[count:] for on, count in placed]))
        speed = np.mean([256 / np.bincount(owners(keys, starts)).max() for keys in prompts])
        fullest = stored.max() / stored.sum()
        rows.append([name, f"{kept / 4 / sum(hits):.2f}", f"{speed:.1f}", f"{fullest:.0%}"])
    print_table(["run", "hits left", "nodes' worth of bandwidth", "fullest node"], rows)
    yield from ()


PARTS = {
    f.__name__: f for f in (scaling, failover, loss, growth, hit_rate, placement, fan_out, runs)
}


def main(
    parts: Annotated[list[str] | None, typer.Argument()] = None, trace: Path | None = None
) -> None:
    if not set(parts or ()) <= set(PARTS):
        raise typer.BadParameter(f"the parts are {', '.join(PARTS)}")
    logging.disable(logging.WARNING)  # of the nodes that it stops
    blocks = [r.blocks for r in read_trace(trace).requests] if trace else generate("recent")
    requests = keys_of(blocks)
    rows = [row for name in parts or PARTS for row in PARTS[name](requests)]
    print_table(["benchmark", "target", "measured", "met"], rows)


if __name__ == "__main__":
    typer.run(main)
