"""What a node could move on a storage server with cores to spare.

That is the bytes moved, over its busiest process's seconds on the loop or in the GIL; see
`serial_time.py`. The traffic is the white paper's: 32 clients on the `tcp` lane with TLS and
tokens, 92% reads and 8% writes, and ten drives, which here are folders on one disk.

For each row, every client reads one prompt and puts its share of new blocks, while the node's RAM
is full. The time includes writing those to the drives. "Hot kept" is how much of the prompts
that were read from RAM is still there after the cold reads. Flags for the node may follow `--`.

The white paper's conversations have 3 GB. Here a prompt has 1 GiB by default, and so that their
buffers fit in 8 GiB, eight clients take their turns at a time. It needs 14 GiB of memory, and 55
times a prompt on the disk.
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

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30
_TARGET_BYTES_PER_S = 74e9
_CLIENTS, _CLIENT_PROCESSES = 32, 4
_WRITTEN_A_BYTE_READ = 8 / 92
_SHAPES = "256:1024", "2048:1024", "32768:1024"
_RAM_BYTES, _HOT_BYTES, _BUFFER_BYTES = 4 * _GIB, _GIB, 8 * _GIB

_COLD = range(_CLIENTS)  # prompts are numbered, and the hot ones come next
_SHIFT_BYTES = 8  # between the contents of two blocks, so that no two are alike

Connect = Callable[..., Client]
Workers = list[ProcessPoolExecutor]  # of one process each, which keeps its clients and buffers


@dataclass(frozen=True)
class Shape:
    block_bytes: int
    get_bytes: int
    prompt_bytes: int

    @property
    def hot(self) -> range:
        return range(_COLD.stop, _COLD.stop + _HOT_BYTES // self.prompt_bytes)

    @property
    def filling(self) -> range:
        """The prompts that fill RAM. After these come those of each row's puts."""
        return range(self.hot.stop, self.hot.stop + _RAM_BYTES // self.prompt_bytes)

    def keys(self, prompt: int) -> Keys:
        namespace = Namespace("benchmark", "uint8", 1, salt=str(prompt).encode())
        return namespace.keys(range(self.prompt_bytes // self.block_bytes))

    def blocks(self, prompt: int) -> list[Bytes]:
        count, content = self.prompt_bytes // self.block_bytes, _random_bytes(64 * _MIB)
        starts = (prompt * count + np.arange(count)) * _SHIFT_BYTES
        return [content[start : start + self.block_bytes] for start in starts]

    def new_buffer(self) -> Bytes:
        return np.ones((self.prompt_bytes // self.block_bytes, self.block_bytes), np.uint8)


def main(
    node_flags: Annotated[list[str] | None, typer.Argument()] = None,
    shards: Annotated[list[int] | None, typer.Option(help="Makes a table for each.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A block's KiB:a get's MiB.")] = None,
    prompt_mib: Annotated[int, typer.Option(min=32, max=1024)] = 1024,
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
        new_worker = partial(ProcessPoolExecutor, 1, spawn, _make_buffers, (shapes[0],))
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
        drive_bytes = 3 * shape.filling.stop * shape.prompt_bytes // drives // 2
        folders = [f"--drive={folder}/{number}:{drive_bytes}" for number in range(drives)]
        # The clients keep the disk busy, and the gate would refuse their puts for that.
        flags = ["--headroom=1", *folders, *flags]
        with LocalNode(f"--ram={_RAM_BYTES // 4}", *flags) as node:
            store(node, range(shape.hot.stop))
            assert node.stop() == 0
        with LocalNode(f"--ram={_RAM_BYTES}", *flags) as node:
            store(node, shape.filling)
            for _ in range(2):  # which also has the node learn how fast its drives are
                _read_hot(node, connect, shape)
            yield node


def _row(
    node: LocalNode, connect: Connect, workers: Workers, shape: Shape, cold: bool
) -> list[str]:
    with connect(node.address) as client:
        [before] = client.stats().values()
        with serial_times(node.process.pid) as times:
            began = monotonic()
            _everyone(workers, partial(_take_turn, shape, cold))
            assert client.flush()
            seconds = monotonic() - began
        [after] = client.stats().values()

    read, written, ram_hits, flash_hits = (
        after[name] - before[name]
        for name in ("read_bytes", "stored_bytes", "ram_hits", "flash_hits")
    )
    tier, hits = ("flash", flash_hits) if cold else ("RAM", ram_hits)
    kept = f"{_read_hot(node, connect, shape):.0%}" if cold else ""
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


def _read_hot(node: LocalNode, connect: Connect, shape: Shape) -> float:
    """Returns the share of them that was in RAM."""
    out = shape.new_buffer()
    with connect(node.address) as client:
        [before] = client.stats().values()
        for prompt in shape.hot:
            assert client.get_into(shape.keys(prompt), out).all()
        [after] = client.stats().values()
    return float(after["ram_hits"] - before["ram_hits"]) / (len(shape.hot) * len(out))


def _everyone(workers: Workers, step: Callable[[int], object]) -> None:
    """Has all the clients take a step at once."""
    shares = [range(n, _CLIENTS, len(workers)) for n in range(len(workers))]
    for done in [w.submit(_together, step, s) for w, s in zip(workers, shares, strict=True)]:
        done.result()


@cache
def _random_bytes(count: int) -> Bytes:
    return np.random.default_rng(0).integers(0, 1 << 64, count // 8, np.uint64).view(np.uint8)


# The rest runs in the workers, on a thread for each client that has a buffer.

_clients: dict[int, Client] = {}
_buffers: list[Bytes] = []


def _make_buffers(shape: Shape) -> None:
    at_once = min(_BUFFER_BYTES // shape.prompt_bytes, _CLIENTS)
    _buffers.extend(shape.new_buffer() for _ in range(at_once // _CLIENT_PROCESSES))


def _together(step: Callable[[int], object], clients: range) -> None:
    with ThreadPoolExecutor(len(_buffers)) as threads:
        list(threads.map(step, clients))


def _read(shape: Shape, client: int, prompt: int, count: int | None = None) -> None:
    """Reads and checks the prompt, or its first blocks."""
    keys, out = shape.keys(prompt)[:count], _buffers.pop().reshape(-1, shape.block_bytes)
    out[:, 0] += 1  # so that what an earlier get has left cannot pass the check
    for start in range(0, len(keys), step := shape.get_bytes // shape.block_bytes):
        part = slice(start, min(start + step, len(keys)))
        assert _clients[client].get_into(keys[part], out[part]).all()
    for got, expected in zip(out[:count], shape.blocks(prompt), strict=False):
        assert np.array_equal(got.view(np.uint64), expected.view(np.uint64))
    _buffers.append(out)


def _connect(connect: Connect, shape: Shape, client: int) -> None:
    """With a first get, which opens the connections and starts the node's threads."""
    _clients[client] = connect()
    _read(shape, client, shape.hot[0], max(shape.prompt_bytes // shape.block_bytes // 4, 1))


def _take_turn(shape: Shape, cold: bool, client: int) -> None:
    def read() -> None:
        _read(shape, client, _COLD[client] if cold else shape.hot[client % len(shape.hot)])

    def write() -> None:
        share = _WRITTEN_A_BYTE_READ * shape.prompt_bytes / shape.block_bytes
        count = round(share * (client + 1)) - round(share * client)
        prompt = shape.filling.stop + cold * _CLIENTS + client
        assert _clients[client].put(shape.keys(prompt)[:count], shape.blocks(prompt)[:count]).all()

    for step in (read, write) if client // _CLIENT_PROCESSES % 2 else (write, read):
        step()


def _close(client: int) -> None:
    _clients.pop(client).close()


if __name__ == "__main__":
    typer.run(main)
