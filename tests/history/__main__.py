"""A cluster under random faults, and a check of all that its clients were told.

Run by `make test-history`. The seed decides the faults and each client's calls, but not their
timing, so a failure may take several runs to show again.
"""

import argparse
import contextlib
import itertools
import logging
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from kvstore_cli.options import DEFAULT_SCRATCH
from kvstore_cli.signals import unwind_on_signals
from tests import forking
from tests.client.cluster.network import build_bridge
from tests.history.checker import Checker
from tests.history.cluster import Cluster
from tests.history.operations import FAULTS, Journal
from tests.history.traffic import Traffic

# A run goes on until it has had all of this.
ENOUGH = Counter(
    {
        **dict.fromkeys(FAULTS, 1),
        "acknowledged delete": 20,
        "acknowledged clear": 1,
        "erasure left as a hint": 5,
        "flushed block": 6,
        "hit": 2000,
        "hit in the near cache": 10,
        "call cut short": 3,
    }
)
_OVERTIME_S = 120
_LONG_FAULT_S = 17  # longer than a lease in etcd, and than a node remembers a delete
_LONG_EVERY = 8  # rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0, help="by default, each fault once")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--only", choices=["list", "etcd"])
    arguments = parser.parse_args()
    unwind_on_signals()
    logging.disable(logging.WARNING)  # the faults cause many
    # Otherwise a command would take longer to start than most faults last.
    forking.IMPORTED += (
        "kvstore_cli.main",
        "kvstore_cli.commands.clear",
        "kvstore_cli.commands.repair",
    )
    build_bridge()
    targets = [arguments.only] if arguments.only else ["list", "etcd"]
    for target in targets:
        folder = Path(tempfile.mkdtemp(prefix="kvstore-history-", dir=DEFAULT_SCRATCH))
        title = f"seed {arguments.seed}, under {target}"
        print(f"{title}; if this fails, the history and the log stay in {folder}", flush=True)
        seconds = 60 * arguments.minutes / len(targets)
        if broken := run(folder, f"{arguments.seed} {target}", seconds, etcd=target == "etcd"):
            sys.exit("\n\n".join([*broken, f"failed with {title}"]))
        shutil.rmtree(folder)


def run(folder, seed, seconds, *, etcd):
    """Returns the promises that were broken."""
    journal, choose = Journal(folder / "history"), random.Random(seed)
    ends = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, journal, etcd=etcd)
        with (traffic := Traffic(cluster, seed)).running():
            for number, kinds in enumerate(pairs_of_faults(choose), 1):
                time.sleep(1)
                long = number % _LONG_EVERY == 0 and ends - time.monotonic() > _LONG_FAULT_S
                play_round(cluster, traffic, choose, kinds, _LONG_FAULT_S if long else 1.5)
                overtime_s = time.monotonic() - ends
                if overtime_s > _OVERTIME_S or (
                    overtime_s > 0 and Checker(journal.read()).counts() >= ENOUGH
                ):
                    break
        broken = list(cluster.crashes())
    return broken + judge(journal.read())


def pairs_of_faults(choose):
    """Every kind comes once before any comes again. A power cut is always the second of a pair."""
    while True:
        deck = choose.sample([kind for kind in FAULTS if kind != "power cut"], len(FAULTS) - 1)
        deck.append("power cut")
        pairs = [deck[at : at + 2] for at in range(0, len(deck), 2)]
        yield from choose.sample(pairs, len(pairs))


def play_round(cluster, traffic, choose, kinds, seconds):
    """The faults begin one after another, and end in any order."""
    print(" and ".join(kinds), flush=True)
    with contextlib.ExitStack() as stack:
        endings = []
        nodes = choose.sample(cluster.nodes, len(cluster.nodes))
        if "kill a shard" in kinds:
            nodes.remove(cluster.sharded)
            nodes.insert(kinds.index("kill a shard"), cluster.sharded)
        for kind, node in zip(kinds, nodes, strict=False):
            if kind == "power cut":
                cluster.cut_the_power()
            else:
                fault = stack.enter_context(contextlib.ExitStack())
                host = choose.choice(cluster.client_hosts)
                fault.enter_context(cluster.suffering(kind, node, host))
                endings.append((fault, node))
            time.sleep(choose.uniform(0.2, 1))
        time.sleep(seconds)
        for fault, node in choose.sample(endings, len(endings)):
            fault.close()
            traffic.read_from(node)
    traffic.read_as_a_new_client()
    cluster.audit()
    for node in *cluster.nodes, cluster.near:
        traffic.read_from(node)


def judge(history):
    checker = Checker(history)
    counts, violations = checker.counts(), checker.violations()
    figures = ", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items()))
    print(f"in {history[-1].end - history[0].start:.0f} s, {figures}", flush=True)
    broken = [f"too little was tested: {dict(ENOUGH - counts)} short"] if ENOUGH - counts else []
    by_promise = sorted(violations, key=lambda violation: violation.promise)
    for _, same in itertools.groupby(by_promise, lambda violation: violation.promise):
        first, *rest = same
        broken.append(checker.explain(first) + f"\nand {len(rest)} more like it" * bool(rest))
    return broken


if __name__ == "__main__":
    main()
