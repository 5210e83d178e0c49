"""Admission and scheduling on a real node with rate-limited drives, under open-loop arrivals.

The baseline is the same node with the gate off, and with reads in first-come order and never cut.
As a script with `node` first, this file is that baseline, or a node whose drive can be slowed.
"""

import contextlib
import functools
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.report import print_table, verdict
from kvstore import Keys, Namespace
from kvstore.arrays import Array
from kvstore_client import Client
from kvstore_client.local import LocalNode

BLOCK = 128 << 10
CAPACITY = 100e6  # two drives
TIMEOUT_S = 2.0

_SYSTEM, _FIRST, _TURNS, _THINK_S = 1, 7, 4, 2.0  # blocks, blocks, later turns, seconds
_CONVERSATION_BYTES = BLOCK * (_FIRST + _TURNS + sum(range(_FIRST, _FIRST + _TURNS)))
_SPACE = Namespace("benchmark", "uint8", 1)
_BLOCKS = np.ones((64, BLOCK), np.uint8)

Row = list[str]


class _Baseline(LocalNode):
    command = (sys.executable, "-m", "benchmarks.admission", "node", "first-come")


class _Slowable(LocalNode):
    command = (sys.executable, "-m", "benchmarks.admission", "node", "slowable")


@contextlib.contextmanager
def _store(kind: type[LocalNode], keys: Keys | None = None) -> Iterator[tuple[LocalNode, Client]]:
    """A node that starts with these blocks on its drives."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        flags = ["--ram=16MiB", *(f"--drive={Path(folder, name)}:1280MiB" for name in "ab")]
        if keys:
            with LocalNode(*flags, "--headroom=1") as node, Client(node.address) as client:
                _fill(client, keys)
        flags += [f"--drive-limit={CAPACITY / 2:.0f}", *["--headroom=1"] * (kind is _Baseline)]
        with kind(*flags) as node, Client(node.address, timeout=TIMEOUT_S) as client:
            yield node, client


def _fill(client: Client, keys: Keys) -> None:
    for start in range(0, len(keys), len(_BLOCKS)):
        assert client.put(keys[start : start + len(_BLOCKS)], _BLOCKS, timeout=30).all()
    assert client.flush()


def _arrivals(per_s: float, seconds: float, *, bursty: bool = True) -> Array:
    """Poisson times. If bursty, at twice the rate for two seconds in every four."""
    gaps = np.random.default_rng(0).exponential(1 / per_s, int(3 * per_s * seconds) + 9)
    times = gaps.cumsum()
    times = times // 4 * 4 + times % 4 / 2 if bursty else times
    return times[times < seconds]


def _open_loop(times: Array, work: Callable[[int, float], None]) -> None:
    """Starts each piece of work at its time, whatever became of those before."""
    start = time.monotonic()
    with ThreadPoolExecutor(1024) as threads:
        jobs = []
        for number, offset in enumerate(times.tolist()):
            time.sleep(max(start + offset - time.monotonic(), 0))
            jobs.append(threads.submit(work, number, start + offset))
        for job in jobs:
            job.result()


def _figures(client: Client) -> dict[str, Any]:
    (node,) = client.stats().values()
    return node


@dataclass
class _Chats:
    turns_s: list[float] = field(default_factory=list)  # a turn that is not whole takes TIMEOUT_S
    refusals_s: list[float] = field(default_factory=list)
    admitted: int = 0
    demand: list[float] = field(default_factory=list)
    rss: list[int] = field(default_factory=list)

    @property
    def p99_ms(self) -> float:
        return float(np.percentile(self.turns_s, 99)) * 1000


def _chat(kind: type[LocalNode], load: float, seconds: float, settle_s: float) -> _Chats:
    """Conversations under one system prompt. The first `settle_s` are left out of the figures."""
    result, done = _Chats(), threading.Event()
    with _store(kind) as (node, client):
        begin = time.monotonic()

        def counts(at: float) -> bool:
            return bool(settle_s <= at - begin < seconds)

        def converse(number: int, at: float) -> None:
            tokens = [0] * _SYSTEM + [number + 1] * (_FIRST + _TURNS)
            keys, held = _SPACE.keys(tokens), _SYSTEM + _FIRST
            matched, asked = client.match(keys[:held]), time.monotonic()
            if not client.put(keys[matched:held], _BLOCKS[matched:held]).all():
                result.refusals_s += [time.monotonic() - asked] * counts(at)
                return
            result.admitted += counts(at)
            out = np.empty((len(keys), BLOCK), np.uint8)
            for pause in np.random.default_rng(number).uniform(0.5, 1.5, _TURNS) * _THINK_S:
                if done.wait((at := at + pause) - time.monotonic()):
                    return
                matched = client.match(keys[: held + 1])
                whole = client.get_into(keys[:matched], out[:matched]).sum() == held
                result.turns_s += [time.monotonic() - at if whole else TIMEOUT_S] * counts(at)
                client.put(keys[matched : (held := held + 1)], _BLOCKS[matched:held])

        def watch() -> None:
            while time.monotonic() - begin < seconds:
                time.sleep(1)
                if counts(time.monotonic()) and (admission := _figures(client).get("admission")):
                    result.demand.append(admission["resources"][0]["average_bytes_per_s"])
                    result.rss.append(psutil.Process(node.process.pid).memory_info().rss)
            done.set()

        threading.Thread(target=watch).start()
        _open_loop(_arrivals(load * CAPACITY / _CONVERSATION_BYTES, seconds), converse)
    return result


def _conversations() -> Iterator[Row]:
    calm = _chat(LocalNode, 0.45, 40, 0)
    demand = f"average demand up to {max(calm.demand) / CAPACITY:.2f} of capacity"
    measured = f"{len(calm.refusals_s)} of {calm.admitted} refused; {demand}"
    yield [
        "0.45 of capacity, bursts of twice that",
        "nothing refused",
        measured,
        "",
        verdict(not calm.refusals_s),
    ]

    ours, baseline = _chat(LocalNode, 3, 90, 40), _chat(_Baseline, 3, 30, 15)
    ratio = ours.p99_ms / calm.p99_ms
    measured = f"{ratio:.2f}x ({ours.p99_ms:.0f} against {calm.p99_ms:.0f} ms)"
    measured += f"; demand {min(ours.demand) / CAPACITY:.2f} to {max(ours.demand) / CAPACITY:.2f}"
    failed = f"{baseline.p99_ms:.0f} ms; {len(baseline.refusals_s)} first puts timed out"
    yield ["3x capacity: p99 of a turn", "2x that at 0.45", measured, failed, verdict(ratio <= 2)]
    slowest = np.percentile(ours.refusals_s, 99) * 1000
    yield [
        "3x capacity: p99 of a refusal",
        "under 10 ms",
        f"{slowest:.1f} ms",
        "",
        verdict(slowest < 10),
    ]
    grew = (max(ours.rss) - ours.rss[0]) / 2**20
    yield ["3x capacity: memory over 50 s", "flat", f"+{grew:.1f} MiB", "", verdict(grew < 10)]


def _read(kind: type[LocalNode], lengths: Array, load: float, seconds: float) -> Array:
    """For each read: the blocks asked for, those that came, and the seconds that it took."""
    keys = _SPACE.keys(range(16_384))  # more than is ever asked for within one deadline
    with _store(kind, keys) as (_, client):
        times = _arrivals(load * CAPACITY / (lengths.mean() * BLOCK), seconds, bursty=load > 1)
        counts = np.random.default_rng(1).choice(lengths, len(times))
        starts = counts.cumsum() - counts  # each block is read in turn, so none is still in RAM
        results = np.zeros((len(times), 3))

        def read(number: int, at: float) -> None:
            some: Keys = keys[(starts[number] + np.arange(counts[number])) % len(keys)]
            out = np.empty((len(some), BLOCK), np.uint8)
            began = time.monotonic()
            hits = client.get_into(some, out).sum()
            results[number] = len(some), hits, time.monotonic() - (began if load > 1 else at)

        _open_loop(times, read)
    return results


def _overload() -> Iterator[Row]:
    seconds = 20
    ours, baseline = (_read(kind, np.array([32]), 3, seconds) for kind in (LocalNode, _Baseline))

    def on_time(reads: Array) -> float:
        # The last burst ends 2 s early, and its reads have until their deadlines.
        return float(reads[reads[:, 2] <= TIMEOUT_S, 1].sum() * BLOCK / seconds / CAPACITY)

    what, share = "reads alone at 3x capacity", on_time(ours)
    yield [
        f"{what}: on time",
        "0.8 of capacity",
        f"{share:.2f}",
        f"{on_time(baseline):.2f}",
        verdict(share >= 0.8),
    ]
    longest = [f"{reads[:, 2].max():.3f} s" for reads in (ours, baseline)]
    yield [
        f"{what}: longest call",
        f"{TIMEOUT_S:g} s",
        *longest,
        verdict(ours[:, 2].max() <= TIMEOUT_S),
    ]


def _mixed() -> Iterator[Row]:
    lengths = np.array([4] * 9 + [128])
    waits = []
    for kind in LocalNode, _Baseline:
        asked, hits, seconds = _read(kind, lengths, 0.8, 40).T
        waits.append((seconds - asked * BLOCK / CAPACITY, np.mean(hits < asked)))
    (ours, ours_short), (baseline, baseline_short) = waits
    what = "short and long prompts at 0.8"
    for name, figure, target in ("mean", np.mean, 0.5), ("longest", np.max, 2):
        ratio = figure(ours) / figure(baseline)
        measured = f"{ratio:.2f}x ({figure(ours) * 1000:.0f} ms; {ours_short:.1%} not whole)"
        other = f"{figure(baseline) * 1000:.0f} ms; {baseline_short:.1%} not whole"
        yield [
            f"{what}: {name} wait",
            f"{target}x first-come",
            measured,
            other,
            verdict(ratio <= target),
        ]


def _slowdown() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        rate = Path(folder, "a.rate")
        rate.write_text("200e6")
        flags = "--ram=16MiB", f"--drive={Path(folder, 'a')}:256MiB"
        with _Slowable(*flags) as node, Client(node.address) as client:
            keys, out = _SPACE.keys(range(1024)), _BLOCKS.copy()
            _fill(client, keys)
            before, began = _figures(client)["drives"][0]["bytes_per_s"], time.monotonic()
            rate.write_text("50e6")
            for start in range(0, 60 * 32, 32):  # 8 MB/s, a light load
                client.get_into(keys[start % 768 :][:32], out[:32])
                if (after := _figures(client)["drives"][0]["bytes_per_s"]) < 1.2 * before / 4:
                    break
                time.sleep(0.5)
            took = time.monotonic() - began
    measured = f"{took:.1f} s ({before / 1e6:.0f} to {after / 1e6:.0f} MB/s)"
    yield [
        "a drive drops to a quarter (simulated)",
        "followed in 10 s",
        measured,
        "",
        verdict(took <= 10),
    ]


def _run_node(kind: str) -> None:
    from kvstore_server import main as server
    from kvstore_server.admission import control
    from kvstore_server.flash import read_order
    from kvstore_server.flash.device.files import Files

    class SlowFiles(Files):
        lock = threading.Lock()

        def transfer(
            self, operation: int, addresses: Array, lengths: Array, offsets: Array
        ) -> Array:
            with self.lock:
                time.sleep(
                    lengths.sum() / float(self.folder.with_suffix(".rate").read_text() or 1e8)
                )
            return super().transfer(operation, addresses, lengths, offsets)

    if kind == "slowable":
        server.run = functools.partial(server.run, open_folder=SlowFiles)
    else:
        read_order.due_time = lambda now, *_: now
        control.Admission.arrivals = lambda _, caller, slots, deadline: (
            np.zeros(0),
            time.monotonic(),
        )
    server.main()


def main() -> None:
    parts = {f.__name__[1:]: f for f in (_conversations, _overload, _mixed, _slowdown)}
    rows = [row for name in sys.argv[1:] or parts for row in parts[name]()]
    print_table(["load", "target", "measured", "baseline", "met"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["node"]:
        del sys.argv[1]
        _run_node(sys.argv.pop(1))
    else:
        main()
