"""How long each kind of work holds the node's loop, with 10 and with 100 million blocks.

`python -m benchmarks.pauses [--millions N...] [--only STEP...]`. A hundred million blocks take
14 GB of RAM, and 2 GB under TMPDIR. large_store.py says what is real and what is stood in for.

A timer is due every millisecond, and a *hold* is the time between two of its calls. So it includes
whatever kept the loop from running: other threads, the kernel, and the Store's regular work.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

import numpy as np
import uvloop

from benchmarks.flash import new_keys, random, require
from benchmarks.large_store import BLOCK_BYTES, MAX_AGE_S, RARE_MODEL, open_large_store
from benchmarks.report import print_table, verdict
from kvstore.arrays import Checksums, Digests
from kvstore.protocol import MAX_KEYS
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore_server.blocks.selection import EVERY_BLOCK, Selection
from kvstore_server.erasure import eraser
from kvstore_server.flash.device import retry
from kvstore_server.host import heap
from kvstore_server.store import Put, Store

TARGET_S = 0.02
CALL_KEYS = 1024
PATIENCE_S = 120.0
CUT_OFF_S = 4.0  # for the work that touches every block, and so takes a minute or more


class Holds:
    """The longest since `reset`, and the most CPU time that the loop itself spent in any."""

    def __init__(self) -> None:
        self.reset()
        self._note()

    def reset(self) -> None:
        self.longest_s = self.busiest_s = 0.0
        self._last = time.perf_counter(), time.thread_time()

    def _note(self) -> None:
        (then, spent), self._last = self._last, (time.perf_counter(), time.thread_time())
        self.longest_s = max(self.longest_s, self._last[0] - then)
        self.busiest_s = max(self.busiest_s, self._last[1] - spent)
        asyncio.get_running_loop().call_later(0.001, self._note)


class WallClock:
    def __init__(self) -> None:
        self.ahead_s = 0.0

    def __call__(self) -> float:
        return time.time() + self.ahead_s


class Work:
    """Each public method is a row, named by its docstring. They run in this order, on one Store."""

    def __init__(self, store: Store, wall_clock: WallClock) -> None:
        self._store, self._wall_clock = store, wall_clock
        self._states, self._index, self._flash = store._states, store._index, store._flash

    async def idle(self) -> None:
        """idling for a second, with a full garbage collection"""
        await asyncio.sleep(1)
        gc.collect()

    async def rehash(self) -> None:
        """replacing the hash table, at the pace of the largest puts"""
        index, old = self._index, self._index._table
        while index._table is old or index._old_table:
            index.rehash_for(MAX_KEYS)
            require(index._next_table or index._table is not old)
            await asyncio.sleep(0)

    async def stats(self) -> None:
        """hiding a restarted member's blocks, stats, and confirming them"""
        hidden = self._store._visibility.hide_until_confirmed()
        await asyncio.sleep(0)
        require(self._store.stats().blocks == hidden == self._states.unconfirmed_blocks)
        await asyncio.sleep(0)
        self._store._visibility.confirm()

    async def survey(self) -> None:
        """the survey's sample"""
        require(len((await self._store.sample()).fingerprints))

    async def scan(self) -> None:
        """100 pages of Scan"""
        cursor = 0
        for _ in range(100):
            *_, cursor = self._store.listings.scan(cursor)
            await asyncio.sleep(0)

    async def clear(self) -> None:
        """clearing one block in 200, and wiping RAM and the drives"""
        selection = Selection.of(pb.ClearRequest(models=[RARE_MODEL]))
        report = await self._store.clear(selection, timeout_s=PATIENCE_S)
        require(report.erased and report.blocks.total())

    async def expiry(self) -> None:
        """expiring one block in 200, and wiping"""
        self._wall_clock.ahead_s = MAX_AGE_S * 3 / 4
        await self._store._eraser.expire(time.monotonic() + PATIENCE_S)
        require(self._store._visibility.expired_blocks)

    async def small_puts(self) -> None:
        """100 puts of 1,024 blocks, and a flush: evicting from all three, and compacting drives"""
        for _ in range(100):
            await self._put(CALL_KEYS, BLOCK_BYTES)
        require(await self._store.flush(timeout_s=PATIENCE_S))

    async def cold_gets(self) -> None:
        """100 gets of 1,024 blocks from flash"""
        for _ in range(100):
            with self._store.get(self._some(CALL_KEYS), timeout_s=PATIENCE_S) as get:
                while not (await get.next_part()).last:
                    pass
            await asyncio.sleep(0)

    async def large_puts(self) -> None:
        """4 puts of 32 MiB, and a flush: defragmenting RAM, and compacting drives"""
        for _ in range(4):
            await self._put(1, 32 << 20)
        require(await self._store.flush(timeout_s=PATIENCE_S))

    async def resize(self) -> None:
        """growing a drive's index file, and shrinking it"""
        reclaimer, drive = self._flash._flusher._reclaimer, self._flash.drives[1]
        limit = drive.records.limit
        await reclaimer.fit_index(drive, drive.records.free + 1)
        require(drive.records.limit > limit)
        limit = (drive.block_count + limit) // 2  # below some records that are in use
        require(await reclaimer._exclusively(drive, lambda: reclaimer._shrink_index(drive, limit)))

    async def deletes(self) -> None:
        """500 deletes of 1,024 blocks, and their commits"""
        for _ in range(500):
            self._store.delete(self._some(CALL_KEYS))
            await asyncio.sleep(0)
        require(await self._store.flush_deletes(timeout_s=PATIENCE_S))

    async def pins(self) -> None:
        """pinning the most blocks allowed, and unpinning them"""
        while self._store.pin(b"client", self._some(CALL_KEYS), PATIENCE_S).mean() > 0.5:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        self._store.unpin_all(b"client")

    async def keeps(self) -> None:
        """keeping 15,360 blocks, and releasing them"""
        info = pb.KeepInfo(name="keep", seconds=PATIENCE_S)
        for _ in range(15):
            reply = await self._store.keep(info, self._some(CALL_KEYS), timeout_s=PATIENCE_S)
            require(not reply.refusal)
        await self._store.release(info.name, range(1), timeout_s=PATIENCE_S)

    async def move(self) -> None:
        """moving the arena, with puts"""
        self._store.retire(old := self._store.arena_file)
        while self._store.arena_file is old:
            await self._put(CALL_KEYS, BLOCK_BYTES)
            await asyncio.sleep(0.02)
        require(await self._store.flush(timeout_s=PATIENCE_S))

    async def lose(self) -> None:
        """losing a drive"""
        self._flash.drives[0].fail("the benchmark has taken it out")
        require(await self._store.flush(timeout_s=PATIENCE_S))

    async def take_back(self) -> None:
        """its return"""
        drive, before = self._flash.drives[0], self._index.count
        await drive.changed.until(lambda: not (drive.fault or drive.returning))
        require(self._index.count > before)

    async def clock(self) -> None:
        """the clock going back, which rewrites every record (the first 4 s)"""
        self._wall_clock.ahead_s -= 3600
        await asyncio.sleep(CUT_OFF_S)
        require(self._store._visibility.ages.corrections)

    async def clear_all(self) -> None:
        """clearing everything (the first 4 s)"""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._store.clear(EVERY_BLOCK, timeout_s=1), CUT_OFF_S)

    def _some(self, count: int) -> Digests:
        """The keys of about so many blocks."""
        slots = np.unique(random.integers(1, self._index.end, count))
        return self._index.digests(slots[self._index.alive(slots)])

    async def _put(self, count: int, size: int) -> None:
        async def receive(_: Views) -> Checksums:
            return np.zeros(count, np.uint64)

        put = Put(new_keys(count), np.full(count, size, np.int32), PATIENCE_S, admitted=True)
        require((await self._store.put(put, receive)).stored)
        await asyncio.sleep(0)


STEPS: dict[str, Callable[[Work], Awaitable[None]]] = {
    name: step for name, step in vars(Work).items() if not name.startswith("_")
}


async def tick(store: Store) -> None:
    """As the node does."""
    while True:
        for _ in range(5):
            store.tick()
            await asyncio.sleep(0.1)
        heap.trim()


async def measure(folder: Path, millions: int, names: list[str]) -> NoReturn:
    """Prints each step's longest hold, its most CPU time in one, and its time in all."""
    eraser.EXPIRE_EVERY_S, retry.FIRST_PAUSE_S = MAX_AGE_S, 0.5
    async with open_large_store(folder, millions * 10**6, wall_clock := WallClock()) as store:
        await store._eraser.expire(time.monotonic() + PATIENCE_S)  # as at each start
        heap.trim()
        work, holds, ticks = Work(store, wall_clock), Holds(), asyncio.create_task(tick(store))
        for name in names:
            holds.reset()
            start = time.perf_counter()
            await STEPS[name](work)
            taken_s = time.perf_counter() - start
            await asyncio.sleep(0.002)
            require(not ticks.done())
            print(json.dumps([holds.longest_s, holds.busiest_s, taken_s]), flush=True)
        os._exit(0)  # the last steps have been cut off, and a stop would wait for them


def run(millions: int, names: list[str]) -> list[list[float]]:
    with tempfile.TemporaryDirectory(prefix="kvstore-bench-") as folder:
        flags = f"--child={folder}", f"--millions={millions}", "--only", *names
        command = sys.executable, "-m", "benchmarks.pauses", *flags
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return list(map(json.loads, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--only", choices=STEPS, nargs="+", default=list(STEPS))
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        heap.configure()
        uvloop.run(measure(flags.child, flags.millions[0], flags.only))
    header, rows = ["work"], []
    for millions in flags.millions:
        header += f"{millions} million: longest hold (the loop's CPU), ms", "in all, s"
    by_size = [run(millions, flags.only) for millions in flags.millions]
    for name, results in zip(flags.only, zip(*by_size, strict=True), strict=True):
        row = [str(STEPS[name].__doc__)]
        for longest_s, busiest_s, taken_s in results:
            row += f"{longest_s * 1e3:.0f} ({busiest_s * 1e3:.0f})", f"{taken_s:.2f}"
        rows.append([*row, verdict(all(result[0] <= TARGET_S for result in results))])
    print_table([*header, f"at most {TARGET_S * 1e3:.0f} ms"], rows)


if __name__ == "__main__":
    main()
