"""The node under load: time holding the GIL, CPU time, many clients at once, and memory."""

import itertools
import multiprocessing
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import psutil

from benchmarks.report import print_table, verdict
from benchmarks.setups import secrets, secured
from kvstore import Namespace
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

Work = Callable[[Client, np.random.Generator], Iterator[int]]

_SECONDS = 3.0
_SAMPLES_A_SECOND = 500
_MIB = 1 << 20

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["kvstore_client"])


def main() -> None:
    rows = [*_gil_time(), *_cpu_time(), *_many_clients(), *_memory()]
    print_table(["what", "target", "measured", "met"], rows)


def _gil_time() -> Iterator[list[str]]:
    """py-spy samples which thread holds the GIL, while one client moves 32 MiB blocks."""
    blocks = np.ones((4, 32 * _MIB), np.uint8)
    keys = Namespace("benchmark", "uint8", 1).keys(range(len(blocks)))
    with LocalNode("--ram", "512MiB") as node:
        for lane, call in itertools.product(("tcp", "shm"), ("put", "get")):
            with Client(node.address, lane=lane) as client:
                client.put(keys, blocks)
                moved = 0
                with _sampling_gil(node.process.pid) as share:
                    start = time.perf_counter()
                    while (elapsed := time.perf_counter() - start) < _SECONDS:
                        if call == "put":
                            client.delete(keys)
                        done = (client.put if call == "put" else client.get_into)(keys, blocks)
                        moved += int(done.sum()) * blocks.shape[1]
            held_us = share[0] * elapsed * 1e6 / (moved / _MIB)
            what = f"GIL held, `{lane}` {call}"
            yield [what, "under 10 µs a MiB", f"{held_us:.1f} µs", verdict(held_us < 10)]


def _cpu_time() -> Iterator[list[str]]:
    """Of all the node's threads, for gets of 2 MiB blocks from RAM. `kvstore plan` goes by it."""
    blocks = np.ones((128, 2 * _MIB), np.uint8)
    keys = Namespace("benchmark", "uint8", 1).keys(range(len(blocks)))
    with secrets() as files:
        tls = {"token": files / "default.token", "tls": files / "ca.pem"}
        for name, flags, options in ("with TLS", secured(files), tls), ("unencrypted", [], {}):
            with LocalNode(*flags) as node, Client(node.address, lane="tcp", **options) as client:
                assert client.put(keys, blocks).all()
                process, gets = psutil.Process(node.process.pid), 20
                before = sum(process.cpu_times()[:2])
                assert all(client.get_into(keys, blocks).all() for _ in range(gets))
                seconds = (sum(process.cpu_times()[:2]) - before) / (gets * blocks.nbytes / 1e9)
            yield [f"CPU for a GB, `tcp` get, {name}", "none", f"{seconds:.2f} s", ""]


@contextmanager
def _sampling_gil(pid: int) -> Iterator[list[float]]:
    """Afterwards, the list holds the share of samples in which some thread had the GIL."""
    share: list[float] = []
    with tempfile.NamedTemporaryFile("r") as samples:
        flags = f"--gil --nonblocking -f raw -r {_SAMPLES_A_SECOND} -d {_SECONDS:.0f} -p {pid}"
        command = ["py-spy", "record", *flags.split(), "-o", samples.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
            assert spy.stdout
            spy.stdout.readline()  # it has attached
            yield share
            counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read())
    assert counts, "py-spy could not sample the node"
    # A sample that could not be read is of a thread in motion, so it counts as holding the GIL.
    share.append(sum(map(int, counts.groups())) / (_SAMPLES_A_SECOND * _SECONDS))


def _many_clients() -> Iterator[list[str]]:
    """Client processes read batches of four 2 MiB blocks, out of 512 MiB."""
    with LocalNode() as node, Client(node.address, timeout=20) as client:
        keys = Namespace("benchmark", "uint8", 1).named(map(str, range(256)))
        assert client.put(keys, np.ones((256, 2 * _MIB), np.uint8)).all()
        for lane in "tcp", "shm":
            rates = {
                n: _run_clients(n, partial(_read, n), node.address, lane) for n in (1, 2, 4, 16, 64)
            }
            ratio = rates[64] / max(rates.values())
            listed = ", ".join(f"{n}: {rate / 1e9:.1f}" for n, rate in rates.items())
            measured = f"{ratio:.2f} (GB/s by clients, {listed})"
            yield [f"64 clients, `{lane}`", "0.8 of the best", measured, verdict(ratio >= 0.8)]


def _read(clients: int, client: Client, rng: np.random.Generator) -> Iterator[int]:
    keys = Namespace("benchmark", "uint8", 1).named(map(str, range(256)))
    # The clients' buffers total 512 MiB, or a few clients would gain from the CPU's cache.
    for out in itertools.cycle(np.ones((64 // clients, 4, 2 * _MIB), np.uint8)):
        start = int(rng.integers(len(keys) - len(out)))
        yield int(client.get_into(keys[start : start + len(out)], out).sum()) * out.shape[1]


def _memory() -> Iterator[list[str]]:
    """The peak, while 63 clients on all three lanes write and read blocks of 1 B to 8 MiB."""
    ram = 256 * _MIB
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        drives = [f"--drive={Path(folder, name)}:512MiB" for name in "ab"]
        with LocalNode("--ram", str(ram), *drives) as node, Client(node.address) as client:
            process, peak, done = psutil.Process(node.process.pid), [-np.inf], threading.Event()

            def watch() -> None:
                while not done.wait(0.02):
                    blocks = client.stats()[node.address].get("blocks", 0)
                    peak.append(process.memory_info().rss - ram - 96 * blocks)

            watcher = threading.Thread(target=watch)
            watcher.start()
            _run_clients(63, _churn, node.address, "shm", "tcp", "grpc", seconds=15)
            done.set()
            watcher.join()
    what, target = "memory beyond `--ram` and 96 B a block", "200 MiB"
    yield [what, target, show_size(max(peak)), verdict(max(peak) <= 200 * _MIB)]


def _churn(client: Client, rng: np.random.Generator) -> Iterator[int]:
    source = rng.integers(0, 256, 8 * _MIB, np.uint8)
    while True:
        size = int(2 ** rng.uniform(0, 23))
        count = min(len(source) // size, 4096)
        keys = Namespace("benchmark", "uint8", 1, salt=rng.bytes(8)).keys(range(count))
        blocks = source[: count * size].reshape(count, size)
        client.put(keys, blocks)
        hit = client.get_into(keys, out := np.empty_like(blocks))
        assert np.array_equal(out[hit], blocks[hit])
        yield int(hit.sum()) * size


def _run_clients(
    count: int, work: Work, address: str, *lanes: str, seconds: float = _SECONDS
) -> float:
    """Their total bytes a second."""
    barrier, results = _processes.Barrier(count), _processes.Queue()
    clients = [
        _processes.Process(
            target=_client,
            args=(work, n, address, lanes[n % len(lanes)], seconds, barrier, results),
        )
        for n in range(count)
    ]
    for client in clients:
        client.start()
    starts, ends, moved = zip(*(results.get(timeout=120) for _ in clients), strict=True)
    for client in clients:
        client.join()
    return float(sum(moved) / (max(ends) - min(starts)))


def _client(
    work: Work, seed: int, address: str, lane: str, seconds: float, barrier: Barrier, results: Queue
) -> None:
    with Client(address, lane=lane, timeout=20) as client:
        batches = work(client, np.random.default_rng(seed))
        next(batches)
        barrier.wait()
        start, moved = time.monotonic(), 0
        while time.monotonic() - start < seconds:
            moved += next(batches)
        results.put((start, time.monotonic(), moved))
        barrier.wait()  # or the exits would compete with those still at work


if __name__ == "__main__":
    main()
