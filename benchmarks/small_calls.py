"""Calls for one key, one after another, beside Valkey."""

import contextlib
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np

from benchmarks import systems
from benchmarks.report import print_table, verdict
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

SYSTEMS = "Valkey", "tcp", "shm"
_PUT_BYTES = 23_040
_GET_BYTES = 512, 23_040, 64 << 10, 256 << 10, 1 << 20
_CLIENTS = 16
_ROUNDS = 5  # after one to warm up
_CALLS, _MOST_BYTES = 200, 32 << 20  # for each client, in a round

Trial = tuple[str, int]  # what to call, and the size of the blocks


def main() -> None:
    with LocalNode() as node, systems.valkey(), _workers(node.address) as workers:

        def row(name: str, trial: Trial, clients: int, target: float) -> list[str]:
            valkey, *ours = seconds = _compare(workers[:clients], trial)
            gains = [f"{valkey / each:.2f}x" for each in ours]
            met = verdict(valkey / max(ours) >= target)
            return [name, *(f"{each * 1e6:.0f}" for each in seconds), *gains, f"{target:g}x", met]

        rows = [
            row(f"{kind}, {who}", (kind, _PUT_BYTES), clients, target)
            for who, clients, target in (("1 client", 1, 1), (f"{_CLIENTS} clients", _CLIENTS, 2))
            for kind in ("put to one prompt", "put of unrelated keys")
        ]
        for size in _GET_BYTES:
            rows.append(row(f"get, {show_size(size)}", ("get", size), 1, 1 if size < 1024 else 1.5))
    gains = (f"{lane} to Valkey" for lane in SYSTEMS[1:])
    print_table(["µs for each call of one key", *SYSTEMS, *gains, "target", "met"], rows)


def _compare(workers: list[Connection], trial: Trial) -> list[float]:
    """Each system's median time for a call, with all the workers' calls counted together."""

    def all_do(*order: object) -> None:
        for worker in workers:
            worker.send(order)
        for worker in workers:
            worker.recv()

    def take_turn(name: str) -> float:
        all_do(name, *trial)  # prepare
        began = perf_counter()
        all_do()
        seconds = perf_counter() - began
        all_do()  # check
        return seconds / len(workers) / _calls(trial[1])

    _, *rounds = ([take_turn(name) for name in SYSTEMS] for _ in range(_ROUNDS + 1))
    return list(map(statistics.median, zip(*rounds, strict=True)))


def _calls(size: int) -> int:
    return min(_CALLS, _MOST_BYTES // size)


@contextlib.contextmanager
def _workers(address: str) -> Iterator[list[Connection]]:
    context, pipes = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        for number in range(_CLIENTS):
            ours, theirs = context.Pipe()
            (process := context.Process(target=_work, args=(number, address, theirs))).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        yield pipes


def _work(number: int, address: str, orders: Connection) -> None:
    systems.keep_freed_memory()
    ours = {lane: systems.Kvstore(Client(address, lane=lane), lane) for lane in SYSTEMS[1:]}
    everyone = {"Valkey": systems.Valkey(), **ours}
    for turn in range(1 << 62):
        name, kind, size = orders.recv()
        for step in _steps(everyone[name], f"{number}-{turn}", kind, size):
            orders.send(None)
            orders.recv()
            step()
        orders.send(None)


def _steps(
    system: systems.Kvstore | systems.Valkey, salt: str, kind: str, size: int
) -> list[Callable[[], None]]:
    """Prepares a turn. Returns its timed calls, and the check that follows them."""
    count = _calls(size)
    if kind == "put of unrelated keys":
        each = [system.keys(f"{salt}-{n}", 1) for n in range(count)]
    else:
        keys = system.keys(salt, count)
        each = [keys[n : n + 1] for n in range(count)]
    block = np.random.default_rng().integers(0, 256, (1, size), np.uint8)
    out = np.ones_like(block)

    def put() -> None:
        for key in each:
            system.put(key, block)
        system.match(key)  # a node may not leave work undone

    def get() -> None:
        for key in each:
            system.get_one(key, out)

    def check() -> None:
        for key in each:
            out[:] = 0
            assert bytes(system.get_one(key, out)[0]) == block.tobytes()
        system.delete(sum(each[1:], each[0]))

    if kind == "get":
        put()
    return [get if kind == "get" else put, check]


if __name__ == "__main__":
    main()
