"""Seeded rounds of kill -9 and of power cuts, on a real node under load.

CRASH_ROUNDS sets how many of each. A series of rounds shares its drives, so damage would add up.
"""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore_client import Client
from tests.nodes import ForkedNode
from tests.server.flash.blocks import KIB, block, blocks, hits, named, store
from tests.server.flash.faulty import MOST_CALLS, FaultyNode

ROUNDS = int(os.environ.get("CRASH_ROUNDS", 4))
ROUNDS_A_SERIES = min(ROUNDS // 2, 10)
SIZES = [1, 100, 512, 512, 3000, 4096, 20_000, 32 * KIB, 70_000, 300_000]


class Worker:
    """Works on keys of its own, and knows each state that one of them may be in."""

    def __init__(self, name, seed):
        self.random = random.Random(f"{name}-{seed}")
        self.keys = named(name, 150)
        # Each key's states since the last flush, the newest last: (size, version), or None.
        self.states = [[None] for _ in self.keys]
        self.version = self.flushes = 0

    def work(self, client, stop):
        while not stop.is_set():
            which = self.random.sample(range(len(self.keys)), self.random.choice([1, 5, 30]))
            action = self.random.choice([self.put, self.put, self.delete, self.read, self.flush])
            action(client, which)
            if client.stats().popitem()[1]["client"]:  # a call failed, with an unknown outcome
                return

    def put(self, client, which):
        keys, self.version = self.keys[which], self.version + 1
        states = [self.states[n][-1] or (self.random.choice(SIZES), self.version) for n in which]
        for n, state in zip(which, states, strict=True):
            self.states[n].append(state)
        client.put(keys, [block(k, *s) for k, s in zip(keys, states, strict=True)])

    def delete(self, client, which):
        for n in which:
            self.states[n].append(None)
        client.delete(self.keys[which])

    def read(self, client, which):
        for n, got in zip(which, client.get(self.keys[which]), strict=True):
            assert got is None or got == self._bytes(n, self.states[n][-1])

    def flush(self, client, which):
        if client.flush():
            self.flushes += 1
            self.states = [states[-1:] for states in self.states]

    def verify(self, client, evicting):
        for n, got in enumerate(client.get(self.keys)):
            allowed = self.states[n] + [None] * evicting
            matching = [state for state in allowed if got == self._bytes(n, state)]
            assert matching, f"key {n} has {got and len(got)} bytes, and is none of {allowed}"
            self.states[n] = matching[-1:]

    def _bytes(self, n, state):
        return state and block(self.keys[n], *state)


def crash_under_load(node, workers, moments):
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(node.address)) for _ in workers]
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop.set)
        flushes = sum(worker.flushes for worker in workers)
        running = [
            threads.submit(worker.work, client, stop)
            for worker, client in zip(workers, clients, strict=True)
        ]
        while sum(w.flushes for w in workers) == flushes and not any(r.done() for r in running):
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.7))
        assert node.process.poll() is None
        if isinstance(node, FaultyNode):
            node.cut_power_after(moments.randrange(MOST_CALLS))
        else:
            node.kill()
        assert node.process.wait(20) == -9
    for result in running:
        result.result()


@pytest.mark.parametrize("seed", range(ROUNDS // ROUNDS_A_SERIES))
@pytest.mark.parametrize("kind", [ForkedNode, FaultyNode], ids=["kill", "power"])
def test_what_was_flushed_survives(kind, seed, drives):
    moments = random.Random(seed)
    # Full drives may evict all but the pinned blocks. Roomy ones may lose nothing.
    evicting = bool(seed % 2)
    workers = [Worker(f"worker{n}", seed) for n in range(3)]
    with kind("--ram", "4MiB", *drives(2, "5MiB" if evicting else "32MiB")) as node:
        for turn in range(ROUNDS_A_SERIES):
            with Client(node.address) as client:
                pinned = named(f"pinned{turn}", len(SIZES))
                while not client.pin(pinned, 600).all():
                    client.put(pinned, blocks(pinned, SIZES))
                # A put brings back to flash any that were evicted from it before the pin.
                store(client, f"pinned{turn}", len(SIZES), SIZES)
                crash_under_load(node, workers, moments)
            node.seed = moments.getrandbits(32)
            node.start()
            with Client(node.address) as client:
                assert all(hits(client, pinned, SIZES))
                for worker in workers:
                    worker.verify(client, evicting)
                # No record pointed at the wrong bytes, so no checksum had to step in.
                assert client.stats()[node.address]["client"] == {}
