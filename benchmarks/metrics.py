"""What the metrics cost: counting each call on both sides, and answering a scrape."""

import http.client
import signal
import socket
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from benchmarks.report import print_table, verdict
from kvstore import Namespace
from kvstore.latency import Latency
from kvstore_client import Client, metrics
from kvstore_client.local import LocalNode

_PAIRS = 500
_TURN_S = 0.002
_SCRAPE_EVERY_S = 15
_COUNTING = [(Latency, "add"), *((metrics, f"count{end}") for end in ("", "_moved", "_found"))]
_REAL = [getattr(owner, name) for owner, name in _COUNTING]


class SwitchedNode(LocalNode):
    """SIGUSR1 turns its counting on, and SIGUSR2 off."""

    command = (sys.executable, "-m", "benchmarks.metrics")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = f"127.0.0.1:{probe.getsockname()[1]}"
    with SwitchedNode("--ram=128MiB", f"--metrics={port}") as node:
        print_table(["call", "time", "counting adds", "under 2%"], list(_calls(node)))
        headers = "models", "samples", "a scrape", "of 15 s", "longest get meanwhile"
        print_table(headers, list(_scrapes(node, port)))


def _switch(on: bool) -> None:
    """What stands in is a built-in that takes any arguments and does next to nothing."""
    for (owner, name), real in zip(_COUNTING, _REAL, strict=True):
        setattr(owner, name, real if on else "".format)


def _calls(node: LocalNode) -> Iterator[list[str]]:
    for lane in "shm", "tcp":
        with Client(node.address, lane=lane) as client:
            for name, call in _cases(client):
                off_s, share = _compare(node, call)
                cells = f"{off_s * 1e6:,.0f} µs", f"{share:+.1%}", verdict(share < 0.02)
                yield [f"`{lane}`, {name}", *cells]


def _cases(client: Client) -> Iterator[tuple[str, Callable[[], object]]]:
    small, large = (Namespace("benchmark", "uint8", n).keys(range(1024)) for n in (1, 256))
    blocks, large_blocks = np.ones((1024, 512), np.uint8), np.ones((4, 2 << 20), np.uint8)
    assert client.put(small, blocks).all() and client.put(large, large_blocks).all()
    # Keys are cut anew for each call, as an engine's are, so that nothing is cached on them.
    yield "`get` of one 512 B block", lambda: client.get(small[:1])
    yield "`get_into` of one 512 B block", lambda: client.get_into(small[:1], blocks[:1])
    yield "`match` of 1,024 keys", lambda: client.match(small[:])
    yield "`get_into` of 1,024 x 512 B", lambda: client.get_into(small[:], blocks)
    yield "`get_into` of 4 x 2 MiB", lambda: client.get_into(large[:], large_blocks)


def _compare(node: LocalNode, call: Callable[[], object]) -> tuple[float, float]:
    """Short turns with counting on and off, in the same two processes, so that noise cancels."""
    calls = max(int(_TURN_S / (timeit.timeit(call, number=50) / 50)), 2)
    settling_s = _settling_s()

    def turn(on: bool) -> float:
        _switch(on)
        node.process.send_signal(signal.SIGUSR1 if on else signal.SIGUSR2)
        timeit.timeit(call, number=3)
        return timeit.timeit(call, number=calls) / calls + on * settling_s

    pairs = [{on: turn(on) for on in (n % 2 == 0, n % 2 == 1)} for n in range(_PAIRS)]
    turn(True)
    off_s = statistics.median(pair[False] for pair in pairs)
    return off_s, statistics.median(pair[True] / pair[False] for pair in pairs) - 1


def _settling_s() -> float:
    """Each call's share of the work that is done once a second, which a median would hide."""
    tally, calls = metrics.Tally(), 30_000
    tally.lone_hits_s += np.random.default_rng(0).exponential(40e-6, calls).tolist()
    return timeit.timeit(tally.settle, number=1) / calls


def _scrapes(node: LocalNode, port: str) -> Iterator[list[str]]:
    def scrape() -> bytes:
        with closing(http.client.HTTPConnection(port)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read()

    with Client(node.address) as client, ThreadPoolExecutor() as threads:
        for models in 2, 20, 256:
            for number in range(1, models):
                keys = Namespace(f"model-{number}", "uint8", 1).keys([0])
                client.put(keys, [b"block"])
            samples = sum(not line.startswith(b"#") for line in scrape().splitlines())
            scrape_s = statistics.median(timeit.repeat(scrape, number=1, repeat=21))
            longest = []
            for _ in range(21):
                scraping, times = threads.submit(scrape), [0.0]
                while not scraping.done():
                    began = time.perf_counter()
                    client.get(keys)
                    times.append(time.perf_counter() - began)
                longest.append(max(times))
            yield [
                *(f"{models}", f"{samples:,}", f"{scrape_s * 1e3:.1f} ms"),
                *(
                    f"{scrape_s / _SCRAPE_EVERY_S:.2%}",
                    f"{statistics.median(longest) * 1e3:.1f} ms",
                ),
            ]


def _serve() -> None:
    from kvstore_server.main import main as serve

    for number in signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, _: _switch(number == signal.SIGUSR1))
    serve()


if __name__ == "__main__":
    _serve() if sys.argv[1:] else main()
