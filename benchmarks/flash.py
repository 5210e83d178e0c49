"""The flash tier beside fio on the same file system. docs/flash.md has the method.

`python -m benchmarks.flash [GROUP...]` runs some groups only. The drives go under TMPDIR, which
needs 17 GiB free.
"""

import contextlib
import itertools
import json
import multiprocessing
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.report import print_table, verdict
from kvstore import Keys, protocol
from kvstore.arrays import Array
from kvstore.keys import LINEAGE, fingerprints
from kvstore.protocol import MAX_KEYS
from kvstore.units import show_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.local import LocalNode
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode

MIB, GIB = 1 << 20, 1 << 30
LARGE = 32 * MIB
TURNS = 3  # the node and fio take turns, and each side's median counts
FIO_OPTIONS = (
    "--name=fio --direct=1 --ioengine=libaio --scramble_buffers=0 --gtod_reduce=1 "
    "--group_reporting --output-format=json"
)
FIO_TIME = "--time_based --ramp_time=300ms --runtime=1s"
PROMPT_BLOCKS = 128
COLD_SIZES = 256 << 10, MIB, 2 * MIB, LARGE
ENCRYPTED_SIZES = {
    LARGE: 2 * GIB,
    MIB: GIB,
    64 << 10: GIB,
    4096: 256 * MIB,
    512: 64 * MIB,
}  # a turn

Row = tuple[str, str, str, str, str]

random = np.random.default_rng(0)


def at_least(what: str, measured: str, value: float, target: float) -> Row:
    return what, measured, f"{value:.2f}", f"at least {target}", verdict(value >= target)


def at_most(what: str, measured: str, value: float, target: float) -> Row:
    return what, measured, f"{value:.2f}", f"at most {target}", verdict(value <= target)


class Cost(NamedTuple):
    rate: float  # bytes a second
    cpu_s: float  # for each GB, in the node and its clients together
    loop_s: float  # for each GB, on the node's loop


def beside_fio(what: str, target: float, ours: Callable[[], Cost], fio: Callable[[], float]) -> Row:
    rate, cpu_s, loop_s, fio_rate = np.median([(*ours(), fio()) for _ in range(TURNS)], axis=0)
    measured = f"{rate / 1e6:,.0f} MB/s; fio {fio_rate / 1e6:,.0f}"
    measured += f"; CPU {cpu_s:.2f} s a GB, loop {loop_s:.3f}"
    return at_least(what, measured, rate / fio_rate, target)


def new_keys(count: int) -> Keys:
    """Prompts of random keys, which are quicker to make by the million than hashed ones."""
    digests = random.integers(0, 2**64, (count, 2), np.uint64)
    lineage = np.zeros(count, LINEAGE)
    lineage["depth"] = np.arange(count) % PROMPT_BLOCKS
    lineage["parent"] = np.roll(fingerprints(digests), 1) * (lineage["depth"] > 0)
    return Keys(digests, lineage)


def noise(count: int, size: int) -> Array:
    return random.integers(0, 256, (count, size), np.uint8)


def require(outcome: Any) -> None:
    if not np.all(outcome):
        raise SystemExit("a call missed or failed, so the figures would mean nothing")


def seconds(*jobs: Callable[[], Any]) -> float:
    """Runs the jobs at once."""
    with ThreadPoolExecutor(len(jobs)) as threads:
        start = perf_counter()
        list(threads.map(lambda job: job(), jobs))
        return perf_counter() - start


class Fio:
    """Works on a file that has been written in full, as a drive that has wrapped has."""

    def __init__(self, folder: Path, size: int) -> None:
        self._file = f"--filename={folder}/fio", f"--size={size}"
        self._run("--rw=write --bs=4M --iodepth=8 --end_fsync=1")

    def tuned(self, job: str, *tunings: str, time: str = FIO_TIME) -> Callable[[], float]:
        """The job with the tuning that does best in a trial. With no `time` it makes one pass."""
        timed = [f"{job} {tuning} {time}" for tuning in tunings]
        return partial(self._run, max(timed, key=self._run) if len(timed) > 1 else timed[0])

    def _run(self, options: str) -> float:
        """Bytes a second."""
        huge_pages = "env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"  # as the node's arena has
        command = [*huge_pages, "fio", *self._file, *FIO_OPTIONS.split(), *options.split()]
        [job] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["jobs"]
        return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])


class Node(LocalNode):
    def __init__(self, folder: Path, ram: int, sizes: Sequence[int], *flags: str) -> None:
        drives = [f"--drive={tempfile.mkdtemp(dir=folder)}:{size}" for size in sizes]
        # Some rows put while readers take all that the drive can do, which the gate would refuse.
        super().__init__(f"--ram={ram}", "--headroom=1", *drives, *flags)

    def start(self) -> None:
        super().start()
        self.client = Client(self.address, timeout=60)
        self.system = psutil.Process(self.process.pid)

    def kill(self) -> None:
        self.client.close()
        super().kill()

    def restart(self) -> float:
        """Leaves the RAM tier empty. Returns the seconds from launch until the node serves."""
        self.kill()
        return seconds(self.start)

    def stat(self, name: str) -> Any:
        return self.client.stats()[self.address][name]

    def fill(self, keys: Keys, blocks: Array) -> None:
        """Stores the same bytes under batch after batch of keys."""
        for start in range(0, len(keys), len(blocks)):
            batch = keys[start : start + len(blocks)]
            require(self.client.put(batch, blocks[: len(batch)]))
        require(self.client.flush())

    def read(self, keys: Keys, out: Array) -> None:
        for start in range(0, len(keys), len(out)):
            batch = keys[start : start + len(out)]
            require(self.client.get_into(batch, out[: len(batch)]))

    def cost(self, size: int, *jobs: Callable[[], Any]) -> Cost:
        """Of the blocks that the jobs stored or read. Hits in RAM do not count."""

        def blocks() -> int:
            return int(self.stat("flash_hits") + self.stat("stored_blocks"))

        def busy_s() -> Array:
            [loop] = (thread for thread in self.system.threads() if thread.id == self.process.pid)
            cpu_s = process_time() + sum(self.system.cpu_times()[:2])
            return np.array([cpu_s, loop.user_time + loop.system_time])

        blocks_before, busy_before_s = blocks(), busy_s()
        taken_s = seconds(*jobs)
        spent_s, count_bytes = busy_s() - busy_before_s, (blocks() - blocks_before) * size
        return Cost(count_bytes / taken_s, *spent_s * 1e9 / count_bytes)


def small_reads(folder: Path) -> Iterator[Row]:
    keys, asked = new_keys(1 << 20), 1 << 18
    fio = Fio(folder, 512 * len(keys)).tuned(
        "--rw=randread --bs=512 --iodepth=128 --iodepth_batch=32 --iodepth_batch_complete_max=128",
        "--numjobs=1",
        "--numjobs=2",
    )
    with Node(folder, 16 * MIB, [GIB]) as node:
        node.fill(keys, noise(MAX_KEYS, 512))
        node.restart()
        shuffled = iter(random.permutation(len(keys)).reshape(-1, asked // 4))

        def ours() -> Cost:
            shares = [keys[share] for share in itertools.islice(shuffled, 4)]
            return node.cost(512, *(partial(node.read, s, noise(1024, 512)) for s in shares))

        before = node.system.io_counters().read_bytes
        yield beside_fio("random 512 B reads, 1,024 a batch, cold", 0.7, ours, fio)
        read = (node.system.io_counters().read_bytes - before) / (TURNS * asked)
        yield at_most("bytes read for each asked for", f"{read:.0f} B a block", read / 512, 1.2)


def large_writes(folder: Path) -> Iterator[Row]:
    size, blocks = 2 * GIB, noise(2, LARGE)
    fio = Fio(folder, size)
    job, tunings = "--rw=write --end_fsync=1", ("--bs=32M --iodepth=4", "--bs=1M --iodepth=32")
    # For a set time fio writes over its file again and again, and syncs only the last pass. A disk
    # with a large write cache, such as a virtual one, never has to store the others.
    rewriting, once = fio.tuned(job, *tunings), fio.tuned(job, *tunings, time="")
    with Node(folder, 512 * MIB, [size]) as node:
        node.fill(new_keys(size // LARGE), blocks)

        def ours() -> Cost:
            return node.cost(LARGE, partial(node.fill, new_keys(size // LARGE), blocks))

        before = node.system.io_counters().write_bytes
        what = "sustained 32 MiB writes to a full drive"
        yield beside_fio(f"{what}; fio syncs all that it writes", 0.8, ours, once)
        yield beside_fio(f"{what}; fio syncs once", 0.8, ours, rewriting)
        written = (node.system.io_counters().write_bytes - before) / (TURNS * 2 * size)
        yield at_most("bytes written for each stored", "as the kernel counts", written, 1.2)
        yield usable("32 MiB", node, size, 0.9)


def small_share(folder: Path) -> Iterator[Row]:
    with Node(folder, 64 * MIB, [size := 256 * MIB]) as node:
        node.fill(new_keys(3 * size // 512), noise(MAX_KEYS, 512))
        yield usable("512 B", node, size, 0.8)


def usable(name: str, node: Node, size: int, target: float) -> Row:
    used = node.stat("flash_used_bytes")
    measured = f"{used / MIB:,.0f} of {size / MIB:,.0f} MiB"
    return at_least(f"usable share of a drive, {name} blocks", measured, used / size, target)


def large_reads(folder: Path) -> Iterator[Row]:
    """Two clients read eight times what RAM holds, 64 MiB a call. In the last row one does."""
    held = 2 * GIB
    fio = Fio(folder, held)
    shapes = [(size, held // 8, 2, 2 * LARGE) for size in COLD_SIZES]
    for size, ram, clients, call_bytes in *shapes, (MIB + 1, 64 * MIB, 1, 32 * (MIB + 1)):
        outs = [noise(call_bytes // size, size) for _ in range(clients)]
        tunings = {f"--bs={size - size % 4096} --iodepth={max(LARGE // size, 4)}"}
        theirs = fio.tuned("--rw=randread", *tunings | {"--bs=1048576 --iodepth=32"})
        with (
            tempfile.TemporaryDirectory(dir=folder) as drive,
            Node(Path(drive), ram, [held * 5 // 4]) as node,
        ):
            node.fill(keys := new_keys(held // size), outs[0])
            node.restart()
            each = len(keys) // clients
            jobs = [partial(node.read, keys[n * each :][:each], out) for n, out in enumerate(outs)]
            what = f"cold reads of {show_size(size)} blocks"
            if clients == 1:
                what = "cold reads of 1 MiB + 1 x 32, one call at a time, with 64 MiB of RAM"
            target = 0.85 if size == LARGE else 0.7
            yield beside_fio(what, target, partial(node.cost, size, *jobs), theirs)


def mixed_load(folder: Path) -> Iterator[Row]:
    size, keys, blocks = 8 * GIB, new_keys(5 * GIB // LARGE), noise(2, LARGE)
    fio = Fio(folder, size)
    with Node(folder, 512 * MIB, [size]) as node:
        filler = new_keys(size // LARGE - len(keys) - 8)
        node.fill(keys + filler, blocks)
        node.client.delete(filler)
        require(node.client.flush())  # or the restart, which is a crash, may bring them back
        node.restart()
        for outstanding in 160, 800:
            yield beside_fio(
                f"92% reads and 8% writes of 32 MiB, {outstanding} outstanding",
                0.85,
                partial(mixed, node, keys, blocks, outstanding),
                # 800 buffers of 32 MiB would not fit in memory.
                fio.tuned(f"--rw=randrw --rwmixread=92 --iodepth={outstanding}", "--bs=1M"),
            )


def mixed(node: Node, keys: Keys, blocks: Array, outstanding: int) -> Cost:
    """Four clients ask for 92% of the blocks at once, while the others are put."""
    written = new_keys(outstanding * 8 // 100)
    each = (outstanding - len(written)) // 4

    def read(mine: Keys, out: Array) -> None:
        require(node.client.get_into(mine[np.arange(each) % len(mine)], [out] * each))

    jobs = [partial(read, keys[n::4], out) for n, out in enumerate(noise(4, LARGE))]
    cost = node.cost(LARGE, *jobs, partial(node.fill, written, blocks))
    node.client.delete(written)
    return cost


def striping(folder: Path) -> Iterator[Row]:
    loads = {"one get of 16 blocks of 2 MiB": 16, "gets of 256 blocks of 2 MiB, 64 at a time": 256}
    taken_s: dict[tuple[str, int], float] = {}
    for drives in 1, 4:
        with Node(folder, 512 * MIB, [GIB] * drives) as node:
            node.fill(keys := new_keys(16 * 5 + 256), out := noise(64, 2 * MIB))
            node.flags += ("--drive-limit=200MB/s",)
            node.restart()
            single, many = loads
            gets = [partial(node.read, keys[n : n + 16], out) for n in range(0, 16 * 5, 16)]
            taken_s[single, drives] = statistics.median(map(seconds, gets))
            taken_s[many, drives] = seconds(partial(node.read, keys[-256:], out))
    for load, count in loads.items():
        one, four = (count * 2 * MIB / 1e6 / taken_s[load, drives] for drives in (1, 4))
        measured = f"{four:.0f} MB/s; one drive {one:.0f}"
        yield at_least(f"four drives of 200 MB/s, {load}", measured, four / one, 3.6)


def encryption(folder: Path) -> Iterator[Row]:
    (key := folder / "key").write_text(secrets.token_hex(32))
    for size, held in ENCRYPTED_SIZES.items():
        blocks, count = noise(min(2 * LARGE // size, 1024), size), held // size
        outs = [noise(len(blocks), size) for _ in range(2)]
        rates = defaultdict(list)
        with contextlib.ExitStack() as stack:
            nodes = [
                stack.enter_context(Node(folder, held // 4, [held * 3 // 2], *flags))
                for flags in ([], [f"--encryption-key={key}"])
            ]
            for turn, node in itertools.product(range(2 + 5), nodes):
                writing = node.cost(size, partial(node.fill, keys := new_keys(count), blocks))
                cold = keys[random.permutation(count * 3 // 4)]
                jobs = [partial(node.read, cold[n::2], out) for n, out in enumerate(outs)]
                reading = node.cost(size, *jobs)
                node.client.delete(keys)
                if turn >= 2:  # by now the files have been written once
                    rates["writes", node].append((writing.rate, 1e9 / writing.cpu_s))
                    rates["cold reads", node].append((reading.rate, 1e9 / reading.cpu_s))
        for what in "writes", "cold reads":
            plain, hidden = (np.median(rates[what, node], axis=0) / 1e6 for node in nodes)
            measured = "{:,.0f} MB/s, {:,.0f} a core; plain {:,.0f}, {:,.0f}".format(
                *hidden, *plain
            )
            name = f"encrypted {what} of {show_size(size)}, for each core"
            yield at_least(name, measured, hidden[1] / plain[1], 0.7)


def erasure(folder: Path) -> Iterator[Row]:
    """Every other block is cleared, which leaves the most to do for each byte."""
    for size, count in (LARGE, 128), (512, 1 << 20):
        with Node(folder, 128 * MIB, [2 * size * count]) as node:
            keys = new_keys(count)
            keys.lineage["salt"] = np.arange(count) % 2
            node.fill(keys, noise(min(2 * LARGE // size, MAX_KEYS), size))
            request = pb.ClearRequest(salts=[1], timeout_ms=60_000)
            with contextlib.closing(RemoteNode(node.address, Dialer.of())) as remote:
                taken_s = [seconds(partial(clear, remote, request)) for _ in range(2)]
            require(node.stat("blocks") == count // 2)
        measured = f"{size * count / 2e6 / taken_s[0]:,.0f} MB/s; again {taken_s[1] * 1e3:.0f} ms"
        what = f"clearing every other one of {count:,} blocks of {show_size(size)}, seconds"
        yield what, measured, f"{taken_s[0]:.2f}", "none", ""


def clear(remote: RemoteNode, request: pb.ClearRequest) -> None:
    require(remote.call(protocol.CLEAR, request, Deadline(60)).erased)


def probe(address: str, pipe: Connection) -> None:
    """Looks a key up every millisecond until told to stop, and reports the slowest answer."""
    with Client(address, timeout=60) as client:
        key, slowest_s = new_keys(1), 0.0
        client.contains(key)
        pipe.send("ready")
        while not pipe.poll(0.001):
            start = perf_counter()
            client.contains(key)
            slowest_s = max(slowest_s, perf_counter() - start)
    pipe.send(slowest_s)


@contextlib.contextmanager
def probing(node: Node, pauses_s: list[float]) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=probe, args=(node.address, theirs), daemon=True).start()
    ours.recv()
    yield
    ours.send("stop")
    pauses_s.append(ours.recv())


def lookup_s(node: Node, keys: Keys) -> float:
    times = []
    for _ in range(500):
        batch = keys[random.integers(0, len(keys), 1024)]
        start = perf_counter()
        require(node.client.contains(batch))
        times.append(perf_counter() - start)
    return statistics.median(times)


def many_blocks(folder: Path) -> Iterator[Row]:
    keys, blocks = new_keys(10_000_000), noise(4096, 64)
    pauses_s: list[float] = []
    with Node(folder, 64 * MIB, [2 * GIB], f"--max-blocks={len(keys)}") as node:
        node.fill(keys[:1024], blocks)
        empty_s, empty_bytes = lookup_s(node, keys[:1024]), node.system.memory_info().rss
        for start, millions in (1024, 1), (1_000_000, 10):
            with probing(node, pauses_s):
                node.fill(keys[start : millions * 1_000_000], blocks)
            grown_bytes = node.system.memory_info().rss - empty_bytes
            taken_s = node.restart()
            require(node.stat("blocks") == millions * 1_000_000)
            what = f"restart with {millions} million blocks, seconds a million"
            yield at_most(what, f"{taken_s:.1f} s", taken_s / millions, 2)
        restarted_bytes = node.system.memory_info().rss - empty_bytes
        full_s = lookup_s(node, keys)
    for when, count in ("as stored", grown_bytes), ("after a restart", restarted_bytes):
        what = f"ten million blocks {when}, bytes of RAM each"
        yield at_most(what, f"{count / MIB:.0f} MiB", count / len(keys), 96)
    measured = f"{full_s * 1e6:.0f} µs; with 1,024 blocks {empty_s * 1e6:.0f}"
    yield at_most("ten million blocks, a lookup of 1,024 keys", measured, full_s / empty_s, 2)
    yield at_most("longest pause on the way there, ms", "of one lookup", max(pauses_s) * 1e3, 50)


GROUPS = (
    small_reads,
    large_writes,
    large_reads,
    mixed_load,
    striping,
    small_share,
    many_blocks,
    erasure,
    encryption,
)


def run_groups(every: Sequence[Callable[[Path], Iterator[Row]]], names: Sequence[str]) -> None:
    groups = {group.__name__: group for group in every}
    if unknown := set(names) - groups.keys():
        raise SystemExit(f"no group {min(unknown)!r}; there are {', '.join(groups)}")
    rows: list[Row] = []
    for name in names or groups:
        with tempfile.TemporaryDirectory(prefix="kvstore-bench-") as folder:
            rows += groups[name](Path(folder))
    print_table(["what", "measured", "result", "target", "met"], rows)


if __name__ == "__main__":
    run_groups(GROUPS, sys.argv[1:])
