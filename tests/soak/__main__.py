"""Three nodes under verified mixed load, with random faults. Run by `make soak`."""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks.report import print_table, verdict
from kvstore_cli.options import DEFAULT_SCRATCH
from kvstore_cli.signals import unwind_on_signals
from tests.blocks import eventually
from tests.soak.cluster import TENANTS, Cluster
from tests.soak.usage import Usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--plain", action="store_true", help="without TLS and encryption")
    arguments = parser.parse_args()
    unwind_on_signals()
    folder = Path(tempfile.mkdtemp(prefix="kvstore-soak-", dir=DEFAULT_SCRATCH))
    print(f"seed {arguments.seed}; if this fails, the logs and drives stay in {folder}", flush=True)
    choose = random.Random(arguments.seed)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, choose, secure=not arguments.plain)
        broken = soak(stack, cluster, choose, 60 * arguments.minutes)
    if broken:
        sys.exit("\n".join(broken))
    shutil.rmtree(folder)


def soak(stack, cluster, choose, seconds):
    """Returns the promises that were broken. A wrong byte or a crash ends the run at once."""
    red, blue = TENANTS
    engines = [
        stack.enter_context(cluster.engine(tenant, lane=lane, replicas=replicas))
        for tenant, lane, replicas in [(red, "auto", 2), (red, "grpc", 2), (blue, "tcp", 1)]
    ]
    faults, began = Counter(), time.monotonic()
    with sampled([cluster.survivor, *engines]) as usage:
        deck = []
        while (elapsed_s := time.monotonic() - began) < seconds:
            deck = deck or choose.sample(cluster.faults, len(cluster.faults))
            name = (fault := deck.pop()).__name__.replace("_", " ")
            time.sleep(choose.uniform(1, 4))
            print(f"{elapsed_s:5.0f} s  {name}", flush=True)
            fault()
            faults[name] += 1
            assert all(engine.alive for engine in engines), "an engine has failed"
            for node in cluster.nodes:
                assert node.process.poll() is None, f"{node.name} has died"
                node.port.scrape()
    print(f"\n{', '.join(f'{name}: {count}' for name, count in sorted(faults.items()))}\n")
    return [*judge_engines(engines), *judge_usage(usage), *judge_nodes(cluster)]


@contextlib.contextmanager
def sampled(watched):
    usage, done = Usage(), threading.Event()

    def sample():
        while not done.wait(0.5):
            for each in watched:
                usage.sample(each.name, each.process.pid)

    (thread := threading.Thread(target=sample)).start()
    try:
        yield usage
    finally:
        done.set()
        thread.join()


def judge_engines(engines):
    rows = []
    for engine in engines:
        counts, late_s = engine.finish()
        hit_rate = counts["blocks_read"] / (counts["blocks_read"] + counts["blocks_missed"])
        checked = f"{counts['bytes_read'] / 1e9:.2f} GB"
        rows.append(
            [engine.name, f"{counts['calls']:,}", checked, f"{hit_rate:.0%}", f"{late_s:+.3f} s"]
        )
        if counts["late_calls"]:
            yield f"{engine.name} had {counts['late_calls']} calls past their deadlines"
        if hit_rate < 0.25:
            yield f"{engine.name} hit too rarely for its bytes to have been checked"
    print_table(["client", "calls", "checked", "hits", "latest, against its deadline"], rows)


def judge_usage(usage):
    rows = []
    for name, measure, early, late, flat in usage.changes():
        rows.append([name, measure, f"{early:.0f}", f"{late:.0f}", verdict(flat)])
        if not flat:
            yield f"{name} grew from {early:.0f} to {late:.0f} {measure}"
    print_table(["process", "measure", "second quarter", "last quarter", "flat"], rows)


def judge_nodes(cluster):
    def left(node):
        page = node.port.scrape()
        return {
            name: n for name in ("pinned_bytes", "lent_bytes", "connections") if (n := page(name))
        }

    for node in cluster.nodes:
        yield from (f"{node.name} logged {line}" for line in node.crashes())
        with contextlib.suppress(AssertionError):
            eventually(lambda node=node: not left(node))
        if held := left(node):
            yield f"{node.name} still has {held} with every client gone"
    page = cluster.survivor.port.scrape()
    totals = {
        "RAM hits": page("hits_total", tier="ram"),
        "flash hits": page("hits_total", tier="flash"),
        "evicted": page("evicted_blocks_total"),
        "corrupt": page("corrupt_blocks_total"),
        "drive errors": page("drive_errors_total"),
    }
    print(f"{cluster.survivor.name}:", ", ".join(f"{n:,.0f} {k}" for k, n in totals.items()))


if __name__ == "__main__":
    main()
