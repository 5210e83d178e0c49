"""What a node could move on a storage server with cores to spare.

That is the bytes moved, over its busiest process's seconds on the loop or in the GIL; see
`serial_time.py`. The traffic is the white paper's: 32 clients on the `tcp` lane with TLS and
tokens, 92% reads and 8% writes, and ten drives, which here are folders on one disk.

For each row, every client reads one prompt and puts its share of new blocks, while the node's RAM
is full. The time includes writing those to the drives. "Hot kept" is how much of the prompts
that were read from RAM is still there after the cold reads. Flags for the node may follow `--`.
"""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import print_table, verdict
from benchmarks.serial_time import serial_times
from benchmarks.setups import secrets, secured
from kvstore import Keys, Namespace
from kvstore.arrays import Bytes
from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.local import LocalNode

_KIB, _MIB = 1 << 10, 1 << 20
_TARGET_BYTES_PER_S = 74e9
_CLIENTS, _CLIENT_PROCESSES = 32, 4
_WRITTEN_A_BYTE_READ = 8 / 92
_SHAPES = "256:256", "2048:256", "32768:256", "2048:32"

# Prompts are numbered. After these come those of each row's puts.
_COLD = range(_CLIENTS)
_HOT = range(_COLD.stop, _COLD.stop + 4)
_FILLING = range(_HOT.stop, _HOT.stop + 16)
_SHIFT_BYTES = 64  # between the contents of two prompts, so that no two blocks are alike

Connect = Callable[..., Client]
Workers = list[ProcessPoolExecutor]  # of one process each, which keeps its clients and buffers


@dataclass(frozen=True)
class Shape:
    block_bytes: int
    get_bytes: int
    prompt_bytes: int

    def keys(self, prompt: int) -> Keys:
        namespace = Namespace("benchmark", "uint8", 1, salt=str(prompt).encode())
        return namespace.keys(range(self.prompt_bytes // self.block_bytes))

    def blocks(self, prompt: int) -> Bytes:
        content = _random_bytes(self.prompt_bytes + _MIB)[prompt * _SHIFT_BYTES :]
        return content[: self.prompt_bytes].reshape(-1, self.block_bytes)


def main(
    node_flags: Annotated[list[str] | None, typer.Argument()] = None,
    shards: Annotated[list[int] | None, typer.Option(help="Makes a table for each.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A block's KiB:a get's MiB.")] = None,
    prompt_mib: Annotated[int, typer.Option(help="It takes 54 times this in memory.")] = 256,
    drives: int = 10,
    folder: Annotated[Path, typer.Option(help="Where the drives go.")] = Path("/var/tmp"),
) -> None:
    prompt_bytes = prompt_mib * _MIB
    shapes = [
        Shape(int(kib) * _KIB, min(int(mib) * _MIB, prompt_bytes), prompt_bytes)
        for kib, mib in (each.split(":") for each in shape or _SHAPES)
    ]
    with contextlib.ExitStack() as stack:
        files, spawn = stack.enter_context(secrets()), multiprocessing.get_context("spawn")
        new_worker = partial(ProcessPoolExecutor, 1, spawn, shapes[0].blocks, (0,))
        workers = [stack.enter_context(new_worker()) for _ in range(_CLIENT_PROCESSES)]
        token = (files / "default.token").read_text().strip()
        connect = partial(Client, token=token, tls=files / "ca.pem", timeout=60)
        for sharding in [[f"--shards={count}"] for count in shards or ()] or [[]]:
            flags, rows = [*sharding, *(node_flags or ())], []
            for each in shapes:
                with _filled_node(each, [*secured(files), *flags], folder, drives, connect) as node:
                    over_tcp = partial(connect, node.address, lane="tcp")
                    _everyone(workers, partial(_connect, over_tcp, each))
                    rows += [_row(node, connect, workers, each, cold) for cold in (False, True)]
                    _everyone(workers, _close)
            title = " ".join(["block", *(f"`{flag}`" for flag in flags)])
            costs = "loop, µs a MiB", "GIL, µs a MiB", "allows GB/s", "74 GB/s met"
            print_table([title, "get", "from", "writes", "hot kept", "ran at GB/s", *costs], rows)


@contextlib.contextmanager
def _filled_node(
    shape: Shape, flags: list[str], parent: Path, drives: int, connect: Connect
) -> Iterator[LocalNode]:
    """The cold prompts are only on its drives, and the hot ones in its RAM too."""

    def store(node: LocalNode, prompts: range) -> None:
        with connect(node.address) as client:
            for prompt in prompts:
                assert client.put(shape.keys(prompt), shape.blocks(prompt)).all()
            assert client.flush()

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        drive_bytes = 2 * _FILLING.stop * shape.prompt_bytes // drives
        folders = [f"--drive={folder}/{number}:{drive_bytes}" for number in range(drives)]
        # The clients keep the disk busy, and the gate would refuse their puts for that.
        flags = ["--headroom=1", *folders, *flags]
        with LocalNode(f"--ram={4 * shape.prompt_bytes}", *flags) as node:
            store(node, range(_HOT.stop))
            assert node.stop() == 0
        with LocalNode(f"--ram={len(_FILLING) * shape.prompt_bytes}", *flags) as node:
            store(node, _FILLING)
            with connect(node.address) as client:
                for prompt in [*_HOT] * 2:  # which also has the node learn how fast its drives are
                    assert client.get_into(shape.keys(prompt), _out(shape, 0)).all()
            yield node


def _row(
    node: LocalNode, connect: Connect, workers: Workers, shape: Shape, cold: bool
) -> list[str]:
    _everyone(workers, partial(_spoil_buffer, shape))
    with connect(node.address) as client:
        [before] = client.stats().values()
        with serial_times(node.process.pid) as times:
            began = monotonic()
            _everyone(workers, partial(_take_turn, shape, cold))
            assert client.flush()
            seconds = monotonic() - began
        [after] = client.stats().values()
    _everyone(workers, partial(_check, shape, cold))

    read, written, ram_hits, flash_hits = (
        after[name] - before[name]
        for name in ("read_bytes", "stored_bytes", "ram_hits", "flash_hits")
    )
    tier, hits = ("flash", flash_hits) if cold else ("RAM", ram_hits)
    kept = f"{_share_of_hot_in_ram(node, connect, shape):.0%}" if cold else ""
    moved, busiest = read + written, max(times, key=lambda time: time.seconds)
    return [
        show_size(shape.block_bytes),
        show_size(shape.get_bytes),
        f"{tier}, {hits / (ram_hits + flash_hits):.0%}",
        f"{written / moved:.1%}",
        kept,
        f"{moved / seconds / 1e9:.2f}",
        *(f"{cost_s * 1e6 * _MIB / moved:.1f}" for cost_s in (busiest.loop_s, busiest.gil_s)),
        f"{moved / busiest.seconds / 1e9:.0f}",
        verdict(moved / busiest.seconds >= _TARGET_BYTES_PER_S),
    ]


def _share_of_hot_in_ram(node: LocalNode, connect: Connect, shape: Shape) -> float:
    with connect(node.address) as client:
        [before] = client.stats().values()
        for prompt in _HOT:
            assert client.get_into(shape.keys(prompt), _out(shape, 0)).all()
        [after] = client.stats().values()
    return float(after["ram_hits"] - before["ram_hits"]) / (len(_HOT) * len(_out(shape, 0)))


def _everyone(workers: Workers, step: Callable[[int], object]) -> None:
    """Has all the clients take a step at once."""
    shares = [range(n, _CLIENTS, len(workers)) for n in range(len(workers))]
    for done in [w.submit(_together, step, s) for w, s in zip(workers, shares, strict=True)]:
        done.result()


@cache
def _random_bytes(count: int) -> Bytes:
    return np.random.default_rng(0).integers(0, 1 << 64, count // 8, np.uint64).view(np.uint8)


@cache
def _buffer(count: int, _client: int) -> Bytes:
    return np.ones(count, np.uint8)


def _out(shape: Shape, client: int) -> Bytes:
    return _buffer(shape.prompt_bytes, client).reshape(-1, shape.block_bytes)


# The rest runs in the workers, on a thread for each client.

_clients: dict[int, Client] = {}


def _together(step: Callable[[int], object], clients: range) -> None:
    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(step, clients))


def _prompt_of(client: int, cold: bool) -> int:
    return _COLD[client] if cold else _HOT[client % len(_HOT)]


def _connect(connect: Connect, shape: Shape, client: int) -> None:
    """With a first get, which opens the connections and starts the node's threads."""
    _clients[client], out = connect(), _out(shape, client)
    some = slice(len(out) // 4)
    assert _clients[client].get_into(shape.keys(_prompt_of(client, False))[some], out[some]).all()


def _spoil_buffer(shape: Shape, client: int) -> None:
    """So that what an earlier get has left cannot pass the check."""
    _out(shape, client)[:, 0] += 1


def _take_turn(shape: Shape, cold: bool, client: int) -> None:
    def read() -> None:
        keys, out = shape.keys(_prompt_of(client, cold)), _out(shape, client)
        for start in range(0, len(keys), count := shape.get_bytes // shape.block_bytes):
            part = slice(start, start + count)
            assert _clients[client].get_into(keys[part], out[part]).all()

    def write() -> None:
        share = _WRITTEN_A_BYTE_READ * shape.prompt_bytes / shape.block_bytes
        count = round(share * (client + 1)) - round(share * client)
        prompt = _FILLING.stop + cold * _CLIENTS + client
        assert _clients[client].put(shape.keys(prompt)[:count], shape.blocks(prompt)[:count]).all()

    for step in (read, write) if client < _CLIENTS // 2 else (write, read):
        step()


def _check(shape: Shape, cold: bool, client: int) -> None:
    expected = shape.blocks(_prompt_of(client, cold)).view(np.uint64)
    assert all(map(np.array_equal, _out(shape, client).view(np.uint64), expected))


def _close(client: int) -> None:
    _clients.pop(client).close()


if __name__ == "__main__":
    typer.run(main)
