"""A node on several drives: a slow one, recovery, the cost of idling, and fairness among tenants.

`python -m benchmarks.drives [GROUP...]` runs some groups only. The drives go under TMPDIR, which
needs 7 GiB free. Drives of a set speed are a model; see `modelled_drives.py`.
"""

import contextlib
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.flash import (
    GIB,
    MIB,
    Node,
    Row,
    at_least,
    at_most,
    new_keys,
    noise,
    require,
    run_groups,
    seconds,
)
from kvstore import Keys
from kvstore.protocol import MAX_KEYS
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

MODELLED = sys.executable, "-m", "benchmarks.modelled_drives"


class ModelledNode(Node):
    command = MODELLED


class ModelledTenantsNode(LocalNode):
    command = MODELLED


def drive_flags(folder: Path, size: int, speeds: Sequence[int]) -> list[str]:
    names = (f"{secrets.token_hex(4)}@{speed}" for speed in speeds)
    return [f"--drive={folder / name}:{size}" for name in names]


def tenants_flag(folder: Path, count: int) -> tuple[str, list[str]]:
    """Also returns their tokens."""
    tokens = [secrets.token_hex(32) for _ in range(count)]
    (path := folder / "tenants.toml").touch(0o600)
    path.write_text("".join(f'[tenants.t{n}]\ntoken = "{t}"\n' for n, t in enumerate(tokens)))
    return f"--tenants={path}", tokens


def slow_drive(folder: Path) -> Iterator[Row]:
    """A client puts 1 MiB blocks as fast as it can, and then flushes."""
    size, blocks = 512 * MIB, noise(32, MIB)
    for speeds in [200, 200, 200, 50], [200, 200, 200, 120]:
        with ModelledNode(folder, 512 * MIB, [], *drive_flags(folder, size, speeds)) as node:
            node.fill(keys := new_keys(len(speeds) * size // MIB), blocks)
            for state in "full", "empty":
                if state == "empty":  # and no longer new, which a virtual disk may find slower
                    node.client.delete(keys)
                    require(node.client.flush())
                cost = node.cost(MIB, partial(node.fill, new := new_keys(1400), blocks))
                keys += new
                what = f"writes to {state} drives of {', '.join(map(str, speeds))} MB/s"
                used = node.stat("flash_used_bytes") / size / len(speeds)
                measured = f"{cost.rate / 1e6:.0f} MB/s; {used:.0%} of the space in use"
                yield at_least(what, measured, cost.rate / 1e6 / sum(speeds), 0.9)


def ten_drives(folder: Path) -> Iterator[Row]:
    size, blocks = 512 * MIB, noise(64, MIB)
    with Node(folder, GIB, [size] * 10) as node:
        for state in "empty", "full":
            cost = node.cost(MIB, partial(node.fill, new_keys(10 * size // MIB), blocks))
            what = f"1 MiB puts to ten {state} drives: seconds on the loop for each GB"
            yield what, f"{cost.rate / 1e6:,.0f} MB/s", f"{cost.loop_s:.3f}", "none", ""


def recovery(folder: Path) -> Iterator[Row]:
    count, taken_s = 1 << 20, []
    for drives in 1, 4:
        with Node(folder, 64 * MIB, [GIB // drives] * drives, f"--max-blocks={count}") as node:
            node.fill(new_keys(count), noise(MAX_KEYS, 64))
            taken_s.append(min(node.restart() for _ in range(2)))
            require(node.stat("blocks") == count)
    one, four = taken_s
    what = "restart with a million blocks: time on four drives, over that on one"
    yield at_most(what, f"{four:.2f} s; one drive {one:.2f}", four / one, 1.1)


def idling(folder: Path) -> Iterator[Row]:
    """Each tenant has stored and read some blocks, and its client has gone."""
    for count in 1, 32:
        flag, tokens = tenants_flag(folder, count)
        flags = "--ram=256MiB", flag, *drive_flags(folder, 128 * MIB, [0] * 10)
        began = time.perf_counter()
        with LocalNode(*flags) as node:
            start_s = time.perf_counter() - began
            for token in tokens:
                with Client(node.address, token=token, timeout=60) as client:
                    require(client.put(keys := new_keys(10), blocks := noise(10, 64 << 10)))
                    require(client.flush() and client.get_into(keys, blocks).all())
            time.sleep(2)
            system = psutil.Process(node.process.pid)
            before_s = sum(system.cpu_times()[:2])
            time.sleep(idle_s := 5)
            percent, threads = (
                (sum(system.cpu_times()[:2]) - before_s) / idle_s * 100,
                system.num_threads(),
            )
        what = f"idle on ten drives, with {count} tenant{'s' * (count > 1)}"
        yield at_most(f"{what}: threads", f"started in {start_s:.1f} s", threads, 100)
        yield at_most(f"{what}: % of a core", f"over {idle_s} s", percent, 2)


def fairness(folder: Path) -> Iterator[Row]:
    """Two tenants read one drive cold. The first has four clients, and the second has one."""
    flag, tokens = tenants_flag(folder, 2)
    for sizes in (256 << 10, 256 << 10), (8 * MIB, 256 << 10):
        flags = "--ram=256MiB", "--headroom=1", flag, *drive_flags(folder, GIB, [400])
        with ModelledTenantsNode(*flags) as node, contextlib.ExitStack() as stack:
            flood, other = (
                _Reader(stack.enter_context(Client(node.address, token=token, timeout=60)), size)
                for token, size in zip(tokens, sizes, strict=True)
            )
            rates = _rates([flood] * 4 + [other])
        what = "a drive of 400 MB/s: a tenant's share beside a flood of "
        what += "{} blocks, with its own of {}".format(*map(show_size, sizes))
        measured = "the flood {:.0f} MB/s, the tenant {:.0f}".format(*rates)
        yield at_least(what, measured, rates[1] / sum(rates), 0.4)


def _rates(readers: list["_Reader"]) -> list[float]:
    """Each tenant's MB/s from flash, while all are reading."""
    tenants, stop = list(dict.fromkeys(readers)), threading.Event()
    rates: list[float] = []

    def watch() -> None:
        time.sleep(0.5)
        before = [each.read_bytes() for each in tenants]
        time.sleep(span_s := 2.5)
        rates.extend(
            (t.read_bytes() - b) / span_s / 1e6 for t, b in zip(tenants, before, strict=True)
        )
        stop.set()

    seconds(watch, *(partial(each.read, stop) for each in readers))
    return rates


class _Reader:
    """Goes round and round three times what its RAM holds, 32 MiB a call."""

    def __init__(self, client: Client, size: int) -> None:
        self._client, self._size = client, size
        self._calls: list[Keys] = [new_keys(32 * MIB // size) for _ in range(12)]
        blocks = noise(32 * MIB // size, size)
        for keys in self._calls:
            require(client.put(keys, blocks))
        require(client.flush())

    def read(self, stop: threading.Event) -> None:
        out = np.empty((32 * MIB // self._size, self._size), np.uint8)
        while not stop.is_set():
            require(self._client.get_into(keys := self._calls.pop(0), out))
            self._calls.append(keys)

    def read_bytes(self) -> int:
        [stats] = self._client.stats().values()
        return int(stats["drives"][0]["read_bytes"])


if __name__ == "__main__":
    run_groups([slow_drive, ten_drives, recovery, idling, fairness], sys.argv[1:])
