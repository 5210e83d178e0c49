"""Tenants on one drive: they share its queue and threads, and none can starve another."""

import asyncio
import contextlib
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from kvstore_server.flash.device import drive_queue, probe
from kvstore_server.flash.device.drive_queue import MAX_TRANSFERS, THREADS, DriveQueue
from kvstore_server.flash.device.jobs import Job, Operation, WaitingJobs
from kvstore_server.flash.device.scheduler import Scheduler
from kvstore_server.flash.format.layout import INDEX
from tests.blocks import eventually, figures
from tests.server.flash.blocks import KIB, MIB, blocks, hits, named, store
from tests.server.flash.faulty import FaultyNode, set_fault
from tests.server.flash.test_throughput import spy

LARGE = 64 * KIB


def tenants(tmp_path, count):
    """The flag of a file with so many, and their tokens."""
    tokens = [f"{n:02}" * 16 + "token" for n in range(count)]
    (path := tmp_path / "tenants.toml").touch(0o600)
    path.write_text("".join(f'[tenants.t{n}]\ntoken = "{t}"\n' for n, t in enumerate(tokens)))
    return f"--tenants={path}", tokens


def drive_threads():
    return sum(thread.name == "drive" for thread in threading.enumerate())


@contextlib.asynccontextmanager
async def sharing(count):
    """So many tenants of one drive, and an event that hung calls can wait for."""
    go_on = threading.Event()
    with contextlib.closing(DriveQueue(None, time.monotonic)) as queue:
        schedulers = [Scheduler(queue, None, time.monotonic) for _ in range(count)]
        try:
            yield schedulers, go_on
        finally:
            go_on.set()
            for scheduler in schedulers:
                await scheduler.until_idle(20)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def test_more_tenants_take_no_more_threads(tmp_path, start_node, drives):
    counts = []
    for count in 1, 8:
        node = start_node(
            "--ram=16MiB", tenants(tmp_path, count)[0], *drives(2, "16MiB"), "--allow-shrink"
        )
        counts.append(psutil.Process(node.process.pid).num_threads())
        assert node.stop() == 0
    assert counts[1] - counts[0] < THREADS


def test_a_tenant_whose_calls_hang_holds_up_no_other(tmp_path, connect, drives, folders):
    flag, tokens = tenants(tmp_path, 2)
    with FaultyNode("--ram=16MiB", flag, *drives(1, "32MiB")) as node:
        keys, _ = (store(connect(node, token=token), "old", 16, LARGE) for token in tokens)
        node.kill()
        node.start()
        hung, other = (connect(node, token=token, timeout=20) for token in tokens)
        set_fault(folders[0] / "tenants" / "t0", read="hang", write="hang", sync="hang")
        new = named("new", 32)
        assert hung.put(new, blocks(new, LARGE)).all()
        for n in range(6):
            assert hung.get(keys[[n]], timeout=0.05) == [None]
        assert all(hits(other, keys, LARGE))
        assert all(hits(other, store(other, "new", 32, LARGE), LARGE))
        assert figures(hung)["drives"][0]["state"] != "failed"  # so they still hung
        eventually(lambda: figures(hung)["drives"][0]["state"] == "stalled")
        assert figures(other)["drives"][0]["state"] == "ok"


@pytest.mark.parametrize("operation", [Operation.READ, Operation.WRITE, Operation.SYNC])
def test_the_threads_that_stand_in_for_hung_ones_leave_afterwards(monkeypatch, operation):
    monkeypatch.setattr(drive_queue, "_OVERDUE_S", 0.01)

    async def run():
        async with sharing(2) as ([hung, other], go_on):
            before = drive_threads()
            calls = [hung.run(each, 1, go_on.wait) for each in list(Operation)[:3] * 6]
            hanging = asyncio.gather(*calls, hung.run_aside(go_on.wait))
            await until(lambda: hung.stuck_s > 0.05)
            assert drive_threads() <= before  # a tenant gets no more for its own hung calls
            async with asyncio.timeout(20):
                assert await other.run(operation, 1, lambda: "done") == "done"
                assert await other.run_aside(str, 1) == "1"
            go_on.set()
            await hanging
            await until(lambda: drive_threads() <= before)

    asyncio.run(run())


def test_a_drive_that_hangs_takes_only_so_many_transfers_and_stalls_for_all(monkeypatch):
    monkeypatch.setattr(drive_queue, "_OVERDUE_S", 0.01)

    async def run():
        async with sharing(12) as (schedulers, go_on):
            begun = []

            def hang():
                begun.append(True)
                go_on.wait()

            reads = asyncio.gather(*(each.run(Operation.READ, 1, hang) for each in schedulers))
            await until(lambda: min(each.stuck_s for each in schedulers) > 0.1)
            assert len(begun) == MAX_TRANSFERS
            go_on.set()
            await reads

    asyncio.run(run())


def test_a_tenant_expects_what_other_readers_leave_and_an_equal_share_at_least():
    async def run():
        async with sharing(3) as ([light, flood, asking], go_on):
            whole = asking.read_bytes_per_s
            reads = [asyncio.create_task(light.run(Operation.READ, 512, go_on.wait))]
            await asyncio.sleep(0)
            assert asking.read_bytes_per_s == pytest.approx(whole, rel=0.001)
            reads.append(asyncio.create_task(flood.run(Operation.READ, 10**15, go_on.wait)))
            await asyncio.sleep(0)
            assert asking.read_bytes_per_s == whole / 3
            go_on.set()
            await asyncio.gather(*reads)
            assert asking.read_bytes_per_s == whole

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_busy_tenants_get_equal_bytes_and_writes_one_for_four_read(seed):
    async def run():
        chance, waiting, served = np.random.default_rng(seed), WaitingJobs(), Counter()
        most = {tenant: int(chance.integers(LARGE, 8 * MIB)) for tenant in "abcd"}

        def add(tenant, operation):
            size = int(chance.integers(LARGE, most[tenant] + 1))
            waiting.add(Job(tenant, operation, size, print))

        def serve(count):
            for _ in range(count):
                job = waiting.take()
                served[job.tenant, job.operation] += job.bytes
                add(job.tenant, job.operation)

        for tenant in "a" * 100 + "b":
            add(tenant, Operation.READ)
        serve(500)
        served.clear()  # those that come late have saved nothing up
        add("c", Operation.READ)
        add("d", Operation.WRITE)
        serve(2000)
        read = [served[tenant, Operation.READ] for tenant in "abc"]
        assert max(read) - min(read) <= 2 * max(most.values())
        assert 0.03 < served["d", Operation.WRITE] / sum(read) <= 0.25

    asyncio.run(run())


def test_an_idle_drive_is_left_alone(direct, monkeypatch):
    monkeypatch.setattr(probe, "LOOK_EVERY_S", 60)
    node = direct()
    store(node, "block", 4, LARGE)
    node.wait(1.1)  # for the last commit, and the side files
    jobs = spy(monkeypatch, node.drives[0].scheduler.queue, "submit")
    node.wait(0.7)
    assert not jobs


def test_a_removed_file_is_found_while_the_drive_is_idle(direct, folders, monkeypatch):
    monkeypatch.setattr(probe, "LOOK_EVERY_S", 0.01)
    node = direct()
    (folders[0] / INDEX).unlink()
    node.wait_until(lambda: node.per_drive("state") == ["failed"])
