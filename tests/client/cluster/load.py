"""Engines that check every promise of the client while faults happen around them."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvstore_cli.traffic.content import Content
from tests.blocks import KIB, chain, eventually

CONTENT = Content(16 * KIB)
KEPT = [chain(40, ("kept", number)) for number in range(32)]
TIMEOUT_S = 2.0
_SENTINEL = 0xA5


class Load:
    """Any broken promise is raised on exit."""

    def __init__(self, client):
        self.client = client
        self.reads = []  # of KEPT: when each ended, and whether it hit throughout
        self.calls_s = []
        self._deleted = []
        self._done = threading.Event()

    def __enter__(self):
        for keys in KEPT:
            assert self.client.put(keys, CONTENT.make(keys)).all()
        assert self.client.flush()
        self._threads = ThreadPoolExecutor()
        self._engines = [self._threads.submit(self._engine, seed) for seed in range(4)]
        return self

    def __exit__(self, *_):
        self._done.set()
        self._threads.shutdown()
        for engine in self._engines:
            engine.result()
        print(
            f"\n{len(self.calls_s):,} calls, the longest {max(self.calls_s):.2f} s; "
            f"{self.hit_rate():.2%} of {len(self.reads):,} prompts hit throughout"
        )
        assert max(self.calls_s) <= TIMEOUT_S
        eventually(self.client.flush)
        for keys in self._deleted:
            assert not self.client.contains(keys).any(), "a deleted block is back"

    def hit_rate(self, since=0.0):
        return np.mean([hit for ended, hit in self.reads if ended >= since])

    def _timed(self, method, *arguments):
        began = time.monotonic()
        result = method(*arguments, timeout=TIMEOUT_S)
        self.calls_s.append(time.monotonic() - began)
        return result

    def _engine(self, seed):
        choose, client = random.Random(seed), self.client
        buffers = np.full((16, *CONTENT.make(KEPT[0]).shape), _SENTINEL, np.uint8)
        turn = 0
        while not self._done.wait(0.01):
            turn += 1
            keys, out = choose.choice(KEPT), buffers[turn % len(buffers)]
            assert (out == _SENTINEL).all(), "a buffer was written to after its call"
            held = self._timed(client.match, keys)
            hit = self._timed(client.get_into, keys, out)
            assert not CONTENT.count_wrong(keys, out, hit)
            out.fill(_SENTINEL)
            self.reads.append((time.monotonic(), held == len(keys) and hit.all()))
            if turn % 4 == 0:
                self._churn(chain(4, (seed, turn)), choose)
        assert (buffers == _SENTINEL).all()

    def _churn(self, keys, choose):
        blocks = CONTENT.make(keys)
        self._timed(self.client.put, keys, blocks)
        for block, found in zip(blocks, self._timed(self.client.get, keys), strict=True):
            assert found in (None, bytes(block))
        self._timed(self.client.delete, keys)
        self._deleted.append(keys)
        found = self._timed(self.client.get, choose.choice(self._deleted))
        assert not any(found), "a deleted block is back"
